/* Our direction: its switch to the lane, the room in it, and its return to TCP. */
#include "local/internal.h"

/* A close resends up to this much at once. More is worth leaving to the peer for a moment. */
#define RESEND_AT_ONCE KIB(64)
#define RESEND_PARTS 64
/* The peer buffers too, so TCP takes this much even with the smallest send buffer. */
#define LIMIT_MIN KIB(64)
/* The same for a buffer that the kernel tunes, which on Ethernet starts small and grows only in
 * use. */
#define TUNED_LIMIT_MIN KIB(256)

atomic_bool local_has_seen_raw_write;

/* An eighth of the send buffer is left for the kernel's own overhead. */
void local_fit_budget(struct local *local)
{
	int buffer = os_get_int(local->lane.flow->fd, SOL_SOCKET, SO_SNDBUF);

	local->limit = (uint32_t)CLAMP(buffer / 8 * 7, (int)LIMIT_MIN, (int)PIPE_MAX);
	if (local->limit < TUNED_LIMIT_MIN && flow_send_budget(local->lane.flow) > PIPE_MAX)
		local->limit = TUNED_LIMIT_MIN;
}

static void wait_for_progress(struct local *local, int64_t span, uint64_t mark)
{
	if (local->stall_at == NEVER || local->stall_mark != mark)
		local->stall_at = clock_now() + span;
	local->stall_mark = mark;
}

void sending_note_room(struct local *local)
{
	struct writer *out = &local->out;
	size_t most = local_full_mark(local);
	bool was_full = local->full;

	if (writer_unconsumed(out) > most)
		writer_reclaim(out);
	/* The peer consumes and then looks at room_at, so we set room_at and then look. */
	if (writer_unconsumed(out) > most && out->slot->room_at != out->written - most + 1) {
		out->slot->room_at = out->written - most + 1;
		writer_reclaim(out);
	}
	local->full = writer_unconsumed(out) > most;
	if (was_full && !local->full)
		local->lane.edges |= POLLOUT;
}

static void switch_to_lane(struct local *local)
{
	atomic_store(&local->out.slot->switch_at, local->lane.flow->sent.bytes);
	local_say(local, SLOT_SWITCHED, 0);
	local_fit_budget(local);
	local->tx = OUT_DRAINING;
	local->hold_until = local->try_at = NEVER;
}

/* A reset would discard what the kernel has yet to transmit, so the option must wait for that. */
static enum reason drain(struct local *local)
{
	struct flow *flow = local->lane.flow;
	size_t unsent = flow_unsent(flow);

	if (unsent && local->stall_at == NEVER) {
		flow_push(flow);
		local->out.slot->room_at = 1;
		unsent = flow_unsent(flow);
	}
	if (unsent) {
		wait_for_progress(local, DRAIN_SPAN, unsent);
		return clock_now() >= local->stall_at ? REASON_UNREAD : REASON_NONE;
	}
	local->stall_at = NEVER;
	local->tx = OUT_LANE;
	/* The flag comes first, since a kill may come between the two. */
	local_say(local, SLOT_BORROWED, 0);
	flow_borrow_options(flow);
	return REASON_NONE;
}

static void carry(struct local *local)
{
	if (flow_linger_resets(&local->lane.flow->options.linger))
		local_say(local, 0, SLOT_BORROWED);
	else
		local_say(local, SLOT_BORROWED, 0);
	if (local->fin_due)
		local_say(local, SLOT_FIN, 0);
	sending_note_room(local);
	if (local->out.chunks && local->sweep_at == NEVER) {
		local->sweep_at = clock_now() + SWEEP_INTERVAL;
		peer_trim_later(local->peer);
	}
}

enum reason sending_step(struct local *local)
{
	const struct flow *flow = local->lane.flow;
	bool peer_is_ready = local->peer_state & SLOT_READY;
	enum reason reason = REASON_NONE;

	if (local->tx == OUT_TCP && peer_is_ready && local->phase >= LOCAL_MOVING &&
	    local->lane.waits.engaged)
		switch_to_lane(local);
	/* A peer that is ready may no longer be watching TCP. */
	if (local->tx == OUT_TCP && peer_is_ready && local->told_sent != flow->sent.bytes) {
		local->told_sent = flow->sent.bytes;
		local->owes_wake = true;
	}
	if (local->tx == OUT_DRAINING)
		reason = drain(local);
	if (local->tx == OUT_LANE)
		carry(local);
	/* A FIN waits for a lane only as the first bytes do. */
	if (local->fin_due && local->tx != OUT_LANE && !local_is_holding(local))
		reason = REASON_HALF_CLOSED;
	return reason;
}

/* Whether a close should leave the peer to read on, or to send its FIN first. */
static bool is_worth_waiting(struct local *local)
{
	if (local->peer_is_dead || local->peer->gone || (local->tcp_events & (POLLERR | POLLHUP)) ||
	    local->lane.requested != RETURN_ORDERLY || pipe_is_frozen(local->out.slot))
		return false;
	writer_reclaim(&local->out);
	return writer_unconsumed(&local->out) > (local->tx == OUT_GRACE ? 0 : RESEND_AT_ONCE) ||
	       (local->ends_second && !(local->tcp_events & POLLRDHUP));
}

/* Returns whether the grace goes on. */
static bool grant_grace(struct local *local)
{
	if (local->tx == OUT_LANE && local->closed && (local->state & SLOT_BORROWED) &&
	    !local_unread(local) && is_worth_waiting(local) &&
	    !flow_wrote_unseen(local->lane.flow)) {
		local->tx = OUT_GRACE;
		local->deadline = clock_now() + CLOSE_GRACE;
		local_say(local, SLOT_FIN, 0);
		local->out.slot->room_at = local->out.written + 1;
		local->owes_summons = true;
	}
	if (local->tx != OUT_GRACE)
		return false;
	/* So that the peer has our service thread look when it has read all. */
	local->out.slot->bell = SERVICE_BELL + 1;
	return clock_now() < local->deadline && is_worth_waiting(local);
}

/* Returns false if the kernel has no room for the rest. */
static bool resend(struct local *local)
{
	struct flow *flow = local->lane.flow;
	ssize_t rc = 0;

	while (local->resent < local->out.written && rc >= 0) {
		struct iovec parts[RESEND_PARTS];
		struct cursor from;

		cursor_init(&from, parts,
			    writer_describe(&local->out, local->resent, parts, RESEND_PARTS));
		rc = flow_put(flow, &from);
		if (rc == -EAGAIN)
			rc = flow_put_forcibly(flow, &from);
		local->resent += (uint64_t)MAX(rc, 0);
	}
	return rc != -EAGAIN;
}

/*
 * If the peer had closed, its FIN came first, and the kernel takes the reset that answers our
 * resend for the answer to a late send. On TCP these bytes would have lain unread at the close.
 */
static void note_refusal(struct local *local)
{
	struct flow *flow = local->lane.flow;
	bool rest_is_in_lane = local->peer_is_dead && !(local->peer_state & SLOT_DONE);
	int error = os_get_int(flow->fd, SOL_SOCKET, SO_ERROR);
	bool is_whole;

	/*
	 * After a half-close, the stream is whole unless the reset overtook the peer's own resend.
	 */
	is_whole = (local->peer_state & SLOT_FIN) &&
		   (rest_is_in_lane || (error != ECONNRESET && flow->error != ECONNRESET));
	flow->error =
		ending_reset_error((local->ending & ENDED_WRITES) | (is_whole ? ENDED_PEER : 0U));
}

static void end_resend(struct local *local)
{
	struct flow *flow = local->lane.flow;

	local->translates = false;
	local->resent_until = flow->sent.bytes;
	flow_push(flow);
	if (flow_state(flow) == TCP_CLOSE)
		note_refusal(local);
	else if (!(local->peer_state & SLOT_FIN))
		local->answer_by = clock_now() + ENDING_WAIT;
}

/* Whether the resend has left our kernel, and the peer's has not acknowledged it. */
static bool is_unanswered(const struct local *local)
{
	const struct flow *flow = local->lane.flow;

	return flow_acked(flow) < local->resent_until &&
	       flow_unsent(flow) <= flow->sent.bytes - local->resent_until;
}

static bool has_peers_fin(int state)
{
	return state == TCP_CLOSE_WAIT || state == TCP_CLOSING || state == TCP_LAST_ACK;
}

/*
 * A close that crosses our resend sends a FIN, and only then the reset. The program must not take
 * that FIN for a clean end, so once it has come, wait for the answer of the peer's kernel.
 */
static void follow_answer(struct local *local)
{
	struct flow *flow = local->lane.flow;
	struct naps naps = { .deadline = clock_now() + ENDING_WAIT };
	int state = flow_state(flow);

	while (has_peers_fin(state) && !local->closed && is_unanswered(local) && os_nap(&naps))
		state = flow_state(flow);
	if (state == TCP_CLOSE && flow_acked(flow) < local->resent_until &&
	    (flow_events(flow) & POLLERR)) {
		note_refusal(local);
		flow->will->error = flow->error;
	}
	if (state == TCP_CLOSE || local_must_leave(local) || clock_now() >= local->answer_by ||
	    !is_unanswered(local))
		local->answer_by = NEVER;
}

/* The next holder's bytes would overtake a resend that does not fit, so reset the connection. */
static bool is_out_of_time(struct local *local)
{
	if (!lane_is_handing_over(&local->lane))
		return false;
	wait_for_progress(local, LANE_PATIENCE, 0);
	if (clock_now() < local->stall_at)
		return false;
	receiving_cut(local);
	return true;
}

static void finish(struct local *local, bool is_late)
{
	struct flow *flow = local->lane.flow;

	/* A close that came long ago must not linger now, on the service thread. */
	if (local->closed && is_late && flow->options.linger.l_linger)
		flow->options.linger.l_onoff = 0;
	flow_restore_options(flow);
	if (local->fin_due && !(local->ending & ENDED_RESET))
		os_call(shutdown, flow->fd, SHUT_WR);
	local->fin_due = false;
	local->tx = OUT_DONE;
	local->stall_at = local->sweep_at = NEVER;
	local->lane.tcp_news = true;
	if (!local_is_linked(local))
		return;
	flow->will->error = flow->error;
	if (!(local->state & SLOT_OUSTED))
		local_say(local, SLOT_DONE, 0);
	local_hold(local, HOLD_STEP);
	writer_close(&local->out);
}

/*
 * A resend would land behind the raw write's bytes, so the peer must take the rest from the lane.
 * Returns false if the peer has left, or if the place of those bytes is unknown.
 */
static bool leave_rest_to_peer(struct local *local)
{
	bool has_left;

	if (local->is_unchecked || local->out.spoiled || local->lane.flow->fd < 0)
		return false;
	local_say(local, SLOT_OUSTED, 0);
	/* The peer freezes and then looks at our state, so we do the reverse. */
	has_left = pipe_is_frozen(local->out.slot);
	writer_reclaim(&local->out);
	if (has_left && writer_unconsumed(&local->out))
		return false;
	writer_abandon(&local->out);
	return true;
}

/* The peer takes the rest from the lane if it can. Otherwise the connection is reset. */
static void return_after_raw_write(struct local *local)
{
	if (!local->lane.flow->is_lent)
		local_has_seen_raw_write = true;
	flow_give_up(local->lane.flow, REASON_UNSEEN);
	if (leave_rest_to_peer(local))
		return;
	local_say(local, SLOT_ASTRAY, 0);
	writer_freeze(&local->out);
	receiving_cut(local);
}

/* Fixes what must be resent. */
static void begin_resend(struct local *local)
{
	struct flow *flow = local->lane.flow;

	local->tx = OUT_RESEND;
	local->deadline = NEVER;
	writer_reclaim(&local->out);
	local_hold(local, HOLD_STEP);
	if (local->out.written && flow_wrote_unseen(flow)) {
		return_after_raw_write(local);
		return;
	}
	writer_freeze(&local->out);
	local->resent = local->out.consumed;
	if (local->out.spoiled) {
		flow_give_up(flow, REASON_PEER_GONE);
		receiving_cut(local);
	}
}

void sending_return(struct local *local)
{
	bool is_late = local->tx >= OUT_GRACE;

	if (local->answer_by != NEVER)
		follow_answer(local);
	if (local->tx == OUT_DONE || grant_grace(local))
		return;
	if (local->tx < OUT_RESEND && local_is_linked(local))
		begin_resend(local);
	if (local->tx == OUT_RESEND && writer_unconsumed(&local->out) &&
	    !(local->ending & ENDED_RESET) && !(local->state & SLOT_OUSTED)) {
		if (resend(local))
			end_resend(local);
		else if (!is_out_of_time(local))
			return;
	}
	finish(local, is_late);
}
