/* The wait inside a call on one socket. */
#include "core/os.h"
#include "core/savings.h"
#include "fd/table.h"
#include "wait/wait.h"

struct block {
	struct wait wait;
	struct io *io;
	io_step *step;
	size_t done; /* io's, when this round of waiting began */
	int result;  /* of the last try */
	struct interest interest;
	struct pollfd fds[4]; /* the wait fd, io's other fd, and two for the sleep's own */
};

#define block_of(base) container_of(base, struct block, wait)

static int try_again(struct wait *wait, int64_t now)
{
	struct block *block = block_of(wait);
	struct sock *sock = wait->held;

	(void)now;
	/* A call outlives a close, but one that is restarted after a handler finds its fd gone. */
	if (guard.handled && sock->calls && !sock->handles)
		return -EBADF;
	guard.handled = 0;
	block->result = block->step(sock, block->io);
	return block->result != -EAGAIN || block->io->done != block->done;
}

static bool sleeps_in_kernel(const struct block *block)
{
	return sock_is_plain(block->wait.held) && block->io->also.events;
}

/* Where it can, this sleeps in the kernel's own recv, which knows all about restarts and closes. */
static void watch_kernel(struct block *block, struct sleep *sleep)
{
	const struct io *io = block->io;
	/* The kernel's poll knows the low-water mark, but nothing waits for more behind a peek. */
	bool blind = io->short_of_bytes && (os_events(io->also.fd, POLLIN) & POLLIN);

	sleep_watch_kernel(sleep, 0, block->wait.held, io->events);
	block->fds[0] = (struct pollfd){ io->also.fd, (short)(blind ? POLLRDHUP : io->events), 0 };
	sleep->count = 1;
	sleep->call = block->wait.restartable && io->events == POLLIN && !io->short_of_bytes &&
				      !io->must_look_again
			      ? SLEEP_PEEK
			      : SLEEP_POLL;
	/* ppoll follows an fd's number, which a close may give to another file. */
	sleep->deadline = MIN(sleep->deadline, clock_now() + (blind ? WAIT_SLICE : FD_SLICE));
	if (sleep->call == SLEEP_POLL)
		guard_hold_signals();
}

static void arm(struct wait *wait, struct sleep *sleep)
{
	struct block *block = block_of(wait);
	const struct io *io = block->io;

	sleep->fds = block->fds;
	if (sleeps_in_kernel(block)) {
		watch_kernel(block, sleep);
	} else if (!io->also.events && sleep_may_use_futex(wait->held)) {
		if (wait->held->kind->arm_futex(wait->held, &sleep->futex))
			sleep_watch_futex(sleep, wait->held, io->events);
	} else if (sock_arm(wait->held)) {
		sleep_watch(sleep, 0, wait->held, io->events, &block->fds[0]);
		block->fds[1] = io->also;
		sleep->count = io->also.events ? 2 : 1;
		sleep->call = SLEEP_POLL;
	}
}

static int after_sleep(struct wait *wait, const struct sleep *sleep, int result)
{
	if (result < 0 && (sleep->call != SLEEP_PEEK || result == -EINTR || result == -EAGAIN))
		return result;
	/* The kernel gives a connection's error only once, and the peek has taken it. */
	if (result < 0 && result != -EBADF && result != -ENOTSOCK && result != -ENOTCONN)
		wait->held->type->keep_error(wait->held, -result);
	return try_again(wait, 0);
}

APART static int wait_for(struct sock *sock, struct io *io, io_step *step, int64_t timeout,
			  size_t done_before)
{
	int64_t now = clock_now();
	uint32_t generation = sock->generation;
	struct block block = { .wait = { try_again, arm, after_sleep, clock_after(now, timeout),
					 .held = sock, .interests = &block.interest,
					 .interest_count = 1 },
			       .io = io,
			       .step = step };
	int rc;

	guard_begin_wait();
	guard.handled = 0;
	/* Each round ends when some bytes have moved, and the next may spin again. */
	do {
		int64_t span = sleeps_in_kernel(&block) || sock->wait_fd < 0 ? 0 : spin_begin(now);

		block.done = io->done;
		/* The kernel restarts no call that has a time-out, or that has moved some bytes. */
		block.wait.restartable = timeout == NEVER && io->done == done_before;
		rc = wait_run(&block.wait, span ? now + span : 0);
	} while (rc > 0 && block.result == -EAGAIN && (now = clock_now()) < block.wait.deadline);
	if (sock->generation != generation)
		return -EBADF;
	return rc > 0 ? block.result : rc ? rc : -EAGAIN;
}

int block_until(struct sock *sock, struct io *io, io_step *step, int64_t timeout)
{
	size_t done_before = io->done;
	int rc = step(sock, io);

	return rc == -EAGAIN && timeout ? wait_for(sock, io, step, timeout, done_before) : rc;
}

int io_try(struct sock *sock, struct io *io)
{
	io_step *step = io->events == POLLIN ? sock->kind->receive : sock->kind->send;

	return step ? step(sock, io) : -ENOTCONN;
}

ssize_t io_run(struct sock *sock, struct io *io, io_step *step)
{
	int64_t timeout = io->events == POLLIN ? sock->recv_timeout : sock->send_timeout;
	int rc = block_until(sock, io, step, io_may_block(sock, io->flags) ? timeout : 0);

	return io->done ? (ssize_t)io->done : rc;
}

void io_note_datagram(struct io *io, size_t size, size_t room)
{
	if (size > room)
		io->result_flags |= MSG_TRUNC;
	io->done = io->flags & MSG_TRUNC ? size : MIN(size, room);
	savings_add(io->done);
}

ssize_t io_leave_send(struct sock *sock, const struct io *io, ssize_t result)
{
	sock_leave(sock, 0);
	if (result < 0)
		self_await_exit();
	if (result == -EPIPE && !(io->flags & MSG_NOSIGNAL) && !self_exiting)
		raise(SIGPIPE);
	return result;
}

static int check_finished(struct sock *sock, struct io *io)
{
	(void)io;
	sock->kind->poll(sock);
	return sock_finished(sock) ? 0 : -EAGAIN;
}

static int await_finished(struct sock *sock, int64_t deadline)
{
	return block_until(sock, &(struct io){ .events = WATCH_ANY_EVENT }, check_finished,
			   clock_left(deadline));
}

bool block_until_finished(struct sock *sock, int64_t deadline)
{
	int rc;

	while ((rc = await_finished(sock, deadline)) == -EINTR)
		continue;
	return rc != -EBADF;
}

void block_linger(struct sock *sock, int64_t timeout, bool interruptible)
{
	int64_t deadline;

	if (sock->kind->end)
		sock->kind->end(sock);
	if (sock_may_be_freed(sock)) {
		sock_free(sock);
		return;
	}
	deadline = clock_now() + MIN(timeout, INT32_MAX * SECOND);
	sock->closed_by = MAX(deadline, clock_now() + SOCK_LINGER);
	/* In case this thread is cancelled while it waits. */
	service_schedule(&sock->owner.task, deadline);
	/* Any handled signal ends the kernel's lingering, and the delivery goes on. */
	if (interruptible ? await_finished(sock, deadline) != -EBADF
			  : block_until_finished(sock, deadline))
		background_now(sock);
}
