/* Listening, connecting and accepting, as the kernel's TCP does them. */
#include "support/test.h"

static const int families[] = { AF_INET, AF_INET6 };

/* However a connection was made, it can move to a lane and carry bytes there. */
static void assert_can_move(int client, int server)
{
	move_quiet_pair((struct pair){ client, server });
	send_text(client, "moved");
	expect_text(server, "moved");
}

TEST_LOOP(connect_and_send_need_no_accept, 2)
{
	int listener = listen_at(host_address(families[_i], 0));
	int client = connect_to(name_of(listener));
	union address from = { .in6 = { 0 } };
	socklen_t size = sizeof(from);
	int server;

	send_text(client, "before accept");
	ck_assert_int_eq(await_events(listener, POLLIN), POLLIN);
	server = api.accept(listener, &from.sa, &size);
	expect_text(server, "before accept");
	assert_same_address(from, name_of(client));
	assert_same_address(peer_of(server), name_of(client));
	assert_same_address(name_of(server), name_of(listener));
	assert_same_address(peer_of(client), name_of(listener));
	ck_assert_int_eq(events_now(listener), 0);
	assert_can_move(client, server);
}

TEST(the_acceptor_may_speak_first)
{
	struct pair pair = new_pair();

	send_text(pair.server, "greeting");
	expect_text(pair.client, "greeting");
}

TEST(a_nonblocking_connect_ends_in_pollout)
{
	int listener = new_listener();
	union address address = name_of(listener);
	int client = new_socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK);
	int server;

	assert_fails(api.connect(client, ADDRESS(address)), EINPROGRESS);
	assert_same_address(name_of(client), host_address(AF_INET, port_of(client)));
	ck_assert_int_ne(port_of(client), 0);
	ck_assert_int_eq(await_events(client, POLLOUT), POLLOUT);
	ck_assert_int_eq(get_int(client, SOL_SOCKET, SO_ERROR), 0);
	send_text(client, "hello");
	server = accept_from(listener);
	expect_text(server, "hello");
	assert_ok(api.fcntl(client, F_SETFL, 0));
	assert_can_move(client, server);
}

TEST(a_connect_can_be_driven_by_calling_it_again)
{
	union address address = name_of(new_listener());
	int client = new_socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK);

	assert_fails(api.connect(client, ADDRESS(address)), EINPROGRESS);
	assert_fails(receive_byte(client), EAGAIN);
	assert_eventually(api.connect(client, ADDRESS(address)) == 0 || errno != EALREADY);
	assert_carrier(client);
	assert_fails(api.connect(client, ADDRESS(address)), EISCONN);
}

TEST(a_refused_socket_can_connect_again)
{
	int listener = new_listener();
	union address closed = closed_port(SOCK_STREAM);
	int client = new_socket(AF_INET, SOCK_STREAM);

	assert_fails(api.connect(client, ADDRESS(closed)), ECONNREFUSED);
	assert_fails(receive_byte(client), ENOTCONN);
	send_text(pair_up(client, listener).server, "second try");
	expect_text(client, "second try");
}

TEST(a_nonblocking_refusal_is_reported_once)
{
	union address closed = closed_port(SOCK_STREAM);
	int client = new_socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK);

	assert_fails(api.connect(client, ADDRESS(closed)), EINPROGRESS);
	ck_assert_int_eq(await_events(client, POLLOUT),
			 POLLIN | POLLOUT | POLLRDHUP | POLLERR | POLLHUP);
	ck_assert_int_eq(get_int(client, SOL_SOCKET, SO_ERROR), ECONNREFUSED);
	ck_assert_int_eq(get_int(client, SOL_SOCKET, SO_ERROR), 0);
	assert_fails(api.send(client, "x", 1, MSG_NOSIGNAL), EPIPE);
}

TEST(a_bound_client_keeps_its_address)
{
	int client = bound_socket(SOCK_STREAM, host_address(AF_INET, 0));
	union address name = name_of(client);

	assert_same_address(peer_of(pair_up(client, new_listener()).server), name);
}

TEST(a_dual_stack_listener_shows_ipv4_clients_mapped)
{
	int listener = new_socket(AF_INET6, SOCK_STREAM);
	union address any = any_address(AF_INET6, 0);
	int client;
	int server;

	set_int(listener, IPPROTO_IPV6, IPV6_V6ONLY, 0);
	assert_ok(api.bind(listener, ADDRESS(any)));
	assert_ok(api.listen(listener, 5));
	client = connect_to(host_address(AF_INET, port_of(listener)));
	server = accept_from(listener);
	assert_same_address(peer_of(server), mapped_address(port_of(client)));
	assert_same_address(name_of(server), mapped_address(port_of(listener)));
	assert_can_move(client, server);
}

TEST(a_v6only_listener_refuses_ipv4)
{
	int listener = new_socket(AF_INET6, SOCK_STREAM);
	union address address = any_address(AF_INET6, 0);

	set_int(listener, IPPROTO_IPV6, IPV6_V6ONLY, 1);
	assert_ok(api.bind(listener, ADDRESS(address)));
	assert_ok(api.listen(listener, 5));
	address = host_address(AF_INET, port_of(listener));
	assert_fails(api.connect(new_socket(AF_INET, SOCK_STREAM), ADDRESS(address)), ECONNREFUSED);
}

TEST_LOOP(an_ipv6_socket_connects_to_a_mapped_address, 2)
{
	int listener = new_listener();
	union address mapped = mapped_address(port_of(listener));
	int client = _i ? bound_socket(SOCK_STREAM, any_address(AF_INET6, 0))
			: new_socket(AF_INET6, SOCK_STREAM);

	assert_ok(api.connect(client, ADDRESS(mapped)));
	assert_same_address(peer_of(client), mapped);
	assert_same_address(name_of(client), mapped_address(port_of(client)));
	assert_same_address(peer_of(accept_from(listener)), host_address(AF_INET, port_of(client)));
}

TEST(listen_binds_a_socket_that_has_no_port)
{
	int listener = new_socket(AF_INET, SOCK_STREAM);

	ck_assert_int_eq(get_int(listener, SOL_SOCKET, SO_ACCEPTCONN), 0);
	assert_ok(api.listen(listener, 1));
	ck_assert_int_eq(get_int(listener, SOL_SOCKET, SO_ACCEPTCONN), 1);
	connect_to(host_address(AF_INET, port_of(listener)));
}

TEST(a_port_is_taken_until_its_listener_closes)
{
	int listener = new_listener();
	union address address = name_of(listener);
	union address any = any_address(AF_INET, address.in.sin_port);
	int other = new_socket(AF_INET, SOCK_STREAM);

	assert_fails(api.bind(other, ADDRESS(address)), EADDRINUSE);
	assert_fails(api.bind(other, ADDRESS(any)), EADDRINUSE);
	assert_ok(api.close(listener));
	assert_ok(api.bind(other, ADDRESS(address)));
}

TEST(reuseaddr_shares_a_port_but_not_the_listening)
{
	int fds[2];
	union address address = host_address(AF_INET, 0);

	for (int i = 0; i < 2; i++) {
		fds[i] = new_socket(AF_INET, SOCK_STREAM);
		set_int(fds[i], SOL_SOCKET, SO_REUSEADDR, 1);
		assert_ok(api.bind(fds[i], ADDRESS(address)));
		address = name_of(fds[0]);
	}
	assert_ok(api.close(fds[1]));
	assert_ok(api.listen(fds[0], 1));
	fds[1] = new_socket(AF_INET, SOCK_STREAM);
	set_int(fds[1], SOL_SOCKET, SO_REUSEADDR, 1);
	assert_fails(api.bind(fds[1], ADDRESS(address)), EADDRINUSE);
}

TEST(accept_honours_nonblocking_mode_and_its_timeout)
{
	int listener = new_listener();

	set_timeout(listener, SO_RCVTIMEO, 30);
	assert_fails(api.accept(listener, NULL, NULL), EAGAIN);
	set_timeout(listener, SO_RCVTIMEO, 0);
	set_nonblocking(listener);
	assert_fails(api.accept(listener, NULL, NULL), EAGAIN);
	connect_to(name_of(listener));
	await_events(listener, POLLIN);
	ck_assert_int_eq(api.fcntl(accept_from(listener), F_GETFL) & O_NONBLOCK, 0);
}

TEST(a_sleeping_accept_gets_the_next_connection)
{
	int listener = new_listener();
	struct job job;

	job_start(&job, accept_one, listener);
	job_await_sleep(&job);
	send_text(connect_to(name_of(listener)), "wake up");
	expect_text((int)job_join(&job), "wake up");
}

TEST(shutting_a_listener_down_wakes_accept)
{
	int listener = new_listener();
	struct job job;

	job_start(&job, accept_one, listener);
	job_await_sleep(&job);
	assert_ok(api.shutdown(listener, SHUT_RDWR));
	assert_fails(job_join(&job), EINVAL);
}

TEST(closing_a_listener_resets_its_backlog)
{
	int listener = new_listener();
	int client = connect_to(name_of(listener));

	await_events(listener, POLLIN);
	assert_ok(api.close(listener));
	assert_fails(receive_byte(client), ECONNRESET);
}

TEST(connections_are_accepted_in_order)
{
	int listener = new_listener();
	int clients[20];

	for (size_t i = 0; i < COUNT(clients); i++)
		clients[i] = connect_to(name_of(listener));
	for (size_t i = 0; i < COUNT(clients); i++)
		assert_same_address(peer_of(accept_from(listener)), name_of(clients[i]));
}

TEST(connecting_to_af_unspec_resets_the_connection)
{
	struct pair pair = new_pair();
	struct sockaddr none = { .sa_family = AF_UNSPEC };
	int listener = new_listener();
	union address address = name_of(listener);

	allow_return(pair.client);
	assert_ok(api.connect(pair.client, &none, sizeof(none)));
	assert_fails(receive_byte(pair.server), ECONNRESET);
	/* A socket that has been disconnected stays on TCP. */
	assert_ok(api.connect(pair.client, ADDRESS(address)));
	send_text(accept_from(listener), "anew");
	expect_text(pair.client, "anew");
}

TEST(fastopen_connects_and_sends)
{
	int listener = new_listener();
	union address address = name_of(listener);
	int client = new_socket(AF_INET, SOCK_STREAM);
	char request[30000];

	fill_pattern(request, 0, sizeof(request));
	ck_assert_int_eq(
		api.sendto(client, request, sizeof(request), MSG_FASTOPEN, ADDRESS(address)),
		sizeof(request));
	expect_pattern(accept_from(listener), 0, sizeof(request));
	assert_fails(api.sendto(client, "x", 1, MSG_FASTOPEN, ADDRESS(address)), EISCONN);
	address = closed_port(SOCK_STREAM);
	assert_fails(api.sendto(new_socket(AF_INET, SOCK_STREAM), "x", 1, MSG_FASTOPEN,
				ADDRESS(address)),
		     ECONNREFUSED);
}
