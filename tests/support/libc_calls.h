/* The members of struct api for a face that uses libc's names. */
#ifndef SIDELANE_TESTS_LIBC_CALLS_H
#define SIDELANE_TESTS_LIBC_CALLS_H

#include "support/test.h"

#include <sys/uio.h>

/* glibc declares the address parameters as transparent unions. */
#define AS_MEMBER(name) .name = (__typeof__(api.name))(void (*)(void))(name)

#define LIBC_CALLS                                                                             \
	AS_MEMBER(bind), AS_MEMBER(accept), AS_MEMBER(connect), AS_MEMBER(recvfrom),           \
		AS_MEMBER(sendto), AS_MEMBER(getpeername), AS_MEMBER(getsockname),             \
		.socket = socket, .listen = listen, .shutdown = shutdown,                      \
		.close = check_lane_and_close, .recv = recv, .recvmsg = recvmsg, .read = read, \
		.readv = readv, .send = send, .sendmsg = sendmsg, .write = write,              \
		.writev = writev, .poll = poll, .select = select, .setsockopt = setsockopt,    \
		.getsockopt = getsockopt, .fcntl = fcntl, .epoll_create = epoll_create1,       \
		.epoll_ctl = epoll_ctl, .epoll_wait = epoll_wait

#endif
