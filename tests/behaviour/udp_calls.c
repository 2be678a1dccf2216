/* The calls and options of UDP that libc has and the r* API lacks. */
#include "support/test.h"

#include <sys/uio.h>

#include <ifaddrs.h>
#include <net/if.h>
#include <sys/ioctl.h>

#define BATCH 5

/* A socket that is bound to the wildcard, and one that has got to know it. */
static struct pair wildcard_pair(int server_family, int client_family)
{
	struct pair pair = { .server = bound_socket(SOCK_DGRAM, any_address(server_family, 0)),
			     .client = bound_socket(SOCK_DGRAM, host_address(client_family, 0)) };
	union address to = host_address(client_family, port_of(pair.server));

	assert_ok(connect(pair.client, ADDRESS(to)));
	acquaint(pair.client, pair.server, to);
	return pair;
}

TEST(the_mmsg_calls_move_a_batch)
{
	struct pair pair = wildcard_pair(AF_INET, AF_INET);
	static char payloads[BATCH + 1][20000];
	struct mmsghdr list[BATCH + 1];
	struct iovec parts[BATCH + 1];
	union address senders[BATCH + 1];

	for (size_t i = 0; i <= BATCH; i++) {
		fill_pattern(payloads[i], i, i * 3000);
		parts[i] = (struct iovec){ payloads[i], i * 3000 };
		list[i] = (struct mmsghdr){ .msg_hdr = { .msg_iov = &parts[i], .msg_iovlen = 1 } };
	}
	ck_assert_int_eq(sendmmsg(pair.client, list, BATCH, 0), BATCH);
	memset(payloads, 0, sizeof(payloads));
	for (size_t i = 0; i <= BATCH; i++) {
		parts[i].iov_len = 10000;
		list[i].msg_hdr.msg_name = &senders[i];
		list[i].msg_hdr.msg_namelen = sizeof(senders[i]);
	}
	for (int got = 0, more; got < BATCH; got += more) {
		more = recvmmsg(pair.server, list + got, BATCH + 1 - got, MSG_WAITFORONE, NULL);
		ck_assert_int_gt(more, 0);
	}
	for (size_t i = 0; i < BATCH; i++) {
		ck_assert_uint_eq(list[i].msg_len, i < 4 ? i * 3000 : 10000);
		ck_assert_int_eq(list[i].msg_hdr.msg_flags, i < 4 ? 0 : MSG_TRUNC);
		check_pattern(payloads[i], i, list[i].msg_len);
		assert_same_address(senders[i], name_of(pair.client));
		assert_came_by_rdma(pair.server, i * 3000);
	}
	assert_fails(recvmmsg(pair.server, list, 1, MSG_DONTWAIT, NULL), EAGAIN);
}

static unsigned int host_device(void)
{
	union address host = host_address(AF_INET, 0);
	unsigned int index = 0;
	struct ifaddrs *list;

	assert_ok(getifaddrs(&list));
	for (struct ifaddrs *each = list; each; each = each->ifa_next)
		if (each->ifa_addr && !memcmp(each->ifa_addr, &host, sizeof(host.in)))
			index = if_nametoindex(each->ifa_name);
	freeifaddrs(list);
	return index;
}

TEST_LOOP(packet_info_names_our_address_and_a_reply_can_use_it, 3)
{
	static const int families[][2] = { { AF_INET, AF_INET },
					   { AF_INET6, AF_INET6 },
					   { AF_INET6, AF_INET } };
	struct pair pair = wildcard_pair(families[_i][0], families[_i][1]);
	union address ours = _i == 2 ? mapped_address(0) : host_address(families[_i][0], 0);
	struct cmsghdr control[8];
	union address from;
	char text[4];
	struct iovec part = { text, sizeof(text) };
	struct msghdr message = { &from, sizeof(from), &part, 1, control, sizeof(control), 0 };
	const struct in6_pktinfo *info6 = (const void *)CMSG_DATA(control);
	const struct in_pktinfo *info = (const void *)CMSG_DATA(control);

	set_int(pair.server, _i ? IPPROTO_IPV6 : IPPROTO_IP, _i ? IPV6_RECVPKTINFO : IP_PKTINFO, 1);
	send_text(pair.client, "ping");
	ck_assert_int_eq(recvmsg(pair.server, &message, 0), 4);
	assert_came_by_rdma(pair.server, 4);
	ck_assert_uint_eq(message.msg_controllen, CMSG_SPACE(_i ? sizeof(*info6) : sizeof(*info)));
	ck_assert_uint_eq(control->cmsg_len, CMSG_LEN(_i ? sizeof(*info6) : sizeof(*info)));
	ck_assert_int_eq(control->cmsg_type, _i ? IPV6_PKTINFO : IP_PKTINFO);
	ck_assert_uint_eq(_i ? info6->ipi6_ifindex : (unsigned int)info->ipi_ifindex,
			  host_device());
	if (_i) {
		ck_assert_mem_eq(&info6->ipi6_addr, &ours.in6.sin6_addr, sizeof(info6->ipi6_addr));
	} else {
		ck_assert_uint_eq(info->ipi_addr.s_addr, ours.in.sin_addr.s_addr);
		ck_assert_uint_eq(info->ipi_spec_dst.s_addr, ours.in.sin_addr.s_addr);
	}
	ck_assert_int_eq(sendmsg(pair.server, &message, 0), 4);
	expect_datagram(pair.client, "ping");
}

TEST_LOOP(packet_info_is_cut_to_the_room_for_it, 2)
{
	struct pair pair = wildcard_pair(AF_INET, AF_INET);
	struct cmsghdr control[2];
	struct msghdr message = { .msg_control = control, .msg_controllen = _i ? CMSG_LEN(4) : 8 };

	set_int(pair.server, IPPROTO_IP, IP_PKTINFO, 1);
	send_text(pair.client, "x");
	ck_assert_int_eq(recvmsg(pair.server, &message, 0), 0);
	assert_came_by_rdma(pair.server, 1);
	ck_assert_int_eq(message.msg_flags, MSG_CTRUNC | MSG_TRUNC);
	ck_assert_uint_eq(message.msg_controllen, _i ? CMSG_LEN(4) : 0);
}

TEST(fionread_gives_the_size_of_the_next_datagram)
{
	struct pair pair = wildcard_pair(AF_INET, AF_INET);
	int size = -1;

	assert_ok(ioctl(pair.server, FIONREAD, &size));
	ck_assert_int_eq(size, 0);
	send_text(pair.client, "first");
	send_text(pair.client, "and second");
	await_events(pair.server, POLLIN);
	assert_ok(ioctl(pair.server, FIONREAD, &size));
	ck_assert_int_eq(size, 5);
	expect_datagram(pair.server, "first");
}

TEST(sends_with_msg_more_make_one_datagram)
{
	struct pair pair = wildcard_pair(AF_INET, AF_INET);
	char text[8] = "";

	ck_assert_int_eq(send(pair.client, "one ", 4, MSG_MORE), 4);
	send_text(pair.client, "two");
	ck_assert_int_eq(recv(pair.server, text, sizeof(text), 0), 7);
	ck_assert_str_eq(text, "one two");
}

TEST(a_copy_of_the_fd_outlives_the_first)
{
	struct pair pair = wildcard_pair(AF_INET, AF_INET);
	union address to = peer_of(pair.client);
	int copy = dup(pair.server);

	assert_ok(close(pair.server));
	send_datagram(new_endpoint(), "stranger", to);
	expect_datagram(copy, "stranger");
	ck_assert_int_eq(dup2(copy, pair.server), pair.server);
	assert_ok(close(copy));
	send_text(pair.client, "known");
	expect_datagram(pair.server, "known");
}

TEST(a_shutdown_ends_a_blocked_receive)
{
	struct pair pair = wildcard_pair(AF_INET, AF_INET);
	struct job job;

	job_start(&job, receive_byte, pair.client);
	job_await_sleep(&job);
	assert_ok(shutdown(pair.client, SHUT_RDWR));
	ck_assert_int_eq(job_join(&job), 0);
	assert_fails(send(pair.client, "x", 1, 0), EPIPE);
}

TEST(a_writev_of_nothing_sends_no_datagram)
{
	int server = new_endpoint();
	int client = new_endpoint();
	union address to = name_of(server);

	acquaint(client, server, to);
	assert_ok(connect(client, ADDRESS(to)));
	ck_assert_int_eq(writev(client, &(struct iovec){ "", 0 }, 1), 0);
	send_datagram(client, "first", to);
	expect_datagram(server, "first");
}
