/*
 * A peer is killed, is stopped or exits at each state of a move and a return. The shim logs every
 * transition, and the victim strikes itself from inside the call that formats that line.
 */
#include "faults/suite.h"
#include "support/dice.h"

#include <dlfcn.h>
#include <semaphore.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <sys/wait.h>

#define CHUNK_MAX 30000
#define BRIEF_STOP_MS 20
/* Past the deadlines of a pause and of a meeting. */
#define LONG_STOP_MS 2200
#define STATES_PER_TEST 6

static const char *const local_states[] = {
	"tries for a lane",
	"moving, sending tcp, receiving tcp",
	"receiving ready",
	"on a lane",
	"up, sending lane, receiving lane",
	"on TCP (asked)",
	"on TCP (peer)",
	"returning, sending done, receiving lane",
	"returning, sending done, receiving done",
};

static const char *const remote_states[] = {
	"tries for a lane",
	"1 frames said",
	"2 frames said",
	"sending held, receiving tcp, 3 frames said",
	"receiving expect, 4 frames said",
	"meeting, sending switched",
	"quitting",
	"on a lane",
	"up, sending lane, receiving lane",
	"on TCP (asked)",
	"on TCP (peer)",
	"sending resend, receiving overlap",
	"down, sending tcp, receiving tcp, 5 frames said",
};
#define STATES (api.rdma ? COUNT(remote_states) : COUNT(local_states))
#define PARTS ((STATES + STATES_PER_TEST - 1) / STATES_PER_TEST)

enum fate {
	KILLED,
	STOPPED,
	STOPPED_FOR_LONG,
	EXITING,
	EXITING_AT_ONCE,
};

struct stream {
	int fd;
	unsigned int seed;
	size_t sent;
	size_t received;
	bool writes;
	bool ended;
	bool was_reset;
	long longest_call_ms;
};

static struct {
	_Atomic size_t accepted; /* by the victim's sends */
	_Atomic long struck_at;
	_Atomic bool enough;
} * shared;

static const char *_Atomic fatal_state; /* only in the victim */
static _Atomic bool is_meeting;
static enum fate fate;
static sem_t time_to_exit;

static void strike(void)
{
	shared->struck_at = now_ms();
	if (fate < EXITING) {
		raise(fate == KILLED ? SIGKILL : SIGSTOP);
		return;
	}
	/* This thread holds the socket, so the exit finds it in this very state. */
	sem_post(&time_to_exit);
	usleep(5000);
}

static int watch_line(int size, const char *line)
{
	const char *state = fatal_state;

	if (size > 0 && strstr(line, "frames said"))
		is_meeting = strstr(line, "meeting,");
	if (state && size > 0 && strstr(line, state) && atomic_exchange(&fatal_state, NULL))
		strike();
	return size;
}

/* The second is what a fortified build calls instead of the first. */
int format_plainly(char *line, size_t room, const char *format, va_list list) __asm__("vsnprintf");
int format_checked(char *line, size_t room, int flag, size_t size, const char *format,
		   va_list list) __asm__("__vsnprintf_chk");
static __typeof__(&format_plainly) real_format;

int format_plainly(char *line, size_t room, const char *format, va_list list)
{
	if (!real_format)
		real_format = dlsym(RTLD_NEXT, "vsnprintf");
	return watch_line(real_format(line, room, format, list), room ? line : "");
}

int format_checked(char *line, size_t room, int flag, size_t size, const char *format, va_list list)
{
	(void)flag;
	return format_plainly(line, MIN(room, size), format, list);
}

/* For the shim, under which this program starts itself again. */
__attribute__((constructor)) static void ask_for_the_log(void)
{
	setenv("SIDELANE_LOG", "debug:/dev/null", 0);
}

static void note_failure(struct stream *stream)
{
	if (errno != EAGAIN && errno != ECONNRESET && errno != EPIPE)
		ck_abort_msg("a call failed with %s", strerror(errno));
	stream->was_reset |= errno == ECONNRESET;
}

/* One turn of either process. Reads are the smaller, so that bytes are in flight at each state. */
static void pump(struct stream *stream)
{
	struct pollfd entry = { stream->fd, POLLIN, 0 };
	size_t size = roll_size(&stream->seed, CHUNK_MAX);
	long start = now_ms();
	char chunk[CHUNK_MAX];
	ssize_t done;

	fill_pattern(chunk, stream->sent, size);
	done = stream->writes ? send(stream->fd, chunk, size, MSG_NOSIGNAL) : 0;
	if (done < 0)
		note_failure(stream);
	stream->sent += MAX(done, 0);
	done = recv(stream->fd, chunk, rand_r(&stream->seed) % 4 ? CHUNK_MAX : 100, 0);
	if (done < 0)
		note_failure(stream);
	stream->ended |= !done || (done < 0 && errno != EAGAIN);
	check_pattern(chunk, stream->received, MAX(done, 0));
	stream->received += MAX(done, 0);
	stream->longest_call_ms = MAX(stream->longest_call_ms, now_ms() - start);
	poll(&entry, 1, 1);
	usleep(200);
}

/*
 * Only giving up in the middle of a move leads to QUITTING. Any sooner, and the peer finds nobody.
 */
static void shake(struct stream *stream, bool may_return, const char *state)
{
	bool returns = may_return && rand_r(&stream->seed) % 8 == 0 &&
		       (lane_of(stream->fd).carrier || (strstr(state, "quitting") && is_meeting));
	enum sidelane_carrier carrier = returns ? SIDELANE_TCP : api.lanes;

	setsockopt(stream->fd, SOL_RDMA, SIDELANE_CARRIER, &carrier, sizeof(carrier));
}

static struct stream open_stream(int listener, bool dials, bool writes)
{
	int fd = dials ? accept_from(listener) : connect_to(name_of(listener));

	set_nonblocking(fd);
	return (struct stream){ .fd = fd, .seed = (unsigned int)getpid(), .writes = writes };
}

static void finish_stream(struct stream *stream)
{
	long until = now_ms() + PATIENCE_MS;

	stream->writes = false;
	assert_ok(shutdown(stream->fd, SHUT_WR));
	while (!stream->ended && now_ms() < until)
		pump(stream);
	ck_assert(stream->ended && !stream->was_reset);
}

static long exit_when_told(int unused)
{
	(void)unused;
	sem_wait(&time_to_exit);
	(fate == EXITING ? exit : _exit)(0);
	return 0;
}

static void be_the_victim(int listener, bool dials, const char *state)
{
	struct stream stream = open_stream(listener, dials, true);
	struct job exiter;

	alarm(2 * PATIENCE_MS / 1000);
	sem_init(&time_to_exit, 0, 0);
	job_start(&exiter, exit_when_told, 0);
	fatal_state = state;
	while (!shared->enough) {
		shake(&stream, !shared->struck_at, state);
		pump(&stream);
		shared->accepted = stream.sent;
	}
	finish_stream(&stream);
	_exit(0);
}

static void give_up(const struct stream *stream, const char *state, const char *condition)
{
	struct sidelane_lane lane = lane_of(stream->fd);

	ck_abort_msg("at \"%s\", %u moves of %u attempts, %s%s%s, and never: %s", state, lane.moves,
		     lane.attempts, lane.reason, lane.for_good ? " for good" : "",
		     lane.changing ? " and changing" : "", condition);
}

#define pump_until(stream, may_return, condition)                                \
	for (long until_ = now_ms() + PATIENCE_MS; !(condition); pump(stream)) { \
		if (now_ms() > until_)                                           \
			give_up(stream, state, #condition);                      \
		shake(stream, may_return, state);                                \
	}

/* Its peer's stop is no more to the survivor than a peer that does not read. */
static void outlast_stop(struct stream *stream, pid_t victim, const char *state)
{
	long wake_at = now_ms() + (fate == STOPPED ? BRIEF_STOP_MS : LONG_STOP_MS);
	uint64_t carried;
	int status;

	ck_assert_int_eq(waitpid(victim, &status, WUNTRACED), victim);
	ck_assert(WIFSTOPPED(status));
	pump_until(stream, false, now_ms() >= wake_at);
	carried = lane_of(stream->fd).lane_received;
	assert_ok(kill(victim, SIGCONT));
	pump_until(stream, false, lane_of(stream->fd).lane_received > carried + CHUNK_MAX);
	shared->enough = true;
	finish_stream(stream);
	ck_assert_int_eq(reap(victim), 0);
	ck_assert_uint_eq(stream->received, shared->accepted);
}

/* Returns the survivor's longest wait: for the end, or after a stop in one call. */
static long survive(const char *state, bool victim_dials)
{
	int listener = new_listener();
	struct stream stream;
	pid_t victim;
	long wait;

	memset(shared, 0, sizeof(*shared));
	victim = fork();
	if (!victim)
		be_the_victim(listener, victim_dials, state);
	/* On TCP too, an exit with bytes unread is a reset. */
	stream = open_stream(listener, !victim_dials, fate < EXITING);
	pump_until(&stream, true, shared->struck_at);
	if (fate == STOPPED || fate == STOPPED_FOR_LONG) {
		outlast_stop(&stream, victim, state);
		wait = stream.longest_call_ms;
	} else {
		pump_until(&stream, false, stream.ended);
		wait = now_ms() - shared->struck_at;
		ck_assert_int_eq(reap(victim), fate == KILLED ? SIGKILL : 0);
		ck_assert_msg(!stream.was_reset || fate == KILLED, "at \"%s\", a reset", state);
		/* On TCP too, a reset discards what the dead end's kernel had yet to send. */
		ck_assert_msg(stream.was_reset || stream.received >= shared->accepted,
			      "at \"%s\", %zu of %zu bytes came before %s", state, stream.received,
			      shared->accepted, stream.was_reset ? "a reset" : "the end");
	}
	assert_ok(close(stream.fd));
	assert_ok(close(listener));
	return wait;
}

/* A new process is slow to take up RDMA, so by default each state gets one of the two roles. */
static void survive_each_state(enum fate which, int part)
{
	static const char *const names[] = { "killed", "stopped", "long stopped", "exiting",
					     "exiting at once" };
	size_t first = (size_t)part * STATES_PER_TEST;
	long longest = 0;

	shared = share_memory(sizeof(*shared));
	fate = which;
	for (size_t i = first; i < MIN(first + STATES_PER_TEST, STATES); i++) {
		for (size_t dials = 0; dials < 2; dials++) {
			long wait;

			if (api.rdma && !wants_all_faults() && dials != (i + which) % 2)
				continue;
			wait = survive((api.rdma ? remote_states : local_states)[i], dials);
			longest = MAX(longest, wait);
		}
	}
	remark("peer %s: the longest wait was %ld ms", names[which], longest);
}

TEST_LOOP(a_peer_killed_at_any_state_leaves_no_silent_gap, PARTS)
{
	survive_each_state(KILLED, _i);
}

TEST_LOOP(a_peer_stopped_at_any_state_loses_nothing, PARTS)
{
	survive_each_state(STOPPED, _i);
}

TEST_LOOP(a_peer_stopped_past_the_deadlines_loses_nothing, wants_all_faults() ? PARTS : 0)
{
	survive_each_state(STOPPED_FOR_LONG, _i);
}

TEST_LOOP(a_peer_that_exits_at_any_state_is_read_to_its_end, 2 * PARTS)
{
	survive_each_state(_i % 2 ? EXITING_AT_ONCE : EXITING, _i / 2);
}
