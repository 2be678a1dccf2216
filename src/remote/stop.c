/* The ways in which a lane or an attempt ends: by giving up, by a return, or by a reset. */
#include "remote/internal.h"

void remote_note_peer_end(struct remote *remote)
{
	const struct stream *stream = remote->route->stream;

	remote->peer_ended = stream->peer_end != END_OPEN;
	remote->peer_end = MAX(stream->peer_end, stream->peer_left);
}

void remote_stop_link(struct remote *remote, enum reason reason)
{
	struct stream *stream = remote->stream;

	vouch_end(remote);
	route_stop(remote->route);
	if (remote->phase == PHASE_UP) {
		struct iovec part;
		uint64_t last = MIN(stream->rx.arrived, remote->refuse_from);
		struct cursor to = cursor_over(&part, remote->kept.start,
					       last - MIN(last, stream->rx.consumed));

		remote_unsettle(remote);
		remote->kept.end += to.left;
		stream_peek(stream, &to, 0, to.left);
		flow_note_return(remote->lane.flow, clock_now() - remote->up_since, reason);
	}
	if (remote->tx == TX_SWITCHED || remote->tx == TX_LANE)
		remote_note_peer_end(remote);
	/* End of file must wait for bytes that we will only get again on TCP. */
	remote->peer_ended &= remote->phase == PHASE_UP;
}

void remote_go_down(struct remote *remote)
{
	remote->phase = PHASE_DOWN;
	remote->stream = NULL;
	remote->deadline = remote->stall_at = remote->hold_until = NEVER;
}

void remote_cut(struct remote *remote, enum reason reason)
{
	struct flow *flow = remote->lane.flow;

	if (remote->phase != PHASE_DOWN)
		remote_stop_link(remote, reason);
	remote_go_down(remote);
	flow_give_up(flow, reason);
	remote->tx = TX_TCP;
	remote->rx = RX_CUT;
	remote->owed.start = remote->owed.end;
	remote->fin_due = remote->shut_rd_due = false;
	remote->reset_at = remote->fin_by = remote->fragment_until = NEVER;
	remote->latched =
		!remote->peer_ended && remote->peer_end != END_RESET && reason != REASON_CLOSED;
	/* After a close, only bytes that the peer's kernel has refused leave an error. */
	if (remote->peer_ended && remote->peer_end == END_CLOSE && !flow_unacked(flow))
		flow->error = 0;
	else if (remote->peer_ended || !flow->error || flow->error == EPIPE)
		flow->error = ending_reset_error(remote_ending(remote));
	/* A socket that has given its error reads as end of file, until it is reset here too. */
	if (!remote_closed(remote) && (remote->latched || !(flow_events(flow) & POLLHUP)))
		flow_reset(flow->fd);
}

bool remote_close_was_heard(const struct remote *remote)
{
	const struct stream *stream = remote->stream;

	return stream->end_sent >= END_CLOSE && !stream->link->in_flight && stream->peer_up;
}

void remote_come_back(struct remote *remote, enum reason reason)
{
	bool needs_record;

	if (leave_is_pending(remote, reason))
		return;
	reason = remote->leave.reason ? remote->leave.reason : reason;
	if (reason == REASON_PEER && remote_is_nearly_idle(remote))
		reason = REASON_IDLE;
	remote_stop_link(remote, reason);
	/* The peer leaves the lane when either program is done with it too, but not for TCP. */
	if (remote->peer_end == END_CLOSE || remote_is_shut_both_ways(remote))
		flow_explain(remote->lane.flow, REASON_PEER, REASON_CLOSED, NULL);
	needs_record = leave_conclude(remote);
	if (remote->peer_end >= END_CLOSE)
		flow_give_up(remote->lane.flow, remote->peer_end == END_RESET ? REASON_PEER_GONE
						: remote_closed(remote)	      ? REASON_CLOSED
									      : REASON_PEER);
	flow_set_back(remote->lane.flow, reason);
	/* A peer that has said "leave" would take a raw write's bytes for our resend. */
	if (remote->peer_end == END_RESET ||
	    (remote->leave.is_heard && flow_wrote_unseen(remote->lane.flow))) {
		remote_go_down(remote);
		remote_cut(remote,
			   remote->peer_end == END_RESET ? REASON_PEER_GONE : REASON_UNSEEN);
		return;
	}
	/* Without a word or a record, the peer would take a deliberate reset for a kill. */
	if (remote->end != END_RESET || !remote_close_was_heard(remote))
		resend_begin(remote, needs_record && remote->peer_end < END_CLOSE);
	if (remote->rx == RX_LANE && remote_close_was_heard(remote))
		remote->rx = RX_TCP;
	/* Bytes that came after the close get TCP's answer, behind what we still send. */
	if (remote_closed(remote) && stash_size(&remote->kept))
		remote->lane.flow->options.linger = (struct linger){ .l_onoff = 1 };
	if (remote->fin_by != NEVER)
		remote->fin_by = clock_now() + STALL_SPAN_WHEN_LEAVING;
	remote_go_down(remote);
}

void remote_quit(struct remote *remote, enum reason reason)
{
	if (remote->phase == PHASE_UP) {
		remote_come_back(remote, reason);
		return;
	}
	if (remote->phase >= PHASE_QUITTING)
		return;
	remote->lane.flow->refused += reason == REASON_PROOF;
	flow_set_back(remote->lane.flow, reason);
	if (remote->phase == PHASE_MEETING && remote->meeting.said > FRAME_PAUSE) {
		remote->lane.flow->jammed = true;
		meet_say_quit(remote);
		remote->phase = PHASE_QUITTING;
		remote->deadline = clock_now() + LANE_PATIENCE;
		resend_begin(remote, remote->stream->peer_left < END_CLOSE);
		return;
	}
	resend_begin(remote, false);
	remote_stop_link(remote, reason);
	remote_go_down(remote);
}

bool remote_awaits_death(struct remote *remote, int64_t now)
{
	const struct stream *stream = remote->stream;

	if (remote->phase != PHASE_UP || !remote_peer_is_quiet(remote) || remote->leave.reason ||
	    stream->peer_left != END_OPEN || stream_unacked(stream) || stream_unread(stream) ||
	    stash_size(&remote->owed) || remote_closed(remote) ||
	    remote_is_shut_both_ways(remote) || (remote->tcp_events & (POLLERR | POLLHUP)))
		return false;
	remote->deadline = MIN(remote->deadline, now + DEATH_SPAN);
	return now < remote->deadline;
}

void remote_outlive_peer(struct remote *remote)
{
	remote_stop_link(remote, REASON_PEER_GONE);
	remote_go_down(remote);
	flow_give_up(remote->lane.flow, REASON_PEER_GONE);
	remote->tx = TX_TCP;
	remote->rx = RX_TCP;
}
