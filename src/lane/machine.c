/* The transitions of a lane. */
#include "core/log.h"
#include "core/os.h"
#include "lane/internal.h"

static void note_peer_end(struct lane *lane)
{
	const struct stream *stream = lane->route->stream;

	lane->peer_ended = stream->peer_end != END_OPEN;
	lane->peer_end = MAX(stream->peer_end, stream->peer_left);
}

/* Stops the link, and keeps what the program has yet to read. */
static void stop_link(struct lane *lane, enum reason reason)
{
	struct stream *stream = lane->stream;

	route_stop(lane->route);
	if (lane->phase == PHASE_UP) {
		struct iovec part;
		uint64_t last = MIN(stream->rx.arrived, lane->refuse_from);
		struct cursor to =
			cursor_over(&part, lane->kept.start, last - MIN(last, stream->rx.consumed));

		lane->kept.end += to.left;
		stream_peek(stream, &to, 0, to.left);
		flow_note_return(lane->flow, clock_now() - lane->up_since, reason);
	}
	if (lane->tx == TX_SWITCHED || lane->tx == TX_LANE)
		note_peer_end(lane);
	/* End of file must wait for bytes that we will only get again on TCP. */
	lane->peer_ended &= lane->phase == PHASE_UP;
}

static void go_down(struct lane *lane)
{
	lane->phase = PHASE_DOWN;
	lane->stream = NULL;
	lane->deadline = lane->stall_at = lane->hold_until = NEVER;
}

/* The connection is lost, or is to be. What arrived stays readable. */
static void cut(struct lane *lane, enum reason reason)
{
	struct flow *flow = lane->flow;

	if (lane->phase != PHASE_DOWN)
		stop_link(lane, reason);
	go_down(lane);
	flow_give_up(flow, reason);
	lane->tx = TX_TCP;
	lane->rx = RX_CUT;
	lane->owed.start = lane->owed.end;
	lane->fin_due = lane->shut_rd_due = false;
	lane->reset_at = lane->fin_by = lane->fragment_until = NEVER;
	lane->latched = !lane->peer_ended && lane->peer_end != END_RESET && reason != REASON_CLOSED;
	if (lane->peer_ended && lane->peer_end == END_CLOSE)
		flow->error = 0;
	else if (lane->peer_ended || !flow->error)
		flow->error = ending_reset_error(lane_ending(lane));
	if (!lane_closed(lane) && !(flow_events(flow) & POLLHUP))
		flow_reset(flow->fd);
}

/* An end that hears this while it is up writes no record. One that gave up may have done so. */
static bool our_close_was_heard(const struct lane *lane)
{
	const struct stream *stream = lane->stream;

	return stream->end_sent >= END_CLOSE && !stream->link->in_flight && stream->peer_up;
}

static void come_back(struct lane *lane, enum reason reason)
{
	if (reason == REASON_PEER && lane_is_nearly_idle(lane))
		reason = REASON_IDLE;
	stop_link(lane, reason);
	if (lane->peer_end >= END_CLOSE)
		flow_give_up(lane->flow, lane->peer_end == END_RESET ? REASON_PEER_GONE
					 : lane_closed(lane)	     ? REASON_CLOSED
								     : REASON_PEER);
	flow_set_back(lane->flow, reason);
	if (lane->peer_end == END_RESET) {
		go_down(lane);
		cut(lane, REASON_PEER_GONE);
		return;
	}
	if (lane->end != END_RESET)
		resend_begin(lane, lane->peer_end < END_CLOSE);
	if (lane->rx == RX_LANE && our_close_was_heard(lane))
		lane->rx = RX_TCP;
	/* Bytes that came after the close get TCP's answer, behind what we still send. */
	if (lane_closed(lane) && stash_size(&lane->kept))
		lane->flow->options.linger = (struct linger){ .l_onoff = 1 };
	if (lane->fin_by != NEVER)
		lane->fin_by = clock_now() + STALL_SPAN_WHEN_LEAVING;
	go_down(lane);
}

/* Ends the attempt or the lane, whatever it has come to. */
static void quit(struct lane *lane, enum reason reason)
{
	if (lane->phase == PHASE_UP) {
		come_back(lane, reason);
		return;
	}
	if (lane->phase >= PHASE_QUITTING)
		return;
	lane->flow->refused += reason == REASON_PROOF;
	flow_set_back(lane->flow, reason);
	if (lane->phase == PHASE_MEETING && lane->meeting.said > FRAME_PAUSE) {
		lane->flow->jammed = true;
		meet_say_quit(lane);
		lane->phase = PHASE_QUITTING;
		lane->deadline = clock_now() + LANE_PATIENCE;
		resend_begin(lane, lane->stream->peer_left < END_CLOSE);
		return;
	}
	resend_begin(lane, false);
	stop_link(lane, reason);
	go_down(lane);
}

static void follow_records(struct lane *lane, int64_t now)
{
	enum tcp_head head = record_take(lane, now);

	if (head == HEAD_MOVE) {
		lane->rx = RX_LANE;
	} else if (head == HEAD_RETURN) {
		lane->rx = RX_OVERLAP;
		quit(lane, REASON_PEER);
	} else if (head == HEAD_NOTHING) {
		return;
	} else if (lane->rx == RX_EXPECT ||
		   (lane_closed(lane) && (head == HEAD_PAYLOAD || !(lane->tcp_events & POLLERR)))) {
		/* A peer that has heard our close goes on without a record. */
		lane->rx = RX_TCP;
		quit(lane, lane_closed(lane) ? REASON_CLOSED : REASON_PEER);
	} else {
		cut(lane, head == HEAD_END ? REASON_PEER_GONE : REASON_UNSEEN);
	}
}

/* Bytes that beat the kernel's shutdown must get the reset that they would have had from TCP. */
static void end_overlap(struct lane *lane)
{
	lane->rx = RX_TCP;
	if (lane->refuse_from == UINT64_MAX || lane_closed(lane) ||
	    lane->requested == RETURN_HAND_OVER)
		return;
	os_call(shutdown, lane->flow->fd, SHUT_RD);
	if (flow_queued(lane->flow) <= stash_size(&lane->kept))
		return;
	/* cut would take a socket that is shut down both ways for one that is reset already. */
	flow_reset(lane->flow->fd);
	cut(lane, REASON_CLOSED);
}

static void follow_tcp(struct lane *lane, int64_t now)
{
	lane->tcp_news = false;
	lane_check_fd(lane);
	lane->tcp_events = flow_events(lane->flow);
	if (lane->rx == RX_EXPECT || lane->rx == RX_LANE)
		follow_records(lane, now);
	else if (lane->rx == RX_OVERLAP && overlap_drop(lane))
		end_overlap(lane);
	else if (lane->rx == RX_TCP && (lane->tcp_events & FLOW_ENDED))
		quit(lane, REASON_HALF_CLOSED);
	if (lane->tx == TX_RESEND)
		resend_feed(lane);
	resend_shut_down(lane, now);
}

/* A peer in eager mode listens, and holds its own bytes, before it sends any. */
static bool holding_is_in_vain(const struct lane *lane, int64_t now)
{
	bool peer_spoke = lane->flow->received.bytes || (lane->tcp_events & POLLIN);

	return now >= lane->hold_until ||
	       (peer_spoke && !lane->route->busy && lane->route->refused);
}

static void seek(struct lane *lane, int64_t now)
{
	if (lane->tx == TX_HELD && !lane->route->busy && lane->route->state != ROUTE_NEW)
		lane->hold_until = MIN(lane->hold_until, now + LANE_HOLD_SPAN);
	if (!lane->route->busy && lane->route->failure) {
		quit(lane, lane->route->failure);
	} else if (route_is(lane->route, ROUTE_LINKED)) {
		lane->phase = PHASE_MEETING;
		lane->stream = lane->route->stream;
		lane->hold_until = NEVER;
		meet_begin(lane);
	} else if (lane->tx == TX_HELD && holding_is_in_vain(lane, now)) {
		if (now >= lane->hold_until)
			flow_note_plain_peer(lane->flow);
		resend_begin(lane, false);
		if (lane->end != END_OPEN)
			quit(lane, REASON_HALF_CLOSED);
	}
}

static enum reason reason_of_death(const struct lane *lane)
{
	if (lane->stream->fault == REASON_PROTOCOL && !lane->meeting.trusted)
		return REASON_PROOF;
	/* Shared memory does not fail by itself. */
	if (lane->stream->fault == REASON_LINK && lane->flow->carrier == SIDELANE_SHM)
		return REASON_PEER;
	return lane->stream->fault == REASON_PEER_GONE ? REASON_PEER : REASON_LINK_ENDED;
}

static void meet(struct lane *lane, int64_t now)
{
	enum reason reason = meet_listen(lane);

	if (!reason && lane->stream->phase == STREAM_DEAD)
		reason = reason_of_death(lane);
	if (!reason && lane->tx == TX_SWITCHED && lane->meeting.heard == FRAMES &&
	    lane->rx == RX_LANE) {
		lane->phase = PHASE_UP;
		lane->tx = TX_LANE;
		lane->deadline = NEVER;
		lane->up_since = now;
		lane->stream->edges = 0; /* they are the frames' */
		stream_say_up(lane->stream);
		stream_set_budget(lane->stream, lane->budget);
		flow_note_move(lane->flow);
		return;
	}
	if (!reason)
		reason = meet_speak(lane);
	if (!reason && now >= lane->deadline)
		reason = REASON_UNREAD;
	if (reason)
		quit(lane, reason);
}

/* What was held goes first, and the end of the stream after it. */
static void feed_link(struct lane *lane)
{
	struct iovec part;
	struct cursor from = cursor_over(&part, lane->owed.start, stash_size(&lane->owed));
	size_t sent = from.left && lane->end != END_RESET ? stream_send(lane->stream, &from) : 0;

	lane->owed.start += sent;
	lane->sent += sent;
	flow_count_sent(lane->flow, sent);
	if (sent && !from.left)
		lane->changed = true;
	if (!from.left || lane->end == END_RESET)
		stream_end(lane->stream, lane->end);
}

static bool close_is_complete(const struct lane *lane)
{
	if (lane->end == END_RESET)
		return our_close_was_heard(lane);
	return our_close_was_heard(lane) &&
	       (!stream_unacked(lane->stream) || lane->peer_end >= END_CLOSE);
}

static bool has_stalled(struct lane *lane)
{
	const struct stream *stream = lane->stream;
	int64_t now;

	if (!lane_closed(lane) && !stash_size(&lane->owed) &&
	    (lane->end != END_OPEN || stream_writable(stream))) {
		lane->stall_at = NEVER;
		return false;
	}
	now = clock_now();
	if (lane->stall_at == NEVER || lane->stall_mark != stream->tx.acked)
		lane->stall_at = now + STALL_SPAN;
	if (lane->leave_by)
		lane->stall_at = MIN(lane->stall_at, now + STALL_SPAN_WHEN_LEAVING);
	lane->stall_mark = stream->tx.acked;
	return now >= lane->stall_at;
}

static void carry(struct lane *lane)
{
	const struct stream *stream = lane->stream;

	note_peer_end(lane);
	if (lane->end != END_OPEN || stash_size(&lane->owed))
		feed_link(lane);
	if (lane->peer_end == END_RESET)
		come_back(lane, REASON_PEER_GONE);
	else if (stream->phase == STREAM_DEAD)
		come_back(lane, lane_closed(lane) ? REASON_CLOSED : reason_of_death(lane));
	else if (lane_closed(lane) &&
		 (close_is_complete(lane) || (lane->end == END_CLOSE && stream_unread(stream))))
		come_back(lane, REASON_CLOSED);
	else if (has_stalled(lane))
		come_back(lane, lane_closed(lane) ? REASON_CLOSED : REASON_STALLED);
	else if (lane_is_shut_both_ways(lane) && !lane_closed(lane) &&
		 stream->rx.arrived > lane->refuse_from)
		cut(lane, REASON_CLOSED);
}

/* The link stays until each end knows whether the other has written its move record. */
static void linger(struct lane *lane, int64_t now)
{
	bool broken = meet_listen(lane) == REASON_PROOF;

	/* Without the peer's last word, a hand-over could only end in a reset. */
	if (lane->requested == RETURN_UNLINK)
		lane->deadline = MIN(lane->deadline, now + LAST_WORD_SPAN);
	else if (lane->rx == RX_EXPECT)
		lane->deadline = now + LANE_PATIENCE;
	if (broken || now >= lane->deadline || lane->stream->phase == STREAM_DEAD ||
	    (lane->meeting.heard == FRAMES && !lane->stream->link->in_flight)) {
		stop_link(lane, REASON_NONE);
		go_down(lane);
	}
}

/* For a reset at close, or when all that is left is a hand-over of a connection that was cut. */
static void abandon(struct lane *lane)
{
	if (lane->rx == RX_CUT && !lane_closed(lane)) {
		if (lane->peer_ended && !stash_size(&lane->kept) &&
		    (flow_events(lane->flow) & POLLRDHUP))
			os_get_int(lane->flow->fd, SOL_SOCKET, SO_ERROR);
		else if (!(flow_events(lane->flow) & POLLERR))
			flow_reset(lane->flow->fd);
		lane->flow->error = 0;
	}
	lane->tx = TX_TCP;
	lane->rx = RX_TCP;
	lane->fin_due = lane->shut_rd_due = false;
}

static void finish(struct lane *lane, int64_t now)
{
	if (lane->rx == RX_EXPECT && lane->meeting.heard_quit)
		lane->rx = RX_TCP;
	if (lane->end == END_RESET ||
	    (lane->rx == RX_CUT && (lane_closed(lane) || lane->requested == RETURN_HAND_OVER)))
		abandon(lane);
	if (!lane_needs_engaging(lane))
		lane->reset_at = NEVER;
	if (now >= lane->reset_at) {
		flow_log(lane->flow, LOG_LEVEL_ERROR,
			 "reset, as the peer did not return to TCP in time");
		lane->peer_ended = false;
		cut(lane, lane->return_reason);
	}
	/* The peer needs nothing more from this process. */
	if (lane->tx == TX_TCP && lane->flow->options.borrowed) {
		if (lane_closed(lane) && lane->flow->options.linger.l_linger)
			lane->flow->options.linger.l_onoff =
				0; /* the last close may be the service thread's */
		flow_restore_options(lane->flow);
	}
}

/* Everything that a transition can change, so that step_until_still knows when to stop. */
static uint32_t state_of(const struct lane *lane)
{
	return lane->phase | lane->tx << 4 | lane->rx << 8 | lane->meeting.said << 12 |
	       (uint32_t)lane->fin_due << 16 | (uint32_t)lane->shut_rd_due << 17;
}

static void step_once(struct lane *lane)
{
	int64_t now = clock_now();

	if (lane->waits.engaged)
		follow_tcp(lane, now);
	if (lane->requested != RETURN_NONE)
		quit(lane, lane->return_reason);
	if (lane->phase == PHASE_SEEKING)
		seek(lane, now);
	else if (lane->phase == PHASE_MEETING)
		meet(lane, now);
	else if (lane->phase == PHASE_UP)
		carry(lane);
	else if (lane->phase == PHASE_QUITTING)
		linger(lane, now);
	if (lane->phase >= PHASE_QUITTING)
		finish(lane, now);
	else if (lane->tx == TX_TCP)
		flow_restore_options(lane->flow);
	if (lane->flow->mark_lowered && lane->rx == RX_TCP) {
		lane->flow->mark_lowered = false;
		if (lane->flow->low_water > 1)
			os_set_int(lane->flow->fd, SOL_SOCKET, SO_RCVLOWAT, lane->flow->low_water);
	}
}

static void trace(const struct lane *lane)
{
	static const char *const phases[] = { "seeking", "meeting", "up", "quitting", "down" };
	static const char *const txs[] = { "tcp", "held", "switched", "lane", "resend" };
	static const char *const rxs[] = { "tcp", "expect", "lane", "overlap", "cut" };

	flow_log(lane->flow, LOG_LEVEL_DEBUG,
		 "at %lld ms %s, sending %s, receiving %s, %u frames said",
		 (long long)(clock_now() / MILLISECOND), phases[lane->phase], txs[lane->tx],
		 rxs[lane->rx], lane->meeting.said);
}

static void step_until_still(struct lane *lane)
{
	uint32_t events = lane->tcp_events;
	uint32_t first = state_of(lane);
	bool news = lane->tcp_news;
	uint32_t before;

	do {
		before = state_of(lane);
		step_once(lane);
		if (log_wants(LOG_LEVEL_DEBUG) && state_of(lane) != before)
			trace(lane);
	} while (state_of(lane) != before);
	if (before != first || (lane->phase != PHASE_UP && (news || events != lane->tcp_events)))
		lane->changed = true;
}

static bool has_link(const struct lane *lane)
{
	return lane->phase != PHASE_SEEKING && lane->phase != PHASE_DOWN;
}

void lane_step(struct lane *lane)
{
	if (has_link(lane))
		stream_progress(lane->stream);
	if (lane->fragment_until != NEVER)
		lane->tcp_news = true;
	if (lane->phase == PHASE_UP && !lane->tcp_news && lane->requested == RETURN_NONE) {
		carry(lane);
		if (lane->phase != PHASE_UP)
			lane->tcp_news = true;
	}
	if (lane->phase != PHASE_UP || lane->tcp_news || lane->requested != RETURN_NONE)
		step_until_still(lane);
	if (has_link(lane)) {
		lane->edges |= lane->phase == PHASE_UP ? lane->stream->edges : 0;
		lane->stream->edges = 0;
	}
}
