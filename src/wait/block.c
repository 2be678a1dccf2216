/* The wait inside a blocking call: spin, arm, then sleep. */
#include "core/guard.h"
#include "wait/wait.h"

enum {
	SLOT_SOCKET,
	SLOT_ALSO,
	SLOTS
};

static int sleep_once(const struct block *block)
{
	struct pollfd fds[SLOTS + 2] = { [SLOT_ALSO] = { .fd = block->also_fd, .events = POLLIN } };
	struct interest interest;
	struct waiter waiter;
	int rc;

	waiter_open(&waiter, &interest, 1);
	waiter_watch(&waiter, 0, block->sock, block->events, &fds[SLOT_SOCKET]);
	sock_unlock(block->sock);
	if (block->restartable)
		rc = waiter_sleep_restartably(&waiter, fds, SLOTS);
	else
		rc = waiter_sleep(&waiter, fds, SLOTS, block->deadline, NULL);
	waiter_close(&waiter);
	sock_lock(block->sock);
	return MIN(rc, 0);
}

/* Where it can, it sleeps in the kernel's own recv, which knows all about restarts and closes. */
static int sleep_plainly(const struct block *block)
{
	struct sock *sock = block->sock;
	struct pollfd fds[2] = { { .fd = sock->tcp.flow.fd, .events = (short)block->events } };
	struct interest interest;
	struct waiter waiter;
	/* The kernel's poll knows the low-water mark, but nothing waits for more behind a peek. */
	bool picky = block->events == POLLIN && sock->tcp.short_of_bytes;
	bool blind = picky && flow_events(&sock->tcp.flow) & POLLIN;
	int error = 0;
	int rc = -EBUSY;

	waiter_open(&waiter, &interest, 1);
	waiter_watch_deafly(&waiter, 0, sock, block->events);
	sock_unlock(sock);
	if (blind)
		fds[0].events = POLLRDHUP;
	if (block->restartable && block->events == POLLIN && !picky)
		rc = waiter_peek(&waiter, fds[0].fd);
	if (rc == -EBUSY) {
		guard_hold_signals();
		rc = waiter_sleep(
			&waiter, fds, 1,
			MIN(block->deadline, clock_now() + (blind ? WAIT_SLICE : FD_SLICE)), NULL);
		if (rc == -EINTR && block->restartable && restart_is_due())
			rc = 0;
	} else if (rc < 0 && rc != -EINTR && rc != -EAGAIN) {
		error = rc == -EBADF || rc == -ENOTSOCK || rc == -ENOTCONN ? 0 : -rc;
		rc = 0;
	}
	waiter_close(&waiter);
	sock_lock(sock);
	if (error)
		sock->tcp.flow.error = error;
	return MIN(rc, 0);
}

/* A call whose spins keep paying never sleeps, and only a sleep lets held signals in. */
static int let_signals_in(struct block *block, int64_t now)
{
	int rc;

	block->signals_from = now + SIGNAL_CHECK;
	sock_unlock(block->sock);
	rc = guard_sleep(NULL, 0, now, NULL);
	sock_lock(block->sock);
	return rc == -EINTR && block->restartable && restart_is_due() ? 0 : rc;
}

/* Leaves the lock to a thread that has real work, and never queues behind one while spinning. */
static void spin_once(struct block *block)
{
	sock_unlock(block->sock);
	for (int64_t now; (now = clock_now()) < block->spin_until;) {
		spin_relax(now);
		block->spinning = true;
		if (lock_try(&block->sock->owner.lock))
			return;
	}
	spin_note_result(false);
	block->spinning = false;
	sock_lock(block->sock);
	block->spun = true;
}

int block_wait(struct block *block)
{
	struct sock *sock = block->sock;
	bool plain = sock_is_plain(sock) && block->events != WATCH_ANY_EVENT;
	int rc = 0;

	if (!block->timeout)
		return -EAGAIN;
	if (!block->spin_until) {
		int64_t now = clock_now();

		if (!block->deadline) {
			block->deadline = clock_after(now, block->timeout);
			guard_begin_wait();
		}
		block->spin_until =
			MIN(now + (plain || sock_wait_fd(sock) < 0 ? 0 : spin_begin(now)),
			    block->deadline);
		block->spun = block->spin_until <= now;
	}
	guard.handled = 0;
	if (guard.missed || (!block->spun && guard.holds_signals && guard_sees_handlers &&
			     clock_now() >= block->signals_from))
		rc = let_signals_in(block, clock_now());
	else if (!block->spun && !plain)
		spin_once(block);
	else if (block->deadline != NEVER && clock_now() >= block->deadline)
		rc = -EAGAIN;
	else if (plain)
		rc = sleep_plainly(block);
	else if (sock_arm(sock))
		rc = sleep_once(block);
	/* A call outlives a close, but one that is restarted after a handler finds its fd gone. */
	if (sock->generation != block->generation ||
	    (!rc && guard.handled && sock->tcp.calls && !sock->handles))
		return -EBADF;
	return rc;
}
