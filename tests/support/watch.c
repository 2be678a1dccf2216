/*
 * Fails a test whose connection leaves its lane unannounced, since the test would then pass on TCP.
 */
#include "support/test.h"

#include "core/os.h"

#include <sys/stat.h>

#define WATCHED_MAX 128
/* Where the kernel's struct tcp_info has tcpi_bytes_received, which glibc's lacks. */
#define BYTES_RECEIVED_OFFSET 128

/* One end of a connection, as it was when it had just moved. */
struct end {
	int fd;
	ino_t inode;
	uint32_t returns;
	uint64_t tcp_bytes;
};

/* A test moves its pairs before it starts the threads that close them. */
static struct watched {
	struct end ends[2];
	_Atomic bool must_stay;
} watched[WATCHED_MAX];
static size_t watched_count;
static pid_t watcher; /* 0 if the test is not checked */

static ino_t inode_of(int fd)
{
	struct stat status;

	return fstat(fd, &status) || !S_ISSOCK(status.st_mode) ? 0 : status.st_ino;
}

/* Asks the kernel itself, so that the check does not rest on the shim's word alone. */
static uint64_t bytes_received_by_tcp(int fd)
{
	uint64_t info[BYTES_RECEIVED_OFFSET / sizeof(uint64_t) + 1] = { 0 };
	socklen_t size = sizeof(info);

	if (os_call(getsockopt, fd, IPPROTO_TCP, TCP_INFO, info, &size) || size != sizeof(info))
		ck_abort_msg("the kernel has no count of the bytes of fd %d", fd);
	return info[COUNT(info) - 1];
}

static struct end note_end(int fd)
{
	assert_on_lane(fd, 0);
	return (struct end){ fd, inode_of(fd), lane_of(fd).returns, bytes_received_by_tcp(fd) };
}

static void check_end(const struct end *end)
{
	struct sidelane_lane lane;
	uint64_t bytes;

	if (inode_of(end->fd) != end->inode)
		ck_abort_msg("fd %d was closed unchecked: use api.close or allow_return", end->fd);
	lane = lane_of(end->fd);
	if (lane.carrier != api.lanes || lane.returns != end->returns)
		ck_abort_msg("fd %d left its lane: %s", end->fd, lane.reason);
	bytes = bytes_received_by_tcp(end->fd) - end->tcp_bytes;
	if (bytes)
		ck_abort_msg("fd %d is on a lane, but got %lu bytes by TCP", end->fd,
			     (unsigned long)bytes);
}

static void check_and_forget(struct watched *pair)
{
	/* A forked child has a copy of the table, but the connections are its parent's. */
	if (!pair->must_stay || watcher != getpid())
		return;
	pair->must_stay = false;
	check_end(&pair->ends[0]);
	check_end(&pair->ends[1]);
}

/* The tests of the other folders are about returns, and assert the carrier at each step. */
void begin_lane_checks(const char *test_file)
{
	bool checked =
		strstr(test_file, "tests/behaviour/") || strstr(test_file, "tests/scenarios/");

	watched_count = 0;
	watcher = api.lanes && checked ? getpid() : 0;
}

void end_lane_checks(void)
{
	for (size_t i = 0; i < watched_count; i++)
		check_and_forget(&watched[i]);
}

void watch_lane(struct pair pair)
{
	if (watcher != getpid())
		return;
	ck_assert_uint_lt(watched_count, WATCHED_MAX);
	watched[watched_count++] =
		(struct watched){ { note_end(pair.client), note_end(pair.server) }, true };
}

void allow_return(int fd)
{
	int saved_errno = errno;
	ino_t inode = watched_count ? inode_of(fd) : 0;

	for (size_t i = 0; i < watched_count; i++)
		if (watched[i].ends[0].inode == inode || watched[i].ends[1].inode == inode)
			check_and_forget(&watched[i]);
	errno = saved_errno;
}

/* A close ends the lane at both ends, so this is the last moment at which it can be checked. */
int check_lane_and_close(int fd)
{
	allow_return(fd);
	return close(fd);
}
