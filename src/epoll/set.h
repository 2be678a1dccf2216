/*
 * A repoll set. Its fd is a kernel epoll set that holds the ordinary fds and one entry of ours:
 * an inner epoll set, with the wait fds of idle sockets and a bell that rings while any is hot.
 * So the fd itself can be polled, and a wait touches only the sockets that have news.
 */
#ifndef SIDELANE_EPOLL_SET_H
#define SIDELANE_EPOLL_SET_H

#include "fd/sock.h"
#include "wait/spin.h"

#include <sys/epoll.h>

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
	/* Guarded by the lock of the set's sock. */
	LIST_ENTRY(item) in_set;
	unsigned int idle_waits;
	int64_t idle_since;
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

/* Made when the first socket is added. The lock of its sock guards what hot_lock does not. */
struct set {
	struct sock *sock; /* fixed, as is the next */
	bool hidden;	   /* it is quiet.c's, and has no outer set */
	LIST_HEAD(, nested) nested;
	LIST_HEAD(, item) items;
	struct pace pace;
	struct item *spare; /* freed last */
	bool any_hot;	    /* after the last pass */
	bool ours_first;    /* ordinary fds filled the last wait, so the next starts with sockets */
	atomic_uint swaps;  /* of registrations, between the kernel and us */
	struct lock hot_lock;
	int outer;	  /* one of the program's fds for it */
	atomic_int inner; /* -1, as is bell, until an item is ours */
	int bell;
	struct item_list hot;
	struct item *_Atomic dead; /* not ours, and closed */
	/* Its wait fd is left readable, which keeps inner so and spares ringing and clearing. */
	struct item *_Atomic door;
	bool rung;
	bool passing; /* a waiter is going through the hot list, and will see to the bell */
};

/* The item's socket must be locked. */
void item_heat(struct item *item);
/* With hot_lock held: makes inner readable if, and only if, it should be. */
void set_fit_bell(struct set *set);
/* With its socket locked too: the item is no longer the door, if it was. */
void set_shut_door(const struct item *item);
struct item *item_of(struct watcher *watcher);
/* The item's socket must not be locked. */
void item_free(struct item *item);
/* Returns it locked, or NULL. */
struct sock *set_new_hidden(void);
/* With both locked. NULL if memory is short. */
struct item *set_add_hidden(struct set *set, struct sock *member, const struct epoll_event *event);
/* These need the set locked. */
struct item *set_first_hot(struct set *set);
void set_lose_fd(struct sock *sock, int fd);
/* Lets go of fd if it is the set's own. */
void set_vacate(struct sock *sock, int fd);

/* set_hot.c: these need the set locked. */

enum pass {
	PASS_FIRST, /* of a wait: sockets that have long been quiet are cooled */
	PASS_SPIN,  /* none is cooled */
	PASS_LAST,  /* before sleeping: all that are not ready are cooled */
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

/* set_place.c: these need the lock of any member that they touch, but no set's. */

int set_open_inner(struct set *set);
void item_drop_wait_fd(struct item *item);
void item_place(struct item *item, enum item_place place);
/* epoll_ctl on the program's own set. */
int item_control(struct item *item, int op, int fd);
/*
 * Swaps the kernel's registrations for ours. A one-shot stays, and so stays deaf: only the
 * program's next change tells whether it has fired.
 */
int set_take_over(struct sock *member);
void set_give_back(struct sock *member);
void set_forget_member_fd(struct sock *member, int fd);

#endif
