/* Measures what a sleep and a wake-up cost on this host. */
#include "core/savings.h"

#include "core/clock.h"

/* The first sleeps find the caches cold, so the cheapest counts. */
#define SAMPLES 8
/* Reading a thread's CPU time is a system call, so only one wake-up in this many is measured. */
#define WAKES_PER_SAMPLE 16U
/* Each measurement moves the average by this fraction of the difference. */
#define AVERAGED_WAKES 4

THREAD_LOCAL int64_t savings;
THREAD_LOCAL int64_t savings_calls;
_Atomic int64_t savings_wake_cost;
_Atomic int64_t savings_measured_unit = SAVINGS_UNIT_MIN;

/* Only the service thread uses these. A forked child keeps them. */
static int samples;
static int64_t cheapest = NEVER;

bool savings_wants_samples(void)
{
	return samples < SAMPLES;
}

void savings_note_sleep_cost(int64_t cost)
{
	cheapest = MIN(cheapest, cost);
	if (++samples == SAMPLES)
		savings_measured_unit = CLAMP(cheapest / 2, SAVINGS_UNIT_MIN, SAVINGS_UNIT_MAX);
}

int64_t savings_begin_wake(void)
{
	static THREAD_LOCAL unsigned int wakes;

	savings -= savings_unit() / 2;
	return ++wakes % WAKES_PER_SAMPLE ? 0 : clock_read(CLOCK_THREAD_CPUTIME_ID);
}

void savings_end_wake(int64_t began)
{
	int64_t average;
	int64_t cost;

	if (!began)
		return;
	cost = clock_read(CLOCK_THREAD_CPUTIME_ID) - began;
	average = savings_wake_cost;
	savings_wake_cost = average + (MIN(cost, SAVINGS_UNIT_MAX) - average) / AVERAGED_WAKES;
}
