/* Works out our shares of the process's limits, and counts what we have taken of them. */
#include "core/budget.h"

#include "core/cgroup.h"
#include "core/clock.h"
#include "core/os.h"

#include <limits.h>
#include <sys/resource.h>

#define MEMORY_DEFAULT MIB(32)
/* Our shares, as divisors of a limit. A peer maps about three times the memory budget. */
#define MEMORY_SHARE_OF_CGROUP 32
#define MEMORY_SHARE_OF_SPACE 128
#define SPACE_SHARE 16
/* So each peer maps at most an eighth of what the earlier ones have left. */
#define MEMORY_SHARE_OF_SPACE_LEFT 24
/* After mlockall every mapped page is resident, so even an unlimited process must map little. */
#define LOCK_LIMIT_IF_UNLIMITED MIB(256)

#define FDS_PER_POLL 128U

static atomic_size_t memory_setting;
static atomic_size_t memory_limit = MEMORY_DEFAULT;
static atomic_size_t space_limit = SIZE_MAX;
static PER_PROCESS atomic_size_t memory_taken;
static PER_PROCESS atomic_size_t space_taken;
static PER_PROCESS atomic_bool all_is_locked; /* the kernel does not lock a child's memory */

atomic_uint budget_fd_alarm = INT_MAX;
/* During a shortage, the free fds that will end it, beyond the margin. Otherwise 0. */
static PER_PROCESS atomic_uint fds_to_recover;
/* Counting the free fds of a full table is slow, so a refusal stands until this time. */
static PER_PROCESS _Atomic int64_t fds_refused_until;

static size_t soft_limit(int resource)
{
	struct rlimit64 limit = { RLIM64_INFINITY, RLIM64_INFINITY };

	os_call(prlimit64, 0, resource, NULL, &limit);
	return (size_t)MIN(limit.rlim_cur, SIZE_MAX);
}

/* How much the process may map, or SIZE_MAX. */
static size_t mapping_limit(void)
{
	size_t space = soft_limit(RLIMIT_AS);
	size_t locked;

	if (!all_is_locked)
		return space;
	locked = soft_limit(RLIMIT_MEMLOCK);
	return MIN(space, locked == SIZE_MAX ? LOCK_LIMIT_IF_UNLIMITED : locked);
}

static size_t default_memory(size_t mappable)
{
	uint64_t by_cgroup = cgroup_memory_limit() / MEMORY_SHARE_OF_CGROUP;
	uint64_t by_space = mappable / MEMORY_SHARE_OF_SPACE;

	return (size_t)MIN(MIN(by_cgroup, by_space), MEMORY_DEFAULT);
}

size_t budget_memory(void)
{
	size_t mappable = mapping_limit();
	size_t memory = memory_setting ? memory_setting : default_memory(mappable);

	/* Whole pages on every machine. */
	memory = MAX(memory - memory % BUDGET_MEMORY_MIN, BUDGET_MEMORY_MIN);
	memory_limit = memory;
	space_limit = mappable == SIZE_MAX ? SIZE_MAX : mappable / SPACE_SHARE;
	return memory;
}

size_t budget_memory_for_peer(void)
{
	size_t memory = budget_memory();
	size_t left = space_limit - MIN(space_taken, space_limit);

	return MAX(MIN(memory, left / MEMORY_SHARE_OF_SPACE_LEFT), BUDGET_MEMORY_MIN);
}

/* The limit may have dropped below what is taken already. */
static bool take(atomic_size_t *taken, size_t size, size_t limit)
{
	size_t before = *taken;

	do {
		if (size > limit || before > limit - size)
			return false;
	} while (!atomic_compare_exchange_weak(taken, &before, before + size));
	return true;
}

bool budget_take_memory(size_t size)
{
	return take(&memory_taken, size, memory_limit);
}

void budget_give_memory(size_t size)
{
	memory_taken -= size;
}

bool budget_take_space(size_t size)
{
	return take(&space_taken, size, space_limit);
}

void budget_give_space(size_t size)
{
	space_taken -= size;
}

void budget_set_memory(size_t size)
{
	memory_setting = size;
}

void budget_note_locking(bool locks_all)
{
	all_is_locked = locks_all;
}

static void set_fd_alarm(unsigned int limit)
{
	budget_fd_alarm = limit - MIN(limit, BUDGET_FD_MARGIN);
}

/*
 * poll reports POLLNVAL for a free number, so this counts without taking any. It starts at the
 * limit, since the kernel hands out the lowest numbers first.
 */
static bool has_free_fds(unsigned int limit, unsigned int wanted)
{
	struct pollfd entries[FDS_PER_POLL];
	unsigned int found = 0;

	while (limit && found < wanted) {
		unsigned int count = MIN(limit, FDS_PER_POLL);
		struct timespec no_wait = { 0 };

		for (unsigned int i = 0; i < count; i++)
			entries[i] = (struct pollfd){ .fd = (int)--limit };
		os_call(ppoll, entries, count, &no_wait);
		for (unsigned int i = 0; i < count; i++)
			found += entries[i].revents == POLLNVAL;
	}
	return found >= wanted;
}

bool budget_has_fds(unsigned int count)
{
	unsigned int to_recover = fds_to_recover;
	unsigned int limit;

	if (clock_coarse() < fds_refused_until)
		return false;
	limit = (unsigned int)os_choose_floor();
	set_fd_alarm(limit);
	/* Lanes may have a quarter of the limit, and our other fds a little more. */
	if ((unsigned int)os_private_count() + count > limit / 4 + limit / 128 + 1)
		return false;
	if (!has_free_fds(limit, MAX(count, MIN(to_recover, limit / 4)) + BUDGET_FD_MARGIN)) {
		fds_refused_until = clock_coarse() + REST_FIRST;
		return false;
	}
	/* This fails if another shortage has begun meanwhile. */
	return atomic_compare_exchange_strong(&fds_to_recover, &to_recover, 0) || !to_recover;
}

bool budget_is_near_fd_limit(int fd)
{
	set_fd_alarm((unsigned int)getdtablesize());
	return (unsigned int)fd >= budget_fd_alarm;
}

/* With less room than we gave up, the lanes would come back only to give way again. */
void budget_begin_fd_shortage(void)
{
	unsigned int held = (unsigned int)os_private_count() + BUDGET_FD_MARGIN;

	fds_refused_until = clock_coarse() + REST_FIRST;
	if (held > fds_to_recover)
		fds_to_recover = held;
}

bool budget_in_fd_shortage(void)
{
	return fds_to_recover;
}
