/* Steps a lane: follows TCP and the link, and makes the transitions that they call for. */
#include "core/log.h"
#include "core/os.h"
#include "remote/internal.h"

/* A raw read has taken from TCP. It was right only if no record or overlap lay there. */
static void follow_raw_read(struct remote *remote)
{
	flow_give_up(remote->lane.flow, REASON_UNSEEN);
	/* Stopping the link takes in the peer's last word, and so shows whether the two agreed. */
	if (remote->phase == PHASE_UP && remote->leave.is_said) {
		remote->leave.until = 0;
		remote_come_back(remote, REASON_UNSEEN);
	} else if (remote->phase != PHASE_DOWN) {
		remote_stop_link(remote, REASON_UNSEEN);
		remote_go_down(remote);
	}
	remote->kept.start = remote->kept.end;
	remote->peer_ended = false;
	if (remote->rx == RX_OVERLAP && remote->tcp_at == remote->consumed)
		remote->rx = RX_TCP;
	else
		remote_cut(remote, REASON_UNSEEN);
}

static void follow_records(struct remote *remote, int64_t now)
{
	enum tcp_head head = record_take(remote, now);

	if (head == HEAD_MOVE) {
		remote->rx = RX_LANE;
	} else if (head == HEAD_RETURN) {
		remote->rx = RX_OVERLAP;
		remote->leave.saw_record = true;
		remote_quit(remote, REASON_PEER);
	} else if (remote->rx == RX_LANE && flow_read_unseen(remote->lane.flow)) {
		follow_raw_read(remote);
	} else if (head == HEAD_NOTHING) {
		return;
	} else if (leave_follow_tcp(remote, head)) {
		remote_quit(remote, REASON_PEER);
	} else if (head == HEAD_END && remote_awaits_death(remote, now)) {
		if (remote->stream->fault == REASON_PEER_GONE)
			remote_outlive_peer(remote);
	} else if (remote->rx == RX_EXPECT ||
		   (remote_closed(remote) &&
		    (head == HEAD_PAYLOAD || !(remote->tcp_events & POLLERR)))) {
		/* A peer that has heard our close goes on without a record. */
		remote->rx = RX_TCP;
		remote_quit(remote, remote_closed(remote) ? REASON_CLOSED : REASON_PEER);
	} else {
		remote_cut(remote, head == HEAD_END ? REASON_PEER_GONE : REASON_UNSEEN);
	}
}

/* Bytes that beat the kernel's shutdown must get the reset that they would have had from TCP. */
static void end_overlap(struct remote *remote)
{
	remote->rx = RX_TCP;
	if (remote->refuse_from == UINT64_MAX || remote_closed(remote) ||
	    remote->lane.requested == RETURN_HAND_OVER)
		return;
	os_call(shutdown, remote->lane.flow->fd, SHUT_RD);
	if (flow_queued(remote->lane.flow) <= stash_size(&remote->kept))
		return;
	/* remote_cut would not reset a socket that is shut down both ways. */
	flow_reset(remote->lane.flow->fd);
	remote_cut(remote, REASON_CLOSED);
}

static void follow_tcp(struct remote *remote, int64_t now)
{
	remote->lane.tcp_news = false;
	lane_check_fd(&remote->lane);
	remote->tcp_events = flow_events(remote->lane.flow);
	/* First, so that a FIN that is due goes ahead of the reset in end_overlap. */
	if (remote->tx == TX_RESEND)
		resend_feed(remote);
	resend_shut_down(remote, now);
	if (remote->rx == RX_OVERLAP && flow_read_unseen(remote->lane.flow))
		follow_raw_read(remote);
	else if (remote->rx == RX_EXPECT || remote->rx == RX_LANE)
		follow_records(remote, now);
	else if (remote->rx == RX_OVERLAP && overlap_drop(remote))
		end_overlap(remote);
	else if (remote->rx == RX_TCP && (remote->tcp_events & FLOW_ENDED))
		remote_quit(remote, REASON_HALF_CLOSED);
}

/* A peer in eager mode listens, and holds its own bytes, before it sends any. */
static bool holding_is_in_vain(const struct remote *remote, int64_t now)
{
	bool peer_spoke = remote->lane.flow->received.bytes || (remote->tcp_events & POLLIN);

	return now >= remote->hold_until ||
	       (peer_spoke && !route_is_busy(remote->route) && remote->route->refused);
}

static void seek(struct remote *remote, int64_t now)
{
	if (remote->tx == TX_HELD && !route_is_busy(remote->route) &&
	    remote->route->state != ROUTE_NEW)
		remote->hold_until = MIN(remote->hold_until, now + LANE_HOLD_SPAN);
	if (!route_is_busy(remote->route) && remote->route->failure) {
		remote_quit(remote, remote->route->failure);
	} else if (route_is(remote->route, ROUTE_LINKED)) {
		remote->phase = PHASE_MEETING;
		remote->lane.flow->has_met = true;
		remote->stream = remote->route->stream;
		remote->hold_until = NEVER;
		meet_begin(remote);
	} else if (remote->tx == TX_HELD && holding_is_in_vain(remote, now)) {
		if (now >= remote->hold_until)
			flow_note_plain_peer(remote->lane.flow);
		resend_begin(remote, false);
		if (remote->end != END_OPEN)
			remote_quit(remote, REASON_HALF_CLOSED);
	}
}

static enum reason reason_of_death(const struct remote *remote)
{
	if (remote->stream->fault == REASON_PROTOCOL && !remote->meeting.trusted)
		return REASON_PROOF;
	return remote->stream->fault == REASON_PEER_GONE ? REASON_PEER : REASON_LINK_ENDED;
}

static void meet(struct remote *remote, int64_t now)
{
	enum reason reason = meet_listen(remote);

	if (!reason && remote->lane.flow->only_greets && remote->meeting.heard > FRAME_INTRO)
		reason = REASON_OFF;
	if (!reason && remote->stream->phase == STREAM_DEAD)
		reason = reason_of_death(remote);
	if (!reason && remote->tx == TX_SWITCHED && remote->meeting.heard == FRAMES &&
	    remote->rx == RX_LANE) {
		remote->phase = PHASE_UP;
		remote->tx = TX_LANE;
		remote->deadline = NEVER;
		remote->up_since = now;
		remote->stream->edges = 0; /* they are the frames' */
		remote->stream->growth.most[SIDE_TX] = ROUTE_RING_MAX;
		remote->stream->growth.most[SIDE_RX] = ROUTE_RING_MAX;
		stream_resume_growth(remote->stream);
		stream_say_up(remote->stream);
		stream_set_budget(remote->stream, remote->budget);
		flow_note_move(remote->lane.flow);
		return;
	}
	if (!reason)
		reason = meet_speak(remote);
	if (!reason && now >= remote->deadline)
		reason = REASON_UNREAD;
	if (reason)
		remote_quit(remote, reason);
}

/* What was held goes first, and the end of the stream after it. */
static void feed_link(struct remote *remote)
{
	struct iovec part;
	struct cursor from = cursor_over(&part, remote->owed.start, stash_size(&remote->owed));
	size_t sent = from.left ? stream_send(remote->stream, &from) : 0;

	remote->owed.start += sent;
	remote->sent += sent;
	flow_count_sent(remote->lane.flow, sent);
	remote->lane.changed |= sent != 0;
	remote->has_overflowed |= from.left != 0;
	if (!from.left)
		stream_end(remote->stream, remote->end);
}

static bool close_is_complete(const struct remote *remote)
{
	if (remote->end == END_RESET)
		return remote_close_was_heard(remote);
	return remote_close_was_heard(remote) &&
	       (!stream_unacked(remote->stream) || remote->peer_end >= END_CLOSE);
}

static bool has_stalled(struct remote *remote)
{
	const struct stream *stream = remote->stream;
	int64_t now;

	if (!remote_closed(remote) && !stash_size(&remote->owed) &&
	    (remote->end != END_OPEN || stream_writable(stream))) {
		remote->stall_at = NEVER;
		return false;
	}
	now = clock_now();
	if (remote->stall_at == NEVER || remote->stall_mark != stream->tx.acked)
		remote->stall_at = now + STALL_SPAN;
	if (remote->leave_by)
		remote->stall_at = MIN(remote->stall_at, now + STALL_SPAN_WHEN_LEAVING);
	remote->stall_mark = stream->tx.acked;
	return now >= remote->stall_at;
}

static void carry(struct remote *remote)
{
	const struct stream *stream = remote->stream;

	remote_note_peer_end(remote);
	/* A deliberate reset must still be said on the link. */
	if ((remote->leave.reason || stream->peer_leave) && remote->end != END_RESET) {
		remote_come_back(remote, REASON_PEER);
		return;
	}
	/* An end on the link would overtake bytes that a raw write has put on TCP. */
	if (stream->end_sent < remote->end && flow_wrote_unseen(remote->lane.flow)) {
		remote_come_back(remote, REASON_UNSEEN);
		return;
	}
	/* A reset cannot wait for room on the link, so the bytes before it go by TCP. */
	if (remote->end == END_RESET && stash_size(&remote->owed)) {
		remote_come_back(remote, REASON_CLOSED);
		return;
	}
	if (remote->end != END_OPEN || stash_size(&remote->owed))
		feed_link(remote);
	if (stream->fault == REASON_PEER_GONE && remote_awaits_death(remote, clock_now()))
		return;
	if (remote->peer_end == END_RESET)
		remote_come_back(remote, REASON_PEER_GONE);
	else if (stream->phase == STREAM_DEAD)
		remote_come_back(remote,
				 remote_closed(remote) ? REASON_CLOSED : reason_of_death(remote));
	else if (remote_closed(remote) &&
		 (close_is_complete(remote) || (remote->end == END_CLOSE && stream_unread(stream))))
		remote_come_back(remote, REASON_CLOSED);
	else if (has_stalled(remote))
		remote_come_back(remote, remote_closed(remote) ? REASON_CLOSED : REASON_STALLED);
	else if (remote_is_shut_both_ways(remote) && !remote_closed(remote) &&
		 stream->rx.arrived > remote->refuse_from)
		remote_cut(remote, REASON_CLOSED);
}

/* The link stays until each end knows whether the other has written its move record. */
static void linger(struct remote *remote, int64_t now)
{
	bool broken = meet_listen(remote) == REASON_PROOF;

	/* Without the peer's last word, a hand-over could only end in a reset. */
	if (remote->lane.requested == RETURN_UNLINK)
		remote->deadline = MIN(remote->deadline, now + LAST_WORD_SPAN);
	else if (remote->rx == RX_EXPECT)
		remote->deadline = now + LANE_PATIENCE;
	if (broken || now >= remote->deadline || remote->stream->phase == STREAM_DEAD ||
	    (remote->meeting.heard == FRAMES && !remote->stream->link->in_flight)) {
		remote_stop_link(remote, REASON_NONE);
		remote_go_down(remote);
	}
}

/* For a reset at close, or when all that is left is a hand-over of a connection that was cut. */
static void abandon(struct remote *remote)
{
	if (remote->rx == RX_CUT && !remote_closed(remote)) {
		if (remote->peer_ended && !stash_size(&remote->kept) &&
		    (flow_events(remote->lane.flow) & POLLRDHUP))
			os_get_int(remote->lane.flow->fd, SOL_SOCKET, SO_ERROR);
		/* A socket that had a FIN before its reset would still read as end of file. */
		else if (remote->latched || !(flow_events(remote->lane.flow) & POLLERR))
			flow_reset(remote->lane.flow->fd);
		remote->lane.flow->error = 0;
	}
	remote->tx = TX_TCP;
	remote->rx = RX_TCP;
	remote->fin_due = remote->shut_rd_due = false;
}

static void finish(struct remote *remote, int64_t now)
{
	if (remote->rx == RX_EXPECT && remote->meeting.heard_quit)
		remote->rx = RX_TCP;
	if (remote->end == END_RESET ||
	    (remote->rx == RX_CUT &&
	     (remote_closed(remote) || remote->lane.requested == RETURN_HAND_OVER)))
		abandon(remote);
	if (!remote_needs_engaging(remote))
		remote->reset_at = NEVER;
	if (now >= remote->reset_at) {
		flow_log(remote->lane.flow, LOG_LEVEL_ERROR,
			 "reset, as the peer did not return to TCP in time");
		remote->peer_ended = false;
		remote_cut(remote, remote->lane.return_reason);
	}
	/* The peer needs nothing more from this process. */
	if (remote->tx == TX_TCP && remote->lane.flow->options.borrowed) {
		if (remote_closed(remote) && remote->lane.flow->options.linger.l_linger)
			remote->lane.flow->options.linger.l_onoff =
				0; /* the last close may be the service thread's */
		flow_restore_options(remote->lane.flow);
	}
}

/* Everything that a transition can change, so that step_until_still knows when to stop. */
static uint32_t state_of(const struct remote *remote)
{
	return remote->phase | remote->tx << 4 | remote->rx << 8 | remote->meeting.said << 12 |
	       (uint32_t)remote->fin_due << 16 | (uint32_t)remote->shut_rd_due << 17 |
	       (uint32_t)record_is_imminent(remote) << 18;
}

/* Whether a raw write has passed bytes that wait for the move. */
static bool is_overtaken(const struct remote *remote)
{
	return (remote->tx == TX_HELD || remote->tx == TX_SWITCHED) && stash_size(&remote->owed) &&
	       flow_wrote_unseen(remote->lane.flow);
}

static void step_once(struct remote *remote)
{
	int64_t now = clock_now();

	if (is_overtaken(remote))
		remote_cut(remote, REASON_UNSEEN);
	if (remote->lane.waits.engaged)
		follow_tcp(remote, now);
	if (remote->lane.requested != RETURN_NONE)
		remote_quit(remote, remote->lane.return_reason);
	if (remote->phase == PHASE_SEEKING)
		seek(remote, now);
	else if (remote->phase == PHASE_MEETING)
		meet(remote, now);
	else if (remote->phase == PHASE_UP)
		carry(remote);
	else if (remote->phase == PHASE_QUITTING)
		linger(remote, now);
	proof_reveal(remote);
	if (remote->phase >= PHASE_QUITTING)
		finish(remote, now);
	else if (remote->tx == TX_TCP)
		flow_restore_options(remote->lane.flow);
	record_follow_mark(remote);
}

static void trace(const struct remote *remote)
{
	static const char *const phases[] = { "seeking", "meeting", "up", "quitting", "down" };
	static const char *const txs[] = { "tcp", "held", "switched", "lane", "resend" };
	static const char *const rxs[] = { "tcp", "expect", "lane", "overlap", "cut" };

	flow_log(remote->lane.flow, LOG_LEVEL_DEBUG,
		 "at %lld ms %s, sending %s, receiving %s, %u frames said",
		 (long long)(clock_now() / MILLISECOND), phases[remote->phase], txs[remote->tx],
		 rxs[remote->rx], remote->meeting.said);
}

static void step_until_still(struct remote *remote)
{
	uint32_t events = remote->tcp_events;
	uint32_t first = state_of(remote);
	bool news = remote->lane.tcp_news;
	uint32_t before;

	do {
		before = state_of(remote);
		step_once(remote);
		if (log_wants(LOG_LEVEL_DEBUG) && state_of(remote) != before)
			trace(remote);
	} while (state_of(remote) != before);
	if (before != first ||
	    (remote->phase != PHASE_UP && (news || events != remote->tcp_events)))
		remote->lane.changed = true;
}

static bool has_link(const struct remote *remote)
{
	return remote->phase != PHASE_SEEKING && remote->phase != PHASE_DOWN;
}

void remote_step(struct remote *remote)
{
	if (has_link(remote))
		stream_progress(remote->stream);
	if (remote->fragment_until != NEVER ||
	    (remote->phase == PHASE_UP && remote->deadline != NEVER))
		remote->lane.tcp_news = true;
	if (remote->phase == PHASE_UP && !remote->lane.tcp_news &&
	    remote->lane.requested == RETURN_NONE) {
		carry(remote);
		if (remote->phase != PHASE_UP)
			remote->lane.tcp_news = true;
	}
	if (remote->phase != PHASE_UP || remote->lane.tcp_news ||
	    remote->lane.requested != RETURN_NONE)
		step_until_still(remote);
	if (has_link(remote)) {
		remote->lane.edges |= remote->phase == PHASE_UP ? remote->stream->edges : 0;
		remote->stream->edges = 0;
	}
}
