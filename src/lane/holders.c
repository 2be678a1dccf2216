/*
 * Lets the holders of a socket tell each other things through the socket itself. Each shows itself
 * by POSIX record locks, which the kernel keeps through exec and drops at the holder's death.
 */
#include "core/os.h"
#include "core/self.h"
#include "lane/flow.h"

#include <fcntl.h>
#include <netinet/tcp.h>

/* Unseen holders lock byte 0, each family its byte below this, and each process one above it. */
#define PROCESSES ((off_t)FLOW_FAMILIES)

/* Returns the type of lock that the kernel reports. */
static short use_lock(int fd, int command, short type, off_t start, off_t end)
{
	struct flock lock = {
		.l_type = type, .l_whence = SEEK_SET, .l_start = start, .l_len = end - start
	};

	if (start == end || os_call(fcntl, fd, command, &lock))
		return F_UNLCK;
	return lock.l_type;
}

void flow_announce_holder(int fd, uint64_t family)
{
	off_t byte = (off_t)family;

	use_lock(fd, F_SETLK, F_RDLCK, byte, byte + 1);
	use_lock(fd, F_SETLK, F_UNLCK, 0, byte);
	use_lock(fd, F_SETLK, F_UNLCK, byte + 1, PROCESSES);
	use_lock(fd, F_SETLK, F_RDLCK, PROCESSES + self_id, PROCESSES + self_id + 1);
}

void flow_announce_unseen_holder(int fd)
{
	use_lock(fd, F_SETLK, F_RDLCK, 0, 1);
}

bool flow_has_outside_holder(int fd, uint64_t family)
{
	return use_lock(fd, F_GETLK, F_WRLCK, 0, (off_t)family) != F_UNLCK ||
	       use_lock(fd, F_GETLK, F_WRLCK, (off_t)family + 1, PROCESSES) != F_UNLCK;
}

/* Only a question on behalf of the open file shows a process its own locks. */
bool flow_may_be_held_here(int fd)
{
	return use_lock(fd, F_OFD_GETLK, F_WRLCK, PROCESSES + self_id, PROCESSES + self_id + 1) !=
	       F_UNLCK;
}

/* A pair of Fast Open keys has just their size, and means nothing to a connected socket. */
void flow_leave_heads(const struct flow *flow, int fd)
{
	uint8_t heads[2][FLOW_HEAD];

	if (flow->is_headless || !(flow->sent.bytes + flow->received.bytes))
		return;
	memcpy(heads[0], flow->sent.head, FLOW_HEAD);
	memcpy(heads[1], flow->received.head, FLOW_HEAD);
	os_setsockopt(fd, IPPROTO_TCP, TCP_FASTOPEN_KEY, heads, sizeof(heads));
}

bool flow_fetch_heads(struct flow *flow)
{
	uint8_t heads[2][FLOW_HEAD];
	socklen_t size = sizeof(heads);

	if (os_getsockopt(flow->fd, IPPROTO_TCP, TCP_FASTOPEN_KEY, heads, &size) ||
	    size != sizeof(heads))
		return false;
	memcpy(flow->sent.head, heads[0], FLOW_HEAD);
	memcpy(flow->received.head, heads[1], FLOW_HEAD);
	return true;
}
