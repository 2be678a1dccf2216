/* An rsocket, which RDMA carries with no TCP connection behind it. */
#ifndef SIDELANE_RSOCKET_RSOCK_H
#define SIDELANE_RSOCKET_RSOCK_H

#include "fd/calls.h"
#include "fd/table.h"
#include "rdma/conn.h"
#include "rsocket/calls.h"
#include "stream/ending.h"
#include "wait/block.h"

#define OPTIONS_SAVED 24

/* A kernel option as the program set it, to set again on each accepted socket. */
struct saved_option {
	uint16_t level;
	uint8_t name;
	uint8_t size;
	uint8_t value[16];
};

/* The placeholder socket checks and stores the kernel's options; these are the ones we act on. */
struct options {
	struct conn_config conn;
	bool rx_ring_chosen;
	bool reuse;
	bool v6only;
	bool keepalive;
	int keepidle; /* seconds; 0 until set */
	int low_water;
	struct linger linger;
	unsigned int saved_count;
	struct saved_option *saved; /* room for OPTIONS_SAVED, or NULL until the first */
};

/*
 * A stream socket is unconnected, and becomes a listener or a connection. It is unconnected again
 * after a listener's shutdown or a failed connect. A fork makes any socket in use inherited.
 */
extern const struct sock_kind kind_unconnected, kind_listener, kind_connection, kind_datagram,
	kind_inherited;

/* The lock of its sock guards it, and the functions below need that. */
struct rsock {
	struct sock sock;
	int family;
	enum rdma_port_space port_space;
	int error;	     /* for SO_ERROR or the next call */
	unsigned int ending; /* as in stream/ending.h, without ENDED_PEER, which the stream knows */
	bool bound;
	bool connect_unreported; /* the next connect call reports how the last one ended */
	bool just_received;	 /* so the link has just been polled */
	struct failure failure;
	struct sidelane_stats stats;
	struct cm cm;
	union addr name; /* as bound */
	union addr peer;
	union { /* by kind */
		struct conn *conn;
		struct listener *listener;
		struct dgram *dgram; /* NULL until bound */
	};
	TAILQ_ENTRY(rsock) in_backlog; /* guarded by the listener's lock */
	struct options options;
};

#define rsock_of(base) container_of(base, struct rsock, sock)

/* As sock_enter. A library that has rsockets has no other sockets. */
static inline int rsock_enter(int fd, struct rsock **rs)
{
	struct sock *sock = NULL;
	int rc = sock_enter(fd, &sock);

	*rs = rsock_of(sock);
	return rc;
}

/* As a negative errno, or 0. */
static inline int rsock_take_error(struct rsock *rs)
{
	int error = rs->error;

	rs->error = 0;
	return -error;
}

/* id.c */

/* Reads an address as the kernel would for this socket. */
int rsock_import(const struct rsock *rs, union addr *out, const struct sockaddr *user,
		 socklen_t size);
/* Gives the socket an id that is bound to its name, or to that port in another family. */
int rsock_bind_id(struct rsock *rs, int family, enum cm_channel channel);
/* Binds the socket to its name, choosing a port if that has none. */
int rsock_bind_name(struct rsock *rs, enum cm_channel channel);
/* Closes the socket's id if that is on a device that is gone. The socket keeps its name. */
void rsock_shed_id(struct sock *sock);
/* After that: listens again if the address has a device again. Returns when to try next. */
int64_t rsock_listen_again(struct sock *sock, int64_t now);

/* names.c: binds the kernel's socket behind fd to the rsocket's name, unless it has a port. */
int rsock_bind_fd(const struct rsock *rs, int fd);

/* connection.c */

/* Makes an unconnected socket a connection, whose conn is yet to connect or accept. */
int connection_init(struct rsock *rs);
/* Acts on whatever the conn has done since the last call. The socket may become unconnected. */
void connection_update(struct rsock *rs);
/* Whether the socket is a connection whose handshake goes on, and one whose handshake is done. */
bool connection_is_pending(const struct rsock *rs);
bool connection_has_stream(const struct rsock *rs);
/* Makes the socket unconnected, without a word to the peer. */
void connection_drop(struct rsock *rs);
/* TCP_ESTABLISHED or one of its kin. */
int connection_state(struct rsock *rs);
/* Whether TCP would call the socket connected: neither reset, nor closed in both directions. */
bool connection_is_up(struct rsock *rs);
/* Returns 0 if bytes can be sent, -EAGAIN while connecting, or the error of a send. */
int connection_check_send(struct rsock *rs, const struct io *io);
/* The fast path of a small riowrite. False means that nothing was placed. */
bool connection_place_quickly(struct rsock *rs, const void *bytes, size_t size, uint64_t offset);
/* Each kind's release frees all that it has. */
void connection_release(struct rsock *rs);
void listener_release(struct rsock *rs);

/* connect.c: whatever this takes from early, which may be NULL, will be sent. */
int stream_connect(struct rsock *rs, const struct sockaddr *to, socklen_t size,
		   struct cursor *early, bool nonblock);

int datagram_open(struct rsock *rs);
int datagram_connect(struct rsock *rs, const struct sockaddr *to, socklen_t size);
void datagram_release(struct rsock *rs);

/* defaults.c: sets up a new sock, with the default options. */
void rsock_init(struct rsock *rs, int family, enum rdma_port_space port_space);

/* options.c */

int options_set(struct sock *sock, int fd, int level, int name, const void *value, socklen_t size);
int options_get(struct sock *sock, int fd, int level, int name, void *value, socklen_t *size);
/* Takes over the placeholder's value of one option, if it is one that we act on. */
void options_follow(struct options *options, int placeholder, int level, int name);
int options_inherit(struct options *child, const struct options *listener);
void options_replay(const struct options *options, int placeholder);

/* options_rdma.c: level SOL_RDMA. size has been checked, and value is not NULL. */
int options_set_rdma(struct rsock *rs, int name, const void *value, socklen_t size);
int options_get_rdma(struct rsock *rs, int name, void *value, socklen_t *size);

#endif
