/* What fork, exec, exit and a change of credentials mean for our sockets. */
#ifndef SIDELANE_PROCESS_PROCESS_H
#define SIDELANE_PROCESS_PROCESS_H

#include "core/reason.h"

/* The fork handlers, for a fork that does not run them. */
void process_before_fork(void);
void process_forked_parent(void);
void process_forked_child(void);
/* Ends every connection, and waits a bounded time for what was written to be delivered. */
void process_finish(void);
/* Leaves nothing that would be lost with this process's memory, until process_resume. */
void process_flush(enum reason reason);
/* Ends every link and the service thread until process_resume, and frees fd unless it is -1. */
void process_pause(enum reason reason, int fd);
/* The same, and waits for a thread that is opening a device, which the change would pass by. */
void process_pause_alone(enum reason reason);
void process_resume(void);
/* Returns every lane to TCP and closes our fds, until budget_has_fds finds room for them again. */
void process_give_way(void);
/* Starts the service thread now, since the program is about to forbid itself new threads. */
void process_start_early(void);
/* Hands every socket over to TCP, and makes no system call of our own from then on. */
void process_restrict(enum reason reason);
/* For service_follow_switch. */
void process_follow_switch(bool is_new_thread);

/* totals.c */

/* Call it before a fork, with the fork gate shut. */
void totals_share(void);
/* Passes the totals on if the path names this same program. The path may be NULL. */
void totals_before_exec(const char *path);
void totals_after_failed_exec(void);
/* At start-up, takes over the totals that this program had before an exec. */
void totals_inherit(void);
/* Gives the totals another fd, if they have this one. */
void totals_vacate(int fd);
/* Gives the fd up for good. Counting goes on, but starts afresh after an exec. */
void totals_close_fd(void);

#endif
