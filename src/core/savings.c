/* Measures the unit of savings. */
#include "core/savings.h"

#include "core/clock.h"
#include "core/os.h"

/* The first probes find the caches cold, and any may be interrupted, so the quickest counts. */
#define PROBES 8
/* A message on TCP takes a send, a receive and a wait, and each does more than the probe does. */
#define PROBES_PER_UNIT 4

THREAD_LOCAL int64_t savings;
_Atomic int64_t savings_measured_unit = TCP_WORK;

COLD static int64_t time_system_call(void)
{
	int64_t least = NEVER;

	for (int i = 0; i < PROBES; i++) {
		struct timespec no_wait = { 0 };
		int64_t start = clock_now();
		int64_t took;

		os_call(ppoll, NULL, 0, &no_wait);
		took = clock_now() - start;
		least = MIN(least, took);
	}
	return MAX(least, 1);
}

void savings_calibrate(void)
{
	int64_t unit;

	if (savings_unit() != TCP_WORK)
		return;
	unit = TCP_WORK + PROBES_PER_UNIT * time_system_call();
	savings_measured_unit = MIN(unit, SAVINGS_UNIT_MAX);
}
