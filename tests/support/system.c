/* Threads, signals, children and counters, for tests. */
#include "support/test.h"

#include <dlfcn.h>
#include <glob.h>
#include <gnu/lib-names.h>
#include <linux/futex.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>

_Atomic int signals_caught;
static _Atomic int jobs_on_stacks;

static void *job_main(void *argument)
{
	struct job *job = argument;

	job->tid = gettid();
	job->result = job->run(job->fd);
	job->error = errno;
	return NULL;
}

static bool is_static(const struct job *job)
{
	extern const char etext, end;

	return (uintptr_t)job > (uintptr_t)&etext && (uintptr_t)job < (uintptr_t)&end;
}

void job_start(struct job *job, long (*run)(int), int fd)
{
	jobs_on_stacks += !is_static(job);
	*job = (struct job){ .run = run, .fd = fd };
	ck_assert_int_eq(pthread_create(&job->thread, NULL, job_main, job), 0);
}

void read_line(const char *path, char *line, int size)
{
	FILE *file = fopen(path, "re");

	if (!file || !fgets(line, size, file))
		line[0] = '\0';
	if (file)
		fclose(file);
}

/*
 * The system call in which the thread sleeps, or -1. The sleep on a lane's futex counts as a poll.
 */
static long sleeping_call(pid_t tid)
{
	char path[64];
	char line[256];
	char *rest;
	long call;

	snprintf(path, sizeof(path), "/proc/self/task/%d/stat", tid);
	read_line(path, line, sizeof(line));
	if (!strstr(line, ") S "))
		return -1;
	snprintf(path, sizeof(path), "/proc/self/task/%d/syscall", tid);
	read_line(path, line, sizeof(line));
	if (!strncmp(line, "running", 7))
		return -1;
	call = strtol(line, &rest, 10);
	/* The second argument is the operation. Locks use the private ones. */
	strtoul(rest, &rest, 16);
	return call == SYS_futex && strtoul(rest, NULL, 16) == FUTEX_WAIT ? SYS_ppoll : call;
}

/* Asleep, and not merely waiting for a lock, for a page or in the device's driver. */
static bool is_asleep(pid_t tid)
{
	long call = sleeping_call(tid);

	return call >= 0 && call != SYS_futex;
}

bool job_is_in_futex(const struct job *job)
{
	return sleeping_call(job->tid) == SYS_futex;
}

void job_await_sleep(struct job *job)
{
	assert_eventually(job->tid && is_asleep(job->tid));
}

static pid_t sleeper;

static long send_to_sleeper(int fd)
{
	job_await_sleep(&(struct job){ .tid = sleeper });
	send_text(fd, "x");
	return 0;
}

void job_start_waker(struct job *job, int fd)
{
	sleeper = gettid();
	job_start(job, send_to_sleeper, fd);
}

long job_join(struct job *job)
{
	ck_assert_int_eq(pthread_join(job->thread, NULL), 0);
	jobs_on_stacks -= !is_static(job);
	errno = job->error;
	return job->result;
}

void assert_jobs_joined(void)
{
	if (jobs_on_stacks)
		ck_abort_msg(
			"a job would write to a stack frame that is gone: join it, or make it static");
}

long receive_byte(int fd)
{
	char byte;

	return api.recv(fd, &byte, 1, 0);
}

long send_until_error(int fd)
{
	static const char chunk[65536];

	while (api.send(fd, chunk, sizeof(chunk), MSG_NOSIGNAL) > 0)
		continue;
	return -1;
}

long accept_one(int listener)
{
	return api.accept(listener, NULL, NULL);
}

static void count_signal(int number)
{
	(void)number;
	signals_caught++;
}

void catch_signal(int number, int flags)
{
	struct sigaction action = { .sa_handler = count_signal, .sa_flags = flags };

	assert_ok(sigaction(number, &action, NULL));
}

long count_sleeps(void)
{
	struct rusage usage;

	getrusage(RUSAGE_THREAD, &usage);
	return usage.ru_nvcsw;
}

int reap(pid_t child)
{
	int status;

	ck_assert_int_eq(waitpid(child, &status, 0), child);
	return status;
}

bool is_iwarp(void)
{
	char type[32];

	read_line("/sys/class/infiniband/siw0/node_type", type, sizeof(type));
	return strstr(type, "RNIC");
}

unsigned long rdma_packets(void)
{
	unsigned long total = 0;
	glob_t found;

	if (glob("/sys/class/infiniband/*/ports/*/hw_counters/sent_pkts", 0, NULL, &found) &&
	    glob("/sys/class/infiniband/*/ports/*/counters/port_xmit_packets", 0, NULL, &found))
		return 0;
	/* The kernel serves these counters from a cache that lives for 10 ms. */
	usleep(20000);
	for (size_t i = 0; i < found.gl_pathc; i++) {
		char line[32];

		read_line(found.gl_pathv[i], line, sizeof(line));
		total += strtoul(line, NULL, 10);
	}
	globfree(&found);
	return total;
}

int count_fds(const char *part)
{
	glob_t found;
	int count = 0;

	assert_ok(glob("/proc/self/fd/*", 0, NULL, &found));
	for (size_t i = 0; i < found.gl_pathc; i++) {
		char target[256] = { 0 };

		if (readlink(found.gl_pathv[i], target, sizeof(target) - 1) > 0)
			count += strstr(target, part) != NULL;
	}
	globfree(&found);
	return count;
}

void rerun_with(const char *variable, const char *value)
{
	pid_t child = fork();

	if (!child) {
		setenv(variable, value, 1);
		setenv("CK_RUN_CASE", tcase_name(), 1);
		dup2(open("/dev/null", O_WRONLY), STDOUT_FILENO);
		execl("/proc/self/exe", "rerun", NULL);
		_exit(EXIT_FAILURE);
	}
	ck_assert_msg(reap(child) == 0, "it failed: run it with %s set to see how", variable);
}

void limit_locked_memory(size_t bytes)
{
	struct rlimit limit;

	assert_ok(getrlimit(RLIMIT_MEMLOCK, &limit));
	limit.rlim_cur = limit.rlim_max = bytes < limit.rlim_max ? bytes : limit.rlim_max;
	assert_ok(setrlimit(RLIMIT_MEMLOCK, &limit));
	if (!geteuid())
		assert_ok(setuid(NOBODY));
	/* Otherwise /proc would hide this process's fds from it. */
	assert_ok(prctl(PR_SET_DUMPABLE, 1));
}

long pinned_kib(void)
{
	FILE *status = fopen("/proc/self/status", "re");
	char line[256];
	long kib = -1;

	while (kib < 0 && fgets(line, sizeof(line), status))
		if (!strncmp(line, "VmPin:", 6))
			kib = strtol(line + 6, NULL, 10);
	fclose(status);
	return kib;
}

long plain_call(long number, long first, long second, long third)
{
	long result;

#ifdef __x86_64__
	__asm__ volatile("syscall"
			 : "=a"(result)
			 : "a"(number), "D"(first), "S"(second), "d"(third)
			 : "rcx", "r11", "memory");
#else
	long (*libc_own)(long, ...) = dlsym(dlopen(LIBC_SO, RTLD_NOW), "syscall");

	result = libc_own(number, first, second, third);
	if (result == -1)
		result = -errno;
#endif
	return result;
}
