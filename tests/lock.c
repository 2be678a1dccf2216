/* The lock that every call takes. */
#include "support/test.h"

#include "core/lock.h"

#include <pthread.h>
#include <sched.h>

#define THREADS 4
#define ROUNDS 300

static struct lock lock;
static pthread_barrier_t barrier;
static long count;

/* A yield with the lock held sends the others to sleep. */
static void *add_in_rounds(void *unused)
{
	for (int round = 0; round < ROUNDS; round++) {
		long seen;

		pthread_barrier_wait(&barrier);
		lock_take(&lock);
		seen = count;
		if (seen % 3 == 0)
			sched_yield();
		count = seen + 1;
		lock_release(&lock);
	}
	return unused;
}

TEST(threads_that_contend_for_a_lock_lose_no_update)
{
	pthread_t threads[THREADS];

	pthread_barrier_init(&barrier, NULL, THREADS);
	for (int i = 0; i < THREADS; i++)
		ck_assert_int_eq(pthread_create(&threads[i], NULL, add_in_rounds, NULL), 0);
	for (int i = 0; i < THREADS; i++)
		pthread_join(threads[i], NULL);
	ck_assert_int_eq(count, (long)THREADS * ROUNDS);
	ck_assert(lock_try(&lock));
	ck_assert(!lock_try(&lock));
}
