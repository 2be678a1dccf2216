/* Each thread's marker of being inside the library, and the signals that it holds meanwhile. */
#include "core/guard.h"

#include <unistd.h>

THREAD_LOCAL struct guard guard;
atomic_bool guard_sees_handlers;
atomic_bool guard_has_cancelled;

/*
 * glibc cancels an asynchronous thread with a signal. Once sent, that ignores the state, and it
 * strikes in any cancellation point even if the type is deferred by then. A cancellation point also
 * waits for such a signal, so pass one now, while we hold nothing.
 */
COLD int guard_defer_cancellation(void)
{
	int type = PTHREAD_CANCEL_DEFERRED;
	int saved_errno = errno;
	char byte;

	/* The signal has come, and the wait would be for the code that this handler holds up. */
	if (guard.amid_cancellation)
		return type;
	pthread_setcanceltype(PTHREAD_CANCEL_DEFERRED, &type);
	/*
	 * A canceller sets the flag and then reads our type, so one of us sees the other's change.
	 */
	if (type == PTHREAD_CANCEL_ASYNCHRONOUS && (guard_has_cancelled || !guard_sees_handlers) &&
	    read(-1, &byte, 0) < 0)
		errno = saved_errno;
	return type;
}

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

/* A handler runs with its signal blocked, and one that was left by siglongjmp no longer does. */
bool guard_in_handler(void)
{
	if (guard.handling && !sigismember(guard_hold_signals(), guard.handling))
		guard.handling = 0;
	return guard.handling;
}
