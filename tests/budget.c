/* The shares of a process's limits that lanes may take. */
#include "support/test.h"

#include "core/budget.h"

#include <sched.h>
#include <stdio.h>
#include <sys/mount.h>
#include <sys/resource.h>
#include <sys/stat.h>

#define ROOT "/sys/fs/cgroup"

static void write_file(const char *path, const char *text)
{
	FILE *file = fopen(path, "we");

	ck_assert_msg(file, "%s: %s", path, strerror(errno));
	fputs(text, file);
	assert_ok(fclose(file));
}

/* Covers the host's cgroups and /proc with empty directories, for this process alone. */
static void enter_fake_cgroup(void)
{
	char map[32];

	snprintf(map, sizeof(map), "0 %u 1", geteuid());
	if (geteuid()) {
		char groups[32];

		snprintf(groups, sizeof(groups), "0 %u 1", getegid());
		assert_ok(unshare(CLONE_NEWUSER));
		write_file("/proc/self/uid_map", map);
		write_file("/proc/self/setgroups", "deny");
		write_file("/proc/self/gid_map", groups);
	}
	assert_ok(unshare(CLONE_NEWNS));
	assert_ok(mount("none", "/", "none", MS_REC | MS_PRIVATE, NULL));
	assert_ok(mount("none", ROOT, "tmpfs", 0, NULL));
	assert_ok(mount("none", "/proc", "tmpfs", 0, NULL));
	assert_ok(mkdir("/proc/self", S_IRWXU));
	write_file("/proc/self/cgroup", "4:memory:/old\n1:cpu:/\n0::/outer/inner\n");
	assert_ok(mkdir(ROOT "/outer", S_IRWXU));
	assert_ok(mkdir(ROOT "/outer/inner", S_IRWXU));
	assert_ok(mkdir(ROOT "/memory", S_IRWXU));
	assert_ok(mkdir(ROOT "/memory/old", S_IRWXU));
}

/* A leak checker needs the real one at exit. */
static void restore_proc(void)
{
	assert_ok(umount("/proc"));
}

static void set_limit(int resource, rlim_t value)
{
	struct rlimit limit;

	assert_ok(getrlimit(resource, &limit));
	limit.rlim_cur = value;
	assert_ok(setrlimit(resource, &limit));
}

TEST(the_default_memory_follows_the_tightest_cgroup_limit)
{
	enter_fake_cgroup();
	write_file(ROOT "/outer/inner/memory.max", "max\n");
	write_file(ROOT "/memory/old/memory.limit_in_bytes", "9223372036854771712\n");
	ck_assert_uint_eq(budget_memory(), MIB(32));
	write_file(ROOT "/memory/old/memory.limit_in_bytes", "536870912\n");
	ck_assert_uint_eq(budget_memory(), MIB(16));
	write_file(ROOT "/outer/inner/memory.max", "268435456\n");
	ck_assert_uint_eq(budget_memory(), MIB(8));
	write_file(ROOT "/outer/memory.high", "134217728\n");
	ck_assert_uint_eq(budget_memory(), MIB(4));
	write_file(ROOT "/memory.max", "4096\n");
	ck_assert_uint_eq(budget_memory(), KIB(64));
	budget_set_memory(MIB(100));
	ck_assert_uint_eq(budget_memory(), MIB(100));
	restore_proc();
}

TEST(memory_is_taken_up_to_the_budget_and_no_further)
{
	budget_set_memory(MIB(1));
	ck_assert_uint_eq(budget_memory(), MIB(1));
	ck_assert(!budget_take_memory(SIZE_MAX));
	ck_assert(budget_take_memory(MIB(1)));
	ck_assert(!budget_take_memory(1));
	budget_give_memory(KIB(4));
	ck_assert(budget_take_memory(KIB(4)));
	budget_set_memory(KIB(64));
	ck_assert_uint_eq(budget_memory(), KIB(64));
	ck_assert(!budget_take_memory(1));
}

TEST(a_lock_limit_lowers_the_budgets_only_while_all_is_locked)
{
	size_t unlocked = budget_memory();

	set_limit(RLIMIT_MEMLOCK, KIB(64));
	ck_assert_uint_eq(budget_memory(), unlocked);
	budget_note_locking(true);
	ck_assert_uint_eq(budget_memory(), KIB(64));
	ck_assert(budget_take_space(KIB(4)));
	ck_assert(!budget_take_space(1));
	budget_note_locking(false);
	ck_assert_uint_eq(budget_memory(), unlocked);
	ck_assert(budget_take_space(MIB(1024)));
}

/* A sanitizer's shadow memory fits under no such limit. */
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
TEST(an_address_limit_lowers_both_budgets)
{
	set_limit(RLIMIT_AS, MIB(512));
	ck_assert_uint_eq(budget_memory(), MIB(4));
	ck_assert(budget_take_space(MIB(32)));
	ck_assert(!budget_take_space(1));
	budget_give_space(1);
	ck_assert(budget_take_space(1));
}
#endif
