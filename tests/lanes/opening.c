/* The program's calls go on while a thread of Sidelane's is inside the RDMA libraries. */
#include "lanes/stuck.h"

#include <glob.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>

static void assert_a_new_lane_works(void)
{
	struct pair pair = new_pair();

	send_text(pair.client, "request");
	expect_text(pair.server, "request");
	assert_on_lane(pair.server, 7);
}

/* By a raw system call, so that the shim cannot know whose fd it is. */
static int open_unseen(void)
{
	return (int)plain_call(SYS_openat, AT_FDCWD, (long)"/dev/null", O_RDONLY | O_CLOEXEC);
}

TEST_LOOP(a_close_or_a_dup2_does_not_wait, STEPS + 1)
{
	int old_file = open("/dev/null", O_RDONLY | O_CLOEXEC);
	int new_file;
	long sleeps;

	stuck_pair(_i < STEPS ? _i : LOAD_DRIVERS);
	new_file = open_unseen();
	sleeps = count_sleeps();
	ck_assert_int_eq(dup2(old_file, new_file), new_file);
	ck_assert_int_eq(dup2(old_file, new_file + 1), new_file + 1);
	assert_ok(close(new_file + 1));
	assert_ok(close(new_file));
	assert_ok(close(open_unseen()));
	assert_ok(close(old_file));
	assert_fails(close(old_file), EBADF);
	assert_ok(close_range(new_file, new_file + 20, 0));
	/* A wait would be hundreds of naps. */
	ck_assert_int_lt(count_sleeps() - sleeps, 50);
	slow_step = STEPS;
	assert_a_new_lane_works();
}

/* The test would hang if the fork waited. */
TEST_LOOP(a_fork_does_not_wait_and_its_child_gets_lanes, STEPS)
{
	pid_t child;

	stuck_pair(_i);
	child = fork();
	if (!child) {
		slow_step = STEPS;
		/* librdmacm's own context stays open, if it was made whole before the fork. */
		ck_assert_int_eq(count_fds("infiniband"), _i < CREATED_CHANNEL ? 0 : 2);
		assert_a_new_lane_works();
		exit(0);
	}
	ck_assert_int_eq(reap(child), 0);
	slow_step = STEPS;
	assert_a_new_lane_works();
}

TEST(the_thread_that_loads_the_libraries_keeps_no_file_of_the_programs_open)
{
	int ends[2];

	assert_ok(pipe2(ends, O_NONBLOCK));
	stuck_pair(LOAD_DRIVERS);
	assert_ok(close(ends[1]));
	ck_assert_int_eq(read(ends[0], &(char){ 0 }, 1), 0);
	slow_step = STEPS;
}

/* The fd is at the lowest free number, and an ioctl made it, so the shim has yet to move it. */
TEST_LOOP(a_number_that_the_program_takes_from_a_library_stays_the_programs, 3)
{
	static const enum step steps[] = { OPENED_DEVICE, OPENED_OWN_DEVICE, CREATED_CHANNEL };
	int file = memfd_create("the program's", 0);
	int first = stuck_pair(steps[_i]).server + 1;
	long sleeps = count_sleeps();

	for (int fd = first; fd < first + 8; fd++)
		ck_assert_int_eq(dup3(file, fd, O_CLOEXEC), fd);
	ck_assert_int_lt(count_sleeps() - sleeps, 50);
	slow_step = STEPS;
	assert_a_new_lane_works();
	for (int fd = first; fd < first + 8; fd++)
		ck_assert_int_eq(write(fd, "x", 1), 1);
	ck_assert_int_eq(lseek(file, 0, SEEK_END), 8);
}

TEST_LOOP(closing_all_fds_spares_a_device_that_is_being_opened, 2)
{
	int first = open("/dev/null", O_RDONLY);
	int fds;

	stuck_pair(_i ? OPENED_OWN_DEVICE : OPENED_DEVICE);
	fds = count_fds("uverbs");
	assert_ok(close_range(first, ~0U, 0));
	ck_assert_int_eq(count_fds("uverbs"), fds);
	slow_step = STEPS;
	assert_a_new_lane_works();
}

/* Each thread's directory in /proc belongs to its effective user. */
static size_t count_threads_of(uid_t user)
{
	char line[64];
	size_t count = 0;
	glob_t threads;

	snprintf(line, sizeof(line), "/proc/%d/task/*/", getpid());
	assert_ok(glob(line, 0, NULL, &threads));
	for (size_t i = 0; i < threads.gl_pathc; i++) {
		struct stat thread;

		count += !stat(threads.gl_pathv[i], &thread) && thread.st_uid == user;
	}
	globfree(&threads);
	return count;
}

/* A context that root had opened would refuse every send of the new user's. */
TEST_LOOP(a_change_of_user_does_not_wait_for_a_device, OPENING_STEPS + 1)
{
	uid_t user = getuid() ?: NOBODY;

	stuck_pair(_i < OPENING_STEPS ? _i : LOAD_DRIVERS);
	assert_ok(setuid(user));
	ck_assert_int_eq(count_threads_of(0), 0);
	slow_step = STEPS;
	assert_a_new_lane_works();
}

TEST(mlockall_does_not_wait_for_a_device)
{
	stuck_pair(OPEN_DEVICE);
	assert_ok(mlockall(MCL_FUTURE | MCL_ONFAULT));
	assert_ok(munlockall());
	slow_step = STEPS;
	assert_a_new_lane_works();
}

TEST(running_out_of_fds_does_not_wait_for_a_device)
{
	int first = stuck_pair(OPEN_DEVICE).server + 1;

	assert_ok(setrlimit(RLIMIT_NOFILE, &(struct rlimit){ 600, 600 }));
	while (open("/dev/null", O_RDONLY) >= 0)
		continue;
	ck_assert_int_eq(errno, EMFILE);
	assert_ok(close_range(first, ~0U, 0));
	slow_step = STEPS;
}

static long change_one_thread(int unused)
{
	(void)unused;
	return prctl(PR_SET_KEEPCAPS, 1);
}

/* No other thread can be given such a change, so none of ours may outlive it. */
TEST(a_change_to_one_threads_privileges_waits_until_the_device_is_open)
{
	struct job job;

	stuck_pair(OPEN_DEVICE);
	job_start(&job, change_one_thread, -1);
	/* The service thread has gone, which leaves this one, the job and the stuck one. */
	assert_eventually(count_threads_of(geteuid()) == 3 && job_is_in_futex(&job));
	slow_step = STEPS;
	ck_assert_int_eq(job_join(&job), 0);
	assert_eventually(count_threads_of(geteuid()) == 1);
	assert_a_new_lane_works();
}

static _Atomic bool is_over;

/* Returns how often the number did not hold what the program had put there. */
static long churn(int file)
{
	int number = file + 1;
	long faults = 0;

	while (!is_over) {
		if (dup3(file, number, O_CLOEXEC) != number)
			continue;
		faults += lseek(number, 0, SEEK_CUR) != 1234;
		faults += close(number) != 0;
	}
	return faults;
}

TEST(a_program_that_keeps_reusing_the_lowest_free_number_is_not_disturbed)
{
	int listener = new_listener();
	struct pair pairs[8];
	struct job job;
	int file;

	for (size_t i = 0; i < COUNT(pairs); i++) {
		pairs[i].client = connect_to(name_of(listener));
		pairs[i].server = accept_from(listener);
	}
	file = memfd_create("the program's", 0);
	ck_assert_int_eq(lseek(file, 1234, SEEK_SET), 1234);
	job_start(&job, churn, file);
	for (size_t i = 0; i < COUNT(pairs); i++) {
		send_text(pairs[i].client, "first");
		expect_text(pairs[i].server, "first");
	}
	is_over = true;
	ck_assert_int_eq(job_join(&job), 0);
	for (size_t i = 0; i < COUNT(pairs); i++) {
		move_pair(pairs[i]);
		send_text(pairs[i].client, "second");
		expect_text(pairs[i].server, "second");
		assert_on_lane(pairs[i].server, 6);
	}
}
