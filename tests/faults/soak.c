/*
 * Two processes stream checked bytes both ways while their connections move and return at random,
 * and must end with no more than they had. On shared memory they are also stopped now and then, and
 * each has further peers, which are killed. scripts/soak runs it for long.
 */
#include "faults/suite.h"
#include "faults/usage.h"
#include "faults/victims.h"
#include "support/dice.h"

#include <sys/param.h>

#define CHUNK_MAX 100000
#define ROUND_MS 1000
#define DWELL_MAX_MS 40
/* A closed link's memory is kept for a second. */
#define SETTLE_MS 1500
/* Peers on one host keep an fd for each thread that ever polled at once, which peaks by chance. */
#define SLACK_DOORBELLS 8

/* The first lasts for the whole soak, and the others for a round. */
enum connection {
	LASTING,
	BLOCKING,
	BY_EPOLL,
	CONNECTIONS
};

struct end {
	int fd;
	size_t sent; /* offsets in the pattern */
	size_t received;
	unsigned int write_seed;
	unsigned int read_seed;
};

/* Both processes see this. */
static struct {
	/* Where each side's bytes of this round end: set before the last is sent, and else 0. */
	_Atomic size_t last[2][CONNECTIONS];
	_Atomic bool round_is_over;
	_Atomic bool warm;
	_Atomic bool done;
} * shared;

static struct end ends[CONNECTIONS];
static bool is_client;
static int listener, partner;
static unsigned int seed;
static unsigned long moves, returns, lane_bytes;

static void meet_partner(void)
{
	char byte = 0;

	ck_assert_msg(write(partner, &byte, 1) == 1 && read(partner, &byte, 1) == 1,
		      "the other process failed");
}

/* Now and then, so that returns find bytes unread and rings full. */
static void dawdle(unsigned int *dice)
{
	if (rand_r(dice) % 16 == 0)
		usleep(rand_r(dice) % 3000);
}

/* Only on shared memory does a connection end exactly as TCP's would when its peer is killed. */
static bool has_victims(void)
{
	return api.lanes == SIDELANE_SHM;
}

/* The kernel ends a wait that has a time-out when its process is stopped and continued. */
static bool was_stopped(long result)
{
	return has_victims() && result < 0 && errno == EINTR;
}

/* These two return false once the round's bytes are through, or with errno at EAGAIN. */
static bool write_some(enum connection which)
{
	_Atomic size_t *last = &shared->last[is_client][which];
	struct end *end = &ends[which];
	size_t size = roll_size(&end->write_seed, CHUNK_MAX);
	char chunk[CHUNK_MAX];
	ssize_t sent;

	if (shared->round_is_over && !*last)
		*last = end->sent + size;
	errno = 0;
	if (end->sent == *last)
		return false;
	size = *last ? MIN(size, *last - end->sent) : size;
	dawdle(&end->write_seed);
	fill_pattern(chunk, end->sent, size);
	sent = send(end->fd, chunk, size, MSG_NOSIGNAL);
	if (was_stopped(sent))
		return true;
	if (sent < 0 && (errno != EAGAIN || which != BY_EPOLL))
		ck_abort_msg("send on connection %d: %s", which, strerror(errno));
	end->sent += MAX(sent, 0);
	return sent > 0;
}

static bool read_some(enum connection which)
{
	struct end *end = &ends[which];
	char chunk[CHUNK_MAX];
	ssize_t got;

	errno = 0;
	if (end->received == shared->last[!is_client][which])
		return false;
	dawdle(&end->read_seed);
	got = read(
		end->fd, chunk,
		MAX(roll_size(&end->read_seed, CHUNK_MAX), roll_size(&end->read_seed, CHUNK_MAX)));
	if (was_stopped(got))
		return true;
	if (!got || (got < 0 && (errno != EAGAIN || which != BY_EPOLL)))
		ck_abort_msg("read on connection %d: %s", which, got ? strerror(errno) : "the end");
	check_pattern(chunk, end->received, MAX(got, 0));
	end->received += MAX(got, 0);
	return got > 0;
}

static long write_round(int which)
{
	while (write_some(which))
		;
	return 0;
}

static long read_round(int which)
{
	while (read_some(which))
		;
	return 0;
}

/* Edge-triggered, so that an edge lost in a move stops it for good. */
static long poll_round(int which)
{
	struct epoll_event event = { .events = EPOLLIN | EPOLLOUT | EPOLLET };
	int set = epoll_create1(EPOLL_CLOEXEC);
	uint32_t wanted = EPOLLIN | EPOLLOUT, ready = 0;

	assert_ok(epoll_ctl(set, EPOLL_CTL_ADD, ends[which].fd, &event));
	while (wanted) {
		int count = epoll_wait(set, &event, 1, ready & wanted ? 0 : PATIENCE_MS);

		if (was_stopped(count))
			continue;
		if (count < 1 && !(ready & wanted))
			ck_abort_msg("epoll never reported %#x", wanted);
		ready |= count == 1 ? event.events : 0;
		if ((ready & wanted & EPOLLIN) && !read_some(which))
			*(errno ? &ready : &wanted) &= ~EPOLLIN;
		if ((ready & wanted & EPOLLOUT) && !write_some(which))
			*(errno ? &ready : &wanted) &= ~EPOLLOUT;
	}
	return close(set);
}

static long outlive_victims(int unused)
{
	(void)unused;
	while (has_victims() && !shared->round_is_over)
		outlive_a_victim();
	return 0;
}

/* Either side may end a lane or an attempt, and both then try again. */
static void shake(void)
{
	long until = now_ms() + ROUND_MS;

	while (!shared->round_is_over) {
		for (int i = 0; i < CONNECTIONS; i++) {
			int odds = lane_of(ends[i].fd).carrier ? DWELL_MAX_MS : 20 * DWELL_MAX_MS;

			ask_for(ends[i].fd, rand_r(&seed) % odds ? api.lanes : SIDELANE_TCP);
		}
		usleep(1000);
		if (now_ms() >= until)
			shared->round_is_over = true;
	}
}

static void open_end(enum connection which, unsigned int round)
{
	union address name = name_of(listener);
	size_t base = (round * CONNECTIONS + which + 1) * 1000003UL;
	int fd = is_client ? socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)
			   : accept4(listener, NULL, NULL, SOCK_CLOEXEC);

	if (is_client)
		assert_ok(connect(fd, ADDRESS(name)));
	/* A hang then ends in EAGAIN. */
	set_timeout(fd, SO_RCVTIMEO, PATIENCE_MS);
	set_timeout(fd, SO_SNDTIMEO, PATIENCE_MS);
	if (which == BY_EPOLL)
		set_nonblocking(fd);
	ends[which] = (struct end){ fd, base + 500UL * is_client, base + 500UL * !is_client,
				    rand_r(&seed), rand_r(&seed) };
}

static void close_end(enum connection which)
{
	int fd = ends[which].fd;
	struct sidelane_lane lane = lane_of(fd);

	moves += lane.moves;
	returns += lane.returns;
	lane_bytes += lane.lane_sent + lane.lane_received;
	if (is_client == (rand_r(&seed) & 1))
		assert_ok(shutdown(fd, SHUT_WR));
	if (!is_client) {
		await_events(fd, POLLIN);
		expect_end(fd);
	}
	assert_ok(close(fd));
}

static void run_round(unsigned int round)
{
	struct job jobs[6];

	open_end(BLOCKING, round);
	open_end(BY_EPOLL, round);
	job_start(&jobs[0], write_round, LASTING);
	job_start(&jobs[1], read_round, LASTING);
	job_start(&jobs[2], write_round, BLOCKING);
	job_start(&jobs[3], read_round, BLOCKING);
	job_start(&jobs[4], poll_round, BY_EPOLL);
	job_start(&jobs[5], outlive_victims, 0);
	shake();
	for (size_t i = 0; i < COUNT(jobs); i++)
		ck_assert_int_eq(job_join(&jobs[i]), 0);
	close_end(BLOCKING);
	close_end(BY_EPOLL);
	meet_partner();
}

static void settle(void)
{
	ask_for(ends[LASTING].fd, SIDELANE_TCP);
	assert_eventually(!lane_of(ends[LASTING].fd).changing);
	advance_clock(SETTLE_MS);
	meet_partner();
}

/* The server says when each stage is over. */
static void run_rounds(_Atomic bool *over, long span_ms)
{
	static unsigned int round;
	long until = now_ms() + span_ms;

	while (!*over) {
		run_round(round++);
		if (!is_client) {
			memset(shared->last, 0, sizeof(shared->last));
			shared->round_is_over = false;
			*over = now_ms() >= until;
		}
		meet_partner();
	}
	settle();
}

static void count_victims(void)
{
	struct toll toll = victims_end();

	remark("the %s outlived %lu kills, %lu of them after a move, and %lu stops",
	       is_client ? "client" : "server", toll.kills, toll.kills_on_lane, toll.stops);
	ck_assert_uint_ge(MIN(toll.kills_on_lane, toll.stops),
			  test_setting("SIDELANE_TEST_KILLS", 1));
}

static void soak(long span_ms)
{
	struct usage before;

	if (has_victims())
		victims_begin(rand_r(&seed));
	open_end(LASTING, 0);
	move_end(ends[LASTING].fd);
	run_rounds(&shared->warm, MAX(span_ms / 20, 2L * ROUND_MS));
	before = usage_now();
	before.fds += api.lanes == SIDELANE_SHM ? SLACK_DOORBELLS : 0;
	meet_partner();
	run_rounds(&shared->done, span_ms);
	assert_no_growth(is_client ? "client" : "server", before);
	meet_partner();
	close_end(LASTING);
	if (has_victims())
		count_victims();
}

TEST(moves_and_returns_at_random_lose_nothing_and_leak_nothing)
{
	unsigned int least = test_setting("SIDELANE_TEST_MOVES", 1);
	int sockets[2];
	pid_t client;

	shared = share_memory(sizeof(*shared));
	listener = new_listener();
	assert_ok(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, sockets));
	client = fork();
	is_client = !client;
	partner = sockets[is_client];
	close(sockets[!is_client]);
	seed = 2 * test_setting("SIDELANE_TEST_SEED", 1) + is_client;
	soak(1000L * test_setting("SIDELANE_TEST_SECONDS", 2));
	if (is_client)
		_exit(0);
	ck_assert_int_eq(reap(client), 0);
	printf("# %lu moves and %lu returns; lanes carried %lu MiB\n", moves, returns,
	       lane_bytes >> 20);
	fflush(stdout);
	ck_assert_uint_ge(MIN(moves, returns), least);
	ck_assert_uint_gt(lane_bytes, 0);
}
