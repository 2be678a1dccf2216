/*
 * Opens each device once per process. The context that librdmacm caches will not do: it is dead
 * in a forked child.
 */
#include "rdma/device.h"

#include "core/os.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* guards devices */
static struct device *devices;
static atomic_bool seen_one;

/* Absence is not remembered: a device may be added while the program runs. */
bool device_present(void)
{
	struct ibv_device **list;
	int count = 0;

	if (atomic_load(&seen_one))
		return true;
	list = ibv_get_device_list(&count);
	if (!list)
		return false;
	ibv_free_device_list(list);
	if (count > 0)
		atomic_store(&seen_one, true);
	return count > 0;
}

static struct device *open_device(struct ibv_device *identity)
{
	struct device *device = calloc(1, sizeof(*device));

	if (!device)
		return NULL;
	device->identity = identity;
	device->context = ibv_open_device(identity);
	if (!device->context || ibv_query_device(device->context, &device->limits)) {
		if (device->context)
			ibv_close_device(device->context);
		free(device);
		return NULL;
	}
	device->context->cmd_fd = os_private_add(device->context->cmd_fd);
	device->context->async_fd = os_private_add(device->context->async_fd);
	device->next = devices;
	devices = device;
	return device;
}

static enum reason find(struct ibv_device *identity, struct device **found)
{
	struct device *device;

	if (identity->transport_type != IBV_TRANSPORT_IB)
		return REASON_IWARP;
	pthread_mutex_lock(&lock);
	for (device = devices; device && device->identity != identity;)
		device = device->next;
	if (!device)
		device = open_device(identity);
	pthread_mutex_unlock(&lock);
	*found = device;
	return device ? REASON_NONE : REASON_RESOURCES;
}

/* taken has an entry for each fd below the floor, or is NULL. */
static void borrow_fd(int *fd, const struct pollfd *taken)
{
	if (os_private_has(*fd))
		return;
	/* One that was open before we came is in use by someone else, and must not move. */
	if (*fd >= atomic_load(&os_private_floor) || !taken || (taken[*fd].revents & POLLNVAL))
		*fd = os_private_add(*fd);
	os_private_borrow(*fd);
}

static void borrow(struct ibv_context *cached, const struct pollfd *taken)
{
	pthread_mutex_lock(&lock);
	borrow_fd(&cached->cmd_fd, taken);
	borrow_fd(&cached->async_fd, taken);
	pthread_mutex_unlock(&lock);
}

void device_prepare(void)
{
	int floor = MIN(atomic_load(&os_private_floor), OS_FLOOR_MAX);
	struct pollfd taken[OS_FLOOR_MAX];
	struct timespec no_wait = { 0 };
	struct ibv_context **list;

	if (!floor)
		return;
	for (int fd = 0; fd < floor; fd++)
		taken[fd] = (struct pollfd){ .fd = fd };
	os_call(ppoll, taken, floor, &no_wait);
	list = rdma_get_devices(NULL);
	if (!list)
		return;
	for (struct ibv_context **cached = list; *cached; cached++)
		borrow(*cached, taken);
	rdma_free_devices(list);
}

enum reason device_of(const struct rdma_cm_id *id, struct device **device)
{
	if (!id->verbs)
		return REASON_NO_DEVICE;
	borrow(id->verbs, NULL);
	return find(id->verbs->device, device);
}

void device_vacate(int fd)
{
	struct ibv_context **list = rdma_get_devices(NULL);

	if (!list)
		return;
	for (struct ibv_context **cached = list; *cached; cached++) {
		if ((*cached)->cmd_fd == fd)
			(*cached)->cmd_fd = os_private_renumber(fd);
		if ((*cached)->async_fd == fd)
			(*cached)->async_fd = os_private_renumber(fd);
	}
	rdma_free_devices(list);
}

void device_close_all(void)
{
	struct device *device;

	pthread_mutex_lock(&lock);
	while ((device = devices)) {
		devices = device->next;
		os_private_remove(device->context->cmd_fd);
		os_private_remove(device->context->async_fd);
		ibv_close_device(device->context);
		free(device);
	}
	pthread_mutex_unlock(&lock);
}

uint32_t device_smallest_mtu(void)
{
	struct ibv_device **list = ibv_get_device_list(NULL);
	uint32_t smallest = UINT32_MAX;

	if (!list)
		return 0;
	for (struct ibv_device **identity = list; *identity; identity++) {
		struct ibv_port_attr port;
		struct device *device;

		if (find(*identity, &device))
			continue;
		for (unsigned int number = 1; number <= device->limits.phys_port_cnt; number++)
			if (!ibv_query_port(device->context, (uint8_t)number, &port) &&
			    port.state == IBV_PORT_ACTIVE)
				smallest = MIN(smallest, device_mtu_bytes(port.active_mtu));
	}
	ibv_free_device_list(list);
	return smallest == UINT32_MAX ? 0 : smallest;
}

/* Closing a context here would destroy the parent's objects, so they are only forgotten. */
void device_after_fork(void)
{
	pthread_mutex_init(&lock, NULL);
	devices = NULL;
}
