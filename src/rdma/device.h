/* Our own context on each RDMA device. */
#ifndef SIDELANE_RDMA_DEVICE_H
#define SIDELANE_RDMA_DEVICE_H

#include "core/reason.h"
#include "core/util.h"

#include <rdma/rdma_cma.h>
#include <stdatomic.h>

/* Its memory is reused but never freed. The lock of device.c guards it, unless it is held. */
struct device {
	struct device *next;
	struct ibv_device *identity; /* NULL when unused */
	struct ibv_context *context; /* NULL until it is needed */
	struct ibv_device_attr limits;
	struct ibv_cq *siw_cover;   /* from siw_prepare */
	struct ibv_context *cached; /* librdmacm's own, which it may free once the device is gone */
	int cached_fds[2];	    /* or -1 */
	ino_t cached_node;
	char sysfs_path[IBV_SYSFS_PATH_MAX];
	unsigned int holders;
	atomic_bool gone;
};

/* The service thread calls it, with no lock held, until nothing holds a device that is gone. */
extern void (*device_on_removal)(void);

/* Whether the host has any RDMA device. */
bool device_present(void);
/* Whether the host's devices are new to us. No CM id may be made until device_survey has run. */
bool device_needs_survey(void);
/*
 * Loads the libraries and looks at the devices, without opening any. One thread at a time calls it.
 * The program's closes wait meanwhile, unless this thread has an fd table of its own.
 */
int device_survey(bool has_own_fds);
/* Whether any device has a node GUID of 0, as a virtual function has until it is given one. */
bool device_any_lacks_guid(void);
bool device_any_is_iwarp(void);
bool device_is_iwarp(const struct device *device);
/* Whether the id is bound to an iWARP device. */
bool device_is_iwarp_at(const struct rdma_cm_id *id);
/* Call around work that registers memory or makes a queue. On an old kernel, forks wait for it. */
void device_begin_pinning(void);
void device_end_pinning(void);
/* The device that a CM id is bound to. */
enum reason device_of(const struct rdma_cm_id *id, struct device **device);
/* Opens that device ahead of need, unless device_closings has moved on from closings_before. */
int device_open(const struct rdma_cm_id *id, unsigned int closings_before);
/* How often device_close_all has been called. */
unsigned int device_closings(void);
/* Keeps its context open. False if it is gone. */
bool device_hold(struct device *device);
void device_release(struct device *device);
/* Call when librdmacm may have bound the id to a device, and so opened that. */
void device_notice(const struct rdma_cm_id *id, bool removed);
/* Whether id, which may be NULL, is bound to a device that has been removed. */
bool device_is_gone(const struct rdma_cm_id *id);
/* Closes our contexts, on which nothing may be left. */
void device_close_all(void);

static inline uint32_t device_mtu_bytes(enum ibv_mtu mtu)
{
	return 128U << mtu;
}

/* For each of a queue pair's two queues, which share a completion queue. */
static inline uint32_t device_queue_max(const struct device *device)
{
	return (uint32_t)MIN(device->limits.max_qp_wr, device->limits.max_cqe / 2);
}

#endif
