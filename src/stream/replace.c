/* Puts a larger ring in the place of one of a stream's, and carries its bytes over. */
#include "stream/internal.h"

static void replace_tx(struct stream *stream, struct ring ring)
{
	struct stream_tx *tx = &stream->tx;
	uint32_t first = stream->lane ? tx->acked : tx->posted;

	ring_copy(&ring, &stream->link->tx, first, tx->queued - first);
	stream->link->tx = ring;
	stream->growth.old_tx_until = tx->writes;
	/* Nothing else may report that the last write from the old ring has arrived. */
	if (stream->link->in_flight)
		stream_confirm(stream);
	tx_fit_budget(stream);
}

/* A grant cannot be taken back, so rx_on_data copies what still arrives in the old ring. */
static void replace_rx(struct stream *stream, struct ring ring, struct link_region region)
{
	ring_copy(&ring, &stream->link->rx, stream->rx.consumed, (uint32_t)stream_unread(stream));
	stream->link->rx = ring;
	stream->link->rx_region = region;
	stream->growth.old_rx_until = stream->rx.granted;
	stream->rx.planned_until = 0;
	rx_plan_grant(stream);
	if (stream->lane)
		rx_plan_ack(stream);
}

void stream_replace_ring(struct stream *stream, enum stream_side side, struct ring ring,
			 struct link_region region)
{
	stream->growth.old[side] = side == SIDE_TX ? stream->link->tx : stream->link->rx;
	if (side == SIDE_TX)
		replace_tx(stream, ring);
	else
		replace_rx(stream, ring, region);
	stream_flush(stream);
	tx_note_edge(stream);
}
