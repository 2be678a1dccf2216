/* Pauses the lanes around an exec, a change of credentials, or the loss of our fds. */
#include "core/board.h"
#include "core/budget.h"
#include "core/guard.h"
#include "core/log.h"
#include "core/os.h"
#include "core/sandbox.h"
#include "epoll/yield.h"
#include "fd/sock.h"
#include "lane/flow.h"
#include "peer/peer.h"
#include "process/process.h"
#include "rdma/rdma.h"
#include "tcp/calls.h"
#include "wait/calls.h"

static PER_PROCESS pthread_mutex_t pause_lock; /* comes before any sock's */

void process_flush(enum reason reason)
{
	self_pauses++;
	if (!guard_enter())
		return;
	tcp_flush_lanes(reason);
	guard_leave();
}

static void vacate(int fd, bool any_lane)
{
	struct naps naps = { .deadline = clock_now() + VACATE_WAIT };

	wait_withhold_eventfds(true);
	FOR_EACH_SOCK(sock, NULL) {
		sock->type->vacate(sock, fd);
		/* This wakes the socket's sleeping threads, which then give their eventfds back. */
		sock_notify(sock, WATCH_RECHECK);
	}
	service_vacate(fd, !any_lane);
	board_vacate(fd);
	totals_vacate(fd);
	/* The fd may be one that a library holds while it opens a device. */
	if (os_private_has(fd))
		rdma_await_opener();
	if (os_private_is_borrowed(fd))
		rdma_vacate(fd);
	while (os_private_has(fd) && os_nap(&naps))
		continue;
}

static void stop_service(void)
{
	peers_part();
	if (!service_is_running())
		return;
	service_stop();
	rdma_release_all();
}

static void end_pause(void)
{
	/* In the child of daemon, the fork has cleared the count. */
	if (self_pauses && --self_pauses == 0) {
		wait_withhold_eventfds(false);
		tcp_resume_lanes();
	}
}

static void pause_lanes(enum reason reason, int fd, bool ends_every_thread)
{
	bool any_lane;

	self_pauses++;
	if (!guard_enter())
		return;
	pthread_mutex_lock(&pause_lock);
	any_lane = tcp_unlink_lanes(reason);
	stop_service();
	if (ends_every_thread)
		rdma_await_opener();
	if (fd >= 0)
		vacate(fd, any_lane);
	pthread_mutex_unlock(&pause_lock);
	guard_leave();
}

void process_pause(enum reason reason, int fd)
{
	pause_lanes(reason, fd, false);
}

void process_pause_alone(enum reason reason)
{
	pause_lanes(reason, -1, true);
}

void process_resume(void)
{
	totals_after_failed_exec();
	if (!guard_enter()) {
		self_pauses--;
		return;
	}
	pthread_mutex_lock(&pause_lock);
	end_pause();
	pthread_mutex_unlock(&pause_lock);
	guard_leave();
}

/* librdmacm keeps its own fds for as long as the process lives. */
static int count_closable_fds(void)
{
	int count = 0;

	for (int fd = os_private_next(0); fd >= 0; fd = os_private_next((unsigned int)fd + 1))
		count += !os_private_is_borrowed(fd);
	return count;
}

static void close_private_fds(void)
{
	struct naps naps = { .deadline =
				     budget_in_fd_shortage() ? 0 : clock_now() + GIVE_WAY_WAIT };
	bool any_lane;

	self_pauses++;
	budget_begin_fd_shortage();
	wait_withhold_eventfds(true);
	do
		any_lane = tcp_unlink_lanes(REASON_FD_LIMIT);
	while (any_lane && os_nap(&naps));
	stop_service();
	/* A lane that is still returning needs the service thread's fds. */
	if (!any_lane)
		service_vacate(-1, true);
	board_close_fd();
	totals_close_fd();
	epoll_close_idle_fds();
	/* The returns have woken the threads that slept on lanes, and each closes its eventfd. */
	while (count_closable_fds() && os_nap(&naps))
		continue;
	end_pause();
}

/* A server may meet EMFILE in a loop, and must not pay for a walk over every socket each time. */
static void give_way_if_it_helps(void)
{
	static PER_PROCESS int64_t resting_until; /* guarded by pause_lock */
	int held = os_private_count();

	/* Our fds cost the program nothing if it has lowered its limit below all of them. */
	if (!held || clock_coarse() < resting_until || os_private_next(0) >= getdtablesize())
		return;
	close_private_fds();
	if (os_private_count() >= held)
		resting_until = clock_coarse() + GIVE_WAY_REST;
}

void process_give_way(void)
{
	if (!guard_enter())
		return;
	/* Joining the service thread calls free, whose lock the interrupted code may hold. */
	if (!guard_in_handler()) {
		pthread_mutex_lock(&pause_lock);
		give_way_if_it_helps();
		pthread_mutex_unlock(&pause_lock);
	}
	guard_leave();
}

void process_start_early(void)
{
	if (!guard_enter())
		return;
	if (!self_pauses && !guard_in_handler() && lanes_are_allowed() && sandbox_allows_lanes() &&
	    budget_has_fds(1))
		service_start();
	guard_leave();
}

void process_restrict(enum reason reason)
{
	self_pauses++;
	call_hand_over_all(reason);
	process_flush(reason);
	process_pause_alone(reason);
	if (!guard_enter())
		return;
	/*
	 * A peer may yet ring a doorbell, and no entry of ours may show up in the program's waits.
	 */
	epoll_close_idle_fds();
	totals_close_fd();
	log_level = LOG_LEVEL_OFF;
	guard_leave();
	self_restricted = true;
}
