/*
 * Marks a thread as inside the library, where errno is ours and cancellation is off:
 * libibverbs makes calls that are cancellation points while we hold locks.
 */
#ifndef SIDELANE_CORE_GUARD_H
#define SIDELANE_CORE_GUARD_H

#include "core/os.h"

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>

enum {
	HANDLED_RESTARTING = 1,
	HANDLED_INTERRUPTING = 2,
};

/* Nobody can cancel the only thread of a process. */
#define CANCEL_STATE_UNTOUCHED (-1)

struct guard {
	bool inside;
	int cancel_state; /* the program's */
	int cancel_type;  /* the same, if we have changed it; else deferred */
	int saved_errno;  /* the program's */
	int *errno_at;	  /* since asking libc is a call */
	volatile bool holds_signals;
	sigset_t mask;	 /* the program's, while holds_signals */
	bool shares_cpu; /* with the peer that it last sent to, which spinning would only hold up */
			 /* With guard_sees_handlers: */
	volatile int handled; /* the kinds of handler that have run; a sleeper clears it */
	int missed; /* those that ran as a sleep ended well, and so must end the call's next one */
	struct timespec futex_limit;	 /* of a sleep on a futex; each handler clears it */
	bool slept;			 /* in this call */
	volatile int handling;		 /* the signal whose handler runs, or left by a longjmp */
	volatile bool amid_cancellation; /* that handler has interrupted glibc's own */
	bool has_been_asynchronous;	 /* in its type of cancellation */
};

extern THREAD_LOCAL struct guard guard;
/*
 * Set by the shim, which relays the program's signal handlers. It puts off a signal that finds a
 * thread inside, by holding signals for it.
 */
extern atomic_bool guard_sees_handlers;
/* Set by the shim, before the program first cancels a thread. */
extern atomic_bool guard_has_cancelled;

/* Makes sure that a disabled cancellation cannot strike, and returns the type to restore. */
int guard_defer_cancellation(void);

/* False in a signal handler that interrupted us, which might need a lock that we hold. */
static inline bool guard_enter(void)
{
	int cancel_type = PTHREAD_CANCEL_DEFERRED;

	if (guard.inside)
		return false;
	/* A handler that interrupts a blocking call of glibc's is asynchronous too. */
	if (guard.handling || guard.has_been_asynchronous)
		cancel_type = guard_defer_cancellation();
	guard.inside = true;
	__atomic_signal_fence(__ATOMIC_SEQ_CST);
	guard.cancel_type = cancel_type;
	if (!guard.errno_at)
		guard.errno_at = &errno;
	guard.saved_errno = *guard.errno_at;
	if (os_has_one_thread() && guard_sees_handlers && !guard_has_cancelled)
		guard.cancel_state = CANCEL_STATE_UNTOUCHED;
	else
		pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &guard.cancel_state);
	return true;
}

/* The two halves of guard_leave. */
void guard_release_signals(void);

static inline void guard_leave_quickly(void)
{
	int cancel_state = guard.cancel_state;
	int cancel_type = guard.cancel_type;

	*guard.errno_at = guard.saved_errno;
	__atomic_signal_fence(__ATOMIC_SEQ_CST);
	guard.inside = false;
	if (cancel_state != CANCEL_STATE_UNTOUCHED)
		pthread_setcancelstate(cancel_state, NULL);
	if (cancel_type != PTHREAD_CANCEL_DEFERRED)
		pthread_setcanceltype(cancel_type, NULL);
}

/* A signal may be put off until the very moment of leaving, so look only afterwards. */
static inline void guard_leave(void)
{
	guard_leave_quickly();
	if (guard.holds_signals)
		guard_release_signals();
}

/*
 * Blocks all signals until guard_leave, and returns the program's mask. A call does this before its
 * first sleep, so that a signal that comes between two sleeps interrupts the second.
 */
const sigset_t *guard_hold_signals(void);

/* Call before the first sleep of a call. */
static inline void guard_begin_wait(void)
{
	guard.slept = false;
	guard.missed = 0;
}

/* Whether this may be a signal handler, where malloc and its like could deadlock. */
bool guard_in_handler(void);

/* Turns a negative errno into the public convention. */
static inline long guard_result(long result)
{
	if (result >= 0)
		return result;
	errno = (int)-result;
	return -1;
}

#endif
