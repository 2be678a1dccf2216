/*
 * Lets the holders of a socket tell each other things through the socket itself. Each shows itself
 * by a POSIX record lock, which the kernel keeps through exec and drops at its death. Processes
 * that are related by fork alone have a share to go by, and so lock one byte between them: that of
 * their family.
 */
#include "core/os.h"
#include "lane/flow.h"

#include <fcntl.h>
#include <netinet/tcp.h>

/* No family has this byte. */
#define UNKNOWN_PROGRAM 0

static off_t family;

void flow_found_family(void)
{
	family = getpid();
}

/* A size of 0 reaches to the end. Returns the type of lock that the kernel reports. */
static short use_lock(int fd, int command, short type, off_t start, off_t size)
{
	struct flock lock = {
		.l_type = type, .l_whence = SEEK_SET, .l_start = start, .l_len = size
	};

	os_call(fcntl, fd, command, &lock);
	return lock.l_type;
}

void flow_announce_holder(int fd)
{
	use_lock(fd, F_SETLK, F_RDLCK, family, 1);
	use_lock(fd, F_SETLK, F_UNLCK, UNKNOWN_PROGRAM, family);
	use_lock(fd, F_SETLK, F_UNLCK, family + 1, 0);
}

void flow_announce_successor(int fd)
{
	use_lock(fd, F_SETLK, F_RDLCK, UNKNOWN_PROGRAM, 1);
}

bool flow_has_outside_holder(const struct flow *flow)
{
	return use_lock(flow->fd, F_GETLK, F_WRLCK, UNKNOWN_PROGRAM, family) != F_UNLCK ||
	       use_lock(flow->fd, F_GETLK, F_WRLCK, family + 1, 0) != F_UNLCK;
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
