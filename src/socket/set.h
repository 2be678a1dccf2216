/*
 * A repoll set. Its fd is a kernel epoll set that holds the ordinary fds and one entry of ours:
 * an inner epoll set, with the wait fds of idle sockets and a bell that rings while any is hot.
 * So the fd itself can be polled, and a wait touches only the sockets that have news.
 */
#ifndef SIDELANE_SOCKET_SET_H
#define SIDELANE_SOCKET_SET_H

#include "socket/sock.h"

#include <sys/epoll.h>

/* One socket in one set. It is hot, or else its socket is armed with its wait fd in inner. */
struct item {
	/* Guarded by the socket's lock. */
	struct watcher watcher;
	struct epoll_event event;
	int wait_fd;	/* as registered in inner, or -1 */
	bool triggered; /* there has been an edge since it was last reported */
	bool spent;	/* a one-shot that has fired */
	/* Guarded by the set's hot_lock. */
	TAILQ_ENTRY(item) in_hot;
	bool hot;
	/* Guarded by the lock of the set's sock. */
	LIST_ENTRY(item) in_set;
	unsigned int idle_waits;
	/* Fixed. */
	struct set *set;
	int fd;
};

TAILQ_HEAD(item_list, item);

/* Made when the first socket is added. The lock of its sock guards what hot_lock does not. */
struct set {
	atomic_int outer; /* the fd by which the program last named it */
	int inner;
	int bell;
	LIST_HEAD(, item) items;
	bool ours_first; /* ordinary fds filled the last wait, so the next starts with sockets */
	pthread_mutex_t hot_lock;
	struct item_list hot;
	bool rung;
};

/* The item's socket must be locked. */
void item_heat(struct item *item);
/* The item's socket must not be locked. */
void item_free(struct item *item);

#endif
