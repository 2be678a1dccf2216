/* Preloaded, this flips a bit in the tenth message of 1000 bytes, or with DROP set loses it. */
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/types.h>

static ssize_t spoil(const char *name, int fd, const void *data, size_t size, int flags)
{
	ssize_t (*next)(int, const void *, size_t, int) = dlsym(RTLD_NEXT, name);
	static int seen;
	char copy[1000];

	if (size != sizeof(copy) || ++seen != 10)
		return next(fd, data, size, flags);
	memcpy(copy, data, size);
	copy[999] ^= 1;
	return getenv("DROP") ? (ssize_t)size : next(fd, copy, size, flags);
}

ssize_t send(int fd, const void *data, size_t size, int flags)
{
	return spoil("send", fd, data, size, flags);
}

ssize_t rsend(int fd, const void *data, size_t size, int flags)
{
	return spoil("rsend", fd, data, size, flags);
}
