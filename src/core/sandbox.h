/* A seccomp filter that the process has inherited, and which may kill it for a call of ours. */
#ifndef SIDELANE_CORE_SANDBOX_H
#define SIDELANE_CORE_SANDBOX_H

#include "core/reason.h"

#include <stdbool.h>

/* Looks for a filter, once. Call before the first socket, so that later forks share the verdict. */
void sandbox_look(void);
/* Call before the program forks, which shows that the filter allows clone. */
void sandbox_note_fork(void);
/*
 * REASON_NONE if the calls that lanes need are safe. Under a filter, the first answer takes a
 * trial. A reason other than REASON_SECCOMP is why that could not start, and the next call tries
 * again.
 */
enum reason sandbox_check(void);
/* What is known without a trial. Both are false under a filter that has not been tried. */
bool sandbox_is_known_to_allow(void);
bool sandbox_is_known_to_forbid(void);

static inline bool sandbox_allows_lanes(void)
{
	return !sandbox_check();
}

#endif
