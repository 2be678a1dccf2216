/*
 * Relays the program's signal handlers. One that would interrupt us is put off until the call ends
 * or sleeps, as the kernel puts it off during a system call. So a handler may use any socket, or
 * jump out, and a sleeper learns whether the handler that woke it asked for a restart.
 */
#include "core/os.h"
#include "shim.h"

#include <ucontext.h>

/* glibc cancels threads with this, and blocks it only while it handles it. */
#define CANCEL_SIGNAL __SIGRTMIN

typedef void handler_t(int, siginfo_t *, void *);

/* What the program installed. An entry counts only while the kernel's handler is relay. */
static handler_t *_Atomic handlers[NSIG];
static atomic_int handler_flags[NSIG];

/* These may come from what the thread is doing, and would then only come again. */
static bool cannot_wait(int number, const siginfo_t *info)
{
	bool is_fault = number == SIGSEGV || number == SIGBUS || number == SIGFPE ||
			number == SIGILL || number == SIGTRAP || number == SIGSYS;

	return number == SIGABRT || (is_fault && info->si_code > 0);
}

static void relay(int number, siginfo_t *info, void *context);

/* Delivery has just removed a one-shot handler. */
static void reinstall(int number)
{
	struct sigaction action;

	if (REAL(sigaction)(number, NULL, &action) || action.sa_handler != SIG_DFL)
		return;
	action.sa_sigaction = relay;
	REAL(sigaction)(number, &action, NULL);
}

/* Makes the signal pending again, and returns to the thread with all signals held. */
static bool put_off(int number, siginfo_t *info, ucontext_t *context)
{
	sigset_t before;
	sigset_t all;

	sigfillset(&all);
	pthread_sigmask(SIG_BLOCK, &all, &before);
	if (os_call(rt_tgsigqueueinfo, getpid(), gettid(), number, info)) {
		pthread_sigmask(SIG_SETMASK, &before, NULL);
		return false;
	}
	if ((unsigned int)handler_flags[number] & SA_RESETHAND)
		reinstall(number);
	/*
	 * Signals that come together stack their frames, and the last to get here has the program's
	 * mask. A frame holds only the start of a sigset_t.
	 */
	sigemptyset(&guard.mask);
	memcpy(&guard.mask, &context->uc_sigmask, (NSIG - 1) / CHAR_BIT);
	memcpy(&context->uc_sigmask, &all, (NSIG - 1) / CHAR_BIT);
	guard.holds_signals = true;
	return true;
}

static void relay(int number, siginfo_t *info, void *context)
{
	int kind = handler_flags[number] & SA_RESTART ? HANDLED_RESTARTING : HANDLED_INTERRUPTING;
	int handling = guard.handling;
	int handled = guard.handled;
	bool amid_cancellation = guard.amid_cancellation;

	if (guard.inside && !self_restricted && !cannot_wait(number, info) &&
	    put_off(number, info, context))
		return;
	guard.handling = number;
	guard.amid_cancellation =
		sigismember(&((ucontext_t *)context)->uc_sigmask, CANCEL_SIGNAL) == 1;
	handlers[number](number, info, context);
	guard.amid_cancellation = amid_cancellation;
	guard.handling = handling;
	guard.handled = handled | kind;
	guard.futex_limit = (struct timespec){ 0 };
}

/* This must not read the settings, since a sanitizer installs its handlers before libc works. */
static bool needs_relay(const struct sigaction *action)
{
	return action->sa_handler != SIG_DFL && action->sa_handler != SIG_IGN &&
	       action->sa_sigaction != relay && current_mode != MODE_KERNEL && !self_restricted &&
	       self_is_owner();
}

int shim_sigaction(int number, const struct sigaction *action, struct sigaction *old)
{
	struct sigaction wrapped;
	handler_t *handler;
	int flags;

	if (number <= 0 || number >= NSIG)
		return CALL_PASS;
	handler = handlers[number];
	flags = handler_flags[number];
	if (action && needs_relay(action)) {
		wrapped = *action;
		handlers[number] = wrapped.sa_sigaction;
		handler_flags[number] = wrapped.sa_flags;
		wrapped.sa_sigaction = relay;
		wrapped.sa_flags |= SA_SIGINFO;
		action = &wrapped;
	}
	if (REAL(sigaction)(number, action, old))
		return last_error();
	if (!old)
		return 0;
	/* A one-shot handler that has run leaves its flags behind. */
	if (handler && !(flags & SA_SIGINFO) &&
	    (old->sa_sigaction == relay || ((unsigned int)(flags & old->sa_flags) & SA_RESETHAND)))
		old->sa_flags &= ~SA_SIGINFO;
	if (old->sa_sigaction == relay)
		old->sa_sigaction = handler;
	return 0;
}

/* libc has changed the action without calling the public sigaction. */
static void adopt(int number)
{
	struct sigaction action;

	if (self_restricted || REAL(sigaction)(number, NULL, &action))
		return;
	if (action.sa_sigaction == relay)
		handler_flags[number] =
			(handler_flags[number] & ~SA_RESTART) | (action.sa_flags & SA_RESTART);
	else if (needs_relay(&action))
		shim_sigaction(number, &action, NULL);
}

int shim_siginterrupt(int number, int interrupts)
{
	if (REAL(siginterrupt)(number, interrupts))
		return last_error();
	adopt(number);
	return 0;
}

sighandler_t shim_adopt_handler(int number, sighandler_t result)
{
	struct sigaction last = { .sa_handler = result };

	if (result == SIG_ERR || !host_suits_us())
		return result;
	if (last.sa_sigaction == relay)
		last.sa_sigaction = handlers[number];
	adopt(number);
	return last.sa_handler;
}

bool before_cancelling(pthread_t thread)
{
	guard_prepare_to_cancel(thread);
	return false;
}

bool before_setting_cancel_type(int type)
{
	guard.has_been_asynchronous |= type == PTHREAD_CANCEL_ASYNCHRONOUS;
	return false;
}
