/* An ordinary user's limits run out at each point of a connection's life. */
#include "faults/life.h"

#include <sys/param.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#define FD_LIMIT 256
#define EXIT_UNHINDERED 3

static const struct limit {
	const char *name;
	rlim_t step;
	int steps;
	int resource;
} limits[] = {
	{ "fds", 1, 20, RLIMIT_NOFILE },
	{ "memory", 2 << 20, 24, RLIMIT_AS },
	{ "threads", 1, 1, RLIMIT_NPROC },
	/* Last, since shared memory locks nothing and so does not run this case. */
	{ "locked memory", 16 << 10, 16, RLIMIT_MEMLOCK },
}, *limit;

static rlim_t room;
static int hoard[FD_LIMIT];
static size_t hoarded;

static rlim_t address_space(void)
{
	FILE *sizes = fopen("/proc/self/statm", "re");
	char line[128];

	ck_assert(fgets(line, sizeof(line), sizes));
	fclose(sizes);
	return strtoul(line, NULL, 10) * getpagesize();
}

static void set_soft_limit(rlim_t value)
{
	struct rlimit both;

	assert_ok(getrlimit(limit->resource, &both));
	both.rlim_cur = MIN(value, both.rlim_max);
	/* If the shim saw this limit coming, it would start its thread first. */
	if (limit->resource == RLIMIT_NPROC)
		assert_ok(plain_call(SYS_setrlimit, limit->resource, (long)&both, 0));
	else
		assert_ok(setrlimit(limit->resource, &both));
}

static void use_it_up(void)
{
	if (limit->resource != RLIMIT_NOFILE) {
		set_soft_limit(room + (limit->resource == RLIMIT_AS ? address_space() : 0));
		return;
	}
	set_soft_limit(FD_LIMIT);
	while ((hoard[hoarded] = dup(STDIN_FILENO)) >= 0)
		hoarded++;
	while (room--)
		assert_ok(close(hoard[--hoarded]));
}

static bool always(void)
{
	return true;
}

/* It then stays dumpable, so that it can count its own fds. */
static void become_ordinary(void)
{
	if (geteuid() == 0)
		assert_ok(setuid(NOBODY));
	assert_ok(prctl(PR_SET_DUMPABLE, 1));
}

/* The stack cannot grow once memory has run out. */
__attribute__((noinline)) static void grow_stack(void)
{
	volatile char depth[1 << 20];

	depth[0] = 0;
	(void)depth[0];
}

static void live_within_the_limit(long *longest)
{
	bool unhindered;
	int fds;

	alarm(3 * PATIENCE_MS / 1000);
	grow_stack();
	become_ordinary();
	inject(CALLS, 0, false);
	fds = count_lasting_fds();
	unhindered = live_a_life(always, use_it_up);
	*longest = MAX(*longest, longest_pause_ms);
	set_soft_limit(limit->resource == RLIMIT_NOFILE ? FD_LIMIT : RLIM_INFINITY);
	while (hoarded)
		assert_ok(close(hoard[--hoarded]));
	assert_recovery();
	assert_nothing_is_left(fds);
	_exit(unhindered ? EXIT_UNHINDERED : 0);
}

TEST_LOOP(a_limit_that_runs_out_only_keeps_a_connection_on_tcp, COUNT(limits) - !api.rdma)
{
	long *longest = share_memory(sizeof(*longest));
	int hindered = 0;

	limit = &limits[_i];
	for (int step = 0; step < limit->steps; step += wants_all_faults() || !api.rdma ? 1 : 7) {
		pid_t child;
		int status;

		room = step * limit->step;
		child = fork();
		if (!child)
			live_within_the_limit(longest);
		status = reap(child);
		if (status && status != W_EXITCODE(EXIT_UNHINDERED, 0)) {
			remark("%s, with room for %lu: status %#x", limit->name, room, status);
			_exit(EXIT_FAILURE);
		}
		hindered += !status;
	}
	remark("%s: %d cases, and the longest pause was %ld ms", limit->name, hindered, *longest);
	ck_assert_int_gt(hindered, 0);
}
