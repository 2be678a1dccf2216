/* Sends and checks datagrams, and what carried them. */
#include "support/test.h"

#define FDS_MAX 4096
#define DATAGRAM_MAX 65536

/* The bytes that RDMA must have brought to each socket, for those in which the test knows it. */
static uint64_t due[FDS_MAX];

int new_endpoint(void)
{
	int fd = bound_socket(SOCK_DGRAM, host_address(AF_INET, 0));

	due[fd] = 0;
	return fd;
}

bool has_real_udp(void)
{
	return api.rdma && api.mode;
}

/* Returns whether RDMA carried it. */
static bool pass_one(int from, int to, union address *address)
{
	uint64_t before = stats_of(to).bytes_received;
	socklen_t size = sizeof(*address);
	char byte;

	ck_assert_int_eq(api.sendto(from, "w", 1, 0, ADDRESS(*address)), 1);
	await_events(to, POLLIN);
	ck_assert_int_eq(api.recvfrom(to, &byte, 1, 0, &address->sa, &size), 1);
	return stats_of(to).bytes_received > before;
}

static bool pass_both_ways(int a, int b, union address address)
{
	bool there = pass_one(a, b, &address);

	return pass_one(b, a, &address) && there;
}

void acquaint(int a, int b, union address to)
{
	if (!has_real_udp())
		return;
	hold_clock();
	assert_as_time_passes(1, pass_both_ways(a, b, to));
	due[a] = stats_of(a).bytes_received;
	due[b] = stats_of(b).bytes_received;
}

void assert_came_by_rdma(int fd, size_t size)
{
	if (has_real_udp() && due[fd]) {
		due[fd] += size;
		ck_assert_uint_ge(stats_of(fd).bytes_received, due[fd]);
	} else if (api.rdma && !has_real_udp()) {
		ck_assert_uint_ge(stats_of(fd).bytes_received, size);
	}
}

void send_datagram(int fd, const char *text, union address to)
{
	ck_assert_int_eq(api.sendto(fd, text, strlen(text), 0, ADDRESS(to)), strlen(text));
}

void send_pattern_datagram(int fd, size_t offset, size_t size, union address to)
{
	char payload[DATAGRAM_MAX];

	fill_pattern(payload, offset, size);
	ck_assert_int_eq(api.sendto(fd, payload, size, 0, ADDRESS(to)), size);
}

static union address receive(int fd, char payload[DATAGRAM_MAX], size_t size)
{
	union address from = { .in6 = { 0 } };
	socklen_t from_size = sizeof(from);

	await_events(fd, POLLIN);
	ck_assert_int_eq(api.recvfrom(fd, payload, DATAGRAM_MAX, 0, &from.sa, &from_size), size);
	ck_assert_int_eq(from_size, address_size(&from));
	assert_came_by_rdma(fd, size);
	return from;
}

union address expect_datagram(int fd, const char *text)
{
	char payload[DATAGRAM_MAX];
	union address from = receive(fd, payload, strlen(text));

	ck_assert_mem_eq(payload, text, strlen(text));
	return from;
}

union address expect_pattern_datagram(int fd, size_t offset, size_t size)
{
	char payload[DATAGRAM_MAX];
	union address from = receive(fd, payload, size);

	check_pattern(payload, offset, size);
	return from;
}
