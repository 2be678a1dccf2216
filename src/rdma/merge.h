/*
 * Merges a run of small sends into few posts. A run is one thread's sends on one socket with no
 * other call of ours between them, so a request's bytes never wait behind anything but its own.
 */
#ifndef SIDELANE_RDMA_MERGE_H
#define SIDELANE_RDMA_MERGE_H

#include "fd/sock.h"

#define MERGE_SEND_MAX KIB(2)

/* Only its own thread touches it, inside the guard. */
struct merge_run {
	struct sock *sock;
	unsigned int sends;
	unsigned int doubt;	 /* further sends to leave at once, since holding has not paid */
	struct hold *hold;	 /* NULL unless bytes may be held */
	unsigned int held;	 /* sends */
	int64_t due;		 /* when those must leave */
	int64_t in_flight_until; /* by the clock, for the last post */
};

extern THREAD_LOCAL struct merge_run merge_run;

/* Posts what this thread holds. The first needs no lock held, and the second that of its socket. */
void merge_release(void);
void merge_release_locked(void);
/* As connection_send_quickly, for a connection or a tcp sock. */
bool merge_send(struct sock *sock, const void *bytes, size_t size);

/* A wait, a close and any call on a socket but a send begin with this, before they lock. */
static inline void merge_end_run(void)
{
	merge_run.sends = 0;
	if (merge_run.hold)
		merge_release();
}

/* And a send with this. */
static inline void merge_turn_to(struct sock *sock)
{
	if (sock == merge_run.sock)
		return;
	merge_end_run();
	merge_run.sock = sock;
}

/* With sock locked: a send that merge_send does not take must not wait behind held bytes. */
static inline void merge_yield(const struct sock *sock)
{
	if (merge_run.hold && sock == merge_run.sock)
		merge_release_locked();
}

#endif
