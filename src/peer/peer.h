/* Another process of this host, with which we share memory. docs/one-host.md gives the rules. */
#ifndef SIDELANE_PEER_PEER_H
#define SIDELANE_PEER_PEER_H

#include "core/addr.h"
#include "core/owner.h"
#include "core/reason.h"
#include "peer/directory.h"
#include "peer/key.h"
#include "shm/arena.h"

#include <linux/futex.h>
#include <sys/types.h>

/* Relies on a doorbell to stay readable. on_loss runs with the doorbell's lock held. */
struct bell_holder {
	void (*on_loss)(struct bell_holder *holder);
};

/* An fd that becomes readable when the peer has news for the lanes that named it. */
struct doorbell {
	struct lock lock;	    /* keeps fd open */
	atomic_int fd;		    /* or -1 */
	struct bell_holder *holder; /* or NULL; the lock guards it */
	struct peer *peer;
	const void *_Atomic thread;	/* whose it is */
	pid_t thread_id;		/* the same; the peer's bells_lock guards it */
	_Atomic uint64_t registered_in; /* names the epoll set that last registered it */
};

/* The peer's doorbell, as we ring it. */
struct bell_push {
	struct lock lock; /* keeps fd open */
	int fd;		  /* or -1 */
};

/* Its memory is reused but never freed, so a stale task or doorbell is harmless. */
struct peer {
	TAILQ_ENTRY(peer) link; /* peers_lock guards it, and the next four */
	bool listed;
	uint64_t ports; /* a bit for each server's port that has had a connection with it */
	int64_t unused_since;
	uint32_t pushes_made;
	struct task task; /* takes its messages, and trims the arena */
	/* Fixed while it has users. */
	struct arena arena;
	uint64_t token; /* names the process */
	/*
	 * Not 0 for a foreign peer, of whose sockets the kernel can tell us nothing, and which must
	 * therefore pass a challenge for each connection. It names the Unix socket between us.
	 */
	uint64_t channel;
	uid_t user;
	bool is_trusted; /* so it need not prove that it holds a connection */
	bool trusts_us;
	atomic_int users; /* lanes, and one for being listed */
	atomic_bool
		gone; /* its sockets are closed: it has died, or one of us has let the other go */
	atomic_bool timed;
	atomic_bool was_used;
	struct lock bells_lock; /* for making a doorbell */
	atomic_uint bells_made;
	struct doorbell bells[BELLS + 1];
	struct bell_push pushes[BELLS + 1]; /* SERVICE_BELL's fd carries messages both ways */
};

/* A peer that has died sends, reads and changes nothing more. */
static inline bool peer_is_dead(const struct peer *peer)
{
	return atomic_load(&peer->arena.theirs.head->life) & FUTEX_OWNER_DIED;
}

/* peers.c */

void peer_release(struct peer *peer);
/* Has the pages of its free chunks given back in time. */
void peer_trim_later(struct peer *peer);
/* Lets every peer go. Call before the service thread stops, which would look like our death. */
void peers_part(void);

/* doorbell.c */

/* The calling thread's doorbell, or one that it must share. */
struct doorbell *doorbell_of_thread(struct peer *peer);
/* Takes a doorbell's news, and calls tell for each lane that has some. Hold no socket's lock. */
void doorbell_answer(struct doorbell *bell, void (*tell)(struct owner *owner));
/* Takes the news of a doorbell that is rung, and leaves it so. That makes no system call. */
void doorbell_glance(struct doorbell *bell, void (*tell)(struct owner *owner));
/* Whether the peer has rung it since it was last answered. */
bool doorbell_is_rung(struct doorbell *bell);
/*
 * As doorbell_answer, but leaves it rung and readable until its next answer or its close, which
 * the holder is told of. Returns false, and does nothing, if it is not rung or has a holder.
 */
bool doorbell_hold(struct doorbell *bell, struct bell_holder *holder,
		   void (*tell)(struct owner *owner));
/* Wakes whoever waits for a slot of the peer's. Call after a change to that slot or its partner. */
void doorbell_wake(struct peer *peer, struct slot *slot);
/* Has the peer's service thread look at a slot, or at an offer beyond the last slot. */
void doorbell_summon(struct peer *peer, uint32_t tenant);

static inline uint32_t doorbell_number(const struct doorbell *bell)
{
	return (uint32_t)(bell - bell->peer->bells);
}

/* offers.c: how the ends of a connection find each other among the peers. */

/* An offer is a tag in its high bits. Its low ones are one more than a slot's number, or 0. */
#define OFFER_SLOT_BITS 16
#define OFFER_SLOT(offer) ((uint32_t)((offer) & ((1U << OFFER_SLOT_BITS) - 1)))

struct search {
	struct slot_name name;
	uint64_t offer;		    /* with no slot */
	uint64_t token;		    /* of the foreign peer that an introduction has found, or 0 */
	in_port_t port;		    /* the server's */
	uint8_t secret[TOKEN_SIZE]; /* as in struct found */
};

struct found;

void search_init(struct search *search, const union addr *client, const union addr *server);
/* Narrows it to one foreign peer, and names the connection by that introduction's ticket. */
void search_aim(struct search *search, const struct found *found);
/* Whether some peer may have connections with that server's port. */
bool search_has_candidates(in_port_t port);
bool search_has_any_candidates(void);
/* Whether both ends will pick this connection for an introduction, however short it is. */
bool search_is_sampled(const struct search *search);
/*
 * The next two return a peer that the caller must release, or NULL. With evicts, an offer that
 * finds no free place takes another's, whose owner posts it again at its next look.
 */
struct peer *offer_post(const struct search *search, struct owner *owner, bool evicts,
			uint32_t *answer);
struct peer *offer_find(const struct search *search);
/*
 * With summons, the peer's service thread takes up the answer, as a rule, if its program does not.
 */
void offer_answer(const struct search *search, struct peer *peer, uint32_t slot, bool summons);
void offer_withdraw(const struct search *search);
/* Puts a peer whose word on a connection was false behind the others. */
void offer_distrust(const struct search *search, struct peer *peer);

/* introduce.c */

struct introduction;

enum effort {
	EFFORT_DIAL, /* it never listens */
	EFFORT_HALF, /* it listens only if half of the places are free */
	EFFORT_FULL,
};

/* Where the two ends of a connection meet. */
enum venue {
	VENUE_BOTH_ADDRESSES,  /* at an abstract name, in one network namespace without NAT */
	VENUE_CLIENTS_ADDRESS, /* the same, if the connection has been redirected */
	VENUE_DIRECTORY,
};

/* The connection whose other end an introduction seeks. */
struct wanted {
	union addr local;
	union addr remote;
	bool accepted;
	enum venue venue;
	struct hints hints; /* for VENUE_DIRECTORY, as is entry */
	uint64_t entry;	    /* at which the end that connected is to dial */
};

/* The process that has answered. It need not hold the other end. */
struct found {
	uint64_t token;
	uint64_t ticket;
	bool is_foreign;
	bool in_directory;
	bool is_stranger; /* it was dialled in the directory, and has not passed the exchange */
	uint8_t secret[TOKEN_SIZE]; /* from that exchange, or zeros */
};

/*
 * Dials the other end of a connection, or else listens for it. The service thread must be running,
 * and runs the owner's task when there is a result. Without an owner, the introduction ends by
 * itself and the result is NULL. That is also the result if it can neither dial nor listen,
 * and then *obstacle says what this process lacks, or is REASON_NONE.
 */
struct introduction *introduction_begin(struct owner *owner, const struct wanted *wanted,
					enum effort effort, enum reason *obstacle);
/*
 * REASON_SEEKING until there is a result, and REASON_NONE for success, which fills found. Adds to
 * refusals.
 */
enum reason introduction_result(struct introduction *introduction, struct found *found,
				unsigned int *refusals);
/* Whether a process listens at VENUE_CLIENTS_ADDRESS. It needs no service thread. */
bool introduction_is_awaited(const union addr *client);
/*
 * REASON_KEY if the keys have turned out to differ, even if the service thread has yet to see that.
 */
enum reason introduction_refusal(const struct introduction *introduction);
void introduction_end(struct introduction *introduction);
/* Whether one has lately been refused a place. */
bool introductions_are_crowded(void);

/* identity.c */

/* Whether the process was refused a netlink socket, the last time that it asked for one here. */
extern atomic_bool peer_lacks_netlink;

/* Whether that negative errno of socket() comes from a seccomp filter or a security module. */
static inline bool peer_is_denial(int error)
{
	return error == -EAFNOSUPPORT || error == -EPERM || error == -EACCES;
}

/* Whether the socket at the other end has the mark of peer_mark_left. */
enum far_mark {
	FAR_UNMARKED,
	FAR_MARKED,
	FAR_GONE,    /* the kernel has forgotten the socket, or may have forgotten a mark */
	FAR_UNKNOWN, /* we cannot ask, or the kernel is older than 5.10 */
};

/* The socket at the other end of a TCP connection. */
struct far_end {
	uid_t owner;
	uint32_t inode;
	enum far_mark mark;
	uint32_t unacknowledged; /* bytes in its send queue */
};

/* Whether our end of this connection is in the kernel's TCP, and still has bytes to deliver. */
bool peer_has_yet_to_acknowledge(const union addr *local, const union addr *remote);
/* Whether the address is one of this network namespace's. */
bool peer_has_our_address(const union addr *remote);
bool peer_is_on_this_host(const union addr *local, const union addr *remote);
/*
 * Marks our socket as having left a lane that may hold bytes for it, which only a resend can bring.
 */
void peer_mark_left(int socket, bool has_left);
/* Makes that mark outlast the socket's close, for as long as the kernel shows the socket. */
void peer_keep_mark(int socket);
enum far_mark peer_find_mark(const union addr *local, const union addr *remote);
/* Returns false if no process in this network namespace has the socket whose address is remote. */
bool peer_find_far_end(const union addr *local, const union addr *remote, struct far_end *far);
/*
 * A number that the two ends of a Unix connection get alike, and no other connection has, or 0. So
 * a process that relays between two others cannot make them agree on it.
 */
uint64_t peer_name_channel(int socket, bool has_dialled);
/* The user behind a Unix socket, or -1. */
uid_t peer_user(int socket);
/* Whether a process of that user could read the memory of one of the other's anyway. */
bool peer_user_rules(uid_t user, uid_t other);
/* Whether that user may hold the far end of a connection. Fills far unless the user rules ours. */
bool peer_user_is_plausible(uid_t user, const union addr *local, const union addr *remote,
			    struct far_end *far);

/* messages.c: shows the peer, for a slot of its own, that we hold a socket. */
bool peer_show_proof(struct peer *peer, uint32_t slot, int socket);

/* memory.c: port is the server's, or 0 for a fact about the whole host. */

enum peer_fact {
	PEER_ANSWERS, /* the host has answered over RDMA */
	PEER_SILENT,  /* the host has failed to */
	PEER_PLAIN,   /* the service does not seem to run Sidelane */
	PEER_MOVES,   /* the service has given a connection a lane */
	PEER_NEARBY,  /* that lane was in shared memory */
	PEER_BRIEF,   /* its last lane ended before it had paid for the move */
	PEER_FACTS,
};

void peer_remember(enum peer_fact fact, const union addr *host, in_port_t port, bool holds);
bool peer_recall(enum peer_fact fact, const union addr *host, in_port_t port);

#endif
