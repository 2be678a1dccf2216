/* The service thread: runs tasks when their time comes or their fd is readable. */
#ifndef SIDELANE_CORE_SERVICE_H
#define SIDELANE_CORE_SERVICE_H

#include "core/reason.h"
#include "core/timers.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

/*
 * A task may run once more after it was cancelled or unwatched, so its memory is never freed and
 * a needless run is harmless. It runs with no lock held.
 */
struct task {
	void (*run)(struct task *task, bool readable);
	/* Guarded by the service's lock. */
	struct timer timer; /* due is 0 when not scheduled */
	unsigned int forks; /* self_forks when scheduled, so that a child ignores older timers */
};

/* A thread of ours that can be joined. */
struct service_thread {
	pthread_t handle;
	void (*run)(void);
	atomic_int id;
};

/* Starts the thread on first need. Nothing can be watched until this has succeeded. */
int service_start(void);
/* Why service_start has last failed. */
enum reason service_failure(void);
bool service_is_running(void);
/* Ends the thread, which the caller must keep others from starting. Tasks wait for the next. */
void service_stop(void);
/*
 * The shim sets this. Another thread calls it if the main one has ended, and there is no /proc to
 * tell when ours is the last.
 */
extern void (*service_stop_for_good)(void);
/* The shim sets this too. The thread calls it at its start, when interrupted, and now and then. */
extern void (*service_follow_switch)(bool is_new_thread);
/* While stopped: lets go of fd if it is the service's own. If idle, nothing is being watched. */
void service_vacate(int fd, bool idle);
/* Runs the task at that time, or earlier if it is already due earlier. */
void service_schedule(struct task *task, int64_t due);
void service_cancel(struct task *task);
/* Runs the task whenever fd has these epoll events. */
int service_watch(struct task *task, int fd, uint32_t events);
void service_unwatch(int fd);
/* Starts a detached thread with a small stack and no signals, for work that may block. */
int service_spawn(void *(*run)(void *), void *argument);
/* The same for a thread that service_join must then wait for. */
int service_spawn_joinable(struct service_thread *thread, void (*run)(void));
/* Returns once the kernel no longer counts the thread. */
void service_join(struct service_thread *thread);
/* In a child, which has neither the thread nor its fds. */
void service_reset(void);
/* For the parent. They do something only under TSan. */
void service_before_fork(void);
void service_after_fork(void);

#endif
