/* Every verbs, CM and allocation call fails in turn, once and then for good. */
#include "faults/life.h"

#include <sys/param.h>

/* Polls and posts are without number, and later ones are like the earlier. */
#define IN_TURN_MAX 12
#define NUMBER_MAX 200
#define EXIT_NOT_REACHED 3

static bool has_failed(void)
{
	return failures_injected;
}

static void be_refused(bool for_ece)
{
	struct sidelane_ece ece = { .vendor_id = 1, .options = 1 };
	int listener = new_listener();
	int fds[] = { listener, for_ece ? -1 : connect_to(name_of(listener)),
		      new_socket(AF_INET, SOCK_STREAM) };
	union address name = name_of(listener);

	assert_ok(for_ece ? api.setsockopt(listener, SOL_RDMA, SIDELANE_REQUIRE_ECE, &ece,
					   sizeof(ece))
			  : api.listen(listener, 0));
	ck_assert(api.connect(fds[2], ADDRESS(name)) &&
		  (errno == ECONNREFUSED || errno == EOPNOTSUPP));
	for (size_t i = 0; i < COUNT(fds); i++)
		api.close(fds[i]);
}

/* The kernel's poll may lack memory too. */
static void poll_many(void)
{
	struct pair pair = new_pair();
	struct pollfd entries[100];
	int ready;

	for (size_t i = 0; i < COUNT(entries); i++)
		entries[i] = (struct pollfd){ pair.client, POLLOUT, 0 };
	ready = api.poll(entries, COUNT(entries), PATIENCE_MS);
	ck_assert(ready == COUNT(entries) || (ready == -1 && errno == ENOMEM && has_failed()));
	assert_ok(api.close(pair.client));
	assert_ok(api.close(pair.server));
}

/* The connection must work whether or not the notification did. */
static void talk_without_ready_to_use(int number)
{
	int listener = new_listener();
	int client = connect_to(name_of(listener));
	int server = accept_from(listener);

	send_text(client, "early");
	expect_text(server, "early");
	if (number == 1)
		assert_eventually(has_failed());
	send_text(server, "reply");
	expect_text(client, "reply");
	assert_ok(api.close(server));
	expect_end(client);
	assert_ok(api.close(client));
	assert_ok(api.close(listener));
}

/* Brings about those that a plain life does not make. */
static void make_rare_call(enum call call, int number)
{
	if (call == CALL_reallocarray)
		poll_many();
	else if (call == CALL_rdma_notify && needs_pretence(call))
		talk_without_ready_to_use(number);
	else if (call == CALL_ibv_close_device && api.lanes)
		assert_ok(setgid(getgid()));
	else if ((call == CALL_rdma_reject || call == CALL_rdma_reject_ece) && !api.lanes)
		be_refused(call == CALL_rdma_reject_ece);
}

static pid_t start_case(enum call call, int number, bool from_then_on, long *longest)
{
	pid_t child = fork();
	int fds = child ? 0 : count_lasting_fds();

	if (child)
		return child;
	alarm(3 * PATIENCE_MS / 1000);
	inject(call, number, from_then_on);
	ck_assert(live_a_life(has_failed, NULL) || has_failed());
	make_rare_call(call, number);
	/* A link's memory is kept for a while. */
	if (strstr(call_names[call], "_de") && !has_failed())
		assert_as_time_passes(20, !live_objects || has_failed());
	stop_injecting();
	if (!has_failed())
		_exit(EXIT_NOT_REACHED);
	*longest = longest_pause_ms;
	assert_recovery();
	/* The memory of a queue pair that may live on is never used again, nor freed. */
	if (call != CALL_ibv_destroy_qp)
		assert_nothing_is_left(fds);
	_exit(0);
}

static bool has_struck(pid_t child, enum call call, int number, const char *how)
{
	int status = reap(child);

	/* A child's own message is the better one, and Check shows the last. */
	if (status && status != W_EXITCODE(EXIT_NOT_REACHED, 0)) {
		remark("%s number %d, failing %s: status %#x", call_names[call], number, how,
		       status);
		if (WIFSIGNALED(status))
			ck_abort_msg("it crashed or hung");
		_exit(EXIT_FAILURE);
	}
	return !status;
}

/* Both cases run at once, as they mostly wait. Returns how many of them reached that call. */
static int fail_call(enum call call, int number, long *longest)
{
	long *pauses = share_memory(2 * sizeof(*pauses));
	pid_t once = start_case(call, number, false, &pauses[0]);
	pid_t for_good = start_case(call, number, true, &pauses[1]);
	int struck = has_struck(once, call, number, "once");

	struck += has_struck(for_good, call, number, "for good");
	*longest = MAX(*longest, MAX(pauses[0], pauses[1]));
	return struck;
}

/* Shared memory makes no RDMA call. By default RDMA gets a sample of the kinds of call. */
static bool is_chosen(enum call call)
{
	if (!api.rdma)
		return call >= CALL_malloc;
	return wants_all_faults() || call % 8 == CALL_req_notify_cq % 8 || needs_pretence(call);
}

static enum call chosen[CALLS];

/* Fills chosen and returns its length, so that a call that is left out does not count as a pass. */
static int choose_calls(void)
{
	int count = 0;

	for (enum call call = 0; call < CALLS; call++)
		if (is_chosen(call))
			chosen[count++] = call;
	return count;
}

/* By default RDMA fails only the first call of each kind. */
TEST_LOOP(a_failing_call_does_no_harm, choose_calls())
{
	bool all = wants_all_faults() || !api.rdma;
	enum call call = chosen[_i];
	long longest = 0;
	int cases = 0;

	for (int number = 1, struck = 1; struck && number <= (all ? NUMBER_MAX : 1);
	     number += number < IN_TURN_MAX ? 1 : number) {
		struck = fail_call(call, number, &longest);
		cases += struck;
	}
	remark("%s: %d cases, and the longest pause was %ld ms", call_names[call], cases, longest);
	ck_assert_msg(cases || !(api.rdma ? needs_pretence(call) : call == CALL_memfd_create),
		      "it was never reached");
}

TEST(every_rdma_call_that_can_fail_is_in_the_table)
{
	/* Of these, only ibv_fork_init can fail. rxe never needs it, so cards/ makes it fail. */
	static const char exempt[] =
		" ibv_ack_cq_events ibv_fork_init ibv_free_device_list ibv_get_device_guid"
		" ibv_is_fork_initialized rdma_ack_cm_event rdma_destroy_event_channel"
		" rdma_free_devices ";
	/* NOLINTNEXTLINE(cert-env33-c) */
	FILE *imports = popen("nm -Du \"$(dirname '" SHIM_PATH "')/libsidelane.so\" |"
			      " grep -oE '\\<(ibv|rdma)_\\w+'",
			      "re");
	char name[64];

	while (fscanf(imports, "%63s", name) == 1) {
		bool listed = strstr(exempt, name);

		for (size_t i = 0; i < CALLS; i++)
			listed |= !strcmp(name, call_names[i]);
		ck_assert_msg(listed, "%s is missing", name);
	}
	assert_ok(pclose(imports));
}

static long read_to_the_end(int fd)
{
	long got;

	while ((got = receive_byte(fd)) > 0)
		;
	return got;
}

/* Without the event, it would sleep until the next probe of the link. */
TEST_LOOP(a_link_that_cannot_wake_its_sleeper_is_given_up, api.rdma)
{
	struct pair pair;
	struct job sleeper;

	inject(CALLS, 0, false);
	pair = new_pair();
	inject(CALL_req_notify_cq, 1, true);
	set_timeout(pair.server, SO_RCVTIMEO, PATIENCE_MS);
	job_start(&sleeper, read_to_the_end, pair.server);
	/* It uses up any event that was asked for before. The link may be gone already. */
	api.send(pair.client, "x", 1, MSG_NOSIGNAL);
	if (!api.lanes) {
		assert_fails(job_join(&sleeper), ECONNRESET);
		return;
	}
	assert_eventually(lane_of(pair.server).returns);
	assert_ok(close(pair.client));
	ck_assert_int_eq(job_join(&sleeper), 0);
}
