/* Makes and frees a lane, and tells its owner what it needs. */
#include "core/os.h"
#include "lane/internal.h"

#include <sys/mman.h>

/* The data path reads no clock, so the idle time is measured in this many steps. */
#define IDLE_CHECKS 8U

struct lane *lane_open(struct flow *flow, struct route_hooks hooks)
{
	struct lane_memory *memory = os_map(sizeof(*memory));
	struct lane *lane;

	if (!memory)
		return NULL;
	madvise(memory, sizeof(*memory), MADV_DONTFORK);
	lane = &memory->lane;
	lane->deadline = lane->hold_until = lane->reset_at = NEVER;
	lane->stall_at = lane->fin_by = lane->fragment_until = NEVER;
	lane->deaf_from = lane->idle_mark = UINT64_MAX;
	lane->idle_check_at = flow->terms.idle_span == NEVER ? NEVER : 1;
	lane->turn_until = clock_now() + flow_turn(flow);
	lane->owed = (struct stash){ memory->held, memory->held };
	lane->kept = (struct stash){ memory->kept, memory->kept };
	lane->identity = flow_identity(flow->fd);
	lane->flow = flow;
	lane->meeting.head_seen = (uint8_t)MIN(flow->received.bytes, FLOW_HEAD);
	route_init(&lane->route, flow, hooks);
	return lane;
}

void lane_free(struct lane *lane)
{
	pending_leave(lane->flow);
	route_free(&lane->route);
	munmap(lane_memory(lane), sizeof(struct lane_memory));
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
	if (route_is(&lane->route, ROUTE_WAITING) && pending_is_wanted(lane->flow))
		lane_urge(lane, URGE_RETURN, REASON_CROWDED);
}

void lane_check_idle(struct lane *lane, int64_t now)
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
		lane_urge(lane, URGE_RETURN, REASON_IDLE);
}

bool lane_is_nearly_idle(const struct lane *lane)
{
	return lane->idle_checks >= IDLE_CHECKS - 2 && traffic(lane) == lane->idle_mark;
}

int64_t lane_due(const struct lane *lane)
{
	int64_t due =
		MIN(MIN(lane->deadline, lane->hold_until), MIN(lane->reset_at, lane->stall_at));

	if (lane->phase == PHASE_SEEKING)
		due = MIN(due, lane->turn_until);
	if (lane->phase == PHASE_UP)
		due = MIN(due, lane->idle_check_at);
	if (lane->fin_due && lane->tx == TX_TCP)
		due = MIN(due, lane->fin_by);
	if (lane->rx == RX_EXPECT || lane->rx == RX_LANE)
		due = MIN(due, lane->fragment_until);
	return lane->route.busy ? due : MIN(due, lane->route.due);
}

bool lane_needs_engaging(const struct lane *lane)
{
	return lane->tx != TX_TCP || lane->rx != RX_TCP || lane->fin_due || lane->shut_rd_due ||
	       (lane->phase == PHASE_MEETING && lane->meeting.trusted);
}

bool lane_has_backlog(const struct lane *lane)
{
	return lane->stream &&
	       (lane->phase != PHASE_UP || lane_closed(lane) || lane_is_deaf(lane) ||
		stash_size(&lane->owed) || stream_has_backlog(lane->stream));
}

bool lane_has_bytes_at_stake(const struct lane *lane)
{
	bool record_due = lane->rx != RX_TCP && lane->rx != RX_CUT;

	return lane->tx != TX_TCP || (record_due && flow_unacked(lane->flow));
}

void lane_urge(struct lane *lane, enum lane_urge urge, enum reason reason)
{
	if (urge <= lane->urge)
		return;
	lane->urge = urge;
	lane->urge_reason = reason;
	if (urge == URGE_HAND_OVER)
		lane->reset_at = clock_now() + LANE_PATIENCE;
}
