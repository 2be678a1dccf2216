/* What programs do to their fds and processes, with lanes about. */
#include "scenarios/peers.h"

#include <limits.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <sys/wait.h>

/* The shim keeps its own fds from here up. */
#define SHIM_FDS 512
#define FD_END 1024
#define CONTENT "the program's own"

static int new_file(void)
{
	int file = memfd_create("file", 0);

	ck_assert_int_eq(pwrite(file, CONTENT, sizeof(CONTENT), 0), sizeof(CONTENT));
	return file;
}

/* The copies share an offset, so a read or a write through any of them shows. */
static void assert_untouched(int file, const int *copies, size_t count)
{
	struct stat original, copy;

	ck_assert_int_eq(lseek(file, 0, SEEK_CUR), 0);
	assert_ok(fstat(file, &original));
	ck_assert_int_eq(original.st_size, sizeof(CONTENT));
	for (size_t i = 0; i < count; i++)
		if (fstat(copies[i], &copy) || copy.st_ino != original.st_ino)
			ck_abort_msg("fd %d is no longer the file", copies[i]);
}

TEST_LOOP(files_opened_after_closing_every_fd_are_left_alone, 3)
{
	int first = dup(STDERR_FILENO); /* those below are Check's */
	int copies[SHIM_FDS + 64];
	struct pair pair;
	int file;

	pair = new_pair();
	talk_on_lane(pair);
	allow_return(pair.client);
	if (_i == 0)
		for (int fd = first; fd < FD_END; fd++)
			close(fd);
	else if (_i == 1)
		assert_ok(close_range(first, ~0U, 0));
	else
		closefrom(first);
	file = new_file();
	for (size_t i = 0; i < COUNT(copies); i++)
		copies[i] = dup(file);
	pair = new_pair();
	talk_on_lane(pair);
	assert_ok(api.close(pair.client));
	expect_end(pair.server);
	assert_untouched(file, copies, COUNT(copies));
}

TEST(files_put_on_the_shims_fd_numbers_are_left_alone)
{
	struct pair pair = new_pair();
	int copies[FD_END - SHIM_FDS];
	int file = new_file();
	size_t count = 0;

	for (int fd = SHIM_FDS; fd < FD_END; fd++)
		if (fd == SHIM_FDS || plain_call(SYS_fcntl, fd, F_GETFD, 0) >= 0)
			copies[count++] = fd;
	send_text(pair.client, "in flight");
	allow_return(pair.client);
	for (size_t i = 0; i < count; i++)
		ck_assert_int_eq(dup2(file, copies[i]), copies[i]);
	expect_text(pair.server, "in flight");
	if (api.lanes)
		assert_eventually(lane_of(pair.client).returns && lane_of(pair.server).returns);
	talk_on_lane(pair);
	assert_untouched(file, copies, count);
}

#define STREAM 200000

/* The client's port picks the pattern, so that streams that are mixed up show. */
static _Noreturn void serve_stream(int fd)
{
	move_end(fd);
	expect_text(fd, "go");
	send_pattern(fd, peer_of(fd).in.sin_port, STREAM);
	expect_text(fd, "done");
	assert_on_lane(fd, STREAM);
	_exit(0);
}

static long fetch_stream(int fd)
{
	send_text(fd, "go");
	expect_pattern(fd, port_of(fd), STREAM);
	assert_on_lane(fd, STREAM);
	send_text(fd, "done");
	return receive_byte(fd);
}

TEST(two_forked_children_stream_at_once_after_the_parent_closes)
{
	int listener = new_listener();
	struct job jobs[2];
	pid_t children[2];
	int clients[2];

	for (int i = 0; i < 2; i++) {
		struct pair pair = unmoved_pair(listener);

		children[i] = fork();
		if (!children[i])
			serve_stream(pair.server);
		assert_ok(close(pair.server));
		clients[i] = pair.client;
	}
	for (int i = 0; i < 2; i++)
		move_end(clients[i]);
	for (int i = 0; i < 2; i++)
		job_start(&jobs[i], fetch_stream, clients[i]);
	for (int i = 0; i < 2; i++) {
		ck_assert_int_eq(job_join(&jobs[i]), 0);
		ck_assert_int_eq(reap(children[i]), 0);
	}
}

static struct pair busy_pair;
static _Atomic long busy_rounds;
static _Atomic bool busy_ends;

static bool use_the_tables(void)
{
	struct epoll_event event = { .events = EPOLLIN };
	int fd = socket(AF_INET, SOCK_STREAM, 0);
	int set = epoll_create1(0);

	return !epoll_ctl(set, EPOLL_CTL_ADD, fd, &event) && !close(fd) && !close(set);
}

/* It asserts nothing, or a fork could copy Check's own lock while that is held. */
static long keep_busy(int unused)
{
	(void)unused;
	for (; !busy_ends; busy_rounds++)
		if (write(busy_pair.client, "x", 1) != 1 || receive_byte(busy_pair.server) != 1 ||
		    !use_the_tables())
			return -1;
	return 0;
}

TEST(a_fork_while_another_thread_uses_a_lane_harms_neither_process)
{
	struct job job;

	busy_pair = new_pair();
	job_start(&job, keep_busy, -1);
	for (int left = 8; left--;) {
		long rounds = busy_rounds;
		pid_t child;

		assert_eventually(busy_rounds > rounds);
		child = fork();
		if (!child) {
			if (!left)
				talk_on_lane(new_pair());
			_exit(!use_the_tables());
		}
		ck_assert_int_eq(reap(child), 0);
	}
	busy_ends = true;
	assert_ok(job_join(&job));
	assert_on_lane(busy_pair.server, busy_rounds);
}

TEST(a_fork_before_any_socket_call_leaves_lanes_to_both_processes)
{
	pid_t child = fork();

	talk_on_lane(new_pair());
	if (!child)
		_exit(0);
	ck_assert_int_eq(reap(child), 0);
}

#define LAUNCHED "SIDELANE_TEST_LAUNCHED"

/* SIGTERM is blocked only after the move, so the shim's thread must have blocked it itself. */
static _Noreturn void await_sigterm(in_port_t port)
{
	int fd = connect_to(host_address(AF_INET, port));
	sigset_t term;

	move_end(fd);
	sigemptyset(&term);
	sigaddset(&term, SIGTERM);
	assert_ok(sigprocmask(SIG_BLOCK, &term, NULL));
	send_text(fd, "ready");
	expect_text(fd, "sent");
	_exit(sigtimedwait(&term, NULL, &(struct timespec){ PATIENCE_MS / 1000, 0 }));
}

/* Runs this program again for the one test, in a single process and without its report. */
static _Noreturn void launch(in_port_t port)
{
	const char *preload = "LD_PRELOAD=";
	char program[PATH_MAX];
	char setting[64];

	ck_assert_ptr_nonnull(realpath("/proc/self/exe", program));
	if (api.lanes)
		preload = "LD_PRELOAD=" SHIM_PATH;
	snprintf(setting, sizeof(setting), LAUNCHED "=%d", port);
	ck_assert_ptr_nonnull(freopen("/dev/null", "w", stdout));
	execlp("env", "env", preload, "CK_FORK=no",
	       "CK_RUN_CASE=a_signal_to_the_launchers_pid_reaches_the_program", setting, program,
	       NULL);
	_exit(127);
}

TEST(a_signal_to_the_launchers_pid_reaches_the_program)
{
	const char *port = getenv(LAUNCHED);
	int listener, server;
	pid_t launcher;

	if (port)
		await_sigterm(strtol(port, NULL, 10));
	listener = new_listener();
	launcher = fork();
	if (!launcher)
		launch(port_of(listener));
	await_events(listener, POLLIN);
	server = accept_from(listener);
	move_end(server);
	expect_text(server, "ready");
	assert_on_lane(server, 5);
	assert_ok(kill(launcher, SIGTERM));
	send_text(server, "sent");
	ck_assert_int_eq(reap(launcher), W_EXITCODE(SIGTERM, 0));
}

#define assert_keeps_errno(success)                                                             \
	do {                                                                                    \
		errno = EDOM;                                                                   \
		bool succeeded_ = (success);                                                    \
		int error_ = errno;                                                             \
		ck_assert_msg(succeeded_ &&error_ == EDOM, "%s is %d, with errno %d", #success, \
			      succeeded_, error_);                                              \
	} while (0)

static void talk_keeping_errno(struct pair pair)
{
	struct pollfd entry = { .fd = pair.server, .events = POLLIN };
	struct epoll_event event = { .events = EPOLLIN };
	char bytes[2] = "";
	struct iovec part = { bytes, 1 };
	int set, count;
	fd_set in;

	FD_ZERO(&in);
	FD_SET(pair.server, &in);
	assert_keeps_errno((set = epoll_create1(0)) >= 0);
	assert_keeps_errno(epoll_ctl(set, EPOLL_CTL_ADD, pair.server, &event) == 0);
	assert_keeps_errno(poll(&entry, 1, 1) == 0);
	assert_keeps_errno(epoll_wait(set, &event, 1, 1) == 0);
	assert_keeps_errno(write(pair.client, "a", 1) == 1);
	assert_keeps_errno(send(pair.client, "bc", 2, 0) == 2);
	assert_keeps_errno(writev(pair.client, &part, 1) == 1);
	assert_keeps_errno(poll(&entry, 1, -1) == 1);
	assert_keeps_errno(select(pair.server + 1, &in, NULL, NULL, NULL) == 1);
	assert_keeps_errno(epoll_wait(set, &event, 1, -1) == 1);
	assert_keeps_errno(ioctl(pair.server, FIONREAD, &count) == 0);
	assert_keeps_errno(read(pair.server, bytes, 1) == 1);
	assert_keeps_errno(recv(pair.server, bytes, 2, MSG_WAITALL) == 2);
	assert_keeps_errno(readv(pair.server, &part, 1) == 1);
	assert_keeps_errno(close(set) == 0);
}

TEST(errno_survives_each_success_before_during_and_after_a_move)
{
	int listener = new_listener();
	union address address = name_of(listener);
	struct pair pair;
	int on = 1;

	assert_keeps_errno((pair.client = socket(AF_INET, SOCK_STREAM, 0)) >= 0);
	assert_keeps_errno(connect(pair.client, ADDRESS(address)) == 0);
	assert_keeps_errno((pair.server = accept(listener, NULL, NULL)) >= 0);
	talk_keeping_errno(pair);
	move_pair(pair);
	talk_keeping_errno(pair);
	assert_on_lane(pair.server, 4);
	assert_keeps_errno(setsockopt(pair.client, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on)) == 0);
	assert_keeps_errno(close(dup(pair.client)) == 0);
	assert_keeps_errno(shutdown(pair.client, SHUT_WR) == 0);
	assert_keeps_errno(receive_byte(pair.server) == 0);
	allow_return(pair.server);
	assert_keeps_errno(close(pair.server) == 0);
	assert_keeps_errno(close(pair.client) == 0);
}
