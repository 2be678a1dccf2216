/* The limits that this process's control group, and the groups above it, put on it. */
#ifndef SIDELANE_CORE_CGROUP_H
#define SIDELANE_CORE_CGROUP_H

#include <stdbool.h>
#include <stdint.h>

/* Both read files each time. They do not call malloc, and leave errno alone. */

/* The tightest limit on memory in bytes, from cgroup v2 or v1, or UINT64_MAX if there is none. */
uint64_t cgroup_memory_limit(void);
/* Whether cgroup v2 allows the time of one processor or less. */
bool cgroup_limits_to_one_cpu(void);

#endif
