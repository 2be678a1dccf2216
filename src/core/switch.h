/*
 * The switch that `sidelane off` and `sidelane on` set in a running process.
 *
 * The switch is the process's soft RLIMIT_LOCKS, a limit that Linux keeps but does not enforce. So
 * the kernel decides who may set it, children inherit it through fork and exec, and it costs a
 * process nothing until the process tries for a lane.
 */
#ifndef SIDELANE_CORE_SWITCH_H
#define SIDELANE_CORE_SWITCH_H

#include <stdbool.h>
#include <sys/resource.h>

#define SWITCH_LIMIT RLIMIT_LOCKS
/*
 * The command interrupts the service thread with this signal, so that an idle process need not
 * poll. It is glibc's SIGSETXID, which a program can neither block nor catch, and whose handler
 * does nothing if another process has sent it.
 */
#define SWITCH_SIGNAL 33
/* The service thread answers by its name. It takes the second once the last lane has returned. */
#define SWITCH_NAME_ON "sidelane-on"
#define SWITCH_NAME_OFF "sidelane-off"

/* The soft limit that stands for that position. */
static inline rlim64_t switch_position(const struct rlimit64 *limit, bool off)
{
	return limit->rlim_max - off;
}

static inline bool switch_shows_off(const struct rlimit64 *limit)
{
	return limit->rlim_cur == switch_position(limit, true);
}

/* Asks the kernel about this process. */
bool switch_is_off(void);
/* Whether it is off, or the service thread has yet to see that it is on again. */
bool switch_forbids_lanes(void);

#endif
