/*
 * The sending half, which orders all that is posted. A byte is accepted only when the peer has
 * granted room for it, so delivering it never depends on the peer's program reading.
 */
#include "stream/internal.h"

#define CREDIT_RESERVE_MAX 8U
/* A post of this much costs little more than its bytes. */
#define HELD_MAX KIB(16)

COLD void stream_kill(struct stream *stream, enum reason fault)
{
	if (stream->phase == STREAM_DEAD)
		return;
	stream->phase = STREAM_DEAD;
	stream->fault = fault;
	stream->unfetched = false;
	stream->edges |= EDGES_ALL;
}

static bool take_target(struct stream *stream)
{
	struct stream_tx *tx = &stream->tx;
	uint32_t slot = tx->targets_taken % STREAM_TARGETS;
	struct link_region target;

	memcpy(&target, stream->link->table + slot * sizeof(target), sizeof(target));
	if (tx->targets_taken - tx->targets_filled == STREAM_TARGETS || !wire_region_sound(target))
		return false;
	tx->targets[slot] = target;
	tx->targets_taken++;
	tx->window += target.size;
	return true;
}

bool tx_on_credit(struct stream *stream, struct link_message message)
{
	struct stream_tx *tx = &stream->tx;
	uint16_t had = (uint16_t)(tx->limit - tx->messages);
	uint16_t has = (uint16_t)(message.word - tx->messages);

	if (has < had || has > stream->peer.credits)
		return false;
	tx->limit = (uint16_t)message.word;
	if (!message.size)
		return true;
	return message.size == sizeof(struct link_region) && take_target(stream);
}

bool tx_on_ack(struct stream *stream, uint32_t word)
{
	struct stream_tx *tx = &stream->tx;
	uint32_t more = (word - tx->acked) & WIRE_ARGUMENT_MASK;

	/* A peer that is leaving has named the byte from which it wants the rest. */
	if (stream->peer_leave)
		return true;
	if (more > tx->posted - tx->acked)
		return false;
	tx->acked += more;
	return true;
}

/*
 * rsocket posts only as many receives as it gives credits, and our uncounted words need some of
 * them. The last bytes before a close may use the reserve, so as not to wait for the peer.
 */
bool tx_has_credit(const struct stream *stream)
{
	uint32_t reserve = MIN(stream->peer.credits / 4U, CREDIT_RESERVE_MAX);

	return (uint16_t)(stream->tx.limit - stream->tx.messages) >
	       (stream->end >= END_CLOSE ? 0 : reserve);
}

void tx_add_bytes(struct stream *stream, struct batch *batch, struct link_region target,
		  uint32_t size, unsigned int flags)
{
	struct stream_tx *tx = &stream->tx;
	struct ring_span from = ring_span(&stream->link->tx, tx->posted, size);
	struct link_write *write;

	tx->posted += size;
	if (tx->posted - tx->confirm_asked >= stream->link->tx.size / 4) {
		tx->confirm_asked = tx->posted;
		flags |= LINK_CONFIRM;
	}
	write = batch_add(stream, batch, flags,
			  wire_word(WIRE_DATA, stream->lane ? rx_take_ack(stream) : size));
	write->from = from;
	write->addr = target.addr;
	write->key = target.key;
	stream->stats->bytes_sent += size;
}

static struct link_region *current_target(struct stream *stream)
{
	return &stream->tx.targets[stream->tx.targets_filled % STREAM_TARGETS];
}

static bool can_add_message(const struct stream *stream, const struct batch *batch)
{
	return tx_has_credit(stream) && batch_has_room(stream, batch);
}

/* size must fit the current target. */
static void add_message(struct stream *stream, struct batch *batch, uint32_t size)
{
	struct link_region *target = current_target(stream);
	struct stream_tx *tx = &stream->tx;

	tx_add_bytes(stream, batch, *target, size, LINK_WORD);
	tx->messages++;
	tx->window -= size;
	target->addr += size;
	target->size -= size;
	if (!target->size)
		tx->targets_filled++;
}

void tx_add_due(struct stream *stream, struct batch *batch)
{
	while (stream_unposted(stream) && stream->tx.window && can_add_message(stream, batch))
		add_message(stream, batch,
			    MIN(stream_unposted(stream), current_target(stream)->size));
}

static uint32_t room(const struct stream *stream)
{
	uint64_t granted = stream->tx.window - MIN(stream->tx.window, stream_unposted(stream));

	return (uint32_t)MIN(granted, tx_ring_room(stream));
}

/*
 * Programs follow POLLOUT with a blocking write of some size, so it must promise real room. Once
 * its program has read everything, a peer has granted at least half of its first buffer.
 */
bool stream_writable(const struct stream *stream)
{
	return room(stream) > (MIN(stream->peer.buffer.size, stream->tx.budget) - 1) / 4 &&
	       stream->link->in_flight < stream->link->depth;
}

void stream_post(struct stream *stream, struct batch *batch)
{
	if (stream->link->ops->post(stream->link, batch->writes, batch->count))
		stream_kill(stream, REASON_LINK);
	stream->tx.writes += batch->count;
	stream->stats->posts++;
	stream->tx.writable &= stream_writable(stream);
}

/*
 * Except on a lane, a reset has no word: the peer sees the connection go, once this write shows all
 * delivered. rsocket gets one all the same, since it knows no reset and may not be watching the CM.
 */
static void add_end(struct stream *stream, struct batch *batch)
{
	enum wire_control control = stream->end == END_SHUTDOWN ? WIRE_SHUTDOWN : WIRE_DISCONNECT;
	bool silent = stream->end == END_RESET && stream->peer.sidelane && !stream->lane;

	if (stream->end == END_RESET && stream->lane)
		control = WIRE_RESET;
	if (stream->end == stream->end_sent || stream_unposted(stream) ||
	    !batch_has_room(stream, batch))
		return;
	batch_add(stream, batch, LINK_CONFIRM | (silent ? 0 : LINK_WORD),
		  wire_word(WIRE_CONTROL, control));
	stream->end_sent = stream->end;
}

static void add_budget(struct stream *stream, struct batch *batch)
{
	if (!stream->tx.budget_untold || !batch_has_room(stream, batch))
		return;
	batch_add(stream, batch, LINK_WORD, wire_word(WIRE_BUDGET, stream->tx.budget));
	stream->tx.budget_untold = false;
}

static bool has_work(const struct stream *stream)
{
	return stream_unposted(stream) || stream->end != stream->end_sent ||
	       rx_update_due(stream) || stream->tx.budget_untold;
}

APART void stream_flush(struct stream *stream)
{
	struct batch batch;

	batch.count = LINK_BATCH;
	while (batch.count == LINK_BATCH && stream_can_post(stream)) {
		batch.count = 0;
		add_budget(stream, &batch);
		rx_add_due(stream, &batch);
		tx_add_due(stream, &batch);
		add_end(stream, &batch);
		if (batch.count)
			stream_post(stream, &batch);
	}
	stream->stalled = has_work(stream);
}

void tx_note_edge(struct stream *stream)
{
	bool writable = stream_writable(stream);

	if (writable && !stream->tx.writable)
		stream->edges |= POLLOUT;
	stream->tx.writable = writable;
}

void stream_queue(struct stream *stream, struct cursor *from, uint32_t size)
{
	ring_write(&stream->link->tx, stream->tx.queued, from, size);
	stream->tx.queued += size;
}

void stream_recall(const struct stream *stream, struct cursor *to, uint32_t size)
{
	ring_read(&stream->link->tx, stream->tx.queued - size, to, size);
}

size_t stream_send(struct stream *stream, struct cursor *from)
{
	uint32_t size = (uint32_t)MIN(from->left, room(stream));

	if (size) {
		stream_queue(stream, from, size);
		stream_flush(stream);
		tx_note_edge(stream);
	}
	return size;
}

bool stream_hold(struct stream *stream, const void *bytes, size_t size)
{
	const struct ring *ring = &stream->link->tx;
	uint32_t most = MIN(HELD_MAX, stream->tx.budget / 4);

	if (!stream_can_post(stream) || stream_unposted(stream) + size > most ||
	    size > room(stream) || size > ring_run(ring, stream->tx.queued))
		return false;
	memcpy(ring_at(ring, stream->tx.queued), bytes, size);
	stream->tx.queued += (uint32_t)size;
	stream->tx.writable &= stream_writable(stream);
	return true;
}

bool stream_send_whole(struct stream *stream, const void *bytes, size_t size)
{
	const struct ring *ring = &stream->link->tx;
	uint8_t *place = ring_at(ring, stream->tx.queued);
	bool inlined = size <= stream->link->inline_size;
	struct batch batch;

	batch.count = 0;
	if (!stream_can_post(stream) || stream->stalled || stream_unposted(stream) ||
	    !stream->tx.window || size > current_target(stream)->size ||
	    size > tx_ring_room(stream) || size > ring_run(ring, stream->tx.queued) ||
	    !can_add_message(stream, &batch))
		return false;
	if (!inlined)
		copy_bytes(place, bytes, size);
	stream->tx.queued += (uint32_t)size;
	add_message(stream, &batch, (uint32_t)size);
	if (inlined)
		batch.writes[0].from.start[0] = (uint8_t *)bytes;
	stream_post(stream, &batch);
	/* Only a resend would need it, so it can wait until the bytes are on their way. */
	if (inlined && stream->lane)
		memcpy(place, bytes, size);
	return true;
}
