/*
 * Marks a thread as inside the library, where errno is ours and no cancellation may strike:
 * libibverbs makes calls that are cancellation points while we hold locks.
 *
 * Disabling cancellation takes atomic operations, and few programs ever cancel a thread. So under
 * the shim a thread disables it only once the program has called pthread_cancel.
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

struct guard {
	/* A thread that cancels this one reads these two. */
	atomic_bool inside;
	atomic_bool is_shielded; /* we have disabled its cancellation */

	bool owes_shield; /* from guard_enter_lightly until guard_shield */
	int cancel_state; /* the program's, while we have disabled cancellation */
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
/* Why a cancellation may come at any moment. Under the shim there is as a rule no such reason. */
enum {
	CANCELS_UNSEEN = 1, /* the shim clears this as it starts */
	CANCELS_SEEN = 2,
};
extern atomic_uint guard_cancels;

/* For the shim, before the program cancels a thread: waits until that thread can bear it. */
void guard_prepare_to_cancel(pthread_t thread);

static inline bool guard_may_be_cancelled(void)
{
	return guard_cancels;
}

/* Makes the caller a cancellation point. */
static inline void guard_test_cancel(void)
{
	if (guard_may_be_cancelled())
		pthread_testcancel();
}

static inline void guard_set_inside(bool inside)
{
	atomic_signal_fence(memory_order_seq_cst);
	atomic_store_explicit(&guard.inside, inside, memory_order_release);
	atomic_signal_fence(memory_order_seq_cst);
}

/* The slow path of guard_enter, which disables cancellation. */
void guard_enter_shielded(void);
void guard_restore_cancel_type(void);

static inline void guard_leave_shielded(void)
{
	int state = guard.cancel_state;

	atomic_store_explicit(&guard.is_shielded, false, memory_order_relaxed);
	if (guard.cancel_type != PTHREAD_CANCEL_DEFERRED) {
		guard_restore_cancel_type();
		return;
	}
	guard_set_inside(false);
	pthread_setcancelstate(state, NULL);
}

/* Fails if the program's first pthread_cancel may have just found this thread outside. */
static inline bool guard_enter_exposed(void)
{
	guard_set_inside(true);
	if (!guard_may_be_cancelled())
		return true;
	guard_set_inside(false);
	return false;
}

/* False in a signal handler that interrupted us, which might need a lock that we hold. */
static inline bool guard_enter(void)
{
	if (guard.inside)
		return false;
	if (guard_may_be_cancelled() || !guard_enter_exposed())
		guard_enter_shielded();
	if (!guard.errno_at)
		guard.errno_at = &errno;
	guard.saved_errno = *guard.errno_at;
	return true;
}

/* guard_enter for the shim's fast paths. It fails once the program has cancelled a thread. */
static inline bool guard_enter_quickly(void)
{
	if (guard.inside || !guard.errno_at || !guard_enter_exposed())
		return false;
	guard.saved_errno = *guard.errno_at;
	return true;
}

/*
 * guard_enter for the r* API's fast paths. It is a cancellation point, and leaves cancellation
 * enabled: call guard_shield before any call into a driver or libc. End with guard_leave_lightly.
 */
static inline bool guard_enter_lightly(void)
{
	pthread_testcancel();
	if (guard.inside || !guard.errno_at)
		return false;
	guard_set_inside(true);
	guard.owes_shield = true;
	guard.saved_errno = *guard.errno_at;
	return true;
}

static inline void guard_shield(void)
{
	if (!guard.owes_shield)
		return;
	guard.owes_shield = false;
	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &guard.cancel_state);
}

static inline void guard_leave_lightly(void)
{
	int state = guard.cancel_state;
	bool is_disabled = !guard.owes_shield;

	*guard.errno_at = guard.saved_errno;
	if (!is_disabled)
		guard.owes_shield = false;
	guard_set_inside(false);
	if (is_disabled)
		pthread_setcancelstate(state, NULL);
}

/* The two halves of guard_leave. */
void guard_release_signals(void);

static inline void guard_leave_quickly(void)
{
	*guard.errno_at = guard.saved_errno;
	if (guard.is_shielded)
		guard_leave_shielded();
	else
		guard_set_inside(false);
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
