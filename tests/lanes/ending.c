/* However a writer on a lane ends, its reader gets what it wrote. */
#include "lanes/loaded.h"

#include <sys/wait.h>

enum ending {
	BY_CLOSE,
	BY_HALF_CLOSE,
	BY_EXIT,
	BY_POSIX_EXIT,
	BY_ISO_EXIT,
	BY_QUICK_EXIT,
	BY_EXEC,
	ENDINGS,
	BY_SIGNAL
};

/* If the process outlives its ending, it gives a cue and stays until it gets one. */
static int write_and_end(int fd, int cue, int ending)
{
	/* Bytes left unread would make the close a reset. */
	expect_pattern(fd, TAKEN, LOADED - TAKEN);
	assert_ok(fcntl(fd, F_SETFD, FD_CLOEXEC));
	send_pattern(fd, LOADED, TOTAL - LOADED);
	switch (ending) {
	case BY_CLOSE:
		assert_ok(close(fd));
		break;
	case BY_HALF_CLOSE:
		assert_ok(shutdown(fd, SHUT_WR));
		break;
	case BY_EXIT:
		exit(0);
	case BY_POSIX_EXIT:
		_exit(0);
	case BY_ISO_EXIT:
		_Exit(0);
	case BY_QUICK_EXIT:
		quick_exit(0);
	case BY_EXEC:
		return execl("/bin/true", "true", NULL);
	default:
		break;
	}
	give_cue(cue);
	await_cue(cue);
	return 0;
}

static void await_ending(struct owner writer, enum ending ending)
{
	if (ending <= BY_HALF_CLOSE)
		await_cue(writer.cue);
	else
		ck_assert_int_eq(reap(writer.pid), 0);
}

static void dismiss(struct owner writer, enum ending ending)
{
	if (ending > BY_HALF_CLOSE)
		return;
	give_cue(writer.cue);
	ck_assert_int_eq(reap(writer.pid), 0);
}

static int read_to_end(int fd, int cue, int variant)
{
	(void)cue;
	(void)variant;
	expect_pattern(fd, TAKEN, TOTAL - TAKEN);
	expect_end(fd);
	return 0;
}

TEST_LOOP(a_late_reader_gets_all_however_the_lanes_writer_ended, ENDINGS)
{
	struct owner writer;
	int fd = loaded_with_owner(&writer, write_and_end, _i);

	await_ending(writer, _i);
	read_to_end(fd, -1, 0);
	dismiss(writer, _i);
}

TEST_LOOP(a_stopped_reader_gets_all_however_the_lanes_writer_ended, BY_POSIX_EXIT + 1)
{
	int listener = new_listener();
	struct owner reader = fork_owner(listener, true, read_to_end, 0);
	struct owner writer = fork_owner(listener, false, write_and_end, _i);
	int status;

	await_cue(reader.cue);
	await_cue(writer.cue);
	assert_ok(kill(reader.pid, SIGSTOP));
	ck_assert_int_eq(waitpid(reader.pid, &status, WUNTRACED), reader.pid);
	ck_assert(WIFSTOPPED(status));
	give_cue(writer.cue);
	await_ending(writer, _i);
	assert_ok(kill(reader.pid, SIGCONT));
	give_cue(reader.cue);
	ck_assert_int_eq(reap(reader.pid), 0);
	dismiss(writer, _i);
}

TEST(a_writer_killed_on_a_lane_gives_what_arrived_and_then_an_end)
{
	struct owner writer;
	int fd = loaded_with_owner(&writer, write_and_end, BY_SIGNAL);
	long last;

	await_cue(writer.cue);
	await_unread(fd, TOTAL - TAKEN);
	assert_ok(kill(writer.pid, SIGKILL));
	ck_assert_int_eq(reap(writer.pid), SIGKILL);
	expect_pattern(fd, TAKEN, TOTAL - TAKEN);
	last = receive_byte(fd);
	ck_assert(!last || (api.lanes && last == -1 && errno == ECONNRESET));
}

static long receive_next(int fd)
{
	unsigned char byte;

	return recv(fd, &byte, 1, 0) == 1 ? byte : -1;
}

TEST(a_blocked_recv_keeps_its_connection_when_the_number_is_reused)
{
	struct pair pair = new_pair();
	struct job job;
	int other[2];

	assert_ok(socketpair(AF_UNIX, SOCK_STREAM, 0, other));
	job_start(&job, receive_next, pair.server);
	job_await_sleep(&job);
	assert_ok(close(pair.server));
	ck_assert_int_eq(fcntl(other[0], F_DUPFD, pair.server), pair.server);
	send_text(other[1], "for the new socket");
	send_text(pair.client, "x");
	ck_assert_int_eq(job_join(&job), 'x');
	expect_end(pair.client);
	expect_text(pair.server, "for the new socket");
}

/* The resend after the peer's close may be the first call to meet its reset, so try many times. */
TEST(bytes_that_cross_a_close_leave_an_error_for_their_sender)
{
	for (int round = 0; round < 20; round++) {
		struct pair pair = new_pair();
		struct pollfd entry = { .fd = pair.server };

		send_text(pair.server, "read");
		expect_text(pair.client, "read");
		assert_on_lane(pair.client, 4);
		send_text(pair.server, "unread");
		assert_ok(close(pair.client));
		assert_eventually(poll(&entry, 1, 0) == 1 && (entry.revents & POLLERR));
		assert_ok(close(pair.server));
	}
}
