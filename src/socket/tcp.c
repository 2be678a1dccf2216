/* The kind of sock that is a real TCP socket: starts its lanes, and follows them. */
#include "socket/tcp.h"

#include "core/guard.h"
#include "core/os.h"
#include "socket/calls.h"
#include "socket/set.h"
#include "socket/table.h"

#include <fcntl.h>

/* A nudge from another process does not work on a full socket. */
#define SHARED_CHECK (100 * MILLISECOND)
/* How long exit waits for a peer's record, once all of ours is in the kernel. */
#define LAST_WAIT SECOND

#define UNSEEN_CHECK (500 * MILLISECOND)

atomic_uint tcp_engagements;
static atomic_bool waits_unseen; /* it has happened in this process */

static void unwatch_socket(struct tcp *tcp)
{
	if (tcp->watched_fd >= 0)
		service_unwatch(tcp->watched_fd);
	tcp->watched_fd = -1;
}

static bool watch_socket(struct sock *sock)
{
	struct tcp *tcp = &sock->tcp;

	unwatch_socket(tcp);
	if (!service_watch_edges(&sock->tcp_task, tcp->flow.fd))
		tcp->watched_fd = tcp->flow.fd;
	return tcp->watched_fd >= 0;
}

/* Only a lane that has yet to touch the stream is ever refused, so giving up is enough. */
static void engage(struct sock *sock)
{
	struct tcp *tcp = &sock->tcp;

	if (!share_engage(sock)) {
		flow_give_up(&tcp->flow, CAUSE_FORK);
		lane_urge(tcp->lane, URGE_UNLINK, CAUSE_FORK);
		return;
	}
	tcp->engaged = true;
	tcp->lane->engaged = true;
	tcp->lane->tcp_news = true;
	/* The kernel may have had an edge for whatever is unread. */
	tcp->bytes_shown = tcp->bytes_read;
	tcp->ends_shown = 0;
	atomic_fetch_add(&tcp_engagements, 1);
	if (!watch_socket(sock) || set_take_over(sock))
		lane_urge(tcp->lane, URGE_UNLINK, CAUSE_RESOURCES);
}

static void disengage(struct sock *sock)
{
	struct tcp *tcp = &sock->tcp;

	tcp->engaged = false;
	tcp->lane->engaged = false;
	tcp->wants_one_shots = false;
	unwatch_socket(tcp);
	set_give_back(sock);
	share_disengage(sock);
	sock_notify(sock, WATCH_RECHECK);
}

static void drop_own_fd(struct tcp *tcp)
{
	if (!tcp->own_fd)
		return;
	os_private_close(tcp->flow.fd);
	tcp->flow.fd = -1;
	tcp->own_fd = false;
}

static void note_sleepers(const struct sock *sock, struct lane *lane)
{
	const struct watcher *watcher;

	lane->deaf_readers = lane->deaf_others = false;
	LIST_FOREACH(watcher, &sock->watchers, link) {
		lane->deaf_readers |= watcher->deaf && (watcher->mask & POLLIN);
		lane->deaf_others |= watcher->deaf && !(watcher->mask & POLLIN);
	}
}

/* Returns whether the lane must take another step. */
static bool follow_engagement(struct sock *sock)
{
	struct tcp *tcp = &sock->tcp;
	bool wanted = lane_needs_engaging(tcp->lane) ||
		      (tcp->wants_one_shots && tcp->lane->phase <= PHASE_MEETING);

	if (wanted == tcp->engaged)
		return false;
	(wanted ? engage : disengage)(sock);
	return wanted;
}

static void follow_wait_fd(struct sock *sock)
{
	struct tcp *tcp = &sock->tcp;

	if (tcp->has_wait_fd == !!tcp->lane->stream)
		return;
	if (tcp->has_wait_fd)
		sock_forget_wait_fd(sock);
	tcp->has_wait_fd = tcp->lane->stream;
	sock_notify(sock, WATCH_RECHECK);
}

bool tcp_may_wait_unseen(const struct sock *sock)
{
	return !sock->tcp.waits_seen && (sock->nonblock || sock->tcp.empty_reads);
}

static bool needs_checking(const struct sock *sock)
{
	return sock->tcp.engaged && sock->handles && sock->tcp.lane->rx != RX_TCP &&
	       sock->tcp.lane->rx != RX_CUT && tcp_may_wait_unseen(sock);
}

/* Such a program would sleep for ever on the silent kernel socket, so give it back. */
static void check_for_unseen_waits(struct sock *sock, int64_t now)
{
	struct tcp *tcp = &sock->tcp;
	uint64_t before = tcp->left_unread;

	if (!needs_checking(sock) || now < tcp->check_at)
		return;
	tcp->check_at = now + UNSEEN_CHECK;
	tcp->left_unread = lane_events(tcp->lane) & POLLIN ? tcp->flow.lane_received + 1 : 0;
	if (!before || before != tcp->left_unread)
		return;
	atomic_store(&waits_unseen, true);
	flow_give_up(&tcp->flow, CAUSE_UNSEEN);
	lane_urge(tcp->lane, URGE_RETURN, CAUSE_UNSEEN);
}

static int64_t next_due(const struct sock *sock)
{
	const struct tcp *tcp = &sock->tcp;
	int64_t due;

	if (!tcp->lane)
		return NEVER;
	if (lane_is_over(tcp->lane))
		return 1; /* at once, to free it */
	due = lane_due(tcp->lane);

	if (tcp->share && tcp->engaged && tcp->lane->phase != PHASE_UP && tcp->lane->rx != RX_CUT)
		due = MIN(due, clock_now() + SHARED_CHECK);
	return needs_checking(sock) ? MIN(due, MAX(tcp->check_at, 1)) : due;
}

/* A move or a return is no event to the program, so only what is new to it makes an edge. */
static uint32_t edges_of_change(struct tcp *tcp)
{
	uint32_t events = lane_events(tcp->lane);
	uint32_t ends = events & (FLOW_ENDED | POLLPRI);
	uint64_t bytes = tcp->bytes_read + lane_unread(tcp->lane);
	uint32_t edges = ends & ~tcp->ends_shown ? events : 0;

	if (bytes != tcp->bytes_shown && bytes != tcp->bytes_read)
		edges |= POLLIN;
	if (tcp->wants_room && (events & POLLOUT)) {
		edges |= POLLOUT;
		tcp->wants_room = false;
	}
	tcp->bytes_shown = bytes;
	tcp->ends_shown = ends;
	return edges | WATCH_RECHECK;
}

static void follow_lane(struct sock *sock)
{
	struct tcp *tcp = &sock->tcp;
	struct lane *lane = tcp->lane;
	int64_t due;

	if (share_is_withdrawn(sock) && lane->urge != URGE_HAND_OVER) {
		flow_give_up(&tcp->flow, CAUSE_FORK);
		lane_urge(lane, URGE_HAND_OVER, CAUSE_FORK);
	}
	do {
		if (lane->phase != PHASE_UP)
			note_sleepers(sock, lane);
		lane_step(lane);
	} while (follow_engagement(sock));
	follow_wait_fd(sock);
	if (lane->changed && tcp->engaged && !LIST_EMPTY(&sock->watchers))
		lane->edges |= edges_of_change(tcp);
	lane->changed = false;
	sock_publish(sock, &lane->edges, lane_has_backlog(lane));
	due = next_due(sock);
	if (due < tcp->due) {
		tcp->due = due;
		service_schedule(&sock->task, due);
	}
}

/* An edge with no watcher needs no telling: a new watcher looks at the socket first. */
bool tcp_settle(struct sock *sock)
{
	struct lane *lane = sock->tcp.lane;

	if (!lane_is_steady(lane))
		return false;
	if (lane->stream->edges && !LIST_EMPTY(&sock->watchers))
		sock_notify(sock, lane->stream->edges);
	lane->stream->edges = 0;
	return true;
}

bool tcp_glide(struct sock *sock)
{
	struct lane *lane = sock->tcp.lane;

	if (!lane || lane->phase != PHASE_UP || share_is_withdrawn(sock) || sock->tcp.flow.error)
		return false;
	stream_progress(lane->stream);
	return tcp_settle(sock);
}

APART void tcp_update_fully(struct sock *sock)
{
	struct tcp *tcp = &sock->tcp;

	if (tcp->lane)
		follow_lane(sock);
	if (tcp->engaged)
		return;
	if (!tcp->calls)
		drop_own_fd(tcp);
	/* We stay to report an error that we took, and at exit to spare other threads a SIGPIPE. */
	if (tcp->flow.for_good && !tcp->flow.error && !process_is_finishing() &&
	    !share_is_engaged_elsewhere(sock))
		atomic_store_explicit(&sock->in_kernel, true, memory_order_release);
}

void tcp_on_news(struct task *task, bool readable)
{
	struct sock *sock = container_of(task, struct sock, tcp_task);

	sock_lock(sock);
	if (sock->kind == &kind_tcp && sock->tcp.engaged)
		sock->tcp.lane->tcp_news = true;
	sock_unlock(sock);
	(void)readable;
	tend_task(&sock->task, false);
}

COLD void tcp_attempt(struct sock *sock, bool asked)
{
	struct tcp *tcp = &sock->tcp;
	enum cause cause;

	if (tcp->lane || !tcp->connected || !handover_allows_attempts() ||
	    (!service_is_running() && guard_in_handler()))
		return;
	if (!tcp->flow.for_good)
		tcp_learn_options(sock);
	if (tcp->flow.for_good)
		return;
	cause = flow_begin_attempt(&tcp->flow, asked);
	if (!cause && !service_start())
		tcp->lane = lane_open(&tcp->flow,
				      (struct route_hooks){ &sock->cm, &sock->owner, &sock->task });
	if (!tcp->lane)
		flow_set_back(&tcp->flow, cause ? cause : CAUSE_RESOURCES);
	tcp_update(sock);
}

void tcp_use(struct sock *sock)
{
	struct tcp *tcp = &sock->tcp;

	if (tcp->share)
		share_claim(sock);
	if (tcp->flow.attempts)
		return;
	/* Where no lane is to be had, the kernel gets the socket at once. */
	if (lane_mode == LANES_EAGER ? !waits_unseen || !tcp_may_wait_unseen(sock)
				     : flow_is_hopeless())
		tcp_attempt(sock, false);
}

void tcp_begin_wait(struct sock *sock)
{
	sock->tcp.waits_seen = true;
	tcp_use(sock);
}

void tcp_prepare_to_send(struct sock *sock)
{
	struct tcp *tcp = &sock->tcp;

	if (!tcp->lane || !lane_wants_to_hold(tcp->lane))
		return;
	if (!tcp->engaged)
		engage(sock);
	note_sleepers(sock, tcp->lane);
	if (tcp->engaged && tcp->lane->urge == URGE_NONE && !tcp->lane->deaf_others)
		lane_hold(tcp->lane);
	tcp_update(sock);
}

void tcp_note_edge_interest(struct sock *sock)
{
	const struct flow *flow = &sock->tcp.flow;

	if (!sock->tcp.connected ||
	    ((flow->sent.bytes || !flow->accepted) && !(flow_events(flow) & POLLOUT)))
		sock->tcp.wants_room = true;
}

void tcp_want_one_shot(struct sock *sock)
{
	struct tcp *tcp = &sock->tcp;

	if (!tcp->lane || tcp->lane->phase > PHASE_MEETING || tcp->flow.for_good)
		return;
	tcp->wants_one_shots = true;
	tcp_update(sock);
}

/* The last holder speaks for the connection. */
static void note_end(struct sock *sock)
{
	if (sock->tcp.connected && !share_has_other_holders(sock))
		flow_note_end(&sock->tcp.flow);
}

static void keep_socket_open(struct sock *sock, int fd)
{
	struct tcp *tcp = &sock->tcp;
	int copy = os_fcntl(fd, F_DUPFD_CLOEXEC, atomic_load(&os_private_floor));

	if (copy < 0)
		copy = os_fcntl(fd, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
	if (copy >= 0) {
		tcp->flow.fd = os_private_add(copy);
		tcp->own_fd = true;
		return;
	}
	/* With no fd to spare, all must be settled while the program's is still open. */
	handover_begin(sock, fd, CAUSE_CLOSED);
	while (tcp->engaged) {
		os_nap(MILLISECOND);
		tcp->lane->tcp_news = true;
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
	unwatch_socket(tcp);
	if (other < 0 && (tcp->engaged ? lane_check_fd(tcp->lane) : tcp->calls))
		keep_socket_open(sock, fd);
	else
		tcp->flow.fd = other;
	if (tcp->engaged && !watch_socket(sock))
		lane_urge(tcp->lane, URGE_HAND_OVER, CAUSE_RESOURCES);
}

void tcp_vacate(struct sock *sock, int fd)
{
	struct tcp *tcp = &sock->tcp;

	if (!tcp->own_fd || tcp->flow.fd != fd)
		return;
	unwatch_socket(tcp);
	tcp->flow.fd = os_private_renumber(fd);
	if (tcp->engaged)
		watch_socket(sock);
}

int64_t tcp_patience(const struct sock *sock)
{
	const struct lane *lane = sock->tcp.lane;

	if (!sock->tcp.engaged || !lane->options.borrowed || !lane->options.linger.l_onoff)
		return 0;
	return clock_span((uint32_t)lane->options.linger.l_linger, 0);
}

void tcp_inherit(struct sock *sock)
{
	struct tcp *tcp = &sock->tcp;

	tcp->lane = NULL;
	tcp->engaged = tcp->has_wait_fd = tcp->wants_one_shots = false;
	tcp->was_watched |= !LIST_EMPTY(&sock->watchers);
	tcp->due = NEVER;
	tcp->calls = 0;
	tcp->watched_fd = -1;
	/* It was made while the fork was under way, and the parent does not know that we have it.
	 */
	if (!tcp->share) {
		tcp->flow.for_good = true;
		tcp->flow.cause = tcp->flow.cause > CAUSE_SHORT ? tcp->flow.cause : CAUSE_FORK;
	}
	sock->in_kernel = !tcp->share || !tcp->connected;
}

HOT static uint32_t poll_tcp(struct sock *sock)
{
	struct tcp *tcp = &sock->tcp;
	uint32_t events;

	if (tcp_glide(sock))
		return POLLOUT |
		       (stream_unread(tcp->lane->stream) >= (size_t)tcp->flow.low_water ? POLLIN
											: 0);
	tcp_update_fully(sock);
	events = tcp->engaged ? lane_events(tcp->lane) : flow_events(&tcp->flow);
	tcp->wants_room |= !(events & POLLOUT);
	return events | (tcp->flow.error ? POLLERR : 0);
}

static int wait_fd(const struct sock *sock)
{
	return sock->tcp.has_wait_fd ? sock->tcp.lane->route.stream->link->fd : -1;
}

static bool arm(struct sock *sock)
{
	return stream_arm(sock->tcp.lane->route.stream);
}

static bool wake(struct sock *sock)
{
	struct link *link = sock->tcp.lane->route.stream->link;

	return link->ops->wake(link);
}

static void on_event(struct sock *sock, const struct cm_event *event)
{
	if (sock->tcp.lane)
		route_on_event(&sock->tcp.lane->route, event);
	tcp_update(sock);
}

static void free_lane(struct sock *sock)
{
	struct tcp *tcp = &sock->tcp;

	if (tcp->engaged)
		disengage(sock);
	tcp->has_wait_fd = false;
	lane_free(tcp->lane);
	tcp->lane = NULL;
}

static int64_t tick(struct sock *sock, int64_t now)
{
	struct tcp *tcp = &sock->tcp;

	/* The caller schedules what we return. */
	tcp->due = 0;
	if (tcp->lane) {
		tcp_update(sock);
		check_for_unseen_waits(sock, now);
		route_tend(&tcp->lane->route, clock_now());
		tcp_update(sock);
		if (lane_is_over(tcp->lane) && tcp->lane->route.state == ROUTE_FREED)
			free_lane(sock);
	}
	/* A closed socket lingers for as long as its going could cost a byte. */
	if (sock->closed_by && tcp->engaged && lane_has_bytes_at_stake(tcp->lane))
		sock->closed_by = MAX(sock->closed_by, now + SOCK_LINGER);
	tcp->due = next_due(sock);
	if (tcp->lane && tcp->lane->leaving) {
		sock_notify(sock, WATCH_RECHECK);
		tcp->due = MIN(tcp->due, now + SHARED_CHECK);
	}
	return tcp->due;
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
	if (lane && process_is_finishing() && !lane->leaving) {
		process_hold_threads();
		lane->leaving = true;
		tcp->leave_by = clock_now() + LAST_WAIT;
		service_schedule(&sock->task, clock_now());
	}
	if (lane && !tcp->engaged)
		lane_urge(lane, URGE_UNLINK, CAUSE_CLOSED);
	else if (lane && (share_has_other_holders(sock) || lane->urge == URGE_HAND_OVER))
		handover_begin(sock, tcp->flow.fd, CAUSE_CLOSED);
	else if (lane)
		lane_close(lane);
	tcp_update(sock);
	share_release(sock);
}

/* At exit the kernel frees the link, and a peer that is stopped must not hold the process up. */
static bool finished(const struct sock *sock)
{
	const struct tcp *tcp = &sock->tcp;

	if (!tcp->lane || !process_is_finishing())
		return !tcp->lane;
	return !tcp->engaged ||
	       (tcp->lane->leaving && !tcp->lane->fin_due && clock_now() >= tcp->leave_by &&
		!lane_has_bytes_at_stake(tcp->lane));
}

static void destroy(struct sock *sock)
{
	if (sock->tcp.lane)
		free_lane(sock);
	drop_own_fd(&sock->tcp);
	share_forget(sock);
}

const struct sock_kind kind_tcp = {
	.poll = poll_tcp,
	.shutdown = tcp_shutdown,
	.wait_fd = wait_fd,
	.arm = arm,
	.wake = wake,
	.on_event = on_event,
	.tick = tick,
	.has_backlog = has_backlog,
	.close = close_tcp,
	.finished = finished,
	.destroy = destroy,
};
