/*
 * A thread that always finds work on its lanes yields now and then. One slow yield once stopped
 * that for long, which made its neighbours' yields slow, so that none of them yielded any more.
 */
#include "faults/life.h"

#include <sys/syscall.h>

static _Atomic int yields;

static void delay_first_yield(int unused)
{
	(void)unused;
	if (!yields++)
		usleep(3000);
}

TEST(a_busy_thread_goes_on_yielding_after_one_yield_has_been_slow)
{
	struct pair pair = new_pair();

	inject_before(SYS_sched_yield, delay_first_yield);
	for (int i = 0; i < 2000; i++) {
		send_text(pair.client, "x");
		ck_assert_int_eq(poll(&(struct pollfd){ pair.server, POLLIN, 0 }, 1, PATIENCE_MS),
				 1);
		expect_text(pair.server, "x");
	}
	assert_lane_carried(pair.server, 1000);
	ck_assert_int_ge(yields, 2);
}
