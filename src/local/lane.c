/* Makes and frees a lane in shared memory, and tells its owner what it needs. */
#include "core/pool.h"
#include "local/internal.h"

static PER_PROCESS struct pool pool;

struct lane *local_open(struct flow *flow, struct owner *owner)
{
	struct local *local = pool_take(&pool, sizeof(*local));

	if (!local)
		return NULL;
	*local = (struct local){
		.lane = { .flow = flow, .identity = os_socket_cookie(flow->fd), .is_local = true },
		.owner = owner,
	};
	local->try_at = local->hold_until = local->deadline = NEVER;
	local->stall_at = local->answer_by = local->sweep_at = local->idle_at = NEVER;
	search_init(&local->search, flow->accepted ? &flow->remote : &flow->local,
		    flow->accepted ? &flow->local : &flow->remote);
	return &local->lane;
}

void local_free(struct local *local)
{
	struct peer *peer;

	/* A closed socket may be freed before its resend is complete, and is then reset. */
	search_end(local);
	receiving_drop_kept(local);
	local->lane.flow->options.borrowed = false;
	peer = local->peer;
	if (peer) {
		if (!(local->state & SLOT_OUSTED)) {
			writer_freeze(&local->out);
			local_say(local, SLOT_DONE, 0);
			writer_close(&local->out);
		}
		if (local_is_linked(local))
			local->in.slot->released = true;
		arena_retire_slot(&peer->arena, local_slot_number(local));
		peer_release(peer);
	}
	pool_give(&pool, local);
}

enum lane_stage local_phase(const struct local *local)
{
	if (local->phase != LOCAL_RETURNING)
		return local->phase == LOCAL_UP ? LANE_UP : LANE_MOVING;
	return local_shows_ending(local) ? LANE_CUT : LANE_RETURNING;
}

bool local_is_glancing(const struct local *local)
{
	return local->phase == LOCAL_SEEKING && !local->insists;
}

void local_request_return(struct local *local, enum lane_return how, enum reason reason)
{
	if (how <= local->lane.requested)
		return;
	local->lane.requested = how;
	local->lane.return_reason = reason;
}

bool local_note_leaving(struct local *local, bool leaving)
{
	bool is_news = leaving != local->leaving;

	local->leaving = leaving;
	return is_news;
}

/* A peer can keep a sleeper on a shared futex from ever waking, so it must be proved first. */
static bool can_be_woken(const struct local *local)
{
	return local_is_linked(local) && local->phase >= LOCAL_MOVING && !local->peer->gone &&
	       local->rx < IN_KEPT;
}

int local_wait_fd(const struct local *local)
{
	return can_be_woken(local) ? local->peer->bells[0].fd : -1;
}

/* A doorbell that is named stays so until it rings, since other threads may be relying on it. */
bool local_arm(struct local *local)
{
	uint32_t named = atomic_load(&local->out.slot->bell);

	if (local->bell && named == doorbell_number(local->bell) + 1)
		return true;
	local->bell = doorbell_of_thread(local->peer);
	atomic_store(&local->out.slot->bell, doorbell_number(local->bell) + 1);
	/* A peer that keeps changing the word must not keep us from sleeping. */
	if (named)
		local->in.spoiled = true;
	return false;
}

struct doorbell *local_doorbell(const struct local *local)
{
	return can_be_woken(local) ? local->bell : NULL;
}

bool local_arm_futex(struct local *local, struct futex_wait *wait)
{
	wait->word = &local->out.slot->futex;
	wait->value = atomic_load(wait->word);
	if (wait->value & 1)
		return true;
	atomic_fetch_or(wait->word, 1);
	return false;
}

bool local_needs_engaging(const struct local *local)
{
	if (local->phase < LOCAL_RETURNING)
		return local->phase >= LOCAL_MOVING || challenge_is_under_way(local) ||
		       local_is_holding(local) || local->fin_due;
	return local->tx != OUT_DONE || local->rx != IN_DONE || local->answer_by != NEVER ||
	       (lane_keeps_error(&local->lane) && !local->closed && !local->leaving);
}

/* Until then the peer rings for all that it does, and a short connection is spared the cost. */
bool local_needs_watching(const struct local *local)
{
	bool sends_on_tcp = local->tx == OUT_TCP || local->tx == OUT_DONE;

	return local->mature || local->rx == IN_TCP || local->rx > IN_LANE || local->peer->gone ||
	       local->queued < local_tcp_left(local) || local->tx == OUT_RESEND ||
	       (sends_on_tcp && !(local->tcp_events & POLLOUT));
}

/* The peer reads from the lane what we have not resent. */
bool local_has_bytes_at_stake(const struct local *local)
{
	return local->tx == OUT_RESEND && !local->leaving;
}

bool local_hides_arrivals(const struct local *local)
{
	return local->rx == IN_READY || local->rx == IN_LANE;
}

bool local_is_unlinked(const struct local *local)
{
	return local->phase == LOCAL_RETURNING;
}

bool local_is_over(const struct local *local)
{
	return local->phase == LOCAL_RETURNING && !local_needs_engaging(local) &&
	       rest_sign_due(local) == NEVER;
}

bool local_allows_exit(const struct local *local)
{
	return local->phase == LOCAL_RETURNING && local->tx != OUT_GRACE;
}
