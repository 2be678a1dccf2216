/* Closes the inner set and the eventfd of the epoll sets that can do without them. */
#include "epoll/yield.h"

#include "core/os.h"
#include "epoll/set.h"

static void close_inner(struct set *set)
{
	lock_take(&set->hot_lock);
	os_private_close(atomic_exchange(&set->inner, -1));
	os_private_close(set->eventfd);
	set->eventfd = -1;
	set->signalled = false;
	/* A wait in the kernel may still return the entry of the inner set. */
	set->swaps++;
	lock_release(&set->hot_lock);
}

void epoll_close_idle_fds(void)
{
	FOR_EACH_SOCK(sock, NULL) {
		struct set *set = sock->is_set ? set_of(sock) : NULL;

		if (!set || set->inner < 0)
			continue;
		/* Sockets that were closed on a lane count as members until this pass. */
		set_settle(set);
		/* A hidden set keeps its members, but its thread drops it on finding it closed. */
		if (!set->members || set->hidden)
			close_inner(set);
	}
}
