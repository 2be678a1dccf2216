/* Lines for the operator. Safe in a signal handler, and it holds no fd. */
#ifndef SIDELANE_CORE_LOG_H
#define SIDELANE_CORE_LOG_H

#include <limits.h>
#include <stdbool.h>

enum log_level {
	LOG_LEVEL_OFF,
	LOG_LEVEL_ERROR,
	LOG_LEVEL_INFO,
	LOG_LEVEL_DEBUG,
};

/* Set once, before any line. An empty path means standard error. */
extern enum log_level log_level;
extern char log_path[PATH_MAX];

static inline bool log_wants(enum log_level level)
{
	return level <= log_level;
}

void log_line(enum log_level level, const char *format, ...) __attribute__((format(printf, 2, 3)));
/* Goes to standard error whatever the level. */
void log_complaint(const char *format, ...) __attribute__((format(printf, 1, 2)));

#endif
