/*
 * Lets a poll of many sockets cost little for those that have long been idle. They are left armed
 * in a set that the thread keeps for itself, and the poll has that set's fd in their place.
 */
#include "epoll/set.h"
#include "fd/table.h"
#include "wait/wait.h"

#include <stdlib.h>

/* Fewer sockets than this are not worth a set's two fds. */
#define WORTHWHILE 16

/* What an fd named, and was asked for, when its item was made. */
struct known {
	const struct sock *sock; /* NULL without an item */
	struct item *item;
	short events;
};

static THREAD_LOCAL struct {
	struct set *set;
	uint32_t generation; /* of set, which a fork frees */
	struct known *by_fd;
	unsigned int room;
	int64_t adopt_at;
	/* The last sifting, which holds until its input, by_fd or the fd table changes. */
	struct pollfd *seen;
	uint32_t *places;  /* in the same allocation */
	nfds_t seen_count; /* 0 if it no longer holds */
	nfds_t seen_room;
	nfds_t active_count;
	unsigned int losses;
} quiet;

static pthread_once_t key_once = PTHREAD_ONCE_INIT;
static pthread_key_t key;
static bool has_key;

static void forget_all(void)
{
	free(quiet.by_fd);
	free(quiet.seen);
	memset(&quiet, 0, sizeof(quiet));
}

/* False if this thread has none. */
static bool lock_set(void)
{
	if (!quiet.set)
		return false;
	sock_lock(&quiet.set->sock);
	if (quiet.set->sock.generation == quiet.generation)
		return true;
	sock_unlock(&quiet.set->sock);
	forget_all();
	return false;
}

static void drop_set(void)
{
	if (!lock_set())
		return;
	sock_free(&quiet.set->sock);
	sock_unlock(&quiet.set->sock);
	forget_all();
}

static void on_thread_end(void *unused)
{
	(void)unused;
	if (self_restricted || !guard_enter())
		return;
	drop_set();
	guard_leave();
}

static void make_key(void)
{
	has_key = !pthread_key_create(&key, on_thread_end);
}

static bool make_set(void)
{
	pthread_once(&key_once, make_key);
	quiet.set = has_key && !pthread_setspecific(key, &key) ? set_new_hidden() : NULL;
	if (quiet.set)
		quiet.generation = quiet.set->sock.generation;
	return quiet.set;
}

static void forget(struct item *item)
{
	quiet.by_fd[item->event.data.fd] = (struct known){ 0 };
	quiet.seen_count = 0;
	item_free(item);
}

static void forget_hot(void)
{
	struct item *item;

	while ((item = set_first_hot(quiet.set)))
		forget(item);
}

static bool sift_as_before(struct pollfd *fds, nfds_t count, struct active *active)
{
	if (!quiet.seen || count != quiet.seen_count || quiet.losses != atomic_load(&table_losses))
		return false;
	for (nfds_t i = 0; i < quiet.active_count; i++) {
		fds[quiet.places[i]].revents = 0;
		active->places[i] = quiet.places[i];
		active->fds[i] = fds[quiet.places[i]];
	}
	active->count = quiet.active_count;
	return !memcmp(fds, quiet.seen, count * sizeof(*fds));
}

static void remember(const struct pollfd *fds, nfds_t count, const struct active *active)
{
	if (count > quiet.seen_room) {
		free(quiet.seen);
		quiet.seen = reallocarray(NULL, count, sizeof(*quiet.seen) + sizeof(*quiet.places));
		quiet.seen_room = quiet.seen ? count : 0;
	}
	quiet.seen_count = quiet.seen ? count : 0;
	if (!quiet.seen)
		return;
	quiet.places = (uint32_t *)(quiet.seen + count);
	quiet.active_count = active->count;
	copy_bytes(quiet.seen, fds, count * sizeof(*fds));
	memcpy(quiet.places, active->places, active->count * sizeof(*active->places));
}

static bool is_quiet(const struct pollfd *entry)
{
	unsigned int fd = (unsigned int)entry->fd;

	return fd < quiet.room && quiet.by_fd[fd].sock && quiet.by_fd[fd].events == entry->events &&
	       quiet.by_fd[fd].sock == table_get(entry->fd);
}

static void sift_anew(struct pollfd *fds, nfds_t count, struct active *active)
{
	quiet.losses = atomic_load(&table_losses);
	active->count = 0;
	for (nfds_t i = 0; i < count; i++) {
		fds[i].revents = 0;
		if (is_quiet(&fds[i]))
			continue;
		active->places[active->count] = (uint32_t)i;
		active->fds[active->count++] = fds[i];
	}
	if (quiet.set)
		remember(fds, count, active);
}

void quiet_sift(struct pollfd *fds, nfds_t count, struct active *active)
{
	int inner = -1;

	if (lock_set()) {
		forget_hot();
		inner = quiet.set->inner;
		sock_unlock(&quiet.set->sock);
	}
	/* The program has taken the set's fd, and there was no other number for it. */
	if (inner < 0)
		drop_set();
	if (!sift_as_before(fds, count, active))
		sift_anew(fds, count, active);
	active->quiet_fd = active->count < count ? inner : -1;
}

void quiet_take_news(void)
{
	if (!lock_set())
		return;
	set_wake_members(quiet.set);
	sock_unlock(&quiet.set->sock);
}

static bool make_room(void)
{
	unsigned int room = (unsigned int)atomic_load(&table_end);
	struct known *by_fd;

	if (room <= quiet.room)
		return true;
	by_fd = reallocarray(quiet.by_fd, room, sizeof(*by_fd));
	if (!by_fd)
		return false;
	memset(by_fd + quiet.room, 0, (room - quiet.room) * sizeof(*by_fd));
	quiet.by_fd = by_fd;
	quiet.room = room;
	return true;
}

static void adopt(const struct pollfd *entry)
{
	struct epoll_event event = { .events = (uint16_t)entry->events, .data.fd = entry->fd };
	struct known *known = &quiet.by_fd[entry->fd];
	struct sock *sock;

	if (known->item)
		forget(known->item);
	sock = table_acquire(entry->fd, false);
	if (!sock)
		return;
	known->item = sock->was_ready || sock_is_plain(sock) ? NULL
							     : item_new(quiet.set, sock, entry->fd);
	if (known->item) {
		known->item->event = event;
		item_move(known->item, ITEM_OURS);
	}
	known->sock = known->item ? sock : NULL;
	known->events = entry->events;
	sock->was_ready = false;
	sock_unlock(sock);
}

/* A plain socket is the kernel's to poll, and costs no more than it always has. */
static bool has_many_of_ours(const struct active *active)
{
	int found = 0;

	for (nfds_t i = 0; i < active->count && found < WORTHWHILE; i++) {
		struct sock *sock = table_acquire(active->fds[i].fd, false);

		if (sock) {
			found += !sock_is_plain(sock);
			sock_unlock(sock);
		}
	}
	return found == WORTHWHILE;
}

void quiet_adopt(const struct active *active)
{
	int64_t now = clock_coarse();

	/* A socket is idle if it has reported nothing from one adoption to the next. */
	if (now < quiet.adopt_at)
		return;
	quiet.adopt_at = now + POLL_IDLE_SPAN;
	if (!has_many_of_ours(active) || !(lock_set() || make_set()))
		return;
	for (nfds_t i = 0; i < active->count; i++)
		if (table_carries(active->fds[i].fd) && make_room())
			adopt(&active->fds[i]);
	quiet.seen_count = 0;
	set_settle(quiet.set);
	sock_unlock(&quiet.set->sock);
}
