/* Keeps the program's closes away from the fds that we or a library have only just opened. */
#include "core/opening.h"

#include "core/clock.h"
#include "core/guard.h"
#include "core/os.h"
#include "core/self.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>

#define TARGET_MAX 128
/* A new fd had the lowest free number, so it does not lie beyond many free ones. */
#define FREE_NUMBERS_MAX 64

enum kind {
	KIND_UNKNOWN, /* there is no /proc */
	KIND_OTHER,
	KIND_DEVICE,
	KIND_EVENTS, /* a completion channel, or a context's asynchronous events */
	KINDS
};

PER_PROCESS atomic_uint opening_count;
THREAD_LOCAL unsigned int opening_depth;
/* Held while a new fd moves, and while a close finds out what its number holds. */
static PER_PROCESS struct lock lock;
static THREAD_LOCAL unsigned int lock_depth;
static THREAD_LOCAL struct {
	unsigned int depth;
	bool has_guard; /* so no signal handler runs meanwhile */
	bool is_counted;
	bool has_lock;
} hold;
/* A wait for the lock has run out, so the next ones would too. */
static PER_PROCESS atomic_bool is_stuck;

void opening_begin(void)
{
	if (lock_depth++)
		return;
	os_hold_forks();
	opening_count++;
	lock_take(&lock);
	is_stuck = false;
}

void opening_end(void)
{
	if (--lock_depth)
		return;
	lock_release(&lock);
	opening_count--;
	os_release_forks();
}

/* The wait is bounded, since the holder may need a lock that this thread holds. */
static bool try_for_lock(void)
{
	struct naps naps = { .deadline = clock_now() + OPENING_WAIT };

	while (!lock_try(&lock)) {
		if (is_stuck || !os_nap(&naps)) {
			is_stuck = true;
			return false;
		}
	}
	is_stuck = false;
	return true;
}

/* A thread that meets a hold makes system calls that an untried filter might kill it for. */
void opening_hold_numbers(void)
{
	bool has_guard = guard_enter();

	if (hold.depth++)
		return;
	hold.has_guard = has_guard;
	hold.is_counted = !self_restricted && (self_is_cleared || !self_has_lanes);
	opening_count += hold.is_counted;
	hold.has_lock = hold.is_counted && !lock_depth && try_for_lock();
}

void opening_release_numbers(void)
{
	if (--hold.depth)
		return;
	if (hold.has_lock)
		lock_release(&lock);
	opening_count -= hold.is_counted;
	if (hold.has_guard)
		guard_leave();
}

int opening_keep(int fd)
{
	fd = os_private_add(fd);
	opening_release_numbers();
	return fd;
}

void opening_read_text(const char *path, char *text, size_t size)
{
	int got;
	int fd;

	opening_hold_numbers();
	fd = os_call(openat, AT_FDCWD, path, O_RDONLY | O_CLOEXEC);
	got = fd < 0 ? 0 : os_call(read, fd, text, size - 1);
	if (fd >= 0)
		os_close(fd);
	opening_release_numbers();
	text[MAX(got, 0)] = '\0';
}

void opening_enter_library(void)
{
	opening_depth++;
	opening_count++;
}

void opening_leave_library(void)
{
	opening_count--;
	opening_depth--;
}

static enum kind kind_of(int fd)
{
	char target[TARGET_MAX] = "";
	char path[TARGET_MAX];

	/* The libraries open every fd with close-on-exec. */
	if (os_fcntl(fd, F_GETFD, 0) != FD_CLOEXEC)
		return KIND_OTHER;
	snprintf(path, sizeof(path), "/proc/thread-self/fd/%d", fd);
	if (os_call(readlinkat, AT_FDCWD, path, target, sizeof(target) - 1) < 0)
		return KIND_UNKNOWN;
	if (strstr(target, "/uverbs") || strstr(target, "/rdma_cm"))
		return KIND_DEVICE;
	return strstr(target, "[infinibandevent]") ? KIND_EVENTS : KIND_OTHER;
}

int opening_claim(int fd)
{
	/* Without the shim there is no floor, and nothing follows the program's closes. */
	if (!os_private_floor)
		return os_private_add(fd);
	opening_begin();
	if (!os_private_has(fd))
		fd = kind_of(fd) == KIND_OTHER ? -EBADF : os_private_add(fd);
	opening_end();
	return fd;
}

bool opening_pause(void)
{
	if (!guard_enter())
		return false;
	if (try_for_lock())
		return true;
	guard_leave();
	return false;
}

void opening_resume(void)
{
	lock_release(&lock);
	guard_leave();
}

enum opening_verdict opening_check_close(int fd)
{
	enum opening_verdict verdict = OPENING_GO_AHEAD;
	int flags = os_fcntl(fd, F_GETFD, 0);

	if (flags != FD_CLOEXEC || !opening_pause())
		return flags < 0 ? OPENING_NOT_OPEN : OPENING_GO_AHEAD;
	if (os_fcntl(fd, F_GETFD, 0) < 0) {
		verdict = OPENING_NOT_OPEN;
	} else if (!os_private_has(fd) && kind_of(fd) >= KIND_DEVICE) {
		os_close(fd);
		verdict = OPENING_CLOSED;
	}
	opening_resume();
	return verdict;
}

/*
 * An open device would keep the parent's queue pairs alive, and hold up the device's removal. An
 * fd of each kind means that the program has a context of its own, which must stay open.
 */
void opening_close_parents_fds(void)
{
	int found[KINDS] = { -1, -1, -1, -1 };

	for (int fd = 0, unused = 0; opening_count && unused < FREE_NUMBERS_MAX; fd++) {
		if (os_fcntl(fd, F_GETFD, 0) < 0)
			unused++;
		else if (!os_private_has(fd))
			found[kind_of(fd)] = fd;
	}
	if ((found[KIND_DEVICE] < 0) != (found[KIND_EVENTS] < 0))
		os_close(MAX(found[KIND_DEVICE], found[KIND_EVENTS]));
}
