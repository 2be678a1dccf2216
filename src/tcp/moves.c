/* Starts the moves and the returns that the program's calls bring about. */
#include "core/guard.h"
#include "core/os.h"
#include "core/sandbox.h"
#include "tcp/tcp.h"

#include <netinet/tcp.h>

void tcp_learn_options(struct tcp *tcp)
{
	struct sock *sock = &tcp->sock;

	if (tcp->options_known)
		return;
	tcp->options_known = true;
	/* Our copy is 0 for a negative time-out, which the kernel reports as no limit. */
	if (sock->recv_timeout)
		sock->recv_timeout = option_timeout(tcp->flow.fd, SO_RCVTIMEO);
	if (sock->send_timeout)
		sock->send_timeout = option_timeout(tcp->flow.fd, SO_SNDTIMEO);
	if (!tcp->flow.lanes_mark)
		flow_learn_low_water(&tcp->flow);
	tcp->flow.counts_unread = os_get_int(tcp->flow.fd, IPPROTO_TCP, TCP_INQ) > 0;
}

static bool is_glancing(const struct tcp *tcp)
{
	return lane_as_local(tcp->lane) && local_is_glancing(lane_as_local(tcp->lane));
}

static bool may_seek(const struct tcp *tcp)
{
	return (!tcp->lane || is_glancing(tcp)) && tcp->sock.state != STATE_NEW &&
	       !tcp->flow.for_good && !self_pauses && !self_exiting && !self_restricted;
}

static bool may_attempt(const struct tcp *tcp)
{
	return may_seek(tcp) && (service_is_running() || !guard_in_handler());
}

/* The board may be used only after a trial, so a mark tells `sidelane stat` why there is none. */
static enum reason check_sandbox(void)
{
	static atomic_bool is_marked;
	enum reason reason = sandbox_check();

	if (reason == REASON_SECCOMP)
		board_forgo(BOARD_SECCOMP);
	else if (reason == REASON_NO_THREAD && !atomic_exchange(&is_marked, true))
		board_leave_mark(BOARD_NO_THREAD);
	return reason;
}

COLD void tcp_attempt(struct tcp *tcp, bool asked)
{
	struct flow *flow = &tcp->flow;
	enum reason reason;

	if (!may_attempt(tcp))
		return;
	reason = flow->terms.shm || flow->terms.rdma ? check_sandbox() : REASON_NONE;
	if (reason) {
		handover_begin(tcp, flow->fd, reason);
		return;
	}
	reason = flow->is_lent && !flow_is_hopeless(flow) ? tcp_take_back(tcp) : REASON_NONE;
	tcp_learn_options(tcp);
	if (!reason)
		reason = flow_begin_attempt(flow, asked);
	/* A glance may have gone further than a greeting. */
	if (!reason && tcp->lane && flow->only_greets)
		reason = REASON_OFF;
	if (!reason && !tcp->lane && service_start())
		reason = service_failure();
	if (!reason && !tcp->lane)
		tcp->lane = (flow->carrier == SIDELANE_SHM ? local_open
							   : remote_open)(flow, &tcp->sock.owner);
	if (reason || !tcp->lane)
		flow_set_back(flow, reason ? reason : REASON_RESOURCES);
	if (reason && tcp->lane)
		lane_request_return(tcp->lane, RETURN_ORDERLY, reason);
	else if (is_glancing(tcp))
		local_insist(lane_as_local(tcp->lane));
	tcp_update(tcp);
}

COLD static void tell_of_raw_waits(struct tcp *tcp)
{
	if (!may_attempt(tcp))
		return;
	check_sandbox();
	flow_hold_back(&tcp->flow, REASON_RAW_WAIT);
}

void tcp_note_traffic(struct tcp *tcp)
{
	bool is_busy;

	if (tcp->flow.for_good || (tcp->lane && !is_glancing(tcp)))
		return;
	is_busy = flow_has_become_busy(&tcp->flow);
	if (tcp_may_wait_unseen(tcp)) {
		if (is_busy && tcp->flow.reason != REASON_RAW_WAIT)
			tell_of_raw_waits(tcp);
		return;
	}
	if (is_busy)
		tcp_attempt(tcp, false);
	else if (!tcp->lane && may_seek(tcp) && flow_should_glance(&tcp->flow))
		tcp->lane = local_open(&tcp->flow, &tcp->sock.owner);
}

void tcp_claim(struct tcp *tcp)
{
	if (!share_is_shared(tcp) || share_claim(tcp))
		return;
	if (share_is_owned_elsewhere(tcp) || share_is_withdrawn_for_good(tcp) || tcp->flow.error) {
		handover_for_life(tcp, tcp->flow.fd, REASON_FORK);
	} else if (!tcp->is_set_aside) {
		tcp_follow_withdrawal(tcp);
		tcp_update(tcp);
	}
}

void tcp_use(struct tcp *tcp)
{
	tcp_claim(tcp);
	if (tcp->flow.is_lent && !tcp->is_announced)
		tcp_announce(tcp, tcp->flow.fd);
	/* Even in eager mode, only a busy spell shows that no other holder is using the socket. */
	if (tcp->flow.attempts || (tcp->flow.is_lent && tcp->flow.terms.eager))
		return;
	/* Where no lane is to be had, the attempt gives the socket to the kernel at once. */
	if (tcp->flow.terms.eager ? !tcp_has_waited_unseen || !tcp_may_wait_unseen(tcp)
				  : flow_is_hopeless(&tcp->flow))
		tcp_attempt(tcp, false);
}

void tcp_begin_wait(struct sock *sock, uint32_t epoll_events)
{
	struct tcp *tcp = tcp_of(sock);
	const struct flow *flow = &tcp->flow;

	tcp->waits.seen = true;
	tcp_use(tcp);
	if (flow->for_good)
		return;
	/* A one-shot can leave the kernel only now, when we know that it has not fired. */
	if ((epoll_events & EPOLLONESHOT) && lane_stage(tcp->lane) == LANE_MOVING) {
		tcp->wants_one_shots = true;
		tcp_update(tcp);
	}
	/* If the socket has no room now, the edge for that may fall to a lane. */
	if ((epoll_events & EPOLLET) && (epoll_events & (EPOLLOUT | EPOLLWRNORM)) &&
	    sock_is_plain(sock))
		tcp->shown.full |=
			sock->state == STATE_NEW ||
			((flow->sent.bytes || !flow->accepted) && !(flow_events(flow) & POLLOUT));
}

/* A vfork child has our memory but not our fds, so it leaves the work to the service thread. */
static void update_or_delegate(struct tcp *tcp)
{
	if (!tcp->lane || self_is_owner())
		tcp_update(tcp);
	else
		service_schedule(&tcp->sock.owner.task, clock_now());
}

static void give_up(struct tcp *tcp, int fd, enum reason reason, enum withdrawal span)
{
	share_withdraw(tcp, fd, span);
	flow_give_up(&tcp->flow, reason);
	if (tcp->lane)
		lane_request_return(tcp->lane, RETURN_HAND_OVER, reason);
	update_or_delegate(tcp);
}

COLD void handover_begin(struct tcp *tcp, int fd, enum reason reason)
{
	give_up(tcp, fd, reason, WITHDRAW_FOR_GOOD);
}

COLD void handover_for_life(struct tcp *tcp, int fd, enum reason reason)
{
	give_up(tcp, fd, reason, WITHDRAW_FOR_LIFE);
}

COLD void handover_lend(struct tcp *tcp, int fd, enum reason reason)
{
	if (tcp->sock.state < STATE_PLAIN) {
		handover_begin(tcp, fd, reason);
		return;
	}
	share_withdraw(tcp, fd, WITHDRAW_FOR_NOW);
	flow_lend(&tcp->flow, reason);
	tcp->is_set_aside = true;
	tcp->was_in_spawn |= reason == REASON_SPAWN;
	if (tcp->lane)
		lane_request_return(tcp->lane, RETURN_HAND_OVER, reason);
	update_or_delegate(tcp);
}

/* Naps, since a sleep would need one more fd at a time when we may be giving them up. */
bool handover_await(struct tcp *tcp, bool (*is_met)(const struct tcp *), int64_t deadline)
{
	struct naps naps = { .deadline = deadline, .lock = &tcp->sock.owner.lock };
	uint32_t generation = tcp->sock.generation;

	while (!is_met(tcp) && os_nap(&naps)) {
		if (tcp->sock.generation != generation)
			return false;
		update_or_delegate(tcp);
	}
	return true;
}

static bool is_plain(const struct tcp *tcp)
{
	return !tcp_is_engaged(tcp);
}

static bool await_return(struct tcp *tcp)
{
	return handover_await(tcp, is_plain, clock_now() + LANE_PATIENCE + SECOND);
}

bool handover_now(struct tcp *tcp, int fd, enum reason reason)
{
	handover_begin(tcp, fd, reason);
	return await_return(tcp);
}

/* The next holder must not take a connection that has failed for one that has ended. */
void handover_complete(struct tcp *tcp, int fd)
{
	if (!await_return(tcp) || !tcp->flow.error)
		return;
	flow_reset(fd);
	flow_take_error(&tcp->flow);
	update_or_delegate(tcp);
}
