/* What a lane cannot do returns the connection to TCP, with its bytes, options and epoll sets. */
#include "lanes/loaded.h"

#include <grp.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <stddef.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#define PIECE 500
#define SIGNALS 300

/* The server has moved this many more bytes than loaded_pair left it with. */
static void finish_after(struct pair pair, size_t written, size_t read)
{
	finish_direction(pair.client, LOADED, pair.server, TAKEN + read);
	finish_direction(pair.server, LOADED + written, pair.client, TAKEN);
}

TEST(a_stdio_stream_carries_on_from_a_lane)
{
	struct pair pair = loaded_pair();
	FILE *stream = fdopen(pair.server, "r+");
	char piece[PIECE];

	ck_assert_ptr_nonnull(stream);
	assert_ok(setvbuf(stream, NULL, _IONBF, 0));
	fill_pattern(piece, LOADED, PIECE);
	ck_assert_int_eq(fwrite(piece, 1, PIECE, stream), PIECE);
	assert_ok(fflush(stream));
	ck_assert_int_eq(fread(piece, 1, PIECE, stream), PIECE);
	check_pattern(piece, TAKEN, PIECE);
	await_tcp(pair.server, "stdio");
	finish_after(pair, PIECE, PIECE);
	assert_ok(fclose(stream));
}

TEST(dprintf_writes_after_a_lanes_bytes)
{
	struct pair pair = loaded_pair();
	char byte;

	fill_pattern(&byte, LOADED, 1);
	ck_assert_int_eq(dprintf(pair.server, "%c", byte), 1);
	await_tcp(pair.server, "stdio");
	finish_after(pair, 1, 0);
}

TEST(a_lane_duplicated_onto_standard_input_is_read_by_stdio)
{
	struct pair pair = loaded_pair();
	char piece[PIECE];

	ck_assert_int_eq(dup2(pair.server, STDIN_FILENO), STDIN_FILENO);
	assert_ok(setvbuf(stdin, NULL, _IONBF, 0));
	ck_assert_int_eq(fread(piece, 1, PIECE, stdin), PIECE);
	check_pattern(piece, TAKEN, PIECE);
	await_tcp(pair.server, "stdio");
	finish_after(pair, 0, PIECE);
}

TEST(a_lane_duplicated_onto_standard_output_is_written_by_stdio)
{
	struct pair pair = loaded_pair();
	char piece[PIECE];

	assert_ok(fflush(stdout));
	ck_assert_int_eq(dup2(pair.server, STDOUT_FILENO), STDOUT_FILENO);
	fill_pattern(piece, LOADED, PIECE);
	ck_assert_int_eq(fwrite(piece, 1, PIECE, stdout), PIECE);
	assert_ok(fflush(stdout));
	await_tcp(pair.server, "stdio");
	finish_after(pair, PIECE, 0);
}

TEST(splice_reads_a_lanes_unread_bytes)
{
	struct pair pair = loaded_pair();
	char piece[PIECE];
	ssize_t moved;
	int ends[2];

	assert_ok(pipe(ends));
	moved = splice(pair.server, NULL, ends[1], NULL, PIECE, 0);
	ck_assert_int_gt(moved, 0);
	ck_assert_int_eq(read(ends[0], piece, PIECE), moved);
	check_pattern(piece, TAKEN, moved);
	await_tcp(pair.server, "splice");
	finish_after(pair, 0, moved);
}

TEST(splice_writes_after_a_lanes_bytes)
{
	struct pair pair = loaded_pair();
	char piece[PIECE];
	int ends[2];

	assert_ok(pipe(ends));
	fill_pattern(piece, LOADED, PIECE);
	ck_assert_int_eq(write(ends[1], piece, PIECE), PIECE);
	ck_assert_int_eq(splice(ends[0], NULL, pair.server, NULL, PIECE, 0), PIECE);
	await_tcp(pair.server, "splice");
	finish_after(pair, PIECE, 0);
}

TEST(urgent_data_is_marked_just_after_a_lanes_bytes)
{
	struct pair pair = loaded_pair();
	char byte;

	ck_assert_int_eq(send(pair.server, "!", 1, MSG_OOB), 1);
	await_tcp(pair.server, "urgent");
	ck_assert(await_events(pair.client, POLLPRI) & POLLPRI);
	ck_assert_int_eq(sockatmark(pair.client), 0);
	expect_pattern(pair.client, TAKEN, LOADED - TAKEN);
	ck_assert_int_eq(sockatmark(pair.client), 1);
	ck_assert_int_eq(recv(pair.client, &byte, 1, MSG_OOB), 1);
	ck_assert_int_eq(byte, '!');
	finish_direction(pair.server, LOADED, pair.client, LOADED);
	finish_direction(pair.client, LOADED, pair.server, TAKEN);
}

TEST(a_low_water_mark_counts_a_lanes_unread_bytes)
{
	struct pair pair = loaded_pair();

	set_int(pair.server, SOL_SOCKET, SO_RCVLOWAT, LOADED - TAKEN + 1);
	ck_assert_int_eq(events_now(pair.server), POLLOUT);
	send_pattern(pair.client, LOADED, 1);
	await_events(pair.server, POLLIN);
	assert_on_lane(pair.server, TAKEN);
	finish_direction(pair.client, LOADED + 1, pair.server, TAKEN);
	finish_direction(pair.server, LOADED, pair.client, TAKEN);
}

TEST(o_async_set_on_a_lane_signals_the_next_bytes)
{
	struct pair pair = loaded_pair();

	catch_signal(SIGIO, SA_RESTART);
	assert_ok(fcntl(pair.server, F_SETOWN, getpid()));
	assert_ok(fcntl(pair.server, F_SETFL, O_ASYNC));
	await_tcp(pair.server, "option");
	signals_caught = 0;
	send_pattern(pair.client, LOADED, 1);
	assert_eventually(signals_caught);
	finish_direction(pair.client, LOADED + 1, pair.server, TAKEN);
	finish_direction(pair.server, LOADED, pair.client, TAKEN);
}

/* Both ends call this. The cues keep either from ending before the other has seen the lane. */
static void drain_and_move_again(int fd, int cue)
{
	expect_pattern(fd, TAKEN, LOADED - TAKEN);
	move_end(fd);
	give_cue(cue);
	await_cue(cue);
	finish_direction(fd, LOADED, fd, LOADED);
}

static int change_credentials(int fd, int cue, int user)
{
	gid_t group = NOBODY;

	assert_ok(user ? setuid(NOBODY) : setgroups(1, &group));
	await_tcp(fd, "credentials");
	give_cue(cue);
	drain_and_move_again(fd, cue);
	return 0;
}

/* Only root can change them. */
TEST_LOOP(a_connection_outlives_a_change_of_credentials_and_moves_again, geteuid() ? 0 : 2)
{
	struct owner owner;
	int fd = loaded_with_owner(&owner, change_credentials, _i);

	await_cue(owner.cue);
	drain_and_move_again(fd, owner.cue);
	ck_assert_int_eq(reap(owner.pid), 0);
}

static int unshare_error(void)
{
	return unshare(CLONE_NEWUSER) ? errno : 0;
}

/* The kernel refuses this to a process that has a second thread, and may refuse it to all. */
TEST(a_lane_does_not_stand_in_the_way_of_a_user_namespace)
{
	pid_t without_lane = fork();
	struct pair pair;
	int status;

	if (!without_lane)
		_exit(unshare_error());
	status = reap(without_lane);
	pair = loaded_pair();
	ck_assert_int_eq(unshare_error(), WEXITSTATUS(status));
	finish_pair(pair);
}

#define ALLOW(call)                                      \
	BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 1), \
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)

/* Check's assertions make system calls, so this reports by its status alone. */
static int echo_in_sandbox(int fd, int cue, int all_threads)
{
	struct sock_filter rules[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		ALLOW(SYS_read),
		ALLOW(SYS_write),
		ALLOW(SYS_close),
#ifdef SYS_poll
		ALLOW(SYS_poll),
#else
		ALLOW(SYS_ppoll),
#endif
		ALLOW(SYS_getsockopt),
		ALLOW(SYS_exit_group),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
	};
	struct sock_fprog filter = { COUNT(rules), rules };
	struct pollfd entry = { .fd = fd, .events = POLLIN };

	(void)cue;
	assert_ok(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
	if (all_threads ? syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC,
				  &filter)
			: prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter, 0, 0))
		return 2;
	if (api.lanes && strcmp(lane_of(fd).reason, "seccomp") != 0)
		return 3;
	return poll(&entry, 1, PATIENCE_MS) != 1 || echo_to_end(fd) || close(fd);
}

TEST_LOOP(a_seccomp_filter_sees_only_the_programs_own_calls, 2)
{
	struct owner owner;
	int fd = loaded_with_owner(&owner, echo_in_sandbox, _i);

	send_pattern(fd, LOADED, TOTAL - LOADED);
	assert_ok(shutdown(fd, SHUT_WR));
	ck_assert_int_eq(reap(owner.pid), 0);
	expect_pattern(fd, TAKEN, LOADED - TAKEN);
	expect_pattern(fd, TAKEN, TOTAL - TAKEN);
	expect_end(fd);
}

static bool reader_noticed(struct pair pair)
{
	assert_eventually(lane_of(pair.client).returns && lane_of(pair.server).returns);
	return strcmp(lane_of(pair.server).reason, "stalled") != 0 &&
	       !strcmp(lane_of(pair.client).reason, "stalled");
}

TEST(a_writer_whose_peer_reads_nothing_gets_tcps_buffers)
{
	/* Half, since the kernel tunes each connection's buffers by itself. */
	size_t room = fill_socket(reference_pair().client) / 2;
	struct pair pair = loaded_pair();

	/* A lane in shared memory holds seven eighths of the send buffer. */
	if (api.lanes == SIDELANE_SHM)
		room = (size_t)get_int(pair.server, SOL_SOCKET, SO_SNDBUF) / 10 * 9;
	/* Or the client might be the first to find its bytes unread. */
	expect_pattern(pair.server, TAKEN, LOADED - TAKEN);
	set_timeout(pair.server, SO_SNDTIMEO, PATIENCE_MS);
	send_pattern(pair.server, LOADED, room);
	/* Over RDMA, the reader may be the first to notice. */
	await_tcp(pair.server,
		  api.lanes == SIDELANE_RDMA && reader_noticed(pair) ? "peer" : "stalled");
	assert_ok(shutdown(pair.server, SHUT_WR));
	expect_pattern(pair.client, TAKEN, LOADED - TAKEN + room);
	expect_end(pair.client);
	finish_direction(pair.client, LOADED, pair.server, LOADED);
}

static _Atomic int handler_fd;
static _Atomic int handled;
static _Atomic int handler_error;

static void write_next_byte(int number)
{
	int saved = errno;
	char byte;

	(void)number;
	fill_pattern(&byte, LOADED + handled, 1);
	if (write(handler_fd, &byte, 1) != 1)
		handler_error = errno;
	handled++;
	errno = saved;
}

static long signal_thread(int tid)
{
	for (int sent = 0; sent < SIGNALS; sent++) {
		tgkill(getpid(), tid, SIGUSR1);
		while (handled == sent)
			usleep(50);
	}
	return 0;
}

TEST(a_handler_writes_to_one_lane_while_its_thread_uses_another)
{
	struct sigaction action = { .sa_handler = write_next_byte, .sa_flags = SA_RESTART };
	struct pair pair = loaded_pair();
	struct pair busy = new_pair();
	struct job storm;

	handler_fd = pair.server;
	assert_ok(sigaction(SIGUSR1, &action, NULL));
	job_start(&storm, signal_thread, gettid());
	for (size_t offset = 0; handled < SIGNALS; offset += PIECE) {
		send_pattern(busy.client, offset, PIECE);
		expect_pattern(busy.server, offset, PIECE);
	}
	job_join(&storm);
	ck_assert_int_eq(handler_error, 0);
	finish_after(pair, SIGNALS, 0);
}

static void set_own_options(int fd)
{
	struct linger linger = { 1, 7 };

	assert_ok(setsockopt(fd, SOL_SOCKET, SO_LINGER, &linger, sizeof(linger)));
	set_int(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
	set_int(fd, IPPROTO_TCP, TCP_KEEPIDLE, 1234);
}

static struct linger linger_of(int fd)
{
	struct linger linger;
	socklen_t size = sizeof(linger);

	assert_ok(getsockopt(fd, SOL_SOCKET, SO_LINGER, &linger, &size));
	return linger;
}

static void assert_same_options(int fd, int reference)
{
	ck_assert_int_eq(linger_of(fd).l_onoff, linger_of(reference).l_onoff);
	ck_assert_int_eq(linger_of(fd).l_linger, linger_of(reference).l_linger);
	ck_assert_int_eq(get_int(fd, SOL_SOCKET, SO_KEEPALIVE),
			 get_int(reference, SOL_SOCKET, SO_KEEPALIVE));
	ck_assert_int_eq(get_int(fd, IPPROTO_TCP, TCP_KEEPIDLE),
			 get_int(reference, IPPROTO_TCP, TCP_KEEPIDLE));
}

/* The client keeps the defaults. */
TEST(linger_and_keepalive_read_as_the_program_left_them_on_a_lane_and_after)
{
	struct pair reference = reference_pair();
	struct pair pair = loaded_pair();

	set_own_options(reference.server);
	set_own_options(pair.server);
	assert_on_lane(pair.server, TAKEN);
	assert_same_options(pair.client, reference.client);
	assert_same_options(pair.server, reference.server);
	ask_for(pair.server, SIDELANE_TCP);
	await_tcp(pair.server, "asked");
	assert_same_options(pair.server, reference.server);
	finish_pair(pair);
	assert_same_options(pair.client, reference.client);
}
