/*
 * Marks a thread as inside the library, where errno is ours and cancellation is off:
 * libibverbs makes calls that are cancellation points while we hold locks.
 */
#ifndef SIDELANE_CORE_GUARD_H
#define SIDELANE_CORE_GUARD_H

#include "core/util.h"

#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>

struct guard {
	bool inside;
	int cancel_state; /* the program's */
	int saved_errno;  /* the program's */
	bool holds_signals;
	sigset_t mask; /* the program's, while holds_signals */
};

extern THREAD_LOCAL struct guard guard;

/* False in a signal handler that interrupted us, which might need a lock that we hold. */
static inline bool guard_enter(void)
{
	if (guard.inside)
		return false;
	guard.inside = true;
	__atomic_signal_fence(__ATOMIC_SEQ_CST);
	guard.saved_errno = errno;
	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &guard.cancel_state);
	return true;
}

/* The two halves of guard_leave. */
void guard_leave_with_signals(void);

static inline void guard_leave_quickly(void)
{
	int cancel_state = guard.cancel_state;

	errno = guard.saved_errno;
	__atomic_signal_fence(__ATOMIC_SEQ_CST);
	guard.inside = false;
	pthread_setcancelstate(cancel_state, NULL);
}

static inline void guard_leave(void)
{
	if (guard.holds_signals)
		guard_leave_with_signals();
	else
		guard_leave_quickly();
}

/*
 * Blocks all signals until guard_leave, and returns the program's mask. A call does this before its
 * first sleep, so that a signal that comes between two sleeps interrupts the second.
 */
const sigset_t *guard_hold_signals(void);
/* ppoll as the program would call it: outside the guard, and with its mask unless given one. */
int guard_sleep(struct pollfd *fds, nfds_t count, int64_t deadline, const sigset_t *mask);

/* Turns a negative errno into the public convention. */
static inline long guard_result(long result)
{
	if (result >= 0)
		return result;
	errno = (int)-result;
	return -1;
}

#endif
