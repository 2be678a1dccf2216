/* Peers without Sidelane, and programs that make their own system calls. */
#include "scenarios/peers.h"

#define ECHOED 20000

/* Returns how many bytes it reflected. */
static long echo_plainly(int listener)
{
	int fd = plain_accept(listener);
	char chunk[4096];
	long total = 0;
	long got;

	while ((got = plain_call(SYS_read, fd, (long)chunk, sizeof(chunk))) > 0)
		total += plain_call(SYS_write, fd, (long)chunk, got);
	plain_call(SYS_close, fd, 0, 0);
	return got < 0 ? got : total;
}

TEST(a_plain_echo_server_gets_and_reflects_only_the_programs_bytes)
{
	union address address;
	struct job job;
	int client;

	job_start(&job, echo_plainly, plain_listener(&address));
	client = connect_to(address);
	send_pattern(client, 0, ECHOED);
	expect_pattern(client, 0, ECHOED);
	assert_ok(shutdown(client, SHUT_WR));
	expect_end(client);
	ck_assert_int_eq(job_join(&job), ECHOED);
	assert_never_moved(client);
}

static void talk_to_plain(int fd, int plain)
{
	char byte;

	plain_send(plain, "question");
	expect_text(fd, "question");
	send_text(fd, "answer");
	plain_expect(plain, "answer");
	assert_never_moved(fd);
	assert_ok(close(fd));
	ck_assert_int_eq(plain_call(SYS_read, plain, (long)&byte, 1), 0);
}

TEST(a_client_that_makes_raw_system_calls_is_served_on_tcp)
{
	int listener = new_listener();
	int client = plain_connect(name_of(listener));

	talk_to_plain(accept_from(listener), client);
}

TEST(a_server_that_makes_raw_system_calls_is_reached_on_tcp)
{
	union address address;
	int listener = plain_listener(&address);
	int client = connect_to(address);

	talk_to_plain(client, plain_accept(listener));
}

TEST(a_socket_first_written_by_a_raw_system_call_stays_on_tcp)
{
	struct pair pair = unmoved_pair(new_listener());

	plain_send(pair.client, "raw, ");
	send_text(pair.client, "then libc");
	expect_text(pair.server, "raw, then libc");
	/* The shim compares its counts with the kernel's when it tries for a lane. */
	if (is_auto_mode())
		ask_for(pair.client, api.lanes);
	await_tcp(pair.client, "unseen");
	plain_send(pair.client, "raw again");
	expect_text(pair.server, "raw again");
	assert_never_moved(pair.client);
	assert_never_moved(pair.server);
}

TEST_LOOP(the_syscall_function_reaches_a_lane_like_the_named_calls, 2)
{
	int listener = new_listener();
	union address address = name_of(listener);
	static const struct timespec patience = { PATIENCE_MS / 1000, 0 };
	struct timespec moment = { 0, 1000000 };
	fd_set readable = { 0 };
	char got[5] = "";
	struct iovec part = { got, 4 };
	int own, other;

	if (_i) {
		other = connect_to(address);
		own = (int)syscall(SYS_accept4, listener, NULL, NULL, 0);
	} else {
		own = (int)syscall(SYS_socket, AF_INET, SOCK_STREAM, 0);
		assert_ok(syscall(SYS_connect, own, ADDRESS(address)));
		other = accept_from(listener);
	}
	move_pair((struct pair){ own, other });
	ck_assert_int_eq(syscall(SYS_write, own, "ping", 4L), 4);
	expect_text(other, "ping");
	send_text(other, "pong");
	ck_assert_int_eq(syscall(SYS_recvfrom, own, got, 4L, MSG_WAITALL, NULL, NULL), 4);
	ck_assert_str_eq(got, "pong");
	ck_assert_int_eq(syscall(SYS_pwritev2, own, &part, 1L, -1L, 0L, 0L), 4);
	expect_text(other, "pong");
	send_text(other, "done");
	FD_SET(own, &readable);
	ck_assert_int_eq(syscall(SYS_pselect6, own + 1L, &readable, NULL, NULL, &patience, NULL),
			 1);
	ck_assert_int_eq(syscall(SYS_preadv2, own, &part, 1L, -1L, 0L, 0L), 4);
	ck_assert_str_eq(got, "done");
	assert_ok(syscall(SYS_ppoll, &(struct pollfd){ own, POLLIN, 0 }, 1L, &moment, NULL, 0L));
	ck_assert_int_eq(moment.tv_nsec, 0);
	assert_on_lane(own, 16);
	allow_return(own);
	assert_ok(syscall(SYS_close, own));
	expect_end(other);
}
