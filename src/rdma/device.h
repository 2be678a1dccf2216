/* Our own context on each RDMA device. */
#ifndef SIDELANE_RDMA_DEVICE_H
#define SIDELANE_RDMA_DEVICE_H

#include "core/reason.h"

#include <rdma/rdma_cma.h>

/* Fixed once published. */
struct device {
	struct device *next;
	struct ibv_device *identity;
	struct ibv_context *context;
	struct ibv_device_attr limits;
};

/* Whether the host has any RDMA device. */
bool device_present(void);
/* Call before the first CM id is bound: librdmacm then opens contexts that it keeps for good. */
void device_prepare(void);
/* The device that a CM id is bound to. */
enum reason device_of(const struct rdma_cm_id *id, struct device **device);
/* The smallest MTU of any active port, in bytes, or 0 if none is active. */
uint32_t device_smallest_mtu(void);
/* Closes our contexts, on which nothing may be left. */
void device_close_all(void);
/* Lets go of fd if librdmacm keeps it. Nothing else may be using librdmacm. */
void device_vacate(int fd);
void device_after_fork(void);

static inline uint32_t device_mtu_bytes(enum ibv_mtu mtu)
{
	return 128U << mtu;
}

#endif
