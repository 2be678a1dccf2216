/* Keeps a TCP socket's state, waits, fds and timer in step with its lane. */
#include "core/os.h"
#include "epoll/epoll.h"
#include "tcp/tcp.h"

atomic_bool tcp_has_waited_unseen;

void tcp_unwatch(struct tcp *tcp)
{
	if (tcp->watched_fd >= 0)
		service_unwatch(tcp->watched_fd);
	tcp->watched_fd = -1;
}

bool tcp_watch(struct tcp *tcp)
{
	struct local *local = lane_as_local(tcp->lane);

	if (!tcp_is_engaged(tcp) || tcp->watched_fd >= 0 || (local && !local_needs_watching(local)))
		return true;
	if (!service_watch(&tcp->sock.news, tcp->flow.fd,
			   EPOLLIN | EPOLLOUT | EPOLLPRI | EPOLLRDHUP | EPOLLET))
		tcp->watched_fd = tcp->flow.fd;
	return tcp->watched_fd >= 0;
}

/* Tells the lane how the program is waiting. */
static void note_waits(struct tcp *tcp)
{
	struct lane_waits waits = { .engaged = tcp_is_engaged(tcp) };
	const struct watcher *watcher;

	LIST_FOREACH(watcher, &tcp->sock.watchers, link) {
		waits.kernel_readers |= watcher->in_kernel && (watcher->mask & POLLIN);
		waits.kernel_others |= watcher->in_kernel && !(watcher->mask & POLLIN);
	}
	lane_note_waits(tcp->lane, waits);
}

void tcp_follow_withdrawal(struct tcp *tcp)
{
	if (share_is_withdrawn_for_good(tcp) || share_is_owned_elsewhere(tcp))
		flow_give_up(&tcp->flow, REASON_FORK);
	else if (!tcp->is_set_aside)
		flow_lend(&tcp->flow, REASON_FORK);
	tcp->is_set_aside = true;
	if (tcp->lane)
		lane_request_return(tcp->lane, RETURN_HAND_OVER, REASON_FORK);
}

/* Only a lane that has yet to touch the stream is ever refused, so ending it is enough. */
static void engage(struct tcp *tcp)
{
	if (tcp->sock.state != STATE_PLAIN || !share_engage(tcp)) {
		tcp_follow_withdrawal(tcp);
		return;
	}
	tcp->sock.state = STATE_ENGAGED;
	tcp_learn_options(tcp);
	lane_note_tcp_news(tcp->lane);
	/* The kernel may have had an edge for whatever is unread. */
	tcp->shown.bytes = tcp->bytes_read;
	tcp->shown.ends = 0;
	atomic_fetch_add(&sock_engagements, 1);
	if ((!tcp->lane->is_local && !tcp_watch(tcp)) || epoll_take_over(&tcp->sock))
		lane_request_return(tcp->lane, RETURN_UNLINK, REASON_RESOURCES);
}

static void disengage(struct tcp *tcp)
{
	tcp->sock.state = STATE_PLAIN;
	note_waits(tcp);
	tcp->wants_one_shots = false;
	/* The lane may have returned because the program now waits past the shim. */
	tcp->waits.seen &= !LIST_EMPTY(&tcp->sock.watchers) || !tcp->sock.nonblock;
	tcp_unwatch(tcp);
	epoll_give_back(&tcp->sock, tcp->released ? -1 : tcp->flow.fd);
	share_disengage(tcp);
	sock_notify(&tcp->sock, WATCH_RECHECK);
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
static bool follow_engagement(struct tcp *tcp)
{
	bool wanted = lane_needs_engaging(tcp->lane) ||
		      (tcp->wants_one_shots && lane_stage(tcp->lane) == LANE_MOVING);

	if (wanted == tcp_is_engaged(tcp))
		return false;
	(wanted ? engage : disengage)(tcp);
	return wanted;
}

bool tcp_may_wait_unseen(const struct tcp *tcp)
{
	return !tcp->waits.seen && (tcp->sock.nonblock || tcp->waits.empty_reads);
}

static bool needs_checking(const struct tcp *tcp)
{
	return tcp_is_engaged(tcp) && tcp->sock.handles && lane_hides_arrivals(tcp->lane) &&
	       tcp_may_wait_unseen(tcp);
}

/* A program that waits past the shim would sleep for ever on the silent kernel socket. */
static void check_for_unseen_waits(struct tcp *tcp, int64_t now)
{
	uint64_t before = tcp->waits.left_unread;

	if (!needs_checking(tcp) || now < tcp->waits.check_at)
		return;
	tcp->waits.check_at = now + UNSEEN_CHECK;
	tcp->waits.left_unread = lane_events(tcp->lane) & POLLIN ? tcp->flow.lane_received + 1 : 0;
	if (!before || before != tcp->waits.left_unread)
		return;
	tcp_has_waited_unseen = true;
	flow_give_up(&tcp->flow, REASON_RAW_WAIT);
	lane_request_return(tcp->lane, RETURN_ORDERLY, REASON_RAW_WAIT);
}

static int64_t next_due(const struct tcp *tcp)
{
	int64_t due;

	if (!tcp->lane)
		return NEVER;
	due = lane_due(tcp->lane);
	/* Another process cannot wake us through a socket whose send buffer is full. */
	if (tcp_is_engaged(tcp) && tcp_is_changing(tcp) &&
	    (share_is_shared(tcp) || !(lane_events(tcp->lane) & POLLOUT)))
		due = MIN(due, clock_now() + SHARED_CHECK);
	return needs_checking(tcp) ? MIN(due, MAX(tcp->waits.check_at, 1)) : due;
}

bool tcp_show_arrivals(struct tcp *tcp)
{
	uint64_t shown = tcp->shown.bytes;

	tcp->shown.bytes = tcp->bytes_read + lane_unread(tcp->lane);
	return tcp->shown.bytes != shown && tcp->shown.bytes != tcp->bytes_read;
}

/* A move or a return is no event, so only what is new to the program makes an edge. */
static uint32_t edges_of_change(struct tcp *tcp)
{
	uint32_t events = lane_events(tcp->lane);
	uint32_t ends = events & (FLOW_ENDED | POLLPRI);
	uint32_t edges = ends & ~tcp->shown.ends ? events : 0;

	if (tcp_show_arrivals(tcp))
		edges |= POLLIN;
	if (tcp->shown.full && (events & POLLOUT)) {
		edges |= POLLOUT;
		tcp->shown.full = false;
	}
	tcp->shown.ends = ends;
	return edges | WATCH_RECHECK;
}

static void follow_lane(struct tcp *tcp)
{
	struct lane *lane = tcp->lane;
	uint32_t edges;
	int64_t due;

	if (share_is_withdrawn(tcp))
		tcp_follow_withdrawal(tcp);
	do {
		note_waits(tcp);
		lane_step(lane);
	} while (follow_engagement(tcp));
	if (lane->is_local && !tcp_watch(tcp) && lane->requested < RETURN_UNLINK) {
		lane_request_return(lane, RETURN_UNLINK, REASON_RESOURCES);
		lane_step(lane);
		follow_engagement(tcp);
	}
	tcp->sock.has_doorbells = lane->is_local;
	sock_set_wait_fd(&tcp->sock, lane_wait_fd(lane));
	edges = lane_take_edges(lane);
	if ((edges & LANE_CHANGED) && tcp_is_engaged(tcp) && !LIST_EMPTY(&tcp->sock.watchers))
		edges |= edges_of_change(tcp);
	edges &= ~LANE_CHANGED;
	sock_publish(&tcp->sock, &edges,
		     !lane->is_local && remote_has_backlog(lane_as_remote(lane)));
	/* Only a remote lane needs the service thread to free it. */
	if (lane->is_local && lane_is_over(lane))
		tcp_free_lane(tcp);
	due = next_due(tcp);
	if (due < tcp->due) {
		tcp->due = due;
		service_schedule(&tcp->sock.owner.task, due);
	}
}

/* An edge with no watcher needs no telling: a new watcher looks at the socket first. */
void tcp_tell_edges(struct tcp *tcp, uint32_t edges)
{
	if (edges && !LIST_EMPTY(&tcp->sock.watchers))
		sock_notify(&tcp->sock, edges);
}

bool tcp_notify_quickly(struct tcp *tcp)
{
	if (!lane_is_steady(tcp->lane))
		return false;
	tcp_tell_edges(tcp, lane_take_link_edges(tcp->lane));
	return true;
}

bool tcp_is_undisturbed(const struct tcp *tcp)
{
	return !share_is_withdrawn(tcp) && !tcp->flow.error;
}

bool tcp_poll_quickly(struct tcp *tcp)
{
	if (!tcp->lane || !tcp_is_undisturbed(tcp) || !lane_progress_steadily(tcp->lane))
		return false;
	tcp_tell_edges(tcp, lane_take_link_edges(tcp->lane));
	return true;
}

APART void tcp_update_fully(struct tcp *tcp)
{
	if (tcp->lane)
		follow_lane(tcp);
	if (tcp_is_engaged(tcp))
		return;
	if (!tcp->sock.calls)
		tcp_drop_own_fd(tcp);
	/* We keep the calls to report an error that we took, or at exit to hold back SIGPIPE. */
	if (tcp->sock.state == STATE_PLAIN && tcp->flow.for_good && !tcp->flow.error &&
	    !self_exiting && !share_is_engaged_elsewhere(tcp))
		tcp_stay_plain(tcp);
}

void tcp_prepare_to_send(struct tcp *tcp)
{
	if (!tcp->lane || !lane_wants_to_hold(tcp->lane))
		return;
	if (!tcp_is_engaged(tcp))
		engage(tcp);
	note_waits(tcp);
	lane_hold_first_bytes(tcp->lane);
	tcp_update(tcp);
}

void tcp_free_lane(struct tcp *tcp)
{
	if (tcp_is_engaged(tcp))
		disengage(tcp);
	sock_set_wait_fd(&tcp->sock, -1);
	lane_free(tcp->lane);
	tcp->lane = NULL;
}

int64_t tcp_tick(struct sock *sock, int64_t now)
{
	struct tcp *tcp = tcp_of(sock);

	/* The caller schedules what we return. */
	tcp->due = 0;
	tcp_update(tcp);
	if (tcp->lane) {
		tcp_note_progress(tcp, now);
		check_for_unseen_waits(tcp, now);
		lane_tick(tcp->lane, now);
		tcp_update_fully(tcp);
	}
	if (tcp->lane && lane_is_over(tcp->lane))
		tcp_free_lane(tcp);
	/* A closed socket lingers for as long as its going could cost a byte. */
	if (sock->closed_by && tcp->lane && tcp_is_engaged(tcp) &&
	    lane_has_bytes_at_stake(tcp->lane))
		sock->closed_by = MAX(sock->closed_by, now + SOCK_LINGER);
	tcp->due = next_due(tcp);
	if (tcp->lane && self_exiting)
		tcp->due = MIN(tcp->due, now + SHARED_CHECK);
	/* An exit may be waiting for the lane to end, or for this thread to be done with it. */
	if (self_exiting)
		sock_notify(sock, WATCH_RECHECK);
	return tcp->due;
}

void tcp_update(struct tcp *tcp)
{
	if (tcp->lane ? !tcp_poll_quickly(tcp) : tcp->flow.for_good || tcp->own_fd)
		tcp_update_fully(tcp);
}

bool tcp_is_left_to_service(const struct tcp *tcp)
{
	const struct local *local = lane_as_local(tcp->lane);

	return local && !tcp_is_engaged(tcp) && !tcp->flow.for_good &&
	       local_is_left_to_service(local);
}

void tcp_update_for_io(struct tcp *tcp)
{
	if (!tcp_is_left_to_service(tcp))
		tcp_update(tcp);
}
