/* The receiving half: accounts for what arrives, and grants buffers and credits in return. */
#include "stream/internal.h"

bool rx_count_message(struct stream *stream)
{
	if (stream->rx.messages == stream->rx.limit)
		return false;
	stream->rx.messages++;
	return true;
}

COLD static void carry_over(struct stream *stream, uint32_t size)
{
	uint64_t at = stream->rx.arrived;

	ring_copy(&stream->link->rx, &stream->growth.old[SIDE_RX], at,
		  (uint32_t)MIN(size, stream->growth.old_rx_until - at));
}

bool rx_on_data(struct stream *stream, struct link_message message)
{
	struct stream_rx *rx = &stream->rx;
	uint32_t size = message.size;

	if (stream->lane ? !tx_on_ack(stream, message.word) : size != message.word)
		return false;
	if (rx->arrived + size > rx->granted || stream->peer_end != END_OPEN)
		return false;
	if (rx->arrived < stream->growth.old_rx_until)
		carry_over(stream, size);
	rx->arrived += size;
	return true;
}

void rx_end_arrivals(struct stream *stream, uint64_t size)
{
	struct stream_rx *rx = &stream->rx;

	while (rx->grants_filled != rx->grants_made &&
	       rx->grant_ends[rx->grants_filled % STREAM_TARGETS] <= rx->arrived)
		rx->grants_filled++;
	if (rx->discarding)
		rx->consumed = rx->arrived;
	stream->stats->bytes_received += size;
	stream->edges |= POLLIN;
}

void rx_plan_grant(struct stream *stream)
{
	uint32_t size = stream->link->rx.size;

	stream->rx.grant_from = MAX(stream->rx.granted + size / 4, size) - size;
}

/* Whole quarters of the ring, up to its end, and only into a table entry that the peer has used. */
static uint32_t grant_size(const struct stream *stream)
{
	const struct stream_rx *rx = &stream->rx;
	const struct ring *ring = &stream->link->rx;
	uint32_t free_bytes = ring->size - (uint32_t)(rx->granted - rx->consumed);

	if (rx->grants_made - rx->grants_filled >= MIN(stream->peer.table.size, STREAM_TARGETS))
		return 0;
	return MIN(free_bytes & ~(ring->size / 4 - 1), ring_run(ring, rx->granted));
}

/* A message needs no room of its own here, so its credit returns as soon as it has arrived. */
static bool credits_due(const struct stream_rx *rx)
{
	return (uint16_t)(rx->limit - rx->messages) <= rx->credits / 2;
}

/* The plan ends short of the next grant's end, and of the message that makes credits due. */
void rx_plan_arrivals(struct stream *stream)
{
	struct stream_rx *rx = &stream->rx;
	bool is_usual = stream->phase == STREAM_LIVE && stream->peer_end == END_OPEN &&
			!rx->discarding && rx->arrived >= stream->growth.old_rx_until &&
			rx->grants_filled != rx->grants_made && !credits_due(rx);

	rx->planned_until = is_usual ? rx->grant_ends[rx->grants_filled % STREAM_TARGETS] : 0;
	rx->planned_messages = (uint16_t)(rx->limit - rx->messages) - rx->credits / 2U - 1;
}

unsigned int rx_take_planned(struct stream *stream, const struct link_message *messages,
			     unsigned int count)
{
	struct stream_rx *rx = &stream->rx;
	uint64_t arrived = rx->arrived;
	unsigned int taken = 0;

	count = MIN(count, rx->planned_messages);
	for (; taken < count && arrived + messages[taken].size < rx->planned_until; taken++) {
		uint32_t word = messages[taken].word;

		if (stream->lane ? word > WIRE_ARGUMENT_MASK || !tx_on_ack(stream, word)
				 : word != messages[taken].size)
			break;
		arrived += messages[taken].size;
	}
	if (!taken)
		return 0;
	stream->edges |= POLLIN;
	stream->heard = true;
	stream->stats->bytes_received += arrived - rx->arrived;
	rx->arrived = arrived;
	rx->messages = (uint16_t)(rx->messages + taken);
	rx->planned_messages -= taken;
	return taken;
}

/* A peer that has ended its stream waits to hear that the last byte was consumed. */
void rx_plan_ack(struct stream *stream)
{
	struct stream_rx *rx = &stream->rx;

	rx->ack_from = rx->acked + MAX(MIN(stream->link->rx.size, stream->peer.tx_ring) / 4, 1);
	if (stream->peer_end != END_OPEN && rx->arrived > rx->acked)
		rx->ack_from = MIN(rx->ack_from, rx->arrived);
}

uint32_t rx_take_ack(struct stream *stream)
{
	stream->rx.acked = stream->rx.consumed;
	rx_plan_ack(stream);
	return (uint32_t)stream->rx.acked & WIRE_ARGUMENT_MASK;
}

static bool credit_message_due(const struct stream *stream)
{
	const struct stream_rx *rx = &stream->rx;

	if (rx->consumed < rx->grant_from && !credits_due(rx))
		return false;
	return stream->peer_end == END_OPEN && stream->end_sent < END_CLOSE &&
	       (credits_due(rx) || grant_size(stream));
}

bool rx_update_due(const struct stream *stream)
{
	return stream->rx.consumed >= stream->rx.ack_from || credit_message_due(stream);
}

static void add_grant(struct stream *stream, struct batch *batch, uint32_t word, uint32_t size)
{
	struct stream_rx *rx = &stream->rx;
	struct link_region region = stream->link->rx_region;
	uint32_t flag = stream->link->has_bare_words ? WIRE_CREDIT_GRANTS : 0;
	struct link_region *entry = batch_add_entry(stream, batch, word | flag,
						    rx->peer_slot * sizeof(*entry), sizeof(*entry));

	region.addr += ring_offset(&stream->link->rx, rx->granted);
	region.size = size;
	*entry = stream->peer.foreign_order ? wire_swap_region(region) : region;
	rx->granted += size;
	rx_plan_grant(stream);
	rx->grant_ends[rx->grants_made++ % STREAM_TARGETS] = rx->granted;
	rx->peer_slot = (rx->peer_slot + 1) % stream->peer.table.size;
}

void rx_add_due(struct stream *stream, struct batch *batch)
{
	struct stream_rx *rx = &stream->rx;

	while (credit_message_due(stream) && batch_has_room(stream, batch)) {
		uint32_t size = grant_size(stream);

		rx->limit = (uint16_t)(rx->messages + rx->credits);
		if (size)
			add_grant(stream, batch, wire_word(WIRE_CREDIT, rx->limit), size);
		else
			batch_add(stream, batch, LINK_WORD, wire_word(WIRE_CREDIT, rx->limit));
	}
	/* Going along with a grant saves a post later. */
	if (stream->lane && (rx->consumed >= rx->ack_from || batch->count) &&
	    rx->consumed != rx->acked && batch_has_room(stream, batch))
		batch_add(stream, batch, LINK_WORD, wire_word(WIRE_ACK, rx_take_ack(stream)));
}

void stream_peek(const struct stream *stream, struct cursor *to, size_t skip, size_t size)
{
	ring_read(&stream->link->rx, stream->rx.consumed + skip, to, (uint32_t)size);
}

bool stream_peek_whole(const struct stream *stream, void *to, size_t size)
{
	const struct ring *ring = &stream->link->rx;
	uint32_t offset = ring_offset(ring, stream->rx.consumed);

	if (offset + size > ring->size)
		return false;
	copy_bytes(to, ring->base + offset, size);
	return true;
}

bool stream_consume(struct stream *stream, size_t size)
{
	struct stream_rx *rx = &stream->rx;

	rx->consumed += size;
	if (rx->consumed < rx->grant_from && rx->consumed < rx->ack_from)
		return false;
	stream_flush(stream);
	return true;
}

void stream_discard(struct stream *stream)
{
	stream->rx.discarding = true;
	stream->rx.planned_until = 0;
	stream->rx.consumed = stream->rx.arrived;
}

size_t stream_low_water_max(const struct stream *stream)
{
	return stream->link->rx.size / 2;
}
