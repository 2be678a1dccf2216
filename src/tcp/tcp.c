/* The kind of sock that is a real TCP socket: its fds, its operations and its end. */
#include "tcp/tcp.h"

#include "core/os.h"
#include "epoll/set.h"
#include "fd/calls.h"
#include "fd/table.h"

#include <fcntl.h>

/* The last holder speaks for the connection. */
static void note_end(struct sock *sock)
{
	if (sock->tcp.connected && !share_has_other_holders(sock))
		flow_note_end(&sock->tcp.flow);
}

static void keep_socket_open(struct sock *sock, int fd)
{
	struct tcp *tcp = &sock->tcp;
	struct naps naps = { .deadline = NEVER, .lock = &sock->owner.lock };
	int copy = os_dup_aside(fd);

	if (copy >= 0) {
		tcp->flow.fd = os_private_add(copy);
		tcp->own_fd = true;
		return;
	}
	/* With no fd to spare, all must be settled while the program's is still open. */
	handover_begin(sock, fd, REASON_CLOSED);
	while (tcp->engaged && os_nap(&naps)) {
		if (tcp->engaged)
			lane_note_tcp_news(tcp->lane);
		tcp_update(sock);
	}
	tcp->flow.fd = -1;
}

void tcp_lose_fd(struct sock *sock, int fd)
{
	struct tcp *tcp = &sock->tcp;
	int other;

	set_forget_member_fd(sock, fd);
	if (tcp->flow.fd != fd)
		return;
	other = sock->handles > 1 ? table_find(sock) : -1;
	if (other < 0)
		note_end(sock);
	tcp_unwatch(tcp);
	if (other < 0 && (tcp->engaged ? lane_check_fd(tcp->lane) : tcp->calls))
		keep_socket_open(sock, fd);
	else
		tcp->flow.fd = other;
	if (tcp->engaged && !tcp_watch(sock))
		lane_urge(tcp->lane, URGE_HAND_OVER, REASON_RESOURCES);
}

void tcp_vacate(struct sock *sock, int fd)
{
	struct tcp *tcp = &sock->tcp;

	if (!tcp->own_fd || tcp->flow.fd != fd)
		return;
	tcp_unwatch(tcp);
	tcp->flow.fd = os_private_renumber(fd);
	if (tcp->engaged)
		tcp_watch(sock);
}

int64_t tcp_patience(const struct sock *sock)
{
	const struct flow *flow = &sock->tcp.flow;

	if (!sock->tcp.engaged || !flow->options.borrowed || !flow->options.linger.l_onoff)
		return 0;
	return clock_span((uint32_t)flow->options.linger.l_linger, 0);
}

void tcp_inherit(struct sock *sock)
{
	struct tcp *tcp = &sock->tcp;

	tcp->lane = NULL;
	tcp->flow.entry = NULL;
	tcp->flow.options.borrowed = tcp->flow.mark_lowered = false;
	tcp->engaged = tcp->wants_one_shots = false;
	tcp->was_watched |= !LIST_EMPTY(&sock->watchers);
	tcp->due = NEVER;
	tcp->calls = 0;
	tcp->watched_fd = tcp->wait_fd = -1;
	/* It was made while the fork was under way, and the parent does not know that we have it.
	 */
	if (!tcp->share) {
		tcp->flow.for_good = true;
		if (!tcp->flow.reason || tcp->flow.reason == REASON_SEEKING ||
		    tcp->flow.reason == REASON_SHORT)
			tcp->flow.reason = REASON_FORK;
	}
	sock->in_kernel = !tcp->share || !tcp->connected;
}

HOT static uint32_t poll_tcp(struct sock *sock)
{
	struct tcp *tcp = &sock->tcp;
	uint32_t events;

	if (tcp_poll_quickly(sock))
		return POLLOUT |
		       (lane_unread(tcp->lane) >= (size_t)tcp->flow.low_water ? POLLIN : 0);
	tcp_update_fully(sock);
	events = tcp->engaged ? lane_events(tcp->lane) : flow_events(&tcp->flow);
	tcp->wants_room |= !(events & POLLOUT);
	return events | (tcp->flow.error ? POLLERR : 0);
}

static int wait_fd(const struct sock *sock)
{
	return sock->tcp.wait_fd;
}

static bool arm(struct sock *sock)
{
	return lane_arm(sock->tcp.lane);
}

static bool wake(struct sock *sock)
{
	return lane_wake(sock->tcp.lane);
}

static void on_notice(struct sock *sock, struct notice *notice)
{
	if (sock->tcp.lane)
		lane_on_notice(sock->tcp.lane, notice);
	tcp_update(sock);
}

static bool has_backlog(const struct sock *sock)
{
	return sock->tcp.lane && lane_has_backlog(sock->tcp.lane);
}

static void close_tcp(struct sock *sock)
{
	struct tcp *tcp = &sock->tcp;
	struct lane *lane = tcp->lane;

	note_end(sock);
	if (lane && self_exiting && lane_note_leaving(lane, true)) {
		if (self_is_exiting_thread)
			self_hold_until = NEVER;
		service_schedule(&sock->owner.task, clock_now());
	}
	if (lane && !tcp->engaged)
		lane_urge(lane, URGE_UNLINK, REASON_CLOSED);
	else if (lane && (share_has_other_holders(sock) || lane_is_handing_over(lane)))
		handover_begin(sock, tcp->flow.fd, REASON_CLOSED);
	else if (lane)
		lane_close(lane);
	tcp_update(sock);
	share_release(sock);
}

static bool finished(const struct sock *sock)
{
	return !sock->tcp.lane || (self_exiting && lane_allows_exit(sock->tcp.lane));
}

static void destroy(struct sock *sock)
{
	if (sock->tcp.lane)
		tcp_free_lane(sock);
	tcp_drop_own_fd(&sock->tcp);
	share_forget(sock);
	board_release(&sock->tcp.flow.entry);
}

const struct sock_kind kind_tcp = {
	.poll = poll_tcp,
	.shutdown = tcp_shutdown,
	.post_held = tcp_post_held,
	.wait_fd = wait_fd,
	.arm = arm,
	.wake = wake,
	.on_notice = on_notice,
	.tick = tcp_tick,
	.has_backlog = has_backlog,
	.close = close_tcp,
	.finished = finished,
	.destroy = destroy,
};
