/* The options of level SOL_RDMA. */
#include "support/test.h"

TEST(rsockets_options_shape_the_connection)
{
	int client = new_socket(AF_INET, SOCK_STREAM);
	struct sidelane_params params;
	struct pair pair;

	set_int(client, SOL_RDMA, RDMA_SQSIZE, 1);
	set_int(client, SOL_RDMA, RDMA_RQSIZE, 100);
	set_int(client, SOL_RDMA, RDMA_INLINE, 0);
	set_int(client, SOL_RDMA, RDMA_IOMAPSIZE, 300);
	ck_assert_int_eq(get_int(client, SOL_RDMA, RDMA_SQSIZE), 16);
	ck_assert_int_eq(get_int(client, SOL_RDMA, RDMA_IOMAPSIZE), 512);
	pair = pair_up(client, new_listener());
	params = params_of(client);
	ck_assert(params.send_queue == 16 && params.recv_credits == 100 && !params.inline_size);
	ck_assert_uint_eq(params_of(pair.server).peer_iomap_entries, 512);
	for (size_t i = 0; i < 500; i++)
		send_pattern(client, i * 3, 3);
	expect_pattern(pair.server, 0, 1500);
}

TEST(more_inline_than_the_device_takes_is_lowered)
{
	int client = new_socket(AF_INET, SOCK_STREAM);
	int server;
	int size;

	set_int(client, SOL_RDMA, RDMA_INLINE, 100000);
	server = pair_up(client, new_listener()).server;
	size = get_int(client, SOL_RDMA, RDMA_INLINE);
	ck_assert(size > 0 && size <= 1024);
	send_pattern(client, 0, size);
	expect_pattern(server, 0, size);
}

TEST(a_connections_route_can_be_given_to_another)
{
	int listener = new_listener();
	int second = new_socket(AF_INET, SOCK_STREAM);
	struct ibv_path_data route;
	socklen_t size = sizeof(route);

	assert_ok(rgetsockopt(pair_up(new_socket(AF_INET, SOCK_STREAM), listener).client, SOL_RDMA,
			      RDMA_ROUTE, &route, &size));
	ck_assert_int_eq(size, sizeof(route));
	assert_ok(rsetsockopt(second, SOL_RDMA, RDMA_ROUTE, &route, size));
	send_text(pair_up(second, listener).server, "routed");
	expect_text(second, "routed");
}

TEST(wrong_rdma_options_are_refused)
{
	int fd = new_socket(AF_INET, SOCK_STREAM);
	struct sidelane_ece no_vendor = { 0, 1 };
	int value = -1;
	socklen_t size = sizeof(value);

	assert_fails(rsetsockopt(fd, SOL_RDMA, 99, &value, size), ENOPROTOOPT);
	assert_fails(rgetsockopt(fd, SOL_RDMA, 99, &value, &size), ENOPROTOOPT);
	assert_fails(rsetsockopt(fd, SOL_RDMA, SIDELANE_STATS, &value, size), ENOPROTOOPT);
	assert_fails(rsetsockopt(fd, SOL_RDMA, RDMA_SQSIZE, &value, size), EINVAL);
	assert_fails(rsetsockopt(fd, SOL_RDMA, RDMA_SQSIZE, &size, 2), EINVAL);
	assert_fails(rsetsockopt(fd, SOL_RDMA, RDMA_SQSIZE, NULL, size), EFAULT);
	assert_fails(rsetsockopt(fd, SOL_RDMA, RDMA_ROUTE, &value, size), EINVAL);
	assert_fails(rsetsockopt(fd, SOL_RDMA, SIDELANE_REQUIRE_ECE, &no_vendor, sizeof(no_vendor)),
		     EINVAL);
	assert_fails(rgetsockopt(fd, SOL_RDMA, SIDELANE_PARAMS, &value, &size), ENOTCONN);
	assert_fails(rgetsockopt(fd, SOL_RDMA, RDMA_SQSIZE, &value, NULL), EFAULT);
	assert_fails(rsetsockopt(new_pair().client, SOL_RDMA, RDMA_SQSIZE, &size, size), EINVAL);
}

TEST(a_short_buffer_gets_a_whole_string)
{
	int fd = new_socket(AF_INET, SOCK_STREAM);
	union address closed = closed_port(SOCK_STREAM);
	char text[8];
	socklen_t size = sizeof(text);

	assert_fails(rconnect(fd, ADDRESS(closed)), ECONNREFUSED);
	assert_ok(rgetsockopt(fd, SOL_RDMA, SIDELANE_REASON, text, &size));
	ck_assert_str_eq(text, "refused");
	ck_assert_int_eq(size, sizeof(text));
}

TEST(urgent_data_is_refused)
{
	assert_fails(rsend(new_pair().client, "x", 1, MSG_OOB), EOPNOTSUPP);
}
