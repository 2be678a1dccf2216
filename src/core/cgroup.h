/* The limits that this process's control group, and the groups above it, put on it. */
#ifndef SIDELANE_CORE_CGROUP_H
#define SIDELANE_CORE_CGROUP_H

#include <stdint.h>

/*
 * The tightest limit on memory in bytes, from cgroup v2 or v1, or UINT64_MAX if there is none. It
 * reads files each time, does not call malloc, and leaves errno alone.
 */
uint64_t cgroup_memory_limit(void);

#endif
