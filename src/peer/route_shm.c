/* The route to a peer on this host. */
#include "core/os.h"
#include "peer/peer.h"
#include "peer/route.h"
#include "shm/shm.h"

#define TRIM_WORTH KIB(32)

struct shm_route {
	struct route route;
	int listener;	  /* or -1, as is caller */
	int caller;	  /* accepted, and yet to send its memory */
	uint32_t queued;  /* the stream's, at the last tick */
	uint32_t trimmed; /* the same, when its ring's pages were last freed */
	struct shm shm;
	struct stream stream;
};

#define shm_of(base) container_of(base, struct shm_route, route)

static void init(struct route *route)
{
	shm_of(route)->listener = shm_of(route)->caller = -1;
	route->stream = &shm_of(route)->stream;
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

	stream_init(route->stream, &shm_of(route)->shm.link, SHM_CREDITS, 0, &route->stats);
	peer = stream_hello(route->stream);
	peer.sidelane = true;
	peer.lane_port = addr_port(&route->remote);
	stream_meet(route->stream, &peer);
	stream_release(route->stream);
	route->state = ROUTE_LINKED;
	route->due = clock_now() + TRIM_INTERVAL;
}

static bool is_plausible(struct route *route, int socket)
{
	bool plausible = peer_user_is_plausible(peer_user(socket), &route->local, &route->remote);

	if (!plausible)
		route->refusals++;
	return plausible;
}

static void listen_for_peer(struct route *route)
{
	int fd = shm_listen(&route->local, &route->remote);
	int rc = fd < 0 ? fd : service_watch(&route->owner->task, fd, EPOLLIN);

	shm_of(route)->listener = MAX(fd, -1);
	if (rc)
		route->failure = reason_of(rc);
}

static void take_memory(struct route *route)
{
	struct shm_route *by = shm_of(route);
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
	struct shm_route *by = shm_of(route);
	int caller;

	if (by->caller >= 0)
		take_memory(route);
	caller = by->listener >= 0 ? shm_accept(by->listener) : -EAGAIN;
	if (caller < 0) {
		if (caller != -EAGAIN && caller != -ECONNABORTED)
			route->failure = REASON_RESOURCES;
		return;
	}
	if (!is_plausible(route, caller) || service_watch(&route->owner->task, caller, EPOLLIN)) {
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
		rc = shm_open_link(&shm_of(route)->shm, memory, socket, true);
	os_private_close(memory);
	return rc;
}

static void dial(struct route *route)
{
	int socket = shm_dial(&route->remote, &route->local);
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
	struct shm_route *by = shm_of(route);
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
	const struct shm *shm = &shm_of(route)->shm;

	name_link(ours, shm, geteuid());
	name_link(theirs, shm, peer_user(shm->link.fd));
}

static void stop(struct route *route)
{
	shm_halt(&shm_of(route)->shm);
	stream_progress(route->stream);
	stream_kill(route->stream, REASON_NONE);
}

static void free_route(struct route *route)
{
	close_watched(&shm_of(route)->listener);
	close_watched(&shm_of(route)->caller);
	shm_close(&shm_of(route)->shm);
}

const struct route_kind route_shm = {
	.size = sizeof(struct shm_route),
	.init = init,
	.listen = listen_for_peer,
	.dial = dial,
	.take_calls = take_calls,
	.tick = tick,
	.name_links = name_links,
	.stop = stop,
	.free = free_route,
};
