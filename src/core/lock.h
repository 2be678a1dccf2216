/*
 * A mutex of one word, for the locks that every call takes. It is here because libc's costs two
 * calls into another library each time, ten times the memory, and an atomic operation to unlock.
 * Zero is unlocked. Once it has been released, its memory may be reused, but must stay mapped.
 */
#ifndef SIDELANE_CORE_LOCK_H
#define SIDELANE_CORE_LOCK_H

#include <stdalign.h>
#include <stdatomic.h>
#include <stdbool.h>

/* The two together are a futex. */
struct lock {
	alignas(int) atomic_ushort is_taken;
	atomic_ushort is_awaited;
};

void lock_await(struct lock *lock);
void lock_pass_on(struct lock *lock);
void lock_wake(struct lock *lock);

static inline bool lock_try(struct lock *lock)
{
	unsigned short expected = false;

	return atomic_compare_exchange_strong_explicit(&lock->is_taken, &expected, true,
						       memory_order_acquire, memory_order_relaxed);
}

static inline void lock_take(struct lock *lock)
{
	if (!lock_try(lock))
		lock_await(lock);
}

static inline void lock_release(struct lock *lock)
{
	if (atomic_load_explicit(&lock->is_awaited, memory_order_relaxed)) {
		lock_pass_on(lock);
		return;
	}
	atomic_store_explicit(&lock->is_taken, false, memory_order_release);
	/* The processor may make this load before the store shows. lock_await allows for that. */
	atomic_signal_fence(memory_order_seq_cst);
	if (atomic_load_explicit(&lock->is_awaited, memory_order_relaxed))
		lock_wake(lock);
}

#endif
