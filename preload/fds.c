/* Follows the program's closes and dups, and keeps them away from our private fds. */
#include "core/guard.h"
#include "core/os.h"
#include "shim.h"

#include <fcntl.h>

/* A vfork child shares our tables but not our fds, so what it does is no concern of ours. */
bool shim_guards(int fd)
{
	return (is_ours(fd) || (os_private_has(fd) && !guard.inside)) && process_is_owner();
}

bool shim_has_fds(void)
{
	return atomic_load(&table_end) && !guard.inside && process_is_owner();
}

bool shim_follows_fcntl(int command)
{
	return command == F_SETFL ||
	       ((command == F_DUPFD || command == F_DUPFD_CLOEXEC) && process_is_owner());
}

/* To the program, a private fd is not open. */
int shim_close(int fd)
{
	return is_ours(fd) ? call_close(fd) : -EBADF;
}

static void close_between(unsigned int first, unsigned int last)
{
	if (syscall(SYS_close_range, first, last, 0) && errno == ENOSYS)
		for (unsigned int fd = first; fd <= MIN(last, (unsigned int)getdtablesize()); fd++)
			os_close((int)fd);
}

int shim_close_range(unsigned int first, unsigned int last, int flags)
{
	unsigned int end = (unsigned int)atomic_load(&table_end);
	int saved_errno = errno;
	int kept;

	(void)flags;
	for (unsigned int fd = first; fd <= last && fd < end; fd++)
		if (is_ours((int)fd))
			call_close((int)fd);
	while ((kept = os_private_next(first)) >= 0 && (unsigned int)kept <= last) {
		if (first < (unsigned int)kept)
			close_between(first, (unsigned int)kept - 1);
		first = (unsigned int)kept + 1;
	}
	if (first <= last)
		close_between(first, last);
	errno = saved_errno;
	return 0;
}

int shim_dup(int fd)
{
	return is_ours(fd) ? call_fcntl(fd, F_DUPFD, 0) : -EBADF;
}

int shim_dup2(int from, int to)
{
	return shim_dup3(from, to, 0);
}

/* The libraries below us remember their fds by number, so a private fd cannot be moved aside. */
int shim_dup3(int from, int to, int flags)
{
	int rc;

	if (guard.inside)
		return -EDEADLK;
	if (os_private_has(from))
		return -EBADF;
	if (os_private_has(to))
		return -EBUSY;
	rc = os_result(REAL(dup3)(from, to, flags));
	return rc < 0 ? rc : call_follow_dup(from, to);
}
