/* Puts a thread to sleep on sockets and fds, and wakes it. */
#include "wait/wait.h"

#include "core/guard.h"
#include "core/os.h"
#include "core/unwind.h"
#include "tcp/tcp.h"

#define SPARE_BELLS 64

/* Each holds a bell's fd plus one, or 0. */
static PER_PROCESS atomic_int spare_bells[SPARE_BELLS];
static PER_PROCESS atomic_bool withholding;

static int take_bell(void)
{
	for (size_t i = 0; i < SPARE_BELLS; i++) {
		int held = atomic_load(&spare_bells[i]) ? atomic_exchange(&spare_bells[i], 0) : 0;

		if (held)
			return held - 1;
	}
	return atomic_load(&withholding) ? -1 : os_bell_open();
}

static void return_bell(int bell)
{
	for (size_t i = 0; i < SPARE_BELLS && !atomic_load(&withholding); i++) {
		int empty = 0;

		if (atomic_compare_exchange_strong(&spare_bells[i], &empty, bell + 1))
			return;
	}
	os_private_close(bell);
}

void wait_withhold_bells(bool on)
{
	atomic_store(&withholding, on);
	for (size_t i = 0; on && i < SPARE_BELLS; i++)
		os_private_close(atomic_exchange(&spare_bells[i], 0) - 1);
}

void waiter_open(struct waiter *waiter, struct interest *interests, size_t count)
{
	waiter->hears = false;
	waiter->bell = -1;
	atomic_init(&waiter->rung, false);
	waiter->interests = interests;
	waiter->count = count;
	waiter->forks = self_forks;
	for (size_t i = 0; i < count; i++)
		interests[i].watcher.sock = NULL;
}

static void ring(struct watcher *watcher, uint32_t events)
{
	struct waiter *waiter = container_of(watcher, struct interest, watcher)->waiter;

	(void)events;
	if (!watcher->deaf && !atomic_exchange(&waiter->rung, true) && waiter->bell >= 0)
		os_bell_ring(waiter->bell);
}

void waiter_watch(struct waiter *waiter, size_t index, struct sock *sock, uint32_t mask,
		  struct pollfd *slot)
{
	struct interest *interest = &waiter->interests[index];

	if (!waiter->hears)
		waiter->bell = take_bell();
	waiter->hears = true;
	*slot = (struct pollfd){ .fd = sock_wait_fd(sock), .events = POLLIN };
	*interest = (struct interest){ .watcher = { .mask = mask, .notify = ring },
				       .waiter = waiter,
				       .wait_fd = slot };
	sock_watch(sock, &interest->watcher);
}

void waiter_watch_deafly(struct waiter *waiter, size_t index, struct sock *sock, uint32_t mask)
{
	struct interest *interest = &waiter->interests[index];

	*interest = (struct interest){ .watcher = { .deaf = true, .mask = mask, .notify = ring },
				       .waiter = waiter };
	sock_watch(sock, &interest->watcher);
}

void waiter_close(struct waiter *waiter)
{
	/* Its bell and its places in the lists were the parent's. */
	if (waiter->forks != self_forks)
		return;
	for (size_t i = 0; i < waiter->count; i++) {
		struct interest *interest = &waiter->interests[i];
		struct sock *sock = interest->watcher.sock;

		if (!sock)
			continue;
		sock_lock(sock);
		if (interest->watcher.linked) {
			sock_unwatch(&interest->watcher);
			/* A move may have been waiting for this sleeper to leave the kernel. */
			if (interest->watcher.deaf)
				tcp_update(sock);
			else if (interest->wait_fd->revents)
				sock_wake(sock);
		}
		sock_unlock(sock);
	}
	if (waiter->bell < 0)
		return;
	/* Ringing needs a socket's lock, so any ring is complete by now. */
	if (atomic_load(&waiter->rung))
		os_bell_clear(waiter->bell);
	return_bell(waiter->bell);
}

int wait_in_kernel(struct pollfd *fds, nfds_t count, int64_t deadline, const sigset_t *mask)
{
	int64_t start = clock_now();
	int rc = guard_poll(fds, count, deadline, mask);

	spin_note_sleep(clock_now() - start);
	return rc;
}

static void abandon(void *waiter)
{
	if (!guard_enter())
		return;
	waiter_close(waiter);
	guard_leave();
}

int waiter_peek(struct waiter *waiter, int fd)
{
	struct unwind unwind;
	int rc;

	unwind_push(&unwind, abandon, waiter);
	rc = guard_peek(fd);
	unwind_pop(&unwind);
	return rc;
}

int waiter_sleep(struct waiter *waiter, struct pollfd *fds, nfds_t count, int64_t deadline,
		 const sigset_t *mask)
{
	struct unwind unwind;
	int rc;

	fds[count] = (struct pollfd){ .fd = waiter->bell, .events = POLLIN };
	unwind_push(&unwind, abandon, waiter);
	if (!waiter->hears)
		rc = guard_sleep_once(fds, count, deadline, mask);
	else
		rc = waiter->bell < 0 ? -EINVAL : wait_in_kernel(fds, count + 1, deadline, mask);
	/* There is no bell, or it makes one more entry than the fd limit allows. */
	if (rc == -EINVAL && waiter->hears)
		rc = wait_in_kernel(fds, count, MIN(deadline, clock_now() + WAIT_SLICE), mask);
	unwind_pop(&unwind);
	return rc;
}
