/* The operations of a real TCP socket that concern its fds, its waits and its end. */
#include "tcp/tcp.h"

#include "core/os.h"
#include "epoll/epoll.h"
#include "wait/block.h"

/* The last holder speaks for the connection. */
static void note_end(struct tcp *tcp)
{
	if (tcp->sock.state != STATE_NEW && !share_has_other_holders(tcp))
		flow_note_end(&tcp->flow);
	usage_flush();
}

static void on_news(struct sock *sock)
{
	struct tcp *tcp = tcp_of(sock);

	if (tcp_is_engaged(tcp))
		lane_note_tcp_news(tcp->lane);
}

static void keep_socket_open(struct tcp *tcp, int fd)
{
	struct naps naps = { .deadline = NEVER, .lock = &tcp->sock.owner.lock };
	int copy = os_dup_aside(fd);

	if (copy >= 0) {
		tcp->flow.fd = os_private_add(copy);
		tcp->own_fd = true;
		return;
	}
	/* With no fd to spare, all must be settled while the program's is still open. */
	handover_begin(tcp, fd, REASON_CLOSED);
	while (tcp_is_engaged(tcp) && os_nap(&naps)) {
		on_news(&tcp->sock);
		tcp_update(tcp);
	}
	tcp->flow.fd = -1;
}

static void end_tcp(struct sock *sock);

static void lose_fd(struct sock *sock, int fd)
{
	struct tcp *tcp = tcp_of(sock);
	bool closes = sock->handles == 1 && !sock->calls;
	int other;

	/* A fast path for short connections, as is the one in linger. */
	if (closes && !tcp->lane && LIST_EMPTY(&sock->watchers) && tcp->flow.fd == fd) {
		note_end(tcp);
		tcp->flow.fd = -1;
		return;
	}
	tcp->is_announced = false;
	/* A child that waits on our set must put back the registrations that we took from the
	 * kernel. */
	if (closes && tcp_is_engaged(tcp) && !LIST_EMPTY(&sock->watchers))
		tcp->flow.will->left_sets = true;
	epoll_forget_fd(sock, fd);
	if (tcp->flow.fd != fd)
		return;
	other = sock->handles > 1 ? table_find(sock) : -1;
	if (other < 0)
		note_end(tcp);
	/* A lane in shared memory ends at once, as a rule, and then needs no fd of its own. */
	if (closes && lane_as_local(tcp->lane))
		end_tcp(sock);
	tcp_unwatch(tcp);
	if (other < 0 && (tcp_is_engaged(tcp) ? lane_check_fd(tcp->lane) : sock->calls))
		keep_socket_open(tcp, fd);
	else
		tcp->flow.fd = other;
	if (!tcp_watch(tcp))
		lane_request_return(tcp->lane, RETURN_HAND_OVER, REASON_RESOURCES);
}

static void lose_stale_fd(struct sock *sock, int fd)
{
	struct tcp *tcp = tcp_of(sock);

	epoll_forget_fd(sock, fd);
	if (tcp->flow.fd == fd) {
		tcp_unwatch(tcp);
		tcp->flow.fd = sock->handles > 1 ? table_find(sock) : -1;
		on_news(sock);
	}
	/* Without an fd we could not ask another process to return its lane, and have no need to.
	 */
	if (tcp->lane || tcp->flow.fd >= 0)
		handover_begin(
			tcp, tcp->flow.fd,
			flow_detail(&tcp->flow, REASON_UNSEEN, "it was closed without libc"));
}

static void vacate(struct sock *sock, int fd)
{
	struct tcp *tcp = tcp_of(sock);

	if (!tcp->own_fd || tcp->flow.fd != fd)
		return;
	tcp_unwatch(tcp);
	tcp->flow.fd = os_private_renumber(fd);
	tcp_watch(tcp);
}

/* The kernel would linger for the program, but the lane has borrowed that option. */
static void linger(struct sock *sock)
{
	struct tcp *tcp = tcp_of(sock);
	const struct flow_options *options = &tcp->flow.options;
	bool lingers = tcp_is_engaged(tcp) && options->borrowed && options->linger.l_onoff;

	if (!tcp->lane && tcp->flow.for_good) {
		share_release(tcp);
		sock_free(sock);
		return;
	}
	block_linger(sock, lingers ? clock_span((uint32_t)options->linger.l_linger, 0) : 0, true);
}

static void inherit(struct sock *sock, unsigned int forks)
{
	struct tcp *tcp = tcp_of(sock);

	/* A lane that has made no attempt was only glancing. */
	share_inherit(tcp, forks,
		      (tcp->lane && tcp->flow.attempts) || sock->calls ||
			      !LIST_EMPTY(&sock->watchers));
	tcp->lane = NULL;
	tcp->flow.entry = NULL;
	tcp->flow.options.borrowed = false;
	tcp->flow.lanes_mark = 0;
	tcp->wants_one_shots = tcp->is_announced = false;
	tcp->due = NEVER;
	tcp->watched_fd = -1;
	if (sock->state == STATE_ENGAGED) {
		sock->state = STATE_PLAIN;
		tcp->shares_error = true;
	}
}

static bool resume_waits(struct sock *sock)
{
	struct tcp *tcp = tcp_of(sock);

	tcp_begin_wait(sock, 0);
	return tcp->flow.will->left_sets;
}

HOT static uint32_t poll_tcp(struct sock *sock)
{
	struct tcp *tcp = tcp_of(sock);
	uint32_t events;

	if (tcp_poll_quickly(tcp)) {
		size_t unread = lane_unread(tcp->lane);

		tcp->shown.bytes = tcp->bytes_read + unread;
		return POLLOUT | (unread >= (size_t)tcp->flow.low_water ? POLLIN : 0);
	}
	tcp_update_fully(tcp);
	events = tcp_is_engaged(tcp) ? lane_events(tcp->lane) : flow_events(&tcp->flow);
	if (tcp_is_engaged(tcp) && (events & POLLIN) && !LIST_EMPTY(&sock->watchers) &&
	    tcp_show_arrivals(tcp))
		sock_notify(sock, POLLIN);
	tcp->shown.full |= !(events & POLLOUT);
	return events | (tcp->flow.error ? POLLERR : 0);
}

static bool arm(struct sock *sock)
{
	return lane_arm(tcp_of(sock)->lane);
}

static bool wake(struct sock *sock)
{
	return remote_wake(lane_as_remote(tcp_of(sock)->lane));
}

static struct doorbell *doorbell(const struct sock *sock)
{
	return local_doorbell(lane_as_local(tcp_of(sock)->lane));
}

static bool arm_futex(struct sock *sock, struct futex_wait *wait)
{
	return local_arm_futex(lane_as_local(tcp_of(sock)->lane), wait);
}

static void on_notice(struct sock *sock, struct notice *notice)
{
	struct tcp *tcp = tcp_of(sock);

	if (lane_as_remote(tcp->lane))
		remote_on_notice(lane_as_remote(tcp->lane), notice);
	tcp_update(tcp);
}

static void grow(struct sock *sock)
{
	if (lane_as_remote(tcp_of(sock)->lane))
		remote_grow(lane_as_remote(tcp_of(sock)->lane));
}

static bool has_backlog(const struct sock *sock)
{
	const struct tcp *tcp = tcp_of(sock);

	return lane_as_remote(tcp->lane) && remote_has_backlog(lane_as_remote(tcp->lane));
}

/* Bytes that have arrived make the close a reset, even if no call has yet looked for them. */
static void close_lane(struct lane *lane)
{
	lane_progress(lane);
	lane_close(lane);
}

static void end_tcp(struct sock *sock)
{
	struct tcp *tcp = tcp_of(sock);
	struct lane *lane = tcp->lane;

	note_end(tcp);
	share_release(tcp);
	if (lane && self_exiting && lane_note_leaving(lane, true)) {
		if (self_is_exiting_thread)
			self_hold_until = NEVER;
		service_schedule(&sock->owner.task, clock_now());
	}
	if (lane && !tcp_is_engaged(tcp))
		lane_request_return(lane, RETURN_UNLINK, REASON_CLOSED);
	else if (lane && (share_has_other_holders(tcp) || lane_is_handing_over(lane)))
		handover_begin(tcp, tcp->flow.fd, REASON_CLOSED);
	else if (lane)
		close_lane(lane);
	tcp_update(tcp);
}

static bool finished(const struct sock *sock)
{
	const struct tcp *tcp = tcp_of(sock);

	return !tcp->lane || (self_exiting && lane_allows_exit(tcp->lane));
}

static void destroy(struct sock *sock)
{
	struct tcp *tcp = tcp_of(sock);

	if (tcp->lane)
		tcp_free_lane(tcp);
	tcp_drop_own_fd(tcp);
	share_close(tcp);
	if (tcp->flow.attempts)
		service_cancel(&sock->owner.task);
	board_release(&tcp->flow.entry);
}

static void keep_error(struct sock *sock, int error)
{
	tcp_of(sock)->flow.error = error;
}

static void end_wait(struct sock *sock)
{
	tcp_update(tcp_of(sock));
}

static PER_PROCESS struct sock *free_list;
const struct sock_type tcp_type = {
	.size = sizeof(struct tcp),
	.free_list = &free_list,
	.transfer = tcp_transfer,
	.set_option = tcp_set_option,
	.get_option = tcp_get_option,
	.ioctl = tcp_ioctl,
	.keep_error = keep_error,
	.close = linger,
	.begin_wait = tcp_begin_wait,
	.end_wait = end_wait,
	.set_nonblock = tcp_set_nonblock,
	.lose_fd = lose_fd,
	.lose_stale_fd = lose_stale_fd,
	.vacate = vacate,
	.inherit = inherit,
	.resume_waits = resume_waits,
	.destroy = destroy,
};

const struct sock_kind tcp_kind = {
	.is_stream = true,
	.poll = poll_tcp,
	.send = tcp_send,
	.receive = tcp_receive,
	.send_quickly = tcp_send_quickly,
	.receive_quickly = tcp_receive_quickly,
	.transfer_plainly = tcp_transfer_plainly,
	.post_held = tcp_post_held,
	.shutdown = tcp_shutdown,
	.arm = arm,
	.wake = wake,
	.doorbell = doorbell,
	.arm_futex = arm_futex,
	.on_news = on_news,
	.on_notice = on_notice,
	.tick = tcp_tick,
	.grow = grow,
	.has_backlog = has_backlog,
	.end = end_tcp,
	.finished = finished,
};
