/* Pauses the lanes around an exec, a change of credentials, or the loss of one of our fds. */
#include "core/board.h"
#include "core/guard.h"
#include "core/log.h"
#include "core/os.h"
#include "epoll/epoll.h"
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
	if (os_private_is_borrowed(fd))
		rdma_vacate(fd);
	while (os_private_has(fd) && os_nap(&naps))
		continue;
}

void process_pause(enum reason reason, int fd)
{
	bool any_lane;

	self_pauses++;
	if (!guard_enter())
		return;
	pthread_mutex_lock(&pause_lock);
	any_lane = tcp_unlink_lanes(reason);
	if (service_is_running()) {
		service_stop();
		rdma_release_all();
	}
	if (fd >= 0)
		vacate(fd, any_lane);
	pthread_mutex_unlock(&pause_lock);
	guard_leave();
}

void process_resume(void)
{
	if (!guard_enter()) {
		self_pauses--;
		return;
	}
	pthread_mutex_lock(&pause_lock);
	/* In the child of daemon, the fork has cleared the count. */
	if (self_pauses && --self_pauses == 0) {
		wait_withhold_eventfds(false);
		tcp_resume_lanes();
	}
	pthread_mutex_unlock(&pause_lock);
	guard_leave();
}

void process_restrict(enum reason reason)
{
	self_pauses++;
	call_hand_over_all(reason, false);
	process_flush(reason);
	process_pause(reason, -1);
	if (!guard_enter())
		return;
	/* So that no entry of ours is left to show up in the program's waits. */
	epoll_settle_all();
	log_level = LOG_LEVEL_OFF;
	guard_leave();
	self_restricted = true;
}
