/* Threads on separate connections share no lock. A socket's own lock is none of libc's. */
#include "support/test.h"

#include <dlfcn.h>

#define ROUNDS 1000
#define LOCKS_MAX 64

struct taken {
	const void *locks[LOCKS_MAX];
	size_t count;
};

static _Thread_local struct taken *recording;

static bool has(const struct taken *taken, const void *lock)
{
	for (size_t i = 0; i < taken->count; i++)
		if (taken->locks[i] == lock)
			return true;
	return false;
}

#define RECORDED(name, type)                                                                    \
	int name(type *lock)                                                                    \
	{                                                                                       \
		static int (*_Atomic real)(type *);                                             \
                                                                                                \
		if (!real)                                                                      \
			real = dlsym(RTLD_NEXT, #name);                                         \
		if (recording && recording->count < LOCKS_MAX && !has(recording, (void *)lock)) \
			recording->locks[recording->count++] = (void *)lock;                    \
		return real(lock);                                                              \
	}

RECORDED(pthread_mutex_lock, pthread_mutex_t)
RECORDED(pthread_spin_lock, pthread_spinlock_t)
RECORDED(pthread_rwlock_rdlock, pthread_rwlock_t)

static struct pair pairs[2];
static struct taken taken[2];

static long converse(int which)
{
	struct pair pair = pairs[which];
	struct pollfd entry = { pair.client, POLLIN, 0 };
	char message[300] = "";
	long moved = 0;

	for (int i = 0; i < ROUNDS; i++) {
		api.send(pair.client, message, sizeof(message), 0);
		moved += api.recv(pair.server, message, sizeof(message), MSG_WAITALL);
		api.send(pair.server, message, sizeof(message), 0);
		api.poll(&entry, 1, -1);
		moved += api.recv(pair.client, message, sizeof(message), MSG_WAITALL);
		/* The first round may find an RDMA lane settled, and then sets its timer. */
		recording = &taken[which];
	}
	recording = NULL;
	return moved;
}

TEST(threads_on_separate_connections_share_no_lock)
{
	struct job jobs[2];

	for (int i = 0; i < 2; i++)
		pairs[i] = new_wide_pair();
	/* A slow host must not make a busy lane look quiet. */
	if (api.lanes == SIDELANE_RDMA)
		hold_clock();
	for (int i = 0; i < 2; i++)
		job_start(&jobs[i], converse, i);
	for (int i = 0; i < 2; i++) {
		ck_assert_int_eq(job_join(&jobs[i]), 600L * ROUNDS);
		assert_on_lane(pairs[i].client, 600UL * ROUNDS);
	}
	/* The provider has a lock for each queue, which shows that the recording works. */
	ck_assert(taken[0].count || !api.rdma);
	for (size_t i = 0; i < taken[0].count; i++)
		ck_assert(!has(&taken[1], taken[0].locks[i]));
}
