/* How often a wait asks the kernel about other fds, while our sockets keep its thread busy. */
#ifndef SIDELANE_EPOLL_PACE_H
#define SIDELANE_EPOLL_PACE_H

#include "core/clock.h"
#include "core/util.h"

#include <stdbool.h>

/* One set's or one thread's looks at the fds that only the kernel can judge. */
struct pace {
	unsigned int streak; /* of waits that lanes alone have ended, without a sleep */
	unsigned int writes; /* pace_writes, at the last look */
	int64_t looked_at;
	int64_t gap; /* from that to the next, while busy */
};

/* Counts this thread's writes to other fds, whose effect its next wait must show. */
extern THREAD_LOCAL unsigned int pace_writes;

#define PACE_BUSY_STREAK 32U

static inline bool pace_is_busy(const struct pace *pace)
{
	return pace->streak >= PACE_BUSY_STREAK;
}

/* The longer the kernel has had nothing, the less often it is asked. A look is then assumed. */
static inline bool pace_is_look_due(struct pace *pace, int64_t now)
{
	if (pace->writes == pace_writes && now - pace->looked_at < pace->gap)
		return false;
	if (pace_is_busy(pace))
		pace->gap = CLAMP(pace->gap + pace->gap / 8, PACE_GAP_FIRST, PACE_GAP_MAX);
	pace->writes = pace_writes;
	pace->looked_at = now;
	return true;
}

static inline void pace_extend(struct pace *pace)
{
	pace->streak += !pace_is_busy(pace);
}

static inline void pace_reset(struct pace *pace)
{
	pace->streak = 0;
	pace->gap = 0;
}

#endif
