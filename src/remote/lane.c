/* Makes and frees a lane over RDMA, and tells its owner what it needs. */
#include "core/os.h"
#include "core/service.h"
#include "rdma/rdma.h"
#include "remote/internal.h"

#include <sys/mman.h>

/* The data path reads no clock, so the idle time is measured in this many steps. */
#define IDLE_CHECKS 8U

struct lane *remote_open(struct flow *flow, struct owner *owner)
{
	const struct route_kind *kind = &route_rdma;
	struct route *route = os_map(kind->size + sizeof(struct remote));
	struct remote *remote;

	if (!route)
		return NULL;
	madvise(route, kind->size + sizeof(*remote), MADV_DONTFORK);
	*route = (struct route){ kind,
				 owner,
				 flow->accepted,
				 flow->local,
				 flow->remote,
				 flow_traffic_class(flow),
				 .due = clock_now() };
	kind->init(route);
	remote = (struct remote *)((char *)route + kind->size);
	if (!stashes_fit(remote, RING_MIN)) {
		munmap(route, kind->size + sizeof(*remote));
		return NULL;
	}
	remote->deadline = remote->hold_until = remote->reset_at = NEVER;
	remote->stall_at = remote->fin_by = remote->fragment_until = NEVER;
	remote->refuse_from = remote->idle_mark = UINT64_MAX;
	remote->idle_check_at = flow->terms.idle_span == NEVER ? NEVER : 1;
	remote->quiet_check_at = 1;
	remote->voucher = -1;
	remote->turn_until = clock_now() + flow_turn(flow);
	remote->lane = (struct lane){ .flow = flow, .identity = os_socket_cookie(flow->fd) };
	remote->meeting.head_seen = (uint8_t)MIN(flow->received.bytes, FLOW_HEAD);
	remote->route = route;
	return &remote->lane;
}

void remote_free(struct remote *remote)
{
	pending_leave(remote->lane.flow);
	vouch_end(remote);
	route_free(remote->route);
	remote->lane.flow->options.borrowed = false;
	remote->lane.flow->lanes_mark = 0;
	stashes_free(remote);
	munmap(remote->route, remote->route->kind->size + sizeof(*remote));
}

enum lane_stage remote_phase(const struct remote *remote)
{
	if (remote->phase <= PHASE_UP && !remote->leave.reason)
		return remote->phase == PHASE_UP ? LANE_UP : LANE_MOVING;
	return remote->rx == RX_CUT ? LANE_CUT : LANE_RETURNING;
}

static uint64_t traffic(const struct remote *remote)
{
	return remote->sent + remote->consumed + remote->stream->rx.arrived;
}

/* A search that is in touch with its peer, or has not begun, goes on. */
static void check_turn(struct remote *remote, int64_t now)
{
	remote->turn_until = now + flow_turn(remote->lane.flow);
	if (route_is(remote->route, ROUTE_WAITING) && pending_is_wanted(remote->lane.flow))
		remote_request_return(remote, RETURN_ORDERLY, REASON_CROWDED);
}

/* Ends a lane that has long carried nothing, or a search in a crowd. */
static void check_idle(struct remote *remote, int64_t now)
{
	int64_t step = remote->lane.flow->terms.idle_span / IDLE_CHECKS;

	if (remote->phase == PHASE_SEEKING && now >= remote->turn_until)
		check_turn(remote, now);
	if (remote->phase != PHASE_UP || now < remote->idle_check_at)
		return;
	remote->idle_checks = traffic(remote) == remote->idle_mark ? remote->idle_checks + 1 : 0;
	remote->idle_mark = traffic(remote);
	/* On whole steps, so that many lanes share one wake-up. A part of one does not count. */
	remote->idle_check_at = now - now % step + step;
	if (remote->idle_checks > IDLE_CHECKS)
		remote_request_return(remote, RETURN_ORDERLY, REASON_IDLE);
}

/*
 * Settles an end whose program has stopped sending and receiving. Once all of its bytes have been
 * read, the socket gets the program's SO_LINGER back, so that a kill sends a FIN as on TCP. Any
 * sooner, a raw read could meet that FIN ahead of them.
 */
static void check_quiet(struct remote *remote, int64_t now)
{
	const struct flow *flow = remote->lane.flow;
	uint64_t mark = remote->sent + remote->consumed;

	if (remote_phase(remote) != LANE_UP || now < remote->quiet_check_at)
		return;
	remote->quiet_check_at = now - now % QUIET_CHECK + QUIET_CHECK;
	if (remote_is_cramped(remote))
		remote_request_return(remote, RETURN_ORDERLY, REASON_LOCK_LIMIT);
	if (mark != remote->quiet_mark || stash_size(&remote->owed)) {
		remote->quiet_mark = mark;
		remote->said_quiet = false;
	} else if (!remote->said_quiet) {
		remote->said_quiet = stream_say_quiet(remote->stream);
	} else if (!remote_unconsumed(remote)) {
		if (lane_check_fd(&remote->lane))
			os_setsockopt(flow->fd, SOL_SOCKET, SO_LINGER, &flow->options.linger,
				      sizeof(struct linger));
		remote->quiet_check_at = NEVER;
	}
}

/*
 * Returns to TCP if bytes, or an end of stream, have long lain unread. A raw system call or
 * io_uring may be waiting on the kernel's socket, where they do not show. A quiet end minds its own
 * bytes too, since they keep it from settling and the peer may be stopped.
 */
static void check_unread(struct remote *remote, int64_t now)
{
	bool is_open = remote_phase(remote) == LANE_UP && !remote_closed(remote) &&
		       remote->peer_end < END_CLOSE;
	bool has_bytes = is_open && (stream_unread(remote->stream) ||
				     (remote->said_quiet && remote_unconsumed(remote)));
	/* Nothing shows that an end has been read, so any traffic counts as progress. */
	uint64_t mark = ~(remote->sent + remote->consumed);

	if (has_bytes)
		mark = stream_unread(remote->stream) ? remote->consumed
						     : mark + remote_unconsumed(remote);
	if (neglect_check(&remote->neglect, has_bytes || (is_open && remote->peer_ended), mark,
			  now) < STALL_SPAN)
		return;
	remote->neglect.since = 0;
	remote_request_return(remote, RETURN_ORDERLY,
			      has_bytes ? REASON_STALLED : REASON_HALF_CLOSED);
}

COLD void remote_unsettle(struct remote *remote)
{
	if (remote->quiet_check_at != NEVER)
		return;
	if (lane_check_fd(&remote->lane))
		flow_set_resetting(remote->lane.flow->fd, true);
	remote->quiet_check_at = clock_now() + QUIET_CHECK;
	service_schedule(&remote->route->owner->task, remote->quiet_check_at);
}

static void report_refusals(struct remote *remote)
{
	for (; remote->route->refusals; remote->route->refusals--)
		flow_note_refusal(remote->lane.flow);
}

void remote_tick(struct remote *remote, int64_t now)
{
	silence_check(remote, now);
	check_idle(remote, now);
	check_quiet(remote, now);
	check_unread(remote, now);
	route_tick(remote->route, clock_now());
	report_refusals(remote);
}

void remote_on_notice(struct remote *remote, struct notice *notice)
{
	route_on_notice(remote->route, notice);
	report_refusals(remote);
}

bool remote_is_nearly_idle(const struct remote *remote)
{
	return remote->idle_checks >= IDLE_CHECKS - 2 && traffic(remote) == remote->idle_mark;
}

int64_t remote_due(const struct remote *remote)
{
	int64_t due = MIN(MIN(remote->deadline, remote->hold_until),
			  MIN(remote->reset_at, remote->stall_at));

	/* The earliest time, so that the service thread frees the lane or grows a ring at once. */
	if (remote->phase == PHASE_DOWN && !remote_needs_engaging(remote))
		return 1;
	if (remote->phase == PHASE_UP && remote->stream->growth.is_due)
		return 1;
	due = MIN(due, silence_due(remote));
	if (remote->phase == PHASE_SEEKING)
		due = MIN(due, remote->turn_until);
	due = MIN(due, proof_due(remote));
	if (remote_phase(remote) == LANE_UP)
		due = MIN(due, MIN(remote->idle_check_at, remote->quiet_check_at));
	else if (remote->phase == PHASE_UP)
		due = MIN(due, remote->leave.until);
	if (remote->neglect.since)
		due = MIN(due, remote->neglect.since + STALL_SPAN);
	if (remote->fin_due && remote->tx == TX_TCP)
		due = MIN(due, remote->fin_by);
	if (record_is_imminent(remote))
		due = MIN(due, clock_now() + RECORD_CHECK);
	if (remote->rx == RX_EXPECT || remote->rx == RX_LANE)
		due = MIN(due, remote->fragment_until);
	return route_is_busy(remote->route) ? due : MIN(due, remote->route->due);
}

bool remote_needs_engaging(const struct remote *remote)
{
	return (lane_keeps_error(&remote->lane) && !remote_closed(remote) && !remote->leave_by) ||
	       remote->tx != TX_TCP || remote->rx != RX_TCP || remote->fin_due ||
	       remote->shut_rd_due || (remote->phase == PHASE_MEETING && remote->meeting.trusted);
}

static bool is_quiet(const struct remote *remote)
{
	return remote->said_quiet && remote->quiet_mark == remote->sent + remote->consumed;
}

bool remote_has_backlog(const struct remote *remote)
{
	return remote->stream && (remote_phase(remote) != LANE_UP || is_quiet(remote) ||
				  remote_closed(remote) || remote_is_shut_both_ways(remote) ||
				  stash_size(&remote->owed) || stream_has_backlog(remote->stream));
}

bool remote_has_bytes_at_stake(const struct remote *remote)
{
	return remote->tx != TX_TCP ||
	       (remote_hides_arrivals(remote) && flow_unacked(remote->lane.flow));
}

void remote_request_return(struct remote *remote, enum lane_return how, enum reason reason)
{
	if (how <= remote->lane.requested)
		return;
	remote->lane.requested = how;
	remote->lane.return_reason = reason;
	if (how == RETURN_HAND_OVER)
		remote->reset_at = clock_now() + LANE_PATIENCE;
}

bool remote_note_leaving(struct remote *remote, bool leaving)
{
	if (leaving == !!remote->leave_by)
		return false;
	remote->leave_by = leaving ? clock_now() + LAST_RECORD_WAIT : 0;
	return true;
}

void remote_fit_budget(struct remote *remote)
{
	remote->budget = flow_send_budget(remote->lane.flow);
	if (remote->phase == PHASE_UP)
		stream_set_budget(remote->stream, remote->budget);
}

void remote_follow_traffic_class(struct remote *remote)
{
	if (flow_traffic_class(remote->lane.flow) != remote->route->traffic_class)
		remote_request_return(remote, RETURN_ORDERLY, REASON_CLASS);
}

void remote_hold(struct remote *remote)
{
	if (remote->tx != TX_TCP)
		return;
	if (flow_wrote_unseen(remote->lane.flow)) {
		remote_request_return(remote, RETURN_ORDERLY, REASON_UNSEEN);
		return;
	}
	flow_borrow_options(remote->lane.flow);
	remote_fit_budget(remote);
	remote->tx = TX_HELD;
	remote->meeting.proof.hold_until = clock_now() + PAUSE_SPAN;
	if (remote->phase == PHASE_SEEKING)
		remote->hold_until = clock_now() + LANE_SET_UP_SPAN + LANE_HOLD_SPAN;
}

int remote_wait_fd(const struct remote *remote)
{
	return remote->stream ? remote->stream->link->fd : -1;
}

bool remote_arm(struct remote *remote)
{
	return stream_arm(remote->route->stream);
}

bool remote_wake(struct remote *remote)
{
	return remote->route->stream->link->ops->wake(remote->route->stream->link);
}

bool remote_hides_arrivals(const struct remote *remote)
{
	return remote->rx != RX_TCP && remote->rx != RX_CUT;
}

bool remote_is_unlinked(const struct remote *remote)
{
	return route_is(remote->route, ROUTE_FREED);
}

bool remote_is_over(const struct remote *remote)
{
	return remote->phase == PHASE_DOWN && !remote_needs_engaging(remote) &&
	       remote_is_unlinked(remote);
}

/* The kernel frees the link, and a peer that is stopped must not hold the process up. */
bool remote_allows_exit(const struct remote *remote)
{
	return !remote->lane.waits.engaged ||
	       (remote->leave_by && !remote->fin_due && clock_now() >= remote->leave_by &&
		!remote_has_bytes_at_stake(remote));
}
