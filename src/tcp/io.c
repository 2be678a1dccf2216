/* Sends, receives and shutdowns on a real TCP socket, wherever its bytes go at the moment. */
#include "core/guard.h"
#include "core/os.h"
#include "core/unwind.h"
#include "rdma/merge.h"
#include "tcp/tcp.h"
#include "wait/wait.h"

#include <linux/sockios.h>
#include <sys/ioctl.h>

/* A program that finds nothing this many times in a row spins, rather than waits. */
#define SPINNING_READS 64

/* The kernel keeps an error for the next call if this one has bytes to report, and so do we. */
static int conclude(struct tcp *tcp, struct io *io, ssize_t rc)
{
	struct flow *flow = &tcp->flow;

	if (rc > 0) {
		io->done += (size_t)rc;
		tcp_note_traffic(tcp);
	} else if (rc == -ENOTSOCK) {
		/* The fd was closed behind our back, and now names something else. */
		flow_give_up_lost_fd(flow);
		rc = CALL_PASS;
	} else if (io->done && rc < 0 && rc != -EAGAIN && rc != -EPIPE && rc != -EFAULT) {
		flow->error = (int)-rc;
	}
	tcp_update_for_io(tcp);
	return (int)MIN(rc, 0);
}

/*
 * Whether the call must wait, and on what. A step of the lane since the try may have brought what
 * the call wants, and would tell no sleeper of that.
 */
static bool must_wait(struct tcp *tcp, struct io *io, bool was_engaged)
{
	bool engaged = tcp_is_engaged(tcp);

	io->also =
		(struct pollfd){ .fd = tcp->flow.fd, .events = (short)(engaged ? 0 : io->events) };
	return engaged ? !(lane_events(tcp->lane) & io->events) : !was_engaged;
}

/* Whether to report the bytes so far: another try would take an error that poll must show. */
static bool stops_at_error(const struct tcp *tcp, const struct io *io)
{
	return io->done && !tcp_is_engaged(tcp) && (flow_events(&tcp->flow) & POLLERR) &&
	       (io->events == POLLOUT || !flow_queued(&tcp->flow));
}

int tcp_send(struct sock *sock, struct io *io)
{
	struct tcp *tcp = tcp_of(sock);
	int rc;

	tcp_update_for_io(tcp);
	if (tcp->flow.error)
		return io->done ? 0 : -flow_take_error(&tcp->flow);
	tcp_prepare_to_send(tcp);
	while (!stops_at_error(tcp, io)) {
		bool engaged = tcp_is_engaged(tcp);
		ssize_t sent = engaged ? lane_send(tcp->lane, &io->data, io->flags)
				       : flow_send(&tcp->flow, &io->data, io->flags);

		tcp->shown.full = io->data.left;
		tcp->bytes_written += (uint64_t)MAX(sent, 0);
		rc = conclude(tcp, io, sent);
		if (rc ? rc != -EAGAIN : !io->data.left)
			return rc;
		if (must_wait(tcp, io, engaged))
			return -EAGAIN;
	}
	return 0;
}

static bool has_too_few(struct tcp *tcp, const struct io *io)
{
	uint32_t events = tcp->sock.kind->poll(&tcp->sock);
	size_t unread = tcp_is_engaged(tcp) ? lane_unread(tcp->lane) : flow_queued(&tcp->flow);

	return unread < io->wanted && !(events & (FLOW_ENDED | POLLPRI));
}

int tcp_receive(struct sock *sock, struct io *io)
{
	struct tcp *tcp = tcp_of(sock);

	io->short_of_bytes = io->wanted > 1 && has_too_few(tcp, io);
	if (io->short_of_bytes) {
		io->also = (struct pollfd){ .fd = tcp->flow.fd,
					    .events = tcp_is_engaged(tcp) ? 0 : POLLIN };
		return -EAGAIN;
	}
	tcp_update_for_io(tcp);
	while (!stops_at_error(tcp, io)) {
		bool engaged = tcp_is_engaged(tcp);
		ssize_t got = engaged ? lane_receive(tcp->lane, &io->data, io->flags)
				      : flow_receive(&tcp->flow, &io->data, io->flags);
		int rc;

		if (engaged)
			tcp->flow.unread = -1;
		if (!got && io->data.left && !io->done && tcp->flow.error != EPIPE)
			got = -flow_take_error(&tcp->flow);
		if (got > 0 && !(io->flags & MSG_PEEK))
			tcp->bytes_read += (uint64_t)got;
		tcp->waits.empty_reads = got == -EAGAIN ? tcp->waits.empty_reads + 1 : 0;
		tcp->waits.seen |= tcp->waits.empty_reads >= SPINNING_READS;
		if (tcp->waits.empty_reads == 1 && tcp_may_wait_unseen(tcp))
			tcp_update_fully(tcp);
		rc = conclude(tcp, io, got);
		if (got >= 0 && tcp->flow.counts_unread)
			tcp_tell_unread(tcp, io);
		if (got > 0 && (io->flags & (MSG_WAITALL | MSG_PEEK)) == MSG_WAITALL &&
		    io->data.left)
			rc = -EAGAIN;
		if (rc != -EAGAIN)
			return rc;
		if (must_wait(tcp, io, engaged))
			return -EAGAIN;
	}
	return 0;
}

APART HOT static bool put(struct owner *owner, const void *bytes, size_t size, bool hold)
{
	struct tcp *tcp = container_of(owner, struct tcp, sock.owner);

	if (!(hold ? tcp->lane && lane_is_steady(tcp->lane) && !tcp->flow.error
		   : tcp_poll_quickly(tcp)) ||
	    !lane_send_quickly(tcp->lane, bytes, size, hold))
		return false;
	tcp->bytes_written += size;
	if (!hold && !tcp_notify_quickly(tcp))
		tcp_update_fully(tcp);
	return true;
}

/*
 * Only RDMA gains by merging: a post into shared memory costs no more than holding does. A small
 * reply does not poll the link first, since the receive before it has done so.
 */
APART HOT static bool send_remotely(struct tcp *tcp, struct remote *remote, const void *bytes,
				    size_t size)
{
	struct owner *owner = &tcp->sock.owner;
	bool is_reply = tcp->just_received;

	tcp->just_received = false;
	if (tcp->flow.carrier == SIDELANE_RDMA && tcp_is_engaged(tcp) && merge_takes(owner, size))
		return merge_send(owner, put, bytes, size);
	if (!is_reply || !tcp_is_undisturbed(tcp) || !remote_send_planned(remote, bytes, size))
		return put(owner, bytes, size, false);
	tcp->bytes_written += size;
	return true;
}

HOT bool tcp_send_quickly(struct sock *sock, const void *bytes, size_t size)
{
	struct tcp *tcp = tcp_of(sock);
	struct local *local = lane_as_local(tcp->lane);

	if (!local)
		return tcp->lane && send_remotely(tcp, lane_as_remote(tcp->lane), bytes, size);
	if (!tcp_is_undisturbed(tcp) || !local_send_in_block(local, bytes, size))
		return put(&sock->owner, bytes, size, false);
	tcp->bytes_written += size;
	return true;
}

void tcp_post_held(struct sock *sock)
{
	struct tcp *tcp = tcp_of(sock);

	if (lane_stage(tcp->lane) != LANE_UP || tcp->lane->is_local)
		return;
	remote_post_held(lane_as_remote(tcp->lane));
	tcp_update(tcp);
}

/*
 * Each look at a lane takes cache lines from the sender. So a receive that has caught up with a
 * stream lets some sends gather, in place of the sleep that it would take on TCP.
 */
APART static void let_sends_gather(struct tcp *tcp, int64_t caught_up_at)
{
	if (spin_blindly(caught_up_at))
		spin_end(lane_progress(tcp->lane) && lane_unread(tcp->lane));
}

static bool may_receive_quickly(const struct tcp *tcp)
{
	return tcp->waits.seen && tcp->flow.low_water <= 1 && tcp_is_undisturbed(tcp);
}

/* How many of a steady lane's unread bytes the call takes, or else the result of its fast path. */
static ssize_t size_to_take(const struct tcp *tcp, size_t unread, size_t size, int flags)
{
	/* Another holder may have changed whether the socket blocks. */
	if (!unread)
		return tcp->flow.is_lent && !(flags & MSG_DONTWAIT) ? 0 : -EAGAIN;
	return (flags & MSG_WAITALL) && unread < size ? 0 : (ssize_t)MIN(unread, size);
}

APART HOT static ssize_t receive_locally(struct tcp *tcp, struct local *local, void *buffer,
					 size_t size, int flags)
{
	ssize_t rc;

	if (local_caught_up_at(local) && io_may_block(&tcp->sock, flags))
		let_sends_gather(tcp, local_caught_up_at(local));
	if (!may_receive_quickly(tcp) || !local_progress_steadily(local))
		return 0;
	tcp_tell_edges(tcp, local_take_link_edges(local));
	rc = size_to_take(tcp, local_unread(local), size, flags);
	if (rc <= 0)
		return rc;
	size = local_receive_quickly(local, buffer, (size_t)rc);
	tcp->bytes_read += size;
	if (!tcp_notify_quickly(tcp))
		tcp_update_fully(tcp);
	return (ssize_t)size;
}

APART HOT static ssize_t receive_remotely(struct tcp *tcp, struct remote *remote, void *buffer,
					  size_t size, int flags)
{
	bool is_quiet = true;
	ssize_t rc;

	if (!may_receive_quickly(tcp) || !remote_progress_steadily(remote))
		return 0;
	tcp_tell_edges(tcp, remote_take_link_edges(remote));
	rc = size_to_take(tcp, remote_unread(remote), size, flags);
	if (rc <= 0)
		return rc;
	size = remote_receive_quickly(remote, buffer, (size_t)rc, &is_quiet);
	tcp->bytes_read += size;
	tcp->just_received = true;
	if (!is_quiet)
		tcp_update_fully(tcp);
	return (ssize_t)size;
}

ssize_t tcp_receive_quickly(struct sock *sock, void *buffer, size_t size, int flags)
{
	struct tcp *tcp = tcp_of(sock);

	if (!tcp->lane)
		return 0;
	return tcp->lane->is_local
		       ? receive_locally(tcp, lane_as_local(tcp->lane), buffer, size, flags)
		       : receive_remotely(tcp, lane_as_remote(tcp->lane), buffer, size, flags);
}

/* A blocking call, which keeps its socket open. */
struct call {
	struct sock *sock;
	uint32_t generation;
	unsigned int forks;
};

/* If a signal handler forked during the call, the child does not count the call. */
static void end_call(const struct call *call)
{
	if (call->sock->generation != call->generation)
		return;
	call->sock->calls--;
	sock_close_if_unused(call->sock);
}

static void abandon_call(void *argument)
{
	const struct call *call = argument;

	if (!guard_enter())
		return;
	sock_lock(call->sock);
	end_call(call);
	sock_leave(call->sock, 0);
}

/* The result of the interrupted wait in such a child. */
static int resume_in_child(const struct call *call, const struct io *io)
{
	const struct sock *sock = call->sock;
	int64_t timeout = io->events == POLLIN ? sock->recv_timeout : sock->send_timeout;

	if (timeout != NEVER || !restart_is_due())
		return -EINTR;
	/* Each fork is a generation, and any further one was a close. */
	return sock->generation - call->generation == self_forks - call->forks && sock->handles
		       ? -ERESTART
		       : -EBADF;
}

/* A receive that gives up on its low-water mark, or on a whole peek, takes what there is. */
static ssize_t receive_enough(struct tcp *tcp, struct io *io)
{
	size_t mark = (size_t)tcp->flow.low_water;
	ssize_t rc;

	if (io->flags & MSG_WAITALL)
		io->wanted = io->flags & MSG_PEEK ? io->data.left : 0;
	else
		io->wanted = MIN(io->data.left, mark);
	rc = io_run(&tcp->sock, io, tcp_receive);
	if (io->wanted <= 1 || (rc != -EAGAIN && rc != -EINTR))
		return rc;
	io->wanted = 0;
	tcp_receive(&tcp->sock, io);
	return io->done ? (ssize_t)io->done : rc;
}

static ssize_t transfer(struct tcp *tcp, struct io *io)
{
	struct sock *sock = &tcp->sock;
	struct call call = { sock, sock->generation, self_forks };
	struct unwind unwind;
	bool may_block;
	ssize_t rc;

	tcp_use(tcp);
	if (tcp->flow.is_lent && !(io->flags & MSG_DONTWAIT))
		tcp_relearn(tcp);
	may_block = io_may_block(sock, io->flags);
	tcp->waits.seen |= may_block && io->events == POLLIN;
	if (may_block || io->message->msg_controllen)
		tcp_learn_options(tcp);
	if (sock->state < STATE_PLAIN)
		return CALL_PASS;
	if (!may_block)
		return io_run(sock, io, io_try);
	sock->calls++;
	unwind_push(&unwind, abandon_call, &call);
	rc = io->events == POLLIN ? receive_enough(tcp, io) : io_run(sock, io, tcp_send);
	unwind_pop(&unwind);
	if (rc == -EBADF && sock->generation != call.generation)
		return resume_in_child(&call, io);
	end_call(&call);
	return rc;
}

/* Urgent data, the error queue and ancillary data are the kernel's alone. */
ssize_t tcp_transfer(struct sock *sock, struct io *io)
{
	struct tcp *tcp = tcp_of(sock);
	int tcp_only = io->events == POLLIN ? MSG_OOB : MSG_OOB | MSG_FASTOPEN | MSG_ZEROCOPY;
	ssize_t rc;

	if (io->events == POLLIN && (io->flags & MSG_ERRQUEUE))
		return CALL_PASS;
	if (io->flags & tcp_only) {
		flow_detail(&tcp->flow, REASON_OPTION,
			    io->flags & MSG_FASTOPEN ? "MSG_FASTOPEN" : "MSG_ZEROCOPY");
		handover_begin(tcp, tcp->flow.fd,
			       io->flags & MSG_OOB ? REASON_URGENT : REASON_OPTION);
		handover_complete(tcp, tcp->flow.fd);
		return CALL_PASS;
	}
	if (io->message->msg_controllen && tcp->options >= OPTIONS_ADD_CONTROL &&
	    !handover_now(tcp, tcp->flow.fd,
			  flow_detail(&tcp->flow, REASON_OPTION, tcp->option_name)))
		return -EBADF;
	do
		rc = transfer(tcp, io);
	while (rc == -ERESTART);
	return rc;
}

ssize_t call_tcp_sendfile(int fd, int file, off_t *offset, size_t size)
{
	struct tcp *tcp;
	ssize_t rc = tcp_enter(fd, &tcp);

	if (rc)
		return rc;
	tcp_use(tcp);
	if (tcp_is_engaged(tcp) || !tcp->sock.nonblock || tcp->flow.error ||
	    tcp->flow.sent.bytes < FLOW_HEAD)
		return sock_leave(&tcp->sock, CALL_PASS);
	rc = flow_send_file(&tcp->flow, file, offset, size);
	tcp->shown.full = rc != (ssize_t)size;
	tcp->bytes_written += (uint64_t)MAX(rc, 0);
	if (rc > 0)
		tcp_note_traffic(tcp);
	tcp_update(tcp);
	return sock_leave(&tcp->sock, rc);
}

int tcp_shutdown(struct sock *sock, int how)
{
	struct tcp *tcp = tcp_of(sock);
	int rc;

	/* In eager mode, a program that only downloads often begins with this. */
	if (how == SHUT_WR && !tcp->flow.received.bytes)
		tcp_use(tcp);
	else
		tcp_claim(tcp);
	tcp_update(tcp);
	if (how == SHUT_WR)
		tcp_prepare_to_send(tcp);
	if (tcp_is_engaged(tcp)) {
		rc = lane_shutdown(tcp->lane, how);
	} else {
		rc = os_call(shutdown, tcp->flow.fd, how);
		if (!rc && !tcp->flow.attempts)
			flow_note_end(&tcp->flow);
		/* It has been counted as short, but any number of bytes may yet come the other way.
		 */
		if (!rc && tcp->flow.reason == REASON_SHORT)
			flow_set_reason(&tcp->flow, REASON_HALF_CLOSED);
		if (!rc)
			handover_begin(tcp, tcp->flow.fd, REASON_HALF_CLOSED);
	}
	tcp_update(tcp);
	return rc;
}

void tcp_set_nonblock(struct sock *sock, bool nonblock)
{
	struct tcp *tcp = tcp_of(sock);

	/* All holders share the flag, and the owning process would not learn of the change. */
	if (nonblock != sock->nonblock && share_is_owned_elsewhere(tcp))
		tcp_claim(tcp);
	sock->nonblock = nonblock;
	if (tcp->lane)
		tcp_update_fully(tcp);
}

int tcp_ioctl(struct sock *sock, int fd, unsigned long request, void *argument)
{
	struct tcp *tcp = tcp_of(sock);
	bool counts = request == SIOCINQ || request == SIOCOUTQ || request == SIOCOUTQNSD;
	int rc;

	if (counts)
		tcp_claim(tcp);
	tcp_update(tcp);
	/* The kernel checks the pointer for us. */
	rc = os_call(ioctl, fd, request, argument);
	if (!rc && request == FIONBIO)
		tcp_set_nonblock(sock, *(int *)argument);
	if (rc || !counts || !tcp_is_engaged(tcp))
		return rc;
	tcp->lane->has_shown |= request == SIOCINQ;
	if (request == SIOCINQ)
		*(int *)argument = (int)lane_unread(tcp->lane);
	else
		*(int *)argument += (int)lane_unsent(tcp->lane);
	return 0;
}
