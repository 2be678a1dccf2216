/* The client's main thread: asks for a test, times it, and works out the result. */
#include "report.h"
#include "roles.h"
#include "run.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#define HEARTBEAT SECOND

struct client {
	const struct options *options;
	const struct reporter *reporter;
	int control;
	struct run run;
	struct note totals; /* the server's latest */
	int64_t moved_at;   /* when they last grew */
	int64_t overdue_at;
	struct histogram latency;
	/* As they were at the end of the last interval. */
	struct histogram reported_latency;
	struct span reported;
};

/* These return 0, or -1 once they have said why not. */
static int hear(struct client *client, struct note *note, enum note_type expected)
{
	const char *fault = control_receive(client->control, note, CONTROL_PATIENCE);

	if (!fault && note->type == NOTE_FAILED)
		return say("the server gave up: %s", note->text);
	if (!fault && note->type != expected)
		fault = "spoke out of turn";
	if (!fault)
		return 0;
	return say("the server at %s port %u %s%s", client->options->host, client->options->port,
		   fault, expected == NOTE_PORT && fault == control_silence ? "; is it busy?" : "");
}

static int give_up(struct client *client)
{
	control_give_up(client->control, "%s", run_failure(&client->run));
	return say("%s", run_failure(&client->run));
}

static int request(struct client *client)
{
	const struct plan *plan = &client->options->plan;
	uint64_t count = client->options->count;
	struct note note = { .type = NOTE_REQUEST };

	if (run_init(&client->run, plan))
		return give_up(client);
	plan_encode(plan, note.words);
	/* If a send fails, the receive after it tells more. */
	control_send(client->control, &note);
	for (unsigned int i = 0; i < plan->parallel; i++) {
		struct worker *worker = &client->run.workers[i];

		if (hear(client, &note, NOTE_PORT))
			return -1;
		worker->server = address_there(client->control);
		worker->server = addr_with_port(&worker->server, htons((uint16_t)note.words[0]));
		worker->quota = count ? (count + i) / plan->parallel : UINT64_MAX;
	}
	if (run_spawn(&client->run, plan_uses_datagrams(plan) ? datagrams_drive : streams_drive))
		return give_up(client);
	client->moved_at = clock_now();
	client->overdue_at = clock_now() + client->options->duration + SPARE_SECONDS * SECOND;
	return 0;
}

/* The server's failure comes first, since ours is then only its effect. */
static int check_in(struct client *client)
{
	const struct note ask = { .type = NOTE_ASK };
	uint64_t before = client->totals.words[TOTAL_BYTES];

	control_send(client->control, &ask);
	if (hear(client, &client->totals, NOTE_TOTALS))
		return -1;
	if (client->totals.words[TOTAL_BYTES] != before)
		client->moved_at = clock_now();
	if (clock_now() - client->moved_at > STALL_SECONDS * SECOND)
		run_fail(&client->run, "nothing has reached the server for %d s", STALL_SECONDS);
	if (clock_now() > client->overdue_at)
		run_fail(&client->run, "the test outlasted its time by %d s", SPARE_SECONDS);
	return run_failure(&client->run) ? give_up(client) : 0;
}

static struct span span_until(struct client *client, int64_t when)
{
	const struct run *run = &client->run;
	struct span span = { .seconds = (double)(when - run->started) / SECOND };

	memset(&client->latency, 0, sizeof(client->latency));
	for (unsigned int i = 0; i < run->plan.parallel; i++)
		histogram_merge(&client->latency, &run->workers[i].latency);
	span.latency = histogram_summary(&client->latency, NULL);
	span.bytes = plan_has_replies(&run->plan) ? span.latency.samples * run->plan.size
						  : client->totals.words[TOTAL_BYTES];
	span.messages = span.bytes / run->plan.size;
	return span;
}

static void report_interval(struct client *client, int64_t until)
{
	struct span total = span_until(client, until);
	struct span span = {
		.start = client->reported.seconds,
		.seconds = MAX(total.seconds - client->reported.seconds, 0),
		.messages = total.messages - client->reported.messages,
		.bytes = total.bytes - client->reported.bytes,
		.latency = histogram_summary(&client->latency, &client->reported_latency),
	};

	client->reporter->interval(&client->run.plan, &span);
	client->reported = total;
	memcpy(&client->reported_latency, &client->latency, sizeof(client->latency));
}

static int await_warm_up(struct client *client)
{
	bool ready;

	do {
		ready = run_await(&client->run, clock_now() + HEARTBEAT);
		if (check_in(client))
			return -1;
	} while (!ready);
	return 0;
}

/* The last interval runs on to the true end, so none may begin just before the planned one. */
static int64_t next_tick(const struct client *client, int64_t now, int64_t deadline)
{
	int64_t interval = client->options->interval;
	int64_t tick;

	if (!interval)
		return INT64_MAX;
	tick = now + interval - (now - client->run.started) % interval;
	return tick + interval / 10 < deadline ? tick : INT64_MAX;
}

static int measure(struct client *client)
{
	struct run *run = &client->run;
	int64_t deadline;
	int64_t tick;

	run_start(run);
	deadline = run->started + client->options->duration;
	tick = next_tick(client, run->started, deadline);
	for (;;) {
		int64_t wake = MIN(clock_now() + HEARTBEAT, MIN(tick, deadline));
		bool done = run_await(run, wake);

		if (clock_now() >= deadline) {
			run->stop = true;
			deadline = tick = INT64_MAX;
		}
		if (check_in(client))
			return -1;
		if (done)
			break;
		if (clock_now() >= tick) {
			report_interval(client, clock_now());
			tick = next_tick(client, clock_now(), deadline);
		}
	}
	if (client->options->interval)
		report_interval(client, run->ended);
	return 0;
}

/* These only point at the other end, whose own reason says more. */
static bool is_vague(const char *reason)
{
	return !reason[0] || !strcmp(reason, "no-peer") || !strcmp(reason, "peer") ||
	       !strcmp(reason, "short") || !strcmp(reason, "closed");
}

static void judge_carrier(struct client *client, struct result *result)
{
	const struct note *there = &client->totals;
	struct carriage here = run_carriage(&client->run);
	uint64_t bytes_here = run_received(&client->run);
	uint64_t bytes = bytes_here + there->words[TOTAL_BYTES];
	/* The counters of a datagram socket include our markers. */
	uint64_t fast = MIN(here.fast_bytes, bytes_here) +
			MIN(there->words[TOTAL_FAST_BYTES], there->words[TOTAL_BYTES]);
	uint64_t carriers = here.carriers | there->words[TOTAL_CARRIERS];
	const char *reason = is_vague(here.reason) && there->text[0] ? there->text : here.reason;

	result->lane_share = bytes ? (double)fast / (double)bytes : 0;
	result->carrier = fast ? "mixed" : plan_uses_datagrams(&client->run.plan) ? "udp" : "tcp";
	if (fast && fast == bytes && carriers == CARRIER_BIT(SIDELANE_SHM))
		result->carrier = "shm";
	else if (fast && fast == bytes && carriers == CARRIER_BIT(SIDELANE_RDMA))
		result->carrier = "rdma";
	else if (plan_uses_shim(&client->run.plan) && !plan_uses_datagrams(&client->run.plan))
		snprintf(result->reason, sizeof(result->reason), "%.31s",
			 reason[0] ? reason : "unknown");
	result->posts = here.posts;
	result->server_posts = there->words[TOTAL_POSTS];
}

static int conclude(struct client *client, struct result *result)
{
	struct run *run = &client->run;
	const struct note done = { .type = NOTE_DONE };
	uint64_t arrived = client->totals.words[TOTAL_BYTES];
	uint64_t sent = 0;

	for (unsigned int i = 0; i < run->plan.parallel; i++)
		sent += counter_get(&run->workers[i].sent);
	result->whole = span_until(client, run->ended);
	if (arrived > sent * run->plan.size ||
	    (arrived < sent * run->plan.size && !plan_uses_datagrams(&run->plan)))
		run_fail(run, "%" PRIu64 " bytes were sent, but %" PRIu64 " arrived",
			 sent * run->plan.size, arrived);
	if (!result->whole.messages)
		run_fail(run, "no message got through in the time given");
	if (run_failure(run))
		return give_up(client);
	control_send(client->control, &done);
	result->lost = sent - result->whole.messages;
	judge_carrier(client, result);
	return 0;
}

int client_main(const struct options *options, int control)
{
	static struct client client;
	const struct plan *plan = &options->plan;
	struct result result = { 0 };

	client.options = options;
	client.control = control;
	client.reporter = options->json ? &json_reporter : &text_reporter;
	if (request(&client) || await_warm_up(&client))
		return EXIT_FAILURE;
	client.reporter->begin(options);
	if (measure(&client) || conclude(&client, &result) || client.reporter->end(plan, &result))
		return EXIT_FAILURE;
	if (plan->over == OVER_UDP_RDMA && result.lane_share < 1) {
		say("asked for RDMA, but the kernel's UDP carried %.4g%% of the bytes",
		    100 * (1 - result.lane_share));
		return EXIT_FAILURE;
	}
	if (!plan_demands_lane(plan) || !result.reason[0])
		return EXIT_SUCCESS;
	say("asked for the %s lane, but TCP carried %.4g%% of the bytes (%s: %s)",
	    over_names[plan->over], 100 * (1 - result.lane_share), result.reason,
	    explain_reason(result.reason));
	return EXIT_FAILURE;
}
