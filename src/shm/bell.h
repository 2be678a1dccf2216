/*
 * A thread's doorbell, which another process makes readable. It is a timerfd that never runs: the
 * ringer sets its count of ticks, and the waiter clears that. This costs as little as an eventfd,
 * but neither call can block, whatever the other process does to the fd.
 */
#ifndef SIDELANE_SHM_BELL_H
#define SIDELANE_SHM_BELL_H

#include <stdbool.h>

/* Returns a private fd, or a negative errno. */
int shm_bell_open(void);
/* For an fd from a peer. Only kernels with CONFIG_CHECKPOINT_RESTORE can ring one. */
bool shm_bell_works(int fd);
int shm_bell_ring(int fd);
void shm_bell_clear(int fd);

#endif
