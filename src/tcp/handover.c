/* Brings connections back to TCP before a call that a lane could not survive. */
#include "core/guard.h"
#include "core/log.h"
#include "core/os.h"
#include "epoll/set.h"
#include "fd/calls.h"
#include "fd/table.h"
#include "rdma/rdma.h"
#include "tcp/tcp.h"
#include "wait/wait.h"

#include <fcntl.h>

static PER_PROCESS pthread_mutex_t pause_lock; /* comes before any sock's */
static PER_PROCESS atomic_int pauses;	       /* calls yet to call call_resume */

bool handover_allows_attempts(void)
{
	return !atomic_load(&pauses) && !self_exiting && !self_restricted;
}

/* A vfork child has our memory but not our fds, so it leaves the work to the service thread. */
static void prod(struct sock *sock)
{
	if (!sock->tcp.lane || self_is_owner())
		tcp_update(sock);
	else
		service_schedule(&sock->owner.task, clock_now());
}

COLD void handover_begin(struct sock *sock, int fd, enum reason reason)
{
	struct tcp *tcp = &sock->tcp;

	share_withdraw(sock, fd);
	flow_give_up(&tcp->flow, reason);
	if (tcp->lane)
		lane_urge(tcp->lane, URGE_HAND_OVER, reason);
	prod(sock);
}

typedef bool condition(const struct sock *sock);

/* Naps, since a bell would be one more fd at a time when we may be giving them up. */
static bool await(struct sock *sock, condition *is_met, int64_t deadline)
{
	struct naps naps = { .deadline = deadline, .lock = &sock->owner.lock };
	uint32_t generation = sock->generation;

	while (!is_met(sock) && os_nap(&naps)) {
		if (sock->generation != generation)
			return false;
		prod(sock);
	}
	return true;
}

static bool is_plain(const struct sock *sock)
{
	return !sock->tcp.engaged;
}

static bool has_no_lane(const struct sock *sock)
{
	return !sock->tcp.lane;
}

static bool has_no_link(const struct sock *sock)
{
	return !sock->tcp.lane || lane_is_unlinked(sock->tcp.lane);
}

static bool owes_nothing(const struct sock *sock)
{
	return !sock->tcp.engaged || !lane_has_bytes_at_stake(sock->tcp.lane);
}

static bool await_plain(struct sock *sock)
{
	return await(sock, is_plain, clock_now() + LANE_PATIENCE + SECOND);
}

bool handover_now(struct sock *sock, int fd, enum reason reason)
{
	handover_begin(sock, fd, reason);
	return await_plain(sock);
}

/* The next holder must not take a connection that has failed for one that has ended. */
static void complete(struct sock *sock, int fd)
{
	if (!await_plain(sock) || !sock->tcp.flow.error)
		return;
	flow_reset(fd);
	sock->tcp.flow.error = 0;
	prod(sock);
}

static struct sock *acquire_tcp(int fd)
{
	struct sock *sock = table_acquire(fd, false);

	if (!sock || sock->kind == &kind_tcp)
		return sock;
	sock_unlock(sock);
	return NULL;
}

void call_hand_over(int fd, enum reason reason)
{
	struct sock *sock;

	if (!table_has_socket(fd) || !guard_enter())
		return;
	sock = acquire_tcp(fd);
	if (sock) {
		handover_begin(sock, fd, reason);
		complete(sock, fd);
		sock_unlock(sock);
	}
	guard_leave();
}

/* In two passes, so that all return at once. */
void call_hand_over_all(enum reason reason, bool only_inheritable)
{
	if (!guard_enter())
		return;
	for (int pass = 0; pass < 2; pass++) {
		for (int fd = 0; fd < atomic_load(&table_end); fd++) {
			struct sock *sock = acquire_tcp(fd);
			bool concerned = sock && (!sock->tcp.flow.for_good || !sock->in_kernel) &&
					 (!only_inheritable || !os_fcntl(fd, F_GETFD, 0));

			if (concerned && pass == 0)
				handover_begin(sock, fd, reason);
			else if (concerned)
				complete(sock, fd);
			if (sock)
				sock_unlock(sock);
		}
	}
	guard_leave();
}

/* The first sock with a lane from this one on, locked, or NULL. */
static struct sock *next_with_lane(struct sock *sock)
{
	for (; sock; sock = sock->next_made) {
		if (sock->is_set)
			continue;
		sock_lock(sock);
		if (sock->kind == &kind_tcp && sock->tcp.lane)
			return sock;
		sock_unlock(sock);
	}
	return NULL;
}

#define FOR_EACH_LANE(each)                                               \
	for (struct sock *each = next_with_lane(sock_first_made()); each; \
	     sock_unlock(each), each = next_with_lane(each->next_made))

/* A close changes the generation, and the lane then lingers: so wait again. */
static void await_all(condition *is_met, int64_t deadline)
{
	FOR_EACH_LANE(sock)
		while (!await(sock, is_met, deadline) && sock->kind == &kind_tcp)
			continue;
}

void call_flush(enum reason reason)
{
	atomic_fetch_add(&pauses, 1);
	if (!guard_enter())
		return;
	FOR_EACH_LANE(sock) {
		lane_note_leaving(sock->tcp.lane, true);
		if (!sock->closed_by)
			lane_urge(sock->tcp.lane, URGE_RETURN, reason);
		tcp_update(sock);
	}
	await_all(owes_nothing, clock_now() + SOCK_LINGER);
	await_all(has_no_lane, clock_now() + LAST_RECORD_WAIT);
	guard_leave();
}

static void vacate_socks(int fd, bool *any_lane)
{
	for (struct sock *sock = sock_first_made(); sock; sock = sock->next_made) {
		sock_lock(sock);
		if (sock->kind == &kind_set) {
			set_vacate(sock, fd);
		} else if (sock->kind == &kind_tcp) {
			*any_lane |= sock->tcp.lane != NULL;
			tcp_vacate(sock, fd);
			/* Its sleepers give their bells back. */
			sock_notify(sock, WATCH_RECHECK);
		}
		sock_unlock(sock);
	}
}

static void vacate(int fd)
{
	struct naps naps = { .deadline = clock_now() + VACATE_WAIT };
	bool any_lane = false;

	wait_withhold_bells(true);
	vacate_socks(fd, &any_lane);
	service_vacate(fd, !any_lane);
	board_vacate(fd);
	if (os_private_is_borrowed(fd))
		rdma_vacate(fd);
	while (os_private_has(fd) && os_nap(&naps))
		continue;
}

void call_pause(enum reason reason, int fd)
{
	atomic_fetch_add(&pauses, 1);
	if (!guard_enter())
		return;
	pthread_mutex_lock(&pause_lock);
	FOR_EACH_LANE(sock) {
		lane_urge(sock->tcp.lane, URGE_UNLINK, reason);
		tcp_update(sock);
	}
	await_all(has_no_link, NEVER);
	if (service_is_running()) {
		service_stop();
		rdma_release_all();
	}
	if (fd >= 0)
		vacate(fd);
	pthread_mutex_unlock(&pause_lock);
	guard_leave();
}

void call_flush_for_good(enum reason reason)
{
	atomic_fetch_add(&pauses, 1);
	call_hand_over_all(reason, false);
	call_flush(reason);
	call_pause(reason, -1);
	if (!guard_enter())
		return;
	for (struct sock *sock = sock_first_made(); sock; sock = sock->next_made) {
		sock_lock(sock);
		/* So that no entry of ours is left to show up in its waits. */
		if (sock->kind == &kind_set)
			set_settle(sock);
		sock_unlock(sock);
	}
	log_level = LOG_LEVEL_OFF;
	guard_leave();
	self_restricted = true;
}

/* Returns that were under way need the service thread again. */
void call_resume(void)
{
	struct sock *sock;

	if (!guard_enter()) {
		atomic_fetch_sub(&pauses, 1);
		return;
	}
	pthread_mutex_lock(&pause_lock);
	/* In the child of daemon, the fork has cleared the count. */
	if (atomic_load(&pauses) && atomic_fetch_sub(&pauses, 1) == 1) {
		wait_withhold_bells(false);
		FOR_EACH_LANE(held)
			lane_note_leaving(held->tcp.lane, false);
		sock = next_with_lane(sock_first_made());
		if (sock) {
			service_start();
			sock_unlock(sock);
		}
	}
	pthread_mutex_unlock(&pause_lock);
	guard_leave();
}
