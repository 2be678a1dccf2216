/* The transitions of a lane in shared memory, and its timers. */
#include "core/log.h"
#include "local/internal.h"

/* The data path reads no clock, so a lane is found idle up to this fraction of the time late. */
#define IDLE_CHECKS 8
/* A flag of slot.state: its owner has returned because its program is done with the connection. */
#define SLOT_CLOSED 16384U

static int64_t check_interval(const struct local *local)
{
	return MIN(local->lane.flow->terms.idle_span / IDLE_CHECKS, UNREAD_SPAN);
}

static void note_move(struct local *local)
{
	local->phase = LOCAL_UP;
	local->idle_at = local->linked_at + check_interval(local);
	local->idle_mark = UINT64_MAX;
	flow_note_move(local->lane.flow);
}

/* Why the peer has returned, or REASON_NONE if it has not. */
static enum reason peers_reason(const struct local *local)
{
	if (local_is_linked(local) && local->peer_is_dead && !(local->peer_state & SLOT_DONE))
		return REASON_PEER;
	if (local_is_linked(local) &&
	    (local->in.sealed || local->peer->gone || local->peer_is_ousted))
		return local->phase >= LOCAL_MOVING && (local->peer_state & SLOT_IDLE)
			       ? REASON_IDLE
			       : REASON_PEER;
	if (local->tcp_events & FLOW_ENDED)
		return local->tcp_events & POLLERR ? REASON_PEER_GONE : REASON_HALF_CLOSED;
	return REASON_NONE;
}

/* A program that closes its socket, or shuts both directions down, is done with the connection. */
static bool is_done(const struct local *local)
{
	return local->closed || local_is_shut_both_ways(local);
}

/* The peer leaves the lane at its close and at its death too, but not for TCP. */
static void explain_return(struct local *local, enum reason reason)
{
	struct flow *flow = local->lane.flow;

	if (reason == REASON_HALF_CLOSED && is_done(local))
		flow_explain(flow, reason, REASON_CLOSED, NULL);
	else if (local->peer_state & SLOT_CLOSED)
		flow_explain(flow, REASON_PEER, REASON_CLOSED, NULL);
	else if (local->peer_is_dead && !(local->peer_state & SLOT_DONE))
		flow_explain(flow, REASON_PEER, REASON_PEER_GONE, NULL);
}

static void report_return(struct local *local, enum reason reason)
{
	struct flow *flow = local->lane.flow;

	if (local->phase == LOCAL_UP)
		flow_note_return(flow, clock_now() - local->linked_at, reason);
	if (local_is_linked(local) && !local->insists)
		flow_note_worth(flow, local->calls);
	if ((local->peer_state & SLOT_FOR_GOOD) && !flow->is_unproven)
		flow_give_up(flow, local->closed ? REASON_CLOSED : REASON_PEER);
	/* A glance that has found nobody leaves no trace. */
	if (local_is_linked(local) || local->insists)
		flow_set_back(flow, reason);
}

static void begin_return(struct local *local, enum reason reason)
{
	enum reason refusal = search_end(local);
	bool is_proven = local->phase >= LOCAL_MOVING;

	reason = refusal ? refusal : reason;
	if (local->rx == IN_LANE && local_is_shut_both_ways(local))
		receiving_keep(local);
	if (local->lane.waits.engaged)
		lane_check_fd(&local->lane);
	/* A peer that sealed the lane had said why beforehand. */
	if (local_is_linked(local))
		local->peer_state = atomic_load(&local->in.slot->state);
	explain_return(local, reason);
	report_return(local, reason);
	local->phase = LOCAL_RETURNING;
	local->stall_at = local->idle_at = NEVER;
	if (!local_is_linked(local))
		return;
	local_say(local,
		  (reason == REASON_IDLE ? SLOT_IDLE : 0U) | (is_done(local) ? SLOT_CLOSED : 0U) |
			  (local->lane.flow->for_good ? SLOT_FOR_GOOD : 0U),
		  0);
	/* A close is followed by a FIN, and a peer that has sealed needs no telling. */
	local->owes_summons = !local->in.sealed && !local->closed;
	local->owes_wake = true;
	pipe_seal(local->in.slot);
	pipe_seal(local->out.slot);
	if (!is_proven)
		trust_forsake(local);
	/* A close depends on what is unread, which is final only now. */
	receiving_look(local);
}

/* A forked process has gone on with the socket, so only the peer can finish the return. */
static void step_down(struct local *local)
{
	struct flow *flow = local->lane.flow;

	if (local->phase < LOCAL_RETURNING)
		begin_return(local, REASON_FORK);
	if (local_is_linked(local) && local->tx != OUT_DONE) {
		writer_abandon(&local->out);
		local_say(local, SLOT_OUSTED, 0);
	}
	if (local_is_linked(local) && local->rx < IN_KEPT) {
		pipe_freeze(local->in.slot);
		local->owes_summons = true;
	}
	if (local->fin_due)
		os_call(shutdown, flow->fd, SHUT_WR);
	if (local->ending & ENDED_READS)
		os_call(shutdown, flow->fd, SHUT_RD);
	local->fin_due = false;
	local->answer_by = NEVER;
	/* The forked process may have restored the options, and set others since. */
	flow->options.borrowed = flow->will->options.borrowed;
	flow_restore_options(flow);
	flow->error = flow->will->error;
	local->tx = OUT_DONE;
	local->rx = IN_DONE;
}

static enum reason advance(struct local *local)
{
	enum reason reason = REASON_NONE;

	if (local->phase == LOCAL_SEEKING)
		reason = search_step(local);
	if (!reason && local->challenge && local_is_linked(local))
		reason = trust_follow_challenge(local);
	else if (!reason && local->phase == LOCAL_PROVING)
		reason = trust_check_proof(local);
	if (!reason)
		reason = sending_step(local);
	if (local->phase == LOCAL_MOVING && (local->tx != OUT_TCP || local->rx == IN_LANE))
		note_move(local);
	return reason;
}

static void step_once(struct local *local)
{
	enum reason reason;

	if (!local_hold(local, HOLD_STEP)) {
		step_down(local);
		return;
	}
	receiving_look(local);
	reason = receiving_step(local);
	if (!reason && local->phase < LOCAL_RETURNING)
		reason = local->lane.requested ? local->lane.return_reason : peers_reason(local);
	if (!reason && local->phase < LOCAL_RETURNING)
		reason = advance(local);
	if (reason && local->phase < LOCAL_RETURNING) {
		begin_return(local, reason);
		receiving_step(local);
	}
	if (local->phase == LOCAL_RETURNING) {
		sending_return(local);
		receiving_return(local);
		rest_sign_if_due(local);
	}
}

/* Everything that a transition can change, so that local_step knows when to stop. */
static uint32_t state_of(const struct local *local)
{
	return local->phase | local->tx << 4 | local->rx << 8;
}

static void trace(const struct local *local)
{
	static const char *const phases[] = { "seeking", "proving", "moving", "up", "returning" };
	static const char *const txs[] = { "tcp", "draining", "lane", "grace", "resend", "done" };
	static const char *const rxs[] = { "tcp", "ready", "lane", "replay", "kept", "done" };

	flow_log(local->lane.flow, LOG_LEVEL_DEBUG, "at %lld ms %s, sending %s, receiving %s",
		 (long long)(clock_now() / MILLISECOND), phases[local->phase], txs[local->tx],
		 rxs[local->rx]);
}

void local_step(struct local *local)
{
	uint32_t before;

	if (local->lane.tcp_news && local->mature)
		lane_check_fd(&local->lane);
	do {
		before = state_of(local);
		step_once(local);
		local->lane.changed |= state_of(local) != before;
		if (log_wants(LOG_LEVEL_DEBUG) && state_of(local) != before)
			trace(local);
	} while (state_of(local) != before && !local_is_over(local));
	local_tell_tcp_read(local);
	local_hold(local, HOLD_LOOSE);
	if (local->resting && local_traffic(local) != local->idle_mark) {
		local->resting = false;
		local->idle_at = MIN(local->idle_at, clock_now());
	}
	if (local->owes_wake && !local->peer_is_dead)
		doorbell_wake(local->peer, local->in.slot);
	if (local->owes_summons && !local->peer_is_dead)
		local_summon_peer(local);
	local->owes_wake = local->owes_summons = false;
}

/*
 * Whether bytes or a FIN have waited too long in the lane. Whoever wants them may be unable to look
 * there: a raw system call, io_uring, or a forked process whose parent is stopped.
 */
static bool is_left_unread(struct local *local, int64_t now)
{
	/* Nothing shows that a FIN has been read, so any traffic counts as progress. */
	uint64_t mark =
		writer_unconsumed(&local->out) ? local->out.consumed : ~local_traffic(local);

	return neglect_check(&local->neglect, writer_unconsumed(&local->out) || local->fin_due,
			     mark, now) >= UNREAD_SPAN;
}

/* A lane that is found quiet rests, with one timer for the remainder of the time. */
static void check_idle(struct local *local, int64_t now)
{
	int64_t until;

	if (local->tx == OUT_LANE)
		writer_reclaim(&local->out);
	if (is_left_unread(local, now))
		local_request_return(local, RETURN_ORDERLY,
				     writer_unconsumed(&local->out) ? REASON_STALLED
								    : REASON_HALF_CLOSED);
	local->resting = local_traffic(local) == local->idle_mark;
	local->idle_mark = local_traffic(local);
	if (!local->resting)
		local->quiet_since = now;
	until = clock_after(local->quiet_since, local->lane.flow->terms.idle_span);
	if (now >= until)
		local_request_return(local, RETURN_ORDERLY, REASON_IDLE);
	local->idle_at =
		local->resting && !local->neglect.since ? until : now + check_interval(local);
}

static int64_t matures_at(const struct local *local)
{
	return local->mature || !local_is_linked(local) ? NEVER : local->linked_at + YOUNG_SPAN;
}

void local_tick(struct local *local, int64_t now)
{
	enum reason reason = local->phase < LOCAL_RETURNING ? search_tick(local, now) : REASON_NONE;

	if (reason)
		local_request_return(local, RETURN_ORDERLY, reason);
	local->mature |= now >= matures_at(local);
	if (now >= local->sweep_at) {
		writer_reclaim(&local->out);
		local->sweep_at = NEVER;
	}
	if (now >= local->idle_at)
		check_idle(local, now);
}

int64_t local_due(const struct local *local)
{
	int64_t search = MIN(MIN(local->try_at, local->hold_until), local->deadline);
	int64_t routine = MIN(MIN(matures_at(local), local->sweep_at), local->idle_at);
	int64_t ending = MIN(MIN(local->stall_at, local->answer_by), rest_sign_due(local));

	/* Every lane has these, so they are rounded up, and one wake-up serves many lanes. */
	routine = routine == NEVER ? NEVER : roundup(routine, ROUTINE_GRID);
	return MIN(MIN(search, routine), ending);
}
