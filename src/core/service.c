/* The one thread that works while the program is busy elsewhere. */
#include "core/service.h"

#include "core/clock.h"
#include "core/guard.h"
#include "core/os.h"

#include <limits.h>
#include <stdatomic.h>

#define EVENT_BATCH 32

static struct {
	pthread_mutex_t lock; /* guards timers and wakes_at, and starting */
	TAILQ_HEAD(task_list, task) timers;
	int64_t wakes_at; /* 0 while awake: it will look at the timers by itself */
	atomic_bool running;
	int set; /* an epoll set; this and bell are fixed once running */
	int bell;
} service = { .lock = PTHREAD_MUTEX_INITIALIZER };

static void unschedule(struct task *task)
{
	if (task->due)
		TAILQ_REMOVE(&service.timers, task, by_time);
	task->due = 0;
}

/* Deadlines are mostly either imminent or the latest yet, so search from the nearer end. */
static void insert(struct task *task)
{
	struct task *first = TAILQ_FIRST(&service.timers);
	struct task *other = TAILQ_LAST(&service.timers, task_list);

	if (!first || task->due >= other->due) {
		TAILQ_INSERT_TAIL(&service.timers, task, by_time);
	} else if (task->due - first->due < other->due - task->due) {
		while (first->due <= task->due)
			first = TAILQ_NEXT(first, by_time);
		TAILQ_INSERT_BEFORE(first, task, by_time);
	} else {
		while (other->due > task->due)
			other = TAILQ_PREV(other, task_list, by_time);
		TAILQ_INSERT_AFTER(&service.timers, other, task, by_time);
	}
}

void service_schedule(struct task *task, int64_t due)
{
	bool ring = false;

	if (due == NEVER)
		return;
	pthread_mutex_lock(&service.lock);
	if (!task->due || due < task->due) {
		unschedule(task);
		task->due = due;
		insert(task);
		ring = due < service.wakes_at;
		if (ring)
			service.wakes_at = 0;
	}
	pthread_mutex_unlock(&service.lock);
	if (ring)
		os_bell_ring(service.bell);
}

void service_cancel(struct task *task)
{
	pthread_mutex_lock(&service.lock);
	unschedule(task);
	pthread_mutex_unlock(&service.lock);
}

int service_watch(struct task *task, int fd)
{
	return os_epoll_add(service.set, fd, EPOLLIN, task);
}

void service_unwatch(int fd)
{
	os_epoll_ctl(service.set, EPOLL_CTL_DEL, fd, NULL);
}

/* Runs what is due, and returns when the next task will be. */
static int64_t run_timers(void)
{
	int64_t now = clock_now();
	int64_t next;
	struct task *task;

	pthread_mutex_lock(&service.lock);
	service.wakes_at = 0;
	while ((task = TAILQ_FIRST(&service.timers)) && task->due <= now) {
		unschedule(task);
		pthread_mutex_unlock(&service.lock);
		task->run(task, false);
		pthread_mutex_lock(&service.lock);
	}
	next = task ? task->due : NEVER;
	service.wakes_at = next;
	pthread_mutex_unlock(&service.lock);
	return next;
}

static int await_events(struct epoll_event *events, int64_t until)
{
	int64_t left_ms = until == NEVER ? INT_MAX : (until - clock_now()) / MILLISECOND;

	if (left_ms <= 0) {
		struct pollfd set = { .fd = service.set, .events = POLLIN };
		struct timespec left = clock_until(until);

		if (os_ppoll(&set, 1, &left, NULL) <= 0)
			return 0;
		left_ms = 0;
	}
	return os_epoll_wait(service.set, events, EVENT_BATCH, (int)MIN(left_ms, INT_MAX));
}

static void *serve(void *unused)
{
	struct epoll_event events[EVENT_BATCH];
	int count;

	guard_enter();
	pthread_setname_np(pthread_self(), "sidelane");
	/* Any other error means that the program has closed our set: stop, rather than spin. */
	while ((count = await_events(events, run_timers())) >= 0 || count == -EINTR) {
		for (int i = 0; i < count; i++) {
			struct task *task = events[i].data.ptr;

			if (task)
				task->run(task, true);
			else
				os_bell_clear(service.bell);
		}
	}
	return unused;
}

int service_spawn(void *(*run)(void *), void *argument)
{
	sigset_t all;
	sigset_t before;
	pthread_t thread;
	int rc;

	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &before);
	rc = pthread_create(&thread, NULL, run, argument);
	pthread_sigmask(SIG_SETMASK, &before, NULL);
	if (rc)
		return -ENOMEM;
	pthread_detach(thread);
	return 0;
}

static int start(void)
{
	int rc;

	TAILQ_INIT(&service.timers);
	service.wakes_at = 0;
	service.set = os_private_add(os_epoll_create(EPOLL_CLOEXEC));
	service.bell = os_bell_open();
	rc = MIN(service.set, service.bell);
	if (rc >= 0)
		rc = service_watch(NULL, service.bell);
	if (rc >= 0)
		rc = service_spawn(serve, NULL);
	if (rc < 0) {
		os_private_close(service.set);
		os_private_close(service.bell);
		return rc;
	}
	atomic_store(&service.running, true);
	return 0;
}

int service_start(void)
{
	int rc = 0;

	if (atomic_load(&service.running))
		return 0;
	pthread_mutex_lock(&service.lock);
	if (!atomic_load(&service.running))
		rc = start();
	pthread_mutex_unlock(&service.lock);
	return rc;
}

/* The owners of tasks clear their due times themselves. */
void service_after_fork(void)
{
	pthread_mutex_init(&service.lock, NULL);
	atomic_store(&service.running, false);
}
