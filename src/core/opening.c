/* Keeps the program's closes away from the fds that a library has only just opened. */
#include "core/opening.h"

#include "core/clock.h"
#include "core/os.h"
#include "core/self.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>

/* The RDMA libraries hold only a few new fds at once, and the program may take some numbers. */
#define SUSPECTS_AT_FIRST 16
#define SUSPECTS_MAX 64
#define TARGET_MAX 64

PER_PROCESS atomic_uint opening_count;
THREAD_LOCAL unsigned int opening_depth;
static PER_PROCESS atomic_uint brief_count;
static PER_PROCESS atomic_bool is_slow;
/* A wait has run out, so the next ones would too. */
static PER_PROCESS atomic_bool is_stuck;
/* Each is one more than a number that has been free during the slow opening, or 0. */
static PER_PROCESS atomic_int suspects[SUSPECTS_MAX];

void opening_begin(void)
{
	os_hold_forks();
	opening_depth++;
	is_stuck = false;
	brief_count++;
	opening_count++;
}

void opening_end(void)
{
	opening_count--;
	brief_count--;
	opening_depth--;
	os_release_forks();
}

static bool replace_suspect(int fd, int by)
{
	for (size_t i = 0; i < SUSPECTS_MAX; i++) {
		int expected = fd + 1;

		if (atomic_compare_exchange_strong(&suspects[i], &expected, by + 1))
			return true;
	}
	return false;
}

static bool is_suspect(int fd)
{
	return is_slow && fd >= 0 && replace_suspect(fd, fd);
}

/* Lists each number while it is held open, so opening_note_new_fd cannot come for it first. */
static void list_free_numbers(void)
{
	int model = os_private_next(0);
	int fd = -1;

	for (size_t i = 0; i < SUSPECTS_MAX; i++)
		suspects[i] = 0;
	for (int i = 0; i < SUSPECTS_AT_FIRST; i++) {
		fd = os_fcntl(model, F_DUPFD_CLOEXEC, fd + 1);
		if (fd < 0)
			return;
		replace_suspect(-1, fd);
		os_close(fd);
	}
}

/* With the r* API or in direct mode, forks wait, since a child has no TCP to fall back on. */
void opening_begin_slowly(void)
{
	opening_begin();
	if (!self_has_lanes)
		return;
	list_free_numbers();
	is_slow = true;
	brief_count--;
	os_release_forks();
}

void opening_end_slowly(void)
{
	if (!self_has_lanes) {
		opening_end();
		return;
	}
	is_slow = false;
	opening_count--;
	opening_depth--;
}

COLD void opening_note_new_fd(int fd)
{
	while (fd >= 0 && !opening_depth && replace_suspect(fd, -1))
		continue;
}

/* The libraries open every fd with close-on-exec. */
static bool may_be_librarys(int fd)
{
	return is_suspect(fd) && os_fcntl(fd, F_GETFD, 0) == FD_CLOEXEC;
}

/*
 * Returns false if fd is a suspect that was not open at the last look. The wait is bounded, since
 * the opener may need a lock of libc's or librdmacm's that this thread holds.
 */
static bool await_opener(int fd)
{
	struct naps naps = { .deadline = clock_now() + OPENING_WAIT };

	for (;;) {
		bool is_brief = brief_count;
		int flags = is_suspect(fd) ? os_fcntl(fd, F_GETFD, 0) : 0;

		if (is_stuck || (!is_brief && flags != FD_CLOEXEC))
			return flags >= 0;
		if (!os_nap(&naps))
			is_stuck = true;
	}
}

bool opening_allows_close(int fd)
{
	if (!await_opener(fd))
		return false;
	if (is_slow && fd >= 0 && !is_suspect(fd) && !os_private_has(fd))
		replace_suspect(-1, fd);
	return true;
}

int opening_next_to_spare(unsigned int first)
{
	int next = -1;

	await_opener(-1);
	for (size_t i = 0; is_slow && i < SUSPECTS_MAX; i++) {
		int fd = suspects[i] - 1;

		if (fd >= 0 && (unsigned int)fd >= first && (next < 0 || fd < next) &&
		    os_fcntl(fd, F_GETFD, 0))
			next = fd;
	}
	return next;
}

/* An open device would keep the parent's queue pairs alive, and hold up the device's removal. */
void opening_close_parents_fds(void)
{
	for (size_t i = 0; is_slow && i < SUSPECTS_MAX; i++) {
		char target[TARGET_MAX] = "";
		char path[TARGET_MAX];
		int fd = suspects[i] - 1;

		if (!may_be_librarys(fd))
			continue;
		snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);
		os_call(readlinkat, AT_FDCWD, path, target, sizeof(target) - 1);
		if (strstr(target, "infiniband"))
			os_close(fd);
	}
}
