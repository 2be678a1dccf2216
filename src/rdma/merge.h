/*
 * Merges a run of small sends into few RDMA posts. A run is one thread's sends on one socket with
 * no other call of ours between them, so a request's bytes never wait behind anything but its own.
 */
#ifndef SIDELANE_RDMA_MERGE_H
#define SIDELANE_RDMA_MERGE_H

#include "core/owner.h"
#include "core/util.h"

#define MERGE_SEND_MAX KIB(2)
/* So many sends of a run always leave at once. */
#define MERGE_AFTER 4U

/* Only its own thread touches it, inside the guard. */
struct merge_run {
	struct owner *owner; /* the socket */
	unsigned int sends;
	unsigned int penalty;	 /* further sends to post at once, since holding has not paid */
	unsigned int skips;	 /* sends to post without a look at the clock */
	unsigned int last_skips; /* the last such count, or 0 if the link was busy */
	unsigned int timed;	 /* the value of sends at the last timed post */
	struct hold *hold;	 /* NULL unless bytes may be held */
	unsigned int held;	 /* sends */
	int64_t due;		 /* when those must leave */
	int64_t in_flight_until; /* by the clock, for the last post */
};

extern THREAD_LOCAL struct merge_run merge_run;

/* Sends all of the bytes or none. With hold, they wait in the ring for the owner's post_held. */
typedef bool merge_put(struct owner *owner, const void *bytes, size_t size, bool hold);

/* Posts what this thread holds. The first needs no lock held, and the second its socket's. */
void merge_release(void);
void merge_release_locked(void);
/* For a send that merge_takes: holds it or posts it with put, and returns put's result. */
bool merge_send(struct owner *owner, merge_put *put, const void *bytes, size_t size);

/* A wait, a close and any call on a socket but a send begin with this, before they lock. */
static inline void merge_end_run(void)
{
	merge_run.sends = 0;
	if (merge_run.hold)
		merge_release();
}

/* A send begins with this instead. */
static inline void merge_turn_to(struct owner *owner)
{
	if (owner == merge_run.owner)
		return;
	merge_end_run();
	merge_run.owner = owner;
}

/* With the owner locked: posts the held bytes, so that a send that is not merged can follow. */
static inline void merge_yield(const struct owner *owner)
{
	if (merge_run.hold && owner == merge_run.owner)
		merge_release_locked();
}

/* With the owner locked: counts a send, and returns whether it must go through merge_send. */
static inline bool merge_takes(const struct owner *owner, size_t size)
{
	merge_run.sends++;
	if (merge_run.skips) {
		merge_run.skips--;
		return false;
	}
	if (merge_run.sends > MERGE_AFTER + merge_run.penalty && size <= MERGE_SEND_MAX &&
	    owner == merge_run.owner)
		return true;
	merge_yield(owner);
	return false;
}

#endif
