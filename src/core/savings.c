/* Works out the unit of savings from what a sleep costs on this host. */
#include "core/savings.h"

/* The first sleeps find the caches cold, so the cheapest counts. */
#define SAMPLES 8

THREAD_LOCAL int64_t savings;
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
