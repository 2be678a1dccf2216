/* Decides which sockets are ours: TCP ones in direct mode, unless they turn to loopback. */
#include "core/guard.h"
#include "core/os.h"
#include "shim.h"

#include <stdlib.h>

enum mode {
	MODE_UNREAD,
	MODE_KERNEL,
	MODE_DIRECT,
};

static _Atomic enum mode mode;

/* Early, because some programs clear their environment. */
__attribute__((constructor)) static void read_mode(void)
{
	const char *name = secure_getenv("SIDELANE_MODE");

	if (mode == MODE_UNREAD)
		mode = name && !strcmp(name, "direct") ? MODE_DIRECT : MODE_KERNEL;
}

bool shim_is_active(void)
{
	if (mode == MODE_UNREAD)
		read_mode();
	return mode == MODE_DIRECT && !guard.inside && process_is_owner();
}

bool shim_wants_socket(int family, int type, int protocol)
{
	return (type & ~(SOCK_NONBLOCK | SOCK_CLOEXEC)) == SOCK_STREAM &&
	       !call_check_socket(family, type, protocol) && shim_is_active();
}

static void prepare_core(void)
{
	static atomic_bool done;

	if (done)
		return;
	/* Its sleeps must not come back through our own ppoll. */
	os_ppoll = &REAL(ppoll);
	os_private_floor = MIN(getdtablesize() / 2, OS_FLOOR_MAX);
	done = true;
}

int shim_socket(int family, int type, int protocol)
{
	prepare_core();
	return call_socket(family, type, protocol);
}

int shim_epoll_create(int flags)
{
	prepare_core();
	return call_epoll_create(flags);
}

/*
 * The CM would take a loopback address for a wildcard, so a socket that turns to one becomes the
 * kernel's. Returns 1 if it has, 0 if it is still ours, or a negative errno.
 */
static int yield_loopback(int fd, const struct sockaddr *user, socklen_t size, bool connecting)
{
	int family = addr_family_of(user, size);
	union addr addr;
	int rc;

	if ((family != AF_INET && family != AF_INET6) || addr_import(&addr, family, user, size))
		return 0;
	/* Connecting to the wildcard means this host. */
	if (!addr_is_loopback(&addr) && !(connecting && addr_is_any(&addr)))
		return 0;
	rc = call_disown(fd);
	return rc ? rc : !is_socket(fd);
}

int shim_bind(int fd, const struct sockaddr *addr, socklen_t size)
{
	int rc = yield_loopback(fd, addr, size, false);

	if (rc > 0)
		return os_result(REAL(bind)(fd, addr, size));
	return rc ? rc : call_bind(fd, addr, size);
}

int shim_connect(int fd, const struct sockaddr *addr, socklen_t size)
{
	int rc = yield_loopback(fd, addr, size, true);

	if (rc > 0)
		return os_result(REAL(connect)(fd, addr, size));
	return rc ? rc : call_connect(fd, addr, size);
}

int shim_accept(int fd, struct sockaddr *addr, socklen_t *size)
{
	return call_accept(fd, addr, size, 0);
}

ssize_t shim_sendto(int fd, const void *buffer, size_t size, int flags, const struct sockaddr *to,
		    socklen_t to_size)
{
	int rc = flags & MSG_FASTOPEN ? yield_loopback(fd, to, to_size, true) : 0;

	if (rc > 0)
		return os_result(REAL(sendto)(fd, buffer, size, flags, to, to_size));
	return rc ? rc : call_sendto(fd, buffer, size, flags, to, to_size);
}

ssize_t shim_sendmsg(int fd, const struct msghdr *message, int flags)
{
	int rc = 0;

	if (message && (flags & MSG_FASTOPEN))
		rc = yield_loopback(fd, message->msg_name, message->msg_namelen, true);
	if (rc > 0)
		return os_result(REAL(sendmsg)(fd, message, flags));
	return rc ? rc : call_sendmsg(fd, message, flags);
}
