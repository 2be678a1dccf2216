/* A plugin that uses its host's sockets. Opened with RTLD_DEEPBIND, it looks in libc first. */
#include <unistd.h>

ssize_t plugin_write(int fd, const void *bytes, size_t size);
ssize_t plugin_read(int fd, void *bytes, size_t size);
int plugin_close(int fd);

ssize_t plugin_write(int fd, const void *bytes, size_t size)
{
	return write(fd, bytes, size);
}

ssize_t plugin_read(int fd, void *bytes, size_t size)
{
	return read(fd, bytes, size);
}

int plugin_close(int fd)
{
	return close(fd);
}
