/* The public face of libsidelane.so: each r* call, with errno as its callers expect. */
#include "core/clock.h"
#include "core/guard.h"
#include "epoll/epoll.h"
#include "fd/calls.h"
#include "rsocket/calls.h"
#include "wait/calls.h"

#include <sidelane/rsocket.h>
#include <stdarg.h>

EXPORT int rsocket(int domain, int type, int protocol)
{
	int rc = call_check_socket(domain, type, protocol);

	if (!rc)
		rc = call_check_device();
	return (int)guard_result(rc ? rc : call_socket(domain, type, protocol));
}

EXPORT int rbind(int socket, const struct sockaddr *addr, socklen_t addrlen)
{
	return (int)guard_result(call_bind(socket, addr, addrlen));
}

EXPORT int rlisten(int socket, int backlog)
{
	return (int)guard_result(call_listen(socket, backlog));
}

EXPORT int raccept(int socket, struct sockaddr *addr, socklen_t *addrlen)
{
	return (int)guard_result(call_accept(socket, addr, addrlen, 0));
}

EXPORT int rconnect(int socket, const struct sockaddr *addr, socklen_t addrlen)
{
	return (int)guard_result(call_connect(socket, addr, addrlen));
}

EXPORT int rshutdown(int socket, int how)
{
	return (int)guard_result(call_shutdown(socket, how));
}

EXPORT int rclose(int socket)
{
	return (int)guard_result(call_close(socket));
}

EXPORT ssize_t rrecv(int socket, void *buf, size_t len, int flags)
{
	return guard_result(call_recvfrom(socket, buf, len, flags, NULL, NULL));
}

EXPORT ssize_t rrecvfrom(int socket, void *buf, size_t len, int flags, struct sockaddr *src_addr,
			 socklen_t *addrlen)
{
	return guard_result(call_recvfrom(socket, buf, len, flags, src_addr, addrlen));
}

EXPORT ssize_t rrecvmsg(int socket, struct msghdr *msg, int flags)
{
	return guard_result(call_recvmsg(socket, msg, flags));
}

EXPORT ssize_t rread(int socket, void *buf, size_t count)
{
	return guard_result(call_read(socket, buf, count));
}

EXPORT ssize_t rreadv(int socket, const struct iovec *iov, int iovcnt)
{
	return guard_result(call_readv(socket, iov, iovcnt));
}

EXPORT ssize_t rsend(int socket, const void *buf, size_t len, int flags)
{
	return guard_result(call_sendto(socket, buf, len, flags, NULL, 0));
}

EXPORT ssize_t rsendto(int socket, const void *buf, size_t len, int flags,
		       const struct sockaddr *dest_addr, socklen_t addrlen)
{
	return guard_result(call_sendto(socket, buf, len, flags, dest_addr, addrlen));
}

EXPORT ssize_t rsendmsg(int socket, const struct msghdr *msg, int flags)
{
	return guard_result(call_sendmsg(socket, msg, flags));
}

EXPORT ssize_t rwrite(int socket, const void *buf, size_t count)
{
	return guard_result(call_sendto(socket, buf, count, 0, NULL, 0));
}

EXPORT ssize_t rwritev(int socket, const struct iovec *iov, int iovcnt)
{
	return guard_result(call_writev(socket, iov, iovcnt));
}

EXPORT int rpoll(struct pollfd *fds, nfds_t nfds, int timeout)
{
	return (int)guard_result(call_poll(fds, nfds, clock_span_ms(timeout), NULL));
}

EXPORT int rselect(int nfds, fd_set *readfds, fd_set *writefds, fd_set *exceptfds,
		   struct timeval *timeout)
{
	fd_set *sets[] = { readfds, writefds, exceptfds };

	return (int)guard_result(call_select(nfds, sets, timeout));
}

EXPORT int rgetpeername(int socket, struct sockaddr *addr, socklen_t *addrlen)
{
	return (int)guard_result(call_getpeername(socket, addr, addrlen));
}

EXPORT int rgetsockname(int socket, struct sockaddr *addr, socklen_t *addrlen)
{
	return (int)guard_result(call_getsockname(socket, addr, addrlen));
}

EXPORT int rsetsockopt(int socket, int level, int optname, const void *optval, socklen_t optlen)
{
	return (int)guard_result(call_setsockopt(socket, level, optname, optval, optlen));
}

EXPORT int rgetsockopt(int socket, int level, int optname, void *optval, socklen_t *optlen)
{
	return (int)guard_result(call_getsockopt(socket, level, optname, optval, optlen));
}

/* As in libc, the argument is read as a word whether or not the command has one. */
EXPORT int rfcntl(int socket, int cmd, ...)
{
	va_list arguments;
	long argument;

	va_start(arguments, cmd);
	argument = va_arg(arguments, long);
	va_end(arguments);
	return (int)guard_result(call_fcntl(socket, cmd, argument));
}

EXPORT off_t riomap(int socket, void *buf, size_t len, int prot, int flags, off_t offset)
{
	return guard_result(call_iomap(socket, buf, len, prot, flags, offset));
}

EXPORT int riounmap(int socket, void *buf, size_t len)
{
	return (int)guard_result(call_iounmap(socket, buf, len));
}

EXPORT size_t riowrite(int socket, const void *buf, size_t count, off_t offset, int flags)
{
	return (size_t)guard_result(call_iowrite(socket, buf, count, offset, flags));
}

EXPORT int repoll_create(int flags)
{
	return (int)guard_result(call_epoll_create(flags));
}

EXPORT int repoll_ctl(int epfd, int op, int fd, struct epoll_event *event)
{
	return (int)guard_result(call_epoll_ctl(epfd, op, fd, event));
}

EXPORT int repoll_wait(int epfd, struct epoll_event *events, int maxevents, int timeout)
{
	return (int)guard_result(
		call_epoll_wait(epfd, events, maxevents, clock_span_ms(timeout), NULL));
}
