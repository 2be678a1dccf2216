/* The transfer calls that the socket layer lacks, built from those that it has. */
#include "core/os.h"
#include "shim.h"

#define SENDFILE_CHUNK KIB(16)

ssize_t shim_recv(int fd, void *buffer, size_t size, int flags)
{
	return call_recvfrom(fd, buffer, size, flags, NULL, NULL);
}

ssize_t shim_send(int fd, const void *buffer, size_t size, int flags)
{
	return shim_sendto(fd, buffer, size, flags, NULL, 0);
}

ssize_t shim_write(int fd, const void *buffer, size_t size)
{
	return call_sendto(fd, buffer, size, 0, NULL, 0);
}

ssize_t shim_preadv2(int fd, const struct iovec *parts, int count, off_t offset, int flags)
{
	struct msghdr message = { .msg_iov = (struct iovec *)parts, .msg_iovlen = (size_t)count };

	(void)offset;
	return flags & RWF_NOWAIT ? call_recvmsg(fd, &message, MSG_DONTWAIT)
				  : call_readv(fd, parts, count);
}

ssize_t shim_pwritev2(int fd, const struct iovec *parts, int count, off_t offset, int flags)
{
	struct msghdr message = { .msg_iov = (struct iovec *)parts, .msg_iovlen = (size_t)count };

	(void)offset;
	return flags & RWF_NOWAIT ? call_sendmsg(fd, &message, MSG_DONTWAIT)
				  : call_writev(fd, parts, count);
}

/* As in the kernel, the time-out is looked at only between messages. */
int shim_recvmmsg(int fd, struct mmsghdr *list, unsigned int count, int flags,
		  struct timespec *timeout)
{
	int64_t span = clock_span_of(timeout);
	int64_t deadline = clock_after(clock_now(), span);
	unsigned int done = 0;

	if (span < 0)
		return -EINVAL;
	while (done < MIN(count, IOV_MAX)) {
		ssize_t size = call_recvmsg(fd, list ? &list[done].msg_hdr : NULL, flags);

		if (size < 0 || !list) {
			if (done)
				call_put_back_error(fd, (int)size);
			return done ? (int)done : (int)size;
		}
		list[done++].msg_len = (unsigned int)size;
		if (flags & MSG_WAITFORONE)
			flags |= MSG_DONTWAIT;
		if (timeout && deadline != NEVER) {
			*timeout = clock_until(deadline);
			if (!timeout->tv_sec && !timeout->tv_nsec)
				break;
		}
	}
	return (int)done;
}

int shim_sendmmsg(int fd, struct mmsghdr *list, unsigned int count, int flags)
{
	unsigned int done = 0;

	while (done < MIN(count, IOV_MAX)) {
		const struct msghdr *message = list ? &list[done].msg_hdr : NULL;
		ssize_t size = shim_sendmsg(fd, message, flags);
		struct cursor whole;

		if (size < 0 || !list)
			return done ? (int)done : (int)size;
		list[done++].msg_len = (unsigned int)size;
		/* A later message must not follow one that was cut short. */
		if (cursor_init(&whole, message->msg_iov, message->msg_iovlen) ||
		    (size_t)size < whole.left)
			break;
	}
	return (int)done;
}

/* Sends from position, and returns how much, or the error if nothing went. */
static ssize_t copy_file(int fd, int file, off_t position, size_t size)
{
	char chunk[SENDFILE_CHUNK];
	size_t done = 0;

	while (done < size) {
		ssize_t got = os_result(pread(file, chunk, MIN(sizeof(chunk), size - done),
					      position + (off_t)done));
		ssize_t sent =
			got > 0 ? shim_send(fd, chunk, (size_t)got, done ? MSG_NOSIGNAL : 0) : got;

		if (sent < 0 && got > 0 && done)
			call_put_back_error(fd, (int)sent);
		if (sent <= 0)
			return done ? (ssize_t)done : sent;
		done += (size_t)sent;
		if (sent < got)
			break;
	}
	return (ssize_t)done;
}

ssize_t shim_sendfile(int fd, int file, off_t *offset, size_t size)
{
	int saved_errno = errno;
	off_t position = offset ? *offset : lseek(file, 0, SEEK_CUR);
	ssize_t rc;

	if (position < 0)
		return !offset && errno == EBADF ? -EBADF : -EINVAL;
	rc = copy_file(fd, file, position, size);
	if (rc > 0 && offset)
		*offset += rc;
	else if (rc > 0)
		lseek(file, position + rc, SEEK_SET);
	errno = saved_errno;
	return rc;
}
