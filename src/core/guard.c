/* Each thread's marker of being inside the library, and how it steps outside to sleep. */
#include "core/guard.h"

#include "core/clock.h"
#include "core/os.h"

THREAD_LOCAL struct guard guard;

/* Leaves signals as they are. */
static void step_out(void)
{
	guard.holds_signals = false;
	guard_leave_quickly();
}

/* The handlers that now run may call us. */
COLD void guard_leave_with_signals(void)
{
	sigset_t mask = guard.mask;

	step_out();
	pthread_sigmask(SIG_SETMASK, &mask, NULL);
}

const sigset_t *guard_hold_signals(void)
{
	sigset_t all;

	if (!guard.holds_signals) {
		sigfillset(&all);
		pthread_sigmask(SIG_BLOCK, &all, &guard.mask);
		guard.holds_signals = true;
	}
	return &guard.mask;
}

int guard_sleep(struct pollfd *fds, nfds_t count, int64_t deadline, const sigset_t *mask)
{
	sigset_t program = *guard_hold_signals();
	struct timespec left = clock_until(deadline);
	int saved_errno = guard.saved_errno;
	int rc;

	step_out();
	rc = os_result(
		os_ppoll(fds, count, deadline == NEVER ? NULL : &left, mask ? mask : &program));
	errno = saved_errno;
	guard_enter();
	guard.mask = program;
	guard.holds_signals = true;
	return rc;
}
