/* Each thread's marker of being inside the library, and how it steps outside to sleep. */
#include "core/guard.h"

#include "core/clock.h"
#include "core/os.h"

THREAD_LOCAL struct guard guard;
atomic_bool guard_sees_handlers;

/* The handlers that now run may call us. */
COLD void guard_release_signals(void)
{
	sigset_t mask = guard.mask;

	guard.holds_signals = false;
	pthread_sigmask(SIG_SETMASK, &mask, NULL);
}

const sigset_t *guard_hold_signals(void)
{
	sigset_t before;
	sigset_t all;

	if (guard.holds_signals)
		return &guard.mask;
	sigfillset(&all);
	pthread_sigmask(SIG_BLOCK, &all, &before);
	/* A signal that was put off just now has done the same. */
	if (!guard.holds_signals)
		guard.mask = before;
	guard.holds_signals = true;
	return &guard.mask;
}

static void step_in(int saved_errno)
{
	errno = saved_errno;
	guard_enter();
}

static int poll_outside(struct pollfd *fds, nfds_t count, int64_t deadline, const sigset_t *mask)
{
	struct timespec left = deadline == NEVER ? (struct timespec){ 0 } : clock_until(deadline);
	int saved_errno = errno;
	int rc = os_result(os_ppoll(fds, count, deadline == NEVER ? NULL : &left, mask));

	step_in(saved_errno);
	return rc;
}

int guard_sleep(struct pollfd *fds, nfds_t count, int64_t deadline, const sigset_t *mask)
{
	sigset_t program = *guard_hold_signals();
	int rc;

	guard.holds_signals = false;
	guard_leave_quickly();
	rc = poll_outside(fds, count, deadline, mask ? mask : &program);
	guard.mask = program;
	guard.holds_signals = true;
	return rc;
}

/* False, and still inside, if signals are held. */
static bool step_out(void)
{
	guard_leave_quickly();
	if (!guard.holds_signals)
		return true;
	guard_enter();
	return false;
}

int guard_sleep_once(struct pollfd *fds, nfds_t count, int64_t deadline, const sigset_t *mask)
{
	if (step_out())
		return poll_outside(fds, count, deadline, mask);
	return guard_sleep(fds, count, deadline, mask);
}

int guard_peek(int fd)
{
	int saved_errno = guard.saved_errno;
	char byte;
	int rc;

	if (!step_out())
		return -EBUSY;
	rc = os_result(os_recv(fd, &byte, 1, MSG_PEEK));
	step_in(saved_errno);
	return rc;
}

/* A handler runs with its signal blocked, and one that was left by siglongjmp no longer does. */
bool guard_in_handler(void)
{
	if (guard.handling && !sigismember(guard_hold_signals(), guard.handling))
		guard.handling = 0;
	return guard.handling;
}
