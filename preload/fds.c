/* Follows the program's closes and dups, and keeps them away from our private fds. */
#include "core/os.h"
#include "shim.h"

#include <fcntl.h>
#include <sys/ioctl.h>

/* To the program, a private fd is not open. */
static bool is_private(int fd)
{
	return os_private_has(fd) && !guard.inside;
}

/* A vfork child shares our tables but not our fds, so what it does must not change them. */
static bool follows(int fd)
{
	return is_ours(fd) && shim_is_owner();
}

bool shim_guards(int fd)
{
	return is_ours(fd) || is_private(fd);
}

/* A vfork child has fds of its own. */
static bool meets_opening(void)
{
	return atomic_load(&opening_count) && !guard.inside && shim_is_owner();
}

bool shim_guards_closing(int fd)
{
	return shim_guards(fd) ||
	       (atomic_load(&opening_count) && (opening_depth || meets_opening()));
}

bool shim_has_fds(void)
{
	return atomic_load(&table_end) && !guard.inside;
}

COLD APART bool shim_has_no_real_socket(int fd)
{
	return current_mode == MODE_DIRECT && !table_has_udp(fd);
}

COLD void shim_note_new_fd(int fd)
{
	if (guard.inside || !shim_is_owner())
		return;
	if (table_get(fd))
		call_forget_fd(fd);
}

static enum opening_verdict check_close(int fd)
{
	return meets_opening() && !is_ours(fd) ? opening_check_close(fd) : OPENING_GO_AHEAD;
}

int shim_close(int fd)
{
	enum opening_verdict verdict = check_close(fd);

	if (verdict == OPENING_CLOSED)
		return 0;
	if (verdict == OPENING_NOT_OPEN || is_private(fd))
		return -EBADF;
	if (opening_depth)
		os_private_remove(fd);
	if (!follows(fd))
		return CALL_PASS;
	if (current_mode == MODE_LANES)
		guard_test_cancel();
	return call_close(fd);
}

static void close_between(unsigned int first, unsigned int last)
{
	if (os_call(close_range, first, last, 0))
		for (unsigned int fd = first; fd <= MIN(last, (unsigned int)getdtablesize()); fd++)
			os_close((int)fd);
}

int shim_close_range(unsigned int first, unsigned int last, int flags)
{
	unsigned int end = self_is_owner() ? (unsigned int)atomic_load(&table_end) : 0;
	int rc = flags ? os_result(wrap_unshare(CLONE_FILES)) : 0;
	bool is_paused;
	int kept;

	if (rc)
		return rc;
	for (unsigned int fd = first; fd <= last && fd < end; fd++)
		if (is_ours((int)fd))
			call_close((int)fd);
	is_paused = meets_opening() && opening_pause();
	while ((kept = os_private_next(first)) >= 0 && (unsigned int)kept <= last) {
		if (first < (unsigned int)kept)
			close_between(first, (unsigned int)kept - 1);
		first = (unsigned int)kept + 1;
	}
	if (first <= last)
		close_between(first, last);
	if (is_paused)
		opening_resume();
	return 0;
}

void wrap_closefrom(int first)
{
	if (shim_has_fds())
		shim_close_range((unsigned int)MAX(first, 0), UINT_MAX, 0);
	else
		REAL(closefrom)(first);
}

/*
 * stdio reads and writes inside libc, where we cannot follow. So does whatever a vfork child runs.
 */
static void note_copy(int from, int to)
{
	if (to < 0)
		return;
	if (!self_is_owner())
		before_lending(from, REASON_FORK);
	else if (to <= STDERR_FILENO)
		before_lending(from, REASON_STDIO);
}

/* Takes note of a copy that libc has made, or passes its negative errno on. */
static int follow_copy(int fd, int copy)
{
	if (copy < 0 || !is_ours(fd))
		return copy;
	if (follows(fd))
		copy = call_follow_dup(fd, copy);
	note_copy(fd, copy);
	return copy;
}

/* A copy that got the very number that was asked for says nothing about how many are left. */
static int duplicate(int fd, int command, long lowest)
{
	int copy = note_new_fd(REAL(fcntl)(fd, command, lowest));

	if ((copy < 0 || copy > (int)lowest) && gave_way(copy))
		copy = note_new_fd(REAL(fcntl)(fd, command, lowest));
	return follow_copy(fd, os_result(copy));
}

int shim_dup(int fd)
{
	return is_private(fd) ? -EBADF : follow_copy(fd, MAKE_FD(REAL(dup)(fd)));
}

/* The number may hold an fd that a thread of ours has only just opened, so let that move first. */
static int copy_onto(int from, int to, int flags)
{
	bool is_paused = shim_has_tcp() && opening_pause();
	int rc = os_result(flags ? REAL(dup3)(from, to, flags) : REAL(dup2)(from, to));

	if (is_paused)
		opening_resume();
	return rc;
}

/* A library may be about to open an fd at this free number, which dup2 would then close. */
static void reserve_number(int from, int to)
{
	while (check_close(to) != OPENING_GO_AHEAD) {
		int copy = os_fcntl(from, F_DUPFD, to);

		if (copy == to || copy < 0)
			return;
		os_close(copy);
	}
}

/* The libraries below us remember their fds by number, so all are closed for the moment. */
static int take_private_fd(int from, int to, int flags)
{
	int rc;

	if (current_mode == MODE_DIRECT)
		return -EBUSY;
	process_pause(REASON_FD_TAKEN, to);
	rc = os_private_has(to) ? -EBUSY : copy_onto(from, to, flags);
	process_resume();
	return rc;
}

int shim_dup3(int from, int to, int flags)
{
	int rc;

	if (guard.inside)
		return -EDEADLK;
	if (is_private(from))
		return -EBADF;
	if (flags & ~O_CLOEXEC)
		return -EINVAL;
	note_copy(from, to);
	if (!self_is_owner())
		return CALL_PASS;
	/* A lane must see its fd go before it does, so be sure that it will. */
	if (is_carried(to) && os_fcntl(from, F_GETFD, 0) < 0)
		return -EBADF;
	if (is_carried(to))
		call_follow_dup(-1, to);
	reserve_number(from, to);
	rc = is_private(to) ? take_private_fd(from, to, flags) : copy_onto(from, to, flags);
	return rc < 0 ? rc : call_follow_dup(from, to);
}

int shim_fcntl(int fd, int command, long argument)
{
	if (is_dup_command(command))
		return duplicate(fd, command, argument);
	if (command != F_SETFL)
		return CALL_PASS;
	if (argument & O_ASYNC) {
		call_detail(fd, REASON_OPTION, "O_ASYNC");
		shim_hand_over(fd, REASON_OPTION);
	}
	return call_fcntl(fd, command, argument);
}

int shim_ioctl(int fd, unsigned long request, long argument)
{
	const int *value = (const int *)argument;

	if (request == FIOASYNC && value && *value) {
		call_detail(fd, REASON_OPTION, "FIOASYNC");
		shim_hand_over(fd, REASON_OPTION);
	}
	return call_ioctl(fd, request, (void *)argument);
}

FILE *wrap_fdopen(int fd, const char *mode)
{
	if (is_direct(fd)) {
		errno = EOPNOTSUPP;
		return NULL;
	}
	before_losing_sight(fd, REASON_STDIO);
	return REAL(fdopen)(fd, mode);
}

/* The stream's fd may have become ours through dup2, and libc is about to flush and close it. */
bool before_closing_stream(FILE *stream)
{
	int saved_errno = errno;
	int fd = stream && shim_has_fds() ? fileno(stream) : -1;

	errno = saved_errno;
	if (stream && opening_depth)
		os_private_remove(fileno_unlocked(stream));
	if (follows(fd)) {
		before_losing_sight(fd, REASON_STDIO);
		call_follow_dup(-1, fd);
	}
	return false;
}
