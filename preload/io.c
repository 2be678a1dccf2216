/* The transfer calls: screens out what only TCP can do, and builds those that the core lacks. */
#include "core/os.h"
#include "shim.h"
#include "wait/quick.h"

#define SENDFILE_CHUNK KIB(16)

/* A fast open to a loopback address makes a direct socket the kernel's. Returns 0 if ours. */
static int screen_send(int fd, int flags, const struct sockaddr *to, socklen_t to_size)
{
	return (flags & MSG_FASTOPEN) && is_direct(fd)
		       ? direct_yield_loopback(fd, to, to_size, true)
		       : 0;
}

ssize_t shim_sendto(int fd, const void *buffer, size_t size, int flags, const struct sockaddr *to,
		    socklen_t to_size)
{
	int rc;

	/* Only a stream has a fast path, and a stream ignores the address. */
	if (quick_try_send(fd, buffer, size, flags, NULL))
		return (ssize_t)size;
	rc = screen_send(fd, flags, to, to_size);
	return rc ? rc : call_sendto(fd, buffer, size, flags, to, to_size);
}

static void for_each_passed_fd(const struct msghdr *message, void (*act)(int fd))
{
	const char *end = (const char *)message->msg_control + message->msg_controllen;

	for (struct cmsghdr *header = message->msg_control ? CMSG_FIRSTHDR(message) : NULL; header;
	     header = CMSG_NXTHDR((struct msghdr *)message, header)) {
		size_t size = MIN(header->cmsg_len, (size_t)(end - (const char *)header));

		if (header->cmsg_level != SOL_SOCKET || header->cmsg_type != SCM_RIGHTS)
			continue;
		for (size_t at = CMSG_LEN(0); at + sizeof(int) <= size; at += sizeof(int)) {
			int fd;

			memcpy(&fd, (const char *)header + at, sizeof(fd));
			act(fd);
		}
	}
}

static void before_passing(int fd)
{
	before_lending(fd, REASON_FD_PASSED);
}

static void after_receiving(int fd)
{
	shim_adopt(note_new_fd(fd));
}

ssize_t shim_recvmsg(int fd, struct msghdr *message, int flags)
{
	ssize_t size;

	if (is_carried(fd))
		return call_recvmsg(fd, message, flags);
	size = REAL(recvmsg)(fd, message, flags);
	if (size < 0)
		return last_error();
	if (size && takes_bytes(flags))
		call_tcp_count(fd, (size_t)size);
	for_each_passed_fd(message, after_receiving);
	return size;
}

ssize_t shim_sendmsg(int fd, const struct msghdr *message, int flags)
{
	int rc;

	if (message && message->msg_controllen) {
		for_each_passed_fd(message, before_passing);
		if (current_mode == MODE_LANES) {
			call_detail(fd, REASON_OPTION, "sendmsg with ancillary data");
			return shim_hand_over(fd, REASON_OPTION);
		}
	}
	if (!is_carried(fd))
		return CALL_PASS;
	rc = message ? screen_send(fd, flags, message->msg_name, message->msg_namelen) : 0;
	return rc ? rc : call_sendmsg(fd, message, flags);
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
static int receive_many(int fd, struct mmsghdr *list, unsigned int count, int flags,
			struct timespec *timeout)
{
	int64_t span = clock_span_of(timeout);
	int64_t deadline = clock_after(clock_now(), span);
	socklen_t error_size = sizeof(int);
	unsigned int done = 0;
	int error = 0;

	if (span < 0)
		return -EINVAL;
	/* Unlike recv, the kernel's call puts an error before the bytes that are queued. */
	if (!(flags & MSG_ERRQUEUE) &&
	    !call_getsockopt(fd, SOL_SOCKET, SO_ERROR, &error, &error_size) && error)
		return -error;
	while (done < MIN(count, IOV_MAX)) {
		ssize_t size = call_recvmsg(fd, list ? &list[done].msg_hdr : NULL,
					    flags & ~MSG_WAITFORONE);

		if (size == CALL_PASS && done && list)
			size = os_result(
				REAL(recvmsg)(fd, &list[done].msg_hdr, flags & ~MSG_WAITFORONE));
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

/* Returns done, which may be an error. */
static int count_messages(int fd, const struct mmsghdr *list, int done)
{
	for (int i = 0; list && i < done; i++)
		if (list[i].msg_len)
			call_tcp_count(fd, list[i].msg_len);
	return done;
}

int shim_recvmmsg(int fd, struct mmsghdr *list, unsigned int count, int flags,
		  struct timespec *timeout)
{
	int done;

	if (is_carried(fd))
		return receive_many(fd, list, count, flags, timeout);
	done = os_result(REAL(recvmmsg)(fd, list, count, flags, timeout));
	for (int i = 0; i < done; i++)
		for_each_passed_fd(&list[i].msg_hdr, after_receiving);
	if (takes_bytes(flags))
		count_messages(fd, list, done);
	return done;
}

int shim_sendmmsg(int fd, struct mmsghdr *list, unsigned int count, int flags)
{
	unsigned int done = 0;

	for (unsigned int i = 0; list && i < MIN(count, IOV_MAX); i++)
		for_each_passed_fd(&list[i].msg_hdr, before_passing);
	if (!is_carried(fd))
		return count_messages(fd, list, os_result(REAL(sendmmsg)(fd, list, count, flags)));
	while (done < MIN(count, IOV_MAX)) {
		const struct msghdr *message = list ? &list[done].msg_hdr : NULL;
		ssize_t size = shim_sendmsg(fd, message, flags);
		struct cursor whole;

		if (size == CALL_PASS && done)
			size = os_result(REAL(sendmsg)(fd, message, flags));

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

/* The socket has become the kernel's in the middle of a call. */
static ssize_t send_rest(int fd, int file, off_t position, size_t size)
{
	ssize_t sent = REAL(sendfile)(fd, file, &position, size);

	if (sent < 0)
		call_put_back_error(fd, last_error());
	return MAX(sent, 0);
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
			got > 0 ? call_send(fd, chunk, (size_t)got, done ? MSG_NOSIGNAL : 0) : got;

		if (sent == CALL_PASS && done)
			return (ssize_t)done +
			       send_rest(fd, file, position + (off_t)done, size - done);
		/* The kernel can send some files that pread refuses. */
		if (got < 0 && got != -EBADF && !done && current_mode == MODE_LANES)
			return shim_hand_over(fd, REASON_SPLICE);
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

static ssize_t copy_from(int fd, int file, off_t *offset, size_t size)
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

static int leave_to_kernel(int in, int out)
{
	if (is_direct(in) || is_direct(out))
		return -EINVAL;
	shim_hand_over(in, REASON_SPLICE);
	return shim_hand_over(out, REASON_SPLICE);
}

ssize_t shim_sendfile(int fd, int file, off_t *offset, size_t size)
{
	int saved_errno = errno;
	ssize_t rc;

	if (current_mode == MODE_DIRECT)
		return is_direct(fd) ? copy_from(fd, file, offset, size) : CALL_PASS;
	if (is_carried(file) || (!offset && lseek(file, 0, SEEK_CUR) < 0 && errno == ESPIPE)) {
		errno = saved_errno;
		return leave_to_kernel(file, fd);
	}
	errno = saved_errno;
	rc = call_tcp_sendfile(fd, file, offset, size);
	return rc == CALL_PASS ? copy_from(fd, file, offset, size) : rc;
}

ssize_t shim_splice(int in, loff_t *in_at, int out, loff_t *out_at, size_t size, unsigned int flags)
{
	ssize_t rc = is_carried(in) || is_carried(out) ? leave_to_kernel(in, out) : CALL_PASS;

	if (rc != CALL_PASS)
		return rc;
	rc = REAL(splice)(in, in_at, out, out_at, size, flags);
	if (rc <= 0)
		return rc ? last_error() : 0;
	call_tcp_count(in, (size_t)rc);
	call_tcp_count(out, (size_t)rc);
	return rc;
}
