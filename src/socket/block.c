/* The wait inside a blocking call: spin, arm, then sleep. */
#include "socket/wait.h"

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

/* Leaves the lock to a thread that has real work, and never queues behind one while spinning. */
static void spin_once(struct block *block)
{
	sock_unlock(block->sock);
	while (clock_now() < block->spin_until) {
		cpu_relax();
		if (!pthread_mutex_trylock(&block->sock->lock))
			return;
	}
	sock_lock(block->sock);
	block->spun = true;
}

int block_wait(struct block *block)
{
	struct sock *sock = block->sock;
	int rc = 0;

	if (!block->timeout)
		return -EAGAIN;
	if (!block->spin_until) {
		int64_t now = clock_now();

		if (!block->deadline)
			block->deadline = clock_after(now, block->timeout);
		block->spin_until = MIN(now + wait_spin_span(), block->deadline);
		block->spun = sock_wait_fd(sock) < 0;
	}
	if (!block->spun)
		spin_once(block);
	else if (block->deadline != NEVER && clock_now() >= block->deadline)
		rc = -EAGAIN;
	else if (sock_arm(sock))
		rc = sleep_once(block);
	return sock->generation == block->generation ? rc : -EBADF;
}
