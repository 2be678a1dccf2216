/* An rsocket's device is removed, and another is added. */
#include "faults/device.h"

static bool connects(int *fd, union address address)
{
	*fd = new_socket(AF_INET, SOCK_STREAM);
	if (!rconnect(*fd, ADDRESS(address)))
		return true;
	assert_ok(rclose(*fd));
	return false;
}

LAB_TEST_LOOP(rsockets_are_reset_and_their_listener_serves_the_next_device, 2)
{
	int listener = listen_at(_i ? any_address(AF_INET, 0) : host_address(AF_INET, 0));
	union address address = host_address(AF_INET, port_of(listener));
	int bound = bound_socket(SOCK_STREAM, host_address(AF_INET, 0));
	struct pair pair = { .client = connect_to(address) };
	union address name = name_of(pair.client);
	int unreported = new_socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK);
	struct job sleeper;

	pair.server = accept_from(listener);
	assert_fails(rconnect(unreported, ADDRESS(address)), EINPROGRESS);
	await_events(unreported, POLLOUT);
	accept_from(listener);
	send_text(pair.client, "unread");
	await_events(pair.server, POLLIN);
	job_start(&sleeper, receive_byte, pair.client);
	job_await_sleep(&sleeper);
	remove_device();
	assert_fails(job_join(&sleeper), ECONNRESET);
	/* A connect that had succeeded may still say so, but the connection is gone. */
	rconnect(unreported, ADDRESS(address));
	ck_assert(events_now(unreported) & POLLHUP);
	assert_same_address(name_of(pair.client), name);
	expect_text(pair.server, "unread");
	assert_fails(receive_byte(pair.server), ECONNRESET);
	assert_fails(rsend(pair.server, "x", 1, MSG_NOSIGNAL), EPIPE);
	assert_ok(rclose(pair.client));
	assert_ok(rclose(pair.server));

	add_device();
	assert_eventually(connects(&pair.client, address));
	pair.server = accept_from(listener);
	send_text(pair.client, "again");
	expect_text(pair.server, "again");
	assert_ok(rconnect(bound, ADDRESS(address)));
	assert_carrier(bound);
}

static bool gets_through(int from, int to)
{
	union address address = name_of(to);
	struct pollfd entry = { to, POLLIN, 0 };

	rsendto(from, "x", 1, 0, ADDRESS(address));
	return rpoll(&entry, 1, 200) == 1 && receive_byte(to) == 1;
}

LAB_TEST(datagram_sockets_report_the_removal_and_use_the_next_device)
{
	int one = bound_socket(SOCK_DGRAM, host_address(AF_INET, 0));
	int other = bound_socket(SOCK_DGRAM, host_address(AF_INET, 0));
	union address address = name_of(other);

	ck_assert_int_eq(rsendto(one, "x", 1, 0, ADDRESS(address)), 1);
	await_events(other, POLLIN);
	remove_device();
	assert_fails(receive_byte(other), ENETDOWN);
	ck_assert_int_eq(stats_of(other).dropped_lost, 1);
	add_device();
	assert_eventually(gets_through(one, other));
}
