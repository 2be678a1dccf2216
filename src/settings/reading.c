/* Opens and reads the files that hold settings. */
#include "settings/reading.h"

#include "core/os.h"

#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>

/* Opening anything else could block or disturb a device, and the path may change meanwhile. */
int open_regular_file(const char *path)
{
	struct stat status;
	int fd;

	if (stat(path, &status))
		return last_error();
	if (!S_ISREG(status.st_mode))
		return -EINVAL;
	fd = os_call(openat, AT_FDCWD, path, O_RDONLY | O_CLOEXEC | O_NOCTTY | O_NONBLOCK);
	if (fd < 0 || (!fstat(fd, &status) && S_ISREG(status.st_mode)))
		return fd;
	os_close(fd);
	return -EINVAL;
}

int read_whole(int fd, char *bytes, size_t room)
{
	size_t size = 0;
	int got;

	do {
		got = os_call(read, fd, bytes + size, room - size);
		size += (size_t)MAX(got, 0);
	} while ((got > 0 || got == -EINTR) && size < room);
	os_close(fd);
	return got > 0 ? -EFBIG : got < 0 ? got : (int)size;
}

int read_regular_file(const char *path, char *bytes, size_t room)
{
	int fd = open_regular_file(path);

	return fd < 0 ? fd : read_whole(fd, bytes, room);
}

const char *explain_reading(int error)
{
	return error == -EINVAL ? "it is not a regular file" : strerrordesc_np(-error);
}
