/* Creates and destroys epoll sets, and keeps track of their fds. */
#include "epoll/set.h"

#include "core/guard.h"
#include "core/os.h"
#include "fd/table.h"

#include <stdlib.h>

/* sock may be NULL, and is returned. */
static struct sock *init(struct sock *sock)
{
	if (sock) {
		TAILQ_INIT(&set_of(sock)->hot);
		set_of(sock)->inner = set_of(sock)->outer = set_of(sock)->eventfd = -1;
	}
	return sock;
}

static void lose_fd(struct sock *sock, int fd)
{
	struct set *set = set_of(sock);

	lock_take(&set->hot_lock);
	if (set->outer == fd)
		set->outer = sock->handles > 1 ? table_find(sock) : -1;
	lock_release(&set->hot_lock);
}

static void vacate(struct sock *sock, int fd)
{
	struct set *set = set_of(sock);

	lock_take(&set->hot_lock);
	if (set->inner == fd)
		set->inner = os_private_renumber(fd);
	if (set->eventfd == fd)
		set->eventfd = os_private_renumber(fd);
	lock_release(&set->hot_lock);
}

/* The child's set goes on serving its ordinary fds. */
static void inherit(struct sock *sock, unsigned int forks)
{
	struct set *set = set_of(sock);
	struct item *items = set->inherited ? set->inherited_items : LIST_FIRST(&set->items);

	(void)forks;
	*set = (struct set){ .sock = *sock,
			     .needs_us = true,
			     .gives_edges = set->gives_edges,
			     .inherited = true,
			     .inherited_items = items,
			     .shared = set->shared || set->members };
	init(sock);
}

static void destroy(struct sock *sock)
{
	struct set *set = set_of(sock);
	struct item *next;

	bells_let_go(set);
	for (struct nested *nested = LIST_FIRST(&set->nested), *later; nested; nested = later) {
		later = LIST_NEXT(nested, link);
		free(nested);
	}
	for (struct item *item = LIST_FIRST(&set->items); item; item = next) {
		next = LIST_NEXT(item, in_set);
		item_free(item);
	}
	os_private_close(set->inner);
	os_private_close(set->eventfd);
	free(set->spare);
}

/* A set needs no operation of a kind, since waits treat its fd as an ordinary one. */
static const struct sock_kind kind_set;
static PER_PROCESS struct sock *free_list;
static const struct sock_type set_type = {
	.size = sizeof(struct set),
	.is_set = true,
	.free_list = &free_list,
	.close = sock_free,
	.lose_fd = lose_fd,
	.lose_stale_fd = lose_fd,
	.vacate = vacate,
	.inherit = inherit,
	.destroy = destroy,
};

int call_epoll_create(int flags)
{
	int fd;

	if (!guard_enter())
		return -EDEADLK;
	fd = os_epoll_create(flags);
	fd = sock_install_own(fd, init(sock_new_for(fd, &set_type, &kind_set)));
	guard_leave();
	return fd;
}

void call_epoll_created(int fd)
{
	if (!guard_enter())
		return;
	sock_install(fd, init(sock_new_for(fd, &set_type, &kind_set)));
	guard_leave();
}

struct set *set_new_hidden(void)
{
	struct sock *sock = init(sock_new(&set_type, &kind_set));

	if (!sock)
		return NULL;
	set_of(sock)->hidden = true;
	if (!set_open_inner(set_of(sock)))
		return set_of(sock);
	sock_free(sock);
	sock_unlock(sock);
	return NULL;
}

/* An item is unlinked before it is freed, so the list is whole even if a thread was changing it. */
void set_resume_waits(struct set *set, int fd)
{
	for (struct item *item = set->inherited_items; item; item = LIST_NEXT(item, in_set)) {
		struct sock *member = item->watcher.sock;

		if (!item->watcher.linked || !member->type->resume_waits)
			continue;
		sock_lock(member);
		if (member->kind && member->type->resume_waits(member) && !item->spent &&
		    table_get(item->number) == member)
			os_epoll_ctl(fd, EPOLL_CTL_ADD, item->number, &item->event);
		sock_unlock(member);
	}
	set->inherited = false;
}
