/* Starts a TCP socket's lanes, and keeps its waits, fds and timer in step with them. */
#include "core/guard.h"
#include "core/os.h"
#include "epoll/set.h"
#include "fd/calls.h"
#include "tcp/tcp.h"

atomic_uint tcp_engagements;
static atomic_bool waits_unseen; /* it has happened in this process */

void tcp_unwatch(struct tcp *tcp)
{
	if (tcp->watched_fd >= 0)
		service_unwatch(tcp->watched_fd);
	tcp->watched_fd = -1;
}

bool tcp_watch(struct sock *sock)
{
	struct tcp *tcp = &sock->tcp;

	tcp_unwatch(tcp);
	if (!service_watch_edges(&sock->tcp_task, tcp->flow.fd))
		tcp->watched_fd = tcp->flow.fd;
	return tcp->watched_fd >= 0;
}

/* Tells the lane how the program is waiting. */
static void note_waits(struct sock *sock)
{
	struct lane_waits waits = { .engaged = sock->tcp.engaged };
	const struct watcher *watcher;

	LIST_FOREACH(watcher, &sock->watchers, link) {
		waits.kernel_readers |= watcher->deaf && (watcher->mask & POLLIN);
		waits.kernel_others |= watcher->deaf && !(watcher->mask & POLLIN);
	}
	lane_note_waits(sock->tcp.lane, waits);
}

/* Only a lane that has yet to touch the stream is ever refused, so giving up is enough. */
static void engage(struct sock *sock)
{
	struct tcp *tcp = &sock->tcp;

	if (!share_engage(sock)) {
		flow_give_up(&tcp->flow, REASON_FORK);
		lane_urge(tcp->lane, URGE_UNLINK, REASON_FORK);
		return;
	}
	tcp->engaged = true;
	lane_note_tcp_news(tcp->lane);
	/* The kernel may have had an edge for whatever is unread. */
	tcp->bytes_shown = tcp->bytes_read;
	tcp->ends_shown = 0;
	atomic_fetch_add(&tcp_engagements, 1);
	if (!tcp_watch(sock) || set_take_over(sock))
		lane_urge(tcp->lane, URGE_UNLINK, REASON_RESOURCES);
}

static void disengage(struct sock *sock)
{
	struct tcp *tcp = &sock->tcp;

	tcp->engaged = false;
	note_waits(sock);
	tcp->wants_one_shots = false;
	tcp_unwatch(tcp);
	set_give_back(sock);
	share_disengage(sock);
	sock_notify(sock, WATCH_RECHECK);
}

void tcp_drop_own_fd(struct tcp *tcp)
{
	if (!tcp->own_fd)
		return;
	os_private_close(tcp->flow.fd);
	tcp->flow.fd = -1;
	tcp->own_fd = false;
}

/* Returns whether the lane must take another step. */
static bool follow_engagement(struct sock *sock)
{
	struct tcp *tcp = &sock->tcp;
	bool wanted = lane_needs_engaging(tcp->lane) ||
		      (tcp->wants_one_shots && lane_stage(tcp->lane) == LANE_MOVING);

	if (wanted == tcp->engaged)
		return false;
	(wanted ? engage : disengage)(sock);
	return wanted;
}

static void follow_wait_fd(struct sock *sock)
{
	struct tcp *tcp = &sock->tcp;

	if (tcp->wait_fd == lane_wait_fd(tcp->lane))
		return;
	if (tcp->wait_fd >= 0)
		sock_forget_wait_fd(sock);
	tcp->wait_fd = lane_wait_fd(tcp->lane);
	sock_notify(sock, WATCH_RECHECK);
}

bool tcp_may_wait_unseen(const struct sock *sock)
{
	return !sock->tcp.waits_seen && (sock->nonblock || sock->tcp.empty_reads);
}

static bool needs_checking(const struct sock *sock)
{
	return sock->tcp.engaged && sock->handles && lane_hides_arrivals(sock->tcp.lane) &&
	       tcp_may_wait_unseen(sock);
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
	flow_give_up(&tcp->flow, REASON_UNSEEN);
	lane_urge(tcp->lane, URGE_RETURN, REASON_UNSEEN);
}

static int64_t next_due(const struct sock *sock)
{
	const struct tcp *tcp = &sock->tcp;
	int64_t due;

	if (!tcp->lane)
		return NEVER;
	due = lane_due(tcp->lane);
	/* Another process's nudge does not work on a full socket. */
	if (tcp->share && tcp->engaged && tcp_is_changing(tcp))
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
	uint32_t edges;
	int64_t due;

	if (share_is_withdrawn(sock)) {
		flow_give_up(&tcp->flow, REASON_FORK);
		lane_urge(lane, URGE_HAND_OVER, REASON_FORK);
	}
	do {
		note_waits(sock);
		lane_step(lane);
	} while (follow_engagement(sock));
	follow_wait_fd(sock);
	edges = lane_take_edges(lane);
	if ((edges & LANE_CHANGED) && tcp->engaged && !LIST_EMPTY(&sock->watchers))
		edges |= edges_of_change(tcp);
	edges &= ~LANE_CHANGED;
	sock_publish(sock, &edges, lane_has_backlog(lane));
	due = next_due(sock);
	if (due < tcp->due) {
		tcp->due = due;
		service_schedule(&sock->owner.task, due);
	}
}

/* An edge with no watcher needs no telling: a new watcher looks at the socket first. */
bool tcp_notify_quickly(struct sock *sock)
{
	struct tcp *tcp = &sock->tcp;
	uint32_t edges;

	if (!lane_is_steady(tcp->lane))
		return false;
	edges = lane_take_link_edges(tcp->lane);
	if (edges && !LIST_EMPTY(&sock->watchers))
		sock_notify(sock, edges);
	return true;
}

bool tcp_poll_quickly(struct sock *sock)
{
	struct tcp *tcp = &sock->tcp;

	return !share_is_withdrawn(sock) && !tcp->flow.error && lane_progress(tcp->lane) &&
	       tcp_notify_quickly(sock);
}

APART void tcp_update_fully(struct sock *sock)
{
	struct tcp *tcp = &sock->tcp;

	if (tcp->lane)
		follow_lane(sock);
	if (tcp->engaged)
		return;
	if (!tcp->calls)
		tcp_drop_own_fd(tcp);
	/* We stay to report an error that we took, and at exit to spare other threads a SIGPIPE. */
	if (tcp->flow.for_good && !tcp->flow.error && !self_exiting &&
	    !share_is_engaged_elsewhere(sock))
		atomic_store_explicit(&sock->in_kernel, true, memory_order_release);
}

void tcp_on_news(struct task *task, bool readable)
{
	struct sock *sock = container_of(task, struct sock, tcp_task);

	sock_lock(sock);
	if (sock->kind == &kind_tcp && sock->tcp.engaged)
		lane_note_tcp_news(sock->tcp.lane);
	sock_unlock(sock);
	(void)readable;
	tend_task(&sock->owner.task, false);
}

COLD void tcp_attempt(struct sock *sock, bool asked)
{
	struct tcp *tcp = &sock->tcp;
	enum reason reason;

	if (tcp->lane || !tcp->connected || !handover_allows_attempts() ||
	    (!service_is_running() && guard_in_handler()))
		return;
	if (!tcp->flow.for_good)
		tcp_learn_options(sock);
	if (tcp->flow.for_good)
		return;
	reason = flow_begin_attempt(&tcp->flow, asked);
	if (!reason && !service_start())
		tcp->lane = lane_open(&tcp->flow, &sock->owner);
	if (!tcp->lane)
		flow_set_back(&tcp->flow, reason ? reason : REASON_RESOURCES);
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
	if (tcp->flow.terms.eager ? !waits_unseen || !tcp_may_wait_unseen(sock)
				  : flow_is_hopeless(&tcp->flow))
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
	note_waits(sock);
	lane_hold_first_bytes(tcp->lane);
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

	if (lane_stage(tcp->lane) != LANE_MOVING || tcp->flow.for_good)
		return;
	tcp->wants_one_shots = true;
	tcp_update(sock);
}

void tcp_free_lane(struct sock *sock)
{
	struct tcp *tcp = &sock->tcp;

	if (tcp->engaged)
		disengage(sock);
	tcp->wait_fd = -1;
	lane_free(tcp->lane);
	tcp->lane = NULL;
}

int64_t tcp_tick(struct sock *sock, int64_t now)
{
	struct tcp *tcp = &sock->tcp;

	/* The caller schedules what we return. */
	tcp->due = 0;
	if (tcp->lane) {
		tcp_update(sock);
		check_for_unseen_waits(sock, now);
		lane_tend(tcp->lane, now);
		tcp_update(sock);
		if (lane_is_over(tcp->lane))
			tcp_free_lane(sock);
	}
	/* A closed socket lingers for as long as its going could cost a byte. */
	if (sock->closed_by && tcp->engaged && lane_has_bytes_at_stake(tcp->lane))
		sock->closed_by = MAX(sock->closed_by, now + SOCK_LINGER);
	tcp->due = next_due(sock);
	if (tcp->lane && self_exiting)
		tcp->due = MIN(tcp->due, now + SHARED_CHECK);
	/* An exit may be waiting for the lane to end, or for this thread to be done with it. */
	if (self_exiting)
		sock_notify(sock, WATCH_RECHECK);
	return tcp->due;
}
