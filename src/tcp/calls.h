/* What the shim, outside direct mode, may ask of the real TCP sockets. No lock may be held. */
#ifndef SIDELANE_TCP_CALLS_H
#define SIDELANE_TCP_CALLS_H

#include "core/reason.h"

#include <stdint.h>
#include <sys/socket.h>

enum lanes_left {
	LANES_NONE,
	LANES_SPENT, /* they carry no more, and only keep bytes for the program to read */
	LANES_IN_USE,
};

/* open.c: the first three follow a call that libc has made. */

void call_tcp_created(int fd, int family, int type, int protocol);
void call_tcp_accepted(int listener, int fd, int flags);
/* began is from flow_time_connect. */
void call_tcp_connecting(int fd, const struct sockaddr *to, socklen_t size, uint32_t began);
/* Whether a lane knows that the connection has ended, although the kernel does not. */
bool call_tcp_has_ended(int fd);
/* The kernel's own sendfile where that will do, and otherwise CALL_PASS. */
ssize_t call_tcp_sendfile(int fd, int file, off_t *offset, size_t size);
/* Counts a send or a receive that libc has made, if fd is a TCP socket that is left to it. */
void call_tcp_count(int fd, size_t size);
/* Whether a lane has anything to do with this option. */
bool tcp_minds_option(int level, int name);

/* adopt.c: follows the TCP connections among these fds, which have come from another process. */
void call_tcp_adopt(int first, int last, enum reason came_by);

/* handover.c: brings connections back to TCP before a call that a lane could not survive. */

/* Names the cause, such as an option, for the hand-over that follows. detail is a literal. */
void call_detail(int fd, enum reason reason, const char *detail);
/* These two are for good. */
void call_hand_over(int fd, enum reason reason);
void call_hand_over_all(enum reason reason);
/* These two are for sockets that only change hands, and so may move again. */
void call_lend(int fd, enum reason reason);
void call_lend_inheritable(enum reason reason);

/* The rest need the guard. This leaves nothing that would be lost with the process's memory. */
void tcp_flush_lanes(enum reason reason);
/* Asks every lane to return, and waits for none. */
enum lanes_left tcp_return_lanes(enum reason reason);
/* Ends every link. Returns whether any lane is still on its way back to TCP. */
bool tcp_unlink_lanes(enum reason reason);
/* Undoes both, since the process has stayed. */
void tcp_resume_lanes(void);

/* share.c: counts the processes that may hold our sockets. The last is for a child, before it
 * forgets its parent's. */

void tcp_before_fork(bool may_map);
void tcp_after_fork(void);
/* For a copy of the process that runs no fork handler. It knows our shares, so none is reused. */
void tcp_note_clone(void);
void tcp_note_exit(void);
void tcp_adopt_parent(void);

#endif
