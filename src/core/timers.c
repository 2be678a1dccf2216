/*
 * Keeps timers in a treap: a search tree by deadline that is also a heap by a pseudo-random rank,
 * which balances it. The rank is a hash of the timer's address, so a timer needs only two pointers.
 * That matters because every socket has two timers.
 */
#include "core/timers.h"

#include <stdbool.h>
#include <stddef.h>

#define GOLDEN_RATIO UINT64_C(0x9e3779b97f4a7c15)

/* Two rounds, since sockets lie at even distances and one would leave a pattern in their ranks. */
static uint64_t rank(const struct timer *timer)
{
	uint64_t hash = (uintptr_t)timer * GOLDEN_RATIO;

	return (hash ^ (hash >> 32)) * GOLDEN_RATIO;
}

/* The address breaks a tie, so that a search finds any timer among many with one deadline. */
static bool precedes(const struct timer *one, const struct timer *other)
{
	return one->due == other->due ? (uintptr_t)one < (uintptr_t)other : one->due < other->due;
}

static struct timer **step_towards(struct timer *from, const struct timer *timer)
{
	return precedes(timer, from) ? &from->earlier : &from->later;
}

/* Divides a tree between the two sides of a timer. */
static void split(struct timer *tree, struct timer *timer)
{
	struct timer **earlier = &timer->earlier;
	struct timer **later = &timer->later;

	while (tree) {
		if (precedes(tree, timer)) {
			*earlier = tree;
			earlier = &tree->later;
			tree = tree->later;
		} else {
			*later = tree;
			later = &tree->earlier;
			tree = tree->earlier;
		}
	}
	*earlier = *later = NULL;
}

/* Puts one tree at *link, made of two. All the timers of the first precede those of the second. */
static void join(struct timer **link, struct timer *earlier, struct timer *later)
{
	while (earlier && later) {
		if (rank(earlier) > rank(later)) {
			*link = earlier;
			link = &earlier->later;
			earlier = earlier->later;
		} else {
			*link = later;
			link = &later->earlier;
			later = later->earlier;
		}
	}
	*link = earlier ? earlier : later;
}

void timers_add(struct timers *timers, struct timer *timer)
{
	struct timer **link = &timers->root;

	while (*link && rank(*link) > rank(timer))
		link = step_towards(*link, timer);
	split(*link, timer);
	*link = timer;
}

void timers_remove(struct timers *timers, struct timer *timer)
{
	struct timer **link = &timers->root;

	while (*link != timer)
		link = step_towards(*link, timer);
	join(link, timer->earlier, timer->later);
}

struct timer *timers_first(const struct timers *timers)
{
	struct timer *first = timers->root;

	while (first && first->earlier)
		first = first->earlier;
	return first;
}
