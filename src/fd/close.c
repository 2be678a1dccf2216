/* Closes a socket once its last fd has gone, without losing what was written. */
#include "tcp/tcp.h"
#include "wait/wait.h"

bool sock_await_finished(struct sock *sock, int64_t timeout, bool interruptible)
{
	struct block block = block_on(sock, WATCH_ANY_EVENT, timeout);
	int rc = 0;

	block.restartable &= !interruptible;
	while (!rc || (rc == -EINTR && !interruptible)) {
		sock->kind->poll(sock);
		if (sock_finished(sock))
			break;
		rc = block_wait(&block);
	}
	return rc != -EBADF;
}

/*
 * Delivery needs the peer's device but not its program, so it takes about a round trip. Waiting
 * that long keeps the bytes safe from an _exit or an exec that follows.
 */
static int64_t patience(const struct sock *sock)
{
	const struct linger *linger = &sock->options.linger;

	if (sock->kind == &kind_tcp)
		return tcp_patience(sock);
	if (linger->l_onoff)
		return linger->l_linger < 0 ? INT32_MAX * SECOND : linger->l_linger * SECOND;
	return sock->nonblock ? CLOSE_WAIT_NONBLOCKING : CLOSE_WAIT_BLOCKING;
}

static void close_sock(struct sock *sock)
{
	int64_t wait = patience(sock);
	/* Any handled signal ends the kernel's lingering, and the delivery goes on. */
	bool lingers = sock->kind == &kind_tcp || sock->options.linger.l_onoff;

	sock_retire(sock);
	if (sock->kind->close)
		sock->kind->close(sock);
	if (sock_finished(sock)) {
		sock_free(sock);
		return;
	}
	sock->closed_by = clock_after(clock_now(), MAX(wait, SOCK_LINGER));
	/* In case this thread is cancelled while it waits. */
	service_schedule(&sock->owner.task, clock_after(clock_now(), wait));
	if (sock_await_finished(sock, wait, lingers))
		tend_now(sock);
}

void sock_close_if_unused(struct sock *sock)
{
	if (!sock->handles && !sock->tcp.calls)
		close_sock(sock);
}

void sock_put(struct sock *sock)
{
	if (!sock)
		return;
	sock_lock(sock);
	sock->handles--;
	/* This may be a handler that came just before its thread's call went to sleep. */
	if (!sock->handles && sock->tcp.calls)
		sock_notify(sock, WATCH_RECHECK);
	sock_close_if_unused(sock);
	sock_unlock(sock);
}
