/*
 * One attempt at a lane for a TCP connection, from the search for the peer until both directions
 * are back on TCP. It is local, in shared memory, or remote, over RDMA. Every function needs the
 * owner's lock.
 */
#ifndef SIDELANE_LANE_LANE_H
#define SIDELANE_LANE_LANE_H

#include "core/os.h"
#include "core/owner.h"
#include "lane/flow.h"

enum lane_stage {
	LANE_NONE, /* there is no lane */
	LANE_MOVING,
	LANE_UP,
	LANE_RETURNING,
	LANE_CUT, /* the connection is lost, and only what had arrived can be read */
};

/* How a lane is asked to return to TCP. A later request can only move down this list. */
enum lane_return {
	RETURN_NONE,
	RETURN_ORDERLY,
	RETURN_UNLINK,	  /* and drop the link as soon as possible */
	RETURN_HAND_OVER, /* and leave all in the TCP socket, or reset it */
};

/* How the program is waiting for the socket. */
struct lane_waits {
	bool engaged;	     /* every new wait goes through lane_events */
	bool kernel_readers; /* some threads sleep in the kernel until a byte comes on TCP */
	bool kernel_others;  /* some watch the kernel's socket, and not even a byte wakes them */
};

/* Finds bytes, or an end of stream, that wait in a lane with no progress. It starts zeroed. */
struct neglect {
	int64_t since; /* or 0 if nothing waits */
	uint64_t mark; /* the progress, as of since */
};

/* Returns how long it has waited. */
static inline int64_t neglect_check(struct neglect *neglect, bool waits, uint64_t mark, int64_t now)
{
	if (!waits || !neglect->since || mark != neglect->mark)
		*neglect = (struct neglect){ waits ? now : 0, mark };
	return waits ? now - neglect->since : 0;
}

/* The start of a local lane's struct, and of a remote one's. */
struct lane {
	struct flow *flow;
	uint64_t identity; /* of the flow's socket */
	bool is_local;
	struct lane_waits waits; /* as the owner last said */
	bool tcp_news;		 /* the kernel's socket must be looked at */
	bool changed;		 /* in a way that lane_events may show, until lane_take_edges */
	bool has_shown;		 /* the program how much is unread, by a peek or by FIONREAD */
	uint32_t edges;		 /* of the link, until the same */
	enum lane_return requested;
	enum reason return_reason;
};

/*
 * What both kinds do. Each row declares local_NAME and remote_NAME, and defines lane_NAME to choose
 * between them. A table of pointers would keep the fast paths from being inlined.
 *
 *     X(result, NAME, const or nothing, further parameters, further arguments)
 */
/* clang-format off */
#define LANE_OPERATIONS(X) \
	/* Makes all the transitions that are due. */ \
	X(void, step, , (), ()) \
	X(void, free, , (), ()) \
	X(enum lane_stage, phase, const, (), ()) \
	/* It takes effect at the next step, and touches no fd. */ \
	X(void, request_return, , (, enum lane_return how, enum reason reason), (, how, reason)) \
	/* Says whether the process is about to exit or exec. Returns false if that is no news. */ \
	X(bool, note_leaving, , (, bool leaving), (, leaving)) \
	/* Call when the program has set its send buffer. */ \
	X(void, fit_budget, , (), ()) \
	/* As fd and arm of a link. The fd is -1 if the peer cannot wake us. */ \
	X(int, wait_fd, const, (), ()) \
	X(bool, arm, , (), ()) \
	/* For the service thread. It may release the lock for a while. */ \
	X(void, tick, , (, int64_t now), (, now)) \
	/* When lane_step and lane_tick must run again. */ \
	X(int64_t, due, const, (), ()) \
	/* Whether the kernel's socket alone would mislead the program. */ \
	X(bool, needs_engaging, const, (), ()) \
	/* Whether the process's going now could lose bytes, or let a late record reset them. */ \
	X(bool, has_bytes_at_stake, const, (), ()) \
	/* Whether bytes can arrive without making the kernel's socket readable. */ \
	X(bool, hides_arrivals, const, (), ()) \
	/* Whether it has no more need of fds, and whether nothing else is left for it either. */ \
	X(bool, is_unlinked, const, (), ()) \
	X(bool, is_over, const, (), ()) \
	X(bool, allows_exit, const, (), ()) \
	\
	/* The program's calls on an engaged lane. Follow each with a step. */ \
	/* Whether the first bytes should wait for the lane, although it has no peer yet. */ \
	X(bool, wants_to_hold, const, (), ()) \
	X(void, hold_first_bytes, , (), ()) \
	X(ssize_t, send, , (, struct cursor *from, int flags), (, from, flags)) \
	X(ssize_t, receive, , (, struct cursor *to, int flags), (, to, flags)) \
	X(uint32_t, events, const, (), ()) \
	X(size_t, unread, const, (), ()) \
	X(size_t, unsent, const, (), ()) \
	/* TCP_ESTABLISHED or one of its kin: the state that the connection would have on TCP. */ \
	X(int, tcp_state, const, (), ()) \
	X(int, shutdown, , (, int how), (, how)) \
	/* A remote lane's socket must have no other holder. */ \
	X(void, close, , (), ()) \
	\
	/* Fast paths, for a flat buffer that is not empty. */ \
	/* Takes in what the peer has sent. Returns false if the lane is not up. */ \
	X(bool, progress, , (), ()) \
	/* Whether there are only bytes to think of, so that a step would change nothing. */ \
	X(bool, is_steady, const, (), ()) \
	/* Does lane_progress, and returns whether the lane is then up and steady. */ \
	X(bool, progress_steadily, , (), ()) \
	/* For a steady lane: takes the link's new poll events. */ \
	X(uint32_t, take_link_edges, , (), ()) \
	/* Sends all of the bytes or none. With hold, they wait for remote_post_held. */ \
	X(bool, send_quickly, , (, const void *bytes, size_t size, bool hold), (, bytes, size, hold))

#define X(result, name, qualifier, parameters, arguments) \
	result local_##name(qualifier struct local *local UNWRAP parameters); \
	result remote_##name(qualifier struct remote *remote UNWRAP parameters); \
	static inline result lane_##name(qualifier struct lane *lane UNWRAP parameters) \
	{ \
		return lane->is_local ? local_##name((qualifier struct local *)lane UNWRAP arguments) \
				      : remote_##name((qualifier struct remote *)lane UNWRAP arguments); \
	}
/* clang-format on */

struct local;
struct remote;
LANE_OPERATIONS(X)
#undef X

/* lane may be NULL. */
static inline enum lane_stage lane_stage(const struct lane *lane)
{
	return lane ? lane_phase(lane) : LANE_NONE;
}

/* These two return NULL if memory is short. The service thread must be running. */

struct lane *remote_open(struct flow *flow, struct owner *owner);
/*
 * At first it only glances: it looks among the known peers during a few calls, and sets no timer.
 */
struct lane *local_open(struct flow *flow, struct owner *owner);

/* Only a remote lane does these. The first two may release the lock for a while. */

void remote_on_notice(struct remote *remote, struct notice *notice);
/* Supplies the rings that its stream wants. The lane may be freed meanwhile. */
void remote_grow(struct remote *remote);
bool remote_wake(struct remote *remote);
/* Call when the program has set a traffic class. A link keeps the one that it was made with. */
void remote_follow_traffic_class(struct remote *remote);
/* Whether the service thread must follow the link, since the program may not. */
bool remote_has_backlog(const struct remote *remote);
/* As lane_send_quickly, for a send so small that it leaves a steady lane steady. */
bool remote_send_planned(struct remote *remote, const void *bytes, size_t size);
void remote_post_held(struct remote *remote);
/*
 * Takes size of a steady lane's unread bytes, or returns 0 if the caller must use lane_receive.
 * Clears *is_quiet if the lane may no longer be steady.
 */
size_t remote_receive_quickly(struct remote *remote, void *buffer, size_t size, bool *is_quiet);
/* If this end is settled, makes its death reset the connection until it settles again. */
void remote_unsettle(struct remote *remote);

/* Only a local lane does these. */

/* As lane_send_quickly, for a send so small that it leaves a steady lane steady. */
bool local_send_in_block(struct local *local, const void *bytes, size_t size);
/* As remote_receive_quickly, but any receive may leave the lane unsteady. */
size_t local_receive_quickly(struct local *local, void *buffer, size_t size);
/* When the program, which is reading a dense stream, took all that had arrived. Otherwise 0. */
int64_t local_caught_up_at(const struct local *local);
bool local_is_glancing(const struct local *local);
/* Whether only the service thread can take the search further, so that a step is of no use. */
bool local_is_left_to_service(const struct local *local);
/* Turns the glance into an attempt, which also seeks an introduction. */
void local_insist(struct local *local);
/* Whether the service thread must watch the kernel's socket. */
bool local_needs_watching(const struct local *local);
/* The doorbell that lane_arm has named, or NULL. */
struct doorbell *local_doorbell(const struct local *local);
/* As lane_arm, for a sleep on a futex. */
bool local_arm_futex(struct local *local, struct futex_wait *wait);

/* Each returns NULL for no lane, or for one of the other kind. */

static inline struct local *lane_as_local(struct lane *lane)
{
	return lane && lane->is_local ? (struct local *)lane : NULL;
}

static inline struct remote *lane_as_remote(struct lane *lane)
{
	return lane && !lane->is_local ? (struct remote *)lane : NULL;
}

/* Takes the link's new poll events. Adds LANE_CHANGED if a step may have changed lane_events. */
#define LANE_CHANGED (1U << 31)

static inline uint32_t lane_take_edges(struct lane *lane)
{
	uint32_t edges = lane->edges | (lane->changed ? LANE_CHANGED : 0);

	lane->edges = 0;
	lane->changed = false;
	return edges;
}

static inline void lane_note_tcp_news(struct lane *lane)
{
	lane->tcp_news = true;
}

static inline void lane_note_waits(struct lane *lane, struct lane_waits waits)
{
	lane->waits = waits;
}

static inline bool lane_is_handing_over(const struct lane *lane)
{
	return lane->requested == RETURN_HAND_OVER;
}

/* The kernel's poll cannot show an error that a resend has taken from the socket. */
static inline bool lane_keeps_error(const struct lane *lane)
{
	return lane->flow->error && lane->waits.engaged && lane->requested < RETURN_UNLINK;
}

/* Whether the flow's fd is still the connection's, and has not been closed behind our back. */
static inline bool lane_check_fd(struct lane *lane)
{
	if (lane->flow->fd >= 0 && os_socket_cookie(lane->flow->fd) != lane->identity) {
		flow_give_up_lost_fd(lane->flow);
		lane->flow->fd = -1;
	}
	return lane->flow->fd >= 0;
}

#endif
