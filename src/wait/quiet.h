/*
 * Lets a poll of many sockets cost little for those that have long been idle. They are left armed
 * in a set that the thread keeps for itself, and the poll has that set's fd in their place.
 */
#ifndef SIDELANE_WAIT_QUIET_H
#define SIDELANE_WAIT_QUIET_H

#include <poll.h>
#include <stdint.h>

/* Each array has room for as many entries as the program's has. */
struct loud {
	struct pollfd *fds;
	uint32_t *places; /* in the program's array */
	nfds_t count;
	int quiet_fd; /* readable when one of the others has news; -1 if there are none */
};

/* Clears each revents, and lists the entries that must be looked at. */
void quiet_sift(struct pollfd *fds, nfds_t count, struct loud *loud);
/* For a quiet_fd that is readable. The next sifting lists those that had news. */
void quiet_take_news(void);
/* After a poll: now and then, takes on those that have had nothing to report for a while. */
void quiet_adopt(const struct loud *loud);

#endif
