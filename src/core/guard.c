/* Each thread's marker of being inside the library, and the signals that it holds meanwhile. */
#include "core/guard.h"

#include "core/clock.h"

#include <unistd.h>

THREAD_LOCAL struct guard guard;
atomic_bool guard_sees_handlers;
atomic_uint guard_cancels = CANCELS_UNSEEN;

/*
 * glibc cancels an asynchronous thread with a signal. Once sent, that ignores the state, and it
 * strikes in any cancellation point even if the type is deferred by then. A cancellation point also
 * waits for such a signal, so pass one now, while we hold nothing.
 */
COLD static int defer_cancellation(void)
{
	int type = PTHREAD_CANCEL_DEFERRED;
	int saved_errno = errno;
	char byte;

	/* The signal has come, and the wait would be for the code that this handler holds up. */
	if (guard.amid_cancellation)
		return type;
	pthread_setcanceltype(PTHREAD_CANCEL_DEFERRED, &type);
	if (type == PTHREAD_CANCEL_ASYNCHRONOUS && read(-1, &byte, 0) < 0)
		errno = saved_errno;
	return type;
}

void guard_enter_shielded(void)
{
	int type = PTHREAD_CANCEL_DEFERRED;

	/* A handler that interrupts a blocking call of glibc's is asynchronous too. */
	if (guard.handling || guard.has_been_asynchronous)
		type = defer_cancellation();
	guard_set_inside(true);
	guard.cancel_type = type;
	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &guard.cancel_state);
	atomic_store_explicit(&guard.is_shielded, true, memory_order_release);
}

COLD void guard_restore_cancel_type(void)
{
	int state = guard.cancel_state;
	int type = guard.cancel_type;

	guard.cancel_type = PTHREAD_CANCEL_DEFERRED;
	guard_set_inside(false);
	pthread_setcancelstate(state, NULL);
	pthread_setcanceltype(type, NULL);
}

/*
 * The target stores `inside` and then loads the flag, with no barrier between them. The first nap
 * stands in for one, since a processor holds a store back for far less time than a nap takes.
 */
void guard_prepare_to_cancel(pthread_t thread)
{
	static atomic_bool all_know;
	/* Thread-local variables lie at a fixed distance from the thread's descriptor. */
	const struct guard *target = (const void *)((uintptr_t)&guard - pthread_self() + thread);
	struct naps naps = { .deadline = clock_now() + CANCEL_WAIT };

	guard_cancels |= CANCELS_SEEN;
	if (!all_know)
		os_nap(&naps);
	all_know = true;
	while (target != &guard && target->inside && !target->is_shielded && os_nap(&naps))
		continue;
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
