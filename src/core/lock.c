/* What a lock does when it is contended. */
#include "core/lock.h"

#include "core/os.h"
#include "core/times.h"

#include <linux/futex.h>

/* A sender and a receiver on one socket each hold its lock only briefly. */
#define SPINS 100
#define TAKEN_AND_AWAITED 0x10001

static bool spin_for(struct lock *lock)
{
	for (int spins = 0; spins < SPINS; spins++) {
		cpu_relax();
		if (!atomic_load_explicit(&lock->is_taken, memory_order_relaxed) && lock_try(lock))
			return true;
	}
	return false;
}

/*
 * A holder that has missed our flag has made its store, which shows long before a system call gets
 * to the futex. No processor promises that, so a sleep has a time limit.
 *
 * A release wakes one sleeper, which sets the flag again for the others, even if it gets the lock.
 */
COLD void lock_await(struct lock *lock)
{
	const struct timespec limit = { .tv_nsec = LOCK_NAP };

	if (spin_for(lock))
		return;
	for (lock->is_awaited = true; !lock_try(lock); lock->is_awaited = true)
		os_call(futex, lock, FUTEX_WAIT_PRIVATE, TAKEN_AND_AWAITED, &limit);
}

COLD void lock_wake(struct lock *lock)
{
	os_call(futex, lock, FUTEX_WAKE_PRIVATE, 1);
}

COLD void lock_pass_on(struct lock *lock)
{
	lock->is_awaited = false;
	lock->is_taken = false;
	lock_wake(lock);
}
