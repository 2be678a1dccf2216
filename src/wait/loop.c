/* The loop that every wait runs: spin, then arm and sleep until there is news. */
#include "rdma/merge.h"
#include "wait/wait.h"

int wait_enter(void)
{
	if (!guard_enter())
		return -EDEADLK;
	merge_end_run();
	guard_begin_wait();
	spin_take_turns();
	return 0;
}

static int sleep_or_restart(const struct wait *wait, struct sleep *sleep)
{
	int rc =
		wait->restartable && !guard_sees_handlers ? restart_sleep(sleep) : sleep_run(sleep);

	/* The kernel has already made that choice for a peek. */
	return rc == -EINTR && wait->restartable && sleep->call != SLEEP_PEEK && restart_is_due()
		       ? 0
		       : rc;
}

/* A call whose spins keep paying never sleeps, and only a sleep lets held signals in. */
static int relax(struct wait *wait, int64_t now, int64_t *until)
{
	if (!guard.missed &&
	    !(guard.holds_signals && guard_sees_handlers && now >= wait->signals_from)) {
		*until += spin_relax(now);
		*until = MIN(*until, wait->deadline);
		return 0;
	}
	wait->signals_from = now + SIGNAL_CHECK;
	return sleep_or_restart(wait,
				&(struct sleep){ SLEEP_POLL, .mask = wait->mask, .eventfd = -1 });
}

/*
 * A spinning thread leaves the lock to one that has real work, and queues for it only at the end.
 * Every turn ends in a scan, since arming relies on one with the lock held ever since.
 */
static int spin(struct wait *wait, uint32_t generation, int64_t until)
{
	struct sock *held = wait->held;
	int rc = 0;

	for (int64_t now; !rc && (now = clock_now()) < until;) {
		bool locked;

		if (held)
			sock_unlock(held);
		do {
			rc = relax(wait, now, &until);
			locked = !held || lock_try(&held->owner.lock);
		} while (!locked && !rc && (now = clock_now()) < until);
		if (!locked)
			sock_lock(held);
		if (!rc)
			rc = held && held->generation != generation ? -EBADF
								    : wait->scan(wait, now);
	}
	spin_end(rc);
	return rc;
}

static int arm_and_sleep(struct wait *wait, uint32_t generation)
{
	struct sleep sleep = { .deadline = wait->deadline,
			       .mask = wait->mask,
			       .interests = wait->interests,
			       .interest_count = wait->interest_count,
			       .eventfd = -1,
			       .forks = self_forks };
	int rc;

	for (size_t i = 0; i < wait->interest_count; i++)
		wait->interests[i].watcher.sock = NULL;
	wait->arm(wait, &sleep);
	if (wait->held)
		sock_unlock(wait->held);
	rc = sleep.call ? sleep_or_restart(wait, &sleep) : 0;
	/* The limit on fds is too low for ppoll, which the program's own call would not have used.
	 */
	if (rc == -EINVAL && wait->held && sleep.call == SLEEP_POLL) {
		sleep.count = 0;
		sleep.deadline = MIN(sleep.deadline, clock_now() + WAIT_SLICE);
		rc = sleep_or_restart(wait, &sleep);
	}
	/* A sleep on plain sockets alone says nothing of whether spinning pays. */
	if (sleep.call && (sleep.wakeable || !wait->interests))
		spin_note_sleep();
	sleep_end(&sleep);
	if (wait->held)
		sock_lock(wait->held);
	/* Another thread or a signal handler may have closed the sock, or the handler forked. */
	if (wait->held && wait->held->generation != generation)
		return rc == -EINTR ? rc : -EBADF;
	return wait->rescan(wait, &sleep, rc);
}

int wait_run(struct wait *wait, int64_t spin_until)
{
	uint32_t generation = wait->held ? wait->held->generation : 0;
	int rc = spin_until ? spin(wait, generation, MIN(spin_until, wait->deadline)) : 0;

	while (!rc) {
		rc = arm_and_sleep(wait, generation);
		if (wait->deadline != NEVER && clock_now() >= wait->deadline)
			break;
	}
	return rc;
}
