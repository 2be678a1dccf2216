/*
 * Shows that a foreign peer holds the other end of the connection. The prover sends its program's
 * bytes in pieces whose sizes are drawn by lot, and the checker sees them arrive on its own socket.
 */
#include "local/challenge.h"
#include "core/pool.h"

#include <sys/random.h>

/* A stream counts as one-way once this much has been sent with nothing received. */
#define ONE_WAY_BYTES KIB(64)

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

static PER_PROCESS struct pool pool;

/*
 * Every tag covers the channel, so one that a third process has passed on is worth nothing. It also
 * covers the secret of the exchange, so only the process that passed that can make one.
 */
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
		uint8_t exchanged[TOKEN_SIZE];
	} whole = { local->peer->channel,
		    local->search.offer,
		    purpose,
		    local->lane.flow->accepted == is_ours,
		    { 0 },
		    { 0 },
		    { 0 } };

	memcpy(whole.exchanged, local->search.secret, TOKEN_SIZE);
	memcpy(whole.secret, secret, TOKEN_SIZE);
	memcpy(whole.subject, subject, size);
	key_tag(tag, &whole, sizeof(whole));
}

void challenge_make_nonce(const struct local *local, uint8_t round, uint8_t nonce[TOKEN_SIZE])
{
	make_tag(local, FOR_NONCE, true, local->challenge->salt, &round, sizeof(round), nonce);
}

/* The prover cannot choose the size, for the nonce, and the checker cannot, for the seed. */
uint8_t challenge_draw_size(const struct local *local, bool is_ours, const uint8_t seed[TOKEN_SIZE],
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

void challenge_make_position(const struct local *local, bool is_ours, uint64_t bytes,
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
		challenge_make_nonce(local, round, tag);
		explains &= challenge->seen.sizes[round] ==
			    challenge_draw_size(local, false, seed, tag, round,
						challenge->seen.bits[round]);
	}
	return explains;
}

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

	if (bits_wanted(&challenge->seen) && !rounds_check(local))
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
	/* NOLINTNEXTLINE(clang-analyzer-core.NonNullParamChecker): the lane is linked. */
	memcpy(salt, local->in.slot->notes.salt, TOKEN_SIZE);
	make_pledge(local, false, salt, pledge);
	return key_same_tag(pledge, challenge->pledge);
}

enum challenge_result challenge_step(struct local *local)
{
	if (local->challenge->has_failed ||
	    (!local->challenge->claim_holds && !exchange_claims(local)))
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
