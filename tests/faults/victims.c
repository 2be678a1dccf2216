/*
 * Kills and stops for the soak. The survivor is the calling process. Its child, the killer, forks a
 * victim for each connection, stops either end of it now and then, and kills the victim.
 */
#include "faults/victims.h"

#include "faults/suite.h"
#include "support/dice.h"

#define CHUNK_MAX 100000
#define LIFE_MAX_US 40000
#define STOP_MAX_US 150000 /* long enough for a full lane to return */
#define CALLS_PER_RETURN 256
#define REQUEST "never read"

/* Each has one ending on TCP, whenever the kill comes. */
enum role {
	WRITES,		    /* all that it has sent, then end of file */
	WRITES_PAST_UNREAD, /* some of that, then ECONNRESET, since it left a request unread */
	ECHOES,		    /* some of the echo, then either; and sends fail */
	ROLES
};

/* The survivor sets this up before it cues the killer. */
static struct plan {
	enum role role;
	unsigned int seed;
	_Atomic bool is_warm; /* so that returns, stops and the kill may come */
	_Atomic bool doomed;  /* set just before the kill */
	/* How far the victim's sends had got, with and without the call that it is in. */
	_Atomic size_t begun;
	_Atomic size_t finished;
	_Atomic unsigned long stops;
} * plan;

static struct toll toll;
static unsigned int dice;
static int listener, cue;
static pid_t killer;

/* So that kills meet moves and returns too. A connection that is ending may refuse. */
static void shake(int fd, unsigned int *seed)
{
	bool returns = plan->is_warm && rand_r(seed) % CALLS_PER_RETURN == 0;
	enum sidelane_carrier carrier = returns ? SIDELANE_TCP : api.lanes;

	setsockopt(fd, SOL_RDMA, SIDELANE_CARRIER, &carrier, sizeof(carrier));
}

/* Returns only if a call fails or a byte is wrong. */
static void live(unsigned int seed)
{
	static char chunk[CHUNK_MAX];
	int fd = connect_to(name_of(listener));

	for (;;) {
		ssize_t size = (ssize_t)roll_size(&seed, CHUNK_MAX);

		shake(fd, &seed);
		if (plan->role == ECHOES) {
			size = recv(fd, chunk, size, 0);
			if (size <= 0)
				return;
			check_pattern(chunk, plan->finished, size);
		} else {
			fill_pattern(chunk, plan->finished, size);
		}
		plan->begun += size;
		/* A stop cuts a send short. */
		for (char *next = chunk; size;) {
			ssize_t sent = send(fd, next, size, MSG_NOSIGNAL);

			if (sent <= 0)
				return;
			plan->finished += sent;
			next += sent;
			size -= sent;
		}
	}
}

static void pause_up_to(size_t microseconds, unsigned int *seed)
{
	usleep(1 + rand_r(seed) % (microseconds >> rand_r(seed) % 8));
}

/* Returns the victim's status. */
static int kill_one(pid_t survivor)
{
	unsigned int seed = plan->seed;
	pid_t victim = fork();
	pid_t stopped;
	int status;

	ck_assert_int_ge(victim, 0);
	if (!victim) {
		live(~seed);
		_exit(errno ? errno : EXIT_FAILURE);
	}
	assert_by_polling(plan->is_warm, "the stream warms up", usleep(100));
	pause_up_to(LIFE_MAX_US, &seed);
	stopped = (pid_t[]){ 0, 0, victim, survivor }[rand_r(&seed) % 4];
	if (stopped) {
		plan->stops++;
		kill(stopped, SIGSTOP);
		pause_up_to(STOP_MAX_US, &seed);
	}
	/* Otherwise the kill comes during the stop. */
	if (stopped && rand_r(&seed) % 2) {
		kill(stopped, SIGCONT);
		pause_up_to(LIFE_MAX_US, &seed);
	}
	plan->doomed = true;
	kill(victim, SIGKILL);
	status = reap(victim);
	if (stopped == survivor)
		kill(survivor, SIGCONT);
	return status;
}

void victims_begin(unsigned int seed)
{
	pid_t survivor = getpid();
	int cues[2];
	int status;

	dice = seed;
	plan = share_memory(sizeof(*plan));
	listener = new_listener();
	assert_ok(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, cues));
	killer = fork();
	ck_assert_int_ge(killer, 0);
	cue = cues[!killer];
	assert_ok(close(cues[!!killer]));
	if (killer)
		return;
	while (read(cue, &status, sizeof(status)) > 0) {
		status = kill_one(survivor);
		if (write(cue, &status, sizeof(status)) < 0)
			break;
	}
	_exit(0);
}

/* The survivor's end of one connection. */
struct stream {
	int fd;
	size_t sent;
	size_t received;
	int send_error; /* of the send that failed */
};

static void give_up(const struct stream *stream, const char *what, int error)
{
	ck_abort_msg("%s (%s): role %d, %zu bytes received of %zu to %zu, %u moves, %u returns",
		     what, error ? strerror(error) : "no error", plan->role, stream->received,
		     plan->finished, plan->begun, lane_of(stream->fd).moves,
		     lane_of(stream->fd).returns);
}

/* Keeps so little in flight that neither end's sends can block the other's for good. */
static void feed(struct stream *stream)
{
	size_t size = roll_size(&dice, CHUNK_MAX / 2);
	char chunk[CHUNK_MAX / 2];
	ssize_t sent;

	if (stream->send_error || stream->sent - stream->received > CHUNK_MAX / 2)
		return;
	fill_pattern(chunk, stream->sent, size);
	do
		sent = send(stream->fd, chunk, size, MSG_NOSIGNAL);
	while (sent < 0 && errno == EINTR);
	if (sent > 0)
		stream->sent += sent;
	else
		stream->send_error = errno;
	if (sent <= 0 && (!plan->doomed || (errno != EPIPE && errno != ECONNRESET)))
		give_up(stream, "a send failed", errno);
}

static ssize_t read_some(struct stream *stream)
{
	char chunk[CHUNK_MAX];
	ssize_t got;

	shake(stream->fd, &dice);
	if (plan->role == ECHOES)
		feed(stream);
	do
		got = recv(stream->fd, chunk, roll_size(&dice, CHUNK_MAX), 0);
	while (got < 0 && errno == EINTR);
	if (got > 0) {
		check_pattern(chunk, stream->received, got);
		stream->received += got;
	}
	return got;
}

/* Most kills come after a move, and the others may come before or during one. */
static void warm_up(struct stream *stream)
{
	long until = now_ms() + PATIENCE_MS;
	bool awaits_lane = rand_r(&dice) % 4;

	while (awaits_lane && !lane_of(stream->fd).lane_received) {
		if (now_ms() > until)
			give_up(stream, "the connection never moved", 0);
		if (read_some(stream) <= 0)
			give_up(stream, "the stream ended before the kill", errno);
	}
	if (plan->role == WRITES_PAST_UNREAD)
		send_text(stream->fd, REQUEST);
}

static void check_ending(struct stream *stream, int error)
{
	if (stream->received > plan->begun)
		give_up(stream, "bytes came that were never sent", error);
	if (plan->role == WRITES && (error || stream->received < plan->finished))
		give_up(stream, "the stream did not end cleanly", error);
	if (plan->role == WRITES_PAST_UNREAD && error != ECONNRESET)
		give_up(stream, "an unread request gave no reset", error);
	if (error && error != ECONNRESET)
		give_up(stream, "the stream ended with a strange error", error);
	/* Only a reset may cut bytes off, and a send may have taken the reset's error. */
	if (!error && !stream->send_error && stream->received < plan->finished)
		give_up(stream, "bytes were lost without an error", error);
	assert_eventually(send(stream->fd, "x", 1, MSG_NOSIGNAL) < 0);
	if (errno != EPIPE && errno != ECONNRESET)
		give_up(stream, "a send to the dead peer failed strangely", errno);
}

void outlive_a_victim(void)
{
	struct stream stream = { 0 };
	int status = 0;
	ssize_t got;
	int error;

	*plan = (struct plan){ .role = rand_r(&dice) % ROLES, .seed = rand_r(&dice) };
	ck_assert_int_eq(write(cue, &status, sizeof(status)), sizeof(status));
	stream.fd = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
	set_int(stream.fd, IPPROTO_TCP, TCP_NODELAY, 1);
	/* A hang then ends in EAGAIN. */
	set_timeout(stream.fd, SO_RCVTIMEO, PATIENCE_MS);
	set_timeout(stream.fd, SO_SNDTIMEO, PATIENCE_MS);
	warm_up(&stream);
	plan->is_warm = true;
	while ((got = read_some(&stream)) > 0)
		continue;
	error = got ? errno : 0;
	if (!plan->doomed)
		give_up(&stream, "the stream ended before the kill", error);
	ck_assert_int_eq(read(cue, &status, sizeof(status)), sizeof(status));
	ck_assert_msg(status == SIGKILL, "the victim failed: %s", strerror(WEXITSTATUS(status)));
	toll.kills++;
	toll.kills_on_lane += lane_of(stream.fd).lane_received > 0;
	toll.stops += plan->stops;
	check_ending(&stream, error);
	assert_ok(close(stream.fd));
}

struct toll victims_end(void)
{
	assert_ok(shutdown(cue, SHUT_WR));
	ck_assert_int_eq(reap(killer), 0);
	return toll;
}
