/* What a raw read gets when a lane over RDMA ends. */
#include "cards/card.h"
#include "lanes/puppets.h"
#include "scenarios/peers.h"

#include "core/times.h"

#include <sys/mman.h>

#define QUIET_CHECK_MS (QUIET_CHECK / MILLISECOND)
#define LINE 80

static char got[LINE];

static long read_raw(int fd)
{
	return plain_call(SYS_read, fd, (long)got, sizeof(got));
}

static void start_raw_read(struct job *reader, int fd)
{
	job_start(reader, read_raw, fd);
	job_await_sleep(reader);
}

static void expect_raw_byte(struct job *reader)
{
	ck_assert_int_eq(job_join(reader), 1);
	ck_assert_int_eq(got[0], 'x');
}

static void pass_checks(int count)
{
	for (int i = 0; i < count; i++) {
		usleep(2000);
		advance_clock(QUIET_CHECK_MS);
	}
}

/* With no link to agree on, the client must write a return record. */
TEST(a_raw_read_that_takes_a_record_resets_the_connection)
{
	struct job reader;
	struct pair pair;

	card_insert("irdma");
	hold_clock();
	pair = new_pair();
	talk_on_lane(pair);
	start_raw_read(&reader, pair.server);
	card_faults.is_cut = true;
	send_text(pair.client, "x");
	release_clock();
	ck_assert_int_gt(job_join(&reader), 1);
	assert_fails(recv(pair.client, got, 1, 0), ECONNRESET);
	assert_fails(recv(pair.server, got, 1, 0), ECONNRESET);
}

enum cause {
	ASKING,
	CHANGING_GROUP,
	LOCKING_MEMORY,
	CLOSING,
	CAUSES
};

/* The clock stands still, so the reader's last call of libc's was no time ago. */
TEST_LOOP(a_raw_read_straight_after_a_call_of_libcs_sees_nothing_of_a_return, CAUSES)
{
	struct job reader;
	struct pair pair;

	hold_clock();
	pair = new_pair();
	talk_on_lane(pair);
	start_raw_read(&reader, pair.server);
	if (_i != CLOSING)
		send_text(pair.client, "x");
	if (_i == CHANGING_GROUP)
		assert_ok(setgid(geteuid() ? getegid() : NOBODY));
	else if (_i == LOCKING_MEMORY)
		mlockall(MCL_FUTURE | MCL_ONFAULT);
	else if (_i == CLOSING)
		assert_ok(close(pair.client));
	else
		ask_for(pair.client, SIDELANE_TCP);
	assert_as_time_passes(5, lane_of(pair.server).returns);
	if (_i == CLOSING)
		ck_assert_int_eq(job_join(&reader), 0);
	else
		expect_raw_byte(&reader);
}

/* The writer is killed after each number of checks, and the read begins before or after that. */
TEST_LOOP(a_raw_read_gets_the_last_byte_of_a_killed_peer_or_an_error, 2 * 6)
{
	int listener = new_listener();
	int fd = connect_to(name_of(listener));
	struct job reader;
	pid_t child;
	long size;

	hold_clock();
	child = fork();
	if (!child) {
		assert_ok(close(fd));
		fd = accept_from(listener);
		move_end(fd);
		expect_text(fd, "moved");
		send_text(fd, "x");
		pause();
	}
	move_end(fd);
	send_text(fd, "moved");
	await_events(fd, POLLIN);
	assert_on_lane(fd, strlen("moved"));
	if (_i % 2)
		start_raw_read(&reader, fd);
	for (int i = 0; i < _i / 2; i++) {
		pass_checks(1);
		await_timers(child);
	}
	assert_ok(kill(child, SIGKILL));
	reap(child);
	release_clock();
	assert_eventually(lane_of(fd).returns);
	size = _i % 2 ? job_join(&reader) : read_raw(fd);
	ck_assert_msg(size < 0 || (size == 1 && got[0] == 'x'), "it read %ld bytes", size);
}
