/* select, in terms of poll. */
#include "core/clock.h"
#include "core/opening.h"
#include "core/os.h"
#include "core/unwind.h"
#include "wait/calls.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>

#define ON_STACK 32
#define SETS 3
#define USEC_PER_SEC 1000000

/* For each set, what to ask poll, and which of its answers count. */
static const short asks[SETS] = { POLLIN, POLLOUT, POLLPRI };
static const short counts[SETS] = { POLLIN | POLLHUP | POLLERR, POLLOUT | POLLERR, POLLPRI };

/* Not FD_SET and its kin, which a fortified build stops at FD_SETSIZE. */
static unsigned long *word_of(fd_set *set, int fd)
{
	return (unsigned long *)set + fd / NFDBITS;
}

static unsigned long bit_of(int fd)
{
	return 1UL << (fd % NFDBITS);
}

bool select_has(fd_set *set, int fd)
{
	return set && (*word_of(set, fd) & bit_of(fd));
}

static bool program_has_fds(int first, int end)
{
	for (int fd = first; fd < end; fd++)
		if (!os_private_has(fd) && os_fcntl(fd, F_GETFD, 0) >= 0)
			return true;
	return false;
}

/* Programs pass their fd limit with ordinary sets, since the kernel stops at its table's size. */
static int clamp_to_table(int count)
{
	static const char key[] = "FDSize:";
	char status[1024];
	int saved_errno = errno;
	const char *line;
	long size;

	opening_read_text("/proc/self/status", status, sizeof(status));
	line = strstr(status, key);
	size = line ? strtol(line + strlen(key), NULL, 10) : INT32_MAX;
	/* Our own fds may be all that has made it grow. */
	if (line && size < count && os_private_next(FD_SETSIZE) >= 0)
		while (size > FD_SETSIZE && !program_has_fds((int)size / 2, (int)size))
			size /= 2;
	errno = saved_errno;
	return (int)CLAMP(size, FD_SETSIZE, count);
}

/* Counts the fds in any set, and lists the first room of them. */
static nfds_t list_fds(int count, fd_set *sets[SETS], struct pollfd *fds, nfds_t room)
{
	nfds_t listed = 0;

	for (int fd = 0; fd < count; fd++) {
		int events = 0;

		for (int set = 0; set < SETS; set++)
			if (select_has(sets[set], fd))
				events |= asks[set];
		if (events && listed < room)
			fds[listed] = (struct pollfd){ .fd = fd, .events = (short)events };
		listed += events != 0;
	}
	return listed;
}

static bool counts_for(const struct pollfd *entry, int set)
{
	return (entry->events & asks[set]) && (entry->revents & counts[set]);
}

/* poll reports a hang-up unasked. Such an fd is left out from then on, or we would spin. */
static int tally(struct pollfd *fds, nfds_t listed)
{
	int total = 0;

	for (nfds_t i = 0; i < listed; i++) {
		int before = total;

		if (fds[i].revents & POLLNVAL)
			return -EBADF;
		for (int set = 0; set < SETS; set++)
			total += counts_for(&fds[i], set);
		if (fds[i].revents && total == before)
			fds[i].fd = -1;
	}
	return total;
}

static void report(int count, fd_set *sets[SETS], const struct pollfd *fds, nfds_t listed)
{
	for (int set = 0; set < SETS; set++) {
		if (!sets[set])
			continue;
		memset(sets[set], 0, howmany((size_t)count, NFDBITS) * sizeof(unsigned long));
		for (nfds_t i = 0; i < listed; i++)
			if (counts_for(&fds[i], set))
				*word_of(sets[set], fds[i].fd) |= bit_of(fds[i].fd);
	}
}

static int run(struct pollfd *fds, nfds_t listed, int64_t timeout, const sigset_t *mask)
{
	bool timed = timeout && timeout != NEVER;
	int64_t deadline = timed ? clock_now() + timeout : 0;
	int rc;

	while ((rc = call_poll(fds, listed, timeout, mask)) > 0 && !(rc = tally(fds, listed)))
		if (timed)
			timeout = clock_left(deadline);
	return rc;
}

int call_pselect(int count, fd_set *sets[SETS], int64_t timeout, const sigset_t *mask)
{
	struct pollfd few[ON_STACK];
	struct pollfd *many = NULL;
	struct unwind unwind;
	nfds_t listed;
	int rc;

	if (count < 0)
		return -EINVAL;
	if (count > FD_SETSIZE)
		count = clamp_to_table(count);
	listed = list_fds(count, sets, few, ON_STACK);
	if (listed > ON_STACK) {
		many = calloc(listed, sizeof(*many));
		if (!many)
			return -ENOMEM;
		list_fds(count, sets, many, listed);
	}
	unwind_push(&unwind, free, many);
	rc = run(many ? many : few, listed, timeout, mask);
	unwind_pop(&unwind);
	if (rc >= 0)
		report(count, sets, many ? many : few, listed);
	free(many);
	return rc;
}

int call_select(int count, fd_set *sets[SETS], struct timeval *timeout)
{
	struct timespec left;
	int64_t start;
	int64_t span;
	int rc;

	if (!timeout)
		return call_pselect(count, sets, NEVER, NULL);
	if (timeout->tv_sec < 0 || timeout->tv_usec < 0)
		return -EINVAL;
	span = clock_span(MIN(timeout->tv_sec, INT64_MAX / 2) + timeout->tv_usec / USEC_PER_SEC,
			  timeout->tv_usec % USEC_PER_SEC * MICROSECOND);
	if (!span || span == NEVER)
		return call_pselect(count, sets, span, NULL);
	start = clock_now();
	rc = call_pselect(count, sets, span, NULL);
	left = clock_until(start + span);
	*timeout = (struct timeval){ left.tv_sec, left.tv_nsec / MICROSECOND };
	return rc;
}
