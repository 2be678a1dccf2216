/*
 * The monotonic clock that Sidelane reads, which a test can hold still and move forward.
 *
 * This file defines clock_gettime, and the loader prefers it to libc's. It passes the real time on
 * until a test first holds or advances the clock. Children that are forked after that share the
 * clock.
 */
#include "support/test.h"

#include "core/clock.h"

#include <dlfcn.h>
#include <glob.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/syscall.h>

/*
 * Each reading moves a held clock by this much, or a wait that spins until a deadline would never
 * end. Time then depends on how much work is done, and not on how fast the host does it.
 */
#define TICK MICROSECOND

/* glibc's signal for setuid, which no thread can block. Its handler ignores a queued one. */
#define UNBLOCKABLE_SIGNAL (__SIGRTMIN + 1)

/* All accesses are relaxed, so that reading the time hides no race from TSan. */
#define load(field) atomic_load_explicit(&(field), memory_order_relaxed)
#define store(field, value) atomic_store_explicit(&(field), value, memory_order_relaxed)
#define add(field, value) atomic_fetch_add_explicit(&(field), value, memory_order_relaxed)

struct test_clock {
	_Atomic int64_t latest; /* the highest reading so far */
	_Atomic int64_t offset; /* from the real clock, while this one runs */
	atomic_bool held;
};

static struct test_clock *_Atomic controlled;

_Thread_local long clock_readings;

static int read_real(clockid_t id, struct timespec *now)
{
	static __typeof__(&clock_gettime) _Atomic real;

	if (!load(real))
		store(real, dlsym(RTLD_NEXT, "clock_gettime"));
	return load(real)(id, now);
}

static int64_t real_now(void)
{
	struct timespec now;

	read_real(CLOCK_MONOTONIC, &now);
	return now.tv_sec * SECOND + now.tv_nsec;
}

static int64_t read_controlled(struct test_clock *clock, int64_t tick)
{
	/*
	 * First, so that a thread that is preempted here cannot bring a later time to a held clock.
	 */
	int64_t now = real_now();
	int64_t latest = load(clock->latest);

	if (load(clock->held))
		return add(clock->latest, tick) + tick;
	now += load(clock->offset);
	while (latest < now &&
	       !atomic_compare_exchange_weak_explicit(&clock->latest, &latest, now,
						      memory_order_relaxed, memory_order_relaxed))
		continue;
	return latest < now ? now : latest;
}

/* NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name) */
__attribute__((visibility("default"))) int clock_gettime(clockid_t id, struct timespec *now)
{
	struct test_clock *clock = atomic_load_explicit(&controlled, memory_order_acquire);
	int64_t time;

	if (!clock || (id != CLOCK_MONOTONIC && id != CLOCK_MONOTONIC_COARSE))
		return read_real(id, now);
	clock_readings += id == CLOCK_MONOTONIC;
	time = read_controlled(clock, id == CLOCK_MONOTONIC ? TICK : 0);
	*now = (struct timespec){ time / SECOND, time % SECOND };
	return 0;
}

static struct test_clock *take_control(void)
{
	if (!controlled) {
		void *memory = mmap(NULL, sizeof(struct test_clock), PROT_READ | PROT_WRITE,
				    MAP_SHARED | MAP_ANONYMOUS, -1, 0);

		ck_assert_ptr_ne(memory, MAP_FAILED);
		controlled = memory;
	}
	return controlled;
}

long now_ms(void)
{
	return real_now() / MILLISECOND;
}

long sidelane_ms(void)
{
	return clock_coarse() / MILLISECOND;
}

void hold_clock(void)
{
	struct test_clock *clock = take_control();

	read_controlled(clock, 0);
	store(clock->held, true);
}

void release_clock(void)
{
	struct test_clock *clock = controlled;

	if (!clock || !load(clock->held))
		return;
	store(clock->offset, read_controlled(clock, 0) - real_now());
	store(clock->held, false);
}

/* Whether the thread with this stat file is a service thread that is in one of these states. */
static bool is_service_thread(const char *path, const char *states)
{
	static const char name[] = "(sidelane"; /* the shim's goes on with "-on" or "-off" */
	char line[128];
	const char *found;

	read_line(path, line, sizeof(line));
	found = strstr(line, name);
	return found && strchr(states, strchr(found, ')')[2]);
}

/*
 * The service thread sleeps for the real time that was left until its next timer. A signal ends
 * that sleep, and the thread reads the clock again and runs what is due before its next one.
 */
void await_timers(pid_t process)
{
	siginfo_t queued = { .si_signo = UNBLOCKABLE_SIGNAL, .si_code = SI_QUEUE };
	char pattern[64];
	glob_t found;

	snprintf(pattern, sizeof(pattern), "/proc/%d/task/*/stat", process);
	if (glob(pattern, 0, NULL, &found))
		return;
	for (size_t i = 0; i < found.gl_pathc; i++) {
		const char *path = found.gl_pathv[i];
		long thread = strtol(path + strcspn(pattern, "*"), NULL, 10);

		if (!is_service_thread(path, "RDS"))
			continue;
		assert_eventually(!is_service_thread(path, "RD"));
		syscall(SYS_rt_tgsigqueueinfo, (long)process, thread, UNBLOCKABLE_SIGNAL, &queued);
		assert_eventually(!is_service_thread(path, "RD"));
	}
	globfree(&found);
}

void advance_clock(long milliseconds)
{
	struct test_clock *clock = take_control();

	/* Work that is already under way must set its deadlines from the old time. */
	await_timers(getpid());
	if (load(clock->held))
		add(clock->latest, milliseconds * MILLISECOND);
	else
		add(clock->offset, milliseconds * MILLISECOND);
	await_timers(getpid());
}

void pass_a_millisecond(void)
{
	struct test_clock *clock = controlled;

	usleep(1000);
	if (clock && load(clock->held))
		advance_clock(1);
}

void settle_service_thread(void)
{
	if (api.lanes != SIDELANE_SHM)
		return;
	hold_clock();
	advance_clock(2 * YOUNG_SPAN / MILLISECOND);
}
