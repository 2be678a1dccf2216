/* Follows the program's fds as they are made, duplicated and closed. */
#include "core/guard.h"
#include "core/os.h"
#include "fd/calls.h"
#include "fd/table.h"
#include "rdma/merge.h"

#include <fcntl.h>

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

/* Empties the slot of fd, before the kernel closes it, and returns the slot's handle or NULL. */
static struct sock *detach(int fd, bool is_stale)
{
	struct sock *sock = table_acquire_any(fd);
	void (*lose)(struct sock * sock, int fd);

	if (!sock)
		return NULL;
	table_swap(fd, NULL);
	lose = is_stale ? sock->type->lose_stale_fd : sock->type->lose_fd;
	if (lose)
		lose(sock, fd);
	sock_unlock(sock);
	return sock;
}

void sock_install(int fd, struct sock *sock)
{
	if (sock) {
		sock->handles++;
		sock_unlock(sock);
	}
	sock_put(detach(fd, false));
	sock_put(table_swap(fd, sock));
}

int sock_install_own(int fd, struct sock *sock)
{
	if (sock)
		sock_install(fd, sock);
	if (sock || fd < 0)
		return fd;
	os_close(fd);
	return table_reserve(fd) == -EMFILE ? -EMFILE : -ENOMEM;
}

struct sock *sock_new_for(int fd, const struct sock_type *type, const struct sock_kind *kind)
{
	return fd < 0 || table_reserve(fd) ? NULL : sock_new(type, kind);
}

int call_close(int fd)
{
	struct sock *sock;
	int rc;

	if (!guard_enter())
		return -EDEADLK;
	merge_end_run();
	sock = detach(fd, false);
	if (!sock) {
		rc = table_miss(fd, -ENOTSOCK);
	} else if (sock_is_plain(sock) && !sock->is_set) {
		/*
		 * Our work goes first. After the close it would delay a client's next connect, and
		 * the server would fall asleep meanwhile.
		 */
		sock_put(sock);
		rc = os_close(fd);
	} else {
		rc = os_close(fd);
		sock_put(sock);
	}
	guard_leave();
	return rc;
}

void call_forget_fd(int fd)
{
	if (!guard_enter())
		return;
	merge_end_run();
	sock_put(detach(fd, true));
	guard_leave();
}

static int follow_dup(int from, int to)
{
	struct sock *sock = table_acquire_any(from);
	int rc = sock ? table_reserve(to) : 0;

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

int call_fcntl(int fd, int command, long argument)
{
	struct sock *sock;
	int rc;

	if (!guard_enter())
		return -EDEADLK;
	sock = table_acquire_any(fd);
	rc = sock ? os_fcntl(fd, command, argument) : table_miss(fd, -ENOTSOCK);
	if (sock && !rc && command == F_SETFL && sock->type->set_nonblock)
		sock->type->set_nonblock(sock, argument & O_NONBLOCK);
	if (sock)
		sock_unlock(sock);
	if (rc >= 0 && (command == F_DUPFD || command == F_DUPFD_CLOEXEC))
		rc = follow_dup(fd, rc);
	guard_leave();
	return rc;
}
