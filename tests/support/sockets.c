/* Sets up sockets and moves checked bytes over them. */
#include "support/test.h"

#include <sys/param.h>

#define CHUNK 50000
#define LANDING_LOOKS 20
#define LANDING_LOOK_US 10000

int new_socket(int family, int type)
{
	int fd = api.socket(family, type, 0);

	ck_assert_msg(fd >= 0, "socket: %s", strerror(errno));
	return fd;
}

int bound_socket(int type, union address address)
{
	int fd = new_socket(address.sa.sa_family, type);

	assert_ok(api.bind(fd, ADDRESS(address)));
	return fd;
}

int listen_at(union address address)
{
	int fd = bound_socket(SOCK_STREAM, address);

	assert_ok(api.listen(fd, 128));
	return fd;
}

int carry_fd(int channel, int fd)
{
	_Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(fd))] = { 0 };
	struct cmsghdr *header = (struct cmsghdr *)control;
	char byte = 0;
	struct iovec part = { &byte, 1 };
	struct msghdr message = { .msg_iov = &part,
				  .msg_iovlen = 1,
				  .msg_control = control,
				  .msg_controllen = sizeof(control) };

	header->cmsg_len = CMSG_LEN(sizeof(fd));
	header->cmsg_level = SOL_SOCKET;
	header->cmsg_type = SCM_RIGHTS;
	memcpy(CMSG_DATA(header), &fd, sizeof(fd));
	if ((fd < 0 ? recvmsg(channel, &message, 0) : sendmsg(channel, &message, 0)) != 1)
		return -1;
	memcpy(&fd, CMSG_DATA(header), sizeof(fd));
	return fd;
}

int new_listener(void)
{
	return listen_at(host_address(AF_INET, 0));
}

union address closed_port(int type)
{
	int fd = bound_socket(type, host_address(AF_INET, 0));
	union address address = name_of(fd);

	/* A TCP socket that stays bound refuses connections, and keeps other processes off the
	 * port. */
	if (type != SOCK_STREAM || (api.rdma && !api.lanes))
		assert_ok(api.close(fd));
	return address;
}

void assert_carrier(int fd)
{
	struct sidelane_params params;
	socklen_t size = sizeof(params);

	if (api.lanes)
		ck_assert_msg(!lane_of(fd).for_good, "it cannot move: %s", lane_of(fd).reason);
	else
		ck_assert_int_eq(api.getsockopt(fd, SOL_RDMA, SIDELANE_PARAMS, &params, &size) == 0,
				 api.rdma);
}

int connect_to(union address address)
{
	int fd = new_socket(address.sa.sa_family, SOCK_STREAM);

	assert_ok(api.connect(fd, ADDRESS(address)));
	assert_carrier(fd);
	return fd;
}

int accept_from(int listener)
{
	int fd = api.accept(listener, NULL, NULL);

	ck_assert_msg(fd >= 0, "accept: %s", strerror(errno));
	assert_carrier(fd);
	return fd;
}

struct pair pair_up(int client, int listener)
{
	union address address = name_of(listener);
	struct pair pair = { .client = client };

	assert_ok(api.connect(client, ADDRESS(address)));
	pair.server = accept_from(listener);
	move_quiet_pair(pair);
	return pair;
}

struct pair new_pair(void)
{
	int listener = new_listener();
	struct pair pair = pair_up(new_socket(AF_INET, SOCK_STREAM), listener);

	assert_ok(api.close(listener));
	return pair;
}

void set_int(int fd, int level, int name, int value)
{
	assert_ok(api.setsockopt(fd, level, name, &value, sizeof(value)));
}

int get_int(int fd, int level, int name)
{
	int value = -1;
	socklen_t size = sizeof(value);

	assert_ok(api.getsockopt(fd, level, name, &value, &size));
	ck_assert_int_eq(size, sizeof(value));
	return value;
}

void set_timeout(int fd, int name, int milliseconds)
{
	struct timeval span = { milliseconds / 1000, milliseconds % 1000 * 1000L };

	assert_ok(api.setsockopt(fd, SOL_SOCKET, name, &span, sizeof(span)));
}

void set_nonblocking(int fd)
{
	assert_ok(api.fcntl(fd, F_SETFL, api.fcntl(fd, F_GETFL) | O_NONBLOCK));
}

int events_now(int fd)
{
	struct pollfd entry = { .fd = fd, .events = POLLIN | POLLOUT | POLLRDHUP | POLLPRI };
	int count = api.poll(&entry, 1, 0);

	ck_assert_int_eq(count, entry.revents != 0);
	return entry.revents;
}

int await_events(int fd, int events)
{
	struct pollfd entry = { .fd = fd, .events = (short)events };

	ck_assert_int_eq(api.poll(&entry, 1, PATIENCE_MS), 1);
	return events_now(fd);
}

void send_text(int fd, const char *text)
{
	ck_assert_int_eq(api.send(fd, text, strlen(text), 0), strlen(text));
}

void expect_text(int fd, const char *text)
{
	char got[128] = { 0 };

	ck_assert_int_eq(api.recv(fd, got, strlen(text), MSG_WAITALL), strlen(text));
	ck_assert_str_eq(got, text);
}

void expect_end(int fd)
{
	ck_assert_int_eq(receive_byte(fd), 0);
}

static unsigned char pattern_at(size_t offset)
{
	return (unsigned char)(offset ^ offset >> 7 ^ offset >> 13 ^ offset >> 19);
}

void fill_pattern(void *buffer, size_t offset, size_t size)
{
	for (size_t i = 0; i < size; i++)
		((unsigned char *)buffer)[i] = pattern_at(offset + i);
}

void check_pattern(const void *buffer, size_t offset, size_t size)
{
	for (size_t i = 0; i < size; i++)
		if (((const unsigned char *)buffer)[i] != pattern_at(offset + i))
			ck_abort_msg("wrong byte at offset %zu", offset + i);
}

void send_pattern(int fd, size_t offset, size_t size)
{
	char chunk[CHUNK];

	for (size_t end = offset + size, step; offset < end; offset += step) {
		step = MIN(end - offset, CHUNK);
		fill_pattern(chunk, offset, step);
		if (api.send(fd, chunk, step, 0) != (ssize_t)step)
			ck_abort_msg("send at offset %zu: %s", offset, strerror(errno));
	}
}

void expect_pattern(int fd, size_t offset, size_t size)
{
	char chunk[CHUNK];

	for (size_t end = offset + size; offset < end;) {
		ssize_t got = api.recv(fd, chunk, MIN(end - offset, CHUNK - 7), 0);

		if (got <= 0)
			ck_abort_msg("recv at offset %zu gave %zd: %s", offset, got,
				     strerror(errno));
		check_pattern(chunk, offset, got);
		offset += got;
	}
}

/* Bytes in flight make room as they land. This uses no time-out, since the clock may be held. */
static bool gains_room(int fd)
{
	struct pollfd entry = { .fd = fd, .events = POLLOUT };

	for (int looks = 0; looks < LANDING_LOOKS; looks++) {
		usleep(LANDING_LOOK_US);
		if (api.poll(&entry, 1, 0) == 1)
			return true;
	}
	return false;
}

size_t fill_socket(int fd)
{
	char chunk[CHUNK];
	size_t total = 0;

	do {
		ssize_t sent;

		do {
			fill_pattern(chunk, total, sizeof(chunk));
			sent = api.send(fd, chunk, sizeof(chunk), MSG_DONTWAIT);
			total += sent > 0 ? sent : 0;
		} while (sent > 0);
		ck_assert_int_eq(errno, EAGAIN);
	} while (gains_room(fd));
	return total;
}

struct sidelane_stats stats_of(int fd)
{
	struct sidelane_stats stats;
	socklen_t size = sizeof(stats);

	assert_ok(api.getsockopt(fd, SOL_RDMA, SIDELANE_STATS, &stats, &size));
	return stats;
}

struct sidelane_params params_of(int fd)
{
	struct sidelane_params params;
	socklen_t size = sizeof(params);

	assert_ok(api.getsockopt(fd, SOL_RDMA, SIDELANE_PARAMS, &params, &size));
	return params;
}

void assert_reason(int fd, const char *part)
{
	char text[SIDELANE_REASON_MAX];
	socklen_t size = sizeof(text);

	assert_ok(api.getsockopt(fd, SOL_RDMA, SIDELANE_REASON, text, &size));
	ck_assert_msg(strstr(text, part), "the reason is \"%s\", without \"%s\"", text, part);
}
