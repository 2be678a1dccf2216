/* Returns every lane to TCP once the operator has switched the process off, and says when done. */
#include "core/clock.h"
#include "core/log.h"
#include "core/self.h"
#include "core/service.h"
#include "core/switch.h"
#include "peer/peer.h"
#include "process/process.h"
#include "tcp/calls.h"

#include <pthread.h>

static void sweep(struct task *task, bool readable);

static struct task sweeper = { .run = sweep };
/* Until the next sweep. Only the service thread uses it. */
static int64_t gap;

/* A lane whose peer is stopped returns only when that peer runs again, so the gaps grow. */
static void sweep(struct task *task, bool readable)
{
	enum lanes_left left;

	(void)readable;
	if (!self_is_off)
		return;
	left = tcp_return_lanes(REASON_OFF);
	if (left == LANES_IN_USE) {
		gap = MIN(2 * gap, OFF_SWEEP_MAX);
		service_schedule(task, clock_now() + gap);
		return;
	}
	if (left == LANES_NONE)
		peers_part();
	pthread_setname_np(pthread_self(), SWITCH_NAME_OFF);
}

void process_follow_switch(bool is_new_thread)
{
	bool is_off;

	/* The command must find the thread by its name, if it sets the switch after this look. */
	if (is_new_thread)
		pthread_setname_np(pthread_self(), SWITCH_NAME_ON);
	is_off = switch_is_off();
	if (is_off == self_is_off && !is_new_thread)
		return;
	if (is_off != self_is_off)
		log_line(LOG_LEVEL_INFO, "switched %s", is_off ? "off" : "on");
	/* No lane may start while the thread's name says that it is off. */
	pthread_setname_np(pthread_self(), SWITCH_NAME_ON);
	self_is_off = is_off;
	gap = OFF_SWEEP_FIRST;
	sweep(&sweeper, false);
}
