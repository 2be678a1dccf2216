/* The calls that only an rsocket has. fd/calls.h gives their conventions. */
#ifndef SIDELANE_RSOCKET_CALLS_H
#define SIDELANE_RSOCKET_CALLS_H

#include "settings/tuning.h"

#include <sys/socket.h>

/* Reads rsocket's own settings into the defaults. Call it once, before the first socket. */
void call_take_tuning(void);
/* What that has read, by enum tunable. */
extern struct tuned rsock_tuning[TUNABLES];
/* Returns -ENODEV if the host has no RDMA device. */
int call_check_device(void);
/* The arguments must have passed call_check_socket. */
int call_socket(int family, int type, int protocol);
/* Leaves an unconnected socket to the kernel from now on, and does nothing to any other. */
int call_disown(int fd);
/* Call after a bind to port 0, if call_disown may follow. It keeps the port free on TCP. */
int call_hold_tcp_port(int fd);
/* call_send and call_recv, made for a connection. */
ssize_t call_rsend(int fd, const void *buffer, size_t size, int flags);
ssize_t call_rrecv(int fd, void *buffer, size_t size, int flags);
int call_bind(int fd, const struct sockaddr *addr, socklen_t size);
int call_getsockname(int fd, struct sockaddr *addr, socklen_t *size);
int call_getpeername(int fd, struct sockaddr *addr, socklen_t *size);
int call_listen(int fd, int backlog);
int call_accept(int fd, struct sockaddr *addr, socklen_t *size, int flags);
int call_connect(int fd, const struct sockaddr *addr, socklen_t size);
off_t call_iomap(int fd, void *buffer, size_t size, int protection, int flags, off_t offset);
int call_iounmap(int fd, void *buffer, size_t size);
ssize_t call_iowrite(int fd, const void *buffer, size_t size, off_t offset, int flags);

#endif
