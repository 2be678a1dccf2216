/* What the program's calls do in each state of a lane in shared memory. */
#include "core/guard.h"
#include "local/internal.h"

#include <sched.h>

/* This many sends in a row, or this many receives, are a stream and not a conversation. */
#define STREAM_CALLS 8
/*
 * Only a process's first sends check for raw writes, since a check takes a system call. A program
 * that makes such writes is likely to make one early.
 */
#define CHECKED_SENDS 1000U

static void tell_cpu(struct local *local)
{
	int cpu = sched_getcpu();

	if (cpu != atomic_load_explicit(&local->out.slot->cpu, memory_order_relaxed))
		atomic_store_explicit(&local->out.slot->cpu, cpu, memory_order_relaxed);
	guard.shares_cpu = cpu == atomic_load_explicit(&local->in.slot->cpu, memory_order_relaxed);
}

static bool may_check(void)
{
	static PER_PROCESS atomic_uint checks;
	static PER_PROCESS _Atomic int64_t until;

	if (atomic_load_explicit(&local_has_seen_raw_write, memory_order_relaxed))
		return true;
	if (atomic_load_explicit(&checks, memory_order_relaxed) >= CHECKED_SENDS)
		return false;
	if (!until)
		until = clock_coarse() + CHECKED_SPAN;
	if (clock_coarse() >= until)
		checks = CHECKED_SENDS;
	return checks++ < CHECKED_SENDS;
}

/*
 * Begins a send, and returns false if a raw write has gone before it. Bytes that come on TCP after
 * a send that was checked are known to follow all of the lane's.
 */
static bool check_for_raw_writes(struct local *local)
{
	/* Any write by another holder of the socket is a raw one to us. */
	bool checks = local->lane.flow->is_lent || may_check();

	if (checks && flow_wrote_unseen(local->lane.flow)) {
		local_request_return(local, RETURN_ORDERLY, REASON_UNSEEN);
		return false;
	}
	if (local->is_unchecked == checks)
		local->out.slot->unchecked = local->is_unchecked = !checks;
	return true;
}

static void note_put(struct local *local, size_t size)
{
	doorbell_wake(local->peer, local->in.slot);
	flow_count_sent(local->lane.flow, size);
	local->streak = MAX(local->streak, 0) + (local->streak < STREAM_CALLS);
	if (local->streak == STREAM_CALLS && size <= SLOT_BYTES)
		writer_claim_block(&local->out);
	local->calls++;
}

static int put(struct local *local, struct cursor *from, size_t size)
{
	int rc;

	tell_cpu(local);
	rc = writer_put(&local->out, from, size);
	if (!rc)
		note_put(local, size);
	return rc;
}

static size_t room(const struct local *local)
{
	return local->limit - MIN(local->limit, writer_unconsumed(&local->out));
}

static ssize_t send_on_lane(struct local *local, struct cursor *from)
{
	size_t wanted = from->left;
	int rc = 0;

	if (room(local) < from->left)
		writer_reclaim(&local->out);
	if (room(local) && !check_for_raw_writes(local))
		return -EAGAIN;
	while (from->left && room(local) && !rc)
		rc = put(local, from, MIN(MIN(from->left, room(local)), PIPE_BURST));
	if (rc < 0)
		local_request_return(local, RETURN_ORDERLY,
				     rc == -ENOMEM ? REASON_MEMORY : REASON_PEER);
	else
		sending_note_room(local);
	return from->left < wanted ? (ssize_t)(wanted - from->left) : -EAGAIN;
}

static ssize_t send_on_tcp(struct local *local, struct cursor *from, int flags)
{
	ssize_t rc;

	local->lane.tcp_news = true;
	if (!local_is_holding(local) || !from->left)
		return rounds_send(local, from, flags);
	rc = flow_send_at_most(local->lane.flow, from, local->allowance, flags);
	local->allowance -= (uint32_t)MAX(rc, 0);
	return rc;
}

/*
 * TCP takes one more write for a peer that has closed, and learns from the reset that answers it.
 */
static ssize_t send_to_closed(struct local *local, struct cursor *from)
{
	size_t size = MIN(from->left, local->limit ? local->limit : PIPE_BURST);

	cursor_skip(from, size);
	local->ending |= ENDED_RESET;
	local->lane.flow->error = EPIPE;
	local->lane.changed = true;
	return (ssize_t)size;
}

ssize_t local_send(struct local *local, struct cursor *from, int flags)
{
	/* Once the kernel knows of our shutdown, it may have an error to give first. */
	if (ending_stops_writes(local->ending) &&
	    (local->tx != OUT_DONE || local_shows_ending(local)))
		return -EPIPE;
	if (local_shows_ending(local) && (local->tcp_events & POLLHUP))
		return from->left ? send_to_closed(local, from) : 0;
	if (local->tx == OUT_TCP || local->tx == OUT_DONE)
		return send_on_tcp(local, from, flags);
	if (!from->left)
		return 0;
	return local->tx == OUT_LANE ? send_on_lane(local, from) : -EAGAIN;
}

static void wake_sender(struct local *local)
{
	_Atomic uint64_t *room_at = &local->in.slot->room_at;
	uint64_t at = atomic_load(room_at);

	if (at && at - 1 <= local->in.at.count && atomic_compare_exchange_strong(room_at, &at, 0))
		doorbell_wake(local->peer, local->in.slot);
}

static bool take(struct local *local, struct cursor *to, size_t size, int flags)
{
	if (!reader_take(&local->in, to, size, flags))
		return false;
	local->lane.has_shown |= flags & MSG_PEEK;
	if (flags & MSG_PEEK)
		return true;
	flow_count_received(local->lane.flow, size);
	local->calls++;
	wake_sender(local);
	/* A reply suggests that the request has been read. */
	if (local->out.chunks && local->tx == OUT_LANE && !local->full)
		writer_reclaim(&local->out);
	return true;
}

static size_t take_kept(struct local *local, struct cursor *to, int flags)
{
	size_t size = MIN(to->left, local_kept(local));

	if (size)
		cursor_put(to, flags & MSG_TRUNC ? NULL : local->kept.bytes + local->kept.start,
			   size);
	if (flags & MSG_PEEK)
		return size;
	local->kept.start += (uint32_t)size;
	flow_count_received(local->lane.flow, size);
	return size;
}

/* The bytes of TCP's that the program may read now. Only the last look can vouch for them. */
static size_t tcp_unread(const struct local *local)
{
	return local->rx == IN_READY || local->rx == IN_REPLAY
		       ? local->queued
		       : MIN(local->queued, local_tcp_left(local));
}

static ssize_t take_from_tcp(struct local *local, struct cursor *to, int flags)
{
	size_t size = MIN(to->left, tcp_unread(local));
	ssize_t rc = size ? flow_receive_at_most(local->lane.flow, to, size, flags) : 0;

	if (rc <= 0 || (flags & MSG_PEEK))
		return rc;
	local->queued -= (uint32_t)rc;
	local_tell_tcp_read(local);
	if (local->rx == IN_LANE && !local_tcp_left(local))
		wake_sender(local);
	return rc;
}

/* The peer has frozen the lane in the midst of a receive, which must not lose what was shown. */
static ssize_t take_resent(struct local *local, struct cursor *to, int flags)
{
	ssize_t rc;

	if (flags & MSG_PEEK)
		return 0;
	local_step(local);
	if (local->rx == IN_DONE) {
		rc = flow_receive(local->lane.flow, to, flags);
		local->lane.tcp_news = true;
	} else {
		rc = take_from_tcp(local, to, flags);
	}
	if (rc >= 0 && local->rx == IN_KEPT && !local_tcp_left(local))
		rc += (ssize_t)take_kept(local, to, flags);
	if (rc < 0 && rc != -EAGAIN && rc != -EFAULT)
		local->lane.flow->error = (int)-rc;
	return MAX(rc, 0);
}

static bool stream_has_ended(const struct local *local)
{
	if (local->rx == IN_REPLAY || local_tcp_left(local))
		return local->ending & ENDED_READS;
	return ending_stops_reads(local->ending);
}

ssize_t local_receive(struct local *local, struct cursor *to, int flags)
{
	uint64_t tcp_left = local_tcp_left(local);
	size_t wanted = to->left;
	ssize_t done;

	/* A receive that is not quick has had to wait, as a rule, so the stream is not dense. */
	local->streak = 0;
	if (local->rx == IN_TCP || local->rx == IN_DONE) {
		done = flow_receive(local->lane.flow, to, flags);
		/* Only the return can tell whether the peer has left our bytes unread. */
		return !done && wanted && (local->tx == OUT_LANE || local->answer_by != NEVER) &&
				       !(local->ending & ENDED_READS)
			       ? -EAGAIN
			       : done;
	}
	done = take_from_tcp(local, to, flags);
	if (done < 0)
		return done;
	if ((uint64_t)done == tcp_left && local->rx == IN_KEPT) {
		done += (ssize_t)take_kept(local, to, flags);
	} else if ((uint64_t)done == tcp_left && local->rx == IN_LANE) {
		size_t size = MIN(to->left, reader_unread(&local->in));

		if (size && !take(local, to, size, flags))
			return done ? done + take_resent(local, to, flags) : -EAGAIN;
		done += (ssize_t)size;
	}
	if (done || (!wanted && local_unread(local)))
		return done;
	if (local->latched && !local->lane.flow->error)
		return -ECONNRESET;
	return stream_has_ended(local) ? 0 : -EAGAIN;
}

size_t local_unread(const struct local *local)
{
	size_t on_tcp = tcp_unread(local);

	if (local->rx == IN_TCP || local->rx == IN_DONE)
		return flow_queued(local->lane.flow);
	if (on_tcp < local_tcp_left(local))
		return on_tcp;
	return on_tcp + (local->rx == IN_LANE ? reader_unread(&local->in) : local_kept(local));
}

/* Bytes on the lane are the peer's already. */
size_t local_unsent(const struct local *local)
{
	return local->tx == OUT_RESEND ? local->out.written - local->resent : 0;
}

static bool is_writable(const struct local *local)
{
	if (local->tx == OUT_TCP || local->tx == OUT_DONE)
		return (local->tcp_events & POLLOUT) &&
		       (!local_is_holding(local) || local->allowance);
	return local->tx == OUT_LANE && !local->full;
}

uint32_t local_events(const struct local *local)
{
	uint32_t events = is_writable(local) ? POLLOUT : 0;

	if (local->rx == IN_TCP || local->rx == IN_DONE) {
		events |= local->tcp_events & (POLLIN | POLLPRI | FLOW_ENDED);
		events |= ending_events(local->ending & (ENDED_READS | ENDED_WRITES));
	} else {
		events |= local_unread(local) >= (size_t)local->lane.flow->low_water ? POLLIN : 0;
		if (local->rx == IN_KEPT && !local_shows_ending(local))
			events |= local->tcp_events & FLOW_ENDED;
		/* The end of the stream comes behind bytes that may not have arrived. */
		events |= ending_events(local->rx == IN_REPLAY ||
							local->queued < local_tcp_left(local)
						? local->ending & ~(unsigned int)ENDED_PEER
						: local->ending);
	}
	/* The kernel does not know of a shutdown that is still due. */
	return events | ((events & POLLRDHUP) && (local->ending & ENDED_WRITES) ? POLLHUP : 0);
}

int local_tcp_state(const struct local *local)
{
	int ours = ending_state(local->ending);
	int kernels = ours == TCP_CLOSE || local->phase == LOCAL_UP || local_shows_ending(local)
			      ? ours
			      : flow_state(local->lane.flow);

	return kernels == TCP_ESTABLISHED ? ours : kernels;
}

static void end_sending(struct local *local)
{
	local->ends_second |= (local->ending & (ENDED_PEER | ENDED_WRITES)) == ENDED_PEER;
	local->ending |= ENDED_WRITES;
}

int local_shutdown(struct local *local, int how)
{
	int fd = local->lane.flow->fd;

	if (local_tcp_state(local) == TCP_CLOSE)
		return -ENOTCONN;
	if (how != SHUT_RD && local->tx == OUT_DONE)
		os_call(shutdown, fd, SHUT_WR);
	else if (how != SHUT_RD)
		local->fin_due = true;
	if (how != SHUT_RD) {
		local->lane.flow->will->fin_due = true;
		end_sending(local);
		/* A FIN in the lane would overtake bytes that a raw write has put on TCP. */
		if (local->tx == OUT_LANE && flow_wrote_unseen(local->lane.flow))
			local_request_return(local, RETURN_ORDERLY, REASON_UNSEEN);
		if (local->phase == LOCAL_UP)
			local->idle_at = MIN(local->idle_at, clock_now() + UNREAD_SPAN);
	}
	if (how != SHUT_WR)
		local->ending |= ENDED_READS;
	/* TCP answers a byte with a reset once it is shut down both ways, so leave that to the
	 * kernel. */
	if (how != SHUT_WR && local->rx >= IN_KEPT)
		os_call(shutdown, fd, SHUT_RD);
	else if (local->rx == IN_LANE && local_is_shut_both_ways(local))
		local_request_return(local, RETURN_ORDERLY, REASON_HALF_CLOSED);
	else if (local->rx < IN_LANE && (local->ending & ENDED_READS))
		local_request_return(local, RETURN_HAND_OVER, REASON_HALF_CLOSED);
	local->lane.edges |= POLLIN | POLLOUT | POLLRDHUP;
	local->lane.tcp_news = true;
	return 0;
}

void local_close(struct local *local)
{
	struct flow *flow = local->lane.flow;

	/* Once both streams have ended, TCP has no connection left to reset. */
	if ((local->ending & ENDED_PEER) && (local->ending & ENDED_WRITES)) {
		flow->options.linger.l_onoff = 0;
		if (!flow->options.borrowed)
			flow_set_resetting(flow->fd, false);
	}
	local->closed = true;
	end_sending(local);
	local_request_return(local, RETURN_ORDERLY, REASON_CLOSED);
}

bool local_progress(struct local *local)
{
	uint64_t arrived = local->in.arrived;

	if (local->rx != IN_LANE || local->tx != OUT_LANE)
		return false;
	reader_look(&local->in);
	if (local->in.arrived != arrived)
		local->lane.edges |= POLLIN;
	return true;
}

bool local_is_steady(const struct local *local)
{
	return local->phase == LOCAL_UP && local->rx == IN_LANE && local->tx == OUT_LANE &&
	       !local->lane.tcp_news && local->lane.requested == RETURN_NONE && !local->ending &&
	       !local->full && !local->in.sealed && !local->in.spoiled && !local->out.spoiled &&
	       local->lane.flow->received.bytes >= local->tcp_until &&
	       (!local->out.chunks || local->sweep_at != NEVER) && local->stall_at == NEVER &&
	       !(local->resting && local_traffic(local) != local->idle_mark) &&
	       atomic_load(&local->in.slot->state) == local->peer_state &&
	       !peer_is_dead(local->peer) && !local->peer->gone;
}

bool local_progress_steadily(struct local *local)
{
	return local_progress(local) && local_is_steady(local);
}

uint32_t local_take_link_edges(struct local *local)
{
	uint32_t edges = local->lane.edges;

	local->lane.edges = 0;
	return edges;
}

bool local_send_in_block(struct local *local, const void *bytes, size_t size)
{
	struct writer *out = &local->out;

	if (size > writer_block_room(out) ||
	    writer_unconsumed(out) + size > local_full_mark(local) || local->resting ||
	    !local_is_steady(local) || !check_for_raw_writes(local))
		return false;
	/* A stream tells its core once for each block. */
	if (local->streak != STREAM_CALLS)
		tell_cpu(local);
	if (writer_put_in_block(out, bytes, size))
		return false;
	note_put(local, size);
	return true;
}

bool local_send_quickly(struct local *local, const void *bytes, size_t size, bool hold)
{
	struct iovec part;
	struct cursor from = cursor_over(&part, (void *)bytes, size);

	(void)hold;
	if (size > room(local) || size > PIPE_BURST || !check_for_raw_writes(local) ||
	    put(local, &from, size))
		return false;
	sending_note_room(local);
	return true;
}

size_t local_receive_quickly(struct local *local, void *buffer, size_t size)
{
	struct iovec part;
	struct cursor to = cursor_over(&part, buffer, size);

	if (!take(local, &to, size, 0))
		return 0;
	local->streak = MIN(local->streak, 0) - (local->streak > -STREAM_CALLS);
	if (local->streak == -STREAM_CALLS && !reader_unread(&local->in))
		local->caught_up_at = clock_now();
	return size;
}

int64_t local_caught_up_at(const struct local *local)
{
	return local->streak == -STREAM_CALLS && !reader_unread(&local->in) ? local->caught_up_at
									    : 0;
}
