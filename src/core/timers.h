/*
 * A set of timers in the order of their deadlines. Nothing is allocated, and each operation takes
 * O(log n) steps on average, whatever the deadlines are. The caller does the locking.
 */
#ifndef SIDELANE_CORE_TIMERS_H
#define SIDELANE_CORE_TIMERS_H

#include <stdint.h>

struct timer {
	struct timer *earlier;
	struct timer *later;
	int64_t due; /* must not change while the timer is in a set */
};

/* Zero is the empty set. */
struct timers {
	struct timer *root;
};

void timers_add(struct timers *timers, struct timer *timer);
/* The timer must be in the set. */
void timers_remove(struct timers *timers, struct timer *timer);
/* The timer that is due first, or NULL. */
struct timer *timers_first(const struct timers *timers);

#endif
