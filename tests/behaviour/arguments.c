/* Options, and the errors that wrong arguments get from a kernel socket. */
#include "support/test.h"

#include <limits.h>
#include <sys/uio.h>

static const struct {
	int level;
	int name;
	int value;
} options[] = {
	{ SOL_SOCKET, SO_REUSEADDR, 1 },  { SOL_SOCKET, SO_KEEPALIVE, 1 },
	{ SOL_SOCKET, SO_OOBINLINE, 1 },  { SOL_SOCKET, SO_RCVLOWAT, 10 },
	{ IPPROTO_IP, IP_TOS, 0x10 },	  { IPPROTO_TCP, TCP_NODELAY, 1 },
	{ IPPROTO_TCP, TCP_KEEPIDLE, 7 }, { IPPROTO_TCP, TCP_KEEPINTVL, 8 },
	{ IPPROTO_TCP, TCP_KEEPCNT, 3 },
};

TEST(options_read_back_and_pass_to_accepted_sockets)
{
	int listener = new_listener();
	int server;

	for (size_t i = 0; i < COUNT(options); i++)
		set_int(listener, options[i].level, options[i].name, options[i].value);
	set_timeout(listener, SO_RCVTIMEO, 500);
	connect_to(name_of(listener));
	await_events(listener, POLLIN);
	server = accept_from(listener);
	for (size_t i = 0; i < COUNT(options); i++) {
		ck_assert_int_eq(get_int(listener, options[i].level, options[i].name),
				 options[i].value);
		ck_assert_int_eq(get_int(server, options[i].level, options[i].name),
				 options[i].value);
	}
	ck_assert_int_eq(get_int(server, SOL_SOCKET, SO_TYPE), SOCK_STREAM);
	assert_fails(receive_byte(server), EAGAIN);
}

TEST(sizes_and_names_read_back)
{
	int fd = new_socket(AF_INET, SOCK_STREAM);
	struct linger linger = { 1, 5 };
	socklen_t size = sizeof(linger);
	char name[16] = "";

	set_int(fd, SOL_SOCKET, SO_SNDBUF, 32768);
	set_int(fd, SOL_SOCKET, SO_RCVBUF, 16384);
	set_int(fd, IPPROTO_TCP, TCP_MAXSEG, 1000);
	ck_assert_int_eq(get_int(fd, SOL_SOCKET, SO_SNDBUF), 65536);
	ck_assert_int_eq(get_int(fd, SOL_SOCKET, SO_RCVBUF), 32768);
	ck_assert_int_eq(get_int(fd, IPPROTO_TCP, TCP_MAXSEG), 1000);
	assert_ok(api.setsockopt(fd, SOL_SOCKET, SO_LINGER, &linger, size));
	linger.l_linger = 0;
	assert_ok(api.getsockopt(fd, SOL_SOCKET, SO_LINGER, &linger, &size));
	ck_assert_int_eq(linger.l_linger, 5);
	size = sizeof(name);
	assert_ok(api.setsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, "reno", 4));
	assert_ok(api.getsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, name, &size));
	ck_assert_str_eq(name, "reno");
}

TEST(tcp_info_tells_the_state)
{
	struct tcp_info info;
	socklen_t size = sizeof(info);

	assert_ok(api.getsockopt(new_pair().client, IPPROTO_TCP, TCP_INFO, &info, &size));
	ck_assert_int_eq(info.tcpi_state, TCP_ESTABLISHED);
}

TEST(bad_options_are_refused)
{
	int fd = bound_socket(SOCK_STREAM, host_address(AF_INET6, 0));
	int value = 1;
	socklen_t size = -1;

	assert_fails(api.setsockopt(fd, SOL_SOCKET, 9999, &value, sizeof(value)), ENOPROTOOPT);
	assert_fails(api.setsockopt(fd, SOL_SOCKET, SO_RCVBUF, &value, 1), EINVAL);
	assert_fails(api.setsockopt(fd, SOL_SOCKET, SO_RCVBUF, NULL, sizeof(value)), EFAULT);
	assert_fails(api.setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &value, sizeof(value)), EINVAL);
	assert_fails(api.getsockopt(fd, SOL_SOCKET, SO_ERROR, &value, &size), EINVAL);
	assert_fails(api.getsockopt(fd, SOL_SOCKET, SO_ERROR, &value, NULL), EFAULT);
}

TEST(bad_socket_arguments_are_refused)
{
	assert_fails(api.socket(12345, SOCK_STREAM, 0), EAFNOSUPPORT);
	assert_fails(api.socket(AF_INET, SOCK_STREAM | 0x100, 0), EINVAL);
	assert_fails(api.socket(AF_INET, SOCK_STREAM, IPPROTO_UDP), EPROTONOSUPPORT);
	assert_fails(api.socket(AF_INET, SOCK_RDM, 0), ESOCKTNOSUPPORT);
}

TEST(a_wrong_fd_is_refused)
{
	union address address = host_address(AF_INET, 0);
	int closed = new_socket(AF_INET, SOCK_STREAM);
	int file = open("/dev/null", O_RDONLY | O_CLOEXEC);
	const int fds[] = { closed, -1, INT_MAX, file };

	assert_ok(api.close(closed));
	for (size_t i = 0; i < COUNT(fds); i++) {
		int error = fds[i] == file ? ENOTSOCK : EBADF;

		assert_fails(api.bind(fds[i], ADDRESS(address)), error);
		assert_fails(api.listen(fds[i], 1), error);
		assert_fails(api.accept(fds[i], NULL, NULL), error);
		assert_fails(api.connect(fds[i], ADDRESS(address)), error);
		assert_fails(api.send(fds[i], "x", 1, 0), error);
		assert_fails(receive_byte(fds[i]), error);
		assert_fails(api.shutdown(fds[i], SHUT_RD), error);
	}
	assert_fails(api.close(closed), EBADF);
	assert_fails(api.fcntl(closed, F_GETFL), EBADF);
}

TEST(a_wrong_address_is_refused)
{
	int fd = new_socket(AF_INET, SOCK_STREAM);
	union address good = host_address(AF_INET, 0);
	union address other_family = host_address(AF_INET6, htons(9));
	union address foreign = parse_address("198.51.100.77", 0);
	socklen_t size = -1;

	assert_fails(api.bind(fd, NULL, sizeof(good)), EFAULT);
	assert_fails(api.bind(fd, &good.sa, 8), EINVAL);
	assert_fails(api.bind(fd, &good.sa, 1000), EINVAL);
	assert_fails(api.bind(fd, ADDRESS(other_family)), EAFNOSUPPORT);
	assert_fails(api.bind(fd, ADDRESS(foreign)), EADDRNOTAVAIL);
	assert_fails(api.connect(fd, NULL, sizeof(good)), EFAULT);
	assert_fails(api.connect(fd, &good.sa, 8), EINVAL);
	assert_fails(api.connect(fd, ADDRESS(other_family)), EAFNOSUPPORT);
	assert_ok(api.bind(fd, ADDRESS(good)));
	assert_fails(api.bind(fd, ADDRESS(good)), EINVAL);
	assert_fails(api.getsockname(fd, &good.sa, &size), EINVAL);
	assert_fails(api.getsockname(fd, &good.sa, NULL), EFAULT);
}

TEST(a_short_buffer_gets_the_start_of_an_address)
{
	int fd = new_listener();
	unsigned char got[8];
	socklen_t size = 4;

	memset(got, 0xee, sizeof(got));
	assert_ok(api.getsockname(fd, (struct sockaddr *)got, &size));
	ck_assert_int_eq(size, sizeof(struct sockaddr_in));
	ck_assert_int_eq(got[4], 0xee);
}

TEST(calls_in_the_wrong_state_are_refused)
{
	int fresh = new_socket(AF_INET, SOCK_STREAM);
	int listener = new_listener();
	union address address = name_of(listener);
	int connected = connect_to(address);
	socklen_t size = sizeof(address);

	assert_fails(api.accept(fresh, NULL, NULL), EINVAL);
	assert_fails(receive_byte(fresh), ENOTCONN);
	assert_fails(api.send(fresh, "x", 1, MSG_NOSIGNAL), EPIPE);
	assert_fails(api.getpeername(fresh, &address.sa, &size), ENOTCONN);
	assert_fails(api.shutdown(fresh, SHUT_WR), ENOTCONN);
	assert_fails(receive_byte(listener), ENOTCONN);
	assert_fails(api.send(listener, "x", 1, MSG_NOSIGNAL), EPIPE);
	assert_fails(api.connect(listener, ADDRESS(address)), EISCONN);
	assert_fails(api.connect(connected, ADDRESS(address)), EISCONN);
	assert_fails(api.listen(connected, 1), EINVAL);
	assert_fails(api.accept(connected, NULL, NULL), EINVAL);
	assert_fails(api.shutdown(connected, 7), EINVAL);
}

TEST(a_wrong_buffer_is_refused_and_loses_nothing)
{
	struct pair pair = new_pair();
	struct iovec endless = { "x", (size_t)SSIZE_MAX + 1 };
	struct msghdr too_many = { .msg_iov = &endless, .msg_iovlen = IOV_MAX + 1 };
	char byte;

	send_text(pair.client, "kept");
	await_events(pair.server, POLLIN);
	assert_fails(api.recv(pair.server, NULL, 4, 0), EFAULT);
	assert_fails(api.recvmsg(pair.server, NULL, 0), EFAULT);
	assert_fails(api.readv(pair.server, &endless, -1), EINVAL);
	assert_fails(api.send(pair.client, NULL, 4, 0), EFAULT);
	assert_fails(api.writev(pair.client, &endless, 1), EINVAL);
	assert_fails(api.writev(pair.client, NULL, 1), EFAULT);
	assert_fails(api.sendmsg(pair.client, &too_many, 0), EMSGSIZE);
	/* Only TCP has urgent data, so asking for it ends a lane. */
	allow_return(pair.server);
	assert_fails(api.recv(pair.server, &byte, 1, MSG_OOB), EINVAL);
	expect_text(pair.server, "kept");
}

TEST(bad_wait_arguments_are_refused)
{
	int fd = new_socket(AF_INET, SOCK_STREAM);
	int closed = dup(0);
	struct timeval negative = { -1, 0 };
	fd_set set;

	assert_ok(close(closed));
	FD_ZERO(&set);
	FD_SET(fd, &set);
	assert_fails(api.poll(NULL, 1, 0), EFAULT);
	assert_fails(api.select(-1, NULL, NULL, NULL, NULL), EINVAL);
	assert_fails(api.select(fd + 1, &set, NULL, NULL, &negative), EINVAL);
	FD_SET(closed, &set);
	assert_fails(api.select(FD_SETSIZE, &set, NULL, NULL, NULL), EBADF);
}
