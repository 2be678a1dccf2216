/* What the program's calls do in each state of a lane. */
#include "lane/internal.h"

bool lane_wants_to_hold(const struct lane *lane)
{
	return lane->flow->terms.eager && lane->phase <= PHASE_MEETING && lane->tx == TX_TCP &&
	       !lane->flow->sent.bytes && !flow_peer_seems_plain(lane->flow) &&
	       flow_state(lane->flow) == TCP_ESTABLISHED && !flow_queued(lane->flow);
}

void lane_hold_first_bytes(struct lane *lane)
{
	if (lane->waits.engaged && !lane->waits.kernel_others && lane->requested == RETURN_NONE)
		lane_hold(lane);
}

static size_t hold_max(const struct lane *lane)
{
	return MIN(LANE_HOLD_MAX, lane->budget);
}

static size_t hold_room(const struct lane *lane)
{
	return hold_max(lane) - MIN(hold_max(lane), stash_size(&lane->owed));
}

static size_t count_sent(struct lane *lane, size_t size)
{
	lane->sent += size;
	flow_count_sent(lane->flow, size);
	if (lane->route->checks_paused)
		route_resume_checks(lane->route);
	return size;
}

static ssize_t send_on_link(struct lane *lane, struct cursor *from)
{
	size_t size =
		count_sent(lane, stash_size(&lane->owed) ? 0 : stream_send(lane->stream, from));

	return size ? (ssize_t)size : -EAGAIN;
}

static ssize_t send_held(struct lane *lane, struct cursor *from)
{
	size_t size = MIN(from->left, hold_room(lane));

	cursor_take(from, lane->owed.end, size);
	lane->owed.end += size;
	return size ? (ssize_t)size : -EAGAIN;
}

ssize_t lane_send(struct lane *lane, struct cursor *from, int flags)
{
	if (ending_stops_writes(lane_ending(lane)))
		return -EPIPE;
	/* TCP takes one more write, and learns from the reset that answers it. */
	if (lane->phase == PHASE_UP && lane->peer_end == END_CLOSE && from->left) {
		lane_request_return(lane, RETURN_ORDERLY, REASON_PEER);
		lane_step(lane);
	}
	if (lane->tx == TX_TCP)
		return flow_send(lane->flow, from, flags);
	if (!from->left)
		return 0;
	if (lane->tx == TX_LANE)
		return send_on_link(lane, from);
	return lane->tx == TX_RESEND ? -EAGAIN : send_held(lane, from);
}

size_t lane_unread(const struct lane *lane)
{
	if (lane->phase == PHASE_UP)
		return stream_unread(lane->stream);
	return lane->rx == RX_TCP ? flow_queued(lane->flow) : stash_size(&lane->kept);
}

size_t lane_unsent(const struct lane *lane)
{
	return stash_size(&lane->owed) +
	       (lane->phase == PHASE_UP ? stream_unposted(lane->stream) : 0);
}

static void take(struct lane *lane, struct cursor *to, size_t size, int flags)
{
	bool up = lane->phase == PHASE_UP;

	if (flags & MSG_TRUNC)
		cursor_skip(to, size);
	else if (up)
		stream_peek(lane->stream, to, 0, size);
	else
		cursor_put(to, lane->kept.start, size);
	if (flags & MSG_PEEK)
		return;
	lane->consumed += size;
	flow_count_received(lane->flow, size);
	if (up)
		stream_consume(lane->stream, size);
	else
		lane->kept.start += size;
}

ssize_t lane_receive(struct lane *lane, struct cursor *to, int flags)
{
	size_t unread;

	if (lane->rx == RX_TCP)
		return flow_receive(lane->flow, to, flags);
	unread = lane_unread(lane);
	if (unread) {
		size_t size = MIN(unread, to->left);

		take(lane, to, size, flags);
		return (ssize_t)size;
	}
	if (lane->latched && !lane->flow->error)
		return -ECONNRESET;
	return ending_stops_reads(lane_ending(lane)) ? 0 : -EAGAIN;
}

bool lane_progress(struct lane *lane)
{
	if (!lane || lane->phase != PHASE_UP)
		return false;
	stream_progress(lane->stream);
	return true;
}

bool lane_is_steady(const struct lane *lane)
{
	const struct stream *stream = lane->stream;

	return lane->phase == PHASE_UP && !lane->tcp_news && lane->requested == RETURN_NONE &&
	       lane->end == END_OPEN && !lane->read_shut && !stash_size(&lane->owed) &&
	       lane->stall_at == NEVER && lane->fragment_until == NEVER &&
	       stream->phase == STREAM_LIVE && stream->peer_end == END_OPEN &&
	       stream->peer_left == END_OPEN && !stream->stalled && !stream->unfetched &&
	       stream->tx.writable;
}

uint32_t lane_take_link_edges(struct lane *lane)
{
	uint32_t edges = lane->stream->edges;

	lane->stream->edges = 0;
	return edges;
}

bool lane_send_quickly(struct lane *lane, const void *bytes, size_t size, bool hold)
{
	uint32_t burst = lane->stream->link->burst;

	if (hold ? !stream_hold(lane->stream, bytes, size)
		 : (burst && size > burst) || !stream_send_whole(lane->stream, bytes, size))
		return false;
	return count_sent(lane, size);
}

void lane_post_held(struct lane *lane)
{
	stream_flush(lane->stream);
}

size_t lane_receive_quickly(struct lane *lane, void *buffer, size_t size)
{
	size = MIN(size, stream_unread(lane->stream));
	if (!size || !stream_take_whole(lane->stream, buffer, size))
		return 0;
	lane->consumed += size;
	flow_count_received(lane->flow, size);
	return size;
}

static bool is_writable(const struct lane *lane)
{
	switch (lane->tx) {
	case TX_TCP:
		return lane->tcp_events & POLLOUT;
	case TX_LANE:
		return lane->peer_end == END_CLOSE ||
		       (!stash_size(&lane->owed) && stream_writable(lane->stream));
	case TX_RESEND:
		return false;
	default:
		return hold_room(lane) > hold_max(lane) / 2;
	}
}

uint32_t lane_events(const struct lane *lane)
{
	uint32_t events = is_writable(lane) ? POLLOUT : 0;

	if (lane->rx == RX_TCP) {
		events |= lane->tcp_events & (POLLIN | POLLPRI | FLOW_ENDED);
		events |= ending_events(lane_ending(lane) & ENDED_WRITES);
	} else {
		events |= lane->rx == RX_OVERLAP ? lane->tcp_events & (POLLPRI | FLOW_ENDED) : 0;
		events |= lane_unread(lane) >= (size_t)lane->flow->low_water ? POLLIN : 0;
		events |= ending_events(lane_ending(lane));
	}
	/* The kernel does not know of a shutdown that is still due. */
	return events | ((events & POLLRDHUP) && lane->end != END_OPEN ? POLLHUP : 0);
}

/* The kernel's socket stays open both ways for as long as the lane is up. */
int lane_tcp_state(const struct lane *lane)
{
	int ours = ending_state(lane_ending(lane));
	int kernels = ours == TCP_CLOSE || lane->phase == PHASE_UP ? ours : flow_state(lane->flow);

	return kernels == TCP_ESTABLISHED ? ours : kernels;
}

static void end_sending(struct lane *lane, enum stream_end end)
{
	if (lane->end == END_OPEN) {
		lane->fin_due = true;
		/* Any time will do here: the wait starts when the lane returns. */
		if (lane->peer_ended)
			lane->fin_by = clock_now();
	}
	lane->end = MAX(lane->end, end);
	if (lane->route->checks_paused)
		route_resume_checks(lane->route);
}

int lane_shutdown(struct lane *lane, int how)
{
	if (lane_tcp_state(lane) == TCP_CLOSE)
		return -ENOTCONN;
	if (how != SHUT_RD)
		end_sending(lane, END_SHUTDOWN);
	if (how != SHUT_WR && !lane->read_shut)
		lane->read_shut = lane->shut_rd_due = true;
	if (lane->phase == PHASE_UP)
		lane->refuse_from =
			MIN(lane->refuse_from,
			    lane_is_shut_both_ways(lane) ? lane->stream->rx.arrived : UINT64_MAX);
	/* An end whose kernel socket is shut down cannot write or find a record. */
	else if (lane->read_shut || lane->tx == TX_TCP || lane->tx == TX_RESEND)
		lane_request_return(lane, RETURN_ORDERLY, REASON_HALF_CLOSED);
	lane->edges |= POLLIN | POLLOUT | POLLRDHUP;
	return 0;
}

void lane_close(struct lane *lane)
{
	bool reset;

	if (lane_closed(lane))
		return;
	flow_borrow_options(lane->flow);
	reset = ending_close_resets(lane_unread(lane), &lane->flow->options.linger);
	if (reset)
		lane->flow->options.linger = (struct linger){ .l_onoff = 1 };
	end_sending(lane, reset ? END_RESET : END_CLOSE);
	lane->fin_due &= !reset;
	lane->shut_rd_due = false;
	if (lane->phase != PHASE_UP)
		lane_request_return(lane, RETURN_ORDERLY, REASON_CLOSED);
}
