/* The server's end of one test: opens a port for each connection, and reports what arrives. */
#include "roles.h"
#include "run.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define BACKLOG 16

static int open_port(struct worker *worker, int control)
{
	const struct transport *calls = worker->run->calls;
	union addr *address = &worker->server;
	socklen_t size = sizeof(*address);

	*address = address_here(control);
	*address = addr_with_port(address, 0);
	if (worker_open(worker))
		return -1;
	if (calls->bind(worker->fd, &address->sa, addr_size(address)) ||
	    calls->getsockname(worker->fd, &address->sa, &size))
		return worker_fail(worker, "bind");
	if (plan_uses_datagrams(&worker->run->plan))
		return 0;
	worker->listener = worker->fd;
	return calls->listen(worker->fd, BACKLOG) ? worker_fail(worker, "listen") : 0;
}

static int tell(struct run *run, int control, const struct note *note)
{
	const char *fault = control_send(control, note);

	return fault ? run_fail(run, "the client %s", fault) : 0;
}

static int open_ports(struct run *run, int control)
{
	for (unsigned int i = 0; i < run->plan.parallel; i++) {
		struct note note = { .type = NOTE_PORT };

		if (open_port(&run->workers[i], control))
			return -1;
		note.words[0] = ntohs(addr_port(&run->workers[i].server));
		if (tell(run, control, &note))
			return -1;
	}
	return 0;
}

static int tell_totals(struct run *run, int control)
{
	struct carriage carriage = run_carriage(run);
	struct note note = { .type = NOTE_TOTALS };

	note.words[TOTAL_BYTES] = run_received(run);
	note.words[TOTAL_FAST_BYTES] = carriage.fast_bytes;
	note.words[TOTAL_POSTS] = carriage.posts;
	note.words[TOTAL_CARRIERS] = carriage.carriers;
	memcpy(note.text, carriage.reason, sizeof(carriage.reason));
	return tell(run, control, &note);
}

/* Returns why the test failed, or NULL. A client that leaves is the cause of our threads' errors.
 */
static const char *answer_questions(struct run *run, int control)
{
	static char cause[2 * NOTE_TEXT_SIZE];
	int64_t moved_at = clock_now();
	uint64_t bytes = 0;
	const char *fault;
	struct note note;

	while (!(fault = control_receive(control, &note, CONTROL_PATIENCE)) &&
	       note.type == NOTE_ASK) {
		if (run_received(run) != bytes) {
			bytes = run_received(run);
			moved_at = clock_now();
		}
		if (clock_now() - moved_at > STALL_SECONDS * SECOND)
			run_fail(run, "nothing has arrived for %d s", STALL_SECONDS);
		if (run_failure(run) || tell_totals(run, control))
			return run_failure(run);
	}
	if (!fault && note.type == NOTE_DONE)
		return NULL;
	if (!fault && note.type == NOTE_FAILED)
		snprintf(cause, sizeof(cause), "the client gave up: %s", note.text);
	else
		snprintf(cause, sizeof(cause), "the client %s",
			 fault ? fault : "spoke out of turn");
	return cause;
}

int responder_main(const struct plan *plan, int control)
{
	static struct run run;
	union addr address = address_there(control);
	char client[ADDRESS_TEXT_SIZE];
	const char *failure;

	address_text(&address, client);
	if (run_init(&run, plan) || open_ports(&run, control) ||
	    run_spawn(&run, plan_uses_datagrams(plan) ? datagrams_respond : streams_respond))
		failure = run_failure(&run);
	else
		failure = answer_questions(&run, control);
	if (failure) {
		say("%s: %s", client, failure);
		control_give_up(control, "%s", failure);
		return EXIT_FAILURE;
	}
	printf("%s: %s over %s, %" PRIu64 " bytes received\n", client, test_names[plan->test],
	       over_names[plan->over], run_received(&run));
	return EXIT_SUCCESS;
}
