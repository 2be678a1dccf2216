/* Decides when a send is held, and sees that held bytes leave in time. */
#include "rdma/merge.h"

#include "core/clock.h"

#define SENDS_PER_CLOCK 8U

/* Holding fewer sends than this is not worth the service thread's time. */
#define WORTHWHILE 4U
#define PENALTY_MAX 1024U
/* A sender that is slower than the link posts up to this many sends between looks at the clock. */
#define SKIPS_MAX 64U

#define HOLDS 64U
#define CACHE_LINE 64
/* The service thread looks this many times after the last hold, so that a stream never wakes it. */
#define LOOKS 8U

/* Where the service thread finds held bytes. The owner's lock guards setting and clearing it. */
struct hold {
	_Alignas(CACHE_LINE) struct owner *_Atomic owner;
	_Atomic int64_t due;
};

static void look(struct task *task, bool readable);

THREAD_LOCAL struct merge_run merge_run;
static THREAD_LOCAL struct hold *own_hold; /* which threads beyond HOLDS share */
static PER_PROCESS struct hold holds[HOLDS];
static atomic_uint threads;
static PER_PROCESS atomic_uint looks_left;
static struct task backstop = { .run = look };

/* False if someone else has done it. */
static bool post_held(struct hold *hold, struct owner *owner)
{
	if (atomic_load(&hold->owner) != owner)
		return false;
	atomic_store(&hold->owner, NULL);
	owner->post_held(owner);
	return true;
}

static int64_t look_at(struct hold *hold, int64_t now)
{
	struct owner *owner = atomic_load(&hold->owner);
	int64_t due = atomic_load(&hold->due);

	if (!owner || now < due)
		return owner ? due : NEVER;
	lock_take(&owner->lock);
	post_held(hold, owner);
	lock_release(&owner->lock);
	return NEVER;
}

/* A sender fills its hold and then renews looks_left, so either we go on or it schedules us. */
static void look(struct task *task, bool readable)
{
	unsigned int left = atomic_load(&looks_left);
	int64_t now = clock_now();
	int64_t next = now + MERGE_BACKSTOP;

	(void)readable;
	if (left && atomic_compare_exchange_strong(&looks_left, &left, left - 1))
		left--;
	if (!left)
		next = NEVER;
	for (unsigned int i = 0; i < MIN(atomic_load(&threads), HOLDS); i++) {
		int64_t due = look_at(&holds[i], now);

		next = MIN(next, due);
	}
	service_schedule(task, next);
}

static bool begin_holding(struct owner *owner, int64_t now)
{
	struct owner *none = NULL;

	if (!own_hold)
		own_hold = &holds[atomic_fetch_add(&threads, 1) % HOLDS];
	if (atomic_load(&own_hold->owner))
		return false;
	atomic_store(&own_hold->due, now + MERGE_BACKSTOP);
	if (!atomic_compare_exchange_strong(&own_hold->owner, &none, owner))
		return false;
	if (atomic_load(&looks_left) != LOOKS && !atomic_exchange(&looks_left, LOOKS))
		service_schedule(&backstop, now + MERGE_BACKSTOP);
	merge_run.hold = own_hold;
	merge_run.held = 0;
	merge_run.due = now + MERGE_HOLD_SPAN;
	return true;
}

/*
 * A post counts as in flight for as long again as it took. Completions cannot tell: most posts ask
 * for none, and Soft-RoCE has done all the work when the call returns.
 */
static void note_post(int64_t start)
{
	int64_t end = clock_now();

	merge_run.in_flight_until = end + CLAMP(end - start, FLIGHT_MIN, FLIGHT_MAX);
	merge_run.timed = merge_run.sends;
}

APART void merge_release_locked(void)
{
	struct merge_run *run = &merge_run;
	bool in_time = post_held(run->hold, run->owner);

	run->hold = NULL;
	if (in_time && run->held >= WORTHWHILE)
		run->penalty /= 2;
	else
		run->penalty = MIN(2 * run->penalty + MERGE_AFTER, PENALTY_MAX);
}

APART void merge_release(void)
{
	lock_take(&merge_run.owner->lock);
	merge_release_locked();
	lock_release(&merge_run.owner->lock);
}

static void release_in_run(void)
{
	int64_t start = clock_now();

	merge_release_locked();
	note_post(start);
}

APART static bool send_first(struct owner *owner, merge_put *put, const void *bytes, size_t size)
{
	int64_t now = clock_now();
	bool sent;

	if (now >= merge_run.in_flight_until && merge_run.timed == merge_run.sends - 1) {
		merge_run.skips = merge_run.last_skips =
			MIN(2 * merge_run.last_skips + 1, SKIPS_MAX);
		return put(owner, bytes, size, false);
	}
	if (now < merge_run.in_flight_until && begin_holding(owner, now)) {
		merge_run.last_skips = 0;
		if (put(owner, bytes, size, true))
			return true;
		merge_run.hold = NULL;
		post_held(own_hold, owner);
	}
	sent = put(owner, bytes, size, false);
	note_post(now);
	return sent;
}

HOT bool merge_send(struct owner *owner, merge_put *put, const void *bytes, size_t size)
{
	struct merge_run *run = &merge_run;

	if (run->hold && atomic_load_explicit(&run->hold->owner, memory_order_relaxed) == owner &&
	    put(owner, bytes, size, true)) {
		if (++run->held % SENDS_PER_CLOCK == 0 && clock_now() >= run->due)
			release_in_run();
		return true;
	}
	if (run->hold)
		release_in_run();
	return send_first(owner, put, bytes, size);
}
