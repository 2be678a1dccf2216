/*
 * Makes a socket whose connection is over show bytes or an error that the kernel no longer has. The
 * socket is connected anew, to one of ours that sends the bytes and then ends in the right way.
 */
#include "core/clock.h"
#include "core/opening.h"
#include "core/os.h"
#include "lane/flow.h"
#include "peer/peer.h"

#include <sys/mman.h>

/* The connection that it accepts is reset if we die before all is sent. */
static int open_listener(const union addr *address)
{
	union addr name = addr_with_port(address, 0);
	int listener = OPEN_PRIVATE(
		os_socket(name.sa.sa_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));

	flow_set_resetting(listener, true);
	if (!os_call(bind, listener, &name, addr_size(&name)) &&
	    !os_call(listen, listener, SOMAXCONN))
		return listener;
	os_private_close(listener);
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
		int far = OPEN_PRIVATE(os_call(accept4, listener, &name, &size, SOCK_CLOEXEC));
		union addr near = addr_of_socket(fd, false);

		if (far >= 0 && addr_equal(&name, &near)) {
			/* A socket that does not block counts as connected only after this. */
			os_call(connect, fd, &to, to_size);
			return far;
		}
		os_private_close(far);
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

/* Closes the far end so that the near one is left with the rest's error, or with none. */
static void end_connection(int near, int far, const struct rest *rest)
{
	if (rest->is_shut_down)
		os_call(shutdown, near, SHUT_WR);
	if (rest->resets && rest->error != ECONNRESET)
		os_call(shutdown, far, SHUT_WR);
	/* A reset would overtake bytes that are unsent, and an end of stream must not hide that. */
	flow_set_resetting(far, rest->resets &&
					(rest->error || !flow_unsent(&(struct flow){ .fd = far })));
	os_private_close(far);
	if (rest->resets && !rest->error)
		os_get_int(near, SOL_SOCKET, SO_ERROR);
}

/* Returns a socket that has sent ours the bytes of its queue and then the rest's, or -1. */
static int send_rest(const struct flow *flow, const union addr *from, const struct rest *rest)
{
	size_t queued = flow_queued(flow);
	void *bytes = queued ? os_map(queued) : NULL;
	bool has_bytes = !queued || (bytes && flow_peek(flow, bytes, queued));
	int listener = has_bytes ? open_listener(from) : -1;
	int far = listener >= 0 ? reconnect(flow->fd, listener) : -1;

	if (far < 0 || !fill(far, bytes, queued) || !fill(far, rest->bytes, rest->size)) {
		if (listener >= 0)
			flow_reset(flow->fd);
		os_private_close(far);
		far = -1;
	}
	os_private_close(listener);
	if (bytes)
		munmap(bytes, queued);
	return far;
}

/* Only a reset leaves the socket without a peer, and none may overtake bytes. */
static bool end_without_peer(const struct flow *flow, int far, const struct rest *rest)
{
	struct naps naps = { .deadline = clock_now() + ENDING_WAIT };
	struct flow theirs = { .fd = far };
	struct rest reset = *rest;
	bool is_whole;

	if (flow_unsent(&theirs))
		flow_widen_window(flow, flow_queued(flow) + flow_unsent(&theirs));
	while (flow_unsent(&theirs) && os_nap(&naps))
		flow_peek(flow, &(char){ 0 }, 1);
	is_whole = !flow_unsent(&theirs);
	reset.resets = true;
	reset.error = is_whole ? rest->error : ECONNRESET;
	end_connection(flow->fd, far, &reset);
	return is_whole;
}

/* The socket's next holder may grant rights by the peer's address, so it must never see another. */
bool flow_put_back(const struct flow *flow, const struct rest *rest)
{
	bool is_here = peer_has_our_address(&flow->remote);
	bool is_whole;
	int far;

	/* A fork would keep the far end open. */
	os_hold_forks();
	far = send_rest(flow, is_here ? &flow->remote : &flow->local, rest);
	is_whole = far >= 0;
	if (is_whole && is_here)
		end_connection(flow->fd, far, rest);
	else if (is_whole)
		is_whole = end_without_peer(flow, far, rest);
	os_release_forks();
	return is_whole;
}
