/*
 * The wait inside a blocking call: spin, arm, sleep, and honour SA_RESTART.
 *
 * ppoll fails with EINTR after any handler and does not say which one ran. So we look at the
 * program's handlers: if it has both kinds, the restarting signals are kept out of the sleep, and
 * a signalfd ends the sleep to let them in.
 */
#include "core/os.h"
#include "core/unwind.h"
#include "socket/wait.h"

#include <sys/signalfd.h>

/* A survey takes a system call per signal, so a wait pays for it only once it is this old. */
#define SURVEY_AFTER (10 * MILLISECOND)

enum {
	SLOT_SOCKET,
	SLOT_ALSO,
	SLOT_SIGNALS,
	SLOTS
};

struct survey {
	sigset_t blocked;
	sigset_t restarting;
	bool any_interrupting;
};

/* These come from what a thread does, and so never find it asleep. */
static bool is_synchronous(int number)
{
	return number == SIGSEGV || number == SIGBUS || number == SIGFPE || number == SIGILL ||
	       number == SIGTRAP || number == SIGSYS || number == SIGABRT;
}

static void take_survey(struct survey *survey)
{
	pthread_sigmask(SIG_BLOCK, NULL, &survey->blocked);
	sigemptyset(&survey->restarting);
	survey->any_interrupting = false;
	for (int number = 1; number < NSIG; number++) {
		struct sigaction action;

		if (is_synchronous(number) || sigismember(&survey->blocked, number) ||
		    sigaction(number, NULL, &action) || action.sa_handler == SIG_IGN)
			continue;
		/* A one-shot handler that has just run leaves its flags behind. */
		if (action.sa_handler == SIG_DFL && !(action.sa_flags & (int)SA_RESETHAND))
			continue;
		if (action.sa_flags & SA_RESTART)
			sigaddset(&survey->restarting, number);
		else
			survey->any_interrupting = true;
	}
}

static void close_signal_fd(void *slot)
{
	os_private_close(((struct pollfd *)slot)->fd);
}

static int sleep_with_both_kinds(struct waiter *waiter, struct pollfd *fds,
				 const struct survey *survey)
{
	struct pollfd *slot = &fds[SLOT_SIGNALS];
	struct unwind unwind;
	sigset_t mask;
	int rc;

	slot->fd = os_private_add(signalfd(-1, &survey->restarting, SFD_CLOEXEC));
	sigorset(&mask, &survey->blocked, &survey->restarting);
	unwind_push(&unwind, close_signal_fd, slot);
	rc = waiter_sleep(waiter, fds, SLOTS, slot->fd < 0 ? clock_now() + SURVEY_AFTER : NEVER,
			  &mask);
	unwind_pop(&unwind);
	close_signal_fd(slot);
	return rc;
}

/* Returns -EINTR only if the kernel's socket call would not have been restarted. */
static int sleep_restartably(struct waiter *waiter, struct pollfd *fds)
{
	struct survey survey;
	int rc = waiter_sleep(waiter, fds, SLOTS, clock_now() + SURVEY_AFTER, NULL);

	if (rc != -EINTR && (rc || waiter->bell < 0))
		return rc;
	take_survey(&survey);
	if (!rc && survey.any_interrupting && !sigisemptyset(&survey.restarting))
		return sleep_with_both_kinds(waiter, fds, &survey);
	if (!rc)
		rc = waiter_sleep(waiter, fds, SLOTS, NEVER, NULL);
	return rc == -EINTR && !survey.any_interrupting ? 0 : rc;
}

static int sleep_once(const struct block *block)
{
	struct pollfd fds[SLOTS + 1] = {
		[SLOT_ALSO] = { .fd = block->also_fd, .events = POLLIN },
		[SLOT_SIGNALS] = { .fd = -1, .events = POLLIN },
	};
	struct interest interest;
	struct waiter waiter;
	int rc;

	waiter_open(&waiter, &interest, 1);
	waiter_watch(&waiter, 0, block->sock, block->events, &fds[SLOT_SOCKET]);
	sock_unlock(block->sock);
	if (block->restartable)
		rc = sleep_restartably(&waiter, fds);
	else
		rc = waiter_sleep(&waiter, fds, SLOTS, block->deadline, NULL);
	waiter_close(&waiter);
	sock_lock(block->sock);
	return MIN(rc, 0);
}

/* Leaves the lock to a thread that has real work, and never queues behind one while spinning. */
static void spin_once(struct block *block)
{
	sock_unlock(block->sock);
	while (clock_now() < block->spin_until) {
		cpu_relax();
		if (!pthread_mutex_trylock(&block->sock->lock))
			return;
	}
	sock_lock(block->sock);
	block->spun = true;
}

int block_wait(struct block *block)
{
	struct sock *sock = block->sock;
	int rc = 0;

	if (!block->timeout)
		return -EAGAIN;
	if (!block->spin_until) {
		int64_t now = clock_now();

		if (!block->deadline)
			block->deadline = clock_after(now, block->timeout);
		block->spin_until = MIN(now + wait_spin_span(), block->deadline);
		block->spun = sock_wait_fd(sock) < 0;
	}
	if (!block->spun)
		spin_once(block);
	else if (block->deadline != NEVER && clock_now() >= block->deadline)
		rc = -EAGAIN;
	else if (sock_arm(sock))
		rc = sleep_once(block);
	return sock->generation == block->generation ? rc : -EBADF;
}
