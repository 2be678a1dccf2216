/*
 * An epoll set. Its fd is a kernel set, the outer one, which holds the ordinary fds and one entry
 * of ours: an inner set, with the wait fds of idle sockets and an eventfd. A socket that has had
 * news lately is hot: it is on a list that each wait scans, and the eventfd is readable meanwhile.
 * So the program can poll the set's fd, and a wait touches only the sockets that have news.
 */
#ifndef SIDELANE_EPOLL_SET_H
#define SIDELANE_EPOLL_SET_H

#include "epoll/epoll.h"
#include "epoll/pace.h"
#include "peer/peer.h"

/* Looking at this many doorbells in memory costs about as much as asking the kernel. */
#define SET_BELLS 16U
/* In the inner set, this bit tells a doorbell's address from an item's. */
#define IS_DOORBELL UINT64_C(1)

enum item_place {
	ITEM_OURS,   /* it is hot, or else its socket is armed with its wait fd in inner */
	ITEM_KERNEL, /* a plain socket, registered in the outer set as the program asked */
	ITEM_PARKED, /* a plain socket's spent one-shot, for which the kernel has no registration */
};

/* One socket in one set. */
struct item {
	/* Guarded by the socket's lock. */
	struct watcher watcher;
	struct epoll_event event;
	enum item_place place;
	unsigned int waits_before; /* its set's waits_begun, when the kernel got it */
	int number;		   /* the fd under which it was added */
	int fd;	     /* by which the kernel knows it; -1 once that is closed, but not the socket */
	int wait_fd; /* as registered in inner, or -1 */
	bool triggered; /* there has been an edge since it was last reported */
	bool spent;	/* a one-shot that has fired */
	/* Guarded by the set's hot_lock. */
	bool hot;
	TAILQ_ENTRY(item) in_hot;
	struct item *next_dead;
	/* Guarded by the set's lock. */
	LIST_ENTRY(item) in_set;
	unsigned int idle_waits;
	int64_t idle_since;
	unsigned int idle_from; /* the set's harvests, at that time */
	/* Fixed. */
	struct set *set;
};

TAILQ_HEAD(item_list, item);

/* One of our sets inside another. */
struct nested {
	LIST_ENTRY(nested) link;
	int fd;
	struct epoll_event event;
};

struct set {
	struct sock sock;
	atomic_int members;	   /* sockets whose events are ours to report */
	atomic_uint waits_begun;   /* in the kernel */
	atomic_uint waits_drained; /* the latest of those that left no event behind */
	atomic_uint swaps;	   /* of registrations, between the kernel and us */
	atomic_bool needs_us;	   /* for every wait: it is newly inherited, or holds other sets */
	atomic_bool gives_edges;   /* it is in another set, with EPOLLET */
	/* Guarded by the sock's lock. */
	bool hidden;	 /* it is a thread's own, for wait/quiet.c, and has no outer set */
	bool inherited;	 /* through fork, and not yet used */
	bool shared;	 /* the outer set also holds the entry of a parent process */
	bool any_hot;	 /* after the last pass */
	bool ours_first; /* ordinary fds filled the last wait, so the next starts with sockets */
	LIST_HEAD(, nested) nested;
	LIST_HEAD(, item) items;
	struct item *inherited_items; /* the parent's list, which is only ever read */
	struct pace pace;
	unsigned int harvests;		   /* passes that have reported an item */
	struct item *spare;		   /* freed last */
	struct doorbell *bells[SET_BELLS]; /* that have been put in inner */
	unsigned int bell_count;
	unsigned int waiters; /* threads in a wait of ours, and any that were cancelled there */
	bool has_unlisted;    /* inner has had a wait fd, or more doorbells than those */
	struct bell_holder holder;
	/* Guarded by hot_lock. */
	struct lock hot_lock;
	int outer;	  /* one of the program's fds for the set, or -1 until a socket is added */
	atomic_int inner; /* -1, as is eventfd, until an item is ours */
	_Atomic uint64_t inner_serial; /* which no other inner set has had */
	int eventfd;
	struct item_list hot;
	struct item *_Atomic dead; /* not ours, and closed */
	/* A hot item whose wait fd is left readable. That keeps inner readable without eventfd. */
	struct item *_Atomic beacon;
	struct doorbell *_Atomic held_bell; /* left readable, for the same reason */
	bool signalled;			    /* eventfd is readable */
	bool passing; /* a thread is going through the hot list, and will update eventfd */
};

#define set_of(base) container_of(base, struct set, sock)

/* item.c: each needs the lock of the item's socket, unless it says otherwise. */

/* With hot_lock held: makes inner readable if, and only if, an item is hot. */
void set_update_eventfd(struct set *set);
/* Needs no lock. */
int set_open_inner(struct set *set);
/* With the set locked too. The new item is PARKED. Returns NULL if memory is short. */
struct item *item_new(struct set *set, struct sock *member, int fd);
struct item *item_find(const struct set *set, struct sock *member, int fd);
/* Moves a registration between the kernel and us, or renews it after its event has changed. */
int item_move(struct item *item, enum item_place to);
void item_heat(struct item *item);
/* With the set locked too. Neither tells the kernel, and the second locks the socket itself. */
void item_unlink(struct item *item);
void item_free(struct item *item);

/* set.c */

/* Returns a hidden set, locked, or NULL. */
struct set *set_new_hidden(void);
/* With the set locked, for its first use since a fork. Brings its sockets back to the kernel. */
void set_resume_waits(struct set *set, int fd);

/* bells.c: these need the set's lock, and the last three need no socket to be locked. */

/* False if the kernel has no room for it. */
bool bells_register(struct set *set, struct doorbell *bell);
/* A cheaper set_wake_members, for an inner set that is readable. False if that one is needed. */
bool bells_hold_one(struct set *set);
/* Makes the items hot that shared memory shows to have news, between two looks at the kernel. */
void bells_glance(const struct set *set);
/* Answers the doorbell that is held, if any. */
void bells_let_go(struct set *set);

/* collect.c: these need the set's lock. */

enum pass {
	PASS_FIRST, /* of a wait: sockets that have long been idle are armed, and cease to be hot */
	PASS_SPIN,  /* all stay hot */
	PASS_LAST,  /* before sleeping: all that are not ready are armed */
};

struct harvest {
	struct epoll_event *events; /* NULL to look without reporting */
	int max;
	int count;
	int64_t now; /* of the pass */
};

/* Makes the items of idle sockets that have news hot. */
void set_wake_members(struct set *set);
void set_collect(struct set *set, enum pass pass, struct harvest *harvest);

/* Arms every socket that is not ready, and returns whether that was all of them. */
bool set_cool_all(struct set *set);
/* Makes the set's fd readable only if a wait on it would return something. */
void set_settle(struct set *set);
struct item *set_first_hot(struct set *set);

#endif
