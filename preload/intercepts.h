/*
 * The one list of the libc calls that the shim intercepts:
 *
 *     X(result type, libc's name, our handler, parameters, arguments, when the handler is needed)
 *
 * A handler returns a negative errno on failure, or CALL_PASS. Then, or when it is not needed,
 * libc's function runs with no lock taken and errno untouched.
 */
#ifndef SIDELANE_PRELOAD_INTERCEPTS_H
#define SIDELANE_PRELOAD_INTERCEPTS_H

/* clang-format off */
#define INTERCEPTS(X) TRANSFER_INTERCEPTS(X) CONTROL_INTERCEPTS(X)

/* These return a number of bytes, and have an argument named fd. Last come a receive's flags. */
#define TRANSFER_INTERCEPTS(X) \
	X(ssize_t, read, call_read, (int fd, void *buffer, size_t size), \
	  (fd, buffer, size), is_carried(fd), 0) \
	X(ssize_t, readv, call_readv, (int fd, const struct iovec *parts, int count), \
	  (fd, parts, count), is_carried(fd), 0) \
	X(ssize_t, recv, call_recv, (int fd, void *buffer, size_t size, int flags), \
	  (fd, buffer, size, flags), is_carried(fd), flags) \
	X(ssize_t, recvfrom, call_recvfrom, \
	  (int fd, void *buffer, size_t size, int flags, struct sockaddr *from, socklen_t *from_size), \
	  (fd, buffer, size, flags, from, from_size), is_carried(fd), flags) \
	X(ssize_t, recvmsg, shim_recvmsg, (int fd, struct msghdr *message, int flags), \
	  (fd, message, flags), is_carried(fd) || shim_minds_received_fds(), flags) \
	X(ssize_t, write, WRITE, (int fd, const void *buffer, size_t size), \
	  (fd, buffer, size), carries_write(fd), 0) \
	X(ssize_t, writev, call_writev, (int fd, const struct iovec *parts, int count), \
	  (fd, parts, count), carries_write(fd), 0) \
	X(ssize_t, send, call_send, (int fd, const void *buffer, size_t size, int flags), \
	  (fd, buffer, size, flags), carries_write(fd), 0) \
	X(ssize_t, sendto, shim_sendto, \
	  (int fd, const void *buffer, size_t size, int flags, const struct sockaddr *to, \
	   socklen_t to_size), (fd, buffer, size, flags, to, to_size), carries_write(fd), 0) \
	X(ssize_t, sendmsg, shim_sendmsg, (int fd, const struct msghdr *message, int flags), \
	  (fd, message, flags), carries_write(fd) || shim_has_real_sockets(), 0) \
	X(ssize_t, sendfile, shim_sendfile, (int fd, int file, off_t *offset, size_t size), \
	  (fd, file, offset, size), is_carried(fd) || is_carried(file), 0) \
	X(ssize_t, sendfile64, shim_sendfile, (int fd, int file, off_t *offset, size_t size), \
	  (fd, file, offset, size), is_carried(fd) || is_carried(file), 0) \
	V2_CALL(X, preadv2, shim_preadv2) \
	V2_CALL(X, preadv64v2, shim_preadv2) \
	V2_CALL(X, pwritev2, shim_pwritev2) \
	V2_CALL(X, pwritev64v2, shim_pwritev2) \
	\
	/* A fortified call that would overflow is left to libc, which stops the program. */ \
	X(ssize_t, __read_chk, READ_CHK, (int fd, void *buffer, size_t size, size_t room), \
	  (fd, buffer, size, room), is_carried(fd) && size <= room, 0) \
	X(ssize_t, __recv_chk, RECV_CHK, (int fd, void *buffer, size_t size, size_t room, int flags), \
	  (fd, buffer, size, room, flags), is_carried(fd) && size <= room, flags) \
	X(ssize_t, __recvfrom_chk, RECVFROM_CHK, \
	  (int fd, void *buffer, size_t size, size_t room, int flags, struct sockaddr *from, \
	   socklen_t *from_size), \
	  (fd, buffer, size, room, flags, from, from_size), is_carried(fd) && size <= room, flags)

#define CONTROL_INTERCEPTS(X) \
	X(int, socket, shim_socket, (int family, int type, int protocol), \
	  (family, type, protocol), shim_is_active() || opening_depth) \
	X(int, bind, direct_bind, (int fd, const struct sockaddr *addr, socklen_t size), \
	  (fd, addr, size), current_mode == MODE_DIRECT && is_socket(fd)) \
	X(int, connect, shim_connect, (int fd, const struct sockaddr *addr, socklen_t size), \
	  (fd, addr, size), is_socket(fd)) \
	X(int, listen, shim_listen, (int fd, int backlog), (fd, backlog), is_socket(fd)) \
	X(int, accept, ACCEPT, (int fd, struct sockaddr *addr, socklen_t *size), \
	  (fd, addr, size), is_direct(fd) || shim_follows_tcp() || shim_has_real_sockets()) \
	X(int, accept4, ACCEPT4, (int fd, struct sockaddr *addr, socklen_t *size, int flags), \
	  (fd, addr, size, flags), is_direct(fd) || shim_follows_tcp() || shim_has_real_sockets()) \
	X(int, shutdown, call_shutdown, (int fd, int how), (fd, how), is_carried(fd)) \
	X(int, getsockname, call_getsockname, (int fd, struct sockaddr *addr, socklen_t *size), \
	  (fd, addr, size), is_direct(fd)) \
	X(int, getpeername, shim_getpeername, (int fd, struct sockaddr *addr, socklen_t *size), \
	  (fd, addr, size), is_direct(fd) || (sock_engagements && is_carried(fd))) \
	X(int, setsockopt, call_setsockopt, \
	  (int fd, int level, int name, const void *value, socklen_t size), \
	  (fd, level, name, value, size), minds_option(fd, level, name)) \
	X(int, getsockopt, call_getsockopt, \
	  (int fd, int level, int name, void *value, socklen_t *size), \
	  (fd, level, name, value, size), minds_option(fd, level, name)) \
	\
	X(int, recvmmsg, shim_recvmmsg, \
	  (int fd, struct mmsghdr *list, unsigned int count, int flags, struct timespec *timeout), \
	  (fd, list, count, flags, timeout), is_carried(fd) || shim_minds_received_fds()) \
	X(int, sendmmsg, shim_sendmmsg, (int fd, struct mmsghdr *list, unsigned int count, int flags), \
	  (fd, list, count, flags), is_carried(fd) || shim_has_real_sockets()) \
	X(ssize_t, splice, shim_splice, \
	  (int in, loff_t *in_at, int out, loff_t *out_at, size_t size, unsigned int flags), \
	  (in, in_at, out, out_at, size, flags), is_socket(in) || is_socket(out)) \
	\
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
	X(int, epoll_ctl, shim_epoll_ctl, (int set, int op, int fd, struct epoll_event *event), \
	  (set, op, fd, event), is_ours(fd)) \
	X(int, epoll_wait, EPOLL_WAIT, (int set, struct epoll_event *events, int max, int timeout), \
	  (set, events, max, timeout), is_ours(set)) \
	X(int, epoll_pwait, shim_epoll_pwait, \
	  (int set, struct epoll_event *events, int max, int timeout, const sigset_t *mask), \
	  (set, events, max, timeout, mask), is_ours(set)) \
	X(int, epoll_pwait2, shim_epoll_pwait2, \
	  (int set, struct epoll_event *events, int max, const struct timespec *timeout, \
	   const sigset_t *mask), (set, events, max, timeout, mask), is_ours(set)) \
	\
	X(int, close, shim_close, (int fd), (fd), shim_guards_closing(fd)) \
	X(int, close_range, shim_close_range, (unsigned int first, unsigned int last, int flags), \
	  (first, last, flags), !(flags & ~(int)CLOSE_RANGE_UNSHARE) && first <= last && shim_has_fds()) \
	X(int, dup, shim_dup, (int fd), (fd), shim_guards(fd) || shim_has_tcp()) \
	X(int, dup2, DUP2, (int from, int to), (from, to), \
	  from != to && (shim_guards_closing(to) || shim_guards(from))) \
	X(int, dup3, shim_dup3, (int from, int to, int flags), (from, to, flags), \
	  from != to && (shim_guards_closing(to) || shim_guards(from))) \
	\
	X(int, sigaction, shim_sigaction, \
	  (int number, const struct sigaction *action, struct sigaction *old), \
	  (number, action, old), host_suits_us()) \
	X(int, __sigaction, shim_sigaction, \
	  (int number, const struct sigaction *action, struct sigaction *old), \
	  (number, action, old), host_suits_us()) \
	X(int, siginterrupt, shim_siginterrupt, (int number, int interrupts), (number, interrupts), \
	  host_suits_us())

/* X(libc's name, our handler, the type of its command, when the handler is needed) */
#define VARIADIC_INTERCEPTS(X) \
	X(fcntl, shim_fcntl, int, minds_command(fd, command)) \
	X(fcntl64, shim_fcntl, int, minds_command(fd, command)) \
	X(ioctl, shim_ioctl, unsigned long, is_socket(fd))

/*
 * libc makes these calls itself, once the lanes are ready for them:
 *
 *     X(result type, libc's name, parameters, arguments, what readies the lanes)
 *
 * The last is true if process_resume must follow.
 */
#define PREPARED_INTERCEPTS(X) \
	X(int, execve, (const char *path, WORDS argv, WORDS envp), (path, argv, envp), before_exec(path)) \
	X(int, execv, (const char *path, WORDS argv), (path, argv), before_exec(path)) \
	X(int, execvp, (const char *file, WORDS argv), (file, argv), before_exec(file)) \
	X(int, execvpe, (const char *file, WORDS argv, WORDS envp), (file, argv, envp), before_exec(file)) \
	X(int, fexecve, (int fd, WORDS argv, WORDS envp), (fd, argv, envp), before_exec(NULL)) \
	X(int, execveat, (int at, const char *path, WORDS argv, WORDS envp, int flags), \
	  (at, path, argv, envp, flags), before_exec(path)) \
	SPAWN_CALL(X, posix_spawn, pid_t) \
	SPAWN_CALL(X, posix_spawnp, pid_t) \
	PIDFD_SPAWN_CALLS(X) \
	X(int, posix_spawn_file_actions_adddup2, (posix_spawn_file_actions_t *actions, int from, int to), \
	  (actions, from, to), before_lending(from, REASON_SPAWN)) \
	X(int, system, (const char *command), (command), before_spawn()) \
	X(int, daemon, (int keep_directory, int keep_fds), (keep_directory, keep_fds), before_daemon()) \
	X(int, pthread_setcanceltype, (int type, int *old), (type, old), before_setting_cancel_type(type)) \
	X(int, pthread_cancel, (pthread_t thread), (thread), before_cancelling(thread)) \
	\
	X(int, vdprintf, (int fd, const char *format, va_list arguments), (fd, format, arguments), \
	  before_losing_sight(fd, REASON_STDIO)) \
	X(int, __vdprintf_chk, (int fd, int level, const char *format, va_list arguments), \
	  (fd, level, format, arguments), before_losing_sight(fd, REASON_STDIO)) \
	X(int, fclose, (FILE *stream), (stream), before_closing_stream(stream)) \
	REOPEN_CALL(X, freopen) \
	REOPEN_CALL(X, freopen64) \
	AIO_CALL(X, aio_read) \
	AIO_CALL(X, aio_read64) \
	AIO_CALL(X, aio_write) \
	AIO_CALL(X, aio_write64) \
	LISTED_IO_CALL(X, lio_listio) \
	LISTED_IO_CALL(X, lio_listio64) \
	\
	ID_CALLS(X, uid) \
	ID_CALLS(X, gid) \
	X(int, setgroups, (size_t count, const gid_t *groups), (count, groups), ALL_CREDENTIALS) \
	X(int, initgroups, (const char *user, gid_t group), (user, group), ALL_CREDENTIALS) \
	X(int, capset, (void *header, const void *data), (header, data), CREDENTIALS) \
	LIMIT_CALLS(X, ) \
	LIMIT_CALLS(X, 64) \
	X(int, unshare, (int flags), (flags), before_leaving_context(REASON_NAMESPACE)) \
	X(int, setns, (int fd, int type), (fd, type), before_leaving_context(REASON_NAMESPACE))

/*
 * These make fds that are none of our business, but our own fds give way if they find few or none
 * left. Each must be safe to repeat after EMFILE:
 *
 *     X(result type, libc's name, parameters, arguments, the highest new fd or -1, given rc)
 */
#define OPENING_INTERCEPTS(X) \
	X(int, creat, (const char *path, mode_t mode), (path, mode), rc) \
	X(int, creat64, (const char *path, mode_t mode), (path, mode), rc) \
	X(int, __open_2, (const char *path, int flags), (path, flags), rc) \
	X(int, __open64_2, (const char *path, int flags), (path, flags), rc) \
	X(int, __openat_2, (int at, const char *path, int flags), (at, path, flags), rc) \
	X(int, __openat64_2, (int at, const char *path, int flags), (at, path, flags), rc) \
	X(FILE *, tmpfile, (void), (), STREAM_FD) \
	X(FILE *, tmpfile64, (void), (), STREAM_FD) \
	X(DIR *, opendir, (const char *path), (path), rc ? dirfd(rc) : -1) \
	X(int, pipe, (int *fds), (fds), PAIR_FD(fds[0], fds[1])) \
	X(int, pipe2, (int *fds, int flags), (fds, flags), PAIR_FD(fds[0], fds[1])) \
	X(int, socketpair, (int family, int type, int protocol, int *fds), \
	  (family, type, protocol, fds), PAIR_FD(fds[0], fds[1])) \
	X(int, eventfd, (unsigned int count, int flags), (count, flags), rc) \
	X(int, timerfd_create, (clockid_t clock, int flags), (clock, flags), rc) \
	X(int, signalfd, (int fd, const sigset_t *mask, int flags), (fd, mask, flags), rc) \
	X(int, inotify_init, (void), (), rc) \
	X(int, memfd_create, (const char *name, unsigned int flags), (name, flags), rc) \
	X(int, shm_open, (const char *name, int flags, mode_t mode), (name, flags, mode), rc)

/* These make fds too, but are not safe to repeat. The columns are the same. */
#define NUMBERING_INTERCEPTS(X) \
	TEMPORARY_CALLS(X, ) \
	TEMPORARY_CALLS(X, 64) \
	X(int, posix_openpt, (int flags), (flags), rc) \
	X(int, getpt, (void), (), rc) \
	X(int, open_by_handle_at, (int at, void *handle, int flags), (at, handle, flags), rc) \
	X(int, fanotify_init, (unsigned int flags, unsigned int mode), (flags, mode), rc) \
	NEWER_NUMBERING_CALLS(X)

/* As OPENING_INTERCEPTS, for the commonest ones, which return the fd: X(result type, name, parameters, arguments, directory) */
#define OPEN_INTERCEPTS(X) \
	X(int, open, (const char *path, int flags, mode_t mode), (path, flags, mode), AT_FDCWD) \
	X(int, open64, (const char *path, int flags, mode_t mode), (path, flags, mode), AT_FDCWD) \
	X(int, openat, (int at, const char *path, int flags, mode_t mode), (at, path, flags, mode), at) \
	X(int, openat64, (int at, const char *path, int flags, mode_t mode), (at, path, flags, mode), at)

/* Each installs a handler in its own way, and returns the last. */
#define SIGNAL_INTERCEPTS(X) \
	X(signal) X(bsd_signal) X(ssignal) X(sysv_signal) X(__sysv_signal) X(sigset)

/* These fit none of the patterns, and are written out: X(result, name, parameters) */
#define IRREGULAR_INTERCEPTS(X) \
	X(void, closefrom, (int first)) \
	X(int, inotify_init1, (int flags)) \
	X(FILE *, fopen, (const char *path, const char *mode)) \
	X(FILE *, fopen64, (const char *path, const char *mode)) \
	X(FILE *, fdopen, (int fd, const char *mode)) \
	X(FILE *, popen, (const char *command, const char *mode)) \
	X(void *, dlopen, (const char *file, int flags)) \
	X(void *, dlmopen, (long space, const char *file, int flags)) \
	X(int, dprintf, (int fd, const char *format, ...)) \
	X(int, __dprintf_chk, (int fd, int level, const char *format, ...)) \
	X(void, _exit, (int status)) \
	X(void, _Exit, (int status)) \
	X(int, execl, (const char *path, const char *first, ...)) \
	X(int, execlp, (const char *file, const char *first, ...)) \
	X(int, execle, (const char *path, const char *first, ...)) \
	X(pid_t, _Fork, (void)) \
	X(pid_t, vfork, (void)) \
	X(int, clone, (int (*run)(void *), void *stack, int flags, void *argument, ...)) \
	X(int, mlockall, (int flags)) \
	X(int, munlockall, (void)) \
	X(int, prctl, (int option, ...)) \
	X(long, syscall, (long number, ...))

/* Expands NAMED(libc's name) for every call in the lists above. */
#define EACH_INTERCEPT() \
	INTERCEPTS(NAME_SECOND) PREPARED_INTERCEPTS(NAME_SECOND) OPENING_INTERCEPTS(NAME_SECOND) \
	NUMBERING_INTERCEPTS(NAME_SECOND) OPEN_INTERCEPTS(NAME_SECOND) IRREGULAR_INTERCEPTS(NAME_SECOND) \
	VARIADIC_INTERCEPTS(NAME_FIRST) SIGNAL_INTERCEPTS(NAME_FIRST)
#define NAME_FIRST(name, ...) NAMED(name)
#define NAME_SECOND(result, name, ...) NAMED(name)

#define STREAM_FD (rc ? fileno_unlocked(rc) : -1)
#define PAIR_FD(first, second) (rc ? -1 : (note_new_fd(first), second))
#define WORDS char *const *
#define CREDENTIALS before_leaving_context(REASON_CREDENTIALS)
/* glibc repeats these calls on every thread. */
#define ALL_CREDENTIALS before_changing_all_threads(REASON_CREDENTIALS)

#define V2_CALL(X, name, handler) \
	X(ssize_t, name, handler, \
	  (int fd, const struct iovec *parts, int count, off_t offset, int flags), \
	  (fd, parts, count, offset, flags), offset == -1 && is_carried(fd), 0)
#define SPAWN_CALL(X, name, handle) \
	X(int, name, (handle *child, const char *path, const posix_spawn_file_actions_t *actions, \
	   const posix_spawnattr_t *attributes, WORDS argv, WORDS envp), \
	  (child, path, actions, attributes, argv, envp), before_spawn())
#if __GLIBC_PREREQ(2, 39)
#define PIDFD_SPAWN_CALLS(X) SPAWN_CALL(X, pidfd_spawn, int) SPAWN_CALL(X, pidfd_spawnp, int)
#else
#define PIDFD_SPAWN_CALLS(X)
#endif
#if __GLIBC_PREREQ(2, 36)
#define NEWER_NUMBERING_CALLS(X) \
	X(int, openpty, (int *master, int *slave, char *name, const void *terms, const void *size), \
	  (master, slave, name, terms, size), PAIR_FD(*master, *slave)) \
	X(int, pidfd_open, (pid_t process, unsigned int flags), (process, flags), rc) \
	X(int, pidfd_getfd, (int process, int fd, unsigned int flags), (process, fd, flags), rc)
#else
#define NEWER_NUMBERING_CALLS(X)
#endif
#define TEMPORARY_CALLS(X, width) \
	X(int, mkstemp##width, (char *path), (path), rc) \
	X(int, mkostemp##width, (char *path, int flags), (path, flags), rc) \
	X(int, mkstemps##width, (char *path, int suffix), (path, suffix), rc) \
	X(int, mkostemps##width, (char *path, int suffix, int flags), (path, suffix, flags), rc)
#define LISTED_IO_CALL(X, name) \
	X(int, name, (int mode, struct aiocb *const *list, int count, struct sigevent *event), \
	  (mode, list, count, event), before_listed_io(list, count))
#define REOPEN_CALL(X, name) \
	X(FILE *, name, (const char *path, const char *mode, FILE *stream), (path, mode, stream), \
	  before_closing_stream(stream))
#define AIO_CALL(X, name) \
	X(int, name, (struct aiocb *request), (request), \
	  before_losing_sight(request->aio_fildes, REASON_SPLICE))
/* A sanitizer calls setrlimit as it starts, before a shim that it has instrumented could run. */
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define OWN_LIMIT_CALL(X, width)
#else
#define OWN_LIMIT_CALL(X, width) \
	X(int, setrlimit##width, (int resource, const struct rlimit *limit), (resource, limit), \
	  before_setting_limit(0, resource, limit))
#endif
#define LIMIT_CALLS(X, width) \
	OWN_LIMIT_CALL(X, width) \
	X(int, prlimit##width, (pid_t process, int resource, const struct rlimit *limit, struct rlimit *old), \
	  (process, resource, limit, old), before_setting_limit(process, resource, limit))
#define ID_CALLS(X, kind) \
	X(int, set##kind, (id_t id), (id), ALL_CREDENTIALS) \
	X(int, sete##kind, (id_t id), (id), ALL_CREDENTIALS) \
	X(int, setfs##kind, (id_t id), (id), CREDENTIALS) \
	X(int, setre##kind, (id_t real, id_t effective), (real, effective), ALL_CREDENTIALS) \
	X(int, setres##kind, (id_t real, id_t effective, id_t saved), (real, effective, saved), \
	  ALL_CREDENTIALS)

/* Handlers that only drop or add an argument. */
#define ACCEPT(...) shim_accept(__VA_ARGS__, 0, false)
#define ACCEPT4(...) shim_accept(__VA_ARGS__, true)
#define WRITE(...) call_send(__VA_ARGS__, 0)
#define READ_CHK(fd, buffer, size, room) call_read(fd, buffer, size)
#define RECV_CHK(fd, buffer, size, room, flags) call_recv(fd, buffer, size, flags)
#define RECVFROM_CHK(fd, buffer, size, room, ...) call_recvfrom(fd, buffer, size, __VA_ARGS__)
#define POLL_CHK(fds, count, timeout, room) shim_poll(fds, count, timeout)
#define PPOLL_CHK(fds, count, timeout, mask, room) shim_ppoll(fds, count, timeout, mask)
#define EPOLL_CREATE(size) shim_epoll_create(0)
#define EPOLL_WAIT(...) shim_epoll_pwait(__VA_ARGS__, NULL)
#define DUP2(...) shim_dup3(__VA_ARGS__, 0)
/* clang-format on */

#endif
