/* Spins only while spinning pays. */
#include "socket/spin.h"

#include "core/guard.h"
#include "core/os.h"
#include "lane/flow.h"

#include <fcntl.h>
#include <stdlib.h>

#define SPAN_WHEN_BUSY (50 * MICROSECOND)
#define SPAN_WHEN_IDLE (5 * MICROSECOND)
#define IDLE_SLEEP MILLISECOND

/* A spin that fails costs as much as several that pay have saved. */
#define CREDIT_MAX 32
#define FAILURE_COST 4
#define SKIPS_MAX 256U

/* A yield that takes this long has given a time slice to some other process. */
#define YIELD_LOST (500 * MICROSECOND)
#define YIELD_REST (500 * MILLISECOND)

THREAD_LOCAL unsigned int pace_writes;

static THREAD_LOCAL struct {
	int64_t yields_from;
	bool slept_long;
	int debt; /* spinning stops at CREDIT_MAX */
	unsigned int skips_left;
	unsigned int skips; /* between trials, which doubles each time that one fails */
} spinner;

/* Reads a small file whose path is given in two parts. */
static void read_text(const char *directory, const char *name, char *text, size_t size)
{
	char path[PATH_MAX / 8];
	int fd;

	memset(text, 0, size);
	if (strlen(directory) + strlen(name) >= sizeof(path))
		return;
	stpcpy(stpcpy(path, directory), name);
	fd = os_call(openat, AT_FDCWD, path, O_RDONLY | O_CLOEXEC);
	if (fd < 0)
		return;
	os_call(read, fd, text, size - 1);
	os_close(fd);
}

/* In cgroup v2 a limit is "QUOTA PERIOD", and none is "max PERIOD". */
static bool limits_to_one_cpu(const char *group)
{
	char text[64];
	char *rest;
	long quota;

	read_text(group, "/cpu.max", text, sizeof(text));
	quota = strtol(text, &rest, 10);
	return quota > 0 && quota <= strtol(rest, NULL, 10);
}

static bool find_quota(void)
{
	static const char root[] = "/sys/fs/cgroup";
	char group[PATH_MAX / 8];
	char list[sizeof(group) - sizeof(root)];
	char *line;
	char *end;

	read_text("/proc/self", "/cgroup", list, sizeof(list));
	line = strstr(list, "0::/");
	end = stpcpy(group, root);
	if (line) {
		line[strcspn(line, "\n")] = '\0';
		stpcpy(end, line + strlen("0::"));
	}
	while (!limits_to_one_cpu(group)) {
		char *slash = strrchr(group, '/');

		if (slash < end)
			return false;
		*slash = '\0';
	}
	return true;
}

/* Spinning would spend such a quota, and the process would then be stopped for milliseconds. */
static bool is_on_a_quota(void)
{
	static atomic_int answer = -1;

	if (answer < 0)
		answer = find_quota();
	return answer;
}

int64_t spin_span(void)
{
	if (lane_mode == LANES_NONE)
		return spinner.slept_long ? SPAN_WHEN_IDLE : SPAN_WHEN_BUSY;
	if (guard.shares_cpu && clock_coarse() < spinner.yields_from)
		return 0;
	if (spinner.debt >= CREDIT_MAX && spinner.skips_left) {
		spinner.skips_left--;
		return 0;
	}
	return spinner.slept_long || is_on_a_quota() ? SPAN_WHEN_IDLE : SPAN_WHEN_BUSY;
}

void spin_relax(void)
{
	int64_t start;

	if (!guard.shares_cpu)
		return;
	start = clock_now();
	os_call(sched_yield);
	if (clock_now() - start > YIELD_LOST)
		spinner.yields_from = start + YIELD_REST;
}

void spin_note_result(bool paid)
{
	if (paid) {
		spinner.debt = MAX(MIN(spinner.debt, CREDIT_MAX - FAILURE_COST) - 1, 0);
		spinner.skips /= 2;
		return;
	}
	spinner.debt = MIN(spinner.debt + FAILURE_COST, CREDIT_MAX);
	if (spinner.debt == CREDIT_MAX)
		spinner.skips_left = spinner.skips = MIN(2 * spinner.skips + 1, SKIPS_MAX);
}

void spin_note_sleep(int64_t span)
{
	spinner.slept_long = span > IDLE_SLEEP;
}
