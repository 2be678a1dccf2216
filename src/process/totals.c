/*
 * Shares a program's totals with the processes that it forks, and with itself after an exec.
 *
 * A server that reloads by exec leaves old workers that go on counting, so a copy would not do.
 * Only an fd carries shared memory through an exec, and it must exist before the first worker does.
 * So the totals of a process that has sockets are in a memfd. Any other process is spared the fd.
 */
#include "core/board.h"
#include "core/budget.h"
#include "core/clock.h"
#include "core/guard.h"
#include "core/opening.h"
#include "core/os.h"
#include "core/sandbox.h"
#include "core/self.h"
#include "fd/sock.h"
#include "process/process.h"

#include <fcntl.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>

/* The number under which the memfd passes an exec. It is just below our private fds. */
#define PASSING_FD (OS_FLOOR_MAX / 2 - 1)
#define SEALS (F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL)

struct totals {
	struct usage usage;
	/* The program may come back with another release, whose rows mean other reasons. */
	char reason_names[USAGE_REASONS][USAGE_NAME_SIZE];
};

static atomic_int totals_fd = -1;
static THREAD_LOCAL bool is_passing;

/* With an fd of -1 the memory is anonymous. Returns NULL if it fails. */
static struct totals *map(int fd)
{
	void *totals = mmap(NULL, sizeof(struct totals), PROT_READ | PROT_WRITE,
			    MAP_SHARED | (fd < 0 ? MAP_ANONYMOUS : 0), fd, 0);

	return totals == MAP_FAILED ? NULL : totals;
}

/* A forked child keeps the private fd too. */
static void keep(int fd)
{
	if (fd < 0)
		return;
	os_private_borrow(fd);
	totals_fd = fd;
}

/* Returns a negative number if it fails. Growing a file past its limit would raise SIGXFSZ. */
static int open_file(void)
{
	struct rlimit64 limit = { 0, 0 };
	int fd;

	if (!sock_any_made() || board_is_forgone || !sandbox_allows_lanes() || !budget_has_fds(2) ||
	    os_call(prlimit64, 0, RLIMIT_FSIZE, NULL, &limit) ||
	    limit.rlim_cur < sizeof(struct totals))
		return -1;
	os_choose_floor();
	fd = OPEN_PRIVATE(
		os_call(memfd_create, "sidelane-totals", MFD_CLOEXEC | MFD_ALLOW_SEALING));
	if (fd < 0 ||
	    (!os_call(ftruncate, fd, sizeof(struct totals)) && !os_fcntl(fd, F_ADD_SEALS, SEALS)))
		return fd;
	os_private_close(fd);
	return -1;
}

void totals_share(void)
{
	struct totals *totals;
	int fd;

	if (usage != &usage_own || !self_has_lanes || self_restricted)
		return;
	fd = open_file();
	totals = map(fd);
	if (!totals) {
		os_private_close(fd);
		return;
	}
	keep(fd);
	memcpy(totals->reason_names, usage_reason_names, sizeof(usage_reason_names));
	totals->usage.family = (uint64_t)clock_now() << 16 ^ (uint64_t)self_id;
	usage_add_own(&totals->usage);
	usage = &totals->usage;
}

static bool is_this_program(const char *path)
{
	const char *own = (const char *)getauxval(AT_EXECFN); /* NOLINT(*-no-int-to-ptr) */

	return path && own &&
	       (!strcmp(basename(path), basename(own)) || !strcmp(path, "/proc/self/exe"));
}

void totals_before_exec(const char *path)
{
	int fd;

	if (!is_this_program(path) || !guard_enter())
		return;
	usage_flush();
	os_shut_fork_gate();
	totals_share();
	os_release_forks();
	fd = totals_fd < 0 ? -1 : os_fcntl(totals_fd, F_DUPFD, PASSING_FD);
	is_passing = fd == PASSING_FD;
	if (fd > PASSING_FD)
		os_close(fd);
	guard_leave();
}

void totals_after_failed_exec(void)
{
	if (is_passing)
		os_close(PASSING_FD);
	is_passing = false;
}

/* Only a file of the right size gets more than the one call, which the loader makes too. */
void totals_inherit(void)
{
	struct totals *totals;
	struct stat status;

	if (fstat(PASSING_FD, &status) || status.st_size != sizeof(*totals) ||
	    (MAX(os_fcntl(PASSING_FD, F_GET_SEALS, 0), 0) & SEALS) != SEALS)
		return;
	totals = map(PASSING_FD);
	if (totals &&
	    !memcmp(totals->reason_names, usage_reason_names, sizeof(usage_reason_names))) {
		usage = &totals->usage;
		os_choose_floor();
		keep(os_private_renumber(PASSING_FD));
		return;
	}
	if (totals)
		munmap(totals, sizeof(*totals));
	os_close(PASSING_FD);
}

void totals_vacate(int fd)
{
	if (fd == totals_fd)
		totals_fd = os_private_renumber(fd);
}

void totals_close_fd(void)
{
	os_private_close(atomic_exchange(&totals_fd, -1));
}
