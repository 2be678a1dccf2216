/* The settings that a running process uses. */
#ifndef SIDELANE_TOOLS_RUNNING_H
#define SIDELANE_TOOLS_RUNNING_H

#include <jansson.h>
#include <stdbool.h>
#include <sys/types.h>

/*
 * Lays what that process has noted over a report of the defaults, and adds the fields that tell of
 * the process. Returns false, with a line said, if it uses no settings or they cannot be read.
 */
bool describe_running(json_t *report, pid_t pid);

#endif
