/* The one thread that works while the program is busy elsewhere. */
#include "core/service.h"

#include "core/board.h"
#include "core/clock.h"
#include "core/guard.h"
#include "core/opening.h"
#include "core/os.h"
#include "core/sanitizer.h"
#include "core/savings.h"
#include "core/self.h"

#include <limits.h>
#include <link.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/stat.h>

#define EVENT_BATCH 32
/* Enough to load and call the RDMA libraries. The usual 8 MiB would count against the program. */
#define STACK_SIZE KIB(128)

static PER_PROCESS struct {
	pthread_mutex_t lock; /* guards all but the atomics */
	struct timers timers;
	int64_t wakes_at; /* 0 while awake: it will look at the timers by itself */
	atomic_bool running;
	atomic_bool stopping;
	_Atomic enum reason failure;
	struct service_thread thread;
	int set; /* an epoll set, or -1; this and eventfd are fixed while running */
	int eventfd;
} service = { .set = -1, .eventfd = -1 };

void (*service_stop_for_good)(void);
void (*service_follow_switch)(bool is_new_thread);

static void check_company(struct task *task, bool readable);

static struct task company = { .run = check_company };
static pthread_key_t main_key;
static bool has_main_key;
static atomic_size_t stack_size;

static bool is_scheduled(const struct task *task)
{
	return task->timer.due && task->forks == self_forks;
}

static void unschedule(struct task *task)
{
	if (is_scheduled(task))
		timers_remove(&service.timers, &task->timer);
	task->timer.due = 0;
}

void service_schedule(struct task *task, int64_t due)
{
	bool ring = false;

	if (due == NEVER)
		return;
	pthread_mutex_lock(&service.lock);
	if (!is_scheduled(task) || due < task->timer.due) {
		unschedule(task);
		task->timer.due = due;
		task->forks = self_forks;
		timers_add(&service.timers, &task->timer);
		ring = due < service.wakes_at;
		if (ring)
			service.wakes_at = 0;
	}
	pthread_mutex_unlock(&service.lock);
	if (ring)
		os_eventfd_signal(service.eventfd);
}

void service_cancel(struct task *task)
{
	pthread_mutex_lock(&service.lock);
	unschedule(task);
	pthread_mutex_unlock(&service.lock);
}

int service_watch(struct task *task, int fd, uint32_t events)
{
	int rc;

	pthread_mutex_lock(&service.lock);
	sanitizer_hand_over(task);
	rc = os_epoll_add(service.set, fd, events, task);
	pthread_mutex_unlock(&service.lock);
	return rc;
}

void service_unwatch(int fd)
{
	pthread_mutex_lock(&service.lock);
	os_epoll_ctl(service.set, EPOLL_CTL_DEL, fd, NULL);
	pthread_mutex_unlock(&service.lock);
}

/* Runs what is due, and returns when the next task will be. */
static int64_t run_timers(void)
{
	int64_t now = clock_now();
	int64_t next;
	struct timer *first;

	pthread_mutex_lock(&service.lock);
	service.wakes_at = 0;
	while ((first = timers_first(&service.timers)) && first->due <= now) {
		struct task *task = container_of(first, struct task, timer);

		unschedule(task);
		pthread_mutex_unlock(&service.lock);
		task->run(task, false);
		pthread_mutex_lock(&service.lock);
	}
	next = first ? first->due : NEVER;
	service.wakes_at = next;
	pthread_mutex_unlock(&service.lock);
	return next;
}

/* Ends early if there are events. */
COLD static void sample_sleep(void)
{
	struct pollfd set = { .fd = service.set, .events = POLLIN };
	int64_t before = clock_read(CLOCK_THREAD_CPUTIME_ID);
	int rc = os_result(os_ppoll(&set, 1, &(struct timespec){ .tv_nsec = SAMPLE_SLEEP }, NULL));

	/* A call that fails, as under a limit of no fds, counts too, so that the samples end. */
	if (rc <= 0 && rc != -EINTR)
		savings_note_sleep_cost(clock_read(CLOCK_THREAD_CPUTIME_ID) - before);
}

static int await_events(struct epoll_event *events, int64_t until)
{
	int64_t left_ms = until == NEVER ? INT_MAX : (until - clock_now()) / MILLISECOND;

	if (left_ms > 0 && savings_wants_samples()) {
		sample_sleep();
		left_ms = 0;
	} else if (left_ms <= 0) {
		struct pollfd set = { .fd = service.set, .events = POLLIN };
		struct timespec left = clock_until(until);
		int rc = os_result(os_ppoll(&set, 1, &left, NULL));

		if (rc <= 0)
			return rc == -EINTR ? rc : 0;
		left_ms = 0;
	}
	return os_epoll_wait(service.set, events, EVENT_BATCH, (int)MIN(left_ms, INT_MAX));
}

/* The thread is detached if thread is NULL, and has the usual stack if size is 0. */
static int spawn(pthread_t *thread, size_t size, void *(*run)(void *), void *argument)
{
	pthread_attr_t attributes;
	pthread_t detached;
	sigset_t all;
	sigset_t before;
	int rc;

	pthread_attr_init(&attributes);
	if (!thread)
		pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
	if (size)
		pthread_attr_setstacksize(&attributes, size);
	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &before);
	rc = pthread_create(thread ? thread : &detached, &attributes, run, argument);
	pthread_sigmask(SIG_SETMASK, &before, NULL);
	pthread_attr_destroy(&attributes);
	return -rc;
}

static int add_thread_locals(struct dl_phdr_info *object, size_t info_size, void *total)
{
	(void)info_size;
	for (size_t i = 0; i < object->dlpi_phnum; i++) {
		const ElfW(Phdr) *header = &object->dlpi_phdr[i];

		if (header->p_type == PT_TLS)
			*(size_t *)total += header->p_memsz + header->p_align;
	}
	return 0;
}

/*
 * glibc takes the thread-local variables of the program and its first libraries out of each stack.
 * They are measured at start-up, since the loader's lock may stay taken in a forked child.
 */
__attribute__((constructor)) static void choose_stack_size(void)
{
	size_t size = STACK_SIZE;

	dl_iterate_phdr(add_thread_locals, &size);
	stack_size = size;
}

static int spawn_small(pthread_t *thread, void *(*run)(void *), void *argument)
{
	int rc = spawn(thread, stack_size, run, argument);

	/* A tunable of glibc's can set aside more thread-local storage than we can see. */
	if (rc == -EINVAL)
		rc = spawn(thread, 0, run, argument);
	return rc ? -ENOMEM : 0;
}

static void *exit_as_last_thread(void *unused)
{
	(void)unused;
	exit(EXIT_SUCCESS);
}

/* With the service thread gone, libc ends the process at the right moment by itself. */
static void *stop_for_good(void *unused)
{
	service_stop_for_good();
	return unused;
}

/*
 * The task directory has a link for each thread, the ended main one included, and two more.
 * The program's exit handlers get a stack of the usual size.
 */
static void check_company(struct task *task, bool readable)
{
	void *(*run)(void *) = NULL;
	struct stat tasks;

	(void)readable;
	if (stat("/proc/self/task", &tasks))
		run = service_stop_for_good ? stop_for_good : NULL;
	else if (tasks.st_nlink <= 4)
		run = exit_as_last_thread;
	if (!run || spawn(NULL, 0, run, NULL))
		service_schedule(task, clock_now() + LAST_THREAD_CHECK);
}

/* A process ends with its last thread. Once the main one has gone, ours must not count. */
static void on_main_thread_end(void *unused)
{
	(void)unused;
	if (gettid() == getpid())
		service_schedule(&company, clock_now() + LAST_THREAD_CHECK);
}

__attribute__((constructor)) static void watch_main_thread(void)
{
	has_main_key = !pthread_key_create(&main_key, on_main_thread_end);
	if (has_main_key)
		pthread_setspecific(main_key, &main_key);
}

static void serve(void)
{
	struct epoll_event events[EVENT_BATCH];
	int64_t checked_at = clock_coarse();
	int count;

	pthread_setname_np(pthread_self(), "sidelane");
	if (service_follow_switch)
		service_follow_switch(true);
	/* Any other error means that the program has closed our set: stop, rather than spin. */
	while ((count = await_events(events, run_timers())) >= 0 || count == -EINTR) {
		for (int i = 0; i < count; i++) {
			struct task *task = events[i].data.ptr;

			if (task) {
				sanitizer_take_over(task);
				task->run(task, true);
			} else {
				os_eventfd_clear(service.eventfd);
			}
		}
		if (atomic_load(&service.stopping))
			break;
		/* A signal that came while this thread was awake has interrupted nothing. */
		if (service_follow_switch &&
		    (count == -EINTR || clock_coarse() - checked_at >= SWITCH_CHECK)) {
			checked_at = clock_coarse();
			service_follow_switch(false);
		}
	}
	pthread_mutex_lock(&service.lock);
	service.wakes_at = 0;
	pthread_mutex_unlock(&service.lock);
}

int service_spawn(void *(*run)(void *), void *argument)
{
	return spawn_small(NULL, run, argument);
}

static void *run_joinable(void *argument)
{
	struct service_thread *thread = argument;

	guard_enter();
	thread->id = os_call(gettid);
	thread->run();
	return NULL;
}

int service_spawn_joinable(struct service_thread *thread, void (*run)(void))
{
	thread->run = run;
	return spawn_small(&thread->handle, run_joinable, thread);
}

void service_join(struct service_thread *thread)
{
	struct naps naps = { 0 };

	pthread_join(thread->handle, NULL);
	/* A joined thread still counts for a moment, and unshare wants a process without any. */
	naps.deadline = clock_now() + THREAD_GONE_WAIT;
	while (!os_call(tgkill, getpid(), thread->id) && os_nap(&naps))
		continue;
}

static void close_fds(void)
{
	os_private_close(service.set);
	os_private_close(service.eventfd);
	service.set = -1;
	service.eventfd = -1;
}

static int open_fds(void)
{
	int rc;

	close_fds();
	service.set = OPEN_PRIVATE(os_epoll_create(EPOLL_CLOEXEC));
	service.eventfd = OPEN_PRIVATE(os_eventfd_open());
	rc = MIN(service.set, service.eventfd);
	if (rc >= 0)
		rc = os_epoll_add(service.set, service.eventfd, EPOLLIN, NULL);
	if (rc < 0)
		close_fds();
	return rc;
}

static int start(void)
{
	int saved_errno = errno;
	int rc = service.set < 0 || service.eventfd < 0 ? open_fds() : 0;

	if (rc) {
		service.failure = reason_of_shortage(rc);
		return rc;
	}
	/* pthread_create gives EAGAIN for a lack of memory too, but mmap has then set errno. */
	errno = 0;
	rc = service_spawn_joinable(&service.thread, serve);
	if (rc)
		service.failure = errno == ENOMEM ? REASON_RESOURCES : REASON_NO_THREAD;
	errno = saved_errno;
	atomic_store(&service.running, !rc);
	return rc;
}

enum reason service_failure(void)
{
	return service.failure;
}

int service_start(void)
{
	int rc = 0;

	/* Every attempt at a lane comes here, so the counters return as soon as the lanes do. */
	board_reopen_fd();
	if (atomic_load(&service.running))
		return 0;
	pthread_mutex_lock(&service.lock);
	if (!atomic_load(&service.running))
		rc = start();
	pthread_mutex_unlock(&service.lock);
	return rc;
}

bool service_is_running(void)
{
	return atomic_load(&service.running);
}

void service_stop(void)
{
	if (!atomic_load(&service.running))
		return;
	atomic_store(&service.stopping, true);
	os_eventfd_signal(service.eventfd);
	service_join(&service.thread);
	atomic_store(&service.stopping, false);
	atomic_store(&service.running, false);
}

void service_vacate(int fd, bool idle)
{
	pthread_mutex_lock(&service.lock);
	if (idle)
		close_fds();
	else if (fd == service.set)
		service.set = os_private_renumber(fd);
	else if (fd == service.eventfd)
		service.eventfd = os_private_renumber(fd);
	pthread_mutex_unlock(&service.lock);
}

void service_before_fork(void)
{
	sanitizer_lock_for_fork(&service.lock);
}

void service_after_fork(void)
{
	sanitizer_unlock_after_fork(&service.lock);
}

void service_reset(void)
{
	sanitizer_forget_lock(&service.lock);
	service.set = service.eventfd = -1;
	if (has_main_key)
		pthread_setspecific(main_key, &main_key);
}
