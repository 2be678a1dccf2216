/* Spins only while spinning pays, and shares the core with whoever else wants it. */
#include "core/os.h"
#include "wait/wait.h"

#include <sys/resource.h>

/* A receive polls this often before it waits. That takes about a microsecond, and no clock. */
#define TRIES 64U

/* A spin that fails adds FAILURE_COST to a score, and one that pays takes 1 off. */
#define FAILURES_MAX 32
#define FAILURE_COST 4
#define SKIPS_MAX 256U

#define CROWDING_MAX 4
#define SLOW_CALLS_MAX 4

static atomic_int slow_calls; /* how often system calls have lately been slow */

static THREAD_LOCAL struct {
	int64_t began; /* the last spin */
	bool slept_long;
	int failures; /* spinning stops at FAILURES_MAX */
	unsigned int skips_left;
	unsigned int skips; /* between trials, which doubles each time that one fails */
	int64_t yielded_at;
	int64_t yields_from;
	int64_t rest; /* after the last lost yield */
	int64_t sample_at;
	long switches; /* involuntary ones, as of the last sample */
	int crowding;  /* how often those switches have lately grown */
} spinner;

/* Returns whether the call was slow. */
static bool read_usage(struct rusage *usage)
{
	int64_t start = clock_now();

	os_call(getrusage, RUSAGE_THREAD, usage);
	return clock_now() - start >= SLOW_SYSCALL;
}

/* Finds out whether other threads want this core. */
COLD static void sample_usage(int64_t now)
{
	int score = atomic_load_explicit(&slow_calls, memory_order_relaxed);
	struct rusage usage = { 0 };
	bool slow = read_usage(&usage);

	/* Cold caches alone can make the first call slow. */
	score += slow && read_usage(&usage) ? 1 : -1;
	if (score >= 0 && score <= SLOW_CALLS_MAX)
		atomic_store_explicit(&slow_calls, score, memory_order_relaxed);
	spinner.crowding += usage.ru_nivcsw == spinner.switches ? -1 : 1;
	spinner.crowding = CLAMP(spinner.crowding, 0, CROWDING_MAX);
	spinner.switches = usage.ru_nivcsw;
	spinner.sample_at = now + USAGE_INTERVAL;
}

/* Whether spins can afford to yield, and so cost other threads little. */
static bool yields_are_cheap(void)
{
	return atomic_load_explicit(&slow_calls, memory_order_relaxed) <= SLOW_CALLS_MAX / 2;
}

static int64_t full_span(void)
{
	return yields_are_cheap() ? SPIN_SPAN : SPIN_SPAN_WHEN_SLOW;
}

static bool is_crowded(void)
{
	return yields_are_cheap() && spinner.crowding > CROWDING_MAX / 2;
}

static void yield(int64_t now)
{
	/* A yield may last a time slice, and a signal that comes meanwhile must end the wait. */
	if (!guard_sees_handlers)
		guard_hold_signals();
	os_call(sched_yield);
	spinner.yielded_at = clock_now();
	if (spinner.yielded_at - now < YIELD_LOST)
		return;
	/* A yield that is lost soon after a rest makes the next rest longer. */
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
	if (now >= spinner.sample_at && !spinner.slept_long)
		sample_usage(now);
	if (now < spinner.yields_from && (guard.shares_cpu || is_crowded()))
		return 0;
	if (spinner.failures >= FAILURES_MAX && spinner.skips_left) {
		spinner.skips_left--;
		return 0;
	}
	/* Spinning would use up a tight quota, and the kernel would then stop the process. */
	if (spinner.slept_long || quota_is_tight())
		return SPIN_SPAN_WHEN_IDLE;
	return full_span();
}

bool spin_allows_try(unsigned int tries)
{
	return tries < TRIES && !spinner.failures && !spinner.slept_long && !guard.shares_cpu &&
	       !is_crowded();
}

void spin_relax(int64_t now)
{
	int64_t patience = yields_are_cheap() ? YIELD_AFTER : SPIN_SPAN;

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
	if (now >= spinner.sample_at)
		sample_usage(now);
	if (now - spinner.yielded_at > YIELD_INTERVAL && now >= spinner.yields_from)
		yield(now);
}

void spin_note_result(bool paid)
{
	if (paid) {
		spinner.slept_long = false;
		spinner.failures = MAX(MIN(spinner.failures, FAILURES_MAX - FAILURE_COST) - 1, 0);
		spinner.skips /= 2;
		return;
	}
	spinner.failures = MIN(spinner.failures + FAILURE_COST, FAILURES_MAX);
	if (spinner.failures == FAILURES_MAX)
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
