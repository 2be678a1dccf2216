/* The poll, select and epoll families, in terms of the readiness engine. */
#include "core/os.h"
#include "rdma/merge.h"
#include "shim.h"

#include <fcntl.h>

/* A set may get a lane while the caller sleeps on its fd. */
static bool needs_us(int fd)
{
	return is_carried(fd) || (is_ours(fd) && !table_has_socket(fd) && !self_restricted);
}

/* Bytes held for merging must leave before any wait, and ours see to that. */
static bool holds_bytes(void)
{
	return merge_run.hold && !guard.inside && !self_restricted;
}

bool shim_polls_ours(const struct pollfd *fds, nfds_t count)
{
	if (holds_bytes())
		return true;
	if (!fds || !atomic_load(&table_end))
		return false;
	for (nfds_t i = 0; i < count; i++)
		if (needs_us(fds[i].fd))
			return true;
	return false;
}

bool shim_selects_ours(int count, fd_set *in, fd_set *out, fd_set *urgent)
{
	int end = MIN(count, atomic_load(&table_end));

	if (holds_bytes())
		return true;
	/* The kernel would read past an fd_set, as far as our fds have made its table reach. */
	if (count > FD_SETSIZE && !guard.inside && !self_restricted &&
	    os_private_next(FD_SETSIZE) >= 0)
		return true;
	for (int fd = 0; fd < end; fd++)
		if (needs_us(fd) &&
		    (select_has(in, fd) || select_has(out, fd) || select_has(urgent, fd)))
			return true;
	return false;
}

int shim_poll(struct pollfd *fds, nfds_t count, int timeout)
{
	return call_poll(fds, count, clock_span_ms(timeout), NULL);
}

int shim_ppoll(struct pollfd *fds, nfds_t count, const struct timespec *timeout,
	       const sigset_t *mask)
{
	int64_t span = clock_span_of(timeout);

	return span < 0 ? -EINVAL : call_poll(fds, count, span, mask);
}

int shim_select(int count, fd_set *in, fd_set *out, fd_set *urgent, struct timeval *timeout)
{
	fd_set *sets[] = { in, out, urgent };

	return call_select(count, sets, timeout);
}

int shim_pselect(int count, fd_set *in, fd_set *out, fd_set *urgent, const struct timespec *timeout,
		 const sigset_t *mask)
{
	fd_set *sets[] = { in, out, urgent };
	int64_t span = clock_span_of(timeout);

	return span < 0 ? -EINVAL : call_pselect(count, sets, span, mask);
}

/* A set that came through exec or a raw call may be waited on in ways that we do not see. */
int shim_epoll_ctl(int set, int op, int fd, struct epoll_event *event)
{
	if (is_direct(fd) || (is_ours(set) && !table_has_socket(set)))
		return is_socket(fd) || is_ours(set) ? call_epoll_ctl(set, op, fd, event)
						     : CALL_PASS;
	if (op == EPOLL_CTL_ADD && shim_has_real_sockets() && os_fcntl(set, F_GETFD, 0) >= 0)
		shim_hand_over(fd, REASON_RAW_WAIT);
	return CALL_PASS;
}

/* The program's own call, while the kernel has all of a set's sockets. */
struct kernel_wait {
	int set;
	struct epoll_event *events;
	int max;
	int64_t span;
	const sigset_t *mask;
	int64_t start;
	unsigned int ticket;
};

static struct kernel_wait begin_wait(int set, struct epoll_event *events, int max, int64_t span,
				     const sigset_t *mask)
{
	return (struct kernel_wait){ set,
				     events,
				     max,
				     span,
				     mask,
				     span && span != NEVER ? clock_now() : 0,
				     call_epoll_begin(set) };
}

/* If all that woke it was a lane that has begun meanwhile, the rest of the wait is ours. */
static int end_wait(const struct kernel_wait *wait, int count)
{
	int kept = count < 0 ? last_error()
			     : call_epoll_sift(wait->set, wait->ticket, wait->events, count,
					       wait->max);

	if (kept || !count)
		return kept;
	return call_epoll_wait(wait->set, wait->events, wait->max,
			       wait->start ? clock_left(wait->start + wait->span) : wait->span,
			       wait->mask);
}

static bool is_our_wait(int set)
{
	return current_mode == MODE_DIRECT || holds_bytes() ||
	       (call_epoll_is_ours(set) && !self_restricted);
}

int shim_epoll_pwait(int set, struct epoll_event *events, int max, int timeout,
		     const sigset_t *mask)
{
	struct kernel_wait wait;

	if (is_our_wait(set))
		return call_epoll_wait(set, events, max, clock_span_ms(timeout), mask);
	if (self_restricted)
		return CALL_PASS;
	wait = begin_wait(set, events, max, clock_span_ms(timeout), mask);
	return end_wait(&wait, REAL(epoll_pwait)(set, events, max, timeout, mask));
}

int shim_epoll_pwait2(int set, struct epoll_event *events, int max, const struct timespec *timeout,
		      const sigset_t *mask)
{
	int64_t span = clock_span_of(timeout);
	struct kernel_wait wait;

	if (span < 0)
		return -EINVAL;
	if (is_our_wait(set))
		return call_epoll_wait(set, events, max, span, mask);
	if (self_restricted)
		return CALL_PASS;
	wait = begin_wait(set, events, max, span, mask);
	return end_wait(&wait, REAL(epoll_pwait2)(set, events, max, timeout, mask));
}
