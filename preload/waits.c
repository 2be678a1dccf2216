/* The poll, select and epoll families, in terms of the readiness engine. */
#include "shim.h"

bool shim_polls_ours(const struct pollfd *fds, nfds_t count)
{
	if (!fds || !atomic_load(&table_end))
		return false;
	for (nfds_t i = 0; i < count; i++)
		if (is_ours(fds[i].fd))
			return true;
	return false;
}

bool shim_selects_ours(int count, fd_set *in, fd_set *out, fd_set *urgent)
{
	int end = MIN(count, atomic_load(&table_end));

	for (int fd = 0; fd < end; fd++)
		if (is_ours(fd) &&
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

int shim_epoll_pwait(int set, struct epoll_event *events, int max, int timeout,
		     const sigset_t *mask)
{
	return call_epoll_wait(set, events, max, clock_span_ms(timeout), mask);
}

int shim_epoll_pwait2(int set, struct epoll_event *events, int max, const struct timespec *timeout,
		      const sigset_t *mask)
{
	int64_t span = clock_span_of(timeout);

	return span < 0 ? -EINVAL : call_epoll_wait(set, events, max, span, mask);
}
