/*
 * The one list of the libc calls that the shim intercepts:
 *
 *     X(result type, libc's name, our handler, parameters, arguments, when the handler is needed)
 *
 * A handler returns a negative errno on failure. When it is not needed, libc's function runs with
 * no lock taken and errno untouched.
 */
#ifndef SIDELANE_PRELOAD_INTERCEPTS_H
#define SIDELANE_PRELOAD_INTERCEPTS_H

/* clang-format off */
#define INTERCEPTS(X) \
	X(int, socket, shim_socket, (int family, int type, int protocol), \
	  (family, type, protocol), shim_wants_socket(family, type, protocol)) \
	X(int, bind, shim_bind, (int fd, const struct sockaddr *addr, socklen_t size), \
	  (fd, addr, size), is_socket(fd)) \
	X(int, connect, shim_connect, (int fd, const struct sockaddr *addr, socklen_t size), \
	  (fd, addr, size), is_socket(fd)) \
	X(int, listen, call_listen, (int fd, int backlog), (fd, backlog), is_socket(fd)) \
	X(int, accept, shim_accept, (int fd, struct sockaddr *addr, socklen_t *size), \
	  (fd, addr, size), is_socket(fd)) \
	X(int, accept4, call_accept, (int fd, struct sockaddr *addr, socklen_t *size, int flags), \
	  (fd, addr, size, flags), is_socket(fd)) \
	X(int, shutdown, call_shutdown, (int fd, int how), (fd, how), is_socket(fd)) \
	X(int, getsockname, call_getsockname, (int fd, struct sockaddr *addr, socklen_t *size), \
	  (fd, addr, size), is_socket(fd)) \
	X(int, getpeername, call_getpeername, (int fd, struct sockaddr *addr, socklen_t *size), \
	  (fd, addr, size), is_socket(fd)) \
	X(int, setsockopt, call_setsockopt, \
	  (int fd, int level, int name, const void *value, socklen_t size), \
	  (fd, level, name, value, size), is_socket(fd)) \
	X(int, getsockopt, call_getsockopt, \
	  (int fd, int level, int name, void *value, socklen_t *size), \
	  (fd, level, name, value, size), is_socket(fd)) \
	\
	X(ssize_t, read, call_read, (int fd, void *buffer, size_t size), \
	  (fd, buffer, size), is_socket(fd)) \
	X(ssize_t, readv, call_readv, (int fd, const struct iovec *parts, int count), \
	  (fd, parts, count), is_socket(fd)) \
	X(ssize_t, recv, shim_recv, (int fd, void *buffer, size_t size, int flags), \
	  (fd, buffer, size, flags), is_socket(fd)) \
	X(ssize_t, recvfrom, call_recvfrom, \
	  (int fd, void *buffer, size_t size, int flags, struct sockaddr *from, socklen_t *from_size), \
	  (fd, buffer, size, flags, from, from_size), is_socket(fd)) \
	X(ssize_t, recvmsg, call_recvmsg, (int fd, struct msghdr *message, int flags), \
	  (fd, message, flags), is_socket(fd)) \
	X(int, recvmmsg, shim_recvmmsg, \
	  (int fd, struct mmsghdr *list, unsigned int count, int flags, struct timespec *timeout), \
	  (fd, list, count, flags, timeout), is_socket(fd)) \
	X(ssize_t, write, shim_write, (int fd, const void *buffer, size_t size), \
	  (fd, buffer, size), is_socket(fd)) \
	X(ssize_t, writev, call_writev, (int fd, const struct iovec *parts, int count), \
	  (fd, parts, count), is_socket(fd)) \
	X(ssize_t, send, shim_send, (int fd, const void *buffer, size_t size, int flags), \
	  (fd, buffer, size, flags), is_socket(fd)) \
	X(ssize_t, sendto, shim_sendto, \
	  (int fd, const void *buffer, size_t size, int flags, const struct sockaddr *to, \
	   socklen_t to_size), (fd, buffer, size, flags, to, to_size), is_socket(fd)) \
	X(ssize_t, sendmsg, shim_sendmsg, (int fd, const struct msghdr *message, int flags), \
	  (fd, message, flags), is_socket(fd)) \
	X(int, sendmmsg, shim_sendmmsg, (int fd, struct mmsghdr *list, unsigned int count, int flags), \
	  (fd, list, count, flags), is_socket(fd)) \
	X(ssize_t, sendfile, shim_sendfile, (int fd, int file, off_t *offset, size_t size), \
	  (fd, file, offset, size), is_socket(fd)) \
	X(ssize_t, sendfile64, shim_sendfile, (int fd, int file, off_t *offset, size_t size), \
	  (fd, file, offset, size), is_socket(fd)) \
	X(ssize_t, splice, REFUSE, \
	  (int in, loff_t *in_at, int out, loff_t *out_at, size_t size, unsigned int flags), \
	  (in, in_at, out, out_at, size, flags), is_socket(in) || is_socket(out)) \
	V2_CALL(X, preadv2, shim_preadv2) \
	V2_CALL(X, preadv64v2, shim_preadv2) \
	V2_CALL(X, pwritev2, shim_pwritev2) \
	V2_CALL(X, pwritev64v2, shim_pwritev2) \
	\
	/* A fortified call that would overflow is left to libc, which stops the program. */ \
	X(ssize_t, __read_chk, READ_CHK, (int fd, void *buffer, size_t size, size_t room), \
	  (fd, buffer, size, room), is_socket(fd) && size <= room) \
	X(ssize_t, __recv_chk, RECV_CHK, (int fd, void *buffer, size_t size, size_t room, int flags), \
	  (fd, buffer, size, room, flags), is_socket(fd) && size <= room) \
	X(ssize_t, __recvfrom_chk, RECVFROM_CHK, \
	  (int fd, void *buffer, size_t size, size_t room, int flags, struct sockaddr *from, \
	   socklen_t *from_size), \
	  (fd, buffer, size, room, flags, from, from_size), is_socket(fd) && size <= room) \
	X(int, __poll_chk, POLL_CHK, (struct pollfd *fds, nfds_t count, int timeout, size_t room), \
	  (fds, count, timeout, room), count <= room / sizeof(*fds) && shim_polls_ours(fds, count)) \
	X(int, __ppoll_chk, PPOLL_CHK, \
	  (struct pollfd *fds, nfds_t count, const struct timespec *timeout, const sigset_t *mask, \
	   size_t room), (fds, count, timeout, mask, room), \
	  count <= room / sizeof(*fds) && shim_polls_ours(fds, count)) \
	\
	X(int, poll, shim_poll, (struct pollfd *fds, nfds_t count, int timeout), \
	  (fds, count, timeout), shim_polls_ours(fds, count)) \
	X(int, ppoll, shim_ppoll, \
	  (struct pollfd *fds, nfds_t count, const struct timespec *timeout, const sigset_t *mask), \
	  (fds, count, timeout, mask), shim_polls_ours(fds, count)) \
	X(int, select, shim_select, \
	  (int count, fd_set *in, fd_set *out, fd_set *urgent, struct timeval *timeout), \
	  (count, in, out, urgent, timeout), shim_selects_ours(count, in, out, urgent)) \
	X(int, pselect, shim_pselect, \
	  (int count, fd_set *in, fd_set *out, fd_set *urgent, const struct timespec *timeout, \
	   const sigset_t *mask), \
	  (count, in, out, urgent, timeout, mask), shim_selects_ours(count, in, out, urgent)) \
	X(int, epoll_create, EPOLL_CREATE, (int size), (size), size > 0 && shim_is_active()) \
	X(int, epoll_create1, shim_epoll_create, (int flags), (flags), shim_is_active()) \
	X(int, epoll_ctl, call_epoll_ctl, (int set, int op, int fd, struct epoll_event *event), \
	  (set, op, fd, event), is_socket(fd)) \
	X(int, epoll_wait, EPOLL_WAIT, (int set, struct epoll_event *events, int max, int timeout), \
	  (set, events, max, timeout), is_ours(set)) \
	X(int, epoll_pwait, shim_epoll_pwait, \
	  (int set, struct epoll_event *events, int max, int timeout, const sigset_t *mask), \
	  (set, events, max, timeout, mask), is_ours(set)) \
	X(int, epoll_pwait2, shim_epoll_pwait2, \
	  (int set, struct epoll_event *events, int max, const struct timespec *timeout, \
	   const sigset_t *mask), (set, events, max, timeout, mask), is_ours(set)) \
	\
	X(int, close, shim_close, (int fd), (fd), shim_guards(fd)) \
	X(int, close_range, shim_close_range, (unsigned int first, unsigned int last, int flags), \
	  (first, last, flags), !flags && first <= last && shim_has_fds()) \
	X(int, dup, shim_dup, (int fd), (fd), shim_guards(fd)) \
	X(int, dup2, shim_dup2, (int from, int to), (from, to), \
	  from != to && (shim_guards(from) || shim_guards(to))) \
	X(int, dup3, shim_dup3, (int from, int to, int flags), (from, to, flags), \
	  shim_guards(from) || shim_guards(to))

/* X(libc's name, our handler, the type of its command, when the handler is needed) */
#define VARIADIC_INTERCEPTS(X) \
	X(fcntl, call_fcntl, int, is_ours(fd) && shim_follows_fcntl(command)) \
	X(fcntl64, call_fcntl, int, is_ours(fd) && shim_follows_fcntl(command)) \
	X(ioctl, IOCTL, unsigned long, is_socket(fd))

/* These do not return a count or -1, and wrappers.c writes them out: X(result, name, parameters) */
#define IRREGULAR_INTERCEPTS(X) \
	X(void, closefrom, (int first)) \
	X(FILE *, fdopen, (int fd, const char *mode)) \
	X(int, fclose, (FILE *stream)) \
	X(void, _exit, (int status)) \
	X(void, _Exit, (int status))

#define V2_CALL(X, name, handler) \
	X(ssize_t, name, handler, \
	  (int fd, const struct iovec *parts, int count, off_t offset, int flags), \
	  (fd, parts, count, offset, flags), offset == -1 && is_socket(fd))

/* Handlers that only drop or add an argument. */
#define REFUSE(...) (-EINVAL)
#define READ_CHK(fd, buffer, size, room) call_read(fd, buffer, size)
#define RECV_CHK(fd, buffer, size, room, flags) shim_recv(fd, buffer, size, flags)
#define RECVFROM_CHK(fd, buffer, size, room, ...) call_recvfrom(fd, buffer, size, __VA_ARGS__)
#define POLL_CHK(fds, count, timeout, room) shim_poll(fds, count, timeout)
#define PPOLL_CHK(fds, count, timeout, mask, room) shim_ppoll(fds, count, timeout, mask)
#define EPOLL_CREATE(size) shim_epoll_create(0)
#define EPOLL_WAIT(...) shim_epoll_pwait(__VA_ARGS__, NULL)
#define IOCTL(fd, command, argument) call_ioctl(fd, command, (void *)(argument))
/* clang-format on */

#endif
