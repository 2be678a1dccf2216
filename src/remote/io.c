/* What the program's calls do in each state of a lane. */
#include "remote/internal.h"

bool remote_wants_to_hold(const struct remote *remote)
{
	return remote->phase <= PHASE_MEETING && remote->tx == TX_TCP &&
	       !remote->meeting.proof.uses_bytes && flow_should_hold(remote->lane.flow) &&
	       !flow_queued(remote->lane.flow);
}

void remote_hold_first_bytes(struct remote *remote)
{
	if (remote->lane.waits.engaged && !remote->lane.waits.kernel_others &&
	    remote->lane.requested == RETURN_NONE)
		remote_hold(remote);
}

static size_t hold_max(const struct remote *remote)
{
	return MIN(LANE_HOLD_MAX, remote->budget);
}

/* On the link, what the ring holds counts too, so only a small ring overflows. */
static size_t hold_room(const struct remote *remote)
{
	size_t taken = stash_size(&remote->owed) +
		       (remote->tx == TX_LANE ? stream_unacked(remote->stream) : 0);

	return hold_max(remote) - MIN(hold_max(remote), taken);
}

/* The program's send has yet to return, so a kill before this loses no byte that was accepted. */
static size_t count_sent(struct remote *remote, size_t size)
{
	if (remote->quiet_check_at == NEVER)
		remote_unsettle(remote);
	remote->sent += size;
	flow_count_sent(remote->lane.flow, size);
	return size;
}

static void count_consumed(struct remote *remote, size_t size)
{
	if (remote->quiet_check_at == NEVER)
		remote_unsettle(remote);
	remote->consumed += size;
	flow_count_received(remote->lane.flow, size);
}

static size_t send_held(struct remote *remote, struct cursor *from)
{
	size_t size = MIN(from->left, hold_room(remote));

	if (size)
		stashes_hold(remote, from, size);
	return size;
}

/* A ring starts small, and the program must not have to wait for it to grow. */
static size_t send_on_link(struct remote *remote, struct cursor *from)
{
	size_t size = count_sent(remote,
				 stash_size(&remote->owed) ? 0 : stream_send(remote->stream, from));

	remote->has_overflowed |= from->left != 0;
	return size + send_held(remote, from);
}

ssize_t remote_send(struct remote *remote, struct cursor *from, int flags)
{
	size_t size;

	if (ending_stops_writes(remote_ending(remote)))
		return -EPIPE;
	/* TCP takes one more write, and learns from the reset that answers it. */
	if (remote->phase == PHASE_UP && remote->peer_end == END_CLOSE && from->left) {
		remote_request_return(remote, RETURN_ORDERLY, REASON_PEER);
		remote_step(remote);
	}
	proof_note_send(remote, from->left);
	if (remote->tx == TX_TCP)
		return flow_send(remote->lane.flow, from, flags);
	if (!from->left)
		return 0;
	if (remote->tx == TX_RESEND)
		return -EAGAIN;
	size = remote->tx == TX_LANE ? send_on_link(remote, from) : send_held(remote, from);
	return size ? (ssize_t)size : -EAGAIN;
}

size_t remote_unread(const struct remote *remote)
{
	return remote->rx == RX_TCP && remote->phase != PHASE_UP
		       ? MIN(flow_queued(remote->lane.flow), proof_visible(remote))
		       : remote_unread_from_link(remote);
}

size_t remote_unsent(const struct remote *remote)
{
	return stash_size(&remote->owed) +
	       (remote->phase == PHASE_UP ? stream_unposted(remote->stream) : 0);
}

static void take(struct remote *remote, struct cursor *to, size_t size, int flags)
{
	bool up = remote->phase == PHASE_UP;

	if (flags & MSG_TRUNC)
		cursor_skip(to, size);
	else if (up)
		stream_peek(remote->stream, to, 0, size);
	else
		cursor_put(to, remote->kept.start, size);
	if (flags & MSG_PEEK)
		return;
	count_consumed(remote, size);
	if (up)
		stream_consume(remote->stream, size);
	else
		remote->kept.start += size;
}

ssize_t remote_receive(struct remote *remote, struct cursor *to, int flags)
{
	size_t unread;

	if (remote->rx == RX_TCP)
		return to->left > proof_visible(remote)
			       ? flow_receive_at_most(remote->lane.flow, to, proof_visible(remote),
						      flags)
			       : flow_receive(remote->lane.flow, to, flags);
	unread = remote_unread(remote);
	if (unread) {
		size_t size = MIN(unread, to->left);

		take(remote, to, size, flags);
		return (ssize_t)size;
	}
	if (remote->latched && !remote->lane.flow->error)
		return -ECONNRESET;
	return ending_stops_reads(remote_ending(remote)) ? 0 : -EAGAIN;
}

bool remote_progress(struct remote *remote)
{
	if (remote->phase != PHASE_UP)
		return false;
	stream_progress(remote->stream);
	return true;
}

bool remote_is_steady(const struct remote *remote)
{
	const struct stream *stream = remote->stream;

	return remote->phase == PHASE_UP && !remote->lane.tcp_news &&
	       remote->lane.requested == RETURN_NONE && remote->end == END_OPEN &&
	       !remote->read_shut && !stash_size(&remote->owed) && remote->stall_at == NEVER &&
	       remote->fragment_until == NEVER && remote->deadline == NEVER &&
	       !remote->leave.reason && !stream->peer_leave && stream->phase == STREAM_LIVE &&
	       stream->peer_end == END_OPEN && stream->peer_left == END_OPEN && !stream->stalled &&
	       !stream->unfetched && !stream->growth.is_due && stream->tx.writable;
}

/* Out of line, to keep the usual path short. */
APART static bool recheck(const struct remote *remote)
{
	return remote_is_steady(remote);
}

/* Checking before the poll lets bytes reach the program sooner. Only other news needs a recheck. */
bool remote_progress_steadily(struct remote *remote)
{
	if (!remote_is_steady(remote))
		return remote_progress(remote) && recheck(remote);
	return stream_progress(remote->stream) != NEWS_ANY || recheck(remote);
}

uint32_t remote_take_link_edges(struct remote *remote)
{
	uint32_t edges = remote->stream->edges;

	remote->stream->edges = 0;
	return edges;
}

bool remote_send_quickly(struct remote *remote, const void *bytes, size_t size, bool hold)
{
	bool is_sent = hold ? stream_hold(remote->stream, bytes, size)
			    : stream_send_whole(remote->stream, bytes, size);

	return is_sent && count_sent(remote, size);
}

bool remote_send_planned(struct remote *remote, const void *bytes, size_t size)
{
	return remote_is_steady(remote) && stream_send_planned(remote->stream, bytes, size) &&
	       count_sent(remote, size);
}

void remote_post_held(struct remote *remote)
{
	stream_flush(remote->stream);
}

size_t remote_receive_quickly(struct remote *remote, void *buffer, size_t size, bool *is_quiet)
{
	if (!stream_peek_whole(remote->stream, buffer, size))
		return 0;
	if (stream_consume(remote->stream, size) || remote->quiet_check_at == NEVER)
		*is_quiet = false;
	count_consumed(remote, size);
	return size;
}

static bool is_writable(const struct remote *remote)
{
	switch (remote->tx) {
	case TX_TCP:
		return remote->tcp_events & POLLOUT;
	case TX_LANE:
		return remote->peer_end == END_CLOSE ||
		       (!stash_size(&remote->owed) && stream_writable(remote->stream)) ||
		       hold_room(remote) > hold_max(remote) / 2;
	case TX_RESEND:
		return false;
	default:
		return hold_room(remote) > hold_max(remote) / 2;
	}
}

uint32_t remote_events(const struct remote *remote)
{
	uint32_t events = is_writable(remote) ? POLLOUT : 0;

	if (remote->rx == RX_TCP) {
		events |= remote->tcp_events & (POLLIN | POLLPRI | FLOW_ENDED);
		if (proof_visible(remote) < (size_t)remote->lane.flow->low_water)
			events &= ~(uint32_t)POLLIN;
		events |= ending_events(remote_ending(remote) & ENDED_WRITES);
	} else {
		events |=
			remote->rx == RX_OVERLAP ? remote->tcp_events & (POLLPRI | FLOW_ENDED) : 0;
		events |=
			remote_unread(remote) >= (size_t)remote->lane.flow->low_water ? POLLIN : 0;
		events |= ending_events(remote_ending(remote));
	}
	/* The kernel does not know of a shutdown that is still due. */
	return events | ((events & POLLRDHUP) && remote->end != END_OPEN ? POLLHUP : 0);
}

/* The kernel's socket stays open both ways for as long as the lane is up. */
int remote_tcp_state(const struct remote *remote)
{
	int ours = ending_state(remote_ending(remote));
	int kernels = ours == TCP_CLOSE || remote->phase == PHASE_UP
			      ? ours
			      : flow_state(remote->lane.flow);

	return kernels == TCP_ESTABLISHED ? ours : kernels;
}

static void end_sending(struct remote *remote, enum stream_end end)
{
	if (remote->end == END_OPEN) {
		remote->fin_due = true;
		/* Any time will do here: the wait starts when the lane returns. */
		if (remote->peer_ended)
			remote->fin_by = clock_now();
	}
	remote->end = MAX(remote->end, end);
}

int remote_shutdown(struct remote *remote, int how)
{
	if (remote_tcp_state(remote) == TCP_CLOSE)
		return -ENOTCONN;
	if (how != SHUT_RD)
		end_sending(remote, END_SHUTDOWN);
	if (how != SHUT_WR && !remote->read_shut)
		remote->read_shut = remote->shut_rd_due = true;
	if (remote_is_shut_both_ways(remote) && remote_hides_arrivals(remote))
		remote->refuse_from =
			MIN(remote->refuse_from,
			    remote->phase == PHASE_UP ? remote->stream->rx.arrived : 0);
	/* An end whose kernel socket is shut down cannot write or find a record. */
	if (remote->phase != PHASE_UP &&
	    (remote->read_shut || remote->tx == TX_TCP || remote->tx == TX_RESEND))
		remote_request_return(remote, RETURN_ORDERLY, REASON_HALF_CLOSED);
	remote->lane.edges |= POLLIN | POLLOUT | POLLRDHUP;
	return 0;
}

void remote_close(struct remote *remote)
{
	bool reset;

	if (remote_closed(remote))
		return;
	flow_borrow_options(remote->lane.flow);
	/* Once both streams have ended, TCP has no connection left to reset. */
	if (remote->peer_ended && remote->end != END_OPEN)
		remote->lane.flow->options.linger.l_onoff = 0;
	reset = ending_close_resets(remote_unread(remote), &remote->lane.flow->options.linger);
	if (reset)
		remote->lane.flow->options.linger = (struct linger){ .l_onoff = 1 };
	end_sending(remote, reset ? END_RESET : END_CLOSE);
	remote->fin_due &= !reset;
	remote->shut_rd_due = false;
	if (remote->phase != PHASE_UP)
		remote_request_return(remote, RETURN_ORDERLY, REASON_CLOSED);
}
