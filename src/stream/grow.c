/* Decides when a stream's rings should be larger. */
#include "stream/internal.h"

/* Small messages cost hardly more with this ring than with a larger one, as grants are rare. */
#define RING_WIDE KIB(32)

static const struct ring *ring_of(const struct stream *stream, enum stream_side side)
{
	return side == SIDE_TX ? &stream->link->tx : &stream->link->rx;
}

/* The sender decides for both ends: a receive ring follows the peer's budget. */
static uint32_t size_wanted(const struct stream *stream, enum stream_side side)
{
	uint32_t size = side == SIDE_TX ? MIN(stream->growth.tx_wanted, stream->tx.budget_max)
					: stream->peer.tx_ring;

	size = MIN(size, stream->growth.most[side]);
	if (!stream->peer.grows || stream->growth.is_resting || size <= ring_of(stream, side)->size)
		return 0;
	return round_up_pow2(size);
}

uint32_t stream_ring_wanted(const struct stream *stream, enum stream_side side)
{
	return stream->growth.old[side].size || !stream_can_post(stream)
		       ? 0
		       : size_wanted(stream, side);
}

APART void growth_review(struct stream *stream)
{
	struct stream_growth *growth = &stream->growth;

	growth->is_pending = false;
	for (enum stream_side side = 0; side < SIDES; side++) {
		bool is_left = side == SIDE_TX ? stream_has_delivered(stream, growth->old_tx_until)
					       : stream->rx.arrived >= growth->old_rx_until;

		if (growth->old[side].size && is_left) {
			growth->old[side].size = 0;
			growth->is_due = true;
		}
		growth->is_due |= stream_ring_wanted(stream, side) != 0;
		growth->is_pending |= growth->old[side].size || size_wanted(stream, side);
	}
}

/* A larger send ring is of no use until the peer's receive ring has followed the last one. */
static bool may_grow(const struct stream *stream)
{
	return stream->link->tx.size < MIN(stream->growth.most[SIDE_TX], stream->tx.budget_max) &&
	       stream->growth.tx_wanted <= stream->link->tx.size &&
	       stream->peer.buffer.size >= stream->link->tx.size / 2 && !stream->growth.is_resting;
}

static void want(struct stream *stream, uint32_t size)
{
	stream->growth.tx_wanted = size;
	growth_review(stream);
}

/*
 * If the reader is what holds the sender up, the bytes lie at the peer, and more room would only
 * pin more memory. If it is the wire, they are on their way.
 */
static bool is_held_up_by_wire(const struct stream *stream)
{
	return stream->tx.posted - stream->link->delivered >= stream->link->tx.size / 2;
}

APART bool growth_note_shortage(struct stream *stream, size_t missing)
{
	uint32_t size = stream->link->tx.size;

	if (!may_grow(stream))
		return false;
	if (size >= RING_USUAL)
		return is_held_up_by_wire(stream);
	want(stream, (uint32_t)MIN(2 * (size + MIN(missing, RING_USUAL)), RING_USUAL));
	return false;
}

void growth_judge_wire(struct stream *stream)
{
	if (is_held_up_by_wire(stream))
		want(stream, 2 * stream->link->tx.size);
}

void growth_note_grant(struct stream *stream)
{
	if (stream->peer.grows)
		stream->peer.buffer.size =
			(uint32_t)CLAMP(stream->tx.window, stream->peer.buffer.size, UINT32_MAX);
	if (stream->link->tx.size < RING_WIDE && stream->tx.posted >= RING_WIDE && may_grow(stream))
		want(stream, RING_WIDE);
}

void stream_end_growth(struct stream *stream, bool is_short)
{
	stream->growth.is_due = false;
	stream->growth.is_resting |= is_short;
	if (is_short)
		stream->growth.tx_wanted = 0;
	growth_review(stream);
}

/* The review waits for the next news, so that an idle stream asks for nothing. */
void stream_resume_growth(struct stream *stream)
{
	stream->growth.is_pending = true;
	stream->growth.is_resting = false;
}

bool stream_is_narrow(const struct stream *stream)
{
	return MIN(stream->link->tx.size, 2 * (uint64_t)stream->peer.buffer.size) < RING_WIDE;
}
