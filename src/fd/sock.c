/* Makes, closes and recycles socks, and keeps their watchers informed. */
#include "fd/sock.h"

#include "core/os.h"
#include "core/sanitizer.h"

#include <pthread.h>

#define REUSED_FROM offsetof(struct sock, kind)
#define SLAB_SIZE KIB(256)

atomic_uint sock_engagements;
static struct sock *_Atomic made;
atomic_size_t sock_count;
static PER_PROCESS pthread_mutex_t free_lock; /* guards the free lists, and the next two */
static char *slab;
static PER_PROCESS size_t slab_left;

/* Does not use malloc, since a signal handler may call socket or accept. */
static struct sock *make(const struct sock_type *type)
{
	struct sock *sock;

	if (slab_left < type->size) {
		slab = os_map(SLAB_SIZE);
		slab_left = slab ? SLAB_SIZE : 0;
		sanitizer_holds_pointers(slab, slab_left);
	}
	if (!slab_left)
		return NULL;
	sock = (struct sock *)slab;
	slab += type->size;
	slab_left -= type->size;
	background_init(sock);
	sock->type = type;
	sock->is_set = type->is_set;
	sock->next_made = made;
	sock_count++;
	made = sock;
	return sock;
}

struct sock *sock_next(struct sock *last, const struct sock_type *type)
{
	if (last)
		sock_unlock(last);
	for (struct sock *sock = last ? last->next_made : made; sock; sock = sock->next_made) {
		if (type && sock->type != type)
			continue;
		sock_lock(sock);
		if (sock->kind)
			return sock;
		sock_unlock(sock);
	}
	return NULL;
}

struct sock *sock_new(const struct sock_type *type, const struct sock_kind *kind)
{
	struct sock *sock;

	pthread_mutex_lock(&free_lock);
	sock = *type->free_list;
	if (sock)
		*type->free_list = sock->next_free;
	else
		sock = make(type);
	pthread_mutex_unlock(&free_lock);
	if (!sock)
		return NULL;
	sock_lock(sock);
	memset((char *)sock + REUSED_FROM, 0, type->size - REUSED_FROM);
	sock->wait_fd = sock->background_fd = -1;
	sock->recv_timeout = sock->send_timeout = NEVER;
	sock->kind = kind;
	return sock;
}

static void recycle(struct sock *sock)
{
	sock->kind = NULL;
	pthread_mutex_lock(&free_lock);
	sock->next_free = *sock->type->free_list;
	*sock->type->free_list = sock;
	pthread_mutex_unlock(&free_lock);
}

/* Unlinks every watcher, and makes every call that is blocked on the sock fail. */
static void retire(struct sock *sock)
{
	struct watcher *watcher;

	sock->generation++;
	while ((watcher = LIST_FIRST(&sock->watchers))) {
		sock_unwatch(watcher);
		watcher->notify(watcher, WATCH_FD_GONE | WATCH_CLOSED);
	}
}

void sock_free(struct sock *sock)
{
	retire(sock);
	sock_set_wait_fd(sock, -1);
	sock->type->destroy(sock);
	recycle(sock);
}

void sock_close_if_unused(struct sock *sock)
{
	if (sock->handles || sock->calls)
		return;
	retire(sock);
	sock->type->close(sock);
}

void sock_put(struct sock *sock)
{
	if (!sock)
		return;
	sock_lock(sock);
	sock->handles--;
	/* The caller may be a signal handler that came just before a call went to sleep. */
	if (!sock->handles && sock->calls)
		sock_notify(sock, WATCH_RECHECK);
	sock_close_if_unused(sock);
	sock_unlock(sock);
}

void sock_watch(struct sock *sock, struct watcher *watcher)
{
	watcher->sock = sock;
	watcher->linked = true;
	LIST_INSERT_HEAD(&sock->watchers, watcher, link);
}

void sock_unwatch(struct watcher *watcher)
{
	if (watcher->linked)
		LIST_REMOVE(watcher, link);
	watcher->linked = false;
}

void sock_notify(struct sock *sock, uint32_t events)
{
	struct watcher *watcher;

	LIST_FOREACH(watcher, &sock->watchers, link)
		if (events & (watcher->mask | POLLERR | POLLHUP | ~WATCH_ANY_EVENT))
			watcher->notify(watcher, events);
}

/* Every sleeper relied on the event that this takes, so each must look again. */
bool sock_take_wakeup(struct sock *sock)
{
	if (sock->wait_fd < 0 || !sock->kind->wake(sock))
		return false;
	sock_notify(sock, WATCH_RECHECK);
	return true;
}

void sock_wake(struct sock *sock)
{
	if (sock_take_wakeup(sock) && sock->background_fd >= 0) {
		sock->in_background = false;
		background_soon(sock);
	}
}

void sock_set_wait_fd(struct sock *sock, int fd)
{
	if (fd == sock->wait_fd)
		return;
	if (sock->wait_fd >= 0) {
		sock_notify(sock, WATCH_FD_GONE);
		if (sock->background_fd >= 0)
			service_unwatch(sock->background_fd);
		sock->background_fd = -1;
		sock->in_background = false;
	}
	sock->wait_fd = fd;
	sock_notify(sock, WATCH_RECHECK);
}

void sock_inherit_all(void)
{
	for (struct sock *sock = made; sock; sock = sock->next_made) {
		sock->owner.lock.state = LOCK_FREE;
		sock->generation++;
		if (!sock->kind || !sock->handles) {
			recycle(sock);
			continue;
		}
		sock->was_watched |= !LIST_EMPTY(&sock->watchers);
		LIST_INIT(&sock->watchers);
		sock->calls = 0;
		sock->in_background = false;
		sock->wait_fd = sock->background_fd = -1;
		sock->type->inherit(sock);
	}
}

void sock_claim_watched(void)
{
	for (struct sock *sock = made; sock; sock = sock->next_made) {
		if (!sock->type->begin_wait)
			continue;
		sock_lock(sock);
		if (sock->kind && sock->was_watched)
			sock->type->begin_wait(sock, 0);
		sock_unlock(sock);
	}
}
