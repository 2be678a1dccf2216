/* What the state machine's files share. */
#ifndef SIDELANE_LANE_INTERNAL_H
#define SIDELANE_LANE_INTERNAL_H

#include "lane/lane.h"

#define LANE_HOLD_MAX KIB(128)

/* A lane and its buffers, whose pages are touched only when a move or a return needs them. */
struct lane_memory {
	struct lane lane;
	/* Room to put a record and a resend in front of held bytes. */
	uint8_t front[sizeof(struct note) + ROUTE_RING_MAX];
	uint8_t held[LANE_HOLD_MAX];
	uint8_t kept[ROUTE_RING_MAX];
};

static inline struct lane_memory *lane_memory(struct lane *lane)
{
	return container_of(lane, struct lane_memory, lane);
}

static inline bool lane_closed(const struct lane *lane)
{
	return lane->end >= END_CLOSE;
}

/* TCP answers a byte with a reset once its socket is shut down both ways. */
static inline bool lane_is_deaf(const struct lane *lane)
{
	return lane->read_shut && lane->end != END_OPEN;
}

/* lane.c */

/* Whether the peer may well have returned for being idle, a moment before this end would have. */
bool lane_is_nearly_idle(const struct lane *lane);

/* meet.c: the handshake. Those that return a reason give REASON_NONE while all is well. */

void meet_begin(struct lane *lane);
enum reason meet_listen(struct lane *lane);
enum reason meet_speak(struct lane *lane);
void meet_say_quit(struct lane *lane);

/* records.c: what passes through TCP on the way back. */

/* Queues what the peer may lack, after a record if it expects one. */
void resend_begin(struct lane *lane, bool with_record);
void resend_feed(struct lane *lane);
/* Does the shutdowns that had to wait. */
void resend_shut_down(struct lane *lane, int64_t now);

enum tcp_head {
	HEAD_NOTHING,
	HEAD_MOVE,
	HEAD_RETURN,
	HEAD_PAYLOAD,
	HEAD_END,
};

/* Says what is next in the TCP stream, and removes it if it is a record that may be removed. */
enum tcp_head record_take(struct lane *lane, int64_t now);
/* True once TCP has caught up with the kept bytes. */
bool overlap_drop(struct lane *lane);

#endif
