/* Loads the RDMA libraries and opens a lane's device, while the service thread goes on. */
#ifndef SIDELANE_RDMA_OPENER_H
#define SIDELANE_RDMA_OPENER_H

#include "core/addr.h"
#include "core/service.h"

/*
 * For the service thread. Returns 0 if the device that has this local address is open, or the
 * negative errno of a failed try. After -EINPROGRESS, waiter will run, and must ask again with the
 * same ticket. A ticket starts as 0.
 */
int opener_ask(const union addr *local, struct task *waiter, unsigned int *ticket);
/* Call when the devices have been closed. The service thread must be stopped. */
void opener_forget(void);

#endif
