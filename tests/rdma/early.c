/* Data before the connection is established. */
#include "support/raw.h"

#include <dlfcn.h>
#include <stdio.h>

#define QUIET_MS 500

static struct raw *half_connected(union address to)
{
	struct raw *raw = raw_client(to, RDMA_PS_TCP);

	ck_assert_int_eq(raw_request(raw), RDMA_CM_EVENT_CONNECT_RESPONSE);
	raw_ready(raw);
	return raw;
}

static _Atomic int notifications;
static _Atomic(struct rdma_cm_id *) notified_late;
static bool kernel_is_slow;
/* Set first, since the service thread may act on the event before rdma_notify has returned. */
static _Atomic bool kernel_was_told;

static long notify_now(struct rdma_cm_id *id)
{
	int (*real)(struct rdma_cm_id *, enum ibv_event_type) = dlsym(RTLD_NEXT, "rdma_notify");
	int rc;

	kernel_was_told = true;
	rc = real(id, IBV_EVENT_COMM_EST);
	notifications += !rc;
	return rc;
}

/* The kernel does the rest of a notification on a work queue, which a test can hold up. */
int rdma_notify(struct rdma_cm_id *id, enum ibv_event_type event)
{
	ck_assert_int_eq(event, IBV_EVENT_COMM_EST);
	if (!kernel_is_slow)
		return (int)notify_now(id);
	notified_late = id;
	return 0;
}

static _Atomic pid_t destroyer;

int rdma_destroy_id(struct rdma_cm_id *id)
{
	int (*real)(struct rdma_cm_id *) = dlsym(RTLD_NEXT, "rdma_destroy_id");

	if (id == notified_late) {
		destroyer = gettid();
		/* Until the notification is complete, this blocks for the CM's 98 s. */
		while (!kernel_was_told)
			pause();
	}
	return real(id);
}

TEST(a_request_is_answered_though_ready_to_use_never_comes)
{
	int listener = new_listener();
	struct raw *raw = half_connected(name_of(listener));
	int server = accept_from(listener);

	raw_send_text(raw, "request");
	expect_text(server, "request");
	send_text(server, "reply");
	ck_assert_uint_eq(raw_next_word(raw, PATIENCE_MS), WORD_DATA(5));
	ck_assert_str_eq(raw->memory.in, "reply");
	assert_eventually(notifications == 1);
}

/* The notification completes, or the peer's going means that it never will. */
TEST_LOOP(closing_never_blocks_behind_a_notification, 2)
{
	int listener = new_listener();
	struct raw *raw = half_connected(name_of(listener));
	int server = accept_from(listener);

	kernel_is_slow = true;
	raw_send_text(raw, "request");
	expect_text(server, "request");
	assert_eventually(notified_late);
	set_nonblocking(server);
	alarm(10);
	assert_ok(rclose(server));
	ck_assert_int_eq(destroyer, 0);
	if (_i)
		assert_ok(rdma_reject(raw->id, NULL, 0));
	else
		assert_ok(notify_now(notified_late));
	assert_eventually(destroyer);
	pair_up(new_socket(AF_INET, SOCK_STREAM), listener);
}

/* Until ready-to-use, the CM sends no disconnection. */
TEST(a_client_that_is_cut_off_before_ready_to_use_is_told_afterwards)
{
	int listener = new_listener();
	struct raw *raw = half_connected(name_of(listener));
	int server = accept_from(listener);

	raw_send_word(raw, WORD_DATA(1 << 28));
	ck_assert(await_events(server, 0) & POLLERR);
	assert_ok(rdma_establish(raw->id));
	ck_assert_int_eq(raw_next_event(raw), RDMA_CM_EVENT_DISCONNECTED);
}

static void *stock(const char *name)
{
	void *function = dlsym(dlopen("librdmacm.so.1", RTLD_NOW), name);

	ck_assert(function && function != dlsym(RTLD_DEFAULT, name));
	return function;
}

#define STOCK(name) ((__typeof__(&(name)))stock(#name))

static long stock_echo(int listener)
{
	int fd = STOCK(raccept)(listener, NULL, NULL);
	char request[7];

	return STOCK(rsend)(fd, request, STOCK(rrecv)(fd, request, sizeof(request), 0), 0);
}

/* The control for the first test: it shows that the raw client really withholds the message. */
TEST(rdma_cores_server_waits_for_ready_to_use)
{
	int listener = STOCK(rsocket)(AF_INET, SOCK_STREAM, 0);
	union address address = closed_port(SOCK_STREAM);
	struct raw *raw;
	struct job job;
	uint32_t word;

	assert_ok(STOCK(rbind)(listener, ADDRESS(address)));
	assert_ok(STOCK(rlisten)(listener, 1));
	job_start(&job, stock_echo, listener);
	raw = half_connected(address);
	raw_send_text(raw, "request");
	ck_assert_uint_eq(raw_next_word(raw, 2000), RAW_NO_WORD);
	assert_ok(rdma_establish(raw->id));
	do
		word = raw_next_word(raw, PATIENCE_MS);
	while (word >> 29 == WORD_CREDIT(0) >> 29);
	ck_assert_uint_eq(word, WORD_DATA(7));
	ck_assert_int_eq(job_join(&job), 7);
}

static long retransmissions(void)
{
	FILE *file =
		fopen("/sys/class/infiniband/rxe0/ports/1/hw_counters/completer_retry_err", "re");
	char line[32] = "0";

	if (file) {
		ck_assert_ptr_nonnull(fgets(line, sizeof(line), file));
		fclose(file);
	}
	return strtol(line, NULL, 10);
}

/* Either sign from the client releases them, without the program calling again. */
TEST_LOOP(an_acceptors_first_words_wait_until_the_client_can_receive, 2)
{
	int listener = new_listener();
	struct raw *raw = raw_client(name_of(listener), RDMA_PS_TCP);
	long before = retransmissions();
	int server;

	ck_assert_int_eq(raw_request(raw), RDMA_CM_EVENT_CONNECT_RESPONSE);
	server = accept_from(listener);
	send_text(server, "greeting");
	ck_assert_uint_eq(raw_next_word(raw, QUIET_MS), RAW_NO_WORD);
	ck_assert_uint_eq(stats_of(server).posts, 0);
	raw_ready(raw);
	if (_i)
		raw_send_text(raw, "x");
	else
		assert_ok(rdma_establish(raw->id));
	ck_assert_uint_eq(raw_next_word(raw, PATIENCE_MS), WORD_DATA(8));
	ck_assert_str_eq(raw->memory.in, "greeting");
	ck_assert_int_eq(retransmissions(), before);
}

static _Atomic(struct raw *) server_side;
static _Atomic uint32_t word_before_establish = RAW_NO_WORD;

int rdma_establish(struct rdma_cm_id *id)
{
	int (*real)(struct rdma_cm_id *) = dlsym(RTLD_NEXT, "rdma_establish");

	if (server_side)
		word_before_establish = raw_next_word(server_side, PATIENCE_MS);
	return real(id);
}

/* The socket is closed at once, so only the service thread can have sent them. */
TEST(fastopen_bytes_leave_before_ready_to_use)
{
	struct raw *listener = raw_listener(RDMA_PS_TCP);
	union address address = raw_name(listener);
	int client = new_socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK);

	ck_assert_int_eq(rsendto(client, "early", 5, MSG_FASTOPEN, ADDRESS(address)), 5);
	assert_ok(rclose(client));
	server_side = raw_next_request(listener);
	raw_reply(server_side);
	ck_assert_int_eq(raw_next_event(server_side), RDMA_CM_EVENT_ESTABLISHED);
	ck_assert_uint_eq(word_before_establish, WORD_DATA(5));
	ck_assert_str_eq(server_side->memory.in, "early");
	ck_assert_uint_eq(raw_next_word(server_side, PATIENCE_MS), WORD_CONTROL(0));
}

TEST(a_slow_client_holds_up_no_other_and_is_dropped_in_time)
{
	int listener = new_listener();
	struct pair pair;
	int slow;

	hold_clock();
	set_int(listener, SOL_RDMA, SIDELANE_CONNECT_TIMEOUT, 1500);
	half_connected(name_of(listener));
	slow = accept_from(listener);
	set_int(listener, SOL_RDMA, SIDELANE_CONNECT_TIMEOUT, PATIENCE_MS);
	pair = pair_up(new_socket(AF_INET, SOCK_STREAM), listener);
	send_text(pair.server, "served");
	expect_text(pair.client, "served");
	ck_assert(!(events_now(slow) & POLLIN));
	advance_clock(1500);
	assert_fails(receive_byte(slow), ECONNRESET);
	assert_reason(slow, "no answer in time");
}
