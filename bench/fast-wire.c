/*
 * Runs the real stream engine over a simulated link of 100 Gb/s and 5 us each way, with a core for
 * each end, and prints the rate in GB/s of one stream of 256 KiB writes.
 *
 * Each end has its own clock, which advances by the time that its calls into the engine really
 * take. The end whose clock is behind goes next. The link moves bytes in no end's time, as a card
 * does.
 */
#include "peer/route.h"
#include "stream/stream.h"

#include <err.h>
#include <stdio.h>
#include <stdlib.h>

#include "support.h"

#define WIRE_BYTES_PER_US 12500.0
#define LATENCY_US 5.0
/* The headers of a RoCE v2 packet on Ethernet, for each 4 KiB. */
#define PACKET_SIZE 4096U
#define PACKET_OVERHEAD 82U
#define POST_US 0.1
#define IDLE_US 0.1
/* For the service thread to wake and to register a ring. */
#define GROWTH_US 300.0
#define WRITE_SIZE KIB(256)
#define WRITES 2048U

#define FLIGHTS 64U

struct flight {
	struct link_write write;
	uint8_t copy[LINK_COPY_MAX];
	bool is_signalled;
	double arrives_at;
};

struct end {
	struct link link;
	struct stream stream;
	struct sidelane_stats stats;
	struct end *peer;
	double now;
	double call_began; /* by the real clock */
	double wire_free_at;
	double grows_at; /* or 0 */
	struct flight flights[FLIGHTS];
	uint32_t posted; /* these three count flights */
	uint32_t arrived;
	uint32_t completed;
	uint32_t signalled;
};

static struct end ends[2];

static void begin_call(struct end *end)
{
	end->call_began = now_us();
}

static void end_call(struct end *end)
{
	end->now += now_us() - end->call_began;
}

static uint32_t size_of(const struct link_write *write)
{
	return write->from.size[0] + write->from.size[1];
}

static void launch(struct end *end, const struct link_write *write)
{
	struct flight *flight = &end->flights[end->posted++ % FLIGHTS];
	uint32_t size = size_of(write);

	flight->write = *write;
	if (write->flags & LINK_COPY)
		flight->write.from.start[0] = memcpy(flight->copy, write->from.start[0], size);
	flight->is_signalled =
		(write->flags & LINK_CONFIRM) || end->posted - end->signalled >= ROUTE_DEPTH / 2;
	if (flight->is_signalled)
		end->signalled = end->posted;
	size += MAX(howmany(size, PACKET_SIZE), 1) * PACKET_OVERHEAD;
	end->wire_free_at = MAX(end->wire_free_at, end->now) + size / WIRE_BYTES_PER_US;
	flight->arrives_at = end->wire_free_at + LATENCY_US;
	end->link.in_flight++;
}

static int post(struct link *link, const struct link_write *writes, unsigned int count)
{
	struct end *end = container_of(link, struct end, link);

	end_call(end);
	end->now += POST_US;
	for (unsigned int i = 0; i < count; i++)
		launch(end, &writes[i]);
	begin_call(end);
	return 0;
}

/* Places the peer's writes that have arrived by now. Returns how many of them carry a word. */
static unsigned int take_arrivals(struct end *end, struct link_message *messages)
{
	struct end *peer = end->peer;
	unsigned int count = 0;

	for (; peer->arrived != peer->posted && count < LINK_POLL_BATCH - 1; peer->arrived++) {
		const struct flight *flight = &peer->flights[peer->arrived % FLIGHTS];
		const struct link_write *write = &flight->write;
		uint8_t *to =
			(uint8_t *)(uintptr_t)write->addr; /* NOLINT(performance-no-int-to-ptr) */

		if (flight->arrives_at > end->now)
			break;
		for (int i = 0; i < 2 && write->from.size[i]; to += write->from.size[i++])
			memcpy(to, write->from.start[i], write->from.size[i]);
		if (write->flags & LINK_WORD)
			messages[count++] = (struct link_message){ write->word, size_of(write) };
	}
	return count;
}

/* Only a write that the peer has taken in can complete, since its bytes are copied only then. */
static bool take_completions(struct end *end)
{
	bool any = false;

	for (; end->completed != end->arrived; end->completed++) {
		const struct flight *flight = &end->flights[end->completed % FLIGHTS];

		if (flight->arrives_at + LATENCY_US > end->now)
			break;
		if (!flight->is_signalled)
			continue;
		end->link.in_flight = end->posted - end->completed - 1;
		end->link.delivered = flight->write.mark;
		any = true;
	}
	return any;
}

static int poll_link(struct link *link, struct link_message *messages, unsigned int *count)
{
	struct end *end = container_of(link, struct end, link);
	bool has_completed;

	end_call(end);
	*count = take_arrivals(end, messages);
	has_completed = take_completions(end);
	begin_call(end);
	return (int)*count + has_completed;
}

static struct ring new_ring(uint32_t size)
{
	uint8_t *base = aligned_alloc(KIB(1), size);

	if (!base)
		err(1, "aligned_alloc");
	return (struct ring){ memset(base, 0, size), size };
}

static struct link_region region_of(struct ring ring)
{
	return (struct link_region){ (uintptr_t)ring.base, 0, ring.size };
}

static void open_end(struct end *end, struct end *peer)
{
	static const struct link_ops ops = { .post = post,
					     .post_one = link_post_one_slowly,
					     .poll = poll_link };
	struct ring table = new_ring(KIB(1));

	end->peer = peer;
	end->link = (struct link){ .ops = &ops,
				   .tx = new_ring(ROUTE_FIRST_RING),
				   .rx = new_ring(ROUTE_FIRST_RING),
				   .table = table.base,
				   .table_region = region_of(table),
				   .depth = ROUTE_DEPTH };
	end->link.rx_region = region_of(end->link.rx);
	stream_init(&end->stream, &end->link, ROUTE_CREDITS, 0, &end->stats);
	end->stream.growth.most[SIDE_TX] = end->stream.growth.most[SIDE_RX] = ROUTE_RING_MAX;
}

static void meet(struct end *end)
{
	struct hello hello = stream_hello(&end->peer->stream);

	hello.lane_port = 1;
	stream_meet(&end->stream, &hello);
	begin_call(end);
	stream_release(&end->stream);
}

/* The old rings are never freed, since the run is short. */
static void grow(struct end *end)
{
	if (end->stream.growth.is_due && end->grows_at == 0)
		end->grows_at = end->now + GROWTH_US;
	if (end->grows_at == 0 || end->now < end->grows_at)
		return;
	end->grows_at = 0;
	for (enum stream_side side = 0; side < SIDES; side++) {
		uint32_t size = stream_ring_wanted(&end->stream, side);
		struct ring ring = size ? new_ring(size) : (struct ring){ 0 };

		begin_call(end);
		if (size)
			stream_replace_ring(&end->stream, side, ring, region_of(ring));
		end_call(end);
	}
	stream_end_growth(&end->stream, false);
}

/* One turn of an end's loop. Returns the bytes that it has sent or received. */
static size_t take_turn(struct end *end, struct cursor *buffer, bool sends)
{
	size_t size;

	grow(end);
	begin_call(end);
	stream_progress(&end->stream);
	if (sends) {
		size = stream_send(&end->stream, buffer);
	} else {
		size = MIN(buffer->left, stream_unread(&end->stream));
		stream_peek(&end->stream, buffer, 0, size);
		stream_consume(&end->stream, size);
	}
	end_call(end);
	end->now += size ? 0 : IDLE_US;
	if (end->stream.phase == STREAM_DEAD)
		errx(1, "the stream has died");
	return size;
}

static void stamp(uint8_t *bytes, uint32_t serial)
{
	for (size_t at = 0; at < WRITE_SIZE; at += KIB(1))
		memcpy(bytes + at, &(uint32_t){ serial + (uint32_t)at }, sizeof(serial));
}

static void check_stamps(const uint8_t *bytes, uint32_t serial)
{
	for (size_t at = 0; at < WRITE_SIZE; at += KIB(1))
		if (memcmp(bytes + at, &(uint32_t){ serial + (uint32_t)at }, sizeof(serial)) != 0)
			errx(1, "write %u has arrived changed", serial);
}

/* Returns bytes for each microsecond, from the first write on, so the rings' growth counts. */
static double run_stream(uint8_t *out, uint8_t *in)
{
	struct iovec parts[2];
	struct cursor from = { 0 };
	struct cursor to = cursor_over(&parts[1], in, WRITE_SIZE);
	uint32_t sent = 0;

	for (uint32_t received = 0; received < WRITES;) {
		if (!from.left && sent < WRITES) {
			stamp(out, sent++);
			from = cursor_over(&parts[0], out, WRITE_SIZE);
		}
		if (ends[0].now <= ends[1].now)
			take_turn(&ends[0], &from, true);
		else
			take_turn(&ends[1], &to, false);
		if (!to.left) {
			check_stamps(in, received++);
			to = cursor_over(&parts[1], in, WRITE_SIZE);
		}
	}
	return (double)WRITES * WRITE_SIZE / ends[1].now;
}

/* One core's copy of the same writes into a ring of the size that the stream came to. */
static double run_copy(const uint8_t *out)
{
	const struct ring *ring = &ends[0].link.tx;
	double start = now_us();

	for (uint64_t at = 0; at < (uint64_t)WRITES * WRITE_SIZE; at += WRITE_SIZE)
		memcpy(ring_at(ring, at), out, MIN(WRITE_SIZE, ring->size));
	return (double)WRITES * WRITE_SIZE / (now_us() - start);
}

int main(void)
{
	uint8_t *out = new_ring(WRITE_SIZE).base;
	uint8_t *in = new_ring(WRITE_SIZE).base;
	double stream;

	open_end(&ends[0], &ends[1]);
	open_end(&ends[1], &ends[0]);
	meet(&ends[0]);
	meet(&ends[1]);
	stream = run_stream(out, in);
	printf("stream=%.3f wire=%.3f copy=%.3f ring_kib=%u\n", stream / 1e3,
	       WIRE_BYTES_PER_US / 1e3, run_copy(out) / 1e3, ends[1].link.rx.size / KIB(1));
	return 0;
}
