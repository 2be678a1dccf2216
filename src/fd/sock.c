/* Makes and recycles socks, and keeps their watchers informed. */
#include "fd/sock.h"

#include "core/os.h"
#include "core/sanitizer.h"
#include "tcp/tcp.h"

#define REUSED_FROM offsetof(struct sock, kind)
/* By bytes, so that little of the last page is wasted. */
#define SLAB_SOCKS (KIB(256) / (unsigned int)sizeof(struct sock))

static struct sock *_Atomic made;
static PER_PROCESS pthread_mutex_t free_lock;
static PER_PROCESS struct sock *free_lists[2]; /* by is_set */
static struct sock *slab;		       /* guarded by free_lock too */
static PER_PROCESS unsigned int slab_left;

/* Not from malloc, since a signal handler may call socket or accept. */
static struct sock *make(bool is_set)
{
	struct sock *sock;

	if (!slab_left) {
		slab = os_map(SLAB_SOCKS * sizeof(*slab));
		slab_left = slab ? SLAB_SOCKS : 0;
		sanitizer_holds_pointers(slab, slab_left * sizeof(*slab));
	}
	if (!slab_left)
		return NULL;
	sock = slab++;
	slab_left--;
	sock->is_set = is_set;
	sock->owner.task.run = tend_task;
	sock->tcp_task.run = tcp_on_news;
	sock->owner.deliver = tend_notice;
	sock->owner.post_held = tend_held;
	sock->next_made = atomic_load(&made);
	atomic_store(&made, sock);
	return sock;
}

struct sock *sock_first_made(void)
{
	return atomic_load(&made);
}

struct sock *sock_new(const struct sock_kind *kind, int family)
{
	bool is_set = kind == &kind_set;
	struct sock *sock;

	pthread_mutex_lock(&free_lock);
	sock = free_lists[is_set];
	if (sock)
		free_lists[is_set] = sock->next_free;
	else
		sock = make(is_set);
	pthread_mutex_unlock(&free_lock);
	if (!sock)
		return NULL;
	sock_lock(sock);
	memset((char *)sock + REUSED_FROM, 0, offsetof(struct sock, options) - REUSED_FROM);
	sock->family = family;
	sock->tended_fd = -1;
	sock->name = addr_any(family, 0);
	sock->options = options_default;
	sock->kind = kind;
	return sock;
}

static void recycle(struct sock *sock)
{
	sock->kind = NULL;
	pthread_mutex_lock(&free_lock);
	sock->next_free = free_lists[sock->is_set];
	free_lists[sock->is_set] = sock;
	pthread_mutex_unlock(&free_lock);
}

void sock_retire(struct sock *sock)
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
	sock_retire(sock);
	sock_forget_wait_fd(sock);
	if (sock->kind->destroy)
		sock->kind->destroy(sock);
	cm_close(&sock->cm);
	if (sock->kind != &kind_tcp || sock->tcp.flow.attempts)
		service_cancel(&sock->owner.task);
	options_free(&sock->options);
	recycle(sock);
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
	if (sock_wait_fd(sock) < 0 || !sock->kind->wake(sock))
		return false;
	sock_notify(sock, WATCH_RECHECK);
	return true;
}

void sock_wake(struct sock *sock)
{
	if (sock_take_wakeup(sock) && sock->tended_fd >= 0) {
		sock->tended = false;
		tend_soon(sock);
	}
}

void sock_forget_wait_fd(struct sock *sock)
{
	sock_notify(sock, WATCH_FD_GONE);
	if (sock->tended_fd >= 0)
		service_unwatch(sock->tended_fd);
	sock->tended_fd = -1;
	sock->tended = false;
}

/* Other threads may have been anywhere: trust no pointer, and touch nothing of the parent's. */
static void inherit(struct sock *sock)
{
	bool unused = (sock->kind == &kind_unconnected || sock->kind == &kind_datagram) &&
		      !sock->cm.id && !sock->conn;

	if (sock->kind == &kind_tcp)
		tcp_inherit(sock);
	sock->shared_set |= sock->is_set && sock->members;
	sock->special = sock->inherited_set = sock->is_set;
	sock->members = 0;
	LIST_INIT(&sock->watchers);
	sock->tended = false;
	sock->tended_fd = -1;
	sock->cm = (struct cm){ 0 };
	sock->conn = NULL;
	sock->options.conn.route = NULL;
	/* A set goes on serving its ordinary fds. */
	if (!unused && sock->kind != &kind_set && sock->kind != &kind_tcp)
		sock->kind = &kind_inherited;
}

void sock_inherit_all(void)
{
	for (struct sock *sock = sock_first_made(); sock; sock = sock->next_made) {
		atomic_store(&sock->owner.lock.state, LOCK_FREE);
		sock->generation++;
		if (sock->kind && sock->handles)
			inherit(sock);
		else
			recycle(sock);
	}
}
