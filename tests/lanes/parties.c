/* Connects puppets, and moves checked bytes between them. */
#include "lanes/puppets.h"

#include "core/os.h"

#include <sys/param.h>

/* Where the server's pattern starts, so that the two directions carry different bytes. */
#define SERVER_OFFSET 100003

static const char *error_text(int error)
{
	if (error == NO_ANSWER)
		return "the call did not return";
	return error ? strerror(error) : "end of file";
}

struct parties start_parties(void)
{
	struct parties parties = { .listener = new_listener() };

	assert_ok(fcntl(parties.listener, F_SETFD, FD_CLOEXEC));
	parties.client.puppet = puppet_start();
	parties.server.puppet = puppet_start();
	return parties;
}

struct parties connect_parties(struct parties parties)
{
	struct party *client = &parties.client, *server = &parties.server;

	*client = (struct party){ client->puppet, parties.listener, .received = SERVER_OFFSET };
	*server = (struct party){ server->puppet, parties.listener, .sent = SERVER_OFFSET };
	client->fd = (int)party_do(client, DO_CONNECT, 0);
	server->fd = (int)party_do(server, DO_ACCEPT, 0);
	return parties;
}

static bool has_used_lane(struct party *party)
{
	struct sidelane_lane lane = party_lane(party);

	if (lane.carrier != api.lanes)
		party_do(party, DO_ASK, api.lanes);
	return lane.carrier == api.lanes && !lane.changing && lane.lane_sent;
}

void move_parties(struct parties *parties)
{
	long until = now_ms() + PATIENCE_MS;

	while (api.lanes && has_used_lane(&parties->client) + has_used_lane(&parties->server) < 2) {
		if (now_ms() > until)
			ck_abort_msg("no lane: %s, %s", party_lane(&parties->client).reason,
				     party_lane(&parties->server).reason);
		round_trip(parties, 1);
	}
	round_trip(parties, 1);
}

struct parties parties_on_lane(void)
{
	struct parties parties = connect_parties(start_parties());

	move_parties(&parties);
	return parties;
}

void dismiss_parties(struct parties parties)
{
	dismiss_puppets();
	assert_ok(close(parties.listener));
}

void party_order(struct party *party, struct order order)
{
	order.fd = order.verb == DO_EPOLL ? party->set : party->fd;
	order.offset = order.verb == DO_SEND ? party->sent : party->received;
	party->last = order.verb;
	puppet_order(party->puppet, order);
}

struct answer party_answer(struct party *party)
{
	struct answer answer = puppet_answer(party->puppet);

	if (party->last == DO_SEND)
		party->sent += MAX(answer.result, 0);
	else if (party->last == DO_RECV)
		party->received += MAX(answer.result, 0);
	else if (party->last == DO_WATCH)
		party->set = (int)answer.result;
	return answer;
}

struct answer party_try(struct party *party, struct order order)
{
	party_order(party, order);
	return party_answer(party);
}

static struct answer succeed(struct party *party, struct order order)
{
	struct answer answer = party_try(party, order);

	if (answer.result < 0)
		ck_abort_msg("%s: %s", verb_name(order.verb), error_text(answer.error));
	return answer;
}

long party_do(struct party *party, enum verb verb, int flags)
{
	return succeed(party, (struct order){ verb, .flags = flags }).result;
}

void party_send(struct party *party, size_t size)
{
	ck_assert_int_eq(succeed(party, (struct order){ DO_SEND, .size = size }).result, size);
}

void party_send_on_lane(struct party *party, size_t size)
{
	uint64_t before = api.lanes ? party_lane(party).lane_sent : 0;

	party_send(party, size);
	/* Over RDMA, the rings may have to grow first. */
	if (api.lanes == SIDELANE_RDMA)
		assert_by_polling(party_lane(party).lane_sent - before == size, "all on the lane",
				  pass_a_millisecond());
	else if (api.lanes)
		ck_assert_uint_eq(party_lane(party).lane_sent - before, size);
}

void party_catch_up(struct party *party, const struct party *sender)
{
	while (party->received < sender->sent) {
		size_t missing = sender->sent - party->received;
		struct answer answer = party_try(party, (struct order){ DO_RECV, .size = missing });

		if (answer.result <= 0 || answer.garbled)
			ck_abort_msg("with %zu bytes to come, recv gave: %s", missing,
				     answer.garbled ? "wrong bytes" : error_text(answer.error));
	}
}

void party_expect_ending(struct party *party, int error)
{
	struct answer answer = party_try(party, (struct order){ DO_RECV, .size = 1 });

	ck_assert_msg(answer.result <= 0, "recv gave a byte that was never sent");
	ck_assert_msg(answer.error == error, "recv gave \"%s\", not \"%s\"",
		      error_text(answer.error), error_text(error));
}

void party_fork_and_exec(struct party *party)
{
	struct party child = *party;

	party_do(party, DO_CLOEXEC, 0);
	child.puppet = puppet_fork(party->puppet);
	party_do(&child, DO_EXEC, WITHOUT_SHIM);
}

void party_end(struct party *party, enum death death)
{
	ck_assert_msg(puppet_end(party->puppet, death), "the process did not end");
	puppet_reap(party->puppet);
}

struct sidelane_lane party_lane(struct party *party)
{
	return succeed(party, (struct order){ .verb = DO_LANE }).lane;
}

void round_trip(struct parties *parties, size_t size)
{
	party_send(&parties->client, size);
	party_catch_up(&parties->server, &parties->client);
	party_send(&parties->server, size);
	party_catch_up(&parties->client, &parties->server);
}

void expect_all_then_end(struct party *reader, const struct party *writer)
{
	party_catch_up(reader, writer);
	party_expect_ending(reader, 0);
}

int copy_fd_of(pid_t pid, int fd)
{
	int process = os_call(pidfd_open, pid, 0);
	int copy = os_call(pidfd_getfd, process, fd, 0);

	ck_assert_int_ge(copy, 0);
	assert_ok(os_close(process));
	return copy;
}

bool kill_would_reset(pid_t pid, int fd)
{
	int copy = copy_fd_of(pid, fd);
	struct linger linger;
	socklen_t size = sizeof(linger);

	assert_ok(os_call(getsockopt, copy, SOL_SOCKET, SO_LINGER, &linger, &size));
	assert_ok(os_call(close, copy));
	return linger.l_onoff;
}

void await_settling(const struct party *party)
{
	if (!api.rdma)
		return;
	release_clock();
	assert_eventually(!kill_would_reset(puppet_pid(party->puppet), party->fd));
	hold_clock();
}

int await_party(struct party *party, int events)
{
	struct answer answer =
		party_try(party, (struct order){ DO_POLL, .flags = events, .waits = true });

	ck_assert_int_eq(answer.error, 0);
	return (int)answer.result;
}
