/* Facts about this process that every layer needs. src/process keeps them up to date. */
#ifndef SIDELANE_CORE_SELF_H
#define SIDELANE_CORE_SELF_H

#include "core/util.h"

#include <stdatomic.h>
#include <stdbool.h>

/* The pid, without a system call. It is 0 before our constructor, and in a restricted child. */
extern atomic_int self_id;
/* Grows in each child. A signal handler may fork during a sleep, and its child return to that. */
extern unsigned int self_forks;
/* The program has installed a seccomp filter, which may forbid even getpid. */
extern atomic_bool self_restricted;
/* No inherited filter kills for the system calls of lanes, as core/sandbox.c has found. */
extern atomic_bool self_is_cleared;
/* The program can reach libc past the shim, which therefore follows no new socket. */
extern atomic_bool self_stays_on_tcp;
/* The shim follows real TCP sockets, and is not in direct mode. */
extern bool self_has_lanes;
/* The operator's switch, as the service thread last saw it. No other thread writes it. */
extern atomic_bool self_is_off;
/* How many calls have paused the lanes, and are yet to resume them. */
extern atomic_int self_pauses;
extern atomic_bool self_exiting;
extern THREAD_LOCAL bool self_is_exiting_thread;
/* Until when self_await_exit holds other threads, or 0. */
extern _Atomic int64_t self_hold_until;

/* False in a child that shares or copied our memory without running the fork handlers. */
bool self_is_owner(void);
/*
 * Call with no lock held, before a call returns an error or an end of file. If an exit has just
 * ended the lanes, this holds the thread: on TCP it would have died before it saw the result.
 */
void self_await_exit(void);

#endif
