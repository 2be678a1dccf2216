/* Owns CM ids and the shared event channel, and hands each event to its id's owner. */
#include "rdma/cm.h"

#include "core/guard.h"
#include "core/opening.h"
#include "core/os.h"
#include "core/self.h"
#include "core/service.h"
#include "core/times.h"
#include "rdma/device.h"
#include "rdma/library.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>

static void dispatch(struct task *task, bool readable);

static struct task dispatcher = { .run = dispatch };
static PER_PROCESS struct {
	pthread_mutex_t lock; /* guards creating channel */
	struct rdma_event_channel *_Atomic channel;
} shared;
static _Atomic uint64_t last_serial;

static void copy_event(struct cm_event *copy, const struct rdma_cm_event *event)
{
	const struct cm *cm = event->id->context;
	/* Both kinds of parameter begin with the private data. */
	const struct rdma_conn_param *param = &event->param.conn;

	memset(copy, 0, sizeof(*copy));
	copy->type = event->event;
	copy->status = event->status;
	copy->serial = cm->serial;
	if (event->event == RDMA_CM_EVENT_CONNECT_REQUEST)
		copy->request = event->id;
	if (event->id->ps == RDMA_PS_UDP)
		copy->ud = event->param.ud;
	else
		copy->conn = *param;
	if (param->private_data) {
		copy->data_size = param->private_data_len;
		memcpy(copy->data, param->private_data, copy->data_size);
	}
}

/*
 * Closing an id waits for its fetched events to be acknowledged. So its struct cm is valid until
 * the acknowledgement, and that must come before anything that takes the owner's lock.
 */
static int fetch(struct rdma_event_channel *channel, struct cm_event *copy, struct owner **owner)
{
	struct rdma_cm_event *event;
	int rc = 0;

	library_enter();
	if (rdma_get_cm_event(channel, &event)) {
		rc = last_error();
	} else {
		copy_event(copy, event);
		if (event->event == RDMA_CM_EVENT_DEVICE_REMOVAL ||
		    event->event == RDMA_CM_EVENT_ADDR_RESOLVED || copy->request)
			device_notice(event->id, event->event == RDMA_CM_EVENT_DEVICE_REMOVAL);
		*owner = ((const struct cm *)event->id->context)->owner;
		rdma_ack_cm_event(event);
	}
	library_leave();
	return rc;
}

static void dispatch(struct task *task, bool readable)
{
	struct rdma_event_channel *channel = atomic_load(&shared.channel);
	struct owner *owner;
	struct cm_event event;
	int rc = fetch(channel, &event, &owner);

	(void)task;
	(void)readable;
	/* After a change of credentials, the channel would stay readable for ever. */
	if (rc == -EACCES)
		service_unwatch(channel->fd);
	if (rc)
		return;
	if (owner)
		owner->deliver(owner, &event.notice);
	if (event.request && !event.notice.taken)
		cm_dismiss(event.request, REASON_NO_LISTENER);
}

const struct cm_event *cm_take(struct notice *notice, const struct cm *listener)
{
	const struct cm_event *event = container_of(notice, struct cm_event, notice);

	notice->taken = !event->request || event->serial == listener->serial;
	return notice->taken ? event : NULL;
}

static int adopt_channel(struct rdma_event_channel *channel)
{
	channel->fd = opening_claim(channel->fd);
	os_private_take_over(channel->fd);
	return os_fcntl(channel->fd, F_SETFL, O_NONBLOCK);
}

static int open_channel(void)
{
	struct rdma_event_channel *channel;
	int rc = service_start();

	if (rc)
		return rc;
	library_enter();
	channel = rdma_create_event_channel();
	if (channel)
		rc = adopt_channel(channel);
	else
		rc = errno == ENOENT ? -ENODEV : last_error();
	library_leave();
	if (!channel)
		return rc;
	atomic_store(&shared.channel, channel);
	if (!rc)
		rc = service_watch(&dispatcher, channel->fd, EPOLLIN);
	if (rc)
		cm_shut_down();
	return rc;
}

static int prepare(void)
{
	int rc = 0;

	pthread_mutex_lock(&shared.lock);
	/* For a lane, the opener has made the survey. */
	if (!self_has_lanes && device_needs_survey())
		rc = device_survey(false);
	if (!rc && !atomic_load(&shared.channel))
		rc = open_channel();
	pthread_mutex_unlock(&shared.lock);
	return rc;
}

static int create_id(struct cm *cm, enum rdma_port_space space)
{
	if (cm->channel == CM_SYNCHRONOUS && !rdma_create_id(NULL, &cm->id, cm, space))
		return adopt_channel(cm->id->channel);
	/* With no fd to spare for a synchronous id, a shared one does the same work. */
	cm->channel = CM_SHARED;
	return rdma_create_id(atomic_load(&shared.channel), &cm->id, cm, space) ? last_error() : 0;
}

static void init(struct cm *cm, struct owner *owner, enum cm_channel channel)
{
	*cm = (struct cm){ .owner = owner,
			   .serial = atomic_fetch_add(&last_serial, 1) + 1,
			   .channel = channel };
}

int cm_open(struct cm *cm, struct owner *owner, enum rdma_port_space space, enum cm_channel channel)
{
	int rc = prepare();

	init(cm, owner, channel);
	library_enter();
	if (!rc)
		rc = create_id(cm, space);
	library_leave();
	if (rc)
		cm_close(cm);
	return rc;
}

void cm_adopt(struct cm *cm, struct owner *owner, struct rdma_cm_id *request)
{
	init(cm, owner, CM_SHARED);
	cm->id = request;
	request->context = cm;
}

static void destroy_id(struct rdma_cm_id *id)
{
	library_enter();
	rdma_destroy_id(id);
	library_leave();
}

static void *destroy_slowly(void *id)
{
	guard_enter();
	/* Without library_enter, which could hold up every fork meanwhile. */
	rdma_destroy_id(id);
	return NULL;
}

void cm_let_go(struct cm *cm)
{
	static struct cm orphan;

	if (cm->id)
		cm->id->context = &orphan;
	cm->is_establishing = false;
	cm->id = NULL;
	cm->serial = 0;
}

void cm_close(struct cm *cm)
{
	struct rdma_cm_id *id = cm->id;
	bool is_slow = cm->is_establishing;

	if (id && cm->channel == CM_SYNCHRONOUS)
		os_private_remove(id->channel->fd);
	if (id && !is_slow) {
		destroy_id(id);
		cm->id = NULL;
	}
	cm_let_go(cm);
	if (id && is_slow && service_spawn(destroy_slowly, id))
		destroy_id(id);
}

int cm_share(struct cm *cm)
{
	if (!cm->id || cm->channel == CM_SHARED)
		return 0;
	os_private_remove(cm->id->channel->fd);
	if (rdma_migrate_id(cm->id, atomic_load(&shared.channel))) {
		int rc = last_error();

		adopt_channel(cm->id->channel);
		return rc;
	}
	cm->channel = CM_SHARED;
	return 0;
}

bool cm_fetch(struct cm *cm, struct cm_event *event)
{
	struct owner *owner;

	if (!cm->id || cm->channel == CM_SHARED)
		return false;
	if (!cm->id->event)
		return !fetch(cm->id->channel, event, &owner);
	/* The step finished inside the call that started it. */
	copy_event(event, cm->id->event);
	device_notice(cm->id, event->type == RDMA_CM_EVENT_DEVICE_REMOVAL);
	rdma_ack_cm_event(cm->id->event);
	cm->id->event = NULL;
	return true;
}

static int set_flag(struct cm *cm, int name, bool on)
{
	int value = on;

	return rdma_set_option(cm->id, RDMA_OPTION_ID, name, &value, sizeof(value));
}

int cm_allow_reuse(struct cm *cm)
{
	return set_flag(cm, RDMA_OPTION_ID_REUSEADDR, true) ? last_error() : 0;
}

int cm_bind(struct cm *cm, const union addr *local, bool reuse, bool v6only)
{
	union addr copy = *local;
	int rc;

	if (reuse && cm_allow_reuse(cm))
		return last_error();
	if (local->sa.sa_family == AF_INET6 && set_flag(cm, RDMA_OPTION_ID_AFONLY, v6only))
		return last_error();
	library_enter();
	rc = rdma_bind_addr(cm->id, &copy.sa) ? last_error() : 0;
	device_notice(cm->id, false);
	library_leave();
	/* Before rdma-core 56, librdmacm finds no device whose GUID is 0, and crashes later. */
	if (!rc && !cm->id->verbs && !addr_is_any(local) && !addr_is_loopback(local))
		return -ENODEV;
	if (rc != -EADDRNOTAVAIL && rc != -ENODEV)
		return rc;
	if (!addr_is_local(local))
		return -EADDRNOTAVAIL;
	/* This is how the CM reports a clash that involves a wildcard. */
	return rc == -EADDRNOTAVAIL ? -EADDRINUSE : rc;
}

int cm_listen(struct cm *cm)
{
	int rc = cm_share(cm);

	/* The largest backlog: on overflow the kernel drops requests silently. We keep our own. */
	if (!rc && rdma_listen(cm->id, 0))
		rc = errno == EADDRNOTAVAIL ? -EADDRINUSE : last_error();
	return rc;
}

union addr cm_local(const struct rdma_cm_id *id)
{
	return addr_from(&id->route.addr.src_addr);
}

union addr cm_remote(const struct rdma_cm_id *id)
{
	return addr_from(&id->route.addr.dst_addr);
}

bool cm_request_is_for(const struct rdma_cm_id *request, const union addr *listener)
{
	const struct rdma_ib_addr *gids = &request->route.addr.addr.ibaddr;
	union addr local = cm_local(request);

	return !addr_is_loopback(listener) ||
	       (addr_is_loopback(&local) && !memcmp(&gids->sgid, &gids->dgid, sizeof(gids->sgid)));
}

/* On a synchronous id, EAGAIN means under way, and a failed step leaves its event to fetch. */
static enum reason started(const struct cm *cm, int result, enum reason otherwise)
{
	if (!result || cm->id->event || (cm->channel == CM_SYNCHRONOUS && errno == EAGAIN))
		return REASON_NONE;
	return errno == ENOMEM ? REASON_RESOURCES : otherwise;
}

/* Whether the CM would bind an id that has no device yet to one that librdmacm cannot find. */
static bool leads_to_lost_device(const union addr *remote)
{
	struct cm trial = { 0 };
	union addr source;
	bool is_found;

	if (!device_any_lacks_guid() || addr_source_for(remote, &source))
		return false;
	source = addr_with_port(&source, 0);
	is_found = !cm_open(&trial, NULL, RDMA_PS_TCP, CM_SHARED) &&
		   !cm_bind(&trial, &source, false, true) && trial.id->verbs;
	cm_close(&trial);
	return !is_found;
}

enum reason cm_resolve_addr(struct cm *cm, const union addr *remote, uint8_t tos)
{
	union addr copy = *remote;
	enum reason reason;

	if (!cm->id->verbs && leads_to_lost_device(remote))
		return REASON_NO_DEVICE;
	if (tos)
		rdma_set_option(cm->id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &tos, sizeof(tos));
	library_enter();
	reason = started(cm, rdma_resolve_addr(cm->id, NULL, &copy.sa, RESOLVE_TIMEOUT_MS),
			 REASON_NO_ROUTE);
	library_leave();
	return reason;
}

enum reason cm_resolve_route(struct cm *cm, const void *route, size_t route_size)
{
	enum reason reason;

	if (route)
		return started(cm,
			       rdma_set_option(cm->id, RDMA_OPTION_IB, RDMA_OPTION_IB_PATH,
					       (void *)route, route_size),
			       REASON_NO_ROUTE);
	/* This opens a socket to ibacm, if that is running, and asks it under a lock. */
	library_enter();
	reason = started(cm, rdma_resolve_route(cm->id, RESOLVE_TIMEOUT_MS), REASON_NO_ROUTE);
	library_leave();
	return reason;
}

enum reason cm_connect(struct cm *cm, struct rdma_conn_param *param)
{
	return started(cm, rdma_connect(cm->id, param), REASON_NO_ROUTE);
}

void cm_notify(struct cm *cm)
{
	cm->is_establishing = !rdma_notify(cm->id, IBV_EVENT_COMM_EST);
}

void cm_dismiss(struct rdma_cm_id *request, enum reason reason)
{
	if (reason)
		cm_reject(request, reason);
	destroy_id(request);
}

void cm_shut_down(void)
{
	struct rdma_event_channel *channel = atomic_exchange(&shared.channel, NULL);

	if (!channel)
		return;
	service_unwatch(channel->fd);
	os_private_remove(channel->fd);
	rdma_destroy_event_channel(channel);
}
