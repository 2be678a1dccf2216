/* What a busy lane in shared memory costs, and what it leaves to other fds. */
#include "lanes/loaded.h"
#include "scenarios/peers.h"

#include <stdio.h>
#include <sys/ptrace.h>
#include <sys/resource.h>
#include <sys/wait.h>

#define ROUNDS 20000

/* One thread plays both ends, so that neither ever has to sleep. */
static void converse(struct pair pair, int set, int idle)
{
	struct pollfd entries[] = { { pair.client, POLLIN, 0 }, { idle, POLLIN, 0 } };
	struct epoll_event event;
	char byte;

	for (int i = 0; i < ROUNDS; i++)
		if (write(pair.client, "q", 1) != 1 || epoll_wait(set, &event, 1, -1) != 1 ||
		    read(pair.server, &byte, 1) != 1 || write(pair.server, "a", 1) != 1 ||
		    poll(entries, 2, -1) != 1 || read(pair.client, &byte, 1) != 1)
			_exit(1);
}

static int busy_set(struct pair pair, int idle)
{
	struct epoll_event lane = { EPOLLIN, { .fd = pair.server } },
			   other = { EPOLLIN, { .fd = idle } };
	int set = epoll_create1(0);

	assert_ok(epoll_ctl(set, EPOLL_CTL_ADD, pair.server, &lane));
	assert_ok(epoll_ctl(set, EPOLL_CTL_ADD, idle, &other));
	return set;
}

/* The clock paces the looks at the kernel, so only with the clock held is the count repeatable. */
TEST(busy_ends_make_next_to_no_system_call)
{
	long stops = 0;
	pid_t child;
	int status;

	child = fork();
	if (!child) {
		struct pair pair = new_pair();
		int ends[2], set;

		hold_clock();
		assert_ok(pipe(ends));
		set = busy_set(pair, ends[0]);
		converse(pair, set, ends[0]);
		assert_ok(ptrace(PTRACE_TRACEME, 0, 0, 0));
		raise(SIGSTOP);
		converse(pair, set, ends[0]);
		raise(lane_of(pair.server).lane_received == 2UL * ROUNDS ? SIGUSR1 : SIGUSR2);
	}
	for (status = reap(child); WIFSTOPPED(status) && (!stops || WSTOPSIG(status) == SIGTRAP);
	     stops++) {
		assert_ok(ptrace(PTRACE_SYSCALL, child, 0, 0));
		ck_assert_int_eq(waitpid(child, &status, 0), child);
	}
	assert_ok(kill(child, SIGKILL));
	ck_assert(WIFSTOPPED(status) && WSTOPSIG(status) == SIGUSR1);
	/* A system call stops twice, and TCP would make six a round. */
	ck_assert_int_lt(stops / 2, ROUNDS / 4);
}

TEST(a_busy_lane_does_not_starve_an_ordinary_fd)
{
	struct pair pair = new_pair();
	struct pollfd entries[2] = { { pair.server, POLLIN, 0 } };
	struct epoll_event events[2];
	int ends[2], set;

	assert_ok(pipe(ends));
	set = busy_set(pair, ends[0]);
	converse(pair, set, ends[0]);
	entries[1] = (struct pollfd){ ends[0], POLLIN, 0 };
	send_text(pair.client, "x");
	ck_assert_int_eq(write(ends[1], "x", 1), 1);
	/* A wait that is this much later always asks the kernel. */
	usleep(250);
	ck_assert_int_eq(epoll_wait(set, events, 2, -1), 2);
	ck_assert_int_eq(poll(entries, 2, -1), 2);
	assert_on_lane(pair.server, ROUNDS);
}

TEST(pacing_starves_no_poll_of_other_fds)
{
	struct pair pair = new_pair();
	struct pollfd quiet[2] = { { pair.client, POLLOUT, 0 } }, ready[2] = { quiet[0] };
	int ends[2];

	assert_ok(pipe(ends));
	quiet[1] = (struct pollfd){ ends[0], POLLIN, 0 };
	ready[1] = (struct pollfd){ ends[1], POLLOUT, 0 };
	for (int i = 0; i < 3000; i++)
		if (poll(quiet, 2, -1) != 1)
			ck_abort_msg("round %d", i);
	ck_assert_int_eq(poll(quiet, 2, -1) + poll(ready, 2, -1), 3);
	assert_on_lane(pair.client, 0);
}

TEST(a_wait_shows_what_its_own_thread_has_just_written)
{
	struct pair pair = new_pair();
	struct epoll_event events[2];
	int ends[2], set;

	assert_ok(pipe(ends));
	set = busy_set(pair, ends[0]);
	converse(pair, set, ends[0]);
	ck_assert_int_eq(write(pair.client, "x", 1) + write(ends[1], "x", 1) +
				 epoll_wait(set, events, 2, -1),
			 4);
	assert_on_lane(pair.server, ROUNDS);
}

static long resident_kib(void)
{
	FILE *status = fopen("/proc/self/status", "re");
	char line[256];
	long kib = -1;

	while (fgets(line, sizeof(line), status))
		if (!strncmp(line, "RssShmem:", 9))
			kib = strtol(line + 9, NULL, 10);
	fclose(status);
	return kib;
}

TEST(an_idle_lane_gives_its_pages_back)
{
	struct pair pair = new_pair();
	long before = resident_kib();

	hold_clock();
	send_pattern(pair.client, 0, 1 << 20);
	expect_pattern(pair.server, 0, 1 << 20);
	ck_assert_int_gt(resident_kib() - before, 1000);
	assert_as_time_passes(100, resident_kib() - before < 64);
	send_pattern(pair.client, 0, LOADED);
	expect_pattern(pair.server, 0, LOADED);
	assert_on_lane(pair.server, 1 << 20);
}

TEST(many_lanes_leave_select_its_fd_numbers)
{
	struct rlimit limit = { 4096, 4096 };
	struct {
		fd_set in;
		char behind[512];
	} sets;
	struct pair pair;

	assert_ok(setrlimit(RLIMIT_NOFILE, &limit));
	for (int i = 0; i < 350; i++)
		pair = new_pair();
	ck_assert_int_lt(pair.server, FD_SETSIZE);
	memset(&sets, 0xff, sizeof(sets));
	FD_ZERO(&sets.in);
	FD_SET(pair.server, &sets.in);
	send_text(pair.client, "x");
	ck_assert_int_eq(select(getdtablesize(), &sets.in, NULL, NULL, NULL), 1);
	assert_on_lane(pair.client, 1);
}

static _Atomic bool has_handed_over;

static long hand_over_and_send(int fd)
{
	FILE *stream = fdopen(fd, "w");

	has_handed_over = true;
	return stream ? send(fd, "later", 5, MSG_NOSIGNAL | MSG_DONTWAIT) : 0;
}

/* The lane took these bytes when the send buffer was larger. */
TEST(a_resend_that_does_not_fit_is_never_overtaken_after_a_hand_over)
{
	struct pair pair = new_pair();
	struct job job;
	size_t sent;

	hold_clock();
	sent = fill_socket(pair.client);
	assert_on_lane(pair.client, sent);
	set_int(pair.client, SOL_SOCKET, SO_SNDBUF, 4096);
	job_start(&job, hand_over_and_send, pair.client);
	assert_as_time_passes(100, has_handed_over);
	ck_assert_int_eq(job_join(&job), -1);
	ck_assert_msg(job.error == EPIPE || job.error == ECONNRESET, "%s", strerror(job.error));
	await_events(pair.server, POLLERR | POLLHUP);
}
