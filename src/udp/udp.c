/* Follows a UDP socket as the program makes, names, shares and closes it. */
#include "udp/udp.h"

#include "epoll/epoll.h"

#include <fcntl.h>

/* Spares a fork the walk over all sockets. */
static PER_PROCESS atomic_uint made_here;

static void keep_error(struct sock *sock, int error)
{
	udp_of(sock)->error = error;
}

static void set_nonblock(struct sock *sock, bool nonblock)
{
	sock->nonblock = nonblock;
}

static void lose_fd(struct sock *sock, int fd)
{
	epoll_forget_fd(sock, fd);
	if (udp_of(sock)->fd == fd)
		side_change_fd(udp_of(sock), sock->handles > 1 ? table_find(sock) : -1);
}

static void close_udp(struct sock *sock)
{
	block_linger(sock, CLOSE_WAIT_NONBLOCKING, false);
}

static void inherit(struct sock *sock, unsigned int forks)
{
	struct udp *udp = udp_of(sock);

	(void)forks;
	udp->was_engaged = !sock_is_plain(sock);
	udp->is_leaving = true;
	udp->cm = (struct cm){ 0 };
	udp->dgram = NULL;
	sock->state = STATE_KERNEL;
}

static bool resume_waits(struct sock *sock)
{
	return udp_of(sock)->was_engaged;
}

static void destroy(struct sock *sock)
{
	side_close(udp_of(sock));
	service_cancel(&sock->owner.task);
}

static PER_PROCESS struct sock *free_list;
const struct sock_type udp_type = {
	.size = sizeof(struct udp),
	.free_list = &free_list,
	.transfer = udp_transfer,
	.set_option = udp_set_option,
	.get_option = udp_get_option,
	.ioctl = udp_ioctl,
	.keep_error = keep_error,
	.close = close_udp,
	.set_nonblock = set_nonblock,
	.lose_fd = lose_fd,
	.lose_stale_fd = lose_fd,
	.inherit = inherit,
	.resume_waits = resume_waits,
	.destroy = destroy,
};

/* Without the memory to follow it, the socket is simply the kernel's. */
void call_udp_created(int fd, int family, int type)
{
	struct sock *sock;

	if (!guard_enter())
		return;
	sock = sock_new_for(fd, &udp_type, &kind_udp);
	if (sock) {
		udp_of(sock)->fd = fd;
		udp_of(sock)->family = family;
		sock->nonblock = type & SOCK_NONBLOCK;
		sock->state = STATE_PLAIN;
		made_here++;
		sock_install(fd, sock);
	}
	guard_leave();
}

static void with_udp(int fd, void (*act)(struct udp *udp))
{
	struct sock *sock;

	if (!table_has_udp(fd) || sock_enter(fd, &sock))
		return;
	if (sock->type == &udp_type)
		act(udp_of(sock));
	sock_leave(sock, 0);
}

/* A server must be ready for an r* socket, whose first datagram cannot come through the kernel. */
void call_udp_bound(int fd, bool names_port)
{
	with_udp(fd, names_port ? side_open_now : side_follow_names);
}

void call_udp_connected(int fd)
{
	with_udp(fd, side_follow_names);
}

void call_udp_leave(int fd)
{
	with_udp(fd, side_leave);
}

static void leave_each(bool only_inheritable)
{
	if (!made_here)
		return;
	FOR_EACH_SOCK(sock, &udp_type)
		if (!only_inheritable || !os_fcntl(udp_of(sock)->fd, F_GETFD, 0))
			side_leave(udp_of(sock));
}

void udp_leave_all(void)
{
	leave_each(false);
}

void call_udp_leave_all(bool only_inheritable)
{
	if (!made_here || !guard_enter())
		return;
	/* A vfork child's exec leaves its parent the sockets that have close-on-exec. */
	leave_each(only_inheritable || !self_is_owner());
	guard_leave();
}
