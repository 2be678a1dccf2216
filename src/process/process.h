/* What fork, exec, exit and a change of credentials mean for our sockets. */
#ifndef SIDELANE_PROCESS_PROCESS_H
#define SIDELANE_PROCESS_PROCESS_H

#include "core/reason.h"

/* The fork handlers, for a fork that does not run them. */
void process_before_fork(void);
void process_after_fork(bool child);
/* Ends every connection, and waits a bounded time for what was written to be delivered. */
void process_finish(void);

#endif
