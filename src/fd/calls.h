/*
 * The calls that work on any of our fds. Like every call_ function, each takes what the kernel's
 * call takes, returns a negative errno on failure, and leaves errno alone.
 */
#ifndef SIDELANE_FD_CALLS_H
#define SIDELANE_FD_CALLS_H

#include <stdbool.h>
#include <stdint.h>
#include <sys/socket.h>

struct sock;

/* In place of a result: libc's own function must make this call. */
#define CALL_PASS (-4095)

/* fds.c */

/* Returns 0 if these arguments of socket() ask for TCP or UDP. */
int call_check_socket(int family, int type, int protocol);
int call_close(int fd);
/* The kernel has given this number to a new file, so ours was closed behind our back. */
void call_forget_fd(int fd);
/* The kernel has made to a copy of from, or with from -1 has closed it. */
int call_follow_dup(int from, int to);
int call_fcntl(int fd, int command, long argument);

/* control.c */

int call_ioctl(int fd, unsigned long request, void *argument);
int call_shutdown(int fd, int how);
int call_setsockopt(int fd, int level, int name, const void *value, socklen_t size);
int call_getsockopt(int fd, int level, int name, void *value, socklen_t *size);
/* Keeps a connection's error for the next call, when this one has a count to report instead. */
void call_put_back_error(int fd, int error);

/* For the products' options. */

#define OPTION(level, name) ((int64_t)(level) << 32 | (uint32_t)(name))
/* Gives a caller as much of a value as its buffer takes, and returns 0. */
int option_export(const void *from, size_t from_size, void *value, socklen_t *size);
/* The kernel's SO_RCVTIMEO or SO_SNDTIMEO for fd, or NEVER. */
int64_t option_timeout(int fd, int name);
/* The kernel takes a negative time-out as no wait at all, but reports it as no limit. */
bool option_timeout_is_negative(const void *value, socklen_t size);
/* The kernel has just accepted this value for one of those two. */
void option_follow_timeout(struct sock *sock, int fd, int name, const void *value, socklen_t size);

#endif
