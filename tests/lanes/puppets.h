/*
 * Puppets: child processes that make one call whenever the test orders it. Between orders a puppet
 * sleeps outside the shim, so the test decides exactly which calls precede a kill or a stop.
 */
#ifndef SIDELANE_TESTS_PUPPETS_H
#define SIDELANE_TESTS_PUPPETS_H

#include "support/test.h"

#define PUPPETS_MAX 16
#define RECEIVE_MAX 65536
#define POLL_EVENTS (POLLIN | POLLOUT | POLLRDHUP)
/* The error of an order that was not answered within PATIENCE_MS. */
#define NO_ANSWER ETIME

/* X(symbol, name). A comment says what the order's `flags` are, or what it does beyond its name. */
#define VERBS(X)                                                              \
	X(CONNECT, connect) /* to the listener `fd` */                        \
	X(ACCEPT, accept)                                                     \
	X(SEND, send)	      /* MSG_*; repeats until a send falls short */   \
	X(TRANSMIT, transmit) /* waits until the kernel has sent all */       \
	X(RECV, recv)	      /* MSG_* */                                     \
	X(POLL, poll)	      /* POLL*; gives the events */                   \
	X(WATCH, watch)	      /* EPOLL*; gives a new set that holds `fd` */   \
	X(EPOLL, epoll)	      /* on the set `fd`; gives the events */         \
	X(SO_ERROR, so_error)                                                 \
	X(SHUTDOWN, shutdown) /* SHUT_* */                                    \
	X(LINGER, linger_zero)                                                \
	X(KEEPALIVE, keep_alive) /* sets it again and again */                \
	X(CLOEXEC, set_cloexec)                                               \
	X(CLOSE, close)                                                       \
	X(ASK, ask)	  /* an enum sidelane_carrier */                      \
	X(LANE, get_lane) /* fills the answer's `lane` */                     \
	X(SYSTEM, system)                                                     \
	X(PASS, pass_fd) /* replaces `fd` by a copy sent with SCM_RIGHTS */   \
	X(EXEC, exec)	 /* an enum image; the new program is a puppet too */ \
	X(FORK, fork)	 /* for puppet_fork */                                \
	X(END, end)	 /* for puppet_end */

enum verb {
#define X(symbol, name) DO_##symbol,
	VERBS(X)
#undef X
};

enum image {
	WITH_SHIM,
	WITHOUT_SHIM
};

enum death {
	BY_EXIT,
	BY_POSIX_EXIT,
	BY_ABORT,
	BY_KILL,
	DEATHS
};

struct order {
	enum verb verb;
	int fd;
	int flags;
	bool waits; /* a poll or an epoll blocks */
	size_t size;
	size_t offset; /* in the pattern */
};

struct answer {
	long result;
	int error;    /* 0 unless the result is -1 */
	int signals;  /* how many SIGPIPE */
	bool garbled; /* the bytes received were not the pattern's */
	struct sidelane_lane lane;
};

struct puppet;

/* One end of a connection, and the puppet that is to use it next. */
struct party {
	struct puppet *puppet;
	int fd;
	size_t sent; /* offsets in the pattern */
	size_t received;
	int set; /* the epoll set that DO_WATCH gave */
	enum verb last;
};

struct parties {
	struct party client;
	struct party server;
	int listener;
};

/* puppets.c */

const char *verb_name(enum verb verb);
/* Carries out an order in the calling process. */
struct answer obey(struct order order);

struct puppet *puppet_start(void);
/* Has a puppet fork, and returns the child. */
struct puppet *puppet_fork(struct puppet *parent);
pid_t puppet_pid(const struct puppet *puppet);
/* Puppets are numbered from 0, in the order in which they started. */
int puppet_number(const struct puppet *puppet);
void puppet_order(struct puppet *puppet, struct order order);
struct answer puppet_answer(struct puppet *puppet);
/* Returns once every thread of the puppet sleeps, which includes the shim's. */
void puppet_await_sleep(struct puppet *puppet);
void puppet_stop(struct puppet *puppet);
void puppet_continue(struct puppet *puppet);
bool puppet_is_stopped(const struct puppet *puppet);
/* Leaves the puppet a zombie. Returns false if it has not died within PATIENCE_MS. */
bool puppet_end(struct puppet *puppet, enum death death);
/* Asserts that it died as ordered. A puppet whose parent is a living puppet stays a zombie. */
void puppet_reap(struct puppet *puppet);
/* Kills and reaps all of them. */
void dismiss_puppets(void);

/* parties.c: those that return no answer assert that their calls succeed. */

/* Starts two puppets, which have no connection yet. */
struct parties start_parties(void);
/* Returns a further connection between the same two puppets. */
struct parties connect_parties(struct parties parties);
/* Returns once both directions have carried bytes on a lane. Nothing may be unread. */
void move_parties(struct parties *parties);
/* All three of those. */
struct parties parties_on_lane(void);
void dismiss_parties(struct parties parties);

/* These two fill in the order's fd and offset, and advance the party's offsets. */
void party_order(struct party *party, struct order order);
struct answer party_answer(struct party *party);
struct answer party_try(struct party *party, struct order order);
long party_do(struct party *party, enum verb verb, int flags);
void party_send(struct party *party, size_t size);
/* As party_send, and asserts that a lane took all of the bytes. */
void party_send_on_lane(struct party *party, size_t size);
/* Receives and checks all that `sender` has sent. */
void party_catch_up(struct party *party, const struct party *sender);
/* Asserts that the next receive fails with this error, or gives end of file if that is 0. */
void party_expect_ending(struct party *party, int error);
/* party_catch_up, and then the end of file. */
void expect_all_then_end(struct party *reader, const struct party *writer);
/* Copies a process's fd past the shim. Close the copy with os_close. */
int copy_fd_of(pid_t pid, int fd);
/* The program that the child runs does not inherit the socket, so the lane can stay. */
void party_fork_and_exec(struct party *party);
void party_end(struct party *party, enum death death);
struct sidelane_lane party_lane(struct party *party);
/* Blocks in poll, and returns the events. */
int await_party(struct party *party, int events);
/* Asks the kernel, since the shim shows the program its own value. */
bool kill_would_reset(pid_t pid, int fd);
/*
 * On RDMA, waits until the party has told its peer that it is quiet. Leaves the clock held, so that
 * a slow host cannot outlast a wait of the peer's.
 */
void await_settling(const struct party *party);
/* One request and one reply. */
void round_trip(struct parties *parties, size_t size);

#endif
