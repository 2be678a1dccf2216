/* Finds the other end of the connection among the peers, and links the two slots. */
#include "local/internal.h"
#include "peer/key.h"

#include <string.h>

#ifndef SO_NETNS_COOKIE
#define SO_NETNS_COOKIE 71
#endif

/*
 * In eager mode, this much goes on TCP for each try. It wakes a reader that sleeps in the kernel.
 */
#define ALLOWANCE KIB(32)
/* The pause between tries has reached its longest after this many. */
#define DOUBLINGS_MAX 16
/* The program's calls look among the known peers this often after each try. A few should do. */
#define LOOKS_PER_TRY 64

static struct flow *flow_of(const struct local *local)
{
	return local->lane.flow;
}

/*
 * Only one established connection can have these addresses. Each end checks that its own socket is
 * established after it has seen the other's word, so neither can mean an earlier one.
 */
static enum reason check_socket(struct local *local)
{
	struct flow *flow = flow_of(local);
	socklen_t size = sizeof(local->search.name.network);

	if (flow_state(flow) != TCP_ESTABLISHED)
		return REASON_HALF_CLOSED;
	if (!local->search.token)
		os_getsockopt(flow->fd, SOL_SOCKET, SO_NETNS_COOKIE, local->search.name.network,
			      &size);
	return flow_match_counts(flow) == FLOW_DIFFERS ? REASON_UNSEEN : REASON_NONE;
}

static void drop_slot(struct local *local)
{
	challenge_close(local);
	local->out.slot->released = true;
	arena_retire_slot(&local->peer->arena, local_slot_number(local));
	peer_release(local->peer);
	local->peer = NULL;
}

/* Sets local->peer if it succeeds, and otherwise lets go of the peer. */
static enum reason take_slot(struct local *local, struct peer *peer, bool makes_sense)
{
	enum reason reason;
	int slot;

	if (!makes_sense || (!peer->channel && !trust_is_plausible(local, peer))) {
		offer_distrust(&local->search, peer);
		peer_release(peer);
		return REASON_NONE;
	}
	reason = check_socket(local);
	slot = reason ? -1 : arena_take_slot(&peer->arena, local->owner);
	if (slot < 0) {
		peer_release(peer);
		if (reason)
			return reason;
		flow_explain(flow_of(local), REASON_RESOURCES, REASON_MEMORY,
			     "no room for another lane");
		return REASON_RESOURCES;
	}
	local->peer = peer;
	writer_open(&local->out, &peer->arena, &peer->arena.ours.slots[slot]);
	if (!peer->channel || trust_open_challenge(local))
		return REASON_NONE;
	drop_slot(local);
	return REASON_RESOURCES;
}

static void stop_looking(struct local *local)
{
	if (local->has_offered)
		offer_withdraw(&local->search);
	if (local->introduction)
		introduction_end(local->introduction);
	local->has_offered = local->has_dialled_past_nat = false;
	local->introduction = NULL;
}

static void link_with(struct local *local, uint32_t slot)
{
	struct flow *flow = flow_of(local);

	reader_open(&local->in, &local->peer->arena, &local->peer->arena.theirs.slots[slot]);
	stop_looking(local);
	local->phase = LOCAL_PROVING;
	local->linked_at = clock_now();
	/* A challenge needs the programs to send, which they may do seldom. */
	local->deadline = local->linked_at + (local->challenge ? LISTEN_SPAN : MEET_SPAN);
	local->doublings = 0;
	local->try_at = local_is_holding(local) ? local->linked_at + REDIAL_FIRST : NEVER;
	flow->attempts += !local->insists;
	flow->carrier = SIDELANE_SHM;
	if (flow->is_marked || flow->is_lent)
		peer_mark_left(flow->fd, false);
	flow->is_marked = false;
}

/* For the end that connected. */
static enum reason seek_answer(struct local *local)
{
	uint64_t offer = local->search.offer;
	struct slot_name name;
	struct slot *theirs;
	enum reason reason;
	uint32_t answer;
	struct peer *peer = offer_post(&local->search, local->owner, local->insists, &answer);

	local->has_offered = true;
	if (!peer)
		return REASON_NONE;
	reason = take_slot(local, peer, answer < peer->arena.plan.slots);
	if (!local->peer)
		return reason;
	theirs = &peer->arena.theirs.slots[answer];
	memcpy(&name, &theirs->name, sizeof(name));
	if (!memcmp(&name, &local->search.name, sizeof(name)) &&
	    atomic_compare_exchange_strong(&theirs->partner, &offer,
					   offer + local_slot_number(local) + 1)) {
		link_with(local, answer);
		local->owes_summons = local->insists || !peer->is_trusted;
	} else {
		offer_distrust(&local->search, peer);
		drop_slot(local);
	}
	return REASON_NONE;
}

/* Returns whether the end that connected has taken up our answer. */
static bool follow_answer(struct local *local, bool gives_up)
{
	uint64_t partner = local->search.offer;

	if (!gives_up)
		partner = atomic_load(&local->out.slot->partner);
	else if (atomic_compare_exchange_strong(&local->out.slot->partner, &partner, 0))
		partner = 0;
	if (OFFER_SLOT(partner) && OFFER_SLOT(partner) <= local->peer->arena.plan.slots)
		link_with(local, OFFER_SLOT(partner) - 1);
	else if (partner != local->search.offer)
		drop_slot(local);
	return local_is_linked(local);
}

/* For the end that accepted. */
static enum reason seek_offer(struct local *local)
{
	struct peer *peer = local->peer;
	enum reason reason;

	if (peer) {
		if (!follow_answer(local, peer->gone) && local->peer)
			offer_answer(&local->search, peer, local_slot_number(local), false);
		return REASON_NONE;
	}
	peer = offer_find(&local->search);
	if (!peer)
		return REASON_NONE;
	reason = take_slot(local, peer, true);
	if (!local->peer)
		return reason;
	local->out.slot->name = local->search.name;
	local->out.slot->partner = local->search.offer;
	offer_answer(&local->search, peer, local_slot_number(local), local->insists);
	return REASON_NONE;
}

static void aim(struct local *local, const struct found *found)
{
	stop_looking(local);
	search_aim(&local->search, found);
	local->in_directory = found->in_directory;
	local->deadline = clock_now() + MEET_SPAN;
	local->lane.changed |= local_is_holding(local);
	local->hold_until = NEVER;
}

/* An end without a key has always given the reason `proof` for a peer that has one. */
static enum reason name_wrong_key(struct local *local)
{
	return key_is_set() ? REASON_KEY
			    : flow_detail(flow_of(local), REASON_PROOF, "only the peer has a key");
}

static enum reason follow_introduction(struct local *local)
{
	unsigned int refusals = 0;
	struct found found;
	enum reason result = introduction_result(local->introduction, &found, &refusals);

	for (; refusals && result != REASON_KEY; refusals--)
		flow_note_refusal(flow_of(local));
	flow_of(local)->refused += refusals;
	if (result == REASON_SEEKING)
		return REASON_NONE;
	introduction_end(local->introduction);
	local->introduction = NULL;
	local->has_dialled_past_nat = false;
	flow_of(local)->has_met |= result == REASON_NONE;
	if (result == REASON_NONE && flow_of(local)->only_greets)
		return REASON_OFF;
	if (result == REASON_NONE && found.is_foreign && !local->peer)
		aim(local, &found);
	/* The other end's entry may be there too, so the search goes straight on to the next. */
	if (found.is_stranger && (result == REASON_PROOF || result == REASON_NO_ANSWER)) {
		if (result == REASON_PROOF)
			directory_rule_out(&local->dials);
		local->try_at = MIN(local->try_at, clock_now() + REDIAL_FIRST);
		return REASON_NONE;
	}
	/* The other end has just come, and will have made its offer by the next try. */
	if (result == REASON_NONE) {
		local->doublings = local->looks = 0;
		local->try_at = clock_now() + REDIAL_FIRST;
	}
	if (result == REASON_KEY)
		return name_wrong_key(local);
	return result == REASON_NO_PEER ? REASON_NONE : result;
}

/* Returns false if there is nothing to do in the directory now. */
static bool prepare_for_directory(struct local *local, struct wanted *wanted)
{
	struct flow *flow = flow_of(local);

	if (!directory_exists())
		return false;
	wanted->hints = flow_hints(flow);
	if (!wanted->hints.has_stamp && !key_is_set()) {
		if (!flow->is_near)
			flow_explain(flow, REASON_NO_PEER, REASON_NO_TIMESTAMP, NULL);
		return false;
	}
	if (flow->insight.shown != REASON_NO_NETLINK)
		flow_detail(flow, REASON_NO_PEER, "not in the shared directory");
	if (!flow->accepted)
		wanted->entry = directory_choose(&wanted->hints, &local->dials);
	return flow->accepted || wanted->entry;
}

static struct introduction *introduce(struct local *local, enum venue venue, enum effort effort)
{
	struct flow *flow = flow_of(local);
	struct wanted wanted = { .local = flow->local,
				 .remote = flow->remote,
				 .accepted = flow->accepted,
				 .venue = venue };
	struct introduction *introduction;
	enum reason obstacle;

	if (venue == VENUE_DIRECTORY && !prepare_for_directory(local, &wanted))
		return NULL;
	introduction = introduction_begin(local->owner, &wanted, effort, &obstacle);
	/* The search goes on, but if it finds nobody, that is not the peer's doing. */
	if (obstacle)
		flow_explain(flow, REASON_NO_PEER, obstacle,
			     obstacle == REASON_NO_DIRECTORY ? "it is full or not writable" : NULL);
	return introduction;
}

static void seek_introduction(struct local *local)
{
	const struct flow *flow = flow_of(local);
	enum effort effort = flow_peer_seems_plain(flow) ? EFFORT_HALF : EFFORT_FULL;

	if (local->introduction || local->peer || local->search.token)
		return;
	if (flow->is_near)
		local->introduction = introduce(local, VENUE_BOTH_ADDRESSES, effort);
	else if (flow->accepted)
		local->introduction =
			introduce(local,
				  peer_has_our_address(&flow->remote) ? VENUE_CLIENTS_ADDRESS
								      : VENUE_DIRECTORY,
				  effort);
}

/* The client cannot tell where NAT has taken its connection, so it tries each venue. */
static void dial_past_nat(struct local *local)
{
	struct introduction *dialled;

	if (flow_of(local)->accepted || local->search.token || local->has_dialled_past_nat)
		return;
	dialled = introduce(local, VENUE_CLIENTS_ADDRESS, EFFORT_DIAL);
	if (!dialled)
		dialled = introduce(local, VENUE_DIRECTORY, EFFORT_DIAL);
	if (!dialled)
		return;
	if (local->introduction)
		introduction_end(local->introduction);
	local->introduction = dialled;
	local->has_dialled_past_nat = true;
}

static bool has_candidates(const struct local *local)
{
	return local->search.token || (flow_of(local)->is_near && !flow_of(local)->only_greets &&
				       search_has_candidates(local->search.port));
}

enum reason search_step(struct local *local)
{
	enum reason reason = local->introduction ? follow_introduction(local) : REASON_NONE;

	if (!reason && (local->peer || has_candidates(local))) {
		if (local->insists && local->looks < LOOKS_PER_TRY)
			local->looks++;
		reason = flow_of(local)->accepted ? seek_offer(local) : seek_answer(local);
	}
	if (!reason && !local->insists && !local_is_linked(local) &&
	    flow_has_glanced_enough(flow_of(local)))
		reason = REASON_SHORT;
	return reason;
}

static int64_t pause_between_tries(const struct local *local)
{
	return MIN(REDIAL_FIRST << local->doublings, INTRODUCE_MAX);
}

static bool is_seeking_alone(const struct local *local)
{
	return local->phase == LOCAL_SEEKING && local->insists && !local->peer;
}

bool local_is_left_to_service(const struct local *local)
{
	return is_seeking_alone(local) && !local->lane.requested &&
	       (local->looks >= LOOKS_PER_TRY || !has_candidates(local));
}

void local_insist(struct local *local)
{
	int64_t now = clock_now();

	local->insists = true;
	local->deadline = now + LISTEN_SPAN;
	/* Each try is a timer and a dial. In a crowd, other connections will introduce the peer. */
	local->doublings =
		!flow_of(local)->terms.eager && introductions_are_crowded() ? DOUBLINGS_MAX : 0;
	local->try_at = now + pause_between_tries(local);
	if (!has_candidates(local))
		seek_introduction(local);
	if (!flow_of(local)->is_near)
		dial_past_nat(local);
}

enum reason search_tick(struct local *local, int64_t now)
{
	if (now >= local->deadline) {
		if (challenge_is_under_way(local))
			flow_explain(flow_of(local), REASON_PROOF, REASON_FEW_BYTES, NULL);
		return local->phase == LOCAL_SEEKING ? REASON_NO_PEER : REASON_PROOF;
	}
	if (local->challenge && local_is_linked(local)) {
		rounds_tick(local, now);
		return REASON_NONE;
	}
	if (now >= local->hold_until) {
		local->hold_until = NEVER;
		local->lane.changed = true;
		if (!local_is_linked(local))
			flow_note_plain_peer(flow_of(local));
	}
	if (now < local->try_at)
		return REASON_NONE;
	/* Across namespaces only one end dials, so it does that more often. */
	local->doublings =
		(uint8_t)MIN(local->doublings + (flow_of(local)->is_near ? 2 : 1), DOUBLINGS_MAX);
	local->try_at = now + pause_between_tries(local);
	local->looks = 0;
	local->lane.changed |= !local->allowance;
	local->allowance = ALLOWANCE;
	if (local->phase != LOCAL_SEEKING) {
		local->try_at = local_is_holding(local) ? local->try_at : NEVER;
	} else if (local->introduction && local->try_at - now == INTRODUCE_MAX &&
		   introductions_are_crowded()) {
		flow_note_plain_peer(flow_of(local));
		stop_looking(local);
	} else {
		seek_introduction(local);
		dial_past_nat(local);
	}
	return REASON_NONE;
}

bool local_wants_to_hold(const struct local *local)
{
	const struct flow *flow = flow_of(local);

	if (local->challenge)
		return rounds_want_drain(local);
	return local->phase < LOCAL_RETURNING && local->tx == OUT_TCP && flow->is_near &&
	       !local->search.token && !local_is_holding(local) && flow_should_hold(flow);
}

void local_hold_first_bytes(struct local *local)
{
	if (!local->lane.waits.engaged || local->lane.waits.kernel_others ||
	    local->lane.requested != RETURN_NONE)
		return;
	local->hold_until = clock_now() + (local->challenge ? DRAIN_SPAN : LANE_HOLD_SPAN);
	local->try_at = MIN(local->try_at, clock_now() + REDIAL_FIRST);
	local->allowance = local->challenge ? 0 : ALLOWANCE;
}

enum reason search_end(struct local *local)
{
	enum reason refusal =
		local->introduction ? introduction_refusal(local->introduction) : REASON_NONE;

	if (is_seeking_alone(local) && !has_candidates(local) && !flow_of(local)->terms.eager)
		flow_note_plain_peer(flow_of(local));
	if (local->phase == LOCAL_SEEKING && local->peer && !follow_answer(local, true) &&
	    local->peer)
		drop_slot(local);
	challenge_close(local);
	stop_looking(local);
	local->try_at = local->hold_until = local->deadline = NEVER;
	return refusal ? name_wrong_key(local) : REASON_NONE;
}
