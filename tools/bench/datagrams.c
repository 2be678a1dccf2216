/* Both ends of each test on datagrams, which are numbered since any of them may be lost. */
#include "pattern.h"
#include "run.h"

#include <endian.h>
#include <errno.h>
#include <inttypes.h>
#include <string.h>

#define NUMBER_SIZE sizeof(uint64_t)
/* A marker is a number alone. The client repeats it until the server echoes it. */
#define MARKER_START UINT64_MAX
#define MARKER_END (UINT64_MAX - 1)
#define MARKER_PATIENCE_MS 10
#define REPLY_PATIENCE_MS 250

static uint64_t number_of(const struct worker *worker)
{
	uint64_t number;

	memcpy(&number, worker->buffer, NUMBER_SIZE);
	return be64toh(number);
}

static int send_numbered(struct worker *worker, uint64_t number, size_t size)
{
	number = htobe64(number);
	memcpy(worker->buffer, &number, NUMBER_SIZE);
	while (worker->run->calls->send(worker->fd, worker->buffer, size, 0) < 0)
		if (errno != EINTR)
			return worker_fail(worker, "send");
	return 0;
}

static int send_message(struct worker *worker)
{
	const struct plan *plan = &worker->run->plan;
	uint64_t number = counter_get(&worker->sent);

	if (plan->verify)
		pattern_fill(worker->buffer, plan->size, worker->index, number * plan->size);
	counter_set(&worker->sent, number + 1);
	return send_numbered(worker, number, plan->size);
}

/* A wrong number shows too, as the pattern after it is then another's. */
static int take_message(struct worker *worker, size_t size)
{
	const struct plan *plan = &worker->run->plan;

	if (size != plan->size)
		return run_fail(worker->run, "a datagram of %" PRIu64 " bytes arrived with %zu",
				plan->size, size);
	counter_add(&worker->received, size);
	if (!plan->verify)
		return 0;
	return worker_verify(worker, worker->buffer + NUMBER_SIZE, size - NUMBER_SIZE,
			     number_of(worker) * size + NUMBER_SIZE);
}

/* Passes over late echoes. Returns the size of this one, 0 if it does not come in time, or -1. */
static ssize_t await_echo(struct worker *worker, uint64_t number)
{
	for (;;) {
		ssize_t got = worker->run->calls->recv(worker->fd, worker->buffer,
						       worker->run->plan.size, 0);

		if (got < 0 && errno != EINTR)
			return errno == EAGAIN ? 0 : worker_fail(worker, "receive");
		if (got >= (ssize_t)NUMBER_SIZE && number_of(worker) == number)
			return got;
	}
}

static int set_patience(struct worker *worker, long milliseconds)
{
	struct timeval limit = { .tv_usec = milliseconds * 1000 };

	if (worker->run->calls->setsockopt(worker->fd, SOL_SOCKET, SO_RCVTIMEO, &limit,
					   sizeof(limit)))
		return worker_fail(worker, "set a timeout");
	return 0;
}

static int exchange_marker(struct worker *worker, uint64_t marker)
{
	int64_t deadline = clock_now() + WARM_UP_PATIENCE;
	ssize_t got = 0;

	if (set_patience(worker, MARKER_PATIENCE_MS))
		return -1;
	while (!got && clock_now() < deadline)
		got = send_numbered(worker, marker, NUMBER_SIZE) ? -1 : await_echo(worker, marker);
	return got > 0 ? 0 : run_fail(worker->run, "the server answers no datagram");
}

/* A real UDP socket's first datagrams go through the kernel. */
static int warm_up(struct worker *worker)
{
	int64_t deadline = clock_now() + WARM_UP_PATIENCE;
	struct carriage before;
	struct carriage after = { 0 };

	do {
		before = after;
		if (exchange_marker(worker, MARKER_START))
			return -1;
		after = worker->run->calls->carriage(worker->fd);
	} while (worker->run->plan.over == OVER_UDP_RDMA && clock_now() < deadline &&
		 (after.posts == before.posts || after.fast_bytes == before.fast_bytes));
	return 0;
}

static int drive_round_trips(struct worker *worker)
{
	int64_t before = clock_now();

	while (worker_goes_on(worker)) {
		uint64_t number = counter_get(&worker->sent);
		ssize_t got = send_message(worker) ? -1 : await_echo(worker, number);
		int64_t after = clock_now();

		if (got < 0 || (got && take_message(worker, (size_t)got)))
			return -1;
		if (got)
			histogram_record(&worker->latency, after - before);
		before = after;
	}
	return 0;
}

static int drive_one_way(struct worker *worker)
{
	while (worker_goes_on(worker))
		if (send_message(worker))
			return -1;
	return 0;
}

int datagrams_drive(struct worker *worker)
{
	bool echoes = plan_has_replies(&worker->run->plan);

	if (worker_open(worker))
		return -1;
	if (worker->run->calls->connect(worker->fd, &worker->server.sa, addr_size(&worker->server)))
		return worker_fail(worker, "connect");
	if (warm_up(worker) || set_patience(worker, REPLY_PATIENCE_MS))
		return -1;
	worker->base = worker->run->calls->carriage(worker->fd);
	worker_await_start(worker);
	if (echoes ? drive_round_trips(worker) : drive_one_way(worker))
		return -1;
	worker_account(worker);
	if (exchange_marker(worker, MARKER_END))
		return -1;
	worker_end(worker, clock_now());
	return 0;
}

/* From then on, only the first sender is heard. */
static int meet_client(struct worker *worker)
{
	union addr client;
	socklen_t size = sizeof(client);

	if (worker->run->calls->recvfrom(worker->fd, worker->buffer, NUMBER_SIZE, MSG_PEEK,
					 &client.sa, &size) < 0 ||
	    worker->run->calls->connect(worker->fd, &client.sa, size))
		return worker_fail(worker, "meet the client");
	return 0;
}

static int answer_marker(struct worker *worker)
{
	if (number_of(worker) == MARKER_END)
		worker_account(worker);
	else if (!counter_get(&worker->received))
		worker->base = worker->run->calls->carriage(worker->fd);
	return send_numbered(worker, number_of(worker), NUMBER_SIZE);
}

int datagrams_respond(struct worker *worker)
{
	const struct plan *plan = &worker->run->plan;
	bool echoes = plan_has_replies(plan);
	int failed = meet_client(worker);

	while (!failed) {
		ssize_t got = worker->run->calls->recv(worker->fd, worker->buffer, plan->size, 0);

		if (got < 0)
			failed = errno == EINTR ? 0 : worker_fail(worker, "receive");
		else if (got == NUMBER_SIZE)
			failed = answer_marker(worker);
		else
			failed = take_message(worker, (size_t)got) ||
				 (echoes && send_numbered(worker, number_of(worker), plan->size));
	}
	return -1;
}
