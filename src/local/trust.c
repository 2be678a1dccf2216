/* Checks that the peer with which a lane is linked holds the other end of the connection. */
#include "local/internal.h"

#include <sys/random.h>

bool trust_is_plausible(struct local *local, struct peer *peer)
{
	struct flow *flow = local->lane.flow;
	struct far_end far = { 0 };

	if (!peer_user_is_plausible(peer->user, &flow->local, &flow->remote, &far)) {
		flow_note_refusal(flow);
		return false;
	}
	local->far_inode = far.inode;
	/* Whoever gets our proof could pass it on, so only the far end's own user gets it first. */
	local->has_shown_proof = peer->trusts_us;
	local->shows_first = peer->is_trusted || far.owner == peer->user;
	return true;
}

/*
 * If the other socket is in this network namespace, its inode is a proof too. A pledge will do from
 * root, the owner of either socket, and whoever the operator has given the directory.
 */
bool trust_open_challenge(struct local *local)
{
	struct flow *flow = local->lane.flow;
	uid_t user = local->peer->user;
	union addr server = flow_original_server(flow);
	struct far_end far;
	bool is_here =
		peer_find_far_end(flow->accepted ? &server : &flow->local, &flow->remote, &far);

	local->far_inode = is_here ? far.inode : 0;
	flow->is_unproven = true;
	if (local->in_directory)
		os_call(getrandom, &local->sign, sizeof(local->sign), GRND_NONBLOCK);
	local->out.slot->sign = local->sign;
	return challenge_open(local, local->in_directory || peer_user_rules(user, geteuid()) ||
					     (is_here && peer_user_rules(user, far.owner)));
}

static bool has_shown_socket(const struct local *local)
{
	return local->far_inode &&
	       local->peer->arena.tenants[local_slot_number(local)].proof == local->far_inode;
}

static bool show_socket(struct local *local)
{
	local->has_shown_proof = true;
	return peer_show_proof(local->peer,
			       (uint32_t)(local->in.slot - local->peer->arena.theirs.slots),
			       local->lane.flow->fd);
}

static void accept_proof(struct local *local)
{
	local->phase = LOCAL_MOVING;
	local->lane.flow->is_unproven = false;
	if (local->in_directory)
		local->lane.flow->will->sign = local->in.slot->sign;
	local->deadline = NEVER;
}

enum reason trust_check_proof(struct local *local)
{
	bool proven = local->peer->is_trusted || has_shown_socket(local);

	if (!local->has_shown_proof && (proven || local->shows_first) && !show_socket(local))
		return REASON_RESOURCES;
	if (proven)
		accept_proof(local);
	return REASON_NONE;
}

/* A foreign peer is shown our socket only once it has passed, so that it cannot pose as us. */
enum reason trust_follow_challenge(struct local *local)
{
	enum challenge_result result = challenge_step(local);

	if (result == CHALLENGE_FAILED)
		return REASON_PROOF;
	if (result == CHALLENGE_PASSED && !local->in_directory)
		show_socket(local);
	if (local->phase == LOCAL_PROVING &&
	    (result != CHALLENGE_OPEN || has_shown_socket(local))) {
		accept_proof(local);
		local_say(local, SLOT_CONVINCED, 0);
		local->owes_summons = true;
	}
	if (local->state & local->peer_state & SLOT_CONVINCED) {
		challenge_close(local);
		local->lane.changed |= local_is_holding(local);
		local->hold_until = local->try_at = NEVER;
	}
	return REASON_NONE;
}

void trust_forsake(struct local *local)
{
	local_say(local, SLOT_DONE, 0);
	if (!peer_is_dead(local->peer)) {
		doorbell_wake(local->peer, local->in.slot);
		local_summon_peer(local);
	}
	local->in.slot->released = true;
	local->in = (struct reader){ 0 };
	local->out.spoiled = local->peer_is_dead = local->peer_is_ousted = false;
	local->owes_wake = local->owes_summons = false;
	local->peer_state = 0;
}
