/* A datagram socket's endpoints: opening them, and driving them together. */
#include "core/clock.h"
#include "core/os.h"
#include "dgram/internal.h"

#include <stdlib.h>

static void endpoint_free(struct endpoint *endpoint)
{
	ud_close(&endpoint->ud);
	free(endpoint->slots);
	free(endpoint);
}

static enum reason endpoint_open(struct dgram *dgram, struct rdma_cm_id *id,
				 struct endpoint **opened)
{
	struct endpoint *endpoint = calloc(1, sizeof(*endpoint));
	enum reason reason;

	if (!endpoint)
		return REASON_RESOURCES;
	endpoint->ud.stats = dgram->stats;
	reason = ud_open(&endpoint->ud, id, dgram->config.rx_bytes);
	if (reason) {
		free(endpoint);
		return reason;
	}
	endpoint->slots = calloc(endpoint->ud.rx_slots, sizeof(*endpoint->slots));
	if (!endpoint->slots ||
	    os_epoll_add(dgram->fd, endpoint->ud.cq.channel->fd, EPOLLIN, NULL)) {
		endpoint_free(endpoint);
		return REASON_RESOURCES;
	}
	/* A thread may be asleep on our fd already. */
	cq_arm(&endpoint->ud.cq);
	SLIST_INSERT_HEAD(&dgram->endpoints, endpoint, next);
	*opened = endpoint;
	return REASON_NONE;
}

enum reason endpoint_for(struct dgram *dgram, struct rdma_cm_id *id, struct endpoint **endpoint)
{
	struct device *device;
	enum reason reason = device_of(id, &device);

	if (reason)
		return reason;
	SLIST_FOREACH(*endpoint, &dgram->endpoints, next)
		if ((*endpoint)->ud.device == device && (*endpoint)->ud.port == id->port_num)
			return REASON_NONE;
	return endpoint_open(dgram, id, endpoint);
}

int dgram_open(struct dgram *dgram)
{
	struct endpoint *endpoint;
	int rc;

	TAILQ_INIT(&dgram->idle);
	TAILQ_INIT(&dgram->busy);
	STAILQ_INIT(&dgram->inbox);
	dgram->next_deadline = NEVER;
	dgram->local = cm_local(dgram->listener->id);
	dgram->fd = os_private_add(os_epoll_create(EPOLL_CLOEXEC));
	rc = dgram->fd < 0 ? dgram->fd : 0;
	/* A wildcard has no device yet. */
	if (!rc && dgram->listener->id->verbs) {
		dgram->failure.reason = endpoint_for(dgram, dgram->listener->id, &endpoint);
		rc = -reason_errno(dgram->failure.reason);
	}
	if (!rc)
		rc = cm_listen(dgram->listener);
	if (rc)
		dgram_close(dgram);
	return rc;
}

void dgram_close(struct dgram *dgram)
{
	struct endpoint *endpoint;
	struct peer *peer;

	while ((peer = TAILQ_FIRST(&dgram->busy)) || (peer = TAILQ_FIRST(&dgram->idle)))
		peer_remove(dgram, peer);
	while ((endpoint = SLIST_FIRST(&dgram->endpoints))) {
		SLIST_REMOVE_HEAD(&dgram->endpoints, next);
		endpoint_free(endpoint);
	}
	os_private_close(dgram->fd);
}

static void drop_peers(struct dgram *dgram, struct peer_list *list, const struct endpoint *endpoint)
{
	for (struct peer *peer = TAILQ_FIRST(list), *next; peer; peer = next) {
		next = TAILQ_NEXT(peer, in_list);
		if (peer->endpoint == endpoint)
			peer_remove(dgram, peer);
	}
}

static void drop_endpoint(struct dgram *dgram, struct endpoint *endpoint)
{
	drop_peers(dgram, &dgram->busy, endpoint);
	drop_peers(dgram, &dgram->idle, endpoint);
	for (struct received *unread = STAILQ_FIRST(&dgram->inbox), *next; unread; unread = next) {
		next = STAILQ_NEXT(unread, next);
		if (unread->endpoint != endpoint)
			continue;
		STAILQ_REMOVE(&dgram->inbox, unread, received, next);
		dgram->stats->dropped_lost++;
	}
	SLIST_REMOVE(&dgram->endpoints, endpoint, endpoint, next);
	/* Some drivers refuse to destroy a channel on a removed device, and it stays readable. */
	os_epoll_ctl(dgram->fd, EPOLL_CTL_DEL, endpoint->ud.cq.channel->fd, NULL);
	endpoint_free(endpoint);
	dgram->failure = failure_here(REASON_DEVICE_REMOVED);
	dgram->error = ENETDOWN;
	dgram->edges |= POLLERR | POLLOUT;
}

void dgram_shed(struct dgram *dgram)
{
	for (struct endpoint *endpoint = SLIST_FIRST(&dgram->endpoints), *next; endpoint;
	     endpoint = next) {
		next = SLIST_NEXT(endpoint, next);
		if (endpoint->ud.device->gone)
			drop_endpoint(dgram, endpoint);
	}
}

void dgram_progress(struct dgram *dgram)
{
	bool was_writable = dgram_writable(dgram);
	struct endpoint *endpoint;
	struct peer *next;

	SLIST_FOREACH(endpoint, &dgram->endpoints, next) {
		bool had_failed = endpoint->ud.failed;

		receive_arrivals(dgram, endpoint);
		if (endpoint->ud.failed && !had_failed) {
			dgram->failure = failure_here(REASON_LINK);
			dgram->error = ENETDOWN;
			dgram->edges |= POLLERR;
		}
	}
	for (struct peer *peer = TAILQ_FIRST(&dgram->busy); peer; peer = next) {
		next = TAILQ_NEXT(peer, in_list);
		send_waiting(dgram, peer);
	}
	if (!was_writable && dgram_writable(dgram))
		dgram->edges |= POLLOUT;
}

bool dgram_arm(struct dgram *dgram)
{
	struct endpoint *endpoint;
	bool was_armed = true;

	SLIST_FOREACH(endpoint, &dgram->endpoints, next)
		was_armed &= cq_arm(&endpoint->ud.cq);
	return was_armed;
}

bool dgram_wake(struct dgram *dgram)
{
	struct endpoint *endpoint;
	bool disarmed = false;

	SLIST_FOREACH(endpoint, &dgram->endpoints, next)
		disarmed |= cq_wake(&endpoint->ud.cq);
	return disarmed;
}

bool dgram_writable(const struct dgram *dgram)
{
	const struct endpoint *endpoint;

	SLIST_FOREACH(endpoint, &dgram->endpoints, next)
		if (!endpoint->ud.failed && !ud_send_slot(&endpoint->ud))
			return false;
	return true;
}

bool dgram_has_backlog(const struct dgram *dgram)
{
	return dgram->waiting_bytes && !dgram_writable(dgram);
}

bool dgram_finished(const struct dgram *dgram)
{
	const struct endpoint *endpoint;

	SLIST_FOREACH(endpoint, &dgram->endpoints, next)
		if (!endpoint->ud.failed && endpoint->ud.sends_done != endpoint->ud.sends_posted)
			return false;
	return !dgram->waiting_bytes;
}
