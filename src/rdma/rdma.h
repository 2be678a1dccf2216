/* What the layers above RDMA need of it, with none of its types. */
#ifndef SIDELANE_RDMA_RDMA_H
#define SIDELANE_RDMA_RDMA_H

#include "peer/route.h"

extern const struct route_kind route_rdma;
/* The traffic class of every rsocket, or -1 to follow each one's options. Set once. */
extern int rdma_usual_traffic_class;

/* In a child, before it forgets its parent's state: mends the libraries, if we were inside them. */
void rdma_reset_libraries(void);
/* Waits until no thread of ours is opening a device. The service thread must be stopped. */
void rdma_await_opener(void);
/* Closes all that RDMA has open. No route may be left, and the service thread must be stopped. */
void rdma_release_all(void);
/* Moves one of the fds that librdmacm keeps to another number. Nothing may be using librdmacm. */
void rdma_vacate(int fd);

#endif
