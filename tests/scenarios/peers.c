/* Makes the scenarios' peers. A plain one uses no libc call, and so is a peer without Sidelane. */
#include "scenarios/peers.h"

struct pair unmoved_pair(int listener)
{
	struct pair pair = { .client = connect_to(name_of(listener)) };

	pair.server = accept_from(listener);
	return pair;
}

void talk(struct pair pair)
{
	send_text(pair.client, "ping");
	expect_text(pair.server, "ping");
	send_text(pair.server, "pong");
	expect_text(pair.client, "pong");
}

void talk_on_lane(struct pair pair)
{
	move_quiet_pair(pair);
	talk(pair);
	assert_on_lane(pair.client, 8);
	assert_on_lane(pair.server, 8);
}

void assert_never_moved(int fd)
{
	if (api.lanes)
		ck_assert_uint_eq(lane_of(fd).moves, 0);
}

static long must_call(long number, long first, long second, long third)
{
	long result = plain_call(number, first, second, third);

	ck_assert_msg(result >= 0, "system call %ld: %s", number, strerror((int)-result));
	return result;
}

int plain_listener(union address *address)
{
	int fd = (int)must_call(SYS_socket, AF_INET, SOCK_STREAM, 0);
	socklen_t size = sizeof(address->in);

	*address = host_address(AF_INET, 0);
	must_call(SYS_bind, fd, (long)address, size);
	must_call(SYS_listen, fd, 1, 0);
	must_call(SYS_getsockname, fd, (long)address, (long)&size);
	return fd;
}

int plain_accept(int listener)
{
	return (int)must_call(SYS_accept, listener, 0, 0);
}

int plain_connect(union address address)
{
	int fd = (int)must_call(SYS_socket, address.sa.sa_family, SOCK_STREAM, 0);

	must_call(SYS_connect, fd, (long)&address, address_size(&address));
	return fd;
}

void plain_send(int fd, const char *text)
{
	ck_assert_int_eq(must_call(SYS_write, fd, (long)text, (long)strlen(text)), strlen(text));
}

void plain_expect(int fd, const char *text)
{
	char got[128] = "";

	for (long have = 0, size = (long)strlen(text), step; have < size; have += step) {
		step = must_call(SYS_read, fd, (long)(got + have), size - have);
		ck_assert_int_gt(step, 0);
	}
	ck_assert_str_eq(got, text);
}

int roomy_listener(union address *address, bool plain, int backlog, rlim_t fds)
{
	struct rlimit limit = { fds, fds };
	int listener = plain ? plain_listener(address) : new_listener();

	assert_ok(setrlimit(RLIMIT_NOFILE, &limit));
	assert_ok(listen(listener, backlog));
	*address = name_of(listener);
	return listener;
}
