/* What the service thread does for a socket: CM events, timers, backlogs and lingering. */
#include "core/clock.h"
#include "fd/sock.h"

static bool needs_tending(const struct sock *sock)
{
	if (sock->closed_by)
		return !sock_finished(sock);
	return sock->kind->has_backlog && sock->kind->has_backlog(sock);
}

COLD void tend_soon(struct sock *sock)
{
	if (sock->tended)
		return;
	sock->tended = true;
	service_schedule(&sock->owner.task, clock_now() + BACKLOG_DELAY);
}

void sock_publish(struct sock *sock, uint32_t *edges, bool backlog)
{
	if (*edges)
		sock_notify(sock, *edges);
	*edges = 0;
	if (backlog && !sock->tended)
		tend_soon(sock);
}

static void watch_wait_fd(struct sock *sock, int fd)
{
	if (fd == sock->tended_fd)
		return;
	if (sock->tended_fd >= 0)
		service_unwatch(sock->tended_fd);
	sock->tended_fd = fd >= 0 && !service_watch(&sock->owner.task, fd) ? fd : -1;
}

void tend_now(struct sock *sock)
{
	int fd;

	sock->tended = true;
	if (needs_tending(sock) && !sock_arm(sock))
		sock->kind->poll(sock);
	if (sock->closed_by && sock_finished(sock)) {
		sock_free(sock);
		return;
	}
	fd = needs_tending(sock) ? sock_wait_fd(sock) : -1;
	watch_wait_fd(sock, fd);
	sock->tended = sock->tended_fd >= 0;
	if (fd != sock->tended_fd)
		tend_soon(sock);
	if (sock->closed_by)
		service_schedule(&sock->owner.task, sock->closed_by);
}

static void tick(struct sock *sock)
{
	if (sock->kind->tick)
		service_schedule(&sock->owner.task, sock->kind->tick(sock, clock_now()));
	/* Only this thread may cut lingering short, since it works on some sockets unlocked. */
	if (sock->closed_by && clock_now() >= sock->closed_by)
		sock_free(sock);
	else
		tend_now(sock);
}

void tend_task(struct task *task, bool readable)
{
	struct sock *sock = container_of(task, struct sock, owner.task);

	sock_lock(sock);
	if (sock->kind && sock->kind->tick) {
		sock->tended = true;
		if (readable)
			sock_take_wakeup(sock);
		sock->kind->poll(sock);
	}
	if (sock->kind)
		tick(sock);
	sock_unlock(sock);
}

void tend_notice(struct owner *owner, struct notice *notice)
{
	struct sock *sock = container_of(owner, struct sock, owner);

	sock_lock(sock);
	if (sock->kind && sock->kind->on_notice) {
		sock->kind->on_notice(sock, notice);
		tick(sock);
	}
	sock_unlock(sock);
}

void tend_held(struct owner *owner)
{
	struct sock *sock = container_of(owner, struct sock, owner);

	if (sock->kind && sock->kind->post_held)
		sock->kind->post_held(sock);
}

/* A lane needs no telling: its ids get events of their own. */
void tend_removal(void)
{
	for (struct sock *sock = sock_first_made(); sock; sock = sock->next_made) {
		if (sock->is_set)
			continue;
		sock_lock(sock);
		if (sock->kind && sock->kind->shed)
			sock->kind->shed(sock);
		sock_unlock(sock);
	}
	kit_drop_spares();
}
