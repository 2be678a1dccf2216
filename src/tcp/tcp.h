/*
 * Real TCP sockets, which a lane may carry for a while. Such a sock is in one of three conditions:
 *
 *   in_kernel  It is not connected, or is on TCP for good. Its calls go straight to libc.
 *   plain      We make each send and receive, to count its bytes, and the kernel does the waiting.
 *   engaged    A lane decides what the program sees, and the service thread watches the socket.
 *
 * Functions that take a sock need it locked.
 */
#ifndef SIDELANE_TCP_TCP_H
#define SIDELANE_TCP_TCP_H

#include "fd/sock.h"
#include "lane/lane.h"

/* tcp_follow.c: keeps the sock in step with its lane. */

/* Grows whenever a sock is engaged, after which what the kernel said of it may be wrong. */
extern atomic_uint tcp_engagements;

/*
 * Fast paths of tcp_update, for a socket whose lane is up. The first polls the link, and the second
 * does not. They return false if the caller must use tcp_update_fully.
 */
bool tcp_poll_quickly(struct sock *sock);
bool tcp_notify_quickly(struct sock *sock);
void tcp_update_fully(struct sock *sock);

static inline void tcp_update(struct sock *sock)
{
	const struct tcp *tcp = &sock->tcp;

	if (tcp->lane ? !tcp_poll_quickly(sock) : tcp->flow.for_good || tcp->own_fd)
		tcp_update_fully(sock);
}

/* Whether a move or a return is under way. */
static inline bool tcp_is_changing(const struct tcp *tcp)
{
	return lane_stage(tcp->lane) == LANE_MOVING || lane_stage(tcp->lane) == LANE_RETURNING;
}

void tcp_on_news(struct task *task, bool readable);
void tcp_attempt(struct sock *sock, bool asked);
/* These begin every send or receive, and every wait. */
void tcp_use(struct sock *sock);
void tcp_begin_wait(struct sock *sock);
/* Whether its program may be waiting for it by raw system calls or io_uring. */
bool tcp_may_wait_unseen(const struct sock *sock);
/* Starts to hold the first bytes, if that is worth it. */
void tcp_prepare_to_send(struct sock *sock);
/* The kernel has taken an edge-triggered interest in a plain sock's room. */
void tcp_note_edge_interest(struct sock *sock);
void tcp_want_one_shot(struct sock *sock);
/* Has the service thread watch the kernel's socket by flow.fd. False if it cannot. */
bool tcp_watch(struct sock *sock);
void tcp_unwatch(struct tcp *tcp);
void tcp_drop_own_fd(struct tcp *tcp);
/* These two are for the service thread. */
int64_t tcp_tick(struct sock *sock, int64_t now);
void tcp_free_lane(struct sock *sock);

/* tcp.c */

/* The program is about to close fd, which has left the table. */
void tcp_lose_fd(struct sock *sock, int fd);
/* Lets go of fd if it is the sock's own. */
void tcp_vacate(struct sock *sock, int fd);
/* How long a close waits. */
int64_t tcp_patience(const struct sock *sock);
void tcp_inherit(struct sock *sock);

/* tcp_io.c */

/* Returns the call's result, or CALL_PASS. */
ssize_t tcp_transfer(struct sock *sock, struct io *io, uint32_t direction);
/* As those of connection.c. */
bool tcp_send_quickly(struct sock *sock, const void *bytes, size_t size);
void tcp_post_held(struct sock *sock);
ssize_t tcp_receive_quickly(struct sock *sock, void *buffer, size_t size, int flags);
int tcp_shutdown(struct sock *sock, int how);
int tcp_ioctl(struct sock *sock, int fd, unsigned long request, void *argument);
/* The kernel's own sendfile where that will do, and otherwise CALL_PASS. */
ssize_t call_tcp_sendfile(int fd, int file, off_t *offset, size_t size);

/* tcp_options.c */

int tcp_set_option(struct sock *sock, int fd, int level, int name, const void *value,
		   socklen_t size);
int tcp_get_option(struct sock *sock, int fd, int level, int name, void *value, socklen_t *size);
/* Whether a lane has anything to do with this option. It needs no sock. */
bool tcp_minds_option(int level, int name);
/* Reads the options that an accepted socket may have from its listener. */
void tcp_learn_options(struct sock *sock);

/* tcp_open.c: these follow a call that libc has made, and leave errno alone. */

void call_tcp_created(int fd, int family, int type, int protocol);
void call_tcp_accepted(int listener, int fd, int flags);
void call_tcp_connecting(int fd, const struct sockaddr *to, socklen_t size);
void call_tcp_set_created(int fd);
/* Whether a lane knows that the connection has ended, although the kernel does not. */
bool call_tcp_has_ended(int fd);

/* share.c: which of the processes that hold a socket may move it. */

void share_before_fork(void);
/* Makes it this process's, or if another has used it, TCP's for good. */
void share_claim(struct sock *sock);
void share_claim_watched(void);
/* Puts it on TCP for good in every process, and waits for another's lane to return. */
void share_withdraw(struct sock *sock, int fd);
bool share_is_withdrawn(const struct sock *sock);
/* False if it has been withdrawn. */
bool share_engage(struct sock *sock);
void share_disengage(struct sock *sock);
bool share_has_other_holders(const struct sock *sock);
bool share_is_owned_elsewhere(const struct sock *sock);
bool share_is_engaged_elsewhere(const struct sock *sock);
/* For a close, and for freeing the sock. */
void share_release(struct sock *sock);
void share_forget(struct sock *sock);

/* handover.c: returns to TCP that the program's calls bring about. */

/*
 * Puts it on TCP for good, and waits only for another process's lane. fd is the caller's, even in a
 * vfork child.
 */
void handover_begin(struct sock *sock, int fd, enum reason reason);
/* The same, but waits for ours too, without the lock. False if the sock was closed meanwhile. */
bool handover_now(struct sock *sock, int fd, enum reason reason);
bool handover_allows_attempts(void);

void call_hand_over(int fd, enum reason reason);
/* Every socket, or those that another program would inherit. */
void call_hand_over_all(enum reason reason, bool only_inheritable);
/* Leaves nothing that would be lost with this process's memory. Call call_resume afterwards. */
void call_flush(enum reason reason);
/* Ends every link and the service thread, and frees fd unless it is -1. Call call_resume
 * afterwards. */
void call_pause(enum reason reason, int fd);
void call_resume(void);
/* Hands everything over, and makes no system call of our own from then on. */
void call_flush_for_good(enum reason reason);

#endif
