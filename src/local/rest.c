/*
 * Makes the kernel's socket end as the connection would have, for a holder that lacks our lane. The
 * connection is over by then, so the socket is connected anew, to one of ours that sends the rest.
 */
#include "local/internal.h"

#include <sys/mman.h>

/*
 * The listener has the peer's IP address, since the socket's next holder may grant rights by that.
 * The connection that it accepts is reset if we die before all is sent.
 */
static int open_listener(const struct flow *flow)
{
	union addr name = addr_with_port(&flow->remote, 0);
	int listener = os_socket(name.sa.sa_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);

	flow_set_resetting(listener, true);
	if (!os_call(bind, listener, &name, addr_size(&name)) &&
	    !os_call(listen, listener, SOMAXCONN))
		return listener;
	os_close(listener);
	return -1;
}

/* Returns the far end, or -1. Anyone could connect to the listener first, so check who has. */
static int reconnect(int fd, int listener)
{
	struct naps naps = { .deadline = clock_now() + ENDING_WAIT };
	union addr name = addr_of_socket(listener, false);
	union addr to;
	socklen_t to_size = sizeof(to);

	addr_export(&name, os_get_int(fd, SOL_SOCKET, SO_DOMAIN), &to.sa, &to_size);
	flow_reset(fd);
	os_call(connect, fd, &to, to_size);
	do {
		socklen_t size = sizeof(name);
		int far = os_call(accept4, listener, &name, &size, SOCK_CLOEXEC);
		union addr near = addr_of_socket(fd, false);

		if (far >= 0 && addr_equal(&name, &near)) {
			/* A socket that does not block counts as connected only after this. */
			os_call(connect, fd, &to, to_size);
			return far;
		}
		os_close(far);
	} while (os_nap(&naps));
	return -1;
}

static bool fill(int fd, void *bytes, size_t size)
{
	struct flow flow = { .fd = fd };
	struct iovec part;
	struct cursor from = cursor_over(&part, bytes, size);

	while (from.left && flow_put_forcibly(&flow, &from) > 0)
		continue;
	flow_push(&flow);
	return !from.left;
}

/* A dying process closes its sockets just after its death shows. If not, another holds them. */
static uint32_t await_end(const struct local *local)
{
	struct naps naps = { .deadline = local->peer_died_at + ENDING_WAIT };
	uint32_t events;

	while (!(events = flow_events(local->lane.flow) & FLOW_ENDED) && os_nap(&naps))
		continue;
	return events;
}

/* A socket that is shut down both ways may have a live peer, and bytes for it. */
static void await_transmission(const struct flow *flow)
{
	struct naps naps = { .deadline = clock_now() + ENDING_WAIT };

	while (flow_unsent(flow) && flow_state(flow) != TCP_CLOSE && os_nap(&naps))
		continue;
}

/* Closes the far end so that the near one is left with this error, or with none. */
static void end_connection(const struct local *local, int far, bool resets, int error)
{
	int near = local->lane.flow->fd;

	if (local->ending & ENDED_WRITES)
		os_call(shutdown, near, SHUT_WR);
	if (resets && error != ECONNRESET)
		os_call(shutdown, far, SHUT_WR);
	/* A reset would overtake bytes that are unsent, and an end of stream must not hide that. */
	flow_set_resetting(far, resets && (error || !flow_unsent(&(struct flow){ .fd = far })));
	os_close(far);
	if (resets && !error)
		os_get_int(near, SOL_SOCKET, SO_ERROR);
}

/* Returns a socket that has sent ours the bytes of its queue and then the kept ones, or -1. */
static int send_rest(const struct local *local, size_t queued)
{
	const struct flow *flow = local->lane.flow;
	void *bytes = queued ? os_map(queued) : NULL;
	bool has_bytes = !queued || (bytes && flow_peek(flow, bytes, queued));
	int listener = has_bytes ? open_listener(flow) : -1;
	int far = listener >= 0 ? reconnect(flow->fd, listener) : -1;

	if (far < 0 || !fill(far, bytes, queued) ||
	    !fill(far, local->kept.bytes + local->kept.start, local_kept(local))) {
		if (listener >= 0)
			flow_reset(flow->fd);
		os_close(far);
		far = -1;
	}
	os_close(listener);
	if (bytes)
		munmap(bytes, queued);
	return far;
}

bool rest_put_back(struct local *local)
{
	struct flow *flow = local->lane.flow;
	bool is_kept = local_kept(local) || local_shows_ending(local);
	uint32_t events = (is_kept || flow->error) && local->tx == OUT_DONE ? await_end(local) : 0;
	size_t queued = events ? flow_queued(flow) : 0;
	bool was_closed = local->translates && !(local->ending & ENDED_RESET);
	int error = local->latched ? ECONNRESET : flow->error;
	int far;

	if (!events || (is_kept && queued != local_tcp_left(local)))
		return false;
	if (!error && !local_shows_ending(local) && (events & POLLERR))
		error = ECONNRESET;
	await_transmission(flow);
	local_hold(local, HOLD_BYTES);
	/* A fork would keep the far end open. */
	os_hold_forks();
	far = send_rest(local, queued);
	if (far >= 0)
		end_connection(local, far, !was_closed && (error || (events & POLLHUP)), error);
	os_release_forks();
	return far >= 0;
}
