/* Sending and receiving, as the kernel's TCP does them. */
#include "support/test.h"

#include <limits.h>
#include <sys/uio.h>

#define BULK (3 * 1024 * 1024 + 17)

static long send_bulk(int fd)
{
	send_pattern(fd, 0, BULK);
	return 0;
}

static long expect_bulk(int fd)
{
	expect_pattern(fd, 0, BULK);
	return 0;
}

TEST_LOOP(each_end_sends_on_one_thread_and_receives_on_another, 2)
{
	int listener = new_listener();
	int client = new_socket(AF_INET, SOCK_STREAM);
	unsigned long packets = api.rdma ? rdma_packets() : 0;
	struct job jobs[4];
	struct pair pair;

	if (_i) {
		set_int(client, SOL_SOCKET, SO_SNDBUF, 4096);
		set_int(client, SOL_SOCKET, SO_RCVBUF, api.rdma ? 4096 : 65536);
	}
	pair = pair_up(client, listener);
	hold_clock();
	job_start(&jobs[0], send_bulk, pair.client);
	job_start(&jobs[1], send_bulk, pair.server);
	job_start(&jobs[2], expect_bulk, pair.client);
	job_start(&jobs[3], expect_bulk, pair.server);
	for (size_t i = 0; i < COUNT(jobs); i++)
		job_join(&jobs[i]);
	if (api.rdma && !is_iwarp())
		ck_assert_uint_ge(rdma_packets() - packets, 2 * BULK / 4096);
}

TEST(one_blocking_write_sends_everything)
{
	struct pair pair = new_pair();
	static char bulk[BULK];
	struct job job;

	hold_clock();
	fill_pattern(bulk, 0, BULK);
	job_start(&job, expect_bulk, pair.server);
	ck_assert_int_eq(api.write(pair.client, bulk, BULK), BULK);
	job_join(&job);
}

/* More messages than there are credits, and the sender never calls again. */
TEST(small_writes_do_not_wait_for_the_reader)
{
	struct pair pair = new_pair();

	for (size_t i = 0; i < 3000; i++)
		send_pattern(pair.client, i * 7, 7);
	expect_pattern(pair.server, 0, 3000 * 7UL);
}

/* More messages than a 16-bit count holds. */
TEST(a_long_run_of_small_messages_stays_in_step)
{
	struct pair pair = new_pair();

	set_int(pair.client, IPPROTO_TCP, TCP_NODELAY, 1);
	for (size_t i = 0; i < 70000; i += 50) {
		for (size_t j = i; j < i + 50; j++)
			send_pattern(pair.client, j, 1);
		expect_pattern(pair.server, i, 50);
	}
}

TEST(vectors_are_gathered_and_every_part_is_filled)
{
	struct pair pair = new_pair();
	char a[3] = "", b[5] = "", c[9] = "";
	struct iovec out[] = { { "sca", 3 }, { NULL, 0 }, { "tter and ", 9 }, { "gather", 6 } };
	struct iovec in[] = { { a, 2 }, { NULL, 0 }, { b, 4 }, { c, 8 } };
	struct msghdr message = { .msg_iov = out, .msg_iovlen = COUNT(out) };
	union address from;

	ck_assert_int_eq(api.writev(pair.client, out, COUNT(out)), 18);
	ck_assert_int_eq(api.readv(pair.server, in, COUNT(in)), 14);
	ck_assert_str_eq(a, "sc");
	ck_assert_str_eq(b, "atte");
	ck_assert_str_eq(c, "r and ga");
	ck_assert_int_eq(api.sendmsg(pair.client, &message, 0), 18);
	message = (struct msghdr){ .msg_name = &from,
				   .msg_namelen = sizeof(from),
				   .msg_iov = in,
				   .msg_iovlen = COUNT(in),
				   .msg_flags = -1 };
	ck_assert_int_eq(api.recvmsg(pair.server, &message, MSG_WAITALL), 14);
	ck_assert_str_eq(c, "atter an");
	ck_assert_int_eq(message.msg_namelen, 0);
	ck_assert_int_eq(message.msg_flags, 0);
}

TEST(peek_leaves_the_bytes_and_trunc_drops_them)
{
	struct pair pair = new_pair();
	char got[8] = "";

	send_text(pair.client, "one");
	send_text(pair.client, "two");
	ck_assert_int_eq(api.recv(pair.server, got, 6, MSG_PEEK | MSG_WAITALL), 6);
	ck_assert_str_eq(got, "onetwo");
	ck_assert_int_eq(api.recv(pair.server, got, 3, MSG_TRUNC), 3);
	expect_text(pair.server, "two");
}

/* HAProxy drains a socket in this way. */
TEST(a_receive_that_discards_needs_no_buffer)
{
	struct pair pair = new_pair();
	struct iovec nowhere[] = { { NULL, 1 }, { NULL, 2 } };

	send_text(pair.client, "onetwosix");
	ck_assert_int_eq(api.recv(pair.server, NULL, 9, MSG_TRUNC | MSG_PEEK | MSG_WAITALL), 9);
	ck_assert_int_eq(api.recvmsg(pair.server,
				     &(struct msghdr){ .msg_iov = nowhere, .msg_iovlen = 2 },
				     MSG_TRUNC),
			 3);
	ck_assert_int_eq(api.recv(pair.server, NULL, INT_MAX, MSG_TRUNC), 6);
	send_text(pair.client, "ten");
	expect_text(pair.server, "ten");
}

static long receive_ten(int fd)
{
	char got[10];

	return api.recv(fd, got, sizeof(got), MSG_WAITALL);
}

TEST_LOOP(waitall_waits_for_the_rest_or_the_end, 2)
{
	struct pair pair = new_pair();
	struct job job;

	send_text(pair.client, "half ");
	await_events(pair.server, POLLIN);
	job_start(&job, receive_ten, pair.server);
	job_await_sleep(&job);
	if (_i)
		send_text(pair.client, "whole");
	else
		assert_ok(api.close(pair.client));
	ck_assert_int_eq(job_join(&job), _i ? 10 : 5);
}

TEST(dontwait_returns_what_there_is)
{
	struct pair pair = new_pair();
	char got[10];

	assert_fails(api.recv(pair.server, got, sizeof(got), MSG_DONTWAIT), EAGAIN);
	send_text(pair.client, "few");
	await_events(pair.server, POLLIN);
	ck_assert_int_eq(api.recv(pair.server, got, sizeof(got), MSG_DONTWAIT | MSG_WAITALL), 3);
}

TEST(a_full_socket_is_writable_again_once_read)
{
	struct pair pair = new_pair();
	size_t total;

	hold_clock();
	total = fill_socket(pair.client);
	ck_assert_int_eq(events_now(pair.client), 0);
	expect_pattern(pair.server, 0, total);
	ck_assert_int_eq(await_events(pair.client, POLLOUT), POLLOUT);
}

TEST(empty_transfers_move_nothing)
{
	struct pair pair = new_pair();
	char byte;

	hold_clock();
	ck_assert_int_eq(api.send(pair.client, "", 0, 0), 0);
	ck_assert_int_eq(api.read(pair.server, &byte, 0), 0);
	assert_fails(api.recv(pair.server, &byte, 1, MSG_DONTWAIT), EAGAIN);
	send_text(pair.client, "x");
	ck_assert_int_eq(api.recv(pair.server, &byte, 0, 0), 0);
	expect_text(pair.server, "x");
}

TEST(a_negative_timeout_means_no_wait)
{
	struct pair pair = new_pair();
	struct timeval span = { -1, 0 };

	assert_ok(api.setsockopt(pair.server, SOL_SOCKET, SO_RCVTIMEO, &span, sizeof(span)));
	alarm(PATIENCE_MS / 1000);
	assert_fails(receive_byte(pair.server), EAGAIN);
}

TEST(timeouts_end_a_call_with_what_it_moved)
{
	struct pair pair = new_pair();
	static char bulk[16 * BULK];
	long start = now_ms();
	ssize_t sent;

	set_timeout(pair.server, SO_RCVTIMEO, 100);
	assert_fails(receive_byte(pair.server), EAGAIN);
	ck_assert_int_ge(now_ms() - start, 90);
	send_text(pair.client, "part");
	await_events(pair.server, POLLIN);
	ck_assert_int_eq(receive_ten(pair.server), 4);

	/* Nobody reads, so the lane returns to TCP if these calls take a second. */
	allow_return(pair.client);
	set_timeout(pair.client, SO_SNDTIMEO, 100);
	sent = api.send(pair.client, bulk, sizeof(bulk), 0);
	ck_assert(sent > 0 && sent < (ssize_t)sizeof(bulk));
	assert_eventually(api.send(pair.client, bulk, sizeof(bulk), 0) == -1);
	ck_assert_int_eq(errno, EAGAIN);
}

static long receive_some(int fd)
{
	char got[100];

	return api.recv(fd, got, sizeof(got), 0);
}

TEST(the_low_water_mark_holds_back_poll_and_recv)
{
	struct pair pair = new_pair();
	struct job job;
	char byte;

	set_int(pair.client, IPPROTO_TCP, TCP_NODELAY, 1);
	set_int(pair.server, SOL_SOCKET, SO_RCVLOWAT, 6);
	send_text(pair.client, "abc");
	assert_eventually(api.recv(pair.server, &byte, 1, MSG_PEEK | MSG_DONTWAIT) == 1);
	ck_assert_int_eq(events_now(pair.server), POLLOUT);
	job_start(&job, receive_some, pair.server);
	job_await_sleep(&job);
	send_text(pair.client, "defghi");
	ck_assert_int_eq(job_join(&job), 9);
}

TEST(success_leaves_errno_alone)
{
	struct pair pair = new_pair();
	struct pollfd entry = { .fd = pair.server, .events = POLLIN };
	union address address = name_of(new_listener());
	char byte;
	int fd;

	errno = EDOM;
	fd = api.socket(AF_INET, SOCK_STREAM, 0);
	api.connect(fd, ADDRESS(address));
	api.poll(&entry, 1, 5);
	api.send(pair.client, "x", 1, 0);
	api.recv(pair.server, &byte, 1, 0);
	api.close(fd);
	fd = errno;
	ck_assert_int_eq(fd, EDOM);
}
