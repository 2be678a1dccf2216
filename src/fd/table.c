/* The fd table, and the way into and out of a call on a socket. */
#include "fd/table.h"

#include "core/guard.h"
#include "core/os.h"
#include "rdma/merge.h"

#include <fcntl.h>
#include <sys/mman.h>

table_slot table_first_page[TABLE_PAGE];
table_slot *_Atomic table_pages[TABLE_PAGES];
atomic_int table_end;
atomic_uint table_losses;

int table_reserve(int fd)
{
	unsigned int index = (unsigned int)fd / TABLE_PAGE;
	int end = atomic_load(&table_end);

	if (index >= TABLE_PAGES)
		return -EMFILE;
	if (index && !atomic_load(&table_pages[index])) {
		table_slot *page = os_map(TABLE_PAGE * sizeof(*page));
		table_slot *none = NULL;

		if (!page)
			return -ENOMEM;
		if (!atomic_compare_exchange_strong(&table_pages[index], &none, page))
			munmap(page, TABLE_PAGE * sizeof(*page));
	}
	while (end <= fd && !atomic_compare_exchange_weak(&table_end, &end, fd + 1))
		cpu_relax();
	return 0;
}

struct sock *table_swap(int fd, struct sock *sock)
{
	struct sock *old = sock || table_get(fd) ? atomic_exchange(table_slot_of(fd), sock) : NULL;

	if (old)
		atomic_fetch_add(&table_losses, 1);
	return old;
}

int table_find(const struct sock *sock)
{
	for (int fd = 0; fd < atomic_load(&table_end); fd++)
		if (table_get(fd) == sock)
			return fd;
	return -1;
}

void table_forget(struct sock *sock)
{
	for (int fd = 0; fd < atomic_load(&table_end) && sock->handles; fd++) {
		struct sock *expected = sock;

		if (table_get(fd) == sock &&
		    atomic_compare_exchange_strong(table_slot_of(fd), &expected, NULL)) {
			sock->handles--;
			table_losses++;
		}
	}
}

/* A handle is dropped only after it has left its slot, so a slot's sock is alive once locked. */
struct sock *table_acquire(int fd, bool set)
{
	struct sock *sock;

	while ((sock = table_get(fd)) && sock->is_set == set) {
		sock_lock(sock);
		if (table_get(fd) == sock)
			return sock;
		sock_unlock(sock);
	}
	return NULL;
}

struct sock *table_acquire_any(int fd)
{
	struct sock *sock = table_acquire(fd, false);

	return sock ? sock : table_acquire(fd, true);
}

COLD int table_miss(int fd, int error_if_open)
{
	return os_fcntl(fd, F_GETFD, 0) < 0 ? -EBADF : error_if_open;
}

int table_acquire_or_leave(int fd, bool set, struct sock **sock)
{
	int rc;

	*sock = table_acquire(fd, set);
	if (*sock)
		return 0;
	rc = table_miss(fd, set ? -EINVAL : -ENOTSOCK);
	guard_leave();
	return rc;
}

int table_enter(int fd, bool set, struct sock **sock)
{
	if (!guard_enter())
		return -EDEADLK;
	merge_end_run();
	return table_acquire_or_leave(fd, set, sock);
}

int send_enter(int fd, struct sock **sock)
{
	guard_test_cancel();
	if (!guard_enter())
		return -EDEADLK;
	merge_turn_to((struct owner *)table_get(fd));
	return table_acquire_or_leave(fd, false, sock);
}

long sock_leave(struct sock *sock, long result)
{
	sock_unlock(sock);
	guard_leave();
	return result;
}
