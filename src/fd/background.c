/* What the service thread does for a socket: events, timers, backlogs and lingering. */
#include "core/os.h"
#include "fd/sock.h"

static bool has_work(const struct sock *sock)
{
	if (sock->closed_by)
		return !sock_finished(sock);
	return sock->kind->has_backlog && sock->kind->has_backlog(sock);
}

COLD void background_soon(struct sock *sock)
{
	if (sock->in_background)
		return;
	sock->in_background = true;
	service_schedule(&sock->owner.task, clock_now() + BACKLOG_DELAY);
}

void sock_publish(struct sock *sock, uint32_t *edges, bool backlog)
{
	if (*edges)
		sock_notify(sock, *edges);
	*edges = 0;
	if (backlog && !sock->in_background)
		background_soon(sock);
}

static void watch_wait_fd(struct sock *sock, int fd)
{
	if (fd == sock->background_fd)
		return;
	if (sock->background_fd >= 0)
		service_unwatch(sock->background_fd);
	sock->background_fd = fd >= 0 && !service_watch(&sock->owner.task, fd, EPOLLIN) ? fd : -1;
}

void background_now(struct sock *sock)
{
	int fd;

	sock->in_background = true;
	if (has_work(sock) && !sock_arm(sock))
		sock->kind->poll(sock);
	if (sock->closed_by && sock_may_be_freed(sock)) {
		sock_free(sock);
		return;
	}
	fd = has_work(sock) ? sock->wait_fd : -1;
	watch_wait_fd(sock, fd);
	sock->in_background = sock->background_fd >= 0;
	if (fd != sock->background_fd)
		background_soon(sock);
	if (sock->closed_by)
		service_schedule(&sock->owner.task, sock->closed_by);
}

static void tick(struct sock *sock)
{
	if (sock->kind->tick)
		service_schedule(&sock->owner.task, sock->kind->tick(sock, clock_now()));
	/* Only this thread may cut lingering short, since it builds links without the lock. */
	if (sock->closed_by && clock_now() >= sock->closed_by)
		sock_free(sock);
	else
		background_now(sock);
}

static void run_task(struct task *task, bool readable)
{
	struct sock *sock = container_of(task, struct sock, owner.task);

	sock_lock(sock);
	if (sock->kind && sock->kind->tick) {
		sock->in_background = true;
		/* An epoll set may be readable only by that wake-up, so tell it first. */
		if (readable) {
			sock_notify(sock, WATCH_RECHECK);
			sock_take_wakeup(sock);
		}
		sock->kind->poll(sock);
	}
	if (sock->kind)
		tick(sock);
	/* Last, since the sock may be closed and used anew while it is unlocked. */
	if (sock->kind && sock->kind->grow)
		sock->kind->grow(sock);
	sock_unlock(sock);
}

static void deliver(struct owner *owner, struct notice *notice)
{
	struct sock *sock = container_of(owner, struct sock, owner);

	sock_lock(sock);
	if (sock->kind && sock->kind->on_notice) {
		sock->kind->on_notice(sock, notice);
		tick(sock);
	}
	sock_unlock(sock);
}

static void post_held(struct owner *owner)
{
	struct sock *sock = container_of(owner, struct sock, owner);

	if (sock->kind && sock->kind->post_held)
		sock->kind->post_held(sock);
}

static void run_news(struct task *task, bool readable)
{
	struct sock *sock = container_of(task, struct sock, news);

	(void)readable;
	sock_lock(sock);
	if (sock->kind)
		sock->kind->on_news(sock);
	sock_unlock(sock);
	run_task(&sock->owner.task, false);
}

void background_init(struct sock *sock)
{
	sock->owner =
		(struct owner){ .task.run = run_task, .deliver = deliver, .post_held = post_held };
	sock->news.run = run_news;
}
