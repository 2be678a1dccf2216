/* What the shim's files share: libc's own functions, and the handlers that intercepts.h names. */
#ifndef SIDELANE_PRELOAD_SHIM_H
#define SIDELANE_PRELOAD_SHIM_H

#include "core/budget.h"
#include "core/guard.h"
#include "core/locator.h"
#include "core/opening.h"
#include "epoll/epoll.h"
#include "epoll/pace.h"
#include "fd/table.h"
#include "intercepts.h"
#include "process/process.h"
#include "rsocket/calls.h"
#include "tcp/calls.h"
#include "udp/calls.h"
#include "wait/calls.h"

#include <aio.h>
#include <dirent.h>
#include <fcntl.h>
#include <linux/close_range.h>
#include <spawn.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/resource.h>

_Static_assert(sizeof(off_t) == sizeof(off64_t) && sizeof(off_t) == sizeof(long),
	       "the plain and the 64-bit names share their handlers");

/* libc's headers declare these names in their own ways, so ours get them from the assembler. */
#define X(result, name, handler, parameters, ...) \
	EXPORT result wrap_##name parameters __asm__(#name);
INTERCEPTS(X)
#undef X
#define X(name, handler, command_type, ...) \
	EXPORT int wrap_##name(int fd, command_type command, ...) __asm__(#name);
VARIADIC_INTERCEPTS(X)
#undef X
#define X(result, name, parameters, ...) EXPORT result wrap_##name parameters __asm__(#name);
PREPARED_INTERCEPTS(X)
OPENING_INTERCEPTS(X)
NUMBERING_INTERCEPTS(X)
OPEN_INTERCEPTS(X)
IRREGULAR_INTERCEPTS(X)
#undef X
#define X(name) EXPORT sighandler_t wrap_##name(int number, sighandler_t handler) __asm__(#name);
SIGNAL_INTERCEPTS(X)
#undef X

/* real.c */

/* NULL until looked up. */
struct libc {
#define X(result, name, handler, parameters, ...) result(*_Atomic name) parameters;
	INTERCEPTS(X)
#undef X
#define X(name, handler, command_type, ...) int (*_Atomic name)(int, command_type, ...);
	VARIADIC_INTERCEPTS(X)
#undef X
#define X(result, name, parameters, ...) result(*_Atomic name) parameters;
	PREPARED_INTERCEPTS(X)
	OPENING_INTERCEPTS(X)
	NUMBERING_INTERCEPTS(X)
	OPEN_INTERCEPTS(X)
	IRREGULAR_INTERCEPTS(X)
#undef X
#define X(name) sighandler_t (*_Atomic name)(int, sighandler_t);
	SIGNAL_INTERCEPTS(X)
#undef X
};

extern struct libc libc;

void libc_look_up(void);

/* A wrapper may run before our constructor has. */
#define REAL(name) (*(libc.name ? libc.name : (libc_look_up(), libc.name)))

/* settings.c */

extern _Atomic enum mode current_mode;

void settings_read(void);

static inline enum mode shim_mode(void)
{
	if (current_mode == MODE_UNREAD)
		settings_read();
	return current_mode;
}

/* locator.c */

struct rule_line;
struct settings;

void locator_note_fault(const char *text);
void locator_note_rule(const struct rule_line *line, void *unused);
void locator_note_settings(const struct settings *settings);

/* fds.c has this. */
bool shim_has_no_real_socket(int fd);

/*
 * A handler that we do not relay may interrupt us, as may another
 * library's fork handler. Its calls on real sockets then go to the kernel, like raw ones.
 */
static inline bool may_intercept(int fd)
{
	return !guard.inside || shim_has_no_real_socket(fd);
}

/* A socket or an epoll set. */
static inline bool is_ours(int fd)
{
	return table_get(fd) && may_intercept(fd);
}

static inline bool is_socket(int fd)
{
	return table_has_socket(fd) && is_ours(fd);
}

static inline bool is_carried(int fd)
{
	return table_carries(fd) && may_intercept(fd);
}

static inline bool carries_write(int fd)
{
	if (is_carried(fd))
		return true;
	pace_writes++;
	return false;
}

static inline bool takes_bytes(int receive_flags)
{
	return !(receive_flags & (MSG_PEEK | MSG_ERRQUEUE));
}

/* An rsocket. */
static inline bool is_direct(int fd)
{
	return table_has_socket(fd) && current_mode == MODE_DIRECT && !table_has_udp(fd);
}

static inline bool minds_option(int fd, int level, int name)
{
	return is_socket(fd) && (current_mode == MODE_DIRECT || tcp_minds_option(level, name));
}

/* Whether there may be a TCP or UDP socket to hand over. */
static inline bool shim_has_real_sockets(void)
{
	return atomic_load(&table_end) && !guard.inside && !self_restricted;
}

static inline bool shim_has_tcp(void)
{
	return shim_has_real_sockets() && current_mode == MODE_LANES;
}

static inline bool shim_minds_received_fds(void)
{
	return shim_has_real_sockets() || current_mode == MODE_LANES;
}

static inline bool is_dup_command(int command)
{
	return command == F_DUPFD || command == F_DUPFD_CLOEXEC;
}

static inline bool minds_command(int fd, int command)
{
	return is_ours(fd) || (is_dup_command(command) && shim_has_tcp());
}

/* hosts.c: whether the shim may do more in this program than pass every call on. */
bool host_suits_us(void);

/* limits.c */

bool shim_mind_fd_limit(int fd);
/* Returns false, as there is nothing to resume. */
bool before_setting_limit(pid_t process, int resource, const struct rlimit *limit);

/* libraries.c: calls that the RDMA libraries make for us, while opening_depth is not 0. */

int library_open(int at, const char *path, int flags, mode_t mode);
int library_socket(int family, int type, int protocol);
FILE *library_fopen(const char *path, const char *mode);

/* fds.c has this. */
void shim_note_new_fd(int fd);

static inline bool needs_noting(int fd)
{
	return table_get(fd);
}

/*
 * Takes the fd that a call has just made, or -1, and returns it. If we still have that number, a
 * raw system call has closed our socket, and the new file's bytes must not go to the peer.
 */
static inline int note_new_fd(int fd)
{
	if (needs_noting(fd))
		shim_note_new_fd(fd);
	return fd;
}

/* Whether gave_way has anything to do. */
static inline bool is_notable_fd(int fd)
{
	return (unsigned int)fd >= atomic_load_explicit(&budget_fd_alarm, memory_order_relaxed) ||
	       needs_noting(fd);
}

/*
 * As note_new_fd, with errno set after a failure. If the program is at or near its limit, our fds
 * give way. Returns whether the call had failed for that, and is worth repeating.
 */
static inline bool gave_way(int fd)
{
	return (unsigned int)note_new_fd(fd) >=
		       atomic_load_explicit(&budget_fd_alarm, memory_order_relaxed) &&
	       shim_mind_fd_limit(fd);
}

/*
 * Makes a call of libc's that returns a new fd, twice if need be. Gives the fd or a negative errno.
 */
#define MAKE_FD(call)                                                   \
	({                                                              \
		int made_ = (call);                                     \
                                                                        \
		os_result(gave_way(made_) ? note_new_fd(call) : made_); \
	})

/* sockets.c */

/* Whether a socket or set made now, by this thread, would be ours. */
bool shim_is_active(void);
bool shim_follows_tcp(void);
/* Follows an fd that has come from another process, if it is a TCP connection. */
void shim_adopt(int fd);
int shim_socket(int family, int type, int protocol);
int shim_epoll_create(int flags);
int shim_connect(int fd, const struct sockaddr *addr, socklen_t size);
int shim_listen(int fd, int backlog);
int shim_accept(int fd, struct sockaddr *addr, socklen_t *size, int flags, bool is_accept4);
int shim_getpeername(int fd, struct sockaddr *addr, socklen_t *size);

/* direct.c */

int direct_socket(int family, int type, int protocol);
int direct_connect(int fd, const struct sockaddr *addr, socklen_t size);
/* Returns CALL_PASS if the address has made the socket the kernel's, else 0 or an error. */
int direct_yield_loopback(int fd, const struct sockaddr *user, socklen_t size, bool connecting);
int direct_bind(int fd, const struct sockaddr *addr, socklen_t size);

/* io.c */

ssize_t shim_sendto(int fd, const void *buffer, size_t size, int flags, const struct sockaddr *to,
		    socklen_t to_size);
ssize_t shim_sendmsg(int fd, const struct msghdr *message, int flags);
ssize_t shim_recvmsg(int fd, struct msghdr *message, int flags);
ssize_t shim_preadv2(int fd, const struct iovec *parts, int count, off_t offset, int flags);
ssize_t shim_pwritev2(int fd, const struct iovec *parts, int count, off_t offset, int flags);
int shim_recvmmsg(int fd, struct mmsghdr *list, unsigned int count, int flags,
		  struct timespec *timeout);
int shim_sendmmsg(int fd, struct mmsghdr *list, unsigned int count, int flags);
ssize_t shim_sendfile(int fd, int file, off_t *offset, size_t size);
ssize_t shim_splice(int in, loff_t *in_at, int out, loff_t *out_at, size_t size,
		    unsigned int flags);

/* waits.c */

bool shim_polls_ours(const struct pollfd *fds, nfds_t count);
bool shim_selects_ours(int count, fd_set *in, fd_set *out, fd_set *urgent);
int shim_poll(struct pollfd *fds, nfds_t count, int timeout);
int shim_ppoll(struct pollfd *fds, nfds_t count, const struct timespec *timeout,
	       const sigset_t *mask);
int shim_select(int count, fd_set *in, fd_set *out, fd_set *urgent, struct timeval *timeout);
int shim_pselect(int count, fd_set *in, fd_set *out, fd_set *urgent, const struct timespec *timeout,
		 const sigset_t *mask);
int shim_epoll_ctl(int set, int op, int fd, struct epoll_event *event);
int shim_epoll_pwait(int set, struct epoll_event *events, int max, int timeout,
		     const sigset_t *mask);
int shim_epoll_pwait2(int set, struct epoll_event *events, int max, const struct timespec *timeout,
		      const sigset_t *mask);

/* fds.c */

/* Whether copying fd concerns us, and whether closing or overwriting it does. */
bool shim_guards(int fd);
bool shim_guards_closing(int fd);
bool shim_has_fds(void);
int shim_close(int fd);
int shim_close_range(unsigned int first, unsigned int last, int flags);
int shim_dup(int fd);
int shim_dup3(int from, int to, int flags);
int shim_fcntl(int fd, int command, long argument);
int shim_ioctl(int fd, unsigned long request, long argument);
bool before_closing_stream(FILE *stream);

/* process.c */

/* self_is_owner, without a system call unless there is cause for doubt. */
bool shim_is_owner(void);

/* Leaves a real socket to the kernel for good. Returns CALL_PASS. */
int shim_hand_over(int fd, enum reason reason);

/* Each of these returns whether process_resume must follow. */

bool before_losing_sight(int fd, enum reason reason);
bool before_lending(int fd, enum reason reason);
bool before_exec(const char *path);
bool before_listed_io(struct aiocb *const *list, int count);
bool before_spawn(void);
bool before_daemon(void);
bool before_clone(unsigned long flags);
bool before_leaving_context(enum reason reason);
bool before_changing_all_threads(enum reason reason);
bool before_seccomp(void);

/* signals.c */

int shim_sigaction(int number, const struct sigaction *action, struct sigaction *old);
int shim_siginterrupt(int number, int interrupts);
/*
 * Follows one of libc's calls that install a handler, and returns the program's view of its result.
 */
sighandler_t shim_adopt_handler(int number, sighandler_t result);
/* Returns false, as there is nothing to resume. */
bool before_setting_cancel_type(int type);
bool before_cancelling(pthread_t thread);

#endif
