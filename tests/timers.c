/* The set in which the service thread keeps its timers. */
#include "support/test.h"

#include "core/timers.h"

#include <sys/param.h>

#define FEW 200
#define MANY 65536
/* Of a random search tree with MANY nodes, the deepest is at about 40. */
#define DEPTH_MAX 64

static struct timers timers;
/* As far apart as the timers of sockets are. */
static struct {
	struct timer timer;
	char rest[1000];
} owners[MANY];

static int64_t earliest_of_few(void)
{
	int64_t earliest = INT64_MAX;

	for (int i = 0; i < FEW; i++)
		if (owners[i].timer.due)
			earliest = MIN(earliest, owners[i].timer.due);
	return earliest;
}

TEST(the_first_timer_is_the_earliest_after_any_changes)
{
	unsigned int seed = 1;

	for (int step = 0; step < 100 * FEW; step++) {
		struct timer *timer = &owners[rand_r(&seed) % FEW].timer;
		const struct timer *first;

		if (timers_first(&timers) && step % 3 == 0)
			timer = timers_first(&timers);
		if (timer->due) {
			timers_remove(&timers, timer);
			timer->due = 0;
		} else {
			/* So few deadlines that many timers share one. */
			timer->due = 1 + rand_r(&seed) % (FEW / 4);
			timers_add(&timers, timer);
		}
		first = timers_first(&timers);
		ck_assert_int_eq(first ? first->due : INT64_MAX, earliest_of_few());
	}
}

static int depth_of(const struct timer *timer)
{
	int depth = 0;

	for (const struct timer *at = timers.root; at != timer; depth++)
		at = (timer->due == at->due ? timer < at : timer->due < at->due) ? at->earlier
										 : at->later;
	return depth;
}

/* Deadlines that fall, are all the same, and rise. */
TEST_LOOP(many_timers_are_each_a_few_steps_away, 3)
{
	int deepest = 0;

	for (int i = 0; i < MANY; i++) {
		owners[i].timer.due = MANY + (_i - 1) * i;
		timers_add(&timers, &owners[i].timer);
	}
	for (int i = 0; i < MANY; i++)
		deepest = MAX(deepest, depth_of(&owners[i].timer));
	ck_assert_int_le(deepest, DEPTH_MAX);
}
