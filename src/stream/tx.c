/*
 * The sending half, which orders all that is posted. A byte is accepted only when the peer has
 * granted room for it, so delivering it never depends on the peer's program reading.
 */
#include "stream/internal.h"

#include <stdatomic.h>

#define CREDIT_RESERVE_MAX 8U
/* A post of this much costs little more than its bytes. */
#define HELD_MAX KIB(16)
/* A large send is posted in pieces, so that the wire carries one while the next is copied. */
#define PIECE_MIN KIB(32)
#define PIECES_IN_RING 8U

COLD void stream_kill(struct stream *stream, enum reason fault)
{
	if (stream->phase == STREAM_DEAD)
		return;
	stream->phase = STREAM_DEAD;
	stream->fault = fault;
	stream->unfetched = false;
	stream->tx.planned_bytes = 0;
	stream->edges |= EDGES_ALL;
}

static struct link_region *next_entry(const struct stream *stream)
{
	return (struct link_region *)(void *)stream->link->table +
	       stream->tx.targets_taken % STREAM_TARGETS;
}

/*
 * rsocket's bare word does not say, so look at the table. The entry there may belong to a later
 * word and be half written. Its size comes last, and rsocket's buffers all have the same.
 */
static bool brings_entry(const struct stream *stream, uint32_t word)
{
	bool is_whole;

	if (stream->peer.sidelane)
		return word & WIRE_CREDIT_GRANTS;
	is_whole = next_entry(stream)->size == stream->peer.buffer.size;
	atomic_thread_fence(memory_order_acquire);
	return is_whole;
}

static bool take_target(struct stream *stream)
{
	struct stream_tx *tx = &stream->tx;
	uint32_t slot = tx->targets_taken % STREAM_TARGETS;
	struct link_region target = *next_entry(stream);

	if (stream->link->has_bare_words)
		next_entry(stream)->size = 0;
	if (tx->targets_taken - tx->targets_filled == STREAM_TARGETS || !wire_region_sound(target))
		return false;
	tx->targets[slot] = target;
	tx->targets_taken++;
	tx->window += target.size;
	growth_note_grant(stream);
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
	if (stream->link->has_bare_words)
		return !brings_entry(stream, message.word) || take_target(stream);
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
 * them. The last bytes before a close may use the reserve, so as not to wait for the peer. Where a
 * word that finds no receive is not repeated, the reserve is larger. They may then use half of it,
 * and only if the peer is Sidelane, which posts spare receives.
 */
static uint32_t usable_credits(const struct stream *stream)
{
	uint32_t credits = (uint16_t)(stream->tx.limit - stream->tx.messages);
	uint32_t reserve = stream->peer.credits / 4U;

	if (stream->link->has_bare_words)
		reserve /= stream->end >= END_CLOSE && stream->peer.sidelane ? 2 : 1;
	else
		reserve = stream->end >= END_CLOSE ? 0 : MIN(reserve, CREDIT_RESERVE_MAX);
	return credits - MIN(credits, reserve);
}

bool tx_has_credit(const struct stream *stream)
{
	return usable_credits(stream);
}

void tx_fit_budget(struct stream *stream)
{
	uint32_t bytes = MIN(stream->tx.budget_max, stream->link->tx.size);

	stream->tx.budget_untold |= bytes != stream->tx.budget;
	stream->tx.budget = bytes;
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
 * its program has read everything, a peer has granted at least half of peer.buffer.size.
 */
static uint32_t room_to_be_writable(const struct stream *stream)
{
	return howmany(MIN(stream->peer.buffer.size, stream->tx.budget), 4);
}

bool stream_writable(const struct stream *stream)
{
	return room(stream) >= room_to_be_writable(stream) &&
	       stream->link->in_flight < stream->link->depth;
}

void tx_count_post(struct stream *stream, unsigned int writes)
{
	stream->tx.writes += writes;
	stream->tx.planned_bytes = 0;
	stream->stats->posts++;
	stream->tx.writable &= stream_writable(stream);
}

void stream_post(struct stream *stream, struct batch *batch)
{
	if (stream->link->ops->post(stream->link, batch->writes, batch->count))
		stream_kill(stream, REASON_LINK);
	tx_count_post(stream, batch->count);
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

	stream->tx.planned_bytes = 0;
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
	stream->tx.planned_bytes = 0;
}

void stream_recall(const struct stream *stream, struct cursor *to, uint32_t size)
{
	ring_read(&stream->link->tx, stream->tx.queued - size, to, size);
}

size_t tx_send(struct stream *stream, struct cursor *from)
{
	uint32_t piece = MAX(stream->link->tx.size / PIECES_IN_RING, PIECE_MIN);
	uint32_t size = (uint32_t)MIN(from->left, room(stream));

	for (uint32_t done = 0; done < size; done += piece) {
		stream_queue(stream, from, MIN(size - done, piece));
		stream_flush(stream);
	}
	tx_note_edge(stream);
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
	stream->tx.planned_bytes = 0;
	stream->tx.writable &= stream_writable(stream);
	return true;
}

/*
 * Works out how much can be sent before anything else must be done: before the stream ceases to be
 * writable, a ring or a target ends, or a write must ask for a completion.
 */
static void plan_sends(struct stream *stream)
{
	const struct link *link = stream->link;
	struct stream_tx *tx = &stream->tx;
	uint32_t most;

	if (!stream_can_post(stream) || !stream_writable(stream))
		return;
	tx->planned_target = current_target(stream);
	most = MIN(tx->planned_target->size, link->tx.size / 4 - (tx->posted - tx->confirm_asked));
	most = MIN(MIN(most - 1, PIECE_MIN), ring_run(&link->tx, tx->queued));
	tx->planned_bytes = MIN(most, room(stream) - room_to_be_writable(stream));
	tx->planned_posts = MIN(usable_credits(stream), link->depth - link->in_flight - 1);
}

static bool post_planned(struct stream *stream, const void *bytes, size_t size, uint32_t word)
{
	struct stream_tx *tx = &stream->tx;
	struct link *link = stream->link;
	uint32_t count = (uint32_t)size;

	if (link->ops->post_one(link, bytes, count, tx->planned_target, word, tx->queued + count)) {
		stream_kill(stream, REASON_LINK);
		return false;
	}
	tx->planned_bytes -= count;
	tx->planned_posts--;
	tx->planned_target->addr += size;
	tx->planned_target->size -= count;
	tx->posted = tx->queued += count;
	tx->window -= size;
	tx->messages++;
	tx->writes++;
	stream->stats->bytes_sent += size;
	stream->stats->posts++;
	return true;
}

bool stream_send_planned(struct stream *stream, const void *bytes, size_t size)
{
	const struct link *link = stream->link;
	uint8_t *place;

	if (size > stream->tx.planned_bytes || !stream->tx.planned_posts)
		return false;
	if (size <= link->inline_size && !stream->lane)
		return post_planned(stream, bytes, size, (uint32_t)size);
	place = ring_at(&link->tx, stream->tx.queued);
	if (size > link->inline_size) {
		copy_bytes(place, bytes, size);
		return post_planned(stream, place, size,
				    stream->lane ? rx_take_ack(stream) : (uint32_t)size);
	}
	/* The copy is only for a return to TCP, so it can wait until the bytes are on their way. */
	if (!post_planned(stream, bytes, size, rx_take_ack(stream)))
		return false;
	copy_bytes(place, bytes, size);
	return true;
}

APART static bool send_and_plan(struct stream *stream, const void *bytes, size_t size)
{
	const struct ring *ring = &stream->link->tx;
	struct batch batch;

	batch.count = 0;
	if (!stream_can_post(stream) || stream->stalled || stream_unposted(stream) ||
	    !stream->tx.window || size > MIN(current_target(stream)->size, PIECE_MIN) ||
	    size > tx_ring_room(stream) || size > ring_run(ring, stream->tx.queued) ||
	    !can_add_message(stream, &batch))
		return false;
	copy_bytes(ring_at(ring, stream->tx.queued), bytes, size);
	stream->tx.queued += (uint32_t)size;
	add_message(stream, &batch, (uint32_t)size);
	stream_post(stream, &batch);
	plan_sends(stream);
	return true;
}

bool stream_send_whole(struct stream *stream, const void *bytes, size_t size)
{
	return stream_send_planned(stream, bytes, size) || send_and_plan(stream, bytes, size);
}
