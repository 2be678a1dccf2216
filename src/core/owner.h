/*
 * What the layers under a socket know of it. An owner's memory is never freed, so they may lock it
 * or call it at any time, even after the socket has been closed.
 */
#ifndef SIDELANE_CORE_OWNER_H
#define SIDELANE_CORE_OWNER_H

#include "core/lock.h"
#include "core/service.h"

#include <sys/queue.h>

/* The start of an event, whose other fields only the layer that sends it knows. */
struct notice {
	bool taken; /* if nobody takes the event, its sender cleans up after it */
};

struct owner {
	struct lock lock;
	bool is_busy;	  /* the service thread is building a link for it, without the lock */
	struct task task; /* runs the socket's timers */
	/* Called by the service thread, with no lock held. */
	void (*deliver)(struct owner *owner, struct notice *notice);
	/* Posts the sends that were held for merging. The lock is held. */
	void (*post_held)(struct owner *owner);
};

#endif
