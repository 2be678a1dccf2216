/*
 * One attempt at a lane for a TCP connection, from the search for the peer until both directions
 * are back on TCP. docs/lanes.md gives the rules. Nothing here waits, and every function needs the
 * owner's lock.
 */
#ifndef SIDELANE_LANE_LANE_H
#define SIDELANE_LANE_LANE_H

#include "core/owner.h"
#include "lane/flow.h"

struct lane;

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
	RETURN_UNLINK,	  /* and drop the link without a last word */
	RETURN_HAND_OVER, /* and leave all in the TCP socket, or reset it */
};

/* How the program is waiting for the socket. */
struct lane_waits {
	bool engaged;	     /* every new wait goes through lane_events */
	bool kernel_readers; /* some threads sleep in the kernel until a byte comes on TCP */
	bool kernel_others;  /* some watch the kernel's socket, and not even a byte wakes them */
};

/* machine.c */

/* Makes all the transitions that are due. */
void lane_step(struct lane *lane);

/* lane.c */

/* The service thread must be running. Returns NULL if memory is short. */
struct lane *lane_open(struct flow *flow, struct owner *owner);
void lane_free(struct lane *lane);
/* lane may be NULL. */
enum lane_stage lane_stage(const struct lane *lane);
/* These take effect at the next step, and touch no fd. */
void lane_request_return(struct lane *lane, enum lane_return how, enum reason reason);
void lane_note_tcp_news(struct lane *lane);
void lane_note_waits(struct lane *lane, struct lane_waits waits);
/* Says whether the process is about to exit or exec. Returns false if that is no news. */
bool lane_note_leaving(struct lane *lane, bool leaving);
/* Call when the program has set its send buffer. */
void lane_fit_budget(struct lane *lane);
/* Takes the link's new poll events. Adds LANE_CHANGED if a step may have changed lane_events. */
uint32_t lane_take_edges(struct lane *lane);
#define LANE_CHANGED (1U << 31)
/* As fd, arm and wake of a link. The fd is -1 without a link. */
int lane_wait_fd(const struct lane *lane);
bool lane_arm(struct lane *lane);
bool lane_wake(struct lane *lane);

/* For the service thread. These two may release the lock for a while. */
void lane_tick(struct lane *lane, int64_t now);
void lane_on_notice(struct lane *lane, struct notice *notice);
/* When lane_step and lane_tick must run again. */
int64_t lane_due(const struct lane *lane);

/* Whether the kernel's socket alone would mislead the program. */
bool lane_needs_engaging(const struct lane *lane);
/* Whether the service thread must follow the link, since the program may not. */
bool lane_has_backlog(const struct lane *lane);
/* Whether closing the socket now could lose bytes, or let a late record reset it. */
bool lane_has_bytes_at_stake(const struct lane *lane);
/* Whether bytes can arrive without making the kernel's socket readable. */
bool lane_hides_arrivals(const struct lane *lane);
bool lane_is_handing_over(const struct lane *lane);
/* Whether its link has been freed, and whether nothing else is left for it to do either. */
bool lane_is_unlinked(const struct lane *lane);
bool lane_is_over(const struct lane *lane);
bool lane_allows_exit(const struct lane *lane);
/* Whether the flow's fd is still the connection's, and has not been closed behind our back. */
bool lane_check_fd(struct lane *lane);

/* io.c: the program's calls on an engaged lane. Follow each with a step. */

/* Whether the first bytes should wait for the lane, although it has no link yet. */
bool lane_wants_to_hold(const struct lane *lane);
void lane_hold_first_bytes(struct lane *lane);
ssize_t lane_send(struct lane *lane, struct cursor *from, int flags);
ssize_t lane_receive(struct lane *lane, struct cursor *to, int flags);
uint32_t lane_events(const struct lane *lane);
size_t lane_unread(const struct lane *lane);
size_t lane_unsent(const struct lane *lane);
/* TCP_ESTABLISHED or one of its kin: the state that the connection would have on TCP. */
int lane_tcp_state(const struct lane *lane);
int lane_shutdown(struct lane *lane, int how);
/* The socket must have no other holder. */
void lane_close(struct lane *lane);

/* io.c: fast paths, for a lane that is up and a flat buffer that is not empty. */

/* Takes in what the link has brought. Returns false if the lane, which may be NULL, is not up. */
bool lane_progress(struct lane *lane);
/* Whether there are only bytes to think of, so that a step would change nothing. */
bool lane_is_steady(const struct lane *lane);
/* For a steady lane: takes the link's new poll events. */
uint32_t lane_take_link_edges(struct lane *lane);
/* Sends all of the bytes or none. With hold, they wait in the ring for lane_post_held. */
bool lane_send_quickly(struct lane *lane, const void *bytes, size_t size, bool hold);
void lane_post_held(struct lane *lane);
/* Returns 0 if the caller must use lane_receive. */
size_t lane_receive_quickly(struct lane *lane, void *buffer, size_t size);

#endif
