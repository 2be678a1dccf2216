/*
 * Counts the processor time that lanes have saved each thread, which is all that it may spend on
 * spinning. docs/architecture.md gives the rule.
 */
#ifndef SIDELANE_CORE_SAVINGS_H
#define SIDELANE_CORE_SAVINGS_H

#include "core/times.h"
#include "core/util.h"

#include <stdatomic.h>
#include <stdbool.h>

/* TCP allocates and frees pages for its bytes. That costs more than a nanosecond for this many. */
#define SAVINGS_BYTES_PER_NS 16U

/* In nanoseconds. It is negative after a spin that ran over. */
extern THREAD_LOCAL int64_t savings;
/* Half of what a sleep costs. A send and a receive on TCP cost more than that together. */
extern _Atomic int64_t savings_measured_unit;

static inline int64_t savings_unit(void)
{
	return atomic_load_explicit(&savings_measured_unit, memory_order_relaxed);
}

/* What it has lately cost this process to wake a peer on this host. */
extern _Atomic int64_t savings_wake_cost;

/* How many sends and receives the lanes have served for this thread. wait/spin.c may reset it. */
extern THREAD_LOCAL int64_t savings_calls;

/* Call for each send or receive that TCP did not have to make. One of no bytes saves nothing. */
static inline void savings_add(size_t size)
{
	if (!size)
		return;
	savings += (int64_t)((uint64_t)savings_unit() / 2 + size / SAVINGS_BYTES_PER_NS);
	savings_calls++;
}

/*
 * Call these around a system call that wakes the peer, and pass the result of the first to the
 * second. They take back what the send has saved, and now and then measure the system call.
 */
int64_t savings_begin_wake(void);
void savings_end_wake(int64_t began);

/* For the service thread, which times a few short sleeps of its own in CPU time. */
bool savings_wants_samples(void);
void savings_note_sleep_cost(int64_t cost);

#endif
