/* The public face of libsidelane.so: each r* call, with errno as its callers expect. */
#include "core/clock.h"
#include "core/guard.h"
#include "epoll/epoll.h"
#include "fd/calls.h"
#include "rsocket/calls.h"
#include "wait/calls.h"

#include <sidelane/rsocket.h>
#include <stdarg.h>

/* Most calls only turn a negative errno into -1 and errno. */
#define API(result, name, parameters, call)          \
	EXPORT result name parameters;               \
	__attribute__((used)) result name parameters \
	{                                            \
		return (result)guard_result(call);   \
	}

/* clang-format off */
API(int, rbind, (int socket, const struct sockaddr *addr, socklen_t addrlen),
    call_bind(socket, addr, addrlen))
API(int, rlisten, (int socket, int backlog), call_listen(socket, backlog))
API(int, raccept, (int socket, struct sockaddr *addr, socklen_t *addrlen),
    call_accept(socket, addr, addrlen, 0))
API(int, rconnect, (int socket, const struct sockaddr *addr, socklen_t addrlen),
    call_connect(socket, addr, addrlen))
API(int, rshutdown, (int socket, int how), call_shutdown(socket, how))
API(int, rclose, (int socket), call_close(socket))
HOT API(ssize_t, rrecv, (int socket, void *buf, size_t len, int flags),
    call_rrecv(socket, buf, len, flags))
API(ssize_t, rrecvfrom, (int socket, void *buf, size_t len, int flags,
    struct sockaddr *src_addr, socklen_t *addrlen),
    call_recvfrom(socket, buf, len, flags, src_addr, addrlen))
API(ssize_t, rrecvmsg, (int socket, struct msghdr *msg, int flags),
    call_recvmsg(socket, msg, flags))
API(ssize_t, rread, (int socket, void *buf, size_t count),
    count ? call_rrecv(socket, buf, count, 0) : call_read(socket, buf, 0))
API(ssize_t, rreadv, (int socket, const struct iovec *iov, int iovcnt),
    call_readv(socket, iov, iovcnt))
HOT API(ssize_t, rsend, (int socket, const void *buf, size_t len, int flags),
    call_rsend(socket, buf, len, flags))
API(ssize_t, rsendto, (int socket, const void *buf, size_t len, int flags,
    const struct sockaddr *dest_addr, socklen_t addrlen),
    call_sendto(socket, buf, len, flags, dest_addr, addrlen))
API(ssize_t, rsendmsg, (int socket, const struct msghdr *msg, int flags),
    call_sendmsg(socket, msg, flags))
API(ssize_t, rwrite, (int socket, const void *buf, size_t count),
    call_rsend(socket, buf, count, 0))
API(ssize_t, rwritev, (int socket, const struct iovec *iov, int iovcnt),
    call_writev(socket, iov, iovcnt))
API(int, rpoll, (struct pollfd *fds, nfds_t nfds, int timeout),
    call_poll(fds, nfds, clock_span_ms(timeout), NULL))
API(int, rgetpeername, (int socket, struct sockaddr *addr, socklen_t *addrlen),
    call_getpeername(socket, addr, addrlen))
API(int, rgetsockname, (int socket, struct sockaddr *addr, socklen_t *addrlen),
    call_getsockname(socket, addr, addrlen))
API(int, rsetsockopt, (int socket, int level, int optname, const void *optval, socklen_t optlen),
    call_setsockopt(socket, level, optname, optval, optlen))
API(int, rgetsockopt, (int socket, int level, int optname, void *optval, socklen_t *optlen),
    call_getsockopt(socket, level, optname, optval, optlen))
API(off_t, riomap, (int socket, void *buf, size_t len, int prot, int flags, off_t offset),
    call_iomap(socket, buf, len, prot, flags, offset))
API(int, riounmap, (int socket, void *buf, size_t len), call_iounmap(socket, buf, len))
HOT API(size_t, riowrite, (int socket, const void *buf, size_t count, off_t offset, int flags),
    call_iowrite(socket, buf, count, offset, flags))
API(int, repoll_create, (int flags), call_epoll_create(flags))
API(int, repoll_ctl, (int epfd, int op, int fd, struct epoll_event *event),
    call_epoll_ctl(epfd, op, fd, event))
API(int, repoll_wait, (int epfd, struct epoll_event *events, int maxevents, int timeout),
    call_epoll_wait(epfd, events, maxevents, clock_span_ms(timeout), NULL))

/* The same three under rdma-core's version. The first accepts a size as well as flags. */
API(int, stock_repoll_create, (int size_or_flags),
    size_or_flags < 0 ? -EINVAL : call_epoll_create(size_or_flags == EPOLL_CLOEXEC ? EPOLL_CLOEXEC : 0))
API(int, stock_repoll_ctl, (int epfd, int op, int fd, struct epoll_event *event),
    call_epoll_ctl(epfd, op, fd, event))
API(int, stock_repoll_wait, (int epfd, struct epoll_event *events, int maxevents, int timeout),
    call_epoll_wait(epfd, events, maxevents, clock_span_ms(timeout), NULL))

__asm__(".symver stock_repoll_create, repoll_create@RDMACM_1.5\n"
	".symver stock_repoll_ctl, repoll_ctl@RDMACM_1.5\n"
	".symver stock_repoll_wait, repoll_wait@RDMACM_1.5");
/* clang-format on */

EXPORT int rsocket(int domain, int type, int protocol)
{
	static pthread_once_t tuned = PTHREAD_ONCE_INIT;
	int rc = call_check_socket(domain, type, protocol);

	if (!rc)
		rc = call_check_device();
	if (!rc)
		pthread_once(&tuned, call_take_tuning);
	return (int)guard_result(rc ? rc : call_socket(domain, type, protocol));
}

EXPORT int rselect(int nfds, fd_set *readfds, fd_set *writefds, fd_set *exceptfds,
		   struct timeval *timeout)
{
	fd_set *sets[] = { readfds, writefds, exceptfds };

	return (int)guard_result(call_select(nfds, sets, timeout));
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
