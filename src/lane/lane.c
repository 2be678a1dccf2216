/* Makes and frees a lane, and tells its owner what it needs. */
#include "core/os.h"
#include "lane/internal.h"
#include "rdma/rdma.h"

#include <sys/mman.h>

/* The data path reads no clock, so the idle time is measured in this many steps. */
#define IDLE_CHECKS 8U

struct lane *lane_open(struct flow *flow, struct owner *owner)
{
	const struct route_kind *kind = flow->carrier == SIDELANE_SHM ? &route_shm : &route_rdma;
	struct route *route = os_map(kind->size + sizeof(struct lane_memory));
	struct lane_memory *memory;
	struct lane *lane;

	if (!route)
		return NULL;
	madvise(route, kind->size + sizeof(*memory), MADV_DONTFORK);
	*route = (struct route){ kind,	      owner,	    flow->accepted,
				 flow->local, flow->remote, .due = clock_now() };
	kind->init(route);
	memory = (struct lane_memory *)((char *)route + kind->size);
	lane = &memory->lane;
	lane->deadline = lane->hold_until = lane->reset_at = NEVER;
	lane->stall_at = lane->fin_by = lane->fragment_until = NEVER;
	lane->refuse_from = lane->idle_mark = UINT64_MAX;
	lane->idle_check_at = flow->terms.idle_span == NEVER ? NEVER : 1;
	lane->turn_until = clock_now() + flow_turn(flow);
	lane->owed = (struct stash){ memory->held, memory->held };
	lane->kept = (struct stash){ memory->kept, memory->kept };
	lane->identity = flow_identity(flow->fd);
	lane->flow = flow;
	lane->meeting.head_seen = (uint8_t)MIN(flow->received.bytes, FLOW_HEAD);
	lane->route = route;
	return lane;
}

void lane_free(struct lane *lane)
{
	pending_leave(lane->flow);
	route_free(lane->route);
	lane->flow->options.borrowed = lane->flow->mark_lowered = false;
	munmap(lane->route, lane->route->kind->size + sizeof(struct lane_memory));
}

enum lane_stage lane_stage(const struct lane *lane)
{
	if (!lane)
		return LANE_NONE;
	if (lane->phase <= PHASE_UP)
		return lane->phase == PHASE_UP ? LANE_UP : LANE_MOVING;
	return lane->rx == RX_CUT ? LANE_CUT : LANE_RETURNING;
}

bool lane_check_fd(struct lane *lane)
{
	if (lane->flow->fd >= 0 && flow_identity(lane->flow->fd) != lane->identity) {
		flow_give_up(lane->flow, REASON_UNSEEN);
		lane->flow->fd = -1;
	}
	return lane->flow->fd >= 0;
}

static uint64_t traffic(const struct lane *lane)
{
	return lane->sent + lane->consumed + lane->stream->rx.arrived;
}

/* A search that is in touch with its peer, or has not begun, goes on. */
static void check_turn(struct lane *lane, int64_t now)
{
	lane->turn_until = now + flow_turn(lane->flow);
	if (route_is(lane->route, ROUTE_WAITING) && pending_is_wanted(lane->flow))
		lane_request_return(lane, RETURN_ORDERLY, REASON_CROWDED);
}

/* Ends a lane that has long carried nothing, or a search in a crowd. */
static void check_idle(struct lane *lane, int64_t now)
{
	int64_t step = lane->flow->terms.idle_span / IDLE_CHECKS;

	if (lane->phase == PHASE_SEEKING && now >= lane->turn_until)
		check_turn(lane, now);
	if (lane->phase != PHASE_UP || now < lane->idle_check_at)
		return;
	lane->idle_checks = traffic(lane) == lane->idle_mark ? lane->idle_checks + 1 : 0;
	lane->idle_mark = traffic(lane);
	/* On whole steps, so that many lanes share one wake-up. A part of one does not count. */
	lane->idle_check_at = now - now % step + step;
	if (lane->idle_checks > IDLE_CHECKS)
		lane_request_return(lane, RETURN_ORDERLY, REASON_IDLE);
}

static void report_refusals(struct lane *lane)
{
	for (; lane->route->refusals; lane->route->refusals--)
		flow_note_refusal(lane->flow);
}

void lane_tick(struct lane *lane, int64_t now)
{
	check_idle(lane, now);
	route_tick(lane->route, clock_now());
	report_refusals(lane);
}

void lane_on_notice(struct lane *lane, struct notice *notice)
{
	route_on_notice(lane->route, notice);
	report_refusals(lane);
}

bool lane_is_nearly_idle(const struct lane *lane)
{
	return lane->idle_checks >= IDLE_CHECKS - 2 && traffic(lane) == lane->idle_mark;
}

int64_t lane_due(const struct lane *lane)
{
	int64_t due =
		MIN(MIN(lane->deadline, lane->hold_until), MIN(lane->reset_at, lane->stall_at));

	/* The earliest time there is, so that the service thread frees the lane at once. */
	if (lane->phase == PHASE_DOWN && !lane_needs_engaging(lane))
		return 1;
	if (lane->phase == PHASE_SEEKING)
		due = MIN(due, lane->turn_until);
	if (lane->phase == PHASE_UP)
		due = MIN(due, lane->idle_check_at);
	if (lane->fin_due && lane->tx == TX_TCP)
		due = MIN(due, lane->fin_by);
	if (lane->rx == RX_EXPECT || lane->rx == RX_LANE)
		due = MIN(due, lane->fragment_until);
	return lane->route->busy ? due : MIN(due, lane->route->due);
}

/* The kernel's poll cannot show an error that a resend has taken from the socket. */
static bool keeps_error(const struct lane *lane)
{
	return lane->flow->error && lane->waits.engaged && lane->end == END_OPEN &&
	       lane->requested < RETURN_UNLINK && !lane->leave_by;
}

bool lane_needs_engaging(const struct lane *lane)
{
	return keeps_error(lane) || lane->tx != TX_TCP || lane->rx != RX_TCP || lane->fin_due ||
	       lane->shut_rd_due || (lane->phase == PHASE_MEETING && lane->meeting.trusted);
}

bool lane_has_backlog(const struct lane *lane)
{
	return lane->stream &&
	       (lane->phase != PHASE_UP || lane_closed(lane) || lane_is_shut_both_ways(lane) ||
		stash_size(&lane->owed) || stream_has_backlog(lane->stream));
}

bool lane_has_bytes_at_stake(const struct lane *lane)
{
	return lane->tx != TX_TCP || (lane_hides_arrivals(lane) && flow_unacked(lane->flow));
}

void lane_request_return(struct lane *lane, enum lane_return how, enum reason reason)
{
	if (how <= lane->requested)
		return;
	lane->requested = how;
	lane->return_reason = reason;
	if (how == RETURN_HAND_OVER)
		lane->reset_at = clock_now() + LANE_PATIENCE;
}

void lane_note_tcp_news(struct lane *lane)
{
	lane->tcp_news = true;
}

void lane_note_waits(struct lane *lane, struct lane_waits waits)
{
	lane->waits = waits;
}

bool lane_note_leaving(struct lane *lane, bool leaving)
{
	if (leaving == !!lane->leave_by)
		return false;
	lane->leave_by = leaving ? clock_now() + LAST_RECORD_WAIT : 0;
	return true;
}

void lane_fit_budget(struct lane *lane)
{
	lane->budget = flow_send_budget(lane->flow);
	if (lane->phase == PHASE_UP)
		stream_set_budget(lane->stream, lane->budget);
}

void lane_hold(struct lane *lane)
{
	if (lane->tx != TX_TCP)
		return;
	flow_borrow_options(lane->flow);
	lane_fit_budget(lane);
	lane->tx = TX_HELD;
	if (lane->phase == PHASE_SEEKING)
		lane->hold_until = clock_now() + LANE_SET_UP_SPAN + LANE_HOLD_SPAN;
}

uint32_t lane_take_edges(struct lane *lane)
{
	uint32_t edges = lane->edges | (lane->changed ? LANE_CHANGED : 0);

	lane->edges = 0;
	lane->changed = false;
	return edges;
}

int lane_wait_fd(const struct lane *lane)
{
	return lane->stream ? lane->stream->link->fd : -1;
}

bool lane_arm(struct lane *lane)
{
	return stream_arm(lane->route->stream);
}

bool lane_wake(struct lane *lane)
{
	return lane->route->stream->link->ops->wake(lane->route->stream->link);
}

bool lane_hides_arrivals(const struct lane *lane)
{
	return lane->rx != RX_TCP && lane->rx != RX_CUT;
}

bool lane_is_handing_over(const struct lane *lane)
{
	return lane->requested == RETURN_HAND_OVER;
}

bool lane_is_unlinked(const struct lane *lane)
{
	return route_is(lane->route, ROUTE_FREED);
}

bool lane_is_over(const struct lane *lane)
{
	return lane->phase == PHASE_DOWN && !lane_needs_engaging(lane) && lane_is_unlinked(lane);
}

/* The kernel frees the link, and a peer that is stopped must not hold the process up. */
bool lane_allows_exit(const struct lane *lane)
{
	return !lane->route->busy && (!lane->waits.engaged || (lane->leave_by && !lane->fin_due &&
							       clock_now() >= lane->leave_by &&
							       !lane_has_bytes_at_stake(lane)));
}
