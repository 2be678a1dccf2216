/* What the stream engine's files share. */
#ifndef SIDELANE_STREAM_INTERNAL_H
#define SIDELANE_STREAM_INTERNAL_H

#include "stream/stream.h"

#include <poll.h>

#define EDGES_ALL (POLLIN | POLLOUT | POLLRDHUP | POLLHUP)

/* Writes that leave in one post. */
struct batch {
	struct link_write writes[LINK_BATCH];
	union {
		struct link_region target;
		struct wire_iomap iomap;
	} entries[LINK_BATCH];
	unsigned int count;
};

/* Whether the peer still takes writes. */
static inline bool stream_can_post(const struct stream *stream)
{
	return stream->phase == STREAM_LIVE && stream->peer_end < END_CLOSE &&
	       stream->end_sent < END_CLOSE;
}

static inline bool batch_has_room(const struct stream *stream, const struct batch *batch)
{
	return batch->count < LINK_BATCH &&
	       stream->link->in_flight + batch->count < stream->link->depth;
}

/* Appends an empty write, for which there must be room. */
static inline struct link_write *batch_add(const struct stream *stream, struct batch *batch,
					   unsigned int flags, uint32_t word)
{
	struct link_write *write = &batch->writes[batch->count++];

	*write = (struct link_write){ .word = word, .mark = stream->tx.posted, .flags = flags };
	return write;
}

/* Appends a write of size bytes at offset in the peer's tables, and returns the bytes to fill. */
static inline void *batch_add_entry(const struct stream *stream, struct batch *batch, uint32_t word,
				    uint64_t offset, uint32_t size)
{
	void *entry = &batch->entries[batch->count];
	struct link_write *write = batch_add(stream, batch, LINK_WORD | LINK_COPY, word);

	write->from = (struct ring_span){ .start = { entry }, .size = { size } };
	write->addr = stream->peer.table.addr + offset;
	write->key = stream->peer.table.key;
	return entry;
}

static inline uint32_t tx_ring_room(const struct stream *stream)
{
	uint32_t room = stream->link->tx.size - (stream->tx.queued - stream->link->delivered);

	if (!stream->lane)
		return room;
	return MIN(room, stream->tx.budget - MIN(stream->tx.budget, stream_unacked(stream)));
}

void stream_post(struct stream *stream, struct batch *batch);
/* Follows a post of this many writes that did not go through stream_post. */
void tx_count_post(struct stream *stream, unsigned int writes);
void tx_fit_budget(struct stream *stream);

/* As stream_send, but it never asks for a larger ring. */
size_t tx_send(struct stream *stream, struct cursor *from);

/*
 * Call when a send has found no room for this many of its bytes. If it returns true, the wire seems
 * to be the cause: poll the link, and then call growth_judge_wire.
 */
bool growth_note_shortage(struct stream *stream, size_t missing);
void growth_judge_wire(struct stream *stream);
void growth_note_grant(struct stream *stream);
/* Lets go of old rings that are out of use, and works out is_pending and is_due. */
void growth_review(struct stream *stream);

/* Each *_on_* function returns false if the peer broke the protocol. */

bool tx_on_credit(struct stream *stream, struct link_message message);
bool tx_on_ack(struct stream *stream, uint32_t word);
bool tx_has_credit(const struct stream *stream);
/* Appends a write of the ring's next size bytes to the start of target. */
void tx_add_bytes(struct stream *stream, struct batch *batch, struct link_region target,
		  uint32_t size, unsigned int flags);
void tx_add_due(struct stream *stream, struct batch *batch);
void tx_note_edge(struct stream *stream);

bool rx_count_message(struct stream *stream);
bool rx_on_data(struct stream *stream, struct link_message message);
/* Takes the data messages at the start of a batch that need only be counted. Returns how many. */
unsigned int rx_take_planned(struct stream *stream, const struct link_message *messages,
			     unsigned int count);
void rx_plan_arrivals(struct stream *stream);
/* Follows a batch of messages that brought this many bytes. */
void rx_end_arrivals(struct stream *stream, uint64_t size);
/* The argument that acknowledges what has been consumed, which the caller must post. */
uint32_t rx_take_ack(struct stream *stream);
void rx_plan_ack(struct stream *stream);
void rx_plan_grant(struct stream *stream);
bool rx_update_due(const struct stream *stream);
void rx_add_due(struct stream *stream, struct batch *batch);

bool iomap_on_entry(struct stream *stream, struct link_message message);

#endif
