/* riomap, riounmap and riowrite: writes that go straight into the peer's own buffers. */
#include "rsocket/rsock.h"
#include "wait/quick.h"

#include <sys/mman.h>

struct placement {
	struct io io;
	uint64_t offset;
};

/* Unlike a send, these have nothing to gain from pretending that a closed peer still listens. */
static int check(struct rsock *rs, const struct io *io)
{
	int rc = rs->sock.kind == &kind_connection ? connection_check_send(rs, io) : -ENOTCONN;

	if (rs->sock.kind == &kind_datagram)
		return -EOPNOTSUPP;
	return !rc && rs->conn->stream.peer_end >= END_CLOSE ? -EPIPE : rc;
}

struct mapping {
	struct io io;
	void *buffer;
	size_t size;
	bool writable;
	uint64_t offset;
};

static int map_step(struct sock *sock, struct io *io)
{
	struct rsock *rs = rsock_of(sock);
	const struct mapping *map = container_of(io, struct mapping, io);
	int rc = check(rs, io);

	if (rc)
		return rc;
	rc = stream_map(&rs->conn->stream, map->buffer, map->size, map->writable, map->offset);
	connection_update(rs);
	return rc;
}

off_t call_iomap(int fd, void *buffer, size_t size, int protection, int flags, off_t offset)
{
	struct mapping map = { { .events = POLLOUT }, buffer, size, protection & PROT_WRITE, 0 };
	struct rsock *rs;
	int rc = rsock_enter(fd, &rs);

	if (rc)
		return rc;
	if (offset == -1)
		offset = (off_t)((uintptr_t)buffer & INT64_MAX);
	map.offset = (uint64_t)offset;
	if (!size || size > UINT32_MAX || (protection & ~(PROT_READ | PROT_WRITE)) || flags ||
	    offset < 0 || (uint64_t)offset + size > INT64_MAX)
		rc = -EINVAL;
	else if (!buffer || connection_is_pending(rs))
		rc = buffer ? -ENOTCONN : -EFAULT;
	else /* A map cannot report progress, so it waits even on a non-blocking socket. */
		rc = block_until(&rs->sock, &map.io, map_step,
				 MIN(rs->sock.send_timeout, SOCK_LINGER));
	sock_leave(&rs->sock, 0);
	return rc ? rc : offset;
}

int call_iounmap(int fd, void *buffer, size_t size)
{
	struct rsock *rs;
	int rc = rsock_enter(fd, &rs);

	if (rc)
		return rc;
	if (!connection_has_stream(rs))
		return (int)sock_leave(&rs->sock, -EINVAL);
	conn_progress(rs->conn);
	rc = stream_unmap(&rs->conn->stream, buffer, size);
	connection_update(rs);
	return (int)sock_leave(&rs->sock, rc);
}

static int place_step(struct sock *sock, struct io *io)
{
	struct rsock *rs = rsock_of(sock);
	uint64_t offset = container_of(io, struct placement, io)->offset;
	int rc = check(rs, io);

	if (rc)
		return rc;
	while (!rc && io->data.left) {
		ssize_t size = stream_place(&rs->conn->stream, &io->data, offset + io->done);

		if (size < 0)
			rc = (int)size;
		else
			io->done += (size_t)size;
	}
	connection_update(rs);
	return rc;
}

APART static ssize_t place(int fd, const void *buffer, size_t size, off_t offset, int flags)
{
	struct placement placement = { .io = { .events = POLLOUT, .flags = flags },
				       .offset = (uint64_t)offset };
	struct iovec part = { (void *)buffer, size };
	struct rsock *rs;
	ssize_t rc;

	guard_test_cancel();
	rc = rsock_enter(fd, &rs);
	if (rc)
		return rc;
	rc = cursor_init(&placement.io.data, &part, 1);
	if (!rc)
		rc = io_run(&rs->sock, &placement.io, place_step);
	return io_leave_send(&rs->sock, &placement.io, rc);
}

HOT ssize_t call_iowrite(int fd, const void *buffer, size_t size, off_t offset, int flags)
{
	struct sock *sock = suits_fast_path(buffer, size, flags)
				    ? quick_enter(fd, false, &kind_connection)
				    : NULL;

	if (sock) {
		bool is_done =
			connection_place_quickly(rsock_of(sock), buffer, size, (uint64_t)offset);

		quick_leave(sock, &kind_connection);
		if (is_done)
			return (ssize_t)size;
	}
	return place(fd, buffer, size, offset, flags);
}
