/* Brings connections back to TCP before a call that a lane could not survive. */
#include "core/guard.h"
#include "core/os.h"
#include "tcp/tcp.h"

#include <fcntl.h>

typedef void handover_start(struct tcp *tcp, int fd, enum reason reason);

static void complete(struct tcp *tcp, int fd, handover_start *start, enum reason reason)
{
	if (start == handover_lend)
		tcp_brief_next_holder(tcp, fd, reason);
	handover_complete(tcp, fd);
}

static void hand_over(int fd, handover_start *start, enum reason reason)
{
	struct sock *sock;

	if (!table_has_socket(fd) || !guard_enter())
		return;
	sock = table_acquire(fd, false);
	if (sock) {
		start(tcp_of(sock), fd, reason);
		complete(tcp_of(sock), fd, start, reason);
		sock_unlock(sock);
	}
	guard_leave();
}

/* In two passes, so that all return at once. */
static void hand_over_all(handover_start *start, enum reason reason, bool only_inheritable)
{
	if (!guard_enter())
		return;
	for (int pass = 0; pass < 2; pass++) {
		for (int fd = 0; fd < atomic_load(&table_end); fd++) {
			struct sock *sock = table_acquire(fd, false);

			if (!sock)
				continue;
			if ((!tcp_of(sock)->flow.for_good || sock->state >= STATE_PLAIN) &&
			    (!only_inheritable || tcp_of(sock)->was_in_spawn ||
			     !os_fcntl(fd, F_GETFD, 0))) {
				start(tcp_of(sock), fd, reason);
				if (pass)
					complete(tcp_of(sock), fd, start, reason);
			}
			sock_unlock(sock);
		}
	}
	guard_leave();
}

void call_detail(int fd, enum reason reason, const char *detail)
{
	struct sock *sock;

	if (!self_has_lanes || !table_has_socket(fd) || !guard_enter())
		return;
	sock = table_acquire(fd, false);
	if (sock) {
		flow_detail(&tcp_of(sock)->flow, reason, detail);
		sock_unlock(sock);
	}
	guard_leave();
}

void call_hand_over(int fd, enum reason reason)
{
	hand_over(fd, handover_begin, reason);
}

void call_hand_over_all(enum reason reason)
{
	hand_over_all(handover_for_life, reason, false);
}

void call_lend(int fd, enum reason reason)
{
	hand_over(fd, handover_lend, reason);
}

void call_lend_inheritable(enum reason reason)
{
	hand_over_all(handover_lend, reason, true);
}

static bool awaits_no_record(const struct tcp *tcp)
{
	return !tcp_is_engaged(tcp) || tcp->lane->is_local;
}

static bool has_no_link(const struct tcp *tcp)
{
	return !tcp->lane || lane_is_unlinked(tcp->lane);
}

static bool owes_nothing(const struct tcp *tcp)
{
	return !tcp_is_engaged(tcp) || !lane_has_bytes_at_stake(tcp->lane);
}

/* Returns whether any lane is left. A close ends a wait but not the lane, so this waits again. */
static bool await_all(bool (*is_met)(const struct tcp *), int64_t deadline)
{
	bool any = false;

	FOR_EACH_SOCK(sock, &tcp_type) {
		while (!handover_await(tcp_of(sock), is_met, deadline) && sock->kind)
			continue;
		any |= tcp_of(sock)->lane != NULL;
	}
	return any;
}

void tcp_flush_lanes(enum reason reason)
{
	FOR_EACH_SOCK(sock, &tcp_type) {
		struct tcp *tcp = tcp_of(sock);

		if (!tcp->lane)
			continue;
		lane_note_leaving(tcp->lane, true);
		if (!sock->closed_by)
			lane_request_return(tcp->lane, RETURN_ORDERLY, reason);
		tcp_update(tcp);
	}
	await_all(owes_nothing, clock_now() + SOCK_LINGER);
	await_all(awaits_no_record, clock_now() + LAST_RECORD_WAIT);
	share_note_leaving(reason == REASON_EXEC);
}

static enum lanes_left what_is_left(const struct lane *lane)
{
	if (!lane)
		return LANES_NONE;
	return lane_is_unlinked(lane) && !lane_hides_arrivals(lane) &&
			       !lane_has_bytes_at_stake(lane)
		       ? LANES_SPENT
		       : LANES_IN_USE;
}

enum lanes_left tcp_return_lanes(enum reason reason)
{
	enum lanes_left left = LANES_NONE;

	FOR_EACH_SOCK(sock, &tcp_type) {
		struct tcp *tcp = tcp_of(sock);

		/* The lane of a closed socket ends by itself, and so does a greeting. */
		if (!tcp->lane || sock->closed_by || tcp->flow.only_greets)
			continue;
		lane_request_return(tcp->lane, RETURN_ORDERLY, reason);
		tcp_update(tcp);
		left = MAX(left, what_is_left(tcp->lane));
	}
	return left;
}

bool tcp_unlink_lanes(enum reason reason)
{
	FOR_EACH_SOCK(sock, &tcp_type) {
		if (!tcp_of(sock)->lane)
			continue;
		lane_request_return(tcp_of(sock)->lane, RETURN_UNLINK, reason);
		tcp_update(tcp_of(sock));
	}
	return await_all(has_no_link, NEVER);
}

/* Returns that were under way need the service thread again. */
void tcp_resume_lanes(void)
{
	share_note_leaving(false);
	FOR_EACH_SOCK(sock, &tcp_type) {
		if (!tcp_of(sock)->lane)
			continue;
		lane_note_leaving(tcp_of(sock)->lane, false);
		/* Without that thread, nothing would tell a sleeper of news on TCP. */
		if (service_start())
			handover_now(tcp_of(sock), tcp_of(sock)->flow.fd, service_failure());
	}
}
