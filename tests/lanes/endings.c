/*
 * Ends connections between real processes at random, and compares what the survivors see with TCP.
 */
#include "lanes/loaded.h"
#include "lanes/script.h"
#include "support/dice.h"

#define ROUNDS 150
#define OPEN_STEPS_MAX 12
#define ENDING_STEPS 24
#define FORKS_MAX 4
#define SEND_MAX 12000
#define UNREAD_MAX 24000 /* fits any buffer, so that no send blocks */
#define SEGMENT 1000	 /* leaves in one piece */

static unsigned int disturbed_on_lane;

static int below(size_t bound)
{
	return (int)(rand_r(&script.seed) % bound);
}

/* What a script may do next */

static bool has_stopped_holder(const struct end *end)
{
	for (int i = 0; i < end->holder_count; i++)
		if (puppet_is_stopped(end->holders[i]))
			return true;
	return false;
}

/* After a hand-over, the peer's bytes arrive only once the peer has run and resent them. */
static bool awaits_resend(const struct end *end)
{
	return (end->handed_over && has_stopped_holder(end->peer)) ||
	       (end->orphaned && has_stopped_holder(end) && unread_at(end));
}

static void hand_over(struct end *end)
{
	end->handed_over = script.returning = true;
	/*
	 * The socket is connected anew to hold those bytes, so the peer's reset comes a send early.
	 */
	script.may_reset |= end->deaf && end->holder_count && unread_at(end);
}

/* Whether the kernel may no longer show this end's socket, and so whether it had been marked. */
static bool is_forgotten(const struct end *end)
{
	return end->holder_count ? end->shut && (end->deaf || end->peer->shut)
				 : end->resets || end->peer->shut;
}

/* Bytes in a lane are out of reach once neither process that had the lane can pass them on. */
static void note_reach(void)
{
	for (struct end *end = script.ends; end < script.ends + COUNT(script.ends); end++)
		script.may_reset |=
			end->orphaned && (end->peer->killed || end->peer->orphaned ||
					  end->peer->handed_over || is_forgotten(end->peer));
}

/* False if the acting puppet is stopped. */
static bool begin_use(struct end *end)
{
	if (puppet_is_stopped(end->party->puppet))
		return false;
	if (end->party->puppet != end->first || has_stopped_holder(end))
		hand_over(end);
	end->orphaned |= has_stopped_holder(end);
	note_reach();
	return true;
}

static bool begin_reading(struct end *end)
{
	return begin_use(end) && !awaits_resend(end) &&
	       !(script.may_reset && end->peer->holder_count);
}

/* Counts the rounds whose first disturbance meets a lane that has carried bytes. */
static void disturb(struct end *end)
{
	if (api.lanes && !script.disturbed) {
		struct sidelane_lane lane = party_lane(end->party);

		disturbed_on_lane +=
			lane.carrier == api.lanes && lane.lane_sent && lane.lane_received;
		note(end, "is on %s, which has taken %lu bytes", lane.carrier ? "a lane" : "TCP",
		     (unsigned long)(lane.carrier ? lane.lane_sent : lane.tcp_sent));
	}
	script.disturbed = true;
}

/* Takes the acting puppet off the holders, and closes the reference after the last of them. */
static void let_go(struct end *end)
{
	int place = 0;

	while (end->holders[place] != end->party->puppet)
		place++;
	end->resets = end->lingers || unread_at(end);
	end->holders[place] = end->holders[--end->holder_count];
	if (end->holder_count) {
		if (end->party->puppet == end->first)
			hand_over(end);
		note_reach();
		return;
	}
	end->deaf = true;
	note_reach();
	on_reference(end, (struct order){ .verb = DO_CLOSE });
}

/* The steps. Each acts through end->party->puppet, and does nothing if it does not apply. */

static void step_send(struct end *end)
{
	struct order order = { DO_SEND, .flags = below(2) ? MSG_NOSIGNAL : 0 };

	/* How soon a reset cuts a longer send short is a matter of timing. */
	order.size = 1 + below(end->peer->deaf || below(2) ? SEGMENT : SEND_MAX);
	if (unread_at(end->peer) + order.size > UNREAD_MAX || !begin_use(end))
		return;
	compare(end, order);
	party_do(end->party, DO_TRANSMIT, 0);
}

static void step_receive(struct end *end)
{
	struct order order = { DO_RECV, .size = below(2) ? UNREAD_MAX : 1 + below(SEGMENT) };
	bool hurries = below(2);

	if (!begin_reading(end))
		return;
	if (!is_readable(end) || (hurries && !script.returning))
		order.flags = MSG_DONTWAIT;
	compare(end, order);
}

static void step_look(struct end *end)
{
	bool by_epoll = below(2) && end->has_set;
	bool takes_error = !below(4);

	if (!begin_reading(end) || script.may_reset)
		return;
	if (!takes_error || script.returning)
		compare(end, (struct order){ by_epoll && !takes_error ? DO_EPOLL : DO_POLL,
					     .flags = POLL_EVENTS });
	if (takes_error)
		compare(end, (struct order){ .verb = DO_SO_ERROR });
}

/* Leaves the puppet asleep in a call, for one of the peer's steps to wake. */
static void step_block(struct end *end)
{
	static const enum verb verbs[] = { DO_RECV, DO_RECV, DO_POLL, DO_EPOLL };
	enum verb verb = verbs[below(COUNT(verbs) - !end->has_set)];

	if (end->peer->is_blocked || is_readable(end) || has_stopped_holder(end->peer) ||
	    !begin_reading(end))
		return;
	end->blocked = verb == DO_RECV
			       ? (struct order){ verb, .size = UNREAD_MAX }
			       : (struct order){ verb, .flags = READ_EVENTS, .waits = true };
	end->is_blocked = true;
	note(end, "blocks in %s", verb_name(verb));
	party_order(end->party, end->blocked);
	puppet_await_sleep(end->party->puppet);
}

/* A connection that is ending may refuse, and so does a program without the shim. */
static void step_carrier(struct end *end)
{
	bool returns = !below(3);
	struct order ask = { DO_ASK, .flags = returns ? SIDELANE_TCP : (int)api.lanes };

	if (!begin_use(end))
		return;
	note(end, "asks for %s", returns ? "TCP" : "a lane");
	script.returning |= returns;
	if (party_try(end->party, ask).error == NO_ANSWER)
		give_up("the request did not return");
}

static void step_shutdown(struct end *end)
{
	int how = below(4) ? SHUT_WR : SHUT_RDWR;

	if (!begin_use(end))
		return;
	disturb(end);
	end->deaf |= how == SHUT_RDWR;
	end->shut = true;
	note_reach();
	compare(end, (struct order){ DO_SHUTDOWN, .flags = how });
}

static void step_close(struct end *end)
{
	int way = below(6);

	if (puppet_is_stopped(end->party->puppet))
		return;
	disturb(end);
	if (way == 0 && begin_use(end)) {
		end->lingers = true;
		script.may_hide_reset |= end->orphaned;
		compare(end, (struct order){ .verb = DO_LINGER });
	}
	if (way == 1) {
		perform(end, DO_CLOEXEC, 0);
		perform(end, DO_EXEC, WITH_SHIM);
	} else {
		perform(end, DO_CLOSE, 0);
	}
	let_go(end);
}

static void step_die(struct end *end)
{
	static const char *const names[DEATHS] = { "exits", "calls _exit", "aborts", "is killed" };
	struct puppet *puppet = end->party->puppet;
	enum death death = below(2) || puppet_is_stopped(puppet) ? BY_KILL : below(DEATHS);

	disturb(end);
	if (death >= BY_ABORT && end->peer->handed_over) {
		/* A resend that is due is lost with its sender. A running one gets to make it. */
		if (puppet_is_stopped(puppet))
			script.may_reset = true;
		else
			puppet_await_sleep(puppet);
	}
	/* After a reset, the process that had the lane holds the unread bytes in its own memory. */
	script.may_reset |= death >= BY_ABORT && puppet == end->first && end->holder_count > 1 &&
			    end->deaf && unread_at(end);
	end->killed |= death >= BY_ABORT;
	end->orphaned |= death >= BY_ABORT && end->holder_count > 1;
	note(end, "%s", names[death]);
	if (!puppet_end(puppet, death))
		give_up("the process did not end");
	if (below(2))
		puppet_reap(puppet);
	let_go(end);
}

static void resume(struct end *end)
{
	note(end, "is continued");
	puppet_continue(end->party->puppet);
}

static void step_stop(struct end *end)
{
	struct puppet *puppet = end->party->puppet;

	if (puppet_is_stopped(puppet)) {
		resume(end);
	} else if (!end->peer->is_blocked) {
		disturb(end);
		/* A stop in the middle of a resend holds up the rest of those bytes. */
		puppet_await_sleep(puppet);
		note(end, "is stopped");
		puppet_stop(puppet);
	}
}

static void step_fork(struct end *end)
{
	struct puppet *child;

	if (puppet_is_stopped(end->party->puppet) || end->holder_count == HOLDERS_MAX ||
	    script.forks == FORKS_MAX)
		return;
	disturb(end);
	script.forks++;
	child = end->holders[end->holder_count++] = puppet_fork(end->party->puppet);
	note(end, "forks %s.%d", end->name, puppet_number(child));
}

static void step_hand_over(struct end *end)
{
	static const struct order ways[] = {
		{ DO_EXEC, .flags = WITH_SHIM },
		{ DO_EXEC, .flags = WITHOUT_SHIM },
		{ .verb = DO_SYSTEM },
		{ .verb = DO_PASS },
	};
	struct order way = ways[below(COUNT(ways))];

	if (!begin_use(end))
		return;
	disturb(end);
	hand_over(end);
	note_reach();
	end->has_set &= way.verb == DO_SYSTEM;
	perform(end, way.verb, way.flags);
}

static void take_step(bool may_disturb)
{
	static const struct {
		void (*take)(struct end *end);
		int weight;
	} steps[] = {
		{ step_send, 9 },
		{ step_receive, 9 },
		{ step_look, 3 },
		{ step_block, 2 },
		{ step_carrier, 1 },
		/* These disturb the connection. */
		{ step_shutdown, 1 },
		{ step_close, 1 },
		{ step_die, 2 },
		{ step_stop, 2 },
		{ step_fork, 1 },
		{ step_hand_over, 1 },
	};
	struct end *end = &script.ends[below(2)];
	int total = 0, pick;
	size_t i;

	if (!end->holder_count || end->is_blocked)
		end = end->peer;
	if (!end->holder_count || script.is_over)
		return;
	for (i = 0; i < COUNT(steps) && (may_disturb || steps[i].take != step_shutdown); i++)
		total += steps[i].weight;
	for (i = 0, pick = below(total); pick >= steps[i].weight; i++)
		pick -= steps[i].weight;
	end->party->puppet = end->holders[below(end->holder_count)];
	steps[i].take(end);
	collect(end->peer);
}

/* Rounds */

static void resume_all(struct end *end)
{
	for (int i = 0; !end->is_blocked && i < end->holder_count; i++) {
		end->party->puppet = end->holders[i];
		if (puppet_is_stopped(end->party->puppet))
			resume(end);
	}
}

/* Ends one end, and has the other read all that is left and then try to send. */
static void finish(void)
{
	struct end *survivor = &script.ends[below(2)];
	struct order receive = { DO_RECV, .size = UNREAD_MAX };

	if (!survivor->holder_count || survivor->peer->is_blocked)
		survivor = survivor->peer;
	for (struct end *end = survivor->peer; end->holder_count && !script.is_over;) {
		end->party->puppet = end->holders[0];
		(below(2) ? step_die : step_close)(end);
		collect(survivor);
	}
	resume_all(survivor);
	if (!survivor->holder_count || script.is_over || !begin_use(survivor))
		return;
	while (compare(survivor, receive).result > 0 && !script.is_over)
		continue;
	for (int i = 0; i < 2 && !script.is_over; i++) {
		step_look(survivor);
		step_send(survivor);
		step_receive(survivor);
	}
}

static void open_end(int which, const char *name, struct party *party, int reference)
{
	struct end *end = &script.ends[which];

	*end = (struct end){ name,
			     &script.ends[!which],
			     party,
			     .holders = { party->puppet },
			     .holder_count = 1,
			     .first = party->puppet,
			     .reference = reference,
			     .has_set = below(2) };
	set_int(reference, IPPROTO_TCP, TCP_NODELAY, 1);
	if (end->has_set) {
		note(end, "puts the socket in an epoll set");
		party_do(party, DO_WATCH, READ_EVENTS);
	}
}

/* Half of the rounds start on a lane. In the others, the move is part of the script. */
static void open_connections(void)
{
	bool starts_on_lane = below(2);
	bool have_met = below(2);
	struct pair reference;

	script.parties = start_parties();
	/* After the puppets have started, so that they do not inherit it. */
	reference = reference_pair();
	if (have_met) {
		struct parties earlier = connect_parties(script.parties);

		move_parties(&earlier);
		party_do(&earlier.client, DO_CLOSE, 0);
		party_do(&earlier.server, DO_CLOSE, 0);
	}
	script.parties = connect_parties(script.parties);
	open_end(0, "client", &script.parties.client, reference.client);
	open_end(1, "server", &script.parties.server, reference.server);
	note(script.ends, "%s the server before, and starts on %s", have_met ? "met" : "never met",
	     starts_on_lane ? "a lane" : "TCP, where both ask for a lane");
	if (starts_on_lane) {
		move_parties(&script.parties);
	} else if (api.lanes) {
		party_do(&script.parties.client, DO_ASK, api.lanes);
		party_do(&script.parties.server, DO_ASK, api.lanes);
	}
}

static void play_round(unsigned int seed)
{
	/* Neighbouring seeds would give rand_r similar first numbers. */
	script = (struct script){ .first_seed = seed, .seed = seed * 2654435761U };
	open_connections();
	for (int steps = below(OPEN_STEPS_MAX); steps; steps--)
		take_step(false);
	for (int steps = below(ENDING_STEPS); steps; steps--)
		take_step(true);
	finish();
	dismiss_parties(script.parties);
	for (size_t i = 0; i < COUNT(script.ends); i++)
		if (script.ends[i].holder_count)
			assert_ok(close(script.ends[i].reference));
}

TEST(random_endings_across_processes_give_what_tcp_gives)
{
	unsigned int rounds = test_setting("SIDELANE_TEST_ROUNDS", ROUNDS);
	unsigned int seed = test_setting("SIDELANE_TEST_SEED", 1);

	catch_signal(SIGPIPE, SA_RESTART);
	for (unsigned int round = 0; round < rounds; round++)
		play_round(seed + round);
	/* A few rounds may all happen to end during their move. */
	if (api.lanes && rounds >= ROUNDS)
		ck_assert_uint_ge(disturbed_on_lane, rounds / 4);
}
