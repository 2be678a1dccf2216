/* Spins only while spinning pays, and shares the core with whoever else wants it. */

#include "core/os.h"
#include "wait/wait.h"

#include <sys/resource.h>

/* These take about a microsecond in all, and read no clock. */
#define TRIES 64U

/* A spin that fails costs as much as several that pay have saved. */
#define CREDIT_MAX 32
#define FAILURE_COST 4
#define SKIPS_MAX 256U

#define CROWDING_MAX 4
#define DEARNESS_MAX 4

static atomic_int dearness; /* how often system calls have lately been slow */

static THREAD_LOCAL struct {
	int64_t began; /* the last spin */
	bool slept_long;
	int debt; /* spinning stops at CREDIT_MAX */
	unsigned int skips_left;
	unsigned int skips; /* between trials, which doubles each time that one fails */
	int64_t yielded_at;
	int64_t yields_from;
	int64_t rest; /* after the last lost yield */
	int64_t census_at;
	long switches; /* involuntary ones, as of the last census */
	int crowding;  /* how often those have lately grown */
} spinner;

/* Returns whether the call was slow. */
static bool read_usage(struct rusage *usage)
{
	int64_t start = clock_now();

	os_call(getrusage, RUSAGE_THREAD, usage);
	return clock_now() - start >= SLOW_SYSCALL;
}

/* Finds out whether other threads want this core. */
COLD static void take_census(int64_t now)
{
	int dear = atomic_load_explicit(&dearness, memory_order_relaxed);
	struct rusage usage = { 0 };
	bool slow = read_usage(&usage);

	/* Cold caches alone can make the first slow. */
	dear += slow && read_usage(&usage) ? 1 : -1;
	if (dear >= 0 && dear <= DEARNESS_MAX)
		atomic_store_explicit(&dearness, dear, memory_order_relaxed);
	spinner.crowding += usage.ru_nivcsw == spinner.switches ? -1 : 1;
	spinner.crowding = CLAMP(spinner.crowding, 0, CROWDING_MAX);
	spinner.switches = usage.ru_nivcsw;
	spinner.census_at = now + USAGE_INTERVAL;
}

/* Whether spins can afford to yield, and so cost other threads little. */
static bool is_polite(void)
{
	return atomic_load_explicit(&dearness, memory_order_relaxed) <= DEARNESS_MAX / 2;
}

static int64_t full_span(void)
{
	return is_polite() ? SPIN_SPAN : SPIN_SPAN_WHEN_SLOW;
}

static bool is_crowded(void)
{
	return is_polite() && spinner.crowding > CROWDING_MAX / 2;
}

static void yield(int64_t now)
{
	/* It may last a time slice, and a signal that comes meanwhile must end the wait. */
	if (!guard_sees_handlers)
		guard_hold_signals();
	os_call(sched_yield);
	spinner.yielded_at = clock_now();
	if (spinner.yielded_at - now < YIELD_LOST)
		return;
	/* One that is lost soon after a rest makes the next rest longer. */
	spinner.rest = now - spinner.yields_from < spinner.rest + YIELD_REST_FIRST
			       ? MIN(4 * spinner.rest, YIELD_REST_MAX)
			       : YIELD_REST_FIRST;
	spinner.yields_from = spinner.yielded_at + spinner.rest;
}

int64_t spin_begin(int64_t now)
{
	if (self_restricted)
		return 0;
	spinner.began = now;
	if (now >= spinner.census_at && !spinner.slept_long)
		take_census(now);
	if (now < spinner.yields_from && (guard.shares_cpu || is_crowded()))
		return 0;
	if (spinner.debt >= CREDIT_MAX && spinner.skips_left) {
		spinner.skips_left--;
		return 0;
	}
	/* Spinning would spend such a quota, and the process would then be stopped for
	 * milliseconds. */
	if (spinner.slept_long || quota_is_tight())
		return SPIN_SPAN_WHEN_IDLE;
	return full_span();
}

bool spin_allows_try(unsigned int tries)
{
	return tries < TRIES && !spinner.debt && !spinner.slept_long && !guard.shares_cpu &&
	       !is_crowded();
}

void spin_relax(int64_t now)
{
	int64_t patience = is_polite() ? YIELD_AFTER : SPIN_SPAN;

	if (guard.shares_cpu || is_crowded() ||
	    (now - spinner.began > patience && now >= spinner.yields_from))
		yield(now);
}

void spin_take_turns(void)
{
	int64_t now;

	if (!is_crowded() || self_restricted)
		return;
	now = clock_now();
	if (now >= spinner.census_at)
		take_census(now);
	if (now - spinner.yielded_at > YIELD_INTERVAL && now >= spinner.yields_from)
		yield(now);
}

void spin_note_result(bool paid)
{
	if (paid) {
		spinner.slept_long = false;
		spinner.debt = MAX(MIN(spinner.debt, CREDIT_MAX - FAILURE_COST) - 1, 0);
		spinner.skips /= 2;
		return;
	}
	spinner.debt = MIN(spinner.debt + FAILURE_COST, CREDIT_MAX);
	if (spinner.debt == CREDIT_MAX)
		spinner.skips_left = spinner.skips = MIN(2 * spinner.skips + 1, SKIPS_MAX);
}

void spin_note_sleep(int64_t span)
{
	spinner.slept_long = span > IDLE_SLEEP;
	spinner.yielded_at = clock_now();
	/* Two ends that have both given up spinning keep each other's trials from paying. */
	if (spinner.yielded_at - spinner.began < full_span())
		spin_note_result(true);
}
