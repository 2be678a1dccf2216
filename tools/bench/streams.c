/* Both ends of each test on a stream: the same loops, whatever the transport. */
#include "pattern.h"
#include "run.h"

#include <errno.h>
#include <netinet/tcp.h>
#include <sched.h>

#define WARM_UP_ROUNDS 16

/* Single bytes, before and after the measured part. */
enum word {
	WORD_HELLO = 'h',
	WORD_LAST_HELLO = 'l',
	WORD_ON_LANE = 'y',
	WORD_ON_TCP = 'n',
	WORD_GOT_ALL = 'a',
};

static int send_all(struct worker *worker, const uint8_t *data, size_t size)
{
	while (size) {
		ssize_t sent = worker->run->calls->send(worker->fd, data, size, MSG_NOSIGNAL);

		if (sent < 0 && errno == EINTR)
			continue;
		if (sent < 0)
			return worker_fail(worker, "send");
		data += sent;
		size -= (size_t)sent;
	}
	return 0;
}

static ssize_t receive_some(struct worker *worker, uint8_t *data, size_t size)
{
	ssize_t got;

	do
		got = worker->run->calls->recv(worker->fd, data, size, 0);
	while (got < 0 && errno == EINTR);
	return got < 0 ? worker_fail(worker, "receive") : got;
}

static int fail_early(struct worker *worker)
{
	return run_fail(worker->run, "connection %u ended early", worker->index + 1);
}

/* Returns 1 for a message, 0 for the end of the stream in its place, or -1. */
static int receive_message(struct worker *worker)
{
	const struct plan *plan = &worker->run->plan;
	uint64_t position = counter_get(&worker->received);

	for (size_t done = 0; done < plan->size;) {
		ssize_t got = receive_some(worker, worker->buffer + done, plan->size - done);

		if (got <= 0)
			return got || done ? fail_early(worker) : 0;
		done += (size_t)got;
		counter_set(&worker->received, position + done);
	}
	return plan->verify && worker_verify(worker, worker->buffer, plan->size, position) ? -1 : 1;
}

static int send_message(struct worker *worker)
{
	const struct plan *plan = &worker->run->plan;
	uint64_t sent = counter_get(&worker->sent);

	if (plan->verify)
		pattern_fill(worker->buffer, plan->size, worker->index, sent * plan->size);
	counter_set(&worker->sent, sent + 1);
	return send_all(worker, worker->buffer, plan->size);
}

static int send_word(struct worker *worker, enum word word)
{
	uint8_t byte = (uint8_t)word;

	return send_all(worker, &byte, 1);
}

static int receive_word(struct worker *worker, enum word one, enum word other)
{
	uint8_t byte;

	if (receive_some(worker, &byte, 1) <= 0)
		return fail_early(worker);
	if (byte != one && byte != other)
		return run_fail(worker->run, "connection %u has a stray byte", worker->index + 1);
	return byte;
}

static void hang_up(struct worker *worker)
{
	worker->run->calls->close(worker->fd);
	worker->fd = -1;
	worker->base = (struct carriage){ 0 };
}

static int send_at_once(struct worker *worker)
{
	int on = 1;

	if (worker->run->calls->setsockopt(worker->fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on)))
		return worker_fail(worker, "set TCP_NODELAY");
	return 0;
}

static int dial(struct worker *worker)
{
	const union addr *server = &worker->server;

	if (worker_open(worker) || send_at_once(worker))
		return -1;
	if (worker->run->calls->connect(worker->fd, &server->sa, addr_size(server)))
		return worker_fail(worker, "connect");
	return 0;
}

static int pick_up(struct worker *worker)
{
	do
		worker->fd = worker->run->calls->accept(worker->listener, NULL, NULL);
	while (worker->fd < 0 && errno == EINTR);
	return worker->fd < 0 ? worker_fail(worker, "accept") : send_at_once(worker);
}

/* In shared memory, a connection's first small message would not wait for the lane by itself. */
static void await_lane(struct worker *worker)
{
	const struct transport *calls = worker->run->calls;
	int64_t deadline = clock_now() + LANE_HOLD_SPAN;
	int carrier = SIDELANE_SHM;
	struct carriage here;

	if (worker->run->plan.over != OVER_SHM)
		return;
	calls->setsockopt(worker->fd, SOL_RDMA, SIDELANE_CARRIER, &carrier, sizeof(carrier));
	while (!(here = calls->carriage(worker->fd)).carriers && !here.hopeless &&
	       clock_now() < deadline)
		sched_yield();
}

/* Returns the last answer. Between hosts with no key, single bytes would never earn a lane. */
static int say_hellos(struct worker *worker)
{
	uint8_t hellos[16];
	int answer = 0;

	memset(hellos, WORD_HELLO, sizeof(hellos));
	if (send_all(worker, hellos, sizeof(hellos)))
		return -1;
	for (size_t i = 0; i < sizeof(hellos) && answer >= 0; i++)
		answer = receive_word(worker, WORD_ON_LANE, WORD_ON_TCP);
	return answer;
}

static int warm_up(struct worker *worker)
{
	const struct run *run = worker->run;
	int64_t deadline = clock_now() + WARM_UP_PATIENCE;

	for (unsigned int round = 1; clock_now() < deadline; round++) {
		int answer = say_hellos(worker);
		struct carriage here = run->calls->carriage(worker->fd);
		bool settled = here.hopeless || (here.carriers && answer == WORD_ON_LANE);

		if (answer < 0)
			return -1;
		if (round >= WARM_UP_ROUNDS && (settled || !plan_awaits_lane(&run->plan)))
			break;
	}
	if (send_word(worker, WORD_LAST_HELLO) ||
	    receive_word(worker, WORD_ON_LANE, WORD_ON_TCP) < 0)
		return -1;
	worker->base = run->calls->carriage(worker->fd);
	return 0;
}

/* The counters are read before each answer, since measured bytes may follow it at once. */
static int answer_warm_up(struct worker *worker)
{
	int word;

	do {
		word = receive_word(worker, WORD_HELLO, WORD_LAST_HELLO);
		if (word < 0)
			return -1;
		worker->base = worker->run->calls->carriage(worker->fd);
		if (send_word(worker, worker->base.carriers ? WORD_ON_LANE : WORD_ON_TCP))
			return -1;
	} while (word == WORD_HELLO);
	return 0;
}

static int round_trip(struct worker *worker)
{
	if (send_message(worker))
		return -1;
	return receive_message(worker) > 0 ? 0 : fail_early(worker);
}

/* The server answers the end of the stream once it has read and counted all before it. */
static int await_receipt(struct worker *worker)
{
	worker_account(worker);
	if (worker->run->calls->shutdown(worker->fd, SHUT_WR))
		return worker_fail(worker, "end the stream");
	return receive_word(worker, WORD_GOT_ALL, WORD_GOT_ALL) < 0 ? -1 : 0;
}

/* These three return when the measured part ended, or -1. */
static int64_t drive_round_trips(struct worker *worker)
{
	int64_t before = clock_now();

	while (worker_goes_on(worker)) {
		int64_t after;

		if (round_trip(worker))
			return -1;
		after = clock_now();
		histogram_record(&worker->latency, after - before);
		before = after;
	}
	return await_receipt(worker) ? -1 : before;
}

static int64_t drive_one_way(struct worker *worker)
{
	while (worker_goes_on(worker))
		if (send_message(worker))
			return -1;
	return await_receipt(worker) ? -1 : clock_now();
}

static int64_t drive_connections(struct worker *worker)
{
	while (worker_goes_on(worker)) {
		int64_t before = clock_now();

		if (dial(worker))
			return -1;
		await_lane(worker);
		if (round_trip(worker))
			return -1;
		histogram_record(&worker->latency, clock_now() - before);
		worker_account(worker);
		/* A close puts what is unread in shared memory back on TCP, so the server waits for
		 * this. */
		if (worker->run->plan.over == OVER_SHM && send_word(worker, WORD_GOT_ALL))
			return -1;
		/* The server closes first, or TIME_WAIT would use up our ports. */
		if (receive_some(worker, worker->buffer, 1))
			return run_fail(worker->run, "the server sent more than the reply");
		hang_up(worker);
	}
	return clock_now();
}

int streams_drive(struct worker *worker)
{
	enum test test = worker->run->plan.test;
	int64_t ended;

	if (dial(worker) || warm_up(worker))
		return -1;
	if (test == TEST_CONNECT)
		hang_up(worker);
	worker_await_start(worker);
	if (test == TEST_CONNECT)
		ended = drive_connections(worker);
	else
		ended = test == TEST_LATENCY ? drive_round_trips(worker) : drive_one_way(worker);
	if (ended < 0)
		return -1;
	worker_end(worker, ended);
	return 0;
}

static int answer_stream(struct worker *worker)
{
	const struct plan *plan = &worker->run->plan;
	bool echoes = plan_has_replies(plan);
	int got;

	while ((got = receive_message(worker)) > 0)
		if (echoes && send_all(worker, worker->buffer, plan->size))
			return -1;
	if (got < 0)
		return -1;
	worker_account(worker);
	return send_word(worker, WORD_GOT_ALL);
}

static int answer_connections(struct worker *worker)
{
	for (;;) {
		hang_up(worker);
		if (pick_up(worker))
			return fail_early(worker);
		await_lane(worker);
		if (receive_message(worker) <= 0)
			return fail_early(worker);
		if (send_all(worker, worker->buffer, worker->run->plan.size))
			return -1;
		worker_account(worker);
		if (worker->run->plan.over == OVER_SHM &&
		    receive_word(worker, WORD_GOT_ALL, WORD_GOT_ALL) < 0)
			return -1;
	}
}

int streams_respond(struct worker *worker)
{
	bool connects = worker->run->plan.test == TEST_CONNECT;

	if (!pick_up(worker) && !answer_warm_up(worker) &&
	    !(connects ? answer_connections(worker) : answer_stream(worker)))
		return 0;
	/* This wakes the client, which then asks for the cause. */
	if (worker->fd >= 0)
		hang_up(worker);
	return -1;
}
