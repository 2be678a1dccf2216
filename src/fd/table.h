/* Which fds are ours. Looking one up takes no lock and leaves errno alone. */
#ifndef SIDELANE_FD_TABLE_H
#define SIDELANE_FD_TABLE_H

#include "core/guard.h"
#include "fd/sock.h"

#include <pthread.h>

#define TABLE_PAGE 1024U
#define TABLE_PAGES 4096U

typedef struct sock *_Atomic table_slot;

/* Most fds are here, and so cost one load. */
extern table_slot table_first_page[TABLE_PAGE];
extern table_slot *_Atomic table_pages[TABLE_PAGES];
/* No fd from here up has ever been ours. */
extern atomic_int table_end;
/* Grows whenever an fd ceases to name its sock. */
extern atomic_uint table_losses;

/* NULL if fd has never had a slot. */
static inline table_slot *table_slot_of(int fd)
{
	unsigned int index = (unsigned int)fd;
	table_slot *page;

	if (index < TABLE_PAGE)
		return &table_first_page[index];
	if (index >= TABLE_PAGE * TABLE_PAGES)
		return NULL;
	page = atomic_load_explicit(&table_pages[index / TABLE_PAGE], memory_order_acquire);
	return page ? &page[index % TABLE_PAGE] : NULL;
}

static inline struct sock *table_read(table_slot *slot)
{
	return slot ? atomic_load_explicit(slot, memory_order_acquire) : NULL;
}

static inline struct sock *table_get(int fd)
{
	return table_read(table_slot_of(fd));
}

static inline bool table_has_socket(int fd)
{
	struct sock *sock = table_get(fd);

	return sock && !sock->is_set;
}

/* A socket whose sends, receives and waits need us. */
static inline bool table_carries(int fd)
{
	struct sock *sock = table_get(fd);

	return sock && sock->state >= STATE_PLAIN;
}

/* Makes sure that table_swap has a slot for fd. */
int table_reserve(int fd);
/* Each slot holds one of its sock's handles, which passes in with sock and out with the result. */
struct sock *table_swap(int fd, struct sock *sock);
/* Any fd that names sock, or -1. */
int table_find(const struct sock *sock);
/* Empties every slot that holds sock. */
void table_forget(struct sock *sock);
/* The set or the socket that fd names, locked, or NULL. */
struct sock *table_acquire(int fd, bool set);
struct sock *table_acquire_any(int fd);

/* Starts a call: enters the guard and locks the sock, or returns the call's error. */
int table_enter(int fd, bool set, struct sock **sock);

static inline int sock_enter(int fd, struct sock **sock)
{
	return table_enter(fd, false, sock);
}

/* The same for a call that is a cancellation point even when it need not wait. */
static inline int io_enter(int fd, struct sock **sock)
{
	guard_test_cancel();
	return sock_enter(fd, sock);
}

/* The second half of table_enter, for a caller that is inside the guard. */
int table_acquire_or_leave(int fd, bool set, struct sock **sock);

/* sock_enter for a send, which may continue a run. */
int send_enter(int fd, struct sock **sock);

/* Ends that call, and returns result. */
long sock_leave(struct sock *sock, long result);
/* EBADF if fd is closed, else the given error. */
int table_miss(int fd, int error_if_open);

/* fds.c */

/* A locked sock for a new fd, or NULL. */
struct sock *sock_new_for(int fd, const struct sock_type *type, const struct sock_kind *kind);
/* Unlocks sock, which may be NULL, and puts it in fd's reserved slot. Hold no other lock. */
void sock_install(int fd, struct sock *sock);
/* The same for an fd that we made, which it closes if sock is NULL. Returns fd or an error. */
int sock_install_own(int fd, struct sock *sock);

#endif
