/*
 * The rounds of a challenge, in which the prover sends pieces and the checker looks at its socket
 * in lock step. They are the only part that waits for the peer.
 */
#include "local/challenge.h"

#include <netinet/tcp.h>

/* Rounds begin only if the peer's window has room for this much. */
#define WINDOW_MIN KIB(1)
/* The true peer finds itself at another position only while bytes are on their way. */
#define MISPLACEMENTS_MAX 8U
/* Slow rounds may take one part in this many of the process's time. */
#define SLOW_SHARE 50
/* As a value of TCP_QUICKACK, it acknowledges now and goes on delaying afterwards. */
#define ACKNOWLEDGE_ONCE 2

/* Slow rounds move this on, and none begins while it is too far ahead of the clock. */
static PER_PROCESS _Atomic int64_t paid_until;

static void add_round(struct rounds *rounds, unsigned int bits, uint8_t size)
{
	rounds->bits[rounds->count] = (uint8_t)bits;
	rounds->sizes[rounds->count++] = size;
	rounds->total_bits += (uint8_t)bits;
}

static bool may_wait(int64_t now)
{
	return paid_until - now < SLOW_SHARE * CHALLENGE_BURST;
}

static void pay_for_wait(int64_t start)
{
	int64_t now = clock_now();

	if (now - start > CHALLENGE_USUAL_SPAN)
		paid_until =
			MAX(paid_until, now) + SLOW_SHARE * (now - start - CHALLENGE_USUAL_SPAN);
}

static void pass_turn(_Atomic uint32_t *turn, uint32_t value)
{
	atomic_store(turn, value);
	os_call(futex, turn, FUTEX_WAKE, 1);
}

/* Returns the turn once it is neither of the two values, or one of those at the deadline. */
static uint32_t await_turn(_Atomic uint32_t *turn, uint32_t one, uint32_t other, int64_t deadline)
{
	uint32_t value;

	while (((value = atomic_load(turn)) == one || value == other) && clock_now() < deadline) {
		struct timespec left = clock_until(deadline);

		os_call(futex, turn, FUTEX_WAIT, value, &left);
	}
	return value;
}

/* The prover. */

static bool is_proving(const struct local *local)
{
	return challenge_is_under_way(local) && !local->challenge->has_failed &&
	       local->lane.requested == RETURN_NONE && !(local->peer_state & SLOT_CONVINCED) &&
	       bits_wanted(&local->challenge->sent);
}

static bool may_ask(const struct local *local, int64_t now)
{
	return now >= local->challenge->rest_until && may_wait(now);
}

static unsigned int bits_for(const struct local *local, size_t size)
{
	unsigned int bits = bits_wanted(&local->challenge->sent);

	while (bits && size < 1U << bits)
		bits--;
	return bits;
}

static bool ask(struct local *local, unsigned int bits, int64_t deadline)
{
	_Atomic uint32_t *turn = &local->out.slot->turn;

	pass_turn(turn, TURN_ASKED + bits);
	return await_turn(turn, TURN_ASKED + bits, TURN_TAKEN, deadline) == TURN_ANSWERED;
}

/* Returns false if the peer has not taken the turn. */
static bool open_turn(struct local *local, int64_t start)
{
	_Atomic uint32_t *turn = &local->out.slot->turn;
	uint32_t asked = TURN_OPENED;

	atomic_store(turn, asked);
	/* A peer that is asking us cannot answer. */
	if (atomic_load(&local->in.slot->turn) != TURN_OPENED) {
		local_summon_peer(local);
		if (await_turn(turn, asked, asked, start + CHALLENGE_TAKE_SPAN) == asked)
			local->challenge->rest_until = clock_now() + CHALLENGE_REST;
	}
	return !atomic_compare_exchange_strong(turn, &asked, TURN_IDLE);
}

/*
 * Whether our socket has had just the bytes that the peer has sent. Another connection with the
 * same first bytes seldom has, so this spares our true peer a message in pieces.
 */
static bool is_in_step(const struct local *local)
{
	uint8_t position[TOKEN_SIZE];

	challenge_make_position(local, false, flow_arrivals(local->lane.flow).bytes, position);
	return key_same_tag(position, local->in.slot->notes.position);
}

/* The kernel's pacing, as under BBR, can hold a segment back for a moment. */
static void transmit(const struct flow *flow, int64_t deadline)
{
	struct naps naps = { .deadline = deadline };

	flow_push(flow);
	while (flow_unsent(flow) && os_nap(&naps))
		continue;
}

/* The kernel gives an error only once, and the program must get it, if need be at its next call. */
static ssize_t keep_error(struct flow *flow, ssize_t rc)
{
	if (rc < 0 && rc != -EAGAIN && rc != -EPIPE && rc != -EFAULT)
		flow->error = (int)-rc;
	return rc;
}

/* Returns false if the peer has failed. */
static bool send_pieces(struct local *local, struct cursor *from, int64_t deadline)
{
	struct challenge *challenge = local->challenge;
	struct flow *flow = local->lane.flow;
	/* If the bits followed from what is really left, they would tell of the last piece. */
	size_t budget = from->left;
	unsigned int bits = bits_for(local, budget);

	if (await_turn(&local->out.slot->turn, TURN_TAKEN, TURN_TAKEN, deadline) != TURN_ANSWERED)
		return false;
	if (!is_in_step(local))
		return ++challenge->misplacements < MISPLACEMENTS_MAX;
	if (!ask(local, bits, deadline))
		return false;
	while (bits) {
		uint8_t size = challenge_draw_size(local, true, challenge->seed,
						   local->in.slot->notes.nonce,
						   challenge->sent.count, bits);

		if (keep_error(flow, flow_send_at_most(flow, from, size + 1U, 0)) != size + 1)
			return false;
		transmit(flow, deadline);
		add_round(&challenge->sent, bits, size);
		budget -= 1U << bits;
		bits = bits_for(local, budget);
		if (!ask(local, bits, deadline))
			return false;
	}
	return true;
}

static bool has_window(const struct local *local)
{
	return flow_open_window(local->lane.flow) >= WINDOW_MIN;
}

ssize_t rounds_send(struct local *local, struct cursor *from, int flags)
{
	struct flow *flow = local->lane.flow;
	int64_t start = is_proving(local) && bits_for(local, from->left) ? clock_now() : 0;
	size_t wanted = from->left;
	ssize_t rc;

	if (!start || !may_ask(local, start) || !has_window(local))
		return flow_send(flow, from, flags);
	if (!open_turn(local, start)) {
		pay_for_wait(start);
		return flow_send(flow, from, flags);
	}
	local->challenge->has_failed = !send_pieces(local, from, start + CHALLENGE_SPAN);
	pay_for_wait(start);
	rc = from->left && !flow->error ? keep_error(flow, flow_send(flow, from, flags)) : 0;
	/* The checker goes on hiding a small message until all of it has left. */
	transmit(flow, from->left || wanted > WINDOW_MIN ? 0 : start + CHALLENGE_SPAN);
	pass_turn(&local->out.slot->turn, TURN_IDLE);
	if (from->left < wanted)
		return (ssize_t)(wanted - from->left);
	return flow->error ? -flow_take_error(flow) : rc;
}

bool rounds_want_drain(const struct local *local)
{
	return is_proving(local) && !local_is_holding(local) && may_ask(local, clock_now()) &&
	       !has_window(local);
}

void rounds_tick(struct local *local, int64_t now)
{
	struct challenge *challenge = local->challenge;
	bool is_blocked = local_is_holding(local) && !has_window(local);
	size_t unsent = is_blocked ? flow_unsent(local->lane.flow) : 0;

	if (is_blocked && unsent != challenge->unsent)
		local->hold_until = now + DRAIN_SPAN;
	challenge->unsent = unsent;
	local->try_at = now + DRAIN_CHECK;
	if (is_blocked && now < local->hold_until)
		return;
	if (is_blocked)
		challenge->rest_until = now + STALL_SPAN;
	local->lane.changed |= local_is_holding(local);
	local->hold_until = local->try_at = NEVER;
}

/* The checker. */

/*
 * Whether one segment has come since the last look, which it then counts as a round. Its size is
 * judged only at the end, so that a stranger learns nothing of it from a failure.
 */
static bool note_piece(struct local *local, struct arrivals before, struct arrivals now,
		       unsigned int bits)
{
	uint64_t size = now.bytes - before.bytes - 1;

	if (now.segments - before.segments != 1 || size > UINT8_MAX)
		return false;
	add_round(&local->challenge->seen, bits, (uint8_t)size);
	return true;
}

/*
 * Answers the prover until its whole send has come, and returns false if a round has failed. The
 * socket stays locked meanwhile, since many programs count on a small message arriving whole.
 */
static bool answer_rounds(struct local *local, int64_t deadline)
{
	struct challenge *challenge = local->challenge;
	struct challenge_notes *notes = &local->out.slot->notes;
	const struct flow *flow = local->lane.flow;
	_Atomic uint32_t *turn = &local->in.slot->turn;
	struct arrivals before = { 0 };
	uint32_t asked = TURN_ASKED;
	unsigned int bits = 0;

	if (!challenge->seen.count)
		memcpy(challenge->commitment, local->in.slot->notes.commitment, TOKEN_SIZE);
	challenge_make_position(local, true, flow->sent.bytes - flow_unsent(flow), notes->position);
	while (asked >= TURN_ASKED && clock_now() < deadline) {
		struct arrivals now = flow_arrivals(flow);

		if ((bits && !note_piece(local, before, now, bits)) ||
		    asked - TURN_ASKED > bits_wanted(&challenge->seen))
			return false;
		before = now;
		bits = asked - TURN_ASKED;
		/* Many small pieces would fill the prover's congestion window. */
		os_set_int(flow->fd, IPPROTO_TCP, TCP_QUICKACK, ACKNOWLEDGE_ONCE);
		if (bits)
			challenge_make_nonce(local, challenge->seen.count, notes->nonce);
		pass_turn(turn, TURN_ANSWERED);
		asked = await_turn(turn, TURN_ANSWERED, TURN_ANSWERED, deadline);
	}
	return !bits;
}

bool rounds_check(struct local *local)
{
	_Atomic uint32_t *turn = &local->in.slot->turn;
	struct challenge *challenge = local->challenge;
	uint8_t before = challenge->seen.count;
	uint32_t asked = TURN_OPENED;
	int64_t start = atomic_load(turn) == asked ? clock_now() : 0;
	bool is_sound;

	if (!start || !may_wait(start) || !atomic_compare_exchange_strong(turn, &asked, TURN_TAKEN))
		return true;
	is_sound = answer_rounds(local, start + CHALLENGE_SPAN) &&
		   (challenge->seen.count > before || ++challenge->empty_turns < MISPLACEMENTS_MAX);
	if (!is_sound) {
		/* This ends the prover's wait, and it then sends the rest at once. */
		pass_turn(turn, TURN_FAILED);
		await_turn(turn, TURN_FAILED, TURN_FAILED, start + CHALLENGE_SPAN);
	}
	pay_for_wait(start);
	local->lane.tcp_news = true;
	return is_sound;
}
