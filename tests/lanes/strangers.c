/* Dials from a process that does not hold the TCP connection. */
#include "support/raw.h"

#include <endian.h>

#define LANE_VERSION 0x4d
#define FLAG_SIDELANE 0x04
#define GREETING "a greeting that only the two ends know"

struct lane_hello {
	struct raw_hello common;
	uint32_t tx_ring;
	in_port_t port;
};

struct frame {
	uint8_t magic[7];
	uint8_t type;
	uint64_t number;
	uint8_t token[16];
};

/* The client, which has sent on TCP, listens for a lane. The server has not been accepted yet. */
static int listening_client(int listener)
{
	int client = connect_to(name_of(listener));

	hold_clock();
	send_text(client, GREETING);
	assert_as_time_passes(100, lane_of(client).tcp_sent == strlen(GREETING));
	return client;
}

static struct raw *stranger(int client, in_port_t claimed_port, struct lane_hello *hello)
{
	struct raw *raw = raw_client(name_of(client), RDMA_PS_TCP);

	*hello = (struct lane_hello){ raw->hello, htonl(RAW_BUFFER), claimed_port };
	hello->common.version = LANE_VERSION;
	hello->common.flags |= FLAG_SIDELANE;
	raw->param.private_data = hello;
	raw->param.private_data_len = sizeof(*hello);
	return raw;
}

static void say(struct raw *raw, uint8_t type, uint64_t number)
{
	struct frame frame = { .type = type, .number = htobe64(number) };

	raw_write(raw, raw->peer_buffer.addr, raw->peer_buffer.key, &frame, sizeof(frame), 0);
	raw->peer_buffer.addr += sizeof(frame);
}

/* Nothing but the program's bytes has entered the stream, and the real peer still gets a lane. */
static void assert_untouched(int client, int listener)
{
	struct pair pair = { .client = client };

	assert_eventually(lane_of(client).refused == 1);
	ck_assert_int_eq(lane_of(client).moves, 0);
	ck_assert_int_eq(lane_of(client).tcp_sent, strlen(GREETING));
	pair.server = accept_from(listener);
	expect_text(pair.server, GREETING);
	move_pair(pair);
	send_text(client, "more");
	expect_text(pair.server, "more");
	assert_on_lane(pair.server, 4);
}

TEST_LOOP(a_dial_that_names_no_connection_is_refused_and_counted, 2)
{
	int listener = new_listener();
	int client = listening_client(listener);
	struct lane_hello hello;
	struct raw *raw = stranger(client, _i ? port_of(listener) : port_of(listener) ^ 1, &hello);

	/* As rsocket would dial. */
	if (_i)
		hello.common.version = 1;
	ck_assert_int_eq(raw_request(raw), RDMA_CM_EVENT_REJECTED);
	assert_untouched(client, listener);
}

enum lie {
	FALSE_CLAIM,
	OUT_OF_TURN,
	HUGE_HEAD,
	FALSE_ACK,
	LIES
};

TEST_LOOP(a_dial_that_fails_the_proof_is_refused_and_counted, LIES)
{
	int listener = new_listener();
	int client = listening_client(listener);
	struct lane_hello hello;
	struct raw *raw = stranger(client, port_of(listener), &hello);

	raw_connect(raw);
	ck_assert_uint_ne(raw_next_word(raw, PATIENCE_MS), RAW_NO_WORD);
	if (_i == FALSE_ACK)
		raw_write(raw, 0, 0, "", 0, 1U << 29 | 100000);
	else
		say(raw, _i == OUT_OF_TURN ? 3 : 0, _i == HUGE_HEAD ? 5000 : 0);
	if (_i == FALSE_CLAIM)
		say(raw, 1, 0);
	assert_untouched(client, listener);
}
