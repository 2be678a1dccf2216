/*
 * Does the slow part of a lane's first use of a device on a short-lived thread, so that the service
 * thread is always free to return lanes and to stop.
 */
#include "rdma/opener.h"

#include "core/os.h"
#include "rdma/device.h"
#include "rdma/library.h"
#include "rdma/rdma.h"

#include <fcntl.h>
#include <linux/close_range.h>
#include <stdlib.h>

#define ADDRESSES_MAX 16
/* The command finds the service thread by its name, which a new thread inherits. */
#define THREAD_NAME "rdma-opener"

struct job {
	union addr local;      /* with port 0 */
	unsigned int closings; /* device_closings when it began */
	bool needs_survey;
	bool has_surveyor;
	int result;
};

static void collect(struct task *task, bool readable);

static struct task collector = { .run = collect };
/* The service thread's, or while that is stopped, the thread's that stopped it. */
static PER_PROCESS struct {
	struct job job; /* the two threads', until has_ended */
	struct service_thread surveyor;
	struct service_thread thread;
	bool has_thread;
	atomic_bool has_ended;
	struct job last; /* that has ended */
	unsigned int jobs_ended;
	union addr ready[ADDRESSES_MAX]; /* the latest addresses whose devices were opened */
	unsigned int ready_count;
	struct task **waiters;
	size_t waiter_count;
} opener;

/* Binding an id makes librdmacm open its own context, and tells which device it is. */
static int open_device(struct job *job)
{
	struct rdma_cm_id *id;
	int rc;

	library_enter();
	rc = rdma_create_id(NULL, &id, NULL, RDMA_PS_TCP) ? last_error() : 0;
	if (!rc) {
		rc = rdma_bind_addr(id, &job->local.sa) ? last_error() : 0;
		device_notice(id, false);
		/* A lane has no use for an iWARP device, as its own bind will tell it. */
		if (!rc && id->verbs && !device_is_iwarp_at(id))
			rc = device_open(id, job->closings);
		rdma_destroy_id(id);
	}
	library_leave();
	return rc;
}

/*
 * The loader opens files where the shim cannot move them, and the survey keeps no fd. So it gets
 * an empty fd table of its own, which the program's closes cannot reach. That needs Linux 5.9.
 * This thread can then use none of our fds, not even to wake the service thread.
 */
static void survey_apart(void)
{
	bool has_own_fds = !os_call(close_range, 0, ~0U, CLOSE_RANGE_UNSHARE);

	pthread_setname_np(pthread_self(), THREAD_NAME);
	/* A warning of libibverbs' that could not be written would mark the program's stderr. */
	if (has_own_fds)
		os_fcntl(os_call(openat, AT_FDCWD, "/dev/null", O_WRONLY), F_DUPFD, STDERR_FILENO);
	opener.job.result = device_survey(has_own_fds);
}

static void do_job(struct job *job)
{
	if (job->has_surveyor)
		service_join(&opener.surveyor);
	else if (job->needs_survey)
		job->result = device_survey(false);
	if (!job->result && job->closings == device_closings())
		job->result = open_device(job);
}

static void work(void)
{
	pthread_setname_np(pthread_self(), THREAD_NAME);
	do_job(&opener.job);
	opener.has_ended = true;
	service_schedule(&collector, 1);
}

static void end_job(void)
{
	if (opener.job.needs_survey)
		opener.ready_count = 0;
	if (opener.job.closings != device_closings())
		opener.job.result = 0;
	else if (!opener.job.result)
		opener.ready[opener.ready_count++ % ADDRESSES_MAX] = opener.job.local;
	opener.last = opener.job;
	opener.jobs_ended++;
	for (size_t i = 0; i < opener.waiter_count; i++)
		service_schedule(opener.waiters[i], 1);
	opener.waiter_count = 0;
}

void rdma_await_opener(void)
{
	if (!opener.has_thread)
		return;
	service_join(&opener.thread);
	opener.has_thread = false;
	opener.has_ended = false;
	end_job();
}

static void collect(struct task *task, bool readable)
{
	(void)task;
	(void)readable;
	if (opener.has_ended)
		rdma_await_opener();
}

static void start_job(const union addr *local, bool needs_survey)
{
	opener.job = (struct job){ *local, device_closings(), needs_survey, false, 0 };
	if (needs_survey)
		opener.job.has_surveyor = !service_spawn_joinable(&opener.surveyor, survey_apart);
	opener.has_thread = !service_spawn_joinable(&opener.thread, work);
	if (opener.has_thread)
		return;
	/* The program has forbidden itself new threads. */
	do_job(&opener.job);
	end_job();
}

static bool is_ready(const union addr *local)
{
	for (size_t i = 0; i < MIN(opener.ready_count, ADDRESSES_MAX); i++)
		if (addr_equal(&opener.ready[i], local))
			return true;
	return false;
}

static bool add_waiter(struct task *waiter)
{
	struct task **waiters;

	for (size_t i = 0; i < opener.waiter_count; i++)
		if (opener.waiters[i] == waiter)
			return true;
	waiters = reallocarray(opener.waiters, opener.waiter_count + 1, sizeof(struct task *));
	if (!waiters)
		return false;
	waiters[opener.waiter_count++] = waiter;
	opener.waiters = waiters;
	return true;
}

/* A ticket is the number of the first job that ends after its holder began to wait. */
int opener_ask(const union addr *local, struct task *waiter, unsigned int *ticket)
{
	union addr address = addr_with_port(local, 0);
	bool needs_survey = device_needs_survey();

	if (!needs_survey && is_ready(&address))
		return 0;
	if (*ticket && opener.jobs_ended >= *ticket && opener.last.result &&
	    addr_equal(&opener.last.local, &address))
		return opener.last.result;
	if (!add_waiter(waiter))
		return -ENOMEM;
	if (!*ticket)
		*ticket = opener.jobs_ended + 1;
	if (!opener.has_thread)
		start_job(&address, needs_survey);
	return -EINPROGRESS;
}

void opener_forget(void)
{
	opener.ready_count = 0;
}
