/* The calls of the differential test, each made alike on either of two connections. */
#ifndef SIDELANE_TESTS_TWINS_H
#define SIDELANE_TESTS_TWINS_H

#include "support/test.h"

#define TRANSFER_MAX 8192
#define COPIES_MAX 3
#define FILE_SIZE (2L * TRANSFER_MAX)

/* One end of one connection. */
struct twin {
	int fds[COPIES_MAX];
	int copies; /* 0 once it is closed */
	int set;
	int watched; /* the fd that is in the set, or -1 */
};

#define TWIN_CALLS(X)               \
	X(SEND, send)               \
	X(WRITEV, writev)           \
	X(SENDMSG, sendmsg)         \
	X(SENDFILE, sendfile)       \
	X(SENDMMSG, sendmmsg)       \
	X(RECV, recv)               \
	X(READV, readv)             \
	X(RECVMMSG, recvmmsg)       \
	X(FIONREAD, fionread)       \
	X(POLL, poll)               \
	X(SELECT, select)           \
	X(EPOLL, epoll)             \
	X(SO_ERROR, so_error)       \
	X(GETPEERNAME, getpeername) \
	X(DUP, dup)                 \
	X(CLOSE, close)             \
	X(LINGER, linger_zero)      \
	X(SHUTDOWN, shutdown)

enum twin_call {
#define X(symbol, name) CALL_##symbol,
	TWIN_CALLS(X)
#undef X
};

struct step {
	enum twin_call call;
	int copy;      /* which of the end's fds */
	int flags;     /* MSG_*, POLL* or SHUT_*, as the call takes */
	size_t size;   /* bytes to move */
	size_t split;  /* how many of them are in the first of two parts */
	size_t offset; /* in the pattern, for a send */
};

struct outcome {
	long result; /* bytes, for any call that moves them */
	int error;
	int signals;
	char bytes[TRANSFER_MAX];
};

/* Makes the file that sendfile reads, and starts counting SIGPIPE. */
void twins_prepare(void);
struct twin twin_open(int fd);
const char *twin_call_name(enum twin_call call);
void twin_apply(struct twin *twin, const struct step *step, struct outcome *outcome);

#endif
