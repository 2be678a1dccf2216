/* Monotonic time and deadlines, in nanoseconds. */
#ifndef SIDELANE_CORE_CLOCK_H
#define SIDELANE_CORE_CLOCK_H

#include "core/times.h"

#include <time.h>

/* A span too long to count becomes NEVER. Neither part may be negative. */
static inline int64_t clock_span(int64_t seconds, int64_t nanoseconds)
{
	return seconds > INT32_MAX ? NEVER : seconds * SECOND + nanoseconds;
}

/* The time-out of poll and epoll_wait. */
static inline int64_t clock_span_ms(int milliseconds)
{
	return milliseconds < 0 ? NEVER : milliseconds * MILLISECOND;
}

/* The time-out of ppoll and its kin. Negative if it is invalid. */
static inline int64_t clock_span_of(const struct timespec *span)
{
	if (!span)
		return NEVER;
	if (span->tv_sec < 0 || span->tv_nsec < 0 || span->tv_nsec >= SECOND)
		return -1;
	return clock_span(span->tv_sec, span->tv_nsec);
}

static inline int64_t clock_read(clockid_t clock)
{
	struct timespec now;

	clock_gettime(clock, &now);
	return now.tv_sec * SECOND + now.tv_nsec;
}

static inline int64_t clock_now(void)
{
	return clock_read(CLOCK_MONOTONIC);
}

/* Good to a few milliseconds, and cheap enough to read per message. */
static inline int64_t clock_coarse(void)
{
	return clock_read(CLOCK_MONOTONIC_COARSE);
}

/* The hardware's own time, for a span that is compared with a device's timers. */
static inline int64_t clock_raw(void)
{
	return clock_read(CLOCK_MONOTONIC_RAW);
}

static inline unsigned int clock_seconds(void)
{
	return (unsigned int)(clock_coarse() / SECOND);
}

static inline int64_t clock_after(int64_t now, int64_t span)
{
	return span == NEVER ? NEVER : now + span;
}

static inline int64_t clock_left(int64_t deadline)
{
	int64_t left = deadline - clock_now();

	return left < 0 ? 0 : left;
}

static inline struct timespec clock_until(int64_t deadline)
{
	int64_t left = clock_left(deadline);

	return (struct timespec){ .tv_sec = left / SECOND, .tv_nsec = left % SECOND };
}

#endif
