/*
 * Marks a thread as inside the library, where errno is ours and cancellation is off:
 * libibverbs makes calls that are cancellation points while we hold locks.
 */
#ifndef SIDELANE_CORE_GUARD_H
#define SIDELANE_CORE_GUARD_H

#include "core/util.h"

#include <pthread.h>
#include <stdbool.h>

struct guard {
	bool inside;
	int cancel_state; /* the program's */
	int saved_errno;  /* the program's */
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

static inline void guard_leave(void)
{
	int cancel_state = guard.cancel_state;

	errno = guard.saved_errno;
	__atomic_signal_fence(__ATOMIC_SEQ_CST);
	guard.inside = false;
	pthread_setcancelstate(cancel_state, NULL);
}

/* Turns a negative errno into the public convention. */
static inline long guard_result(long result)
{
	if (result >= 0)
		return result;
	errno = (int)-result;
	return -1;
}

#endif
