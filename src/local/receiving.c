/* The peer's direction: its switch to the lane, its return, and its end if the peer has died. */
#include "local/internal.h"

#include <sys/mman.h>

/* The kernel queues a quarter of the receive buffer, or this much, before its window closes. */
#define LEAST_WINDOW KIB(48)

static bool kernel_has_ended(const struct local *local)
{
	return local->tcp_events & FLOW_ENDED;
}

static void look_at_kernel(struct local *local)
{
	struct flow *flow = local->lane.flow;
	uint32_t events = flow_events(flow);
	bool counts = local->rx > IN_TCP && local->rx < IN_DONE;
	uint32_t queued = counts && ((events & POLLIN) || flow->low_water > 1)
				  ? (uint32_t)flow_queued(flow)
				  : 0;

	local->lane.changed |= events != local->tcp_events || queued != local->queued ||
			       (local->lane.tcp_news && !counts);
	local->lane.tcp_news = false;
	local->tcp_events = events;
	local->queued = queued;
}

/* A socket that is shut down both ways has taken its bytes, but the peer's death could yet reset
 * it. */
static bool awaits_peer(const struct local *local)
{
	return local->rx == IN_KEPT && local_is_shut_both_ways(local) && !local->peer_is_dead &&
	       !local->peer_is_ousted && !(local->peer_state & SLOT_DONE) &&
	       !(local->ending & ENDED_RESET);
}

/* The peer writes its words and then uses TCP, so whatever TCP has shown, the words explain. */
void receiving_look(struct local *local)
{
	uint64_t arrived = local->in.arrived;

	if (local->lane.waits.engaged &&
	    (local->lane.tcp_news || local->rx != IN_LANE || local_tcp_left(local)))
		look_at_kernel(local);
	if (!local_is_linked(local) || (local->rx >= IN_KEPT && !awaits_peer(local)))
		return;
	if (!local->peer_is_dead && peer_is_dead(local->peer)) {
		local->peer_is_dead = true;
		local->peer_died_at = clock_now();
		local->translates =
			local->rx == IN_KEPT &&
			(local->in.slot->state & (SLOT_BORROWED | SLOT_DONE)) == SLOT_BORROWED;
		look_at_kernel(local);
	}
	local->peer_state = atomic_load(&local->in.slot->state);
	local->peer_is_ousted |= local->peer_state & SLOT_OUSTED;
	if (local->rx < IN_KEPT)
		reader_look(&local->in);
	if (local->in.arrived != arrived && local->rx == IN_LANE) {
		local->lane.edges |= POLLIN;
		local->lane.changed |= local_tcp_left(local);
	}
}

/* We have read bytes that the sender has not counted. That does no harm while the lane is empty. */
static void overrule_switch(struct local *local)
{
	pipe_seal(local->in.slot);
	reader_look(&local->in);
	local->in.spoiled |= local->in.arrived != 0;
	local->tcp_until = local->lane.flow->received.bytes;
}

static void follow_switch(struct local *local)
{
	const struct flow *flow = local->lane.flow;

	if (local->rx == IN_READY && (local->peer_state & SLOT_SWITCHED)) {
		local->tcp_until = atomic_load(&local->in.slot->switch_at);
		local->rx = IN_LANE;
		/* A sender that froze an untouched lane may be far along TCP by now. */
		if (local->tcp_until < flow->received.bytes && !pipe_is_frozen(local->in.slot))
			overrule_switch(local);
	}
	if (local->rx == IN_LANE && (local->peer_state & SLOT_FIN) &&
	    !(local->ending & ENDED_PEER)) {
		local->ending |= ENDED_PEER;
		local->lane.changed = true;
	}
}

/*
 * Asks the kernel whether a forked process has the peer's socket, and sets peer_is_ousted.
 * A peer that marks its own socket has frozen its direction beforehand. So a mark on a direction
 * that is not frozen was set by a forked process.
 */
static enum far_mark ask_after_peer(struct local *local)
{
	const struct flow *flow = local->lane.flow;
	enum far_mark mark = peer_find_mark(&flow->local, &flow->remote);
	/* Once both FINs have passed, the kernel no longer shows the socket. */
	bool may_be_marked =
		mark == FAR_MARKED ||
		(mark == FAR_GONE && (flow_events(flow) & (POLLHUP | POLLERR)) == POLLHUP);

	local->peer_is_ousted |= (may_be_marked && !pipe_is_frozen(local->in.slot)) ||
				 (local->in.slot->state & SLOT_OUSTED);
	return mark;
}

/* Whether TCP has bytes that neither the peer's shim nor a forked process has put there. */
static bool has_stray_bytes(struct local *local)
{
	if (local->rx != IN_LANE || local->peer_is_dead || local->peer_is_ousted ||
	    (local->queued <= local_tcp_left(local) && !(local->tcp_events & POLLPRI)) ||
	    pipe_is_frozen(local->in.slot))
		return false;
	ask_after_peer(local);
	return !local->peer_is_ousted && !peer_is_dead(local->peer);
}

/* Takes stray bytes for the rest of the stream, if they are known to follow all of the lane's. */
static bool accept_stray_bytes(struct local *local)
{
	pipe_seal(local->in.slot);
	receiving_look(local);
	local->peer_is_ousted |= !local->in.slot->unchecked && !(local->tcp_events & POLLPRI) &&
				 !(local->peer_state & (SLOT_FIN | SLOT_ASTRAY)) &&
				 !local->in.spoiled;
	return local->peer_is_ousted;
}

enum reason receiving_step(struct local *local)
{
	const struct lane_waits *waits = &local->lane.waits;
	enum reason fault = REASON_NONE;

	if (local->rx == IN_TCP && local->phase >= LOCAL_MOVING && local->phase < LOCAL_RETURNING &&
	    waits->engaged && !waits->kernel_readers && !waits->kernel_others) {
		local->rx = IN_READY;
		local_say(local, SLOT_READY, 0);
		local->owes_summons |= local->insists && !(local->peer_state & SLOT_READY);
		receiving_look(local);
	}
	/* A peer that has yet to prove itself can end the attempt, but not the connection. */
	if (local->phase < LOCAL_MOVING)
		return local->in.spoiled ? REASON_PROOF : REASON_NONE;
	follow_switch(local);
	if ((local->in.spoiled || local->out.spoiled) && local->rx < IN_KEPT)
		fault = REASON_PEER_GONE;
	else if (((local->peer_state & SLOT_ASTRAY) && local->rx < IN_KEPT) ||
		 has_stray_bytes(local))
		fault = flow_detail(local->lane.flow, REASON_UNSEEN, "at the other end");
	if (fault)
		flow_give_up(local->lane.flow, fault);
	if (fault && !(fault == REASON_UNSEEN && accept_stray_bytes(local)))
		receiving_cut(local);
	return fault;
}

static void enter(struct local *local, enum local_rx rx)
{
	local->rx = rx;
	if (local->tx != OUT_GRACE)
		local->deadline = NEVER;
	local_hold(local, HOLD_STEP);
}

void receiving_drop_kept(struct local *local)
{
	if (local->kept.bytes)
		munmap(local->kept.bytes, local->kept.size);
	local->kept.bytes = NULL;
	local->kept.start = local->kept.end = 0;
}

static struct cursor open_kept(struct local *local, struct iovec *part, size_t size)
{
	local->kept.bytes = size ? os_map(size) : NULL;
	local->kept.size = local->kept.end = local->kept.bytes ? (uint32_t)size : 0;
	return cursor_over(part, local->kept.bytes, local->kept.size);
}

/* A reset empties the kernel's queue too, so its bytes go in front of the lane's. */
void receiving_cut(struct local *local)
{
	struct flow *flow = local->lane.flow;
	bool on_lane = local->rx == IN_LANE && !local->in.spoiled;
	size_t from_lane = on_lane ? reader_unread(&local->in) : 0;
	size_t from_tcp = on_lane ? MIN(local_tcp_left(local), flow_queued(flow)) : 0;
	struct iovec part;

	if (local->rx != IN_KEPT) {
		struct cursor to;

		from_lane = from_tcp == local_tcp_left(local) ? from_lane : 0;
		to = open_kept(local, &part, from_tcp + from_lane);
		if (to.left && (!from_tcp || flow_peek(flow, local->kept.bytes, from_tcp))) {
			to = cursor_over(&part, local->kept.bytes + from_tcp, from_lane);
			if (from_lane)
				reader_take(&local->in, &to, from_lane, 0);
		}
		local->kept.end -= (uint32_t)to.left;
	} else if (local_tcp_left(local)) {
		receiving_drop_kept(local);
	}
	flow_reset(flow->fd);
	/* An end of file that the program has been promised stands only if no byte is missing. */
	if (!on_lane || reader_unread(&local->in))
		local->ending &= ~(unsigned int)ENDED_PEER;
	local->latched = !(local->ending & ENDED_PEER);
	flow->error = ending_reset_error(local->ending);
	local->ending |= ENDED_RESET;
	local->tcp_until = 0;
	local->translates = false;
	enter(local, IN_KEPT);
}

static void leave(struct local *local)
{
	int fd = local->lane.flow->fd;
	bool awaits_fin = (local->ending & ENDED_PEER) && !reader_unread(&local->in) &&
			  !local_tcp_left(local) && !local->closed;

	/* The program has seen the end of the stream, and its FIN may be long in coming. */
	if ((local->ending & ENDED_READS) || (awaits_fin && !kernel_has_ended(local)))
		os_call(shutdown, fd, SHUT_RD);
	if (local->tx == OUT_DONE)
		flow_restore_options(local->lane.flow);
	/* The peer's resend would provoke the reset too, but might come just behind our FIN. */
	if (local->closed && local->rx < IN_KEPT && reader_unread(&local->in))
		flow_set_resetting(fd, true);
	receiving_drop_kept(local);
	enter(local, IN_DONE);
	local->lane.tcp_news = true;
}

/* Takes the last size bytes out of the shared memory, since no resend could bring them. */
static void keep_rest(struct local *local, size_t size)
{
	struct iovec part;
	struct cursor to = open_kept(local, &part, size);
	bool whole = to.left == size;

	if (size && local->tx == OUT_DONE)
		flow_borrow_options(local->lane.flow);
	if (size && whole)
		whole = local->peer_is_dead ? reader_salvage(&local->in, &to, size)
					    : reader_take(&local->in, &to, size, 0);
	/* If a live peer has just frozen the lane, the next step follows that. */
	if (!whole && !local->peer_is_dead && pipe_is_frozen(local->in.slot)) {
		receiving_drop_kept(local);
		local->rx = IN_REPLAY;
		return;
	}
	local->in.at.count = local->in.arrived;
	if (local->ending & ENDED_READS)
		os_call(shutdown, local->lane.flow->fd, SHUT_RD);
	local->translates = local->peer_is_dead && (local->peer_state & SLOT_BORROWED) &&
			    !writer_unconsumed(&local->out);
	enter(local, IN_KEPT);
	if (whole)
		return;
	receiving_drop_kept(local);
	local->ending &= ~(unsigned int)ENDED_PEER;
	receiving_cut(local);
}

void receiving_keep(struct local *local)
{
	reader_look(&local->in);
	keep_rest(local, reader_unread(&local->in));
}

/* Returns once so many bytes are queued, or at least `enough` and no more are coming. */
static void await_queued(struct local *local, uint64_t wanted, uint32_t enough)
{
	struct naps naps = { .deadline = clock_now() + ENDING_WAIT };
	uint32_t before = 0;

	for (look_at_kernel(local); local->queued < wanted; look_at_kernel(local)) {
		bool is_cut_short =
			peer_is_dead(local->peer) && !(local->in.slot->state & SLOT_DONE);

		if ((local->queued >= enough && local->queued == before) || is_cut_short ||
		    kernel_has_ended(local) || flow_read_unseen(local->lane.flow) || !os_nap(&naps))
			return;
		before = local->queued;
		/* A receive, even one that only peeks, tells the sender of a larger window. */
		if (local->queued)
			flow_peek(local->lane.flow, &(char){ 0 }, 1);
	}
}

/*
 * The program may have been told of the bytes that the peer has frozen, and TCP never takes such
 * bytes back. So wait a moment for their resend: for all of it if the program may know the count,
 * and otherwise for as much as the kernel takes.
 */
static void await_resend(struct local *local)
{
	struct flow *flow = local->lane.flow;
	int buffer = os_get_int(flow->fd, SOL_SOCKET, SO_RCVBUF);
	uint32_t surely_fits = (uint32_t)CLAMP(buffer / 4, 1, (int)LEAST_WINDOW);
	uint64_t wanted = local_tcp_left(local) + reader_unread(&local->in);
	int locks;

	if (!local->lane.has_shown || wanted <= surely_fits) {
		await_queued(local, wanted, surely_fits);
		return;
	}
	locks = flow_widen_window(flow, wanted);
	await_queued(local, wanted, UINT32_MAX);
	flow_restore_window(flow, locks, buffer);
}

static void follow_replay(struct local *local)
{
	uint64_t on_tcp = local->lane.flow->received.bytes + local->queued;
	uint64_t replayed = on_tcp - MIN(on_tcp, local->tcp_until);
	size_t missing = reader_unread(&local->in) - MIN(reader_unread(&local->in), replayed);
	bool is_stuck = false;

	/*
	 * If the socket lives on in another process, the rest of a dead peer's resend never comes.
	 */
	if (local->peer_is_dead && local->tx == OUT_DONE) {
		local->deadline =
			local->queued ? NEVER : MIN(local->deadline, clock_now() + STALL_SPAN);
		is_stuck = clock_now() >= local->deadline;
	}
	if (local->peer_is_dead && (kernel_has_ended(local) || !missing || is_stuck)) {
		local->tcp_until = MIN(MAX(on_tcp, local->tcp_until),
				       local->tcp_until + reader_unread(&local->in));
		keep_rest(local, missing);
		if (missing && !kernel_has_ended(local))
			receiving_cut(local);
	} else if (kernel_has_ended(local) && missing && !(local->tcp_events & POLLERR)) {
		receiving_cut(local);
	} else if (kernel_has_ended(local)) {
		leave(local);
	}
}

/* Decides, once the kernel shows it, how a connection ends whose peer will do no more. */
static void follow_ending(struct local *local)
{
	struct flow *flow = local->lane.flow;
	bool was_reset = local->tcp_events & POLLHUP;
	bool awaits_reset =
		local->peer_is_dead && (local->ending & ENDED_PEER) && !kernel_has_ended(local);

	if (local->ending & ENDED_RESET)
		return;
	/* Our death must reset a connection that has bytes unread. */
	if (local_kept(local) && local->tx == OUT_DONE)
		flow_borrow_options(flow);
	if (kernel_has_ended(local) && local->queued < local_tcp_left(local)) {
		/* The bytes before the kept ones will never come, and the kernel says so itself. */
		receiving_drop_kept(local);
		local->tcp_until = 0;
		local->ending &= ~(unsigned int)ENDED_PEER;
		local->translates = false;
	}
	if (local->queued > local_tcp_left(local) || flow->sent.bytes != local->in.slot->tcp_read ||
	    (kernel_has_ended(local) && !was_reset))
		local->translates = false;
	if (local->translates && was_reset && !(local->ending & ENDED_PEER)) {
		local->ending |= ENDED_PEER;
		local->lane.changed = true;
	}
	/* A reset behind a half-close leaves the end of the stream as it is. */
	if (!local->translates && was_reset && local->peer_is_dead &&
	    (local->ending & ENDED_PEER) && local->queued == local_tcp_left(local)) {
		os_get_int(flow->fd, SOL_SOCKET, SO_ERROR);
		flow->error = ending_reset_error(local->ending);
		flow->will->error = flow->error;
		local->ending |= ENDED_RESET;
	} else if (!local->translates && !local_kept(local) && !awaits_reset &&
		   (!awaits_peer(local) || local_must_leave(local))) {
		leave(local);
	}
}

/* The next holder of the socket must find the rest of the stream there, or an error. */
static void abandon(struct local *local)
{
	struct flow *flow = local->lane.flow;
	bool is_put_back = !local->closed && rest_put_back(local);

	if (is_put_back)
		local->ending &= ~(unsigned int)ENDED_PEER;
	else if (local_kept(local) || flow->error)
		flow_reset(flow->fd);
	flow_take_error(flow);
	leave(local);
}

/* The peer may have resent any part of what is unread, just before it died. */
static void keep_late(struct local *local)
{
	receiving_look(local);
	if (local->peer_state & SLOT_DONE)
		leave(local);
	else if (reader_unread(&local->in))
		receiving_cut(local);
	else
		keep_rest(local, 0);
}

/*
 * Marks our socket, so that no forked process goes on at the other end until the peer has resent.
 * If we cannot see whether one has done so already, only the peer's own answer will do.
 */
static void rely_on_resend(struct local *local)
{
	struct naps naps = { .deadline = clock_now() + ENDING_WAIT };

	peer_mark_left(local->lane.flow->fd, true);
	local->lane.flow->is_marked = true;
	if (local->peer_is_dead || ask_after_peer(local) != FAR_UNKNOWN)
		return;
	local_summon_peer(local);
	while (!pipe_is_frozen(local->in.slot) && os_nap(&naps))
		continue;
	local->peer_is_ousted |= !pipe_is_frozen(local->in.slot);
}

void receiving_return(struct local *local)
{
	bool is_empty = local->in.sealed && !local->in.arrived && local->rx == IN_READY;

	if (local->rx == IN_LANE && reader_unread(&local->in) && pipe_is_frozen(local->in.slot)) {
		local->rx = IN_REPLAY;
		if (!local_must_leave(local))
			await_resend(local);
		receiving_look(local);
		return;
	}
	if (local->rx == IN_TCP || is_empty ||
	    (local->rx < IN_KEPT && (local->peer_state & SLOT_DONE)))
		leave(local);
	if (local->rx == IN_READY && (local->peer_is_dead || kernel_has_ended(local)))
		leave(local);
	if (local->rx < IN_KEPT && local_must_leave(local) && reader_unread(&local->in) &&
	    !local->closed)
		rely_on_resend(local);
	if (local->rx == IN_REPLAY)
		follow_replay(local);
	else if (local->rx == IN_LANE &&
		 (local->peer_is_dead || local->peer_is_ousted || kernel_has_ended(local) ||
		  local_is_shut_both_ways(local)))
		keep_rest(local, reader_unread(&local->in));
	if (local->rx == IN_KEPT)
		follow_ending(local);
	if (local->rx < IN_KEPT && local_must_leave(local)) {
		pipe_freeze(local->in.slot);
		local->owes_summons |= reader_unread(&local->in) || !local->closed;
		/* A peer that died just before the freeze will resend nothing. */
		if (local->rx == IN_LANE && !local->peer_is_dead && peer_is_dead(local->peer))
			keep_late(local);
		/* Nor will one that has just left the rest to us, after a raw write. */
		else if (reader_unread(&local->in) && (local->in.slot->state & SLOT_OUSTED))
			receiving_cut(local);
		else
			leave(local);
	}
	/* An exec may fail, and the program then still wants what is kept. */
	if (lane_is_handing_over(&local->lane) ? local->rx == IN_KEPT || local->lane.flow->error
					       : local->rx == IN_KEPT && local->closed)
		abandon(local);
}
