/*
 * Shows that a foreign peer holds the other end of the connection. The prover sends its program's
 * bytes in pieces whose sizes are drawn by lot, and the checker sees them arrive on its own socket.
 * docs/one-host.md has the rules.
 */
#include "core/pool.h"
#include "local/internal.h"
#include "peer/key.h"

#include <netinet/tcp.h>
#include <sys/random.h>

#define PROOF_BITS 40U
#define ROUND_BITS_MAX 8U
/* Rounds begin only if the peer's window has room for this much. */
#define WINDOW_MIN KIB(1)
/* The true peer finds itself at another position only while bytes are on their way. */
#define MISPLACEMENTS_MAX 8U
/* A stream counts as one-way once this much has been sent with nothing received. */
#define ONE_WAY_BYTES KIB(64)
/* Slow rounds may take one part in this many of the process's time. */
#define SLOW_SHARE 50
/* As a value of TCP_QUICKACK, it acknowledges now and goes on delaying afterwards. */
#define ACKNOWLEDGE_ONCE 2

_Static_assert(CHALLENGE_WORD == TOKEN_SIZE && FLOW_HEAD == TOKEN_SIZE,
	       "a tag, a secret and a head have one size");

enum purpose {
	FOR_CLAIM = 1,
	FOR_COMMITMENT,
	FOR_POSITION,
	FOR_NONCE,
	FOR_SIZE,
	FOR_PLEDGE,
};

/* The pieces of one direction. A size is stored less one. */
struct rounds {
	uint8_t count;
	uint8_t total_bits;
	uint8_t bits[PROOF_BITS];
	uint8_t sizes[PROOF_BITS];
};

struct challenge {
	uint8_t seed[TOKEN_SIZE];
	uint8_t salt[TOKEN_SIZE];
	/* The peer's, each copied before we show what it must not depend on. */
	uint8_t commitment[TOKEN_SIZE];
	uint8_t pledge[TOKEN_SIZE];
	struct rounds sent;
	struct rounds seen;
	bool takes_pledges;    /* in place of the peer's own pieces, on a one-way stream */
	uint8_t head_sizes[2]; /* by whether the sender accepted; the peer's is a least at first */
	uint8_t misplacements;
	uint8_t empty_turns; /* of the peer's, which had no round */
	bool claim_holds;    /* the peer's */
	size_t unsent;	     /* by the kernel, at the last tick */
	int64_t rest_until;  /* no round begins before this */
	uint64_t received;   /* flow.received, as last seen */
	uint64_t quiet_from; /* flow.sent, when that last changed */
};

static PER_PROCESS struct pool pool;
/* Slow rounds move this on, and none begins while it is too far ahead of the clock. */
static PER_PROCESS _Atomic int64_t paid_until;

/* Every tag covers the channel, so one that a third process has passed on is worth nothing. */
static void make_tag(const struct local *local, enum purpose purpose, bool is_ours,
		     const uint8_t secret[TOKEN_SIZE], const void *subject, size_t size,
		     uint8_t tag[TOKEN_SIZE])
{
	struct {
		uint64_t channel;
		uint64_t offer;
		uint32_t purpose;
		uint32_t by_acceptor;
		uint8_t secret[TOKEN_SIZE];
		uint8_t subject[PROOF_BITS];
	} whole = { local->peer->channel,
		    local->search.offer,
		    purpose,
		    local->lane.flow->accepted == is_ours,
		    { 0 },
		    { 0 } };

	memcpy(whole.secret, secret, TOKEN_SIZE);
	memcpy(whole.subject, subject, size);
	key_tag(tag, &whole, sizeof(whole));
}

static void make_nonce(const struct local *local, uint8_t round, uint8_t nonce[TOKEN_SIZE])
{
	make_tag(local, FOR_NONCE, true, local->challenge->salt, &round, sizeof(round), nonce);
}

/* The prover cannot choose the size, for the nonce, and the checker cannot, for the seed. */
static uint8_t draw_size(const struct local *local, bool is_ours, const uint8_t seed[TOKEN_SIZE],
			 const uint8_t nonce[TOKEN_SIZE], uint8_t round, unsigned int bits)
{
	uint8_t subject[TOKEN_SIZE + 1] = { [TOKEN_SIZE] = round };
	uint8_t tag[TOKEN_SIZE];

	memcpy(subject, nonce, TOKEN_SIZE);
	make_tag(local, FOR_SIZE, is_ours, seed, subject, sizeof(subject), tag);
	return (uint8_t)(tag[0] % (1U << bits));
}

static void make_claim(const struct local *local, bool is_ours, uint8_t claim[TOKEN_SIZE])
{
	const struct flow *flow = local->lane.flow;
	const uint8_t *sizes = local->challenge->head_sizes;
	uint8_t heads[2][FLOW_HEAD] = { { 0 } };

	memcpy(heads[flow->accepted], flow->sent.head, sizes[flow->accepted]);
	memcpy(heads[!flow->accepted], flow->received.head, sizes[!flow->accepted]);
	make_tag(local, FOR_CLAIM, is_ours, heads[0], heads[1], FLOW_HEAD, claim);
}

static void make_position(const struct local *local, bool is_ours, uint64_t bytes,
			  uint8_t tag[TOKEN_SIZE])
{
	make_tag(local, FOR_POSITION, is_ours, (const uint8_t[TOKEN_SIZE]){ 0 }, &bytes,
		 sizeof(bytes), tag);
}

static void make_pledge(const struct local *local, bool is_ours, const uint8_t salt[TOKEN_SIZE],
			uint8_t pledge[TOKEN_SIZE])
{
	const struct rounds *rounds = is_ours ? &local->challenge->seen : &local->challenge->sent;

	make_tag(local, FOR_PLEDGE, is_ours, salt, rounds->sizes, sizeof(rounds->sizes), pledge);
}

static void add_round(struct rounds *rounds, unsigned int bits, uint8_t size)
{
	rounds->bits[rounds->count] = (uint8_t)bits;
	rounds->sizes[rounds->count++] = size;
	rounds->total_bits += (uint8_t)bits;
}

static unsigned int bits_wanted(const struct rounds *rounds)
{
	return MIN(PROOF_BITS - rounds->total_bits, ROUND_BITS_MAX);
}

bool challenge_open(struct local *local, bool takes_pledges)
{
	const struct flow *flow = local->lane.flow;
	struct challenge *challenge = pool_take(&pool, sizeof(*challenge));

	local->challenge = challenge;
	if (!challenge)
		return false;
	*challenge = (struct challenge){ .takes_pledges = takes_pledges,
					 .received = flow->received.bytes,
					 .quiet_from = flow->sent.bytes };
	if (os_call(getrandom, challenge->seed, TOKEN_SIZE, GRND_NONBLOCK) != TOKEN_SIZE ||
	    os_call(getrandom, challenge->salt, TOKEN_SIZE, GRND_NONBLOCK) != TOKEN_SIZE)
		return false;
	challenge->head_sizes[flow->accepted] = (uint8_t)MIN(flow->sent.bytes, FLOW_HEAD);
	challenge->head_sizes[!flow->accepted] = (uint8_t)MIN(flow->received.bytes, FLOW_HEAD);
	local->out.slot->notes.head_size = challenge->head_sizes[flow->accepted];
	make_tag(local, FOR_COMMITMENT, true, challenge->seed, "", 0,
		 local->out.slot->notes.commitment);
	return true;
}

void challenge_close(struct local *local)
{
	if (local->challenge)
		pool_give(&pool, local->challenge);
	local->challenge = NULL;
}

bool challenge_is_under_way(const struct local *local)
{
	return local->challenge && local->challenge->claim_holds;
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
	return challenge_is_under_way(local) && local->lane.requested == RETURN_NONE &&
	       !(local->peer_state & SLOT_CONVINCED) && bits_wanted(&local->challenge->sent);
}

static bool may_ask(const struct local *local, int64_t now)
{
	return now >= local->challenge->rest_until && may_wait(now);
}

static unsigned int bits_for(const struct local *local, size_t size)
{
	return size ? MIN((unsigned int)__builtin_ctz(
				  round_down_pow2((uint32_t)MIN(size, UINT8_MAX + 1U))),
			  bits_wanted(&local->challenge->sent))
		    : 0;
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

	make_position(local, false, flow_arrivals(local->lane.flow).bytes, position);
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

/* Returns false if the peer has failed. */
static bool send_pieces(struct local *local, struct cursor *from, int64_t deadline)
{
	struct challenge *challenge = local->challenge;
	struct flow *flow = local->lane.flow;
	/* It does not follow the sizes, since each round's bits would then tell of the last piece.
	 */
	size_t budget = from->left;
	unsigned int bits = bits_for(local, budget);

	if (await_turn(&local->out.slot->turn, TURN_TAKEN, TURN_TAKEN, deadline) != TURN_ANSWERED)
		return false;
	if (!is_in_step(local))
		return ++challenge->misplacements < MISPLACEMENTS_MAX;
	if (!ask(local, bits, deadline))
		return false;
	while (bits) {
		uint8_t size = draw_size(local, true, challenge->seed, local->in.slot->notes.nonce,
					 challenge->sent.count, bits);
		ssize_t sent = flow_send_at_most(flow, from, size + 1U, 0);

		/* The kernel gives an error only once, and it is the program's. */
		if (sent < 0 && sent != -EAGAIN && sent != -EPIPE && sent != -EFAULT)
			flow->error = (int)-sent;
		if (sent != size + 1)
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

ssize_t challenge_send(struct local *local, struct cursor *from, int flags)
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
	if (!send_pieces(local, from, start + CHALLENGE_SPAN))
		local_request_return(local, RETURN_ORDERLY, REASON_PROOF);
	pay_for_wait(start);
	if (flow->error)
		rc = from->left < wanted ? 0 : -flow_take_error(flow);
	else
		rc = from->left ? flow_send(flow, from, flags) : 0;
	if (rc < 0 && rc != -EAGAIN && rc != -EPIPE && rc != -EFAULT && from->left < wanted)
		flow->error = (int)-rc;
	transmit(flow, from->left || wanted > WINDOW_MIN ? 0 : start + CHALLENGE_SPAN);
	pass_turn(&local->out.slot->turn, TURN_IDLE);
	return from->left < wanted ? (ssize_t)(wanted - from->left) : rc;
}

bool challenge_wants_to_drain(const struct local *local)
{
	return is_proving(local) && !local_is_holding(local) && may_ask(local, clock_now()) &&
	       !has_window(local);
}

void challenge_tick(struct local *local, int64_t now)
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
	make_position(local, true, flow->sent.bytes - flow_unsent(flow), notes->position);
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
			make_nonce(local, challenge->seen.count, notes->nonce);
		pass_turn(turn, TURN_ANSWERED);
		asked = await_turn(turn, TURN_ANSWERED, TURN_ANSWERED, deadline);
	}
	return !bits;
}

static bool check_rounds(struct local *local)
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

static bool seed_explains_sizes(const struct local *local)
{
	const struct challenge *challenge = local->challenge;
	uint8_t seed[TOKEN_SIZE];
	uint8_t tag[TOKEN_SIZE];
	bool explains;

	memcpy(seed, local->in.slot->notes.seed, TOKEN_SIZE);
	make_tag(local, FOR_COMMITMENT, false, seed, "", 0, tag);
	explains = key_same_tag(tag, challenge->commitment);
	for (uint8_t round = 0; round < challenge->seen.count; round++) {
		make_nonce(local, round, tag);
		explains &= challenge->seen.sizes[round] ==
			    draw_size(local, false, seed, tag, round, challenge->seen.bits[round]);
	}
	return explains;
}

/* Both ends. */

static void tell(struct local *local, uint32_t flag)
{
	local_say(local, flag, 0);
	local->owes_summons = true;
}

/*
 * A claim is no proof, since the first bytes may be easy to guess. It keeps other strangers from
 * making us split our sends. The end that connected shows its claim second, because any local user
 * can get it to dial, and could test guesses against that. Returns false if the peer's is wrong.
 */
static bool exchange_claims(struct local *local)
{
	struct challenge *challenge = local->challenge;
	const struct flow *flow = local->lane.flow;
	uint8_t claim[TOKEN_SIZE];

	if (!(local->state & SLOT_CLAIMED)) {
		uint32_t size = local->in.slot->notes.head_size;

		if (size < challenge->head_sizes[!flow->accepted] || size > FLOW_HEAD)
			return false;
		challenge->head_sizes[!flow->accepted] = (uint8_t)size;
		if (flow->received.bytes < size)
			return true;
	}
	if (local->peer_state & SLOT_CLAIMED) {
		make_claim(local, false, claim);
		if (!key_same_tag(claim, local->in.slot->notes.claim))
			return false;
		challenge->claim_holds = true;
	}
	if (!(local->state & SLOT_CLAIMED) && (flow->accepted || challenge->claim_holds)) {
		make_claim(local, true, local->out.slot->notes.claim);
		tell(local, SLOT_CLAIMED);
	}
	return true;
}

static void show_seed(struct local *local)
{
	struct challenge *challenge = local->challenge;

	if ((local->state & SLOT_SEED_SHOWN) || !(local->peer_state & SLOT_PLEDGED) ||
	    bits_wanted(&challenge->sent))
		return;
	memcpy(challenge->pledge, local->in.slot->notes.pledge, TOKEN_SIZE);
	memcpy(local->out.slot->notes.seed, challenge->seed, TOKEN_SIZE);
	tell(local, SLOT_SEED_SHOWN);
}

/* Returns false if the peer has failed. */
static bool check_peer(struct local *local)
{
	struct challenge *challenge = local->challenge;
	struct challenge_notes *notes = &local->out.slot->notes;

	if (bits_wanted(&challenge->seen) && !check_rounds(local))
		return false;
	if (bits_wanted(&challenge->seen))
		return true;
	if (!(local->state & SLOT_PLEDGED)) {
		make_pledge(local, true, challenge->salt, notes->pledge);
		tell(local, SLOT_PLEDGED);
		return true;
	}
	if (!(local->peer_state & SLOT_SEED_SHOWN))
		return true;
	if (!seed_explains_sizes(local))
		return false;
	memcpy(notes->salt, challenge->salt, TOKEN_SIZE);
	tell(local, SLOT_SALT_SHOWN);
	return true;
}

/*
 * The receiver of a one-way stream has no bytes to prove itself with, so its pledge must do. That
 * is weaker, since a process that can watch the connection's counters learns the sizes too.
 */
static bool pledge_suffices(struct local *local)
{
	struct challenge *challenge = local->challenge;
	const struct flow *flow = local->lane.flow;
	uint8_t salt[TOKEN_SIZE];
	uint8_t pledge[TOKEN_SIZE];

	if (challenge->received != flow->received.bytes) {
		challenge->received = flow->received.bytes;
		challenge->quiet_from = flow->sent.bytes;
	}
	if (!challenge->takes_pledges || flow->sent.bytes - challenge->quiet_from < ONE_WAY_BYTES ||
	    !(local->state & SLOT_SEED_SHOWN) || !(local->peer_state & SLOT_SALT_SHOWN))
		return false;
	memcpy(salt, local->in.slot->notes.salt, TOKEN_SIZE);
	make_pledge(local, false, salt, pledge);
	return key_same_tag(pledge, challenge->pledge);
}

enum challenge_result challenge_step(struct local *local)
{
	if (!local->challenge->claim_holds && !exchange_claims(local))
		return CHALLENGE_FAILED;
	if (!local->challenge->claim_holds)
		return CHALLENGE_OPEN;
	if (!(local->peer_state & SLOT_CONVINCED))
		show_seed(local);
	if (local->phase != LOCAL_PROVING)
		return CHALLENGE_OPEN;
	if (!check_peer(local))
		return CHALLENGE_FAILED;
	if (local->state & SLOT_SALT_SHOWN)
		return CHALLENGE_PASSED;
	return pledge_suffices(local) ? CHALLENGE_PLEDGED : CHALLENGE_OPEN;
}
