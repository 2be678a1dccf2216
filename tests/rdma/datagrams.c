/* What is particular to datagrams on UD: many peers, limits, drops and bad input. */
#include "support/raw.h"

#include <stdio.h>

#define PEERS 200
#define HANDLE_CACHE 64
#define ROUTE_LIFETIME_MS 1000
#define GREETING "SD\1\14"

struct header {
	char greeting[4];
	uint32_t sequence;
	in_port_t source_port;
	in_port_t destination_port;
	struct in6_addr source;
	struct in6_addr destination;
	char payload[4];
};

/* In the lab, scripts/test gives the host SIDELANE_TEST_MORE_ADDRS addresses after its first. */
static union address nth_address(size_t n)
{
	const char *more = getenv("SIDELANE_TEST_MORE_ADDRS");
	size_t count = more ? strtoul(more, NULL, 10) : 0;
	union address address = host_address(AF_INET, 0);

	ck_assert_msg(count > HANDLE_CACHE || !getenv("SIDELANE_LAB"), "too few addresses");
	address.in.sin_addr.s_addr = htonl(ntohl(address.in.sin_addr.s_addr) + n % (count + 1));
	return address;
}

/* The hub speaks first, and then the peers do. Every round goes through the whole cache. */
TEST_LOOP(one_socket_serves_more_peers_than_it_has_handles, 2)
{
	int hub = bound_socket(SOCK_DGRAM, _i ? any_address(AF_INET, 0) : host_address(AF_INET, 0));
	union address hub_name = host_address(AF_INET, port_of(hub));
	unsigned long packets = rdma_packets();
	struct sidelane_stats stats;
	int peers[PEERS];

	for (size_t i = 0; i < PEERS; i++) {
		peers[i] = new_socket(AF_INET, SOCK_DGRAM);
		union address name = nth_address(i);

		set_int(peers[i], SOL_SOCKET, SO_RCVBUF, 16384);
		assert_ok(rbind(peers[i], ADDRESS(name)));
		if (_i) {
			send_pattern_datagram(peers[i], i, 10, hub_name);
			assert_same_address(expect_pattern_datagram(hub, i, 10), name_of(peers[i]));
		}
	}
	for (size_t round = 0; round < 3; round++) {
		for (size_t i = 0; i < PEERS; i++)
			send_pattern_datagram(hub, round + i, 100 + i, name_of(peers[i]));
		for (size_t i = 0; i < PEERS; i++) {
			assert_same_address(expect_pattern_datagram(peers[i], round + i, 100 + i),
					    hub_name);
			send_pattern_datagram(peers[i], i, 500, hub_name);
			assert_same_address(expect_pattern_datagram(hub, i, 500),
					    name_of(peers[i]));
		}
	}
	stats = stats_of(hub);
	ck_assert_uint_eq(stats.handles, HANDLE_CACHE);
	ck_assert_uint_ge(stats.handle_evictions, 2UL * PEERS);
	ck_assert(!stats.dropped_lost && !stats.dropped_unsent && !stats.malformed);
	ck_assert_uint_ge(rdma_packets() - packets, 6UL * PEERS);
}

TEST(the_size_limit_is_udps)
{
	ck_assert_int_eq(get_int(new_socket(AF_INET, SOCK_DGRAM), SOL_RDMA, SIDELANE_MAX_DATAGRAM),
			 65507);
}

static struct raw *silent_peer(union address *name)
{
	struct raw *raw = raw_listener(RDMA_PS_UDP);

	*name = raw_name(raw);
	return raw;
}

TEST(a_peer_that_does_not_answer_holds_up_no_other)
{
	int sender = new_socket(AF_INET, SOCK_DGRAM);
	int receiver = new_endpoint();
	union address silent;

	silent_peer(&silent);
	hold_clock();
	set_int(sender, SOL_RDMA, SIDELANE_CONNECT_TIMEOUT, 5000);
	send_pattern_datagram(sender, 0, 10, silent);
	for (size_t i = 0; i < 200; i++)
		send_pattern_datagram(sender, i, 20, name_of(receiver));
	for (size_t i = 0; i < 200; i++)
		expect_pattern_datagram(receiver, i, 20);
	ck_assert_uint_eq(stats_of(sender).dropped_unsent, 0);
	assert_as_time_passes(100, stats_of(sender).dropped_unsent == 1);
	assert_reason(sender, "no answer in time");
}

TEST(a_peer_that_takes_no_pieces_is_sent_only_what_fits_its_packets)
{
	int sender = new_endpoint();
	union address name;
	struct raw *peer = silent_peer(&name);
	struct rdma_conn_param answer = { .private_data = "SD\1\10",
					  .private_data_len = 4,
					  .qp_num = 99 };

	hold_clock();
	assert_ok(rconnect(sender, ADDRESS(name)));
	send_pattern_datagram(sender, 0, 300, name);
	ck_assert_int_eq(raw_next_event(peer), RDMA_CM_EVENT_CONNECT_REQUEST);
	ck_assert_mem_eq(peer->data, GREETING, 3);
	assert_ok(rdma_accept(peer->event.id, &answer));
	assert_eventually(get_int(sender, SOL_RDMA, SIDELANE_MAX_DATAGRAM) == 256 - 44);
	ck_assert_uint_eq(stats_of(sender).dropped_unsent, 1);
	ck_assert_int_eq(get_int(sender, SOL_SOCKET, SO_ERROR), EMSGSIZE);
	assert_fails(rsend(sender, (char[256]){ 0 }, 256 - 43, 0), EMSGSIZE);
	send_pattern_datagram(sender, 0, 256 - 44, name);
}

TEST(datagrams_that_find_no_room_are_counted)
{
	int receiver = new_socket(AF_INET, SOCK_DGRAM);
	union address to = host_address(AF_INET, 0);
	int sender = new_endpoint();
	size_t received = 0;
	char byte;

	set_int(receiver, SOL_SOCKET, SO_RCVBUF, 1);
	assert_ok(rbind(receiver, ADDRESS(to)));
	to = name_of(receiver);
	for (size_t i = 0; i < 100; i++)
		send_pattern_datagram(sender, 0, 1, to);
	assert_ok(rsendto(sender, "", 0, 0, ADDRESS(to)));
	assert_eventually(stats_of(sender).posts == 101);
	set_timeout(receiver, SO_RCVTIMEO, 200);
	while (rrecv(receiver, &byte, 1, 0) >= 0)
		received++;
	send_pattern_datagram(sender, 5, 5, to);
	expect_pattern_datagram(receiver, 5, 5);
	ck_assert_uint_lt(received, 100);
	ck_assert_uint_eq(stats_of(receiver).dropped_lost, 101 - received);
}

/* By a sender that keeps sending, and by one whose single datagram follows a pause. */
TEST_LOOP(a_peer_that_restarts_without_a_word_is_found_again, 2)
{
	int sender = new_endpoint();
	union address to = name_of(sender);
	pid_t child = fork();
	int receiver;

	if (!child) {
		receiver = new_endpoint();
		send_datagram(receiver, "here", to);
		expect_pattern_datagram(receiver, 0, 10);
		_exit(0);
	}
	to = expect_datagram(sender, "here");
	send_pattern_datagram(sender, 0, 10, to);
	ck_assert_int_eq(reap(child), 0);
	receiver = bound_socket(SOCK_DGRAM, to);
	if (_i) {
		advance_clock(ROUTE_LIFETIME_MS * 3 / 2);
		send_pattern_datagram(sender, 7, 10, to);
	} else {
		assert_eventually(
			(send_pattern_datagram(sender, 7, 10, to), events_now(receiver) & POLLIN));
	}
	expect_pattern_datagram(receiver, 7, 10);
}

static struct raw *asking(int fd, const char *greeting)
{
	struct raw *raw = raw_client(name_of(fd), RDMA_PS_UDP);

	raw->param.private_data = greeting;
	raw->param.private_data_len = strlen(greeting);
	return raw;
}

TEST(a_bad_address_request_is_refused_and_counted)
{
	static const char *const bad[] = { "", "SD", "XY\1\14", "SD\2\14", "SD\1\77" };
	int fd = new_endpoint();

	for (size_t i = 0; i < COUNT(bad); i++)
		ck_assert_int_eq(raw_request(asking(fd, bad[i])), RDMA_CM_EVENT_UNREACHABLE);
	ck_assert_uint_eq(stats_of(fd).malformed, COUNT(bad));
	ck_assert_int_eq(raw_request(asking(fd, GREETING)), RDMA_CM_EVENT_ESTABLISHED);
}

TEST(a_datagram_with_a_bad_header_is_dropped_and_counted)
{
	int fd = new_endpoint();
	struct raw *raw = asking(fd, GREETING);
	struct in6_addr host = mapped_address(0).in6.sin6_addr;
	const struct header good = { GREETING, 0, htons(7), port_of(fd), host, host, "good" };
	struct header bad[5] = { good, good, good, good, good };
	char got[8] = "";

	bad[0].greeting[0] = 'X';
	bad[1].source_port = 0;
	bad[2].destination_port ^= 1;
	bad[3].destination.s6_addr[13] ^= 1;
	bad[4].source.s6_addr[13] ^= 1;
	ck_assert_int_eq(raw_request(raw), RDMA_CM_EVENT_ESTABLISHED);
	raw_ready(raw);
	for (size_t i = 0; i < COUNT(bad); i++)
		raw_send_datagram(raw, &bad[i], sizeof(bad[i]));
	raw_send_datagram(raw, &good, 20);
	raw_send_datagram(raw, &good, sizeof(good));
	ck_assert_int_eq(rrecv(fd, got, sizeof(got), 0), 4);
	ck_assert_str_eq(got, "good");
	ck_assert_uint_eq(stats_of(fd).malformed, COUNT(bad) + 1);
	ck_assert_int_eq(events_now(fd), POLLOUT);
}

/* A sender of pieces of 100 bytes, of datagrams of 300. */
struct splitter {
	struct raw *raw;
	int fd; /* the receiver */
};

static struct splitter new_splitter(void)
{
	struct splitter splitter = { .fd = new_endpoint() };

	splitter.raw = asking(splitter.fd, GREETING);
	ck_assert_int_eq(raw_request(splitter.raw), RDMA_CM_EVENT_ESTABLISHED);
	raw_ready(splitter.raw);
	hold_clock();
	return splitter;
}

/* The receiver has taken the piece in by the time that this returns. */
static void send_piece(struct splitter splitter, uint16_t port, uint32_t sequence, uint16_t offset)
{
	struct in6_addr host = mapped_address(0).in6.sin6_addr;
	struct {
		struct header header;
		char bytes[100];
	} piece = { .header = { "SD\2\54", htonl(sequence), htons(port), port_of(splitter.fd), host,
				host } };
	const uint16_t place[] = { htons(300), htons(offset) };
	uint64_t malformed = stats_of(splitter.fd).malformed;

	memcpy(piece.header.payload, place, sizeof(place));
	fill_pattern(piece.bytes, port + sequence + offset, sizeof(piece.bytes));
	raw_send_datagram(splitter.raw, &piece, sizeof(piece));
	raw_send_datagram(splitter.raw, "junk", 4);
	assert_eventually(stats_of(splitter.fd).malformed > malformed);
}

static void send_pieces(struct splitter splitter, uint16_t port, uint32_t sequence, int skipped)
{
	for (uint16_t i = 0; i < 3; i++)
		if (i != skipped)
			send_piece(splitter, port, sequence, 100 * i);
}

TEST_LOOP(a_lost_piece_loses_only_its_datagram, 3)
{
	struct splitter splitter = new_splitter();

	send_pieces(splitter, 7, 0, -1);
	send_pieces(splitter, 7, 1, _i);
	send_pieces(splitter, 7, 2, -1);
	expect_pattern_datagram(splitter.fd, 7, 300);
	expect_pattern_datagram(splitter.fd, 9, 300);
	ck_assert_int_eq(events_now(splitter.fd), POLLOUT);
	ck_assert_uint_eq(stats_of(splitter.fd).dropped_lost, 1);
}

TEST(the_oldest_unfinished_datagram_gives_way_to_the_sixty_fifth)
{
	struct splitter splitter = new_splitter();

	for (uint16_t port = 1; port <= 65; port++)
		send_piece(splitter, port, 0, 0);
	for (uint16_t port = 1; port <= 65; port++)
		send_pieces(splitter, port, 0, 0);
	for (uint16_t port = 2; port <= 65; port++)
		expect_pattern_datagram(splitter.fd, port, 300);
	ck_assert_int_eq(events_now(splitter.fd), POLLOUT);
}

TEST(an_unfinished_datagram_is_dropped_after_a_second)
{
	struct splitter splitter = new_splitter();

	send_pieces(splitter, 1, 0, 2);
	advance_clock(900);
	send_pieces(splitter, 2, 0, 2);
	advance_clock(200);
	send_piece(splitter, 1, 0, 200);
	send_piece(splitter, 2, 0, 200);
	expect_pattern_datagram(splitter.fd, 2, 300);
	ck_assert_int_eq(events_now(splitter.fd), POLLOUT);
}

TEST(a_piece_that_overruns_its_datagram_is_dropped_and_counted)
{
	struct splitter splitter = new_splitter();

	send_pieces(splitter, 1, 0, 2);
	send_piece(splitter, 1, 0, 201);
	assert_eventually(stats_of(splitter.fd).malformed == 4);
	ck_assert_int_eq(events_now(splitter.fd), POLLOUT);
}

TEST(unread_large_datagrams_take_no_more_than_the_buffer)
{
	int receiver = new_endpoint();
	int sender = new_endpoint();
	int received = 0;

	for (size_t i = 0; i < 100; i++) {
		uint64_t posts = stats_of(sender).posts;

		send_pattern_datagram(sender, 0, 60000, name_of(receiver));
		assert_eventually(stats_of(sender).posts >= posts + 15 && events_now(receiver));
	}
	for (; events_now(receiver) & POLLIN; received++)
		expect_pattern_datagram(receiver, 0, 60000);
	ck_assert_int_ge(received, 4);
	/* The buffer holds 18, and the pieces of as many more may not yet have left the device. */
	ck_assert_int_le(received, 36);
}
