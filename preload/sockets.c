/* The calls that make sockets and connections: ours in direct mode, and otherwise the kernel's. */
#include "core/os.h"
#include "lane/flow.h"
#include "shim.h"

/* Each fd that is looked at adds to the start of every program. */
#define INHERITED_MAX 63

bool shim_is_active(void)
{
	return shim_mode() >= MODE_DIRECT && !guard.inside && !self_restricted && shim_is_owner();
}

bool shim_follows_tcp(void)
{
	return shim_mode() == MODE_LANES && shim_is_active();
}

static void choose_floor(void)
{
	if (!os_private_floor)
		os_choose_floor();
}

void shim_adopt(int fd)
{
	if (shim_follows_tcp())
		call_tcp_adopt(fd, fd, REASON_FD_PASSED);
}

__attribute__((constructor)) static void adopt_inherited(void)
{
	if (shim_mode() == MODE_LANES)
		call_tcp_adopt(0, INHERITED_MAX, REASON_EXEC);
}

int shim_socket(int family, int type, int protocol)
{
	int fd;

	if (opening_depth)
		return library_socket(family, type, protocol);
	choose_floor();
	if (current_mode == MODE_DIRECT)
		return direct_socket(family, type, protocol);
	fd = MAKE_FD(REAL(socket)(family, type, protocol));
	if (fd >= 0)
		call_tcp_created(fd, family, type, protocol);
	return fd;
}

int shim_epoll_create(int flags)
{
	int fd;

	choose_floor();
	if (current_mode == MODE_DIRECT)
		return call_epoll_create(flags);
	fd = MAKE_FD(REAL(epoll_create1)(flags));
	if (fd >= 0)
		call_epoll_created(fd);
	return fd;
}

int shim_connect(int fd, const struct sockaddr *addr, socklen_t size)
{
	uint32_t began;
	int rc;

	if (current_mode == MODE_DIRECT)
		return direct_connect(fd, addr, size);
	if (addr_family_of(addr, size) == AF_UNSPEC) {
		call_hand_over(fd, REASON_CLOSED);
		return CALL_PASS;
	}
	began = flow_time_connect();
	rc = os_result(REAL(connect)(fd, addr, size));
	if (!rc || rc == -EINPROGRESS || rc == -EINTR)
		call_tcp_connecting(fd, addr, size, began);
	return rc;
}

int shim_listen(int fd, int backlog)
{
	if (is_direct(fd))
		return call_listen(fd, backlog);
	if (shim_has_tcp())
		flow_save_syns(fd);
	return CALL_PASS;
}

/* A seccomp filter may tell the two calls apart. */
int shim_accept(int fd, struct sockaddr *addr, socklen_t *size, int flags, bool is_accept4)
{
	int accepted;

	if (is_direct(fd))
		return call_accept(fd, addr, size, flags);
	if (current_mode == MODE_LANES)
		choose_floor();
	accepted = MAKE_FD(is_accept4 ? REAL(accept4)(fd, addr, size, flags)
				      : REAL(accept)(fd, addr, size));
	if (accepted >= 0 && current_mode == MODE_LANES)
		call_tcp_accepted(fd, accepted, flags);
	return accepted;
}

int shim_getpeername(int fd, struct sockaddr *addr, socklen_t *size)
{
	if (current_mode == MODE_DIRECT)
		return is_direct(fd) ? call_getpeername(fd, addr, size) : CALL_PASS;
	return call_tcp_has_ended(fd) ? -ENOTCONN : CALL_PASS;
}
