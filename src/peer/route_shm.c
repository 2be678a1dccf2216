/* The route to a peer on this host. */
#include "core/os.h"
#include "peer/route.h"

#define TRIM_WORTH KIB(32)

static void init(struct route *route)
{
	route->by_shm.listener = route->by_shm.caller = -1;
	route->stream = &route->by_shm.stream;
}

static void close_watched(int *fd)
{
	if (*fd >= 0)
		service_unwatch(*fd);
	shm_close_socket(*fd);
	*fd = -1;
}

static enum reason reason_of(int error)
{
	return error == -EADDRINUSE ? REASON_PORT_TAKEN : REASON_RESOURCES;
}

/* The two halves are alike, so our own hello describes the peer's. */
static void start_stream(struct route *route)
{
	struct hello peer;

	stream_init(route->stream, &route->by_shm.shm.link, SHM_CREDITS, 0, &route->stats);
	peer = stream_hello(route->stream);
	peer.sidelane = true;
	peer.lane_port = addr_port(&route->flow->remote);
	stream_meet(route->stream, &peer);
	stream_release(route->stream);
	route->state = ROUTE_LINKED;
	route->due = clock_now() + TRIM_INTERVAL;
}

static bool is_plausible(struct route *route, int socket)
{
	bool plausible = shm_user_is_plausible(shm_peer_user(socket), &route->flow->local,
					       &route->flow->remote);

	if (!plausible)
		route->refusals++;
	return plausible;
}

static void listen_for_peer(struct route *route)
{
	int fd = shm_listen(&route->flow->local, &route->flow->remote);
	int rc = fd < 0 ? fd : service_watch(route->hooks.task, fd);

	route->by_shm.listener = MAX(fd, -1);
	if (rc)
		route->failure = reason_of(rc);
}

static void take_memory(struct route *route)
{
	struct route_by_shm *by = &route->by_shm;
	int memory = shm_receive_memory(by->caller);
	int rc = memory < 0 ? memory : shm_open_link(&by->shm, memory, by->caller, false);

	if (rc)
		shm_close_stranger(memory);
	else
		os_private_close(memory);
	if (rc == -EAGAIN)
		return;
	if (rc == -EMFILE || rc == -ENOMEM)
		route->failure = REASON_RESOURCES;
	else if (rc && rc != -ECONNRESET)
		route->refusals++;
	if (rc) {
		close_watched(&by->caller);
		return;
	}
	service_unwatch(by->caller);
	by->caller = -1;
	close_watched(&by->listener);
	start_stream(route);
}

/* A later caller takes the place of one that is silent. */
static void take_calls(struct route *route)
{
	struct route_by_shm *by = &route->by_shm;
	int caller;

	if (by->caller >= 0)
		take_memory(route);
	caller = by->listener >= 0 ? shm_accept(by->listener) : -EAGAIN;
	if (caller < 0) {
		if (caller != -EAGAIN && caller != -ECONNABORTED)
			route->failure = REASON_RESOURCES;
		return;
	}
	if (!is_plausible(route, caller) || service_watch(route->hooks.task, caller)) {
		shm_close_socket(caller);
		return;
	}
	close_watched(&by->caller);
	by->caller = caller;
	take_memory(route);
}

static int offer_memory(struct route *route, int socket)
{
	int memory = shm_create();
	int rc = memory < 0 ? memory : shm_send_memory(socket, memory);

	if (!rc)
		rc = shm_open_link(&route->by_shm.shm, memory, socket, true);
	os_private_close(memory);
	return rc;
}

static void dial(struct route *route)
{
	int socket = shm_dial(&route->flow->remote, &route->flow->local);
	int rc = socket;

	if (socket >= 0)
		rc = is_plausible(route, socket) ? offer_memory(route, socket) : -EPERM;
	if (!rc) {
		start_stream(route);
		return;
	}
	shm_close_socket(socket);
	route->refused = true;
	if (rc == -ECONNREFUSED || rc == -EAGAIN || rc == -EPIPE)
		route_wait_for_peer(route);
	else
		route->failure = socket >= 0 && rc == -EPERM ? REASON_NO_PEER : reason_of(rc);
}

/* An idle lane gives back the pages that its bytes have passed through. */
static int64_t tick(struct route *route, int64_t now)
{
	struct route_by_shm *by = &route->by_shm;
	const struct stream_tx *tx = &route->stream->tx;

	if (tx->queued == by->queued && tx->acked - by->trimmed >= TRIM_WORTH) {
		shm_trim(&by->shm, tx->queued, SHM_RING - stream_unacked(route->stream));
		by->trimmed = tx->acked;
	}
	by->queued = tx->queued;
	/* On whole seconds, so that many idle lanes share one wake-up. */
	return now - now % SECOND + TRIM_INTERVAL;
}

static void name_link(struct party *party, const struct shm *shm, uid_t user)
{
	memcpy(party->link_name, shm->name, SHM_NAME_SIZE);
	memcpy(party->link_name + SHM_NAME_SIZE, &user, sizeof(user));
}

/* A relay could give both ends the same memory, but each would then name the relay's user. */
static void name_links(const struct route *route, struct party *ours, struct party *theirs)
{
	const struct shm *shm = &route->by_shm.shm;

	name_link(ours, shm, geteuid());
	name_link(theirs, shm, shm_peer_user(shm->link.fd));
}

static void stop(struct route *route)
{
	shm_halt(&route->by_shm.shm);
	stream_progress(route->stream);
	stream_kill(route->stream, REASON_NONE);
}

static void free_route(struct route *route)
{
	close_watched(&route->by_shm.listener);
	close_watched(&route->by_shm.caller);
	shm_close(&route->by_shm.shm);
}

const struct route_kind route_shm = {
	.init = init,
	.listen = listen_for_peer,
	.dial = dial,
	.take_calls = take_calls,
	.tick = tick,
	.name_links = name_links,
	.stop = stop,
	.free = free_route,
};
