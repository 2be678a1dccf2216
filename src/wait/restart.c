/*
 * Decides whether SA_RESTART restarts a call, since ppoll fails with EINTR after any handler and
 * does not say which one ran. The shim's relay says so. Without it, the answer is yes if every
 * handler restarts. If the program has both kinds, the restarting signals are kept out of the
 * sleep: a signalfd ends it, and they are let in on their own.
 *
 * Looking up the handlers takes a system call per signal, so the result is kept, and renewed when
 * a signal comes or a sleep grows long. A restarting handler installed since may thus interrupt
 * one short sleep.
 */
#include "core/opening.h"
#include "core/os.h"
#include "core/unwind.h"
#include "wait/wait.h"

#include <sys/signalfd.h>

#define SIGNALS 64

/* A bit for each signal, from 1 up. */
struct handlers {
	uint64_t restarting;
	uint64_t interrupting;
};

/* Each is a hint by itself, so they need not change together. */
static _Atomic uint64_t known_restarting;
static _Atomic uint64_t known_interrupting;
static atomic_bool known;

static uint64_t bit_of(int number)
{
	return UINT64_C(1) << (number - 1);
}

/* These come from what a thread does, and so never find it asleep. */
static bool is_synchronous(int number)
{
	return number == SIGSEGV || number == SIGBUS || number == SIGFPE || number == SIGILL ||
	       number == SIGTRAP || number == SIGSYS || number == SIGABRT;
}

static void renew(void)
{
	struct handlers found = { 0 };

	for (int number = 1; number <= SIGNALS; number++) {
		struct sigaction action;

		if (is_synchronous(number) || sigaction(number, NULL, &action) ||
		    action.sa_handler == SIG_IGN)
			continue;
		/* A one-shot handler that has just run leaves its flags behind. */
		if (action.sa_handler == SIG_DFL && !(action.sa_flags & (int)SA_RESETHAND))
			continue;
		if (action.sa_flags & SA_RESTART)
			found.restarting |= bit_of(number);
		else
			found.interrupting |= bit_of(number);
	}
	atomic_store(&known_restarting, found.restarting);
	atomic_store(&known_interrupting, found.interrupting);
	atomic_store(&known, true);
}

/* Those that can run on this thread. */
static struct handlers handlers_here(bool fresh)
{
	const sigset_t *blocked = guard_hold_signals();
	uint64_t here = 0;

	if (fresh || !atomic_load(&known))
		renew();
	for (uint64_t left = known_restarting | known_interrupting; left; left &= left - 1) {
		int number = __builtin_ctzll(left) + 1;

		if (!sigismember(blocked, number))
			here |= bit_of(number);
	}
	return (struct handlers){ known_restarting & here, known_interrupting & here };
}

static sigset_t sigset_of(uint64_t bits)
{
	sigset_t set;

	sigemptyset(&set);
	for (; bits; bits &= bits - 1)
		sigaddset(&set, __builtin_ctzll(bits) + 1);
	return set;
}

static void close_slot(void *slot)
{
	os_private_close(((struct pollfd *)slot)->fd);
}

/* If no handler that the shim relays has run, it was glibc's or one installed by a raw call. */
bool restart_is_due(void)
{
	if (guard.handled)
		return !(guard.handled & HANDLED_INTERRUPTING);
	return !handlers_here(true).interrupting;
}

static int sleep_without(struct sleep *sleep, uint64_t restarting)
{
	sigset_t mask = sigset_of(restarting);
	struct pollfd *slot = &sleep->fds[sleep->count++];
	struct unwind unwind;
	bool came;
	int rc;

	*slot = (struct pollfd){ OPEN_PRIVATE(signalfd(-1, &mask, SFD_CLOEXEC)), POLLIN, 0 };
	if (slot->fd < 0)
		sleep->deadline = clock_now() + WAIT_SLICE;
	sigorset(&mask, &mask, guard_hold_signals());
	sleep->mask = &mask;
	unwind_push(&unwind, close_slot, slot);
	rc = sleep_run(sleep);
	unwind_pop(&unwind);
	came = slot->revents || slot->fd < 0;
	close_slot(slot);
	sleep->count--;
	if (rc >= 0 && came) {
		/* A signal that no longer restarts stays pending, and ends the next sleep. */
		mask = sigset_of(~handlers_here(true).restarting);
		sleep_on(sleep, 0, 0);
	}
	sleep->mask = NULL;
	return rc;
}

static int sleep_knowing(struct sleep *sleep, bool fresh)
{
	struct handlers handlers = handlers_here(fresh);
	int rc;

	sleep->deadline = fresh ? NEVER : clock_now() + HANDLERS_STALE_AFTER;
	if (!handlers.restarting || !handlers.interrupting)
		rc = sleep_run(sleep);
	else
		rc = sleep_without(sleep, handlers.restarting);
	/* The handler that ran may have removed itself, so a later look would not find it. */
	if (rc == -EINTR && handlers.interrupting)
		guard.handled = HANDLED_INTERRUPTING;
	return rc;
}

int restart_sleep(struct sleep *sleep)
{
	int rc = sleep_knowing(sleep, false);

	return rc || sleep->eventfd < 0 ? rc : sleep_knowing(sleep, true);
}
