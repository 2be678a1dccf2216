/* Creates, duplicates and closes our fds. An rsocket's is a kernel socket that never connects. */
#include "core/guard.h"
#include "core/os.h"
#include "epoll/set.h"
#include "fd/calls.h"
#include "fd/table.h"
#include "rdma/merge.h"
#include "tcp/tcp.h"

#include <fcntl.h>
#include <linux/sockios.h>
#include <sys/ioctl.h>

#define TYPE_FLAGS (SOCK_NONBLOCK | SOCK_CLOEXEC)
#define TYPE_MASK 0xf

int call_check_socket(int family, int type, int protocol)
{
	int base = type & TYPE_MASK;

	if (type & ~(TYPE_MASK | TYPE_FLAGS))
		return -EINVAL;
	if (family != AF_INET && family != AF_INET6)
		return -EAFNOSUPPORT;
	if (base != SOCK_STREAM && base != SOCK_DGRAM)
		return base > SOCK_PACKET ? -EINVAL : -ESOCKTNOSUPPORT;
	if (protocol && protocol != (base == SOCK_STREAM ? IPPROTO_TCP : IPPROTO_UDP))
		return protocol < 0 || protocol >= IPPROTO_MAX ? -EINVAL : -EPROTONOSUPPORT;
	return 0;
}

struct sock *sock_detach(int fd)
{
	struct sock *sock = table_acquire_any(fd);

	if (!sock)
		return NULL;
	table_swap(fd, NULL);
	if (sock->kind == &kind_tcp)
		tcp_lose_fd(sock, fd);
	else if (sock->kind == &kind_set)
		set_lose_fd(sock, fd);
	sock_unlock(sock);
	return sock;
}

void sock_install(int fd, struct sock *sock)
{
	sock->handles++;
	sock_unlock(sock);
	/* The slot is taken if its last fd was closed behind our back. */
	sock_put(sock_detach(fd));
	sock_put(table_swap(fd, sock));
}

struct sock *sock_new_for(int *fd, const struct sock_kind *kind, int family)
{
	int rc = *fd < 0 ? *fd : table_reserve(*fd);
	struct sock *sock = rc ? NULL : sock_new(kind, family);

	if (!sock && *fd >= 0) {
		os_close(*fd);
		*fd = rc ? rc : -ENOMEM;
	}
	return sock;
}

int call_socket(int family, int type, int protocol)
{
	bool stream = (type & TYPE_MASK) == SOCK_STREAM;
	struct sock *sock;
	int fd;

	if (!guard_enter())
		return -EDEADLK;
	fd = os_socket(family, type, protocol);
	sock = sock_new_for(&fd, stream ? &kind_unconnected : &kind_datagram, family);
	if (sock) {
		sock->nonblock = type & SOCK_NONBLOCK;
		if (family == AF_INET6)
			options_follow(&sock->options, fd, IPPROTO_IPV6, IPV6_V6ONLY);
		sock_install(fd, sock);
	}
	guard_leave();
	return fd;
}

int call_close(int fd)
{
	struct sock *sock;
	int rc;

	if (!guard_enter())
		return -EDEADLK;
	merge_end_run();
	sock = sock_detach(fd);
	rc = sock ? os_close(fd) : table_miss(fd, -ENOTSOCK);
	sock_put(sock);
	guard_leave();
	return rc;
}

static int follow_dup(int from, int to)
{
	struct sock *sock = table_acquire_any(from);
	int rc;

	if (!sock) {
		sock_put(sock_detach(to));
		return to;
	}
	rc = table_reserve(to);
	if (rc) {
		sock_unlock(sock);
		os_close(to);
		return rc;
	}
	sock_install(to, sock);
	return to;
}

int call_follow_dup(int from, int to)
{
	int rc;

	if (!guard_enter())
		return -EDEADLK;
	rc = follow_dup(from, to);
	guard_leave();
	return rc;
}

void sock_set_nonblock(struct sock *sock, bool nonblock)
{
	/* The flag is common to all holders, and the owner would not learn of the change. */
	if (nonblock != sock->nonblock && share_is_owned_elsewhere(sock))
		share_claim(sock);
	sock->nonblock = nonblock;
	if (sock->tcp.lane)
		tcp_update_fully(sock);
}

int call_fcntl(int fd, int command, long argument)
{
	struct sock *sock;
	int rc;

	if (!guard_enter())
		return -EDEADLK;
	sock = table_acquire_any(fd);
	rc = sock ? os_fcntl(fd, command, argument) : table_miss(fd, -ENOTSOCK);
	if (sock && !rc && command == F_SETFL)
		sock_set_nonblock(sock, argument & O_NONBLOCK);
	if (sock)
		sock_unlock(sock);
	if (rc >= 0 && (command == F_DUPFD || command == F_DUPFD_CLOEXEC))
		rc = follow_dup(fd, rc);
	guard_leave();
	return rc;
}

static int queue_length(struct sock *sock, unsigned long request)
{
	const struct stream *stream;

	sock->kind->poll(sock);
	if (sock->kind == &kind_listener)
		return -EINVAL;
	if (!connection_has_stream(sock))
		return 0;
	stream = &sock->conn->stream;
	return (int)(request == SIOCINQ ? stream_unread(stream) : stream_unposted(stream));
}

int call_ioctl(int fd, unsigned long request, void *argument)
{
	struct sock *sock;
	int rc = sock_enter(fd, &sock);

	if (rc)
		return rc;
	if (sock->kind == &kind_tcp)
		return (int)sock_leave(sock, tcp_ioctl(sock, fd, request, argument));
	/* The kernel checks the pointer for us. */
	rc = os_call(ioctl, fd, request, argument);
	if (!rc && request == FIONBIO)
		sock->nonblock = *(int *)argument;
	if (!rc && (request == SIOCINQ || request == SIOCOUTQ || request == SIOCOUTQNSD)) {
		rc = queue_length(sock, request);
		if (rc >= 0)
			*(int *)argument = rc;
		rc = MIN(rc, 0);
	}
	return (int)sock_leave(sock, rc);
}

static int bind_in_kernel(int fd, const struct sock *sock)
{
	union addr name;
	socklen_t size = sizeof(name);

	addr_export(&sock->name, sock->family, &name.sa, &size);
	return os_call(bind, fd, &name, size);
}

int call_disown(int fd)
{
	struct sock *sock;
	int rc = sock_enter(fd, &sock);

	if (rc)
		return rc;
	if (sock->kind != &kind_unconnected)
		return (int)sock_leave(sock, 0);
	rc = sock->bound ? bind_in_kernel(fd, sock) : 0;
	if (!rc) {
		sock_notify(sock, WATCH_DISOWNED);
		table_forget(sock);
		/* If a handle is on its way in or out, whoever holds it frees the socket. */
		if (!sock->handles)
			sock_free(sock);
	}
	return (int)sock_leave(sock, rc);
}
