/* The r* API on a card. */
#include "cards/card.h"
#include "support/test.h"

#define USUAL_RING (256 << 10)

TEST(a_device_without_a_guid_gives_an_error_and_no_crash)
{
	union address server = host_address(AF_INET, htons(7));

	card_insert("mlx5");
	card_faults.lacks_guid = true;
	assert_fails(rbind(new_socket(AF_INET, SOCK_STREAM), &server.sa, sizeof(server.in)),
		     ENODEV);
	assert_fails(rconnect(new_socket(AF_INET, SOCK_STREAM), ADDRESS(server)), ENODEV);
	assert_fails(rconnect(new_socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK), ADDRESS(server)),
		     ENODEV);
	assert_fails(rsendto(new_socket(AF_INET, SOCK_DGRAM), "x", 1, 0, ADDRESS(server)),
		     ENETUNREACH);
}

TEST(the_inline_size_is_what_the_driver_gave)
{
	card_insert("hns");
	ck_assert_uint_eq(params_of(new_pair().client).inline_size, 32);
}

TEST(a_lock_limit_that_the_queues_use_up_is_named)
{
	union address server;
	int client;

	card_insert("mlx5");
	limit_locked_memory(48 << 10);
	server = name_of(new_listener());
	client = new_socket(AF_INET, SOCK_STREAM);
	assert_fails(rconnect(client, ADDRESS(server)), ENOBUFS);
	assert_reason(client, "locked memory");
}

static long receive_until_cancelled(int fd)
{
	char byte;

	/* A thread's first call takes the general path. */
	rrecv(fd, &byte, 1, MSG_DONTWAIT);
	card_faults.cancels_poller = gettid();
	for (;;)
		rrecv(fd, &byte, 1, MSG_DONTWAIT);
	return 0;
}

TEST(a_cancellation_does_not_strike_inside_the_driver)
{
	struct pair pair;
	struct job job;

	card_insert("mlx5");
	pair = new_pair();
	job_start(&job, receive_until_cancelled, pair.server);
	job_join(&job);
	send_text(pair.client, "unlocked");
	expect_text(pair.server, "unlocked");
}

/* Returns how much it has sent, all of which has been checked. */
static size_t fill_and_empty(struct pair pair, size_t offset)
{
	static char bytes[(1 << 20) + 1];
	ssize_t size;

	fill_pattern(bytes, offset, sizeof(bytes));
	size = rsend(pair.client, bytes, sizeof(bytes), MSG_DONTWAIT);
	if (size > 0)
		expect_pattern(pair.server, offset, size);
	return size > 0 ? size : 0;
}

TEST(the_rings_grow_while_the_wire_holds_the_sender_up)
{
	struct pair pair;
	size_t sent = 0;

	card_insert("mlx5");
	pair = new_pair();
	card_faults.delays_completions = true;
	assert_eventually((sent += fill_and_empty(pair, sent),
			   get_int(pair.server, SOL_SOCKET, SO_RCVBUF) >= 1 << 20));
	ck_assert_int_ge(get_int(pair.client, SOL_SOCKET, SO_SNDBUF), 1 << 20);
	ck_assert_int_eq(get_int(pair.client, SOL_SOCKET, SO_RCVBUF), USUAL_RING);
	card_faults.delays_completions = false;
	assert_eventually(fill_and_empty(pair, sent) > 0);
}

TEST(a_ring_whose_size_the_program_has_set_keeps_it)
{
	struct pair pair;
	size_t sent = 0;
	int listener;
	int client;

	card_insert("mlx5");
	listener = new_listener();
	client = new_socket(AF_INET, SOCK_STREAM);
	set_int(client, SOL_SOCKET, SO_SNDBUF, USUAL_RING / 2);
	pair = pair_up(client, listener);
	card_faults.delays_completions = true;
	assert_eventually((sent += fill_and_empty(pair, sent)) > 2 << 20);
	card_faults.delays_completions = false;
	ck_assert_int_eq(get_int(pair.client, SOL_SOCKET, SO_SNDBUF), USUAL_RING);
	ck_assert_int_eq(get_int(pair.server, SOL_SOCKET, SO_RCVBUF), USUAL_RING);
}
