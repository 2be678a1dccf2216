/* A socket that changes hands moves again, once one process alone keeps it busy. */
#include "lanes/loaded.h"

#include <linux/filter.h>
#include <linux/io_uring.h>
#include <linux/seccomp.h>
#include <spawn.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#define MESSAGE "enough bytes for a round or two"
/* More than the first sends of a process, which check for raw writes anyway. */
#define MANY_TRIPS 1200

/* A connection whose other end is echoed by a process of its own. */
struct echoed {
	int fd;
	pid_t echo;
};

static struct echoed new_echoed(bool accepts)
{
	int listener = new_listener();
	union address address = name_of(listener);
	pid_t echo = fork();
	int fd = accepts == !!echo ? accept_from(listener) : connect_to(address);

	if (!echo)
		_exit(echo_to_end(fd));
	assert_ok(close(listener));
	return (struct echoed){ fd, echo };
}

static void make_trips(int fd, int count)
{
	while (count--) {
		send_text(fd, MESSAGE);
		expect_text(fd, MESSAGE);
	}
}

static bool lane_carries_a_trip(int fd)
{
	struct sidelane_lane before = lane_of(fd);

	make_trips(fd, 10);
	return lane_of(fd).lane_sent > before.lane_sent &&
	       lane_of(fd).lane_received > before.lane_received;
}

static void keep_busy_until_on_lane(int fd)
{
	make_trips(fd, 1);
	if (api.lanes)
		assert_by_polling(lane_carries_a_trip(fd), lane_of(fd).reason, usleep(1000));
}

/* Long enough for several attempts. */
static void assert_stays_on_tcp(int fd, void (*between)(int fd), const char *reason)
{
	unsigned int moves = api.lanes ? lane_of(fd).moves : 0;

	for (int round = 0; round < 8; round++) {
		for (int trip = 0; trip < 15; trip++) {
			make_trips(fd, 5);
			if (between)
				between(fd);
		}
		advance_clock(1000);
	}
	if (!api.lanes)
		return;
	ck_assert_int_eq(lane_of(fd).moves, moves);
	ck_assert_str_eq(lane_of(fd).reason, reason);
}

static void finish(struct echoed echoed)
{
	assert_ok(shutdown(echoed.fd, SHUT_WR));
	expect_end(echoed.fd);
	ck_assert_int_eq(reap(echoed.echo), 0);
}

/* Each child makes one round trip of its own on the socket. */
TEST_LOOP(a_socket_moves_again_after_another_program_has_had_it, 4)
{
	struct echoed echoed = new_echoed(_i % 2);
	char command[128];
	char *const words[] = { "sh", "-c", command, NULL };
	pid_t child;

	snprintf(command, sizeof(command), "printf hello >&%d; test $(head -c 5 <&%d) = hello",
		 echoed.fd, echoed.fd);
	keep_busy_until_on_lane(echoed.fd);
	if (_i == 0) {
		ck_assert_int_eq(system(command), 0); /* NOLINT(cert-env33-c) */
	} else if (_i == 1) {
		ck_assert_int_eq(pclose(popen(command, "r")), 0); /* NOLINT(cert-env33-c) */
	} else if (_i == 2) {
		assert_ok(posix_spawnp(&child, *words, NULL, NULL, words, environ));
	} else {
		child = fork();
		if (!child)
			_exit(execvp(*words, words));
	}
	ck_assert(_i < 2 || !reap(child));
	keep_busy_until_on_lane(echoed.fd);
	finish(echoed);
}

/* A worker, forked before the socket exists, that runs a function on what it is sent. */
struct worker {
	pid_t pid;
	int channel;
};

static struct worker start_worker(void (*work)(int fd, int channel))
{
	int channel[2];
	pid_t pid;

	assert_ok(socketpair(AF_UNIX, SOCK_STREAM, 0, channel));
	pid = fork();
	if (!pid) {
		close(channel[0]);
		work(carry_fd(channel[1], -1), channel[1]);
		_exit(0);
	}
	close(channel[1]);
	return (struct worker){ pid, channel[0] };
}

static void use_a_lane(int fd, int channel)
{
	(void)channel;
	keep_busy_until_on_lane(fd);
	assert_ok(shutdown(fd, SHUT_WR));
	expect_end(fd);
}

/* Either end, and before any byte, after a few, or from a lane. */
TEST_LOOP(the_process_that_is_sent_a_socket_adopts_it, 6)
{
	struct worker worker = start_worker(use_a_lane);
	struct echoed echoed = new_echoed(_i % 2);

	if (_i / 2 == 1)
		make_trips(echoed.fd, 2);
	if (_i / 2 == 2)
		keep_busy_until_on_lane(echoed.fd);
	carry_fd(worker.channel, echoed.fd);
	assert_ok(close(echoed.fd));
	ck_assert_int_eq(reap(worker.pid), 0);
	ck_assert_int_eq(reap(echoed.echo), 0);
}

static int turns;

static void give_a_turn(int fd)
{
	(void)fd;
	give_cue(turns);
	await_cue(turns);
}

static void take_turns(int fd, int channel)
{
	while (receive_byte(channel) > 0) {
		make_trips(fd, 5);
		give_cue(channel);
	}
	ck_assert(!api.lanes || !lane_of(fd).moves);
}

TEST(two_processes_that_use_a_socket_at_once_stay_on_tcp)
{
	struct worker worker = start_worker(take_turns);
	struct echoed echoed = new_echoed(true);

	turns = worker.channel;
	carry_fd(worker.channel, echoed.fd);
	assert_stays_on_tcp(echoed.fd, give_a_turn, "fork");
	assert_ok(shutdown(worker.channel, SHUT_WR));
	ck_assert_int_eq(reap(worker.pid), 0);
	finish(echoed);
}

static void write_at_cue(int fd, int channel)
{
	give_cue(channel);
	await_cue(channel);
	send_text(fd, "second");
	give_cue(channel);
}

/* RDMA could not do that, so it waits until the other holder has gone. */
TEST(an_idle_holders_write_keeps_its_place)
{
	struct worker worker = start_worker(write_at_cue);
	struct echoed echoed = new_echoed(true);

	carry_fd(worker.channel, echoed.fd);
	await_cue(worker.channel);
	if (api.lanes == SIDELANE_RDMA) {
		assert_stays_on_tcp(echoed.fd, NULL, "fork");
	} else {
		keep_busy_until_on_lane(echoed.fd);
		make_trips(echoed.fd, MANY_TRIPS);
	}
	send_text(echoed.fd, "first");
	give_cue(worker.channel);
	await_cue(worker.channel);
	send_text(echoed.fd, "third");
	expect_text(echoed.fd, "firstsecondthird");
	ck_assert_int_eq(reap(worker.pid), 0);
	finish(echoed);
}

static void clear_nonblock(int fd, int channel)
{
	assert_ok(fcntl(fd, F_SETFL, 0));
	give_cue(channel);
}

TEST(another_holder_can_make_a_socket_block)
{
	struct worker worker = start_worker(clear_nonblock);
	struct echoed echoed = new_echoed(true);
	struct job waker;

	set_nonblocking(echoed.fd);
	carry_fd(worker.channel, echoed.fd);
	ck_assert_int_eq(reap(worker.pid), 0);
	job_start_waker(&waker, echoed.fd);
	ck_assert_int_eq(read(echoed.fd, &(char){ 0 }, 1), 1);
	job_join(&waker);
	finish(echoed);
}

TEST(a_socket_that_comes_back_to_its_holder_is_a_copy)
{
	struct echoed echoed = new_echoed(true);
	int channel[2], copy;

	assert_ok(socketpair(AF_UNIX, SOCK_STREAM, 0, channel));
	carry_fd(channel[0], echoed.fd);
	copy = carry_fd(channel[1], -1);
	keep_busy_until_on_lane(copy);
	make_trips(echoed.fd, 1);
	assert_on_lane(echoed.fd, 1);
	finish(echoed);
}

static void lend_with_bytes_unread(int fd)
{
	await_unread(fd, sizeof(MESSAGE) - 1);
	ck_assert_int_eq(system("true"), 0); /* NOLINT(cert-env33-c) */
	expect_text(fd, MESSAGE);
}

static void move_and_send(int fd, int channel)
{
	expect_text(fd, MESSAGE);
	move_end(fd);
	send_text(fd, MESSAGE);
	await_cue(channel);
}

/* The first hand-over marks the socket, and a mark that stayed would make the second a reset. */
TEST(both_ends_may_change_hands_with_bytes_unread)
{
	struct worker worker = start_worker(move_and_send);
	struct pair pair = new_pair();

	send_text(pair.client, MESSAGE);
	await_unread(pair.server, sizeof(MESSAGE) - 1);
	carry_fd(worker.channel, pair.server);
	assert_ok(close(pair.server));
	move_end(pair.client);
	lend_with_bytes_unread(pair.client);
	give_cue(worker.channel);
	ck_assert_int_eq(reap(worker.pid), 0);
	expect_end(pair.client);
}

TEST(stdio_may_write_to_a_standard_stream_that_has_moved)
{
	struct echoed echoed = new_echoed(true);

	assert_ok(fflush(stdout));
	ck_assert_int_eq(dup2(echoed.fd, STDOUT_FILENO), STDOUT_FILENO);
	if (api.lanes == SIDELANE_RDMA) {
		assert_stays_on_tcp(echoed.fd, NULL, "stdio");
	} else {
		keep_busy_until_on_lane(echoed.fd);
		make_trips(echoed.fd, MANY_TRIPS);
	}
	send_text(echoed.fd, "first");
	assert_ok(fputs("second", stdout) < 0 || fflush(stdout));
	send_text(echoed.fd, "third");
	expect_text(echoed.fd, "firstsecondthird");
	finish(echoed);
}

TEST(a_standard_input_that_stdio_reads_stays_on_tcp)
{
	struct echoed echoed = new_echoed(true);

	ck_assert_int_eq(dup2(echoed.fd, STDIN_FILENO), STDIN_FILENO);
	send_text(echoed.fd, "x");
	ck_assert_int_eq(getchar(), 'x');
	assert_stays_on_tcp(echoed.fd, NULL, "stdio");
	finish(echoed);
}

static void find_no_lane(int fd, int channel)
{
	struct sidelane_lane lane;

	(void)channel;
	make_trips(fd, 200);
	ck_assert(getsockopt(fd, SOL_RDMA, SIDELANE_LANE, &lane, &(socklen_t){ sizeof(lane) }));
}

TEST(a_socket_with_an_option_that_needs_tcp_is_not_adopted)
{
	struct sock_filter take_all = BPF_STMT(BPF_RET, UINT32_MAX);
	struct worker worker = start_worker(find_no_lane);
	struct echoed echoed = new_echoed(false);

	/* Newer kernels keep filters on TCP sockets for the privileged, but the attempt counts. */
	setsockopt(echoed.fd, SOL_SOCKET, SO_ATTACH_FILTER, &(struct sock_fprog){ 1, &take_all },
		   sizeof(struct sock_fprog));
	carry_fd(worker.channel, echoed.fd);
	ck_assert_int_eq(reap(worker.pid), 0);
	finish(echoed);
}

/* As in sshd, whose first child greets the client from a sandbox. */
TEST(a_socket_waits_for_the_end_of_a_child_that_is_confined)
{
	struct sock_filter allow_all = BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW);
	struct echoed echoed = new_echoed(true);
	int cue[2];
	pid_t child;

	assert_ok(socketpair(AF_UNIX, SOCK_STREAM, 0, cue));
	child = fork();
	if (!child) {
		assert_ok(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) ||
			  prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER,
				&(struct sock_fprog){ 1, &allow_all }));
		make_trips(echoed.fd, 2);
		give_cue(cue[1]);
		await_cue(cue[1]);
		_exit(0);
	}
	await_cue(cue[0]);
	assert_stays_on_tcp(echoed.fd, NULL, "fork");
	/* The rests between attempts then outlast the test's patience. */
	if (api.lanes == SIDELANE_SHM)
		assert_stays_on_tcp(echoed.fd, NULL, "fork");
	give_cue(cue[0]);
	ck_assert_int_eq(reap(child), 0);
	advance_clock(60000);
	keep_busy_until_on_lane(echoed.fd);
	finish(echoed);
}

/* The limit does not bind root. Over RDMA, another user may lack the device. */
TEST_LOOP(a_program_that_forbids_itself_threads_gets_lanes, api.lanes != SIDELANE_RDMA)
{
	struct echoed echoed = new_echoed(true);

	limit_locked_memory(SIZE_MAX);
	assert_ok(prlimit(0, RLIMIT_NPROC, &(struct rlimit){ 0, 0 }, NULL));
	keep_busy_until_on_lane(echoed.fd);
	ck_assert_int_eq(fork(), -1);
	finish(echoed);
}

TEST(only_libuv_is_refused_a_ring)
{
	long plain = plain_call(SYS_io_uring_setup, 256, (long)&(struct io_uring_params){ 0 }, 0);
	long ours = syscall(SYS_io_uring_setup, 256, &(struct io_uring_params){ 0 }, 0, 0, 0, 0);

	ck_assert(plain >= 0 ? ours >= 0 : ours == -1 && errno == -plain);
}

/* Receives up to size bytes, and returns what TCP_INQ says is left. */
static int receive_counting(int fd, size_t size, size_t expected)
{
	char bytes[64], control[64];
	struct iovec part = { bytes, size };
	struct msghdr message = { NULL, 0, &part, 1, control, sizeof(control), 0 };
	const struct cmsghdr *header;
	int unread;

	ck_assert_int_eq(recvmsg(fd, &message, 0), expected);
	ck_assert_int_eq(message.msg_controllen, CMSG_SPACE(sizeof(int)));
	header = CMSG_FIRSTHDR(&message);
	ck_assert(header->cmsg_level == IPPROTO_TCP && header->cmsg_type == TCP_CM_INQ);
	memcpy(&unread, CMSG_DATA(header), sizeof(unread));
	return unread;
}

/* Set on the socket or on its listener, and on a lane or before one. */
TEST_LOOP(tcp_inq_counts_what_is_left_and_the_end_of_the_stream, 4)
{
	int listener = new_listener();
	struct msghdr no_room = { .msg_iov = &(struct iovec){ &(char){ 0 }, 1 }, .msg_iovlen = 1 };
	struct pair pair;

	if (_i % 2)
		set_int(listener, IPPROTO_TCP, TCP_INQ, 1);
	pair.client = connect_to(name_of(listener));
	pair.server = accept_from(listener);
	if (_i % 2 == 0)
		set_int(pair.server, IPPROTO_TCP, TCP_INQ, 1);
	if (_i / 2)
		move_quiet_pair(pair);
	send_text(pair.client, "0123456789");
	await_unread(pair.server, 10);
	ck_assert_int_eq(receive_counting(pair.server, 4, 4), 6);
	ck_assert_int_eq(recvmsg(pair.server, &no_room, 0), 1);
	ck_assert_int_eq(no_room.msg_flags, MSG_CTRUNC);
	ck_assert_int_eq(receive_counting(pair.server, 64, 5), 0);
	if (_i / 2)
		assert_on_lane(pair.server, 10);
	send_text(pair.client, "end");
	assert_ok(shutdown(pair.client, SHUT_WR));
	await_events(pair.server, POLLRDHUP);
	ck_assert_int_eq(receive_counting(pair.server, 64, 3), 1);
	ck_assert_int_eq(receive_counting(pair.server, 64, 0), 1);
}
