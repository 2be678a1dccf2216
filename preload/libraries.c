/*
 * Serves the calls with which the RDMA libraries open fds for us. Each fd moves among our private
 * ones before the library learns its number, so the program's closes need not wait for the library.
 */
#include "core/os.h"
#include "shim.h"

#include <fcntl.h>
#include <string.h>

#define DEVICES "/dev/infiniband/"
#define OPEN_TRIES 64

/* The library remembers the number, so a child keeps the fd unless our code takes it over. */
static int lend(int fd)
{
	os_private_borrow(fd);
	return fd;
}

/*
 * A driver may take its time, so the program's closes do not wait, and one may hit the new fd.
 * The library would take that for a missing device.
 */
static int open_device(const char *path, int flags)
{
	int fd = -EBADF;

	for (int tries = 0; fd == -EBADF && tries < OPEN_TRIES; tries++) {
		fd = os_result(REAL(open)(path, flags | O_CLOEXEC, 0));
		if (fd >= 0)
			fd = lend(opening_claim(fd));
	}
	return fd;
}

int library_open(int at, const char *path, int flags, mode_t mode)
{
	int fd;

	if (!strncmp(path, DEVICES, strlen(DEVICES)))
		return (int)guard_result(open_device(path, flags));
	opening_begin();
	fd = lend(os_private_add(os_result(REAL(openat)(at, path, flags, mode))));
	opening_end();
	return (int)guard_result(fd);
}

int library_socket(int family, int type, int protocol)
{
	int fd;

	opening_begin();
	fd = lend(os_private_add(os_socket(family, type, protocol)));
	opening_end();
	return fd;
}

FILE *library_fopen(const char *path, const char *mode)
{
	FILE *stream;

	opening_begin();
	stream = REAL(fopen)(path, mode);
	if (stream)
		stream->_fileno = lend(os_private_add(stream->_fileno));
	opening_end();
	return stream;
}

/*
 * If a device's node cannot be opened, rdma-core watches for another for 5 s. Without the watch it
 * fails at once, and we try again later.
 */
int wrap_inotify_init1(int flags)
{
	return (int)guard_result(opening_depth ? -ENODEV : MAKE_FD(REAL(inotify_init1)(flags)));
}
