/* Lets a thread spin on its savings, while its waits are short. */
#include "core/os.h"
#include "core/savings.h"
#include "core/usage.h"
#include "wait/wait.h"

/* The longest spin, in units of savings. It must outlast a peer's waking, which takes five. */
#define SPAN 16
/* A wait may take this many units and still be short, since a sleep adds the time to wake up. */
#define SHORT_WAIT 32
/* The balance stays within this many units of zero, so that it follows a change of load. */
#define SAVINGS_MAX 4096
/* A thread yields after this many calls without a sleep. A yield costs as much as one or two. */
#define CALLS_PER_TURN 128
/*
 * If this many of a thread's last 16 yields have each cost a time slice, a neighbour never yields
 * back. One may be mere noise, and a thread that stops yielding makes its neighbours stop too.
 */
#define LOST_TURNS_MAX 4
/* The next yield then waits for this many calls: many slices' worth. */
#define CALLS_AFTER_LOST_TURNS 65536
/* A receive polls this often before it waits. That takes less than a unit, and no clock. */
#define TRIES 64
/* A blind spin lasts this many units: no more than it earns, if it ends the wait. */
#define BLIND_SPAN 3
/* The tries of one receive in this many are timed, for the count of time spent spinning. */
#define TIMED_RECEIVES 17

/* How the thread's last wait ended. */
enum outcome {
	SLEPT_BRIEFLY,
	WAITED_LONG,
	SPIN_PAID,
};

int64_t spin_setting = SPIN_AUTO;

static THREAD_LOCAL struct {
	int64_t began; /* the last wait, but later by the time that it gave to other threads */
	int64_t spun;  /* of its own CPU time since then, up to seen_at */
	int64_t seen_at;
	enum outcome outcome;
	unsigned int receives; /* that have had to try again */
	int64_t tried_at;      /* the last try that was timed */
	uint16_t lost_turns;   /* a bit for each recent yield */
} spinner;

static void start(int64_t now)
{
	spinner.began = spinner.seen_at = now;
	spinner.spun = 0;
}

/* Any time beyond a unit since the last call was another thread's. */
static void count_spun(int64_t now)
{
	spinner.spun += MIN(now - spinner.seen_at, savings_unit());
	spinner.seen_at = now;
}

int64_t spin_begin(int64_t now)
{
	int64_t span;

	start(now);
	if (self_restricted || spin_setting != SPIN_AUTO)
		return self_restricted ? 0 : spin_setting;
	span = SPAN * savings_unit();
	savings = CLAMP(savings, -SAVINGS_MAX * savings_unit(), SAVINGS_MAX * savings_unit());
	/* A thread saves up for a whole span, or two sleeping peers would never find each other. */
	if (spinner.outcome == WAITED_LONG || savings < (spinner.outcome == SPIN_PAID ? 0 : span))
		return 0;
	return MIN(savings, span);
}

/* For the short spins that never yield. */
static bool may_spin_briefly(void)
{
	return !guard.shares_cpu && (spin_setting != SPIN_AUTO || savings > 0);
}

bool spin_blindly(int64_t since)
{
	int64_t now = clock_now();
	int64_t until = since + BLIND_SPAN * savings_unit();

	if (spin_setting != SPIN_AUTO)
		until = MIN(until, since + spin_setting);
	if (now >= until || self_restricted || !may_spin_briefly())
		return false;
	for (start(now); now < until; now = clock_now()) {
		count_spun(now);
		cpu_relax();
	}
	return true;
}

/* Any time beyond a unit was another thread's. */
APART static void time_try(unsigned int tries)
{
	int64_t now;

	if (!tries && ++spinner.receives == TIMED_RECEIVES)
		spinner.receives = 0;
	if (spinner.receives)
		return;
	now = clock_now();
	if (tries)
		usage_count_spin(TIMED_RECEIVES * MIN(now - spinner.tried_at, savings_unit()));
	spinner.tried_at = now;
}

bool spin_allows_try(unsigned int tries)
{
	if (tries >= TRIES || spinner.outcome != SPIN_PAID || !may_spin_briefly())
		return false;
	savings -= (int64_t)((uint64_t)savings_unit() / TRIES);
	if (self_has_lanes && (!tries || !spinner.receives))
		time_try(tries);
	return true;
}

/* Returns how long the yield took. */
static int64_t yield(int64_t now)
{
	int64_t took;

	/* A yield may last a time slice, and a signal that comes meanwhile must end the wait. */
	if (!guard_sees_handlers)
		guard_hold_signals();
	os_call(sched_yield);
	took = clock_now() - now;
	savings_calls = MIN(savings_calls, 0);
	spinner.lost_turns = (uint16_t)(spinner.lost_turns << 1 | (took >= LOST_TURN));
	if (took >= LOST_TURN && __builtin_popcount(spinner.lost_turns) >= LOST_TURNS_MAX) {
		savings_calls = -CALLS_AFTER_LOST_TURNS;
		spinner.lost_turns = 0;
	}
	return took;
}

void spin_take_turns(void)
{
	if (savings_calls >= CALLS_PER_TURN && !self_restricted)
		yield(clock_now());
}

/* After a unit, a yield costs little beside the wait, and another thread may want the core. */
int64_t spin_relax(int64_t now)
{
	int64_t given;

	count_spun(now);
	if (!guard.shares_cpu && now - spinner.began < savings_unit())
		return 0;
	/* Past one unit, the time was another thread's. A lost time slice is charged in full. */
	given = yield(now) - savings_unit();
	if (given <= 0)
		return 0;
	spinner.seen_at = now + given + savings_unit();
	if (given + savings_unit() >= LOST_TURN)
		return 0;
	spinner.began += given;
	return given;
}

static bool was_long(int64_t now)
{
	return now - spinner.began > SHORT_WAIT * savings_unit();
}

void spin_end(bool paid)
{
	int64_t now = clock_now();

	savings -= now - spinner.began;
	count_spun(now);
	if (self_has_lanes)
		usage_count_spin(spinner.spun);
	if (!paid)
		return;
	/* The spin has spared this thread a sleep, and the peer the cost of waking it. */
	savings +=
		2 * savings_unit() + atomic_load_explicit(&savings_wake_cost, memory_order_relaxed);
	spinner.outcome = was_long(now) ? WAITED_LONG : SPIN_PAID;
}

/* TCP would have slept too, but arming a lane and taking its news cost more than its wake-up. */
void spin_note_sleep(void)
{
	savings -= savings_unit() / 4;
	savings_calls = MIN(savings_calls, 0);
	spinner.outcome = was_long(clock_now()) ? WAITED_LONG : SLEPT_BRIEFLY;
}
