/* The rest of libc's surface, under the shim in direct mode. */
#include "support/test.h"

#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>

/* What a build with _FORTIFY_SOURCE calls. */
ssize_t __read_chk(int fd, void *buffer, size_t size, size_t room);
ssize_t __recv_chk(int fd, void *buffer, size_t size, size_t room, int flags);
ssize_t __recvfrom_chk(int fd, void *buffer, size_t size, size_t room, int flags,
		       struct sockaddr *from, socklen_t *from_size);
int __poll_chk(struct pollfd *fds, nfds_t count, int timeout, size_t room);
int __ppoll_chk(struct pollfd *fds, nfds_t count, const struct timespec *timeout,
		const sigset_t *mask, size_t room);

TEST(fortified_and_64_bit_names_reach_the_connection)
{
	struct pair pair = new_pair();
	struct pollfd entry = { .fd = pair.server, .events = POLLIN };
	char got[5] = "";
	struct iovec part = { "abcd", 4 };

	ck_assert_int_eq(pwritev64v2(pair.client, &part, 1, -1, 0), 4);
	ck_assert_int_eq(__poll_chk(&entry, 1, -1, sizeof(entry)), 1);
	ck_assert_int_eq(__ppoll_chk(&entry, 1, NULL, NULL, sizeof(entry)), 1);
	ck_assert_int_eq(entry.revents, POLLIN);
	ck_assert_int_eq(__read_chk(pair.server, got, 1, 4), 1);
	ck_assert_int_eq(__recv_chk(pair.server, got + 1, 1, 3, 0), 1);
	ck_assert_int_eq(__recvfrom_chk(pair.server, got + 2, 1, 2, 0, NULL, NULL), 1);
	part = (struct iovec){ got + 3, 1 };
	ck_assert_int_eq(preadv2(pair.server, &part, 1, -1, 0), 1);
	ck_assert_str_eq(got, "abcd");
	assert_ok(fcntl64(pair.server, F_SETFL, O_NONBLOCK));
	assert_fails(receive_byte(pair.server), EAGAIN);
}

TEST(a_fortified_overflow_still_stops_the_program)
{
	int fd = new_socket(AF_INET, SOCK_STREAM);
	pid_t child = fork();
	char byte;

	if (!child) {
		close(STDERR_FILENO);
		_exit((int)__read_chk(fd, &byte, 2, 1));
	}
	ck_assert_int_eq(WTERMSIG(reap(child)), SIGABRT);
}

TEST(every_dup_shares_the_connection_and_closes_its_target)
{
	struct pair pair = new_pair();
	struct pair replaced = new_pair();
	int copies[] = { dup(pair.client), dup2(pair.client, replaced.client),
			 dup3(pair.client, 200, O_CLOEXEC) };
	int null = open("/dev/null", O_WRONLY | O_CLOEXEC);

	expect_end(replaced.server);
	assert_ok(close(pair.client));
	for (size_t i = 0; i < COUNT(copies); i++) {
		send_text(copies[i], "copy");
		expect_text(pair.server, "copy");
		ck_assert_int_eq(dup2(null, copies[i]), copies[i]);
		ck_assert_int_eq(write(copies[i], "to null", 7), 7);
	}
	expect_end(pair.server);
}

static void talk_again(void)
{
	struct pair pair = new_pair();

	send_text(pair.client, "again");
	expect_text(pair.server, "again");
}

/* The lowest free fd comes after those that Check has open. */
static int first_free_fd(void)
{
	int fd = dup(0);

	assert_ok(close(fd));
	return fd;
}

TEST_LOOP(closing_every_fd_spares_our_own, 3)
{
	int first = first_free_fd();
	int kept = dup2(new_pair().server, 0);

	if (_i == 0)
		for (int fd = first; fd < 1024; fd++)
			close(fd);
	else if (_i == 1)
		assert_ok(close_range(first, ~0U, 0));
	else
		closefrom(first);
	expect_end(kept);
	assert_ok(close(kept));
	talk_again();
}

TEST(the_low_fd_numbers_are_the_programs)
{
	int first = first_free_fd();
	int null = open("/dev/null", O_RDONLY | O_CLOEXEC);

	talk_again();
	for (int fd = first + 1; fd < 256; fd++)
		ck_assert_int_eq(dup2(null, fd), fd);
	talk_again();
}

TEST(ioctl_sets_the_mode_and_counts_bytes)
{
	struct pair pair = new_pair();
	int value = 1;

	assert_ok(ioctl(pair.server, FIONBIO, &value));
	assert_fails(receive_byte(pair.server), EAGAIN);
	send_text(pair.client, "five.");
	await_events(pair.server, POLLIN);
	assert_ok(ioctl(pair.server, FIONREAD, &value));
	ck_assert_int_eq(value, 5);
	assert_fails(ioctl(pair.server, FIONREAD, NULL), EFAULT);
}

TEST(accept4_applies_its_flags)
{
	int listener = new_listener();
	int server;

	connect_to(name_of(listener));
	assert_fails(accept4(listener, NULL, NULL, 1), EINVAL);
	server = accept4(listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
	assert_carrier(server);
	ck_assert_int_eq(fcntl(server, F_GETFD), FD_CLOEXEC);
	assert_fails(receive_byte(server), EAGAIN);
}

TEST(sendfile_sends_from_any_offset_and_advances_it)
{
	static char content[100000];
	struct pair pair = new_pair();
	int file = memfd_create("content", 0);
	off_t offset = 13;

	fill_pattern(content, 0, sizeof(content));
	ck_assert_int_eq(pwrite(file, content, sizeof(content), 0), sizeof(content));
	ck_assert_int_eq(sendfile(pair.client, file, NULL, 13), 13);
	ck_assert_int_eq(lseek(file, 0, SEEK_CUR), 13);
	ck_assert_int_eq(sendfile64(pair.client, file, &offset, 1000000), sizeof(content) - 13);
	ck_assert_int_eq(offset, sizeof(content));
	expect_pattern(pair.server, 0, sizeof(content));
	assert_fails(sendfile(pair.client, 999, NULL, 1), EBADF);
}

TEST(the_mmsg_calls_move_several_messages)
{
	struct pair pair = new_pair();
	char got[7] = "";
	struct iovec parts[] = { { "one", 3 }, { "two", 3 }, { got, 2 }, { got + 2, 4 } };
	struct mmsghdr list[4];

	for (size_t i = 0; i < COUNT(list); i++)
		list[i] = (struct mmsghdr){ .msg_hdr = { .msg_iov = &parts[i], .msg_iovlen = 1 } };
	ck_assert_int_eq(sendmmsg(pair.client, list, 2, 0), 2);
	ck_assert_int_eq(recvmmsg(pair.server, list + 2, 2, MSG_WAITALL, NULL), 2);
	ck_assert_int_eq(list[3].msg_len, 4);
	ck_assert_str_eq(got, "onetwo");
}

TEST_LOOP(a_waits_mask_lets_a_pending_signal_in, 4)
{
	int fd = new_pair().server;
	struct pollfd entry = { .fd = fd, .events = POLLIN };
	struct epoll_event event = { .events = EPOLLIN };
	int set = epoll_create(1);
	sigset_t blocked, none;
	fd_set in;

	FD_ZERO(&in);
	FD_SET(fd, &in);
	assert_ok(epoll_ctl(set, EPOLL_CTL_ADD, fd, &event));
	catch_signal(SIGUSR1, SA_RESTART);
	sigemptyset(&blocked);
	sigaddset(&blocked, SIGUSR1);
	sigprocmask(SIG_BLOCK, &blocked, &none);
	raise(SIGUSR1);
	if (_i == 0)
		assert_fails(ppoll(&entry, 1, NULL, &none), EINTR);
	else if (_i == 1)
		assert_fails(pselect(fd + 1, &in, NULL, NULL, NULL, &none), EINTR);
	else if (_i == 2)
		assert_fails(epoll_pwait(set, &event, 1, -1, &none), EINTR);
	else
		assert_fails(epoll_pwait2(set, &event, 1, NULL, &none), EINTR);
	ck_assert_int_eq(signals_caught, 1);
}

TEST(what_we_cannot_carry_fails_loudly)
{
	struct pair pair = new_pair();
	int pipes[2];
	char byte;

	assert_ok(pipe(pipes));
	send_text(pair.client, "kept");
	assert_fails(splice(pair.server, NULL, pipes[1], NULL, 4, 0), EINVAL);
	assert_fails(fdopen(pair.server, "r") ? 0 : -1, EOPNOTSUPP);
	assert_fails(syscall(SYS_read, pair.server, &byte, 1), ENOTCONN);
	expect_text(pair.server, "kept");
}

TEST_LOOP(loopback_stays_with_the_kernel, 2)
{
	int listener = listen_at(parse_address(_i ? "::1" : "127.0.0.1", 0));
	union address address = name_of(listener);
	int client = bound_socket(SOCK_STREAM, any_address(address.sa.sa_family, 0));
	in_port_t port = port_of(client);
	struct epoll_event event = { .events = EPOLLIN };
	int set = epoll_create1(0);
	int copy = dup(client);
	char byte;

	assert_ok(epoll_ctl(set, EPOLL_CTL_ADD, client, &event));
	assert_ok(connect(client, ADDRESS(address)));
	ck_assert_int_eq(port_of(copy), port);
	ck_assert_int_eq(syscall(SYS_write, accept(listener, NULL, NULL), "xy", 2), 2);
	ck_assert_int_eq(epoll_wait(set, &event, 1, PATIENCE_MS), 1);
	ck_assert_int_eq(event.events, EPOLLIN);
	ck_assert_int_eq(syscall(SYS_read, client, &byte, 1), 1);
	expect_text(copy, "y");
}

/* RDMA picks its ports at random, so some would be among those that TCP has in use. */
TEST(a_socket_bound_to_any_port_can_connect_to_loopback_from_it)
{
	union address loopback = parse_address("127.0.0.1", 0);
	int listener = listen_at(loopback);
	union address address = name_of(listener);

	for (int i = 0; i < 800; i++)
		bound_socket(SOCK_STREAM, loopback);
	for (int i = 0; i < 150; i++) {
		int client = bound_socket(SOCK_STREAM, any_address(AF_INET, 0));
		in_port_t port = port_of(client);

		assert_ok(connect(client, ADDRESS(address)));
		ck_assert_int_eq(port_of(client), port);
		assert_ok(close(accept(listener, NULL, NULL)));
		assert_ok(close(client));
	}
}

TEST(foreign_fds_pass_through_with_errno_intact)
{
	int udp = bound_socket(SOCK_DGRAM, host_address(AF_INET, 0));
	union address address = name_of(udp);
	int pipes[2];
	char byte;
	int error;

	new_pair();
	assert_ok(pipe(pipes));
	ck_assert_int_eq(sendto(udp, "x", 1, 0, ADDRESS(address)), 1);
	ck_assert_int_eq(syscall(SYS_read, udp, &byte, 1), 1);
	errno = EDOM;
	error = write(pipes[1], "x", 1) == 1 && read(pipes[0], &byte, 1) == 1 && !close(pipes[0])
			? errno
			: 0;
	ck_assert_int_eq(error, EDOM);
}

TEST(a_vfork_child_changes_nothing_of_ours)
{
	struct pair pair = new_pair();
	/* NOLINTBEGIN(clang-analyzer-security.insecureAPI.vfork,clang-analyzer-unix.Vfork) */
	pid_t child = vfork();

	if (!child) {
		dup2(0, pair.server);
		close(pair.client);
		closefrom(3);
		_exit(0);
	}
	/* NOLINTEND(clang-analyzer-security.insecureAPI.vfork,clang-analyzer-unix.Vfork) */
	ck_assert_int_eq(reap(child), 0);
	send_text(pair.client, "unharmed");
	expect_text(pair.server, "unharmed");
}

TEST(underscore_exit_delivers_and_ends_cleanly)
{
	int listener = new_listener();
	union address address = name_of(listener);
	pid_t child = fork();
	int server;

	if (!child) {
		send_pattern(connect_to(address), 0, 200000);
		_exit(0);
	}
	ck_assert_int_eq(reap(child), 0);
	server = accept_from(listener);
	expect_pattern(server, 0, 200000);
	expect_end(server);
}

TEST(the_library_and_the_shim_work_in_one_process)
{
	int listener = new_listener();
	union address address = name_of(listener);
	int client = rsocket(AF_INET, SOCK_STREAM, 0);
	struct pollfd fds[2] = { { .fd = client, .events = POLLIN }, { .events = POLLIN } };
	char got[5] = "";

	assert_ok(rconnect(client, ADDRESS(address)));
	fds[1].fd = accept_from(listener);
	ck_assert_int_eq(rsend(client, "ping", 4, 0), 4);
	ck_assert_int_eq(rpoll(fds, 2, PATIENCE_MS), 1);
	ck_assert_int_eq(fds[1].revents, POLLIN);
	expect_text(fds[1].fd, "ping");
	send_text(fds[1].fd, "pong");
	ck_assert_int_eq(rrecv(client, got, 4, MSG_WAITALL), 4);
	ck_assert_str_eq(got, "pong");
	assert_ok(rclose(client));
	expect_end(fds[1].fd);
}
