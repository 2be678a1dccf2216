/*
 * Opens each device once per process. The context that librdmacm caches will not do: it is dead
 * in a forked child. Removing a device waits until every context on it is closed, that one too.
 */
#include "rdma/device.h"

#include "core/clock.h"
#include "core/opening.h"
#include "core/os.h"
#include "core/self.h"
#include "core/service.h"
#include "rdma/rdma.h"
#include "rdma/siw.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

static void watch(struct task *task, bool readable);

void (*device_on_removal)(void);
static struct task watcher = { .run = watch };

static PER_PROCESS pthread_mutex_t lock; /* guards devices */
static PER_PROCESS struct device *devices;
static atomic_bool seen_one;
/* The last change to the directory of device nodes that device_prepare has seen. */
static PER_PROCESS struct timespec nodes_changed;
static atomic_bool lacks_guid;
static atomic_bool has_iwarp;
/* librdmacm holds a lock while it opens devices. Meanwhile this is self_forks + 1, and else 0. */
static atomic_uint opener;
/* How a fork treats pinned pages: unless the kernel copies them, libibverbs must hide them. */
static _Atomic enum ibv_fork_status fork_status = IBV_FORK_UNNEEDED;

static THREAD_LOCAL unsigned int pinning_depth;
static THREAD_LOCAL bool pinning_holds_forks;

static bool is_iwarp(const struct ibv_device *identity)
{
	return identity->transport_type == IBV_TRANSPORT_IWARP;
}

static bool any_listed(void)
{
	int count = 0;
	struct ibv_device **list = ibv_get_device_list(&count);

	if (list)
		ibv_free_device_list(list);
	return list && count > 0;
}

/* Absence is not remembered: a device may be added while the program runs. */
bool device_present(void)
{
	if (!atomic_load(&seen_one) && any_listed())
		atomic_store(&seen_one, true);
	return atomic_load(&seen_one);
}

static struct device *look_up(const struct ibv_device *identity)
{
	struct device *device = devices;

	while (device && device->identity != identity)
		device = device->next;
	return device;
}

static struct device *record(struct ibv_device *identity)
{
	struct device *device = look_up(identity);

	if (device)
		return device;
	device = look_up(NULL);
	if (!device && (device = calloc(1, sizeof(*device)))) {
		device->next = devices;
		devices = device;
	}
	if (!device)
		return NULL;
	device->identity = identity;
	device->cached_fds[0] = device->cached_fds[1] = -1;
	snprintf(device->sysfs_path, sizeof(device->sysfs_path), "%s", identity->dev_path);
	device->cached = NULL;
	device->gone = false;
	service_schedule(&watcher, clock_now() + DEVICE_CHECK);
	return device;
}

static bool open_context(struct device *device)
{
	struct ibv_context *context;

	opening_begin_slowly();
	device_begin_pinning();
	context = ibv_open_device(device->identity);
	if (context && ibv_query_device(context, &device->limits)) {
		ibv_close_device(context);
	} else if (context) {
		context->cmd_fd = os_private_add(context->cmd_fd);
		context->async_fd = os_private_add(context->async_fd);
		device->context = context;
		device->siw_cover = siw_prepare(context, &device->limits);
	}
	device_end_pinning();
	opening_end_slowly();
	return device->context;
}

static void close_context(struct device *device)
{
	if (!device->context)
		return;
	if (device->siw_cover)
		ibv_destroy_cq(device->siw_cover);
	os_private_remove(device->context->cmd_fd);
	os_private_remove(device->context->async_fd);
	ibv_close_device(device->context);
	device->context = NULL;
}

static enum reason find(struct ibv_device *identity, struct device **found)
{
	enum reason reason = REASON_NONE;
	struct device *device;

	if (identity->transport_type != IBV_TRANSPORT_IB && !is_iwarp(identity))
		return REASON_NO_DEVICE;
	/* After any fork, the card could go on writing to the child's copy of a queue. */
	if (fork_status == IBV_FORK_DISABLED && self_has_lanes)
		return REASON_NO_DEVICE;
	pthread_mutex_lock(&lock);
	device = record(identity);
	if (device && device->gone)
		reason = REASON_NO_DEVICE;
	else if (!device || (!device->context && !open_context(device)))
		reason = REASON_RESOURCES;
	pthread_mutex_unlock(&lock);
	*found = device;
	return reason;
}

/* taken has an entry for each fd below the floor, or is NULL. */
static int borrow_fd(int *fd, const struct pollfd *taken)
{
	if (os_private_has(*fd))
		return *fd;
	/* One that was open before we came is in use by someone else, and must not move. */
	if (*fd >= atomic_load(&os_private_floor) || !taken || (taken[*fd].revents & POLLNVAL))
		*fd = os_private_add(*fd);
	os_private_borrow(*fd);
	return *fd;
}

/* 0 unless it is a device. */
static ino_t node_of(int fd)
{
	struct stat node;

	return !fstat(fd, &node) && S_ISCHR(node.st_mode) ? node.st_ino : 0;
}

static void borrow(struct ibv_context *cached, const struct pollfd *taken, bool removed)
{
	struct device *device;

	/* One that we have let go of stays so. */
	if (cached->cmd_fd < 0)
		return;
	pthread_mutex_lock(&lock);
	device = removed ? look_up(cached->device) : record(cached->device);
	if (device && !device->gone) {
		if (device->cached != cached)
			device->cached_node = node_of(cached->cmd_fd);
		device->cached = cached;
		device->cached_fds[0] = borrow_fd(&cached->cmd_fd, taken);
		device->cached_fds[1] = borrow_fd(&cached->async_fd, taken);
		device->gone = removed;
	}
	pthread_mutex_unlock(&lock);
	if (removed)
		service_schedule(&watcher, clock_now());
}

/* Listing its devices also makes librdmacm close those that are gone, once they have no id. */
static void borrow_all(const struct pollfd *taken)
{
	struct ibv_context **list = rdma_get_devices(NULL);

	if (!list)
		return;
	for (struct ibv_context **cached = list; *cached; cached++)
		borrow(*cached, taken, false);
	rdma_free_devices(list);
}

static void begin_in_librdmacm(void)
{
	opening_begin_slowly();
	opener = self_has_lanes ? self_forks + 1 : 0;
}

static void end_in_librdmacm(void)
{
	opener = 0;
	opening_end_slowly();
}

bool rdma_is_barred(void)
{
	unsigned int found = opener;

	return found && found != self_forks + 1;
}

static void survey(void)
{
	struct ibv_device **list = ibv_get_device_list(NULL);
	bool any_lacks_guid = false;
	bool any_is_iwarp = false;

	for (struct ibv_device **identity = list; identity && *identity; identity++) {
		any_lacks_guid |= !ibv_get_device_guid(*identity);
		any_is_iwarp |= is_iwarp(*identity);
	}
	if (list)
		ibv_free_device_list(list);
	lacks_guid = any_lacks_guid;
	has_iwarp = any_is_iwarp;
	/* This fails if the program has registered memory already. */
	if (ibv_is_fork_initialized() == IBV_FORK_DISABLED)
		ibv_fork_init();
	fork_status = ibv_is_fork_initialized();
}

void device_prepare(void)
{
	int floor = MIN(atomic_load(&os_private_floor), OS_FLOOR_MAX);
	struct pollfd taken[OS_FLOOR_MAX];
	struct timespec no_wait = { 0 };
	struct stat nodes = { .st_mtim.tv_sec = 1 };

	stat("/dev/infiniband", &nodes);
	if (!memcmp(&nodes.st_mtim, &nodes_changed, sizeof(nodes_changed)))
		return;
	nodes_changed = nodes.st_mtim;
	for (int fd = 0; fd < floor; fd++)
		taken[fd] = (struct pollfd){ .fd = fd };
	os_call(ppoll, taken, floor, &no_wait);
	begin_in_librdmacm();
	survey();
	if (floor)
		borrow_all(taken);
	end_in_librdmacm();
}

bool device_any_lacks_guid(void)
{
	return lacks_guid;
}

bool device_any_is_iwarp(void)
{
	return has_iwarp;
}

bool device_is_iwarp(const struct device *device)
{
	return is_iwarp(device->identity);
}

bool device_is_iwarp_at(const struct rdma_cm_id *id)
{
	return id->verbs && is_iwarp(id->verbs->device);
}

/* Hiding pages from a fork takes a lock of libibverbs', which a child must not inherit taken. */
void device_begin_pinning(void)
{
	if (pinning_depth++)
		return;
	pinning_holds_forks = fork_status == IBV_FORK_ENABLED;
	if (pinning_holds_forks)
		os_hold_forks();
}

void device_end_pinning(void)
{
	if (!--pinning_depth && pinning_holds_forks)
		os_release_forks();
}

enum reason device_of(const struct rdma_cm_id *id, struct device **device)
{
	if (!id->verbs)
		return REASON_NO_DEVICE;
	return find(id->verbs->device, device);
}

bool device_hold(struct device *device)
{
	bool usable;

	pthread_mutex_lock(&lock);
	usable = device->context && !device->gone;
	device->holders += usable;
	pthread_mutex_unlock(&lock);
	return usable;
}

void device_release(struct device *device)
{
	pthread_mutex_lock(&lock);
	device->holders--;
	pthread_mutex_unlock(&lock);
}

void device_notice(const struct rdma_cm_id *id, bool removed)
{
	if (id->verbs)
		borrow(id->verbs, NULL, removed);
}

bool device_is_gone(const struct rdma_cm_id *id)
{
	const struct device *device;
	bool gone;

	if (!id || !id->verbs)
		return false;
	pthread_mutex_lock(&lock);
	device = look_up(id->verbs->device);
	gone = !device || device->gone;
	pthread_mutex_unlock(&lock);
	return gone;
}

/* Either alone may have another cause: a node that was made anew, or a change of root. */
static bool has_vanished(const struct device *device)
{
	int fd = device->context ? device->context->cmd_fd : device->cached_fds[0];
	struct stat node;

	return fd >= 0 && (fstat(fd, &node) || !node.st_nlink) && access(device->sysfs_path, F_OK);
}

static bool find_gone(void)
{
	bool any = false;

	pthread_mutex_lock(&lock);
	for (struct device *device = devices; device; device = device->next) {
		if (device->identity && !device->gone && has_vanished(device))
			device->gone = true;
		any |= device->identity && device->gone;
	}
	pthread_mutex_unlock(&lock);
	return any;
}

/* librdmacm keeps its context on the last device for as long as there is no other. */
static void let_go_of_cached(const struct device *device, bool last)
{
	bool closes = last && device->cached && device->cached_node &&
		      node_of(device->cached_fds[0]) == device->cached_node;

	if (closes)
		device->cached->cmd_fd = device->cached->async_fd = -1;
	for (size_t i = 0; i < ARRAY_SIZE(device->cached_fds); i++)
		(closes ? os_private_close : os_private_remove)(device->cached_fds[i]);
}

/* Returns whether it closed any. */
static bool close_gone(void)
{
	bool last = !any_listed();
	bool any = false;

	pthread_mutex_lock(&lock);
	for (struct device *device = devices; device; device = device->next) {
		if (!device->identity || !device->gone || device->holders)
			continue;
		close_context(device);
		let_go_of_cached(device, last);
		device->identity = NULL;
		any = true;
	}
	pthread_mutex_unlock(&lock);
	return any;
}

static void watch(struct task *task, bool readable)
{
	bool removing = find_gone();

	(void)readable;
	service_schedule(task, clock_now() + (removing ? REMOVAL_CHECK : DEVICE_CHECK));
	if (!removing)
		return;
	device_on_removal();
	begin_in_librdmacm();
	if (close_gone())
		borrow_all(NULL);
	end_in_librdmacm();
}

void rdma_vacate(int fd)
{
	struct ibv_context **list = rdma_is_barred() ? NULL : rdma_get_devices(NULL);

	if (!list)
		return;
	for (struct ibv_context **cached = list; *cached; cached++) {
		if ((*cached)->cmd_fd == fd)
			(*cached)->cmd_fd = os_private_renumber(fd);
		if ((*cached)->async_fd == fd)
			(*cached)->async_fd = os_private_renumber(fd);
		borrow(*cached, NULL, false);
	}
	rdma_free_devices(list);
}

void device_close_all(void)
{
	pthread_mutex_lock(&lock);
	for (struct device *device = devices; device; device = device->next)
		close_context(device);
	pthread_mutex_unlock(&lock);
	nodes_changed = (struct timespec){ 0 };
}
