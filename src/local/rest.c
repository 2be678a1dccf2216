/*
 * Builds a socket that ends as a connection would have, for code that we do not control. The
 * kernel's own socket cannot, if a dead peer's bytes are with us or we have taken its error.
 */
#include "local/internal.h"

#include <fcntl.h>
#include <sys/mman.h>

struct loop {
	int near; /* for the program */
	int far;
};

static bool has_name(int fd, const union addr *name)
{
	union addr own;
	socklen_t size = sizeof(own);

	return !os_call(getsockname, fd, &own, &size) && addr_equal(&own, name);
}

/* Connects two sockets over loopback. Any local user could connect first, so check who has. */
static bool open_loop(struct loop *loop)
{
	union addr name = { .in = { .sin_family = AF_INET,
				    .sin_addr = { htonl(INADDR_LOOPBACK) } } };
	socklen_t size = sizeof(name.in);
	int listener = os_socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);

	*loop = (struct loop){ os_socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), -1 };
	if (!os_call(bind, listener, &name, size) && !os_call(listen, listener, SOMAXCONN) &&
	    !os_call(getsockname, listener, &name, &size) &&
	    !os_call(connect, loop->near, &name, size)) {
		os_call(ppoll, (&(struct pollfd){ listener, POLLIN, 0 }), 1,
			(&(struct timespec){ .tv_nsec = ENDING_WAIT }));
		loop->far = os_call(accept4, listener, &name, &size, SOCK_CLOEXEC);
	}
	os_close(listener);
	return loop->far >= 0 && has_name(loop->near, &name);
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

static bool fill_from_tcp(const struct flow *flow, int fd, size_t size)
{
	void *bytes = size ? os_map(size) : NULL;
	bool filled = bytes && flow_peek(flow, bytes, size) && fill(fd, bytes, size);

	if (bytes)
		munmap(bytes, size);
	return filled || !size;
}

/* A dying process closes its sockets just after its death shows. If not, another holds them. */
static uint32_t await_end(const struct local *local)
{
	struct naps naps = { .deadline = local_kept(local) ? clock_now() + ENDING_WAIT : 0 };
	uint32_t events;

	while (!(events = os_events(local->lane.flow->fd, POLLRDHUP)) && os_nap(&naps))
		continue;
	return events;
}

/* Closes the far end so that the near one is left with this error, or with none. */
static void end_loop(const struct local *local, struct loop loop, bool resets, int error)
{
	static const struct linger none = { .l_onoff = 1 };

	if (local->ending & ENDED_WRITES)
		os_call(shutdown, loop.near, SHUT_WR);
	if (resets && error != ECONNRESET)
		os_call(shutdown, loop.far, SHUT_WR);
	/* A reset would overtake bytes that are unsent, and an end of stream must not hide that. */
	if (resets && (error || !flow_unsent(&(struct flow){ .fd = loop.far })))
		os_setsockopt(loop.far, SOL_SOCKET, SO_LINGER, &none, sizeof(none));
	os_close(loop.far);
	if (resets && !error)
		os_get_int(loop.near, SOL_SOCKET, SO_ERROR);
}

int local_copy_rest(const struct local *local)
{
	const struct flow *flow = local->lane.flow;
	bool is_kept = local->rx == IN_KEPT && (local_kept(local) || local_shows_ending(local));
	uint32_t events = is_kept || flow->error ? await_end(local) : 0;
	size_t queued = events ? flow_queued(flow) : 0;
	bool was_closed = local->translates && !(local->ending & ENDED_RESET);
	int error = local->latched ? ECONNRESET : flow->error;
	struct loop loop;

	if (!events || (is_kept && queued != local_tcp_left(local)))
		return -1;
	if (!error && !local_shows_ending(local) && (events & POLLERR))
		error = ECONNRESET;
	if (!open_loop(&loop) || !fill_from_tcp(flow, loop.far, queued) ||
	    !fill(loop.far, local->kept.bytes + local->kept.start, local_kept(local))) {
		os_close(loop.near);
		os_close(loop.far);
		return -1;
	}
	end_loop(local, loop, !was_closed && (error || (events & POLLHUP)), error);
	os_fcntl(loop.near, F_SETFL, os_fcntl(flow->fd, F_GETFL, 0));
	return loop.near;
}

void local_forget_rest(struct local *local)
{
	receiving_drop_kept(local);
	local->lane.identity = flow_identity(local->lane.flow->fd);
	local->lane.tcp_news = true;
	local->rx = IN_DONE;
}
