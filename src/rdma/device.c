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
#include "rdma/library.h"
#include "rdma/rdma.h"
#include "rdma/siw.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#define OPEN_TRIES 2

static void watch(struct task *task, bool readable);

void (*device_on_removal)(void);
static struct task watcher = { .run = watch };

static PER_PROCESS pthread_mutex_t lock; /* guards devices */
static PER_PROCESS struct device *devices;
static atomic_bool seen_one;
/* The last change to the directory of device nodes that a survey has seen. */
static _Atomic int64_t nodes_changed;
static atomic_uint closings; /* grows under the lock */
static atomic_bool lacks_guid;
static atomic_bool has_iwarp;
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
	struct ibv_device **list;

	library_enter();
	list = ibv_get_device_list(&count);
	if (list)
		ibv_free_device_list(list);
	library_leave();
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

static void close_context(struct ibv_context *context, struct ibv_cq *siw_cover)
{
	if (!context)
		return;
	if (siw_cover)
		ibv_destroy_cq(siw_cover);
	os_private_remove(context->cmd_fd);
	os_private_remove(context->async_fd);
	ibv_close_device(context);
}

/* Fills in the context, the limits and the cover, or returns false. */
static bool open_context(struct device *opened)
{
	struct ibv_context *context;

	/* The program may close the fd for events before we have it. Queues could not do without.
	 */
	for (int tries = 0; tries < OPEN_TRIES; tries++) {
		context = ibv_open_device(opened->identity);
		if (!context)
			return false;
		context->cmd_fd = opening_claim(context->cmd_fd);
		context->async_fd = opening_claim(context->async_fd);
		os_private_take_over(context->cmd_fd);
		if (context->async_fd >= 0)
			break;
		close_context(context, NULL);
		context = NULL;
	}
	if (!context || ibv_query_device(context, &opened->limits)) {
		close_context(context, NULL);
		return false;
	}
	opened->context = context;
	opened->siw_cover = siw_prepare(context, &opened->limits);
	return true;
}

/* The lock is released meanwhile. What was opened under credentials that have gone is closed. */
static void open_unlocked(struct device *device, unsigned int closings_before)
{
	struct device opened = { .identity = device->identity };
	bool is_wanted;

	device->holders++;
	pthread_mutex_unlock(&lock);
	library_enter();
	device_begin_pinning();
	is_wanted = open_context(&opened);
	pthread_mutex_lock(&lock);
	is_wanted &= !device->context && closings == closings_before;
	if (is_wanted) {
		device->context = opened.context;
		device->limits = opened.limits;
		device->siw_cover = opened.siw_cover;
	}
	pthread_mutex_unlock(&lock);
	if (!is_wanted)
		close_context(opened.context, opened.siw_cover);
	device_end_pinning();
	library_leave();
	pthread_mutex_lock(&lock);
	device->holders--;
}

static enum reason find(struct ibv_device *identity, unsigned int closings_before,
			struct device **found)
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
	if (device && !device->gone && !device->context && closings == closings_before)
		open_unlocked(device, closings_before);
	if (device && device->gone)
		reason = REASON_NO_DEVICE;
	else if (!device || !device->context)
		reason = REASON_RESOURCES;
	pthread_mutex_unlock(&lock);
	*found = device;
	return reason;
}

/* The shim has moved the command fd if a call of ours opened it. Any other must stay in place. */
static void borrow_fds(struct ibv_context *cached)
{
	if (os_private_has(cached->cmd_fd) && !os_private_has(cached->async_fd) &&
	    cached->async_fd >= 0)
		cached->async_fd = opening_claim(cached->async_fd);
	os_private_borrow(cached->cmd_fd);
	os_private_borrow(cached->async_fd);
}

/* 0 unless it is a device. */
static ino_t node_of(int fd)
{
	struct stat node;

	return !fstat(fd, &node) && S_ISCHR(node.st_mode) ? node.st_ino : 0;
}

static void borrow(struct ibv_context *cached, bool removed)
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
		borrow_fds(cached);
		device->cached_fds[0] = cached->cmd_fd;
		device->cached_fds[1] = cached->async_fd;
		device->gone = removed;
	}
	pthread_mutex_unlock(&lock);
	if (removed)
		service_schedule(&watcher, clock_now());
}

/* Listing its devices also makes librdmacm close those that are gone, once they have no id. */
static void borrow_all(void)
{
	struct ibv_context **list = rdma_get_devices(NULL);

	if (!list)
		return;
	for (struct ibv_context **cached = list; *cached; cached++)
		borrow(*cached, false);
	rdma_free_devices(list);
}

static int64_t read_nodes_changed(void)
{
	struct stat nodes = { .st_mtim.tv_sec = 1 };

	stat("/dev/infiniband", &nodes);
	return nodes.st_mtim.tv_sec * SECOND + nodes.st_mtim.tv_nsec + 1;
}

bool device_needs_survey(void)
{
	return read_nodes_changed() != nodes_changed;
}

static int survey(void)
{
	struct ibv_device **list = ibv_get_device_list(NULL);
	bool any_lacks_guid = false;
	bool any_is_iwarp = false;

	if (!list)
		return errno == ENOMEM || errno == EMFILE || errno == ENFILE ? -errno : -ENODEV;
	for (struct ibv_device **identity = list; *identity; identity++) {
		any_lacks_guid |= !ibv_get_device_guid(*identity);
		any_is_iwarp |= is_iwarp(*identity);
	}
	ibv_free_device_list(list);
	lacks_guid = any_lacks_guid;
	has_iwarp = any_is_iwarp;
	/* This fails if the program has registered memory already. */
	if (ibv_is_fork_initialized() == IBV_FORK_DISABLED)
		ibv_fork_init();
	fork_status = ibv_is_fork_initialized();
	/* With the r* API and in direct mode, librdmacm's objects are the program's sockets. */
	if (self_has_lanes)
		library_remember();
	return 0;
}

/* Forks wait, since a child that inherits a dlopen half done can load nothing more. */
int device_survey(bool has_own_fds)
{
	int64_t changed = read_nodes_changed();
	int rc;

	(has_own_fds ? os_hold_forks : opening_begin)();
	rc = survey();
	if (!rc)
		nodes_changed = changed;
	(has_own_fds ? os_release_forks : opening_end)();
	return rc;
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
	return find(id->verbs->device, closings, device);
}

int device_open(const struct rdma_cm_id *id, unsigned int closings_before)
{
	struct device *device;
	enum reason reason = find(id->verbs->device, closings_before, &device);

	if (reason)
		return reason == REASON_RESOURCES ? -ENOMEM : -ENODEV;
	return 0;
}

unsigned int device_closings(void)
{
	return closings;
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
		borrow(id->verbs, removed);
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
		close_context(device->context, device->siw_cover);
		device->context = NULL;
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
	library_enter();
	if (close_gone())
		borrow_all();
	library_leave();
}

void rdma_vacate(int fd)
{
	struct ibv_context **list;

	library_enter();
	list = rdma_get_devices(NULL);
	for (struct ibv_context **cached = list; cached && *cached; cached++) {
		if ((*cached)->cmd_fd == fd)
			(*cached)->cmd_fd = os_private_renumber(fd);
		if ((*cached)->async_fd == fd)
			(*cached)->async_fd = os_private_renumber(fd);
		borrow(*cached, false);
	}
	if (list)
		rdma_free_devices(list);
	library_leave();
}

void device_close_all(void)
{
	pthread_mutex_lock(&lock);
	closings++;
	for (struct device *device = devices; device; device = device->next) {
		close_context(device->context, device->siw_cover);
		device->context = NULL;
	}
	pthread_mutex_unlock(&lock);
}
