/* riomap, riounmap and riowrite: writes that go straight into the peer's own buffers. */
#include "fd/calls.h"
#include "fd/table.h"
#include "wait/wait.h"

#include <sys/mman.h>

struct placement {
	struct io io;
	uint64_t offset;
};

/* Unlike a send, these have nothing to gain from pretending that a closed peer still listens. */
static int check(struct sock *sock, const struct io *io)
{
	int rc = sock->kind == &kind_connection ? connection_check_send(sock, io) : -ENOTCONN;

	if (sock->kind == &kind_datagram)
		return -EOPNOTSUPP;
	return !rc && sock->conn->stream.peer_end >= END_CLOSE ? -EPIPE : rc;
}

/* A map has no way to report progress, so it waits for the link even on a non-blocking socket. */
static int map(struct sock *sock, void *buffer, size_t size, bool writable, uint64_t offset)
{
	struct block block = block_on(sock, POLLOUT, MIN(sock->options.send_timeout, SOCK_LINGER));
	struct io io = { 0 };
	int rc;

	if (connection_is_pending(sock))
		return -ENOTCONN;
	do {
		rc = check(sock, &io);
		if (rc && rc != -EAGAIN)
			return rc;
		if (!rc) {
			rc = stream_map(&sock->conn->stream, buffer, size, writable, offset);
			connection_update(sock);
		}
	} while (rc == -EAGAIN && !(rc = block_wait(&block)));
	return rc;
}

off_t call_iomap(int fd, void *buffer, size_t size, int protection, int flags, off_t offset)
{
	struct sock *sock;
	int rc = sock_enter(fd, &sock);

	if (rc)
		return rc;
	if (offset == -1)
		offset = (off_t)((uintptr_t)buffer & INT64_MAX);
	if (!size || size > UINT32_MAX || (protection & ~(PROT_READ | PROT_WRITE)) || flags ||
	    offset < 0 || (uint64_t)offset + size > INT64_MAX)
		rc = -EINVAL;
	else
		rc = buffer ? map(sock, buffer, size, protection & PROT_WRITE, (uint64_t)offset)
			    : -EFAULT;
	sock_leave(sock, 0);
	return rc ? rc : offset;
}

int call_iounmap(int fd, void *buffer, size_t size)
{
	struct sock *sock;
	int rc = sock_enter(fd, &sock);

	if (rc)
		return rc;
	if (!connection_has_stream(sock))
		return (int)sock_leave(sock, -EINVAL);
	conn_progress(sock->conn);
	rc = stream_unmap(&sock->conn->stream, buffer, size);
	connection_update(sock);
	return (int)sock_leave(sock, rc);
}

static int place_step(struct sock *sock, struct io *io)
{
	uint64_t offset = container_of(io, struct placement, io)->offset;
	int rc = check(sock, io);

	if (rc)
		return rc;
	while (!rc && io->data.left) {
		ssize_t size = stream_place(&sock->conn->stream, &io->data, offset + io->done);

		if (size < 0)
			rc = (int)size;
		else
			io->done += (size_t)size;
	}
	connection_update(sock);
	return rc;
}

ssize_t call_iowrite(int fd, const void *buffer, size_t size, off_t offset, int flags)
{
	struct placement placement = { .io.flags = flags, .offset = (uint64_t)offset };
	struct iovec part = { (void *)buffer, size };
	struct sock *sock;
	ssize_t rc = io_enter(fd, &sock);

	if (rc)
		return rc;
	rc = cursor_init(&placement.io.data, &part, 1);
	if (!rc)
		rc = io_run(sock, &placement.io, POLLOUT, place_step);
	return io_leave_send(sock, &placement.io, rc);
}
