/* Opens and closes a datagram socket, and drives its endpoints together. */
#include "core/clock.h"
#include "core/opening.h"
#include "core/os.h"
#include "dgram/internal.h"

#include <poll.h>

/* A real UDP socket may never need a queue pair, and a wildcard has no device yet. */
static enum reason prepare_device(struct dgram *dgram)
{
	struct rdma_cm_id *id = dgram->listener->id;
	struct endpoint *endpoint;

	if (!dgram->config.has_kernel)
		return id->verbs ? endpoint_for(dgram, id, &endpoint) : REASON_NONE;
	/* On iWARP, listening would take the TCP port of that number. */
	return (id->verbs ? device_is_iwarp_at(id) : device_any_is_iwarp()) ? REASON_IWARP
									    : REASON_NONE;
}

int dgram_open(struct dgram *dgram)
{
	int rc;

	TAILQ_INIT(&dgram->idle);
	TAILQ_INIT(&dgram->busy);
	STAILQ_INIT(&dgram->inbox);
	STAILQ_INIT(&dgram->spent);
	pieces_init(&dgram->pieces);
	dgram->next_deadline = NEVER;
	dgram->local = cm_local(dgram->listener->id);
	dgram->fd = OPEN_PRIVATE(os_epoll_create(EPOLL_CLOEXEC));
	rc = dgram->fd < 0 ? dgram->fd : 0;
	if (!rc) {
		dgram->failure.reason = prepare_device(dgram);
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
		receive_drop_unread(dgram, endpoint);
		endpoint_free(endpoint);
	}
	receive_free_spent(dgram);
	pieces_expire(&dgram->pieces, NEVER);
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
	dgram->stats->dropped_lost += receive_drop_unread(dgram, endpoint);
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

bool dgram_has_endpoint(const struct dgram *dgram)
{
	return !SLIST_EMPTY(&dgram->endpoints);
}

bool dgram_has_lost_device(const struct dgram *dgram)
{
	const struct endpoint *endpoint;

	SLIST_FOREACH(endpoint, &dgram->endpoints, next)
		if (endpoint->ud.device->gone)
			return true;
	return device_is_gone(dgram->listener->id);
}

static void poll_endpoints(struct dgram *dgram)
{
	struct endpoint *endpoint;

	SLIST_FOREACH(endpoint, &dgram->endpoints, next) {
		bool had_failed = endpoint->ud.failed;

		receive_arrivals(dgram, endpoint);
		if (endpoint->ud.failed && !had_failed) {
			dgram->failure = failure_here(REASON_LINK);
			dgram->error = ENETDOWN;
			dgram->edges |= POLLERR;
		}
	}
}

static bool has_packets_waiting(const struct dgram *dgram)
{
	return dgram->waiting_bytes || dgram->goodbyes_owed;
}

/* A soft device has finished with the send slots as soon as they are posted, so go round again. */
void dgram_progress(struct dgram *dgram)
{
	bool was_writable = dgram_writable(dgram);
	uint64_t posts;

	receive_free_spent(dgram);
	do {
		poll_endpoints(dgram);
		posts = dgram->stats->posts;
		for (struct peer *peer = TAILQ_FIRST(&dgram->busy), *next; peer; peer = next) {
			next = TAILQ_NEXT(peer, in_list);
			send_waiting(dgram, peer);
		}
	} while (has_packets_waiting(dgram) && dgram->stats->posts != posts);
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
	return has_packets_waiting(dgram) && !dgram_writable(dgram);
}

bool dgram_finished(const struct dgram *dgram)
{
	const struct endpoint *endpoint;

	SLIST_FOREACH(endpoint, &dgram->endpoints, next)
		if (!endpoint->ud.failed && endpoint->ud.sends_done != endpoint->ud.sends_posted)
			return false;
	return !has_packets_waiting(dgram);
}
