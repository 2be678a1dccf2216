/* One end of a test: a thread for each connection, and what they share with the main thread. */
#include "run.h"

#include "pattern.h"

#include <errno.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>

/* Populated, so that no page fault is measured. */
static void *allocate(size_t size)
{
	void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE,
			    MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);

	return memory == MAP_FAILED ? NULL : memory;
}

int run_init(struct run *run, const struct plan *plan)
{
	pthread_condattr_t monotonic;

	run->plan = *plan;
	run->calls = transport_for(plan);
	pthread_mutex_init(&run->lock, NULL);
	pthread_condattr_init(&monotonic);
	pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
	pthread_cond_init(&run->changed, &monotonic);
	pthread_condattr_destroy(&monotonic);
	run->workers = allocate(plan->parallel * sizeof(*run->workers));
	if (!run->workers)
		return run_fail(run, "out of memory");
	for (unsigned int i = 0; i < plan->parallel; i++) {
		struct worker *worker = &run->workers[i];

		worker->run = run;
		worker->index = i;
		worker->fd = worker->listener = -1;
		worker->buffer = allocate(plan->size);
		if (!worker->buffer)
			return run_fail(run, "out of memory");
		pattern_fill(worker->buffer, plan->size, i, 0);
	}
	return 0;
}

static void *thread_main(void *data)
{
	struct worker *worker = data;

	worker->run->work(worker);
	return NULL;
}

int run_spawn(struct run *run, int (*work)(struct worker *worker))
{
	run->work = work;
	for (unsigned int i = 0; i < run->plan.parallel; i++) {
		pthread_t thread;
		int error = pthread_create(&thread, NULL, thread_main, &run->workers[i]);

		if (error)
			return run_fail(run, "cannot start a thread: %s", strerror(error));
		pthread_detach(thread);
	}
	return 0;
}

bool run_await(struct run *run, int64_t deadline)
{
	struct timespec until = { deadline / SECOND, deadline % SECOND };
	bool done;

	pthread_mutex_lock(&run->lock);
	while (!(done = run->arrived == run->plan.parallel || run->failure[0]))
		if (pthread_cond_timedwait(&run->changed, &run->lock, &until))
			break;
	pthread_mutex_unlock(&run->lock);
	return done;
}

void run_start(struct run *run)
{
	pthread_mutex_lock(&run->lock);
	run->arrived = 0;
	run->started = clock_now();
	pthread_cond_broadcast(&run->changed);
	pthread_mutex_unlock(&run->lock);
}

const char *run_failure(struct run *run)
{
	bool failed;

	pthread_mutex_lock(&run->lock);
	failed = run->failure[0];
	pthread_mutex_unlock(&run->lock);
	return failed ? run->failure : NULL;
}

struct carriage run_carriage(struct run *run)
{
	struct carriage carriage;

	pthread_mutex_lock(&run->lock);
	carriage = run->carriage;
	pthread_mutex_unlock(&run->lock);
	return carriage;
}

uint64_t run_received(const struct run *run)
{
	uint64_t bytes = 0;

	for (unsigned int i = 0; i < run->plan.parallel; i++)
		bytes += counter_get(&run->workers[i].received);
	return bytes;
}

int run_fail(struct run *run, const char *format, ...)
{
	char text[sizeof(run->failure)] = "";
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(text, sizeof(text), format, arguments);
	va_end(arguments);
	pthread_mutex_lock(&run->lock);
	if (!run->failure[0])
		memcpy(run->failure, text, sizeof(text));
	pthread_cond_broadcast(&run->changed);
	pthread_mutex_unlock(&run->lock);
	return -1;
}

int worker_fail(struct worker *worker, const char *attempt)
{
	struct run *run = worker->run;
	char why[SIDELANE_REASON_MAX];

	run->calls->explain(worker->fd, errno, why);
	return run_fail(run, "cannot %s over %s: %s", attempt, over_names[run->plan.over], why);
}

int worker_open(struct worker *worker)
{
	const struct run *run = worker->run;

	worker->fd =
		run->calls->socket(worker->server.sa.sa_family,
				   plan_uses_datagrams(&run->plan) ? SOCK_DGRAM : SOCK_STREAM, 0);
	return worker->fd < 0 ? worker_fail(worker, "open a socket") : 0;
}

int worker_verify(struct worker *worker, const uint8_t *data, size_t size, uint64_t position)
{
	size_t right = pattern_match(data, size, worker->index, position);

	if (right == size)
		return 0;
	return run_fail(worker->run, "corrupt data: byte %" PRIu64 " of connection %u is wrong",
			position + right, worker->index + 1);
}

void worker_account(struct worker *worker)
{
	struct run *run = worker->run;
	struct carriage now = run->calls->carriage(worker->fd);
	/* An earlier reason is the cause; a later one may only tell that the connection ended. */
	const char *reason = worker->base.reason[0] ? worker->base.reason : now.reason;

	pthread_mutex_lock(&run->lock);
	run->carriage.fast_bytes += now.fast_bytes - worker->base.fast_bytes;
	run->carriage.posts += now.posts - worker->base.posts;
	run->carriage.carriers |= now.carriers | worker->base.carriers;
	if (!run->carriage.reason[0])
		memcpy(run->carriage.reason, reason, sizeof(run->carriage.reason));
	pthread_mutex_unlock(&run->lock);
	worker->base = now;
}

void worker_await_start(struct worker *worker)
{
	struct run *run = worker->run;

	pthread_mutex_lock(&run->lock);
	if (++run->arrived == run->plan.parallel)
		pthread_cond_broadcast(&run->changed);
	while (!run->started)
		pthread_cond_wait(&run->changed, &run->lock);
	pthread_mutex_unlock(&run->lock);
}

void worker_end(struct worker *worker, int64_t when)
{
	struct run *run = worker->run;

	pthread_mutex_lock(&run->lock);
	run->ended = MAX(run->ended, when);
	if (++run->arrived == run->plan.parallel)
		pthread_cond_broadcast(&run->changed);
	pthread_mutex_unlock(&run->lock);
}
