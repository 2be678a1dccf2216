/* Makes, closes and recycles socks, and keeps their watchers informed. */
#include "fd/sock.h"

#include "core/os.h"
#include "core/sanitizer.h"
#include "peer/peer.h"

#include <stdalign.h>
#include <sys/mman.h>

#define REUSED_FROM offsetof(struct sock, kind)
#define SLAB_SIZE KIB(64)

/* The start of a mapping of socks. free_lock guards it. */
struct slab {
	alignas(max_align_t) struct slab *next;
	unsigned int used;
	bool is_wiped; /* a child gets zeroes in its place, which cost no page tables */
};

atomic_uint sock_engagements;
static PER_PROCESS struct sock *_Atomic made;
/* It guards the free lists, changes to made, and the rest of these. */
static PER_PROCESS struct lock free_lock;
static PER_PROCESS struct slab *slabs;
static PER_PROCESS size_t slab_left; /* in the first */
static PER_PROCESS bool any_emptied;

/* Does not use malloc, since a signal handler may call socket or accept. */
static struct sock *make(const struct sock_type *type)
{
	struct sock *sock;

	if (!slabs || slab_left < type->size) {
		struct slab *slab = os_map(SLAB_SIZE);

		if (!slab)
			return NULL;
		sanitizer_holds_pointers(slab, SLAB_SIZE);
		slab->next = slabs;
		slabs = slab;
		slab_left = SLAB_SIZE - sizeof(*slab);
	}
	sock = (void *)((char *)slabs + SLAB_SIZE - slab_left);
	slab_left -= type->size;
	background_init(sock);
	sock->type = type;
	sock->is_set = type->is_set;
	sock->slab = slabs;
	slabs->used++;
	sock->next_made = made;
	sock->forks = self_forks;
	made = sock;
	return sock;
}

static struct sock *take(const struct sock_type *type)
{
	struct sock *sock = *type->free_list;

	if (!sock)
		return make(type);
	if (sock->slab->is_wiped && os_call(madvise, sock->slab, SLAB_SIZE, MADV_KEEPONFORK))
		return NULL;
	sock->slab->is_wiped = false;
	sock->slab->used++;
	*type->free_list = sock->next_free;
	return sock;
}

/* The newest is left alone, since a process with few sockets would empty it again and again. */
void sock_hide_empty_slabs(void)
{
	lock_take(&free_lock);
	for (struct slab *slab = any_emptied && slabs ? slabs->next : NULL; slab; slab = slab->next)
		if (!slab->used && !slab->is_wiped)
			slab->is_wiped = !os_call(madvise, slab, SLAB_SIZE, MADV_WIPEONFORK);
	any_emptied = false;
	lock_release(&free_lock);
}

bool sock_any_made(void)
{
	return made;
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

	lock_take(&free_lock);
	sock = take(type);
	lock_release(&free_lock);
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
	lock_take(&free_lock);
	sock->next_free = *sock->type->free_list;
	*sock->type->free_list = sock;
	any_emptied |= !--sock->slab->used;
	lock_release(&free_lock);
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
	if (sock->wait_fd < 0 || sock->has_doorbells || !sock->kind->wake(sock))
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

static void recheck(struct owner *owner)
{
	struct sock *sock = container_of(owner, struct sock, owner);

	sock_lock(sock);
	if (sock->kind)
		sock_notify(sock, WATCH_RECHECK);
	sock_unlock(sock);
}

void sock_answer(struct doorbell *bell)
{
	doorbell_answer(bell, recheck);
}

void sock_glance_at_doorbell(struct doorbell *bell)
{
	doorbell_glance(bell, recheck);
}

bool sock_hold_doorbell(struct doorbell *bell, struct bell_holder *holder)
{
	return doorbell_hold(bell, holder, recheck);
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

/* One that was free or closed at the fork is just left, since only stale pointers lead to it. */
COLD void sock_inherit(struct sock *sock)
{
	unsigned int forks;

	lock_take(&free_lock);
	forks = self_forks - sock->forks;
	if (forks) {
		sock->owner.lock = (struct lock){ 0 };
		sock->owner.is_busy = false;
		sock->generation += forks;
		sock->kind = sock->handles ? sock->kind : NULL;
	}
	if (forks && sock->kind) {
		sock->type->inherit(sock, forks);
		LIST_INIT(&sock->watchers);
		sock->calls = 0;
		sock->in_background = false;
		sock->wait_fd = sock->background_fd = -1;
		sock->next_made = made;
		made = sock;
	}
	atomic_store_explicit(&sock->forks, self_forks, memory_order_release);
	lock_release(&free_lock);
}
