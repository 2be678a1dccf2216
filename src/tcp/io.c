/* Sends, receives and shutdowns on a real TCP socket, wherever its bytes go at the moment. */
#include "core/guard.h"
#include "core/os.h"
#include "core/unwind.h"
#include "fd/calls.h"
#include "fd/table.h"
#include "rdma/merge.h"
#include "tcp/tcp.h"
#include "wait/wait.h"

#include <linux/sockios.h>
#include <sys/ioctl.h>

/* A program that finds nothing this many times in a row spins, rather than waits. */
#define SPINNING_READS 64

static int take_error(struct flow *flow)
{
	int error = flow->error;

	flow->error = 0;
	return -error;
}

static void note_traffic(struct sock *sock)
{
	struct tcp *tcp = &sock->tcp;

	if (!tcp->lane && !tcp->flow.for_good && flow_has_become_busy(&tcp->flow) &&
	    !tcp_may_wait_unseen(sock))
		tcp_attempt(sock, false);
}

/* The kernel keeps an error for the next call if this one has bytes to report, and so do we. */
static int conclude(struct sock *sock, struct io *io, ssize_t rc)
{
	struct flow *flow = &sock->tcp.flow;

	if (rc > 0) {
		io->done += (size_t)rc;
		note_traffic(sock);
	} else if (rc == -ENOTSOCK) {
		/* The fd was closed behind our back, and now names something else. */
		flow_give_up(flow, REASON_UNSEEN);
		rc = CALL_PASS;
	} else if (io->done && rc < 0 && rc != -EAGAIN && rc != -EPIPE && rc != -EFAULT) {
		flow->error = (int)-rc;
	}
	tcp_update(sock);
	return (int)MIN(rc, 0);
}

/* A step that ends a wait may have changed what there is to do, and tells no caller of it. */
static bool has_changed(struct sock *sock, uint32_t direction, bool was_engaged)
{
	struct tcp *tcp = &sock->tcp;

	if (!tcp->engaged)
		return was_engaged;
	return lane_events(tcp->lane) & direction;
}

static int send_step(struct sock *sock, struct io *io)
{
	struct tcp *tcp = &sock->tcp;
	int rc;

	tcp_update(sock);
	if (tcp->flow.error)
		return io->done ? 0 : take_error(&tcp->flow);
	tcp_prepare_to_send(sock);
	for (;;) {
		bool engaged = tcp->engaged;
		ssize_t sent = engaged ? lane_send(tcp->lane, &io->data, io->flags)
				       : flow_send(&tcp->flow, &io->data, io->flags);

		tcp->wants_room = io->data.left;
		rc = conclude(sock, io, sent);
		if (rc ? rc != -EAGAIN : !io->data.left)
			return rc;
		if (!has_changed(sock, POLLOUT, engaged))
			return -EAGAIN;
	}
}

static bool has_too_few(struct sock *sock, const struct io *io)
{
	struct tcp *tcp = &sock->tcp;
	uint32_t events = sock->kind->poll(sock);
	size_t unread = tcp->engaged ? lane_unread(tcp->lane) : flow_queued(&tcp->flow);

	tcp->short_of_bytes = unread < io->wanted && !(events & (FLOW_ENDED | POLLPRI));
	return tcp->short_of_bytes;
}

static int receive_step(struct sock *sock, struct io *io)
{
	struct tcp *tcp = &sock->tcp;

	if (io->wanted > 1 && has_too_few(sock, io))
		return -EAGAIN;
	tcp->short_of_bytes = false;
	tcp_update(sock);
	for (;;) {
		bool engaged = tcp->engaged;
		ssize_t got = engaged ? lane_receive(tcp->lane, &io->data, io->flags)
				      : flow_receive(&tcp->flow, &io->data, io->flags);
		int rc;

		if (!got && io->data.left && !io->done && tcp->flow.error != EPIPE)
			got = take_error(&tcp->flow);
		if (got > 0 && !(io->flags & MSG_PEEK))
			tcp->bytes_read += (uint64_t)got;
		tcp->empty_reads = got == -EAGAIN ? tcp->empty_reads + 1 : 0;
		tcp->waits_seen |= tcp->empty_reads >= SPINNING_READS;
		if (tcp->empty_reads == 1 && tcp_may_wait_unseen(sock))
			tcp_update_fully(sock);
		rc = conclude(sock, io, got);
		if (got > 0 && (io->flags & (MSG_WAITALL | MSG_PEEK)) == MSG_WAITALL &&
		    io->data.left)
			rc = -EAGAIN;
		if (rc != -EAGAIN)
			return rc;
		if (!has_changed(sock, POLLIN, engaged))
			return -EAGAIN;
	}
}

HOT static bool put(struct owner *owner, const void *bytes, size_t size, bool hold)
{
	struct sock *sock = container_of(owner, struct sock, owner);
	struct tcp *tcp = &sock->tcp;

	if (hold)
		return tcp->lane && lane_is_steady(tcp->lane) && !tcp->flow.error &&
		       lane_send_quickly(tcp->lane, bytes, size, true);
	if (!tcp_poll_quickly(sock) || !lane_send_quickly(tcp->lane, bytes, size, false))
		return false;
	if (!tcp_notify_quickly(sock))
		tcp_update_fully(sock);
	return true;
}

/* Only RDMA gains by merging: a post into shared memory costs no more than holding does. */
HOT bool tcp_send_quickly(struct sock *sock, const void *bytes, size_t size)
{
	if (sock->tcp.flow.carrier == SIDELANE_RDMA && sock->tcp.engaged &&
	    merge_takes(&sock->owner, size))
		return merge_send(&sock->owner, put, bytes, size);
	return put(&sock->owner, bytes, size, false);
}

void tcp_post_held(struct sock *sock)
{
	struct tcp *tcp = &sock->tcp;

	if (lane_stage(tcp->lane) != LANE_UP)
		return;
	lane_post_held(tcp->lane);
	tcp_update(sock);
}

ssize_t tcp_receive_quickly(struct sock *sock, void *buffer, size_t size, int flags)
{
	struct tcp *tcp = &sock->tcp;

	if (!tcp->waits_seen || tcp->flow.low_water > 1 || !tcp_poll_quickly(sock))
		return 0;
	if (!lane_unread(tcp->lane))
		return -EAGAIN;
	if ((flags & MSG_WAITALL) && lane_unread(tcp->lane) < size)
		return 0;
	size = lane_receive_quickly(tcp->lane, buffer, size);
	tcp->bytes_read += size;
	if (!tcp_notify_quickly(sock))
		tcp_update_fully(sock);
	return (ssize_t)size;
}

/* A blocking call, which keeps its socket open. */
struct call {
	struct sock *sock;
	uint32_t generation;
	unsigned int forks;
};

/* The child of a handler that forked does not count it. */
static void end_call(const struct call *call)
{
	if (call->sock->generation != call->generation)
		return;
	call->sock->tcp.calls--;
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

/* What that child makes of the wait that it came back from. */
static int resume_in_child(const struct call *call, uint32_t direction)
{
	const struct sock *sock = call->sock;
	int64_t timeout =
		direction == POLLIN ? sock->options.recv_timeout : sock->options.send_timeout;

	if (timeout != NEVER || !restart_is_due())
		return -EINTR;
	/* Each fork is a generation, and any further one was a close. */
	return sock->generation - call->generation == self_forks - call->forks && sock->handles
		       ? -ERESTART
		       : -EBADF;
}

/* A receive that gives up waiting for its low-water mark, or for a whole peek, takes what there is.
 */
static ssize_t receive_enough(struct sock *sock, struct io *io)
{
	size_t mark = (size_t)sock->tcp.flow.low_water;
	ssize_t rc;

	if (io->flags & MSG_WAITALL)
		io->wanted = io->flags & MSG_PEEK ? io->data.left : 0;
	else
		io->wanted = MIN(io->data.left, mark);
	rc = io_run(sock, io, POLLIN, receive_step);
	if (io->wanted <= 1 || (rc != -EAGAIN && rc != -EINTR))
		return rc;
	io->wanted = 0;
	receive_step(sock, io);
	return io->done ? (ssize_t)io->done : rc;
}

static ssize_t transfer(struct sock *sock, struct io *io, uint32_t direction)
{
	io_step *step = direction == POLLIN ? receive_step : send_step;
	struct call call = { sock, sock->generation, self_forks };
	bool may_block;
	struct unwind unwind;
	ssize_t rc;

	if (io->takes_control && sock->tcp.adds_control &&
	    !handover_now(sock, sock->tcp.flow.fd, REASON_OPTION))
		return -EBADF;
	tcp_use(sock);
	may_block = !sock->nonblock && !(io->flags & MSG_DONTWAIT);
	sock->tcp.waits_seen |= may_block && direction == POLLIN;
	if (may_block)
		tcp_learn_options(sock);
	if (atomic_load(&sock->in_kernel))
		return CALL_PASS;
	if (!may_block)
		return io_run(sock, io, direction, step);
	sock->tcp.calls++;
	unwind_push(&unwind, abandon_call, &call);
	rc = direction == POLLIN ? receive_enough(sock, io) : io_run(sock, io, direction, step);
	unwind_pop(&unwind);
	if (rc == -EBADF && sock->generation != call.generation)
		return resume_in_child(&call, direction);
	end_call(&call);
	return rc;
}

ssize_t tcp_transfer(struct sock *sock, struct io *io, uint32_t direction)
{
	ssize_t rc;

	do
		rc = transfer(sock, io, direction);
	while (rc == -ERESTART);
	return rc;
}

ssize_t call_tcp_sendfile(int fd, int file, off_t *offset, size_t size)
{
	struct sock *sock;
	struct tcp *tcp;
	ssize_t rc = sock_enter(fd, &sock);

	if (rc)
		return rc;
	tcp = &sock->tcp;
	tcp_use(sock);
	if (tcp->engaged || !sock->nonblock || tcp->flow.error || tcp->flow.sent.bytes < FLOW_HEAD)
		return sock_leave(sock, CALL_PASS);
	rc = flow_send_file(&tcp->flow, file, offset, size);
	tcp->wants_room = rc != (ssize_t)size;
	if (rc > 0)
		note_traffic(sock);
	return sock_leave(sock, rc);
}

int tcp_shutdown(struct sock *sock, int how)
{
	struct tcp *tcp = &sock->tcp;
	int rc;

	/* In eager mode, a program that only downloads often begins with this. */
	if (how == SHUT_WR && !tcp->flow.received.bytes)
		tcp_use(sock);
	else if (tcp->share)
		share_claim(sock);
	tcp_update(sock);
	if (how == SHUT_WR)
		tcp_prepare_to_send(sock);
	if (tcp->engaged) {
		rc = lane_shutdown(tcp->lane, how);
	} else {
		rc = os_call(shutdown, tcp->flow.fd, how);
		if (!rc && !tcp->flow.attempts)
			flow_note_end(&tcp->flow);
		if (!rc)
			handover_begin(sock, tcp->flow.fd, REASON_HALF_CLOSED);
	}
	tcp_update(sock);
	return rc;
}

int tcp_ioctl(struct sock *sock, int fd, unsigned long request, void *argument)
{
	struct tcp *tcp = &sock->tcp;
	bool counts = request == SIOCINQ || request == SIOCOUTQ || request == SIOCOUTQNSD;
	int rc;

	if (counts && tcp->share)
		share_claim(sock);
	tcp_update(sock);
	/* The kernel checks the pointer for us. */
	rc = os_call(ioctl, fd, request, argument);
	if (!rc && request == FIONBIO)
		sock_set_nonblock(sock, *(int *)argument);
	if (rc || !counts || !tcp->engaged)
		return rc;
	if (request == SIOCINQ)
		*(int *)argument = (int)lane_unread(tcp->lane);
	else
		*(int *)argument += (int)lane_unsent(tcp->lane);
	return 0;
}
