/*
 * Fuzzes the stream engine. An input is the peer's hello, our queues' sizes, and then steps by the
 * peer and by our program. The stream must die if the peer breaks a rule, and only then.
 */
#include "peer.h"

#define QUEUE_MIN 4U
#define MAPS 4

enum step {
	PEER_WORD,
	PEER_DATA,
	PEER_ACK,
	PEER_CREDIT,
	PEER_TARGET,
	PEER_IOMAP,
	PEER_CONFIRM,
	PEER_BUDGET,
	LINK_FAILS,
	PROGRESS,
	RELEASE,
	SEND,
	SEND_WHOLE,
	HOLD,
	PLACE,
	MAP,
	UNMAP,
	READ,
	DISCARD,
	BUDGET,
	GROW,
	PROBE,
	END,
	STEPS,
};

static struct peer peer;
static struct stream stream;
static uint32_t budget_asked;

static struct link_region take_region(struct input *input)
{
	struct link_region region;

	region.addr = take(input, 8);
	region.key = (uint32_t)take(input, 1);
	region.size = (uint32_t)take(input, 4);
	return region;
}

static void give_target(struct input *input)
{
	struct link_region target = take_region(input);

	memcpy(peer.link.table + peer.targets_given % STREAM_TARGETS * sizeof(target), &target,
	       sizeof(target));
	peer_say(&peer, wire_word(WIRE_CREDIT, peer.limit_given), sizeof(target));
}

static void give_iomap(struct input *input, uint32_t slot)
{
	struct wire_iomap entry = { .offset = take(input, 8) };

	entry.region = take_region(input);
	if (slot < peer.iomap_count)
		memcpy(peer.link.table + stream_table_size(slot), &entry, sizeof(entry));
	peer_say(&peer, wire_word(WIRE_IOMAP, slot), sizeof(entry));
}

/* All but the first start from what would be honest, since random words soon end a stream. */
static void step_peer(struct input *input, enum step step, uint32_t number)
{
	if (step == PEER_WORD)
		peer_say(&peer, (uint32_t)take(input, 4), number);
	else if (step == PEER_DATA)
		peer_say(&peer, wire_word(WIRE_DATA, stream.lane ? peer.acked : number), number);
	else if (step == PEER_ACK)
		peer_say(&peer, wire_word(WIRE_ACK, peer.acked + number), 0);
	else if (step == PEER_CREDIT)
		peer_say(&peer,
			 wire_word(WIRE_CREDIT,
				   (uint16_t)(peer.heard + peer.hello.credits - number)),
			 0);
	else if (step == PEER_TARGET)
		give_target(input);
	else if (step == PEER_IOMAP)
		give_iomap(input, number);
	else if (step == PEER_CONFIRM)
		peer.confirming = number;
	else if (step == PEER_BUDGET)
		peer_say(&peer, wire_word(WIRE_BUDGET, number), 0);
	else
		peer.failing = true;
}

static void step_sender(struct input *input, enum step step, uint32_t size)
{
	const uint8_t *bytes = pattern_at(stream.tx.queued);
	static uint8_t mapped;

	if (stream.end != END_OPEN || !size)
		return;
	if (step == SEND)
		stream_send(&stream, cursor_on(bytes, size));
	else if (step == SEND_WHOLE)
		stream_send_whole(&stream, bytes, size);
	else if (step == HOLD)
		stream_hold(&stream, bytes, size);
	else if (stream.lane)
		return;
	else if (step == PLACE)
		stream_place(&stream, cursor_on(bytes, size), take(input, 8));
	else if (step == MAP)
		stream_map(&stream, &mapped, size % MAPS, size / MAPS % 2, 0);
	else
		stream_unmap(&stream, &mapped, size % MAPS);
}

static void step_owner(enum step step, uint32_t number)
{
	if (step == PROGRESS) {
		stream_progress(&stream);
	} else if (step == RELEASE) {
		stream_release(&stream);
		stream_flush(&stream);
	} else if (step == READ) {
		require(read_pattern(&stream, number));
	} else if (step == DISCARD && !stream.lane) {
		stream_discard(&stream);
	} else if (step == BUDGET && stream.lane && number) {
		stream_set_budget(&stream, number);
		budget_asked = number;
	} else if (step == GROW) {
		if (number % 2)
			stream_resume_growth(&stream);
		peer_grow(&peer, &stream, number == 2);
	} else if (step == PROBE) {
		(number % 2 ? stream_probe : stream_confirm)(&stream);
	} else if (step == END) {
		stream_end(&stream, number % (END_RESET + 1));
	}
}

static void check_books(void)
{
	require_sound_counts(&stream);
	require((stream.phase == STREAM_DEAD) == (peer.broke_rules || peer.link.failed));
	require((stream.fault == REASON_PROTOCOL) == peer.broke_rules);
	require(stream.rx.arrived == peer.sent && stream.rx.granted == peer.granted);
	require(stream.tx.posted == peer.received);
	require(stream.tx.budget == MIN(budget_asked, peer.link.tx.size));
	require(stream.tx.budget == (peer.budget ? peer.budget : PEER_RING) || stream.stalled);
}

/* A return to TCP resends these. */
static void check_recall(void)
{
	static uint8_t bytes[PEER_RING_MAX];
	uint32_t size = stream_unacked(&stream);

	stream_recall(&stream, cursor_on(bytes, size), size);
	require(!memcmp(bytes, pattern_at(stream.tx.acked), size));
}

void run(struct input *input)
{
	uint8_t data[WIRE_LANE_HELLO_SIZE];
	uint8_t sizes[3];
	struct hello hello;

	take_bytes(input, data, sizeof(data));
	take_bytes(input, sizes, sizeof(sizes));
	if (wire_decode_hello(&hello, data, sizeof(data), false) &&
	    wire_decode_hello(&hello, data, sizeof(data), true))
		return;
	peer_open(&peer, &stream, &hello, MAX(sizes[0], QUEUE_MIN),
		  CLAMP(sizes[1], QUEUE_MIN, PEER_DEPTH_MAX), MIN(sizes[2], PEER_IOMAPS_MAX));
	budget_asked = UINT32_MAX;
	while (input->size) {
		enum step step = take(input, 1) % STEPS;
		uint32_t number = (uint32_t)take(input, 2);

		if (step <= LINK_FAILS)
			step_peer(input, step, number);
		else if (step >= SEND && step <= UNMAP)
			step_sender(input, step, number);
		else
			step_owner(step, number);
		check_books();
	}
	if (stream.lane)
		check_recall();
	peer_close(&peer, &stream);
}

static void put_step(enum step step, uint16_t number)
{
	put(step, 1);
	put(number, 2);
}

static void put_region(uint64_t address, uint32_t size)
{
	put(address, 8);
	put(3, 1);
	put(size, 4);
}

static void put_exchange(bool lane)
{
	put_step(SEND, 3000);
	put_step(PEER_DATA, 3000);
	put_step(PEER_TARGET, 0);
	put_region(0x8000, 3020);
	put_step(PEER_CONFIRM, PEER_DEPTH_MAX);
	put_step(PROGRESS, 0);
	put_step(READ, 3000);
	put_step(SEND_WHOLE, 10);
	put_step(HOLD, 10);
	put_step(PEER_CREDIT, 0);
	if (lane)
		put_step(PEER_ACK, 3000);
	put_step(PROGRESS, 0);
}

void make_seeds(void)
{
	for (uint16_t lane = 0; lane < 2; lane++) {
		struct hello hello = { .grows = true,
				       .credits = 16,
				       .iomaps = 2,
				       .table = { 0x1000, 1, 8 },
				       .buffer = { 0x2000, 2, 4096 },
				       .tx_ring = PEER_RING,
				       .lane_port = lane };
		uint8_t data[WIRE_LANE_HELLO_SIZE];

		wire_encode_hello(&hello, data);
		put_bytes(data, sizeof(data));
		PUT(8, 16, 2);
		put_step(RELEASE, 0);
		put_step(PEER_IOMAP, 1);
		put(0, 8);
		put_region(0x4000, 100);
		put_step(MAP, MAPS + 1);
		for (int i = 0; i < 3; i++)
			put_exchange(lane);
		put_step(SEND, 9000);
		put_step(PEER_BUDGET, 20000);
		put_step(PEER_DATA, 1000);
		put_step(PROGRESS, 0);
		put_step(GROW, 0);
		for (int i = 0; i < 3; i++)
			put_exchange(lane);
		put_step(GROW, 0);
		if (!lane) {
			put_step(PLACE, 200);
			put(50, 8);
		}
		put_step(PEER_WORD, 0);
		put(wire_word(WIRE_CONTROL, WIRE_SHUTDOWN), 4);
		put_step(PROGRESS, 0);
		put_step(END, END_CLOSE);
		end_seed();
	}
}
