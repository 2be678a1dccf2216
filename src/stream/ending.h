/* TCP's rules for the end of a connection, which rsockets and lanes both follow. */
#ifndef SIDELANE_STREAM_ENDING_H
#define SIDELANE_STREAM_ENDING_H

#include <errno.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdbool.h>
#include <sys/socket.h>

/* An ending is a set of these. */
enum {
	ENDED_READS = 1,  /* by the program's shutdown */
	ENDED_WRITES = 2, /* by its shutdown or close */
	ENDED_PEER = 4,	  /* the peer's stream is complete, as after a FIN */
	ENDED_RESET = 8,  /* the connection is gone */
};

static inline unsigned int ending_of_shutdown(int how)
{
	return (how != SHUT_WR ? ENDED_READS : 0U) | (how != SHUT_RD ? ENDED_WRITES : 0U);
}

/* Whether a receive that finds no byte returns, rather than waits. */
static inline bool ending_stops_reads(unsigned int ending)
{
	return ending & (ENDED_READS | ENDED_PEER | ENDED_RESET);
}

/* Whether a send fails with EPIPE. */
static inline bool ending_stops_writes(unsigned int ending)
{
	return ending & (ENDED_WRITES | ENDED_RESET);
}

/* The poll events that hold whatever the queues hold. */
static inline unsigned int ending_events(unsigned int ending)
{
	unsigned int writes = ending_stops_writes(ending) ? POLLOUT : 0;

	return ending_stops_reads(ending) ? POLLIN | POLLRDHUP | writes | (writes ? POLLHUP : 0)
					  : writes;
}

/* What TCP_INFO shows. TCP_CLOSE also makes shutdown and getpeername fail with ENOTCONN. */
static inline int ending_state(unsigned int ending)
{
	if (ending & ENDED_RESET)
		return TCP_CLOSE;
	if (ending & ENDED_PEER)
		return ending & ENDED_WRITES ? TCP_CLOSE : TCP_CLOSE_WAIT;
	return ending & ENDED_WRITES ? TCP_FIN_WAIT2 : TCP_ESTABLISHED;
}

/* The error that a reset leaves for the program: none once both ends have said all. */
static inline int ending_reset_error(unsigned int ending)
{
	if (!(ending & ENDED_PEER))
		return ECONNRESET;
	return ending & ENDED_WRITES ? 0 : EPIPE;
}

/* Whether a close makes the peer see a reset. */
static inline bool ending_close_resets(size_t unread, const struct linger *linger)
{
	return unread || (linger->l_onoff && !linger->l_linger);
}

#endif
