/* Sends each datagram over RDMA or through the kernel, and receives from both in turn. */
#include "udp/udp.h"

#include "core/savings.h"

#include <sys/ioctl.h>

/* More than the kernel's socket holds by default. After so many, RDMA's datagrams get a turn. */
#define KERNEL_RUN_MAX 512U
#define RDMA_SEND_FLAGS (MSG_DONTWAIT | MSG_NOSIGNAL | MSG_CONFIRM)

static int take_error(struct udp *udp)
{
	int error = udp->error;

	udp->error = 0;
	return -error;
}

static int wait_for_kernel(const struct udp *udp, struct io *io)
{
	io->must_look_again = !udp->is_leaving;
	io->also = (struct pollfd){ .fd = udp->fd, .events = (short)io->events };
	return -EAGAIN;
}

/* Returns false if RDMA cannot reach the destination, or the kernel would refuse the address. */
static bool find_destination(const struct udp *udp, const struct io *io, union addr *to)
{
	int family = io->to ? addr_family_of(io->to, io->to_size) : 0;

	*to = udp->peer;
	if (io->to && ((family != AF_INET && family != udp->family) ||
		       addr_import(to, family, io->to, io->to_size)))
		return false;
	return to->sa.sa_family && addr_port(to) && udp_suits_rdma(to);
}

/* Returns -ENOTCONN if the kernel must send it. */
static int send_over_rdma(struct udp *udp, struct io *io, const union addr *to)
{
	struct dgram *dgram = udp_rdma_side(udp);
	struct cursor data = io->data;
	union addr source;
	int rc;

	if (!dgram || udp->is_leaving || (io->flags & ~RDMA_SEND_FLAGS) ||
	    (to->sa.sa_family == AF_INET && dgram->config.v6only) ||
	    !control_read_source(io->message, &source) || guard_in_handler())
		return -ENOTCONN;
	dgram_progress(dgram);
	rc = dgram_offer(dgram, &source, to, &data);
	if (dgram_has_backlog(dgram))
		dgram_progress(dgram);
	side_update(udp);
	if (!rc) {
		io->done = io->data.left;
		savings_add(io->done);
	}
	return rc;
}

static int send_datagram(struct udp *udp, struct io *io)
{
	union addr to;
	bool is_suited = find_destination(udp, io, &to);
	int rc = is_suited ? send_over_rdma(udp, io, &to) : -ENOTCONN;

	if (rc != -ENOTCONN)
		return rc;
	/* The rest of this datagram will come with later sends. */
	if (io->flags & MSG_MORE)
		side_leave(udp);
	rc = os_call(sendmsg, udp->fd, io->message, io->flags | MSG_DONTWAIT | MSG_NOSIGNAL);
	if (rc == -EAGAIN) {
		side_await_room(udp, true);
		return wait_for_kernel(udp, io);
	}
	if (rc < 0)
		return rc;
	io->done = (size_t)rc;
	if (is_suited)
		side_count_datagram(udp);
	return 0;
}

static int receive_from_kernel(struct udp *udp, struct io *io)
{
	struct dgram *dgram = udp_rdma_side(udp);
	struct msghdr message = *io->message;
	union addr from = { .in6 = { 0 } };
	int size;

	message.msg_name = &from;
	message.msg_namelen = sizeof(from);
	size = os_call(recvmsg, udp->fd, &message, io->flags | MSG_DONTWAIT);
	if (size < 0)
		return size;
	io->from = addr_from(&from.sa);
	io->result_flags = message.msg_flags;
	io->control_size = message.msg_controllen;
	io->done = (size_t)size;
	if (io->flags & MSG_PEEK)
		return 0;
	udp->kernel_run = dgram && dgram->unread ? udp->kernel_run + 1 : 0;
	if (!udp_suits_rdma(&io->from) || guard_in_handler())
		return 0;
	if (dgram)
		dgram_note_kernel_sender(dgram, &io->from);
	else
		side_count_datagram(udp);
	return 0;
}

static int receive_over_rdma(struct udp *udp, struct io *io)
{
	size_t room = io->data.left;
	struct dgram_ends ends;
	ssize_t size = dgram_receive(udp->dgram, &io->data, io->flags & MSG_PEEK, &ends);

	udp->rdma_turn -= !(io->flags & MSG_PEEK);
	io->from = ends.source;
	io_note_datagram(io, (size_t)size, room);
	control_describe_arrival(udp, io, &ends.destination);
	side_update(udp);
	return 0;
}

/* Returns how many datagrams have come over RDMA. */
static uint32_t take_arrivals(struct udp *udp)
{
	struct dgram *dgram = udp_rdma_side(udp);

	side_progress(udp);
	return dgram ? dgram->unread : 0;
}

/*
 * A peer's first datagrams come through the kernel. They keep their order because those from RDMA
 * get their turn only if they had arrived before the kernel's socket was found empty.
 */
static int receive_datagram(struct udp *udp, struct io *io)
{
	io->family = udp->family;
	if (!udp->rdma_turn) {
		uint32_t arrived = take_arrivals(udp);
		int rc = arrived && udp->kernel_run >= KERNEL_RUN_MAX
				 ? -EAGAIN
				 : receive_from_kernel(udp, io);

		if (rc != -EAGAIN)
			return rc;
		udp->rdma_turn = arrived;
		udp->kernel_run = 0;
	}
	if (udp->rdma_turn)
		return receive_over_rdma(udp, io);
	return sock_is_plain(&udp->sock) ? wait_for_kernel(udp, io) : -EAGAIN;
}

static int try_once(struct sock *sock, struct io *io)
{
	struct udp *udp = udp_of(sock);

	io->also.events = 0;
	if (udp->error)
		return take_error(udp);
	if (sock->state == STATE_KERNEL)
		return CALL_PASS;
	return io->events == POLLIN ? receive_datagram(udp, io) : send_datagram(udp, io);
}

ssize_t udp_transfer(struct sock *sock, struct io *io)
{
	if (io->events == POLLIN && (io->flags & MSG_ERRQUEUE))
		return CALL_PASS;
	/* UDP raises no SIGPIPE. */
	if (io->events == POLLOUT)
		io->flags |= MSG_NOSIGNAL;
	return io_run(sock, io, try_once);
}

/* The size of the datagram that the next receive will get. */
static void correct_next_size(struct udp *udp, int *size)
{
	struct cursor nothing = { .left = 0 };
	struct dgram_ends ends;

	if (!udp->rdma_turn) {
		uint32_t arrived = take_arrivals(udp);

		if (arrived &&
		    (udp->kernel_run >= KERNEL_RUN_MAX || !(os_events(udp->fd, POLLIN) & POLLIN)))
			udp->rdma_turn = arrived;
	}
	if (udp->rdma_turn)
		*size = (int)dgram_receive(udp->dgram, &nothing, true, &ends);
}

int udp_ioctl(struct sock *sock, int fd, unsigned long request, void *argument)
{
	/* The kernel checks the pointer for us. */
	int rc = os_call(ioctl, fd, request, argument);

	if (!rc && request == FIONBIO)
		sock->nonblock = *(const int *)argument;
	if (!rc && request == FIONREAD && !sock_is_plain(sock))
		correct_next_size(udp_of(sock), argument);
	return rc;
}
