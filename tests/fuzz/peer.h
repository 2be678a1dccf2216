/*
 * A link whose far end keeps its own books, by the rules of docs/protocol.md. It checks every write
 * that a stream posts, and knows whether the messages that it has delivered broke those rules.
 */
#ifndef SIDELANE_TESTS_FUZZ_PEER_H
#define SIDELANE_TESTS_FUZZ_PEER_H

#include "fuzz.h"

#define PEER_RING RING_MIN
#define PEER_RING_MAX KIB(64)
#define PEER_IOMAPS_MAX 7U
#define PEER_DEPTH_MAX 64U
/* More than one poll takes. */
#define PEER_QUEUE (LINK_POLL_BATCH + 8U)

struct peer {
	struct link link;
	struct hello hello;
	struct link_message queue[PEER_QUEUE]; /* said, and yet to be polled */
	unsigned int queued;
	unsigned int confirming; /* writes that the next poll reports as delivered */
	bool failing;		 /* the link, once the queue is empty */
	bool broke_rules;
	struct ring old[SIDES]; /* the stream's rings before the present ones */
	uint64_t old_until;	/* the bytes that were granted in the old receive ring */

	/* Of the stream's sending. */
	struct link_region targets[STREAM_TARGETS];
	uint32_t targets_given;
	uint32_t targets_filled;
	struct wire_iomap iomaps[PEER_IOMAPS_MAX];
	uint32_t iomap_count;
	uint32_t marks[PEER_DEPTH_MAX]; /* of the writes in flight */
	uint32_t received;
	uint32_t acked;
	uint32_t budget; /* the last that it was told, or 0 */
	uint16_t heard;	 /* counted messages */
	uint16_t limit_given;

	/* Of its receiving. */
	uint64_t sent;
	uint64_t granted;
	uint32_t grants;
	uint16_t said;
	uint16_t limit;
	bool ended;
};

/* Starts the stream too. Its payload each way must be the pattern. */
void peer_open(struct peer *peer, struct stream *stream, const struct hello *hello,
	       uint16_t credits, uint32_t depth, uint32_t iomaps);
/* Gives the stream the rings that it wants, unless is_short, and frees those that it has left. */
void peer_grow(struct peer *peer, struct stream *stream, bool is_short);
void peer_close(struct peer *peer, struct stream *stream);
/* Does nothing if the queue is full. */
void peer_say(struct peer *peer, uint32_t word, uint32_t size);

#endif
