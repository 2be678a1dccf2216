/* A byte stream over a link: flow control, ends, and direct placement. Nothing here waits. */
#ifndef SIDELANE_STREAM_STREAM_H
#define SIDELANE_STREAM_STREAM_H

#include "stream/wire.h"

#include <sidelane/rsocket.h>

/* Entries in our target table, and the most grants that we have outstanding. */
#define STREAM_TARGETS 8U

/* HELD -> LIVE -> DEAD, or HELD -> DEAD. */
enum stream_phase {
	STREAM_HELD, /* the peer may not be able to receive yet: bytes wait in the ring */
	STREAM_LIVE,
	STREAM_DEAD,
};

/* How far an end has closed. It only ever moves down this list. */
enum stream_end {
	END_OPEN,
	END_SHUTDOWN, /* writes no more */
	END_CLOSE,    /* reads no more either */
	END_RESET,    /* as END_CLOSE, but the peer is to see an error after the bytes */
};

enum stream_news {
	NEWS_NONE,
	NEWS_BYTES, /* bytes have come, and only edges, heard and the counts have changed */
	NEWS_ANY,
};

/* Positions in the send ring: link.delivered <= posted <= queued. */
struct stream_tx {
	uint32_t queued;
	uint32_t posted;
	uint32_t acked;		/* by the peer's program, on a lane */
	uint32_t budget;	/* the most that may be unacknowledged; up to the ring's size */
	uint32_t budget_max;	/* as the owner has asked */
	uint32_t confirm_asked; /* posted, at the last LINK_CONFIRM */
	uint32_t writes;	/* all that were posted, modulo 2^32 */
	struct link_region targets[STREAM_TARGETS]; /* the peer's buffers, checked and copied */
	uint32_t targets_taken;
	uint32_t targets_filled;
	uint64_t window;    /* bytes left in the targets */
	uint16_t messages;  /* counted messages sent */
	uint16_t limit;	    /* the peer's credit limit on them */
	bool writable;	    /* as last seen, to find edges */
	bool budget_untold; /* the peer has yet to hear of its change */
	/* What stream_send_planned may post unchecked. Any other change sets the first to 0. */
	uint32_t planned_bytes;
	uint32_t planned_posts;
	struct link_region *planned_target;
};

/* Offsets in the stream: consumed <= arrived <= granted <= consumed + the ring's size. */
struct stream_rx {
	uint64_t consumed;
	uint64_t arrived;
	uint64_t granted;
	uint64_t grant_from; /* a quarter of the ring is free once consumed reaches this */
	uint64_t acked;	     /* on a lane, consumed as the peer knows it */
	uint64_t ack_from;   /* it must be told once consumed reaches this */
	uint64_t quiet_at;   /* arrived, when the peer last called stream_say_quiet */
	uint64_t grant_ends[STREAM_TARGETS];
	/* What may arrive with nothing to do but count it. Any other change sets the first to 0. */
	uint64_t planned_until;
	uint32_t planned_messages;
	uint32_t grants_made;
	uint32_t grants_filled;
	uint32_t peer_slot; /* of the peer's table, for the next grant */
	uint16_t credits;
	uint16_t messages; /* counted messages received */
	uint16_t limit;	   /* the last that we told the peer */
	bool discarding;
};

enum stream_side {
	SIDE_TX,
	SIDE_RX,
	SIDES,
};

/* How the rings grow. The owner supplies the memory, and until then the stream goes on. */
struct stream_growth {
	uint32_t most[SIDES]; /* the owner sets these, which start at 0 */
	uint32_t tx_wanted;
	struct ring old[SIDES]; /* a ring that was replaced and is still in use, or a size of 0 */
	uint32_t old_tx_until;	/* in tx.writes: the link may be reading the old ring for those */
	uint64_t old_rx_until;	/* in rx.arrived: earlier bytes land in the old ring */
	bool is_pending;	/* a ring is wanted, or an old one is in use */
	bool is_due;		/* the owner has a ring to supply or to free */
	bool is_resting;	/* the owner had no memory, so nothing is wanted for now */
};

struct stream_map {
	void *buffer;
	size_t size;
	void *exposed; /* NULL for a buffer that the peer may not write */
	uint32_t slot; /* of the peer's table, if exposed */
	struct stream_map *next;
};

struct stream_iomaps {
	struct stream_map *ours;
	struct wire_iomap *theirs; /* checked and copied; NULL until the first */
	uint32_t theirs_end;	   /* no entry from here up is in use */
	uint32_t entries;	   /* in our table */
};

/* The owner's lock guards it. */
struct stream {
	struct link *link;
	struct hello peer;
	enum stream_phase phase;
	enum stream_end end;	  /* as the program asked */
	enum stream_end end_sent; /* as posted */
	enum stream_end peer_end;
	enum stream_end peer_left; /* on a lane, in place of a peer_end beyond END_SHUTDOWN */
	bool lane;		   /* bytes stay in the send ring until they are consumed */
	bool peer_up;		   /* it has called stream_say_up */
	uint32_t peer_leave;	   /* as it said in stream_say_leave, or else 0 */
	enum reason fault;	   /* why it is dead */
	bool heard;		   /* a message came; the owner clears it */
	bool unfetched;		   /* the link had more than one stream_progress takes */
	bool stalled;		   /* the last flush left something that it could not post */
	uint32_t edges;		   /* poll events that have newly happened; the owner clears them */
	struct stream_tx tx;
	struct stream_rx rx;
	struct stream_growth growth;
	struct stream_iomaps iomaps;
	struct sidelane_stats *stats;
};

/* stream.c */

/* The size of link.table that a stream needs. */
uint32_t stream_table_size(uint32_t iomaps);
void stream_init(struct stream *stream, struct link *link, uint16_t credits, uint32_t iomaps,
		 struct sidelane_stats *stats);
struct hello stream_hello(const struct stream *stream);
void stream_meet(struct stream *stream, const struct hello *peer);
/* The peer can now receive. */
void stream_release(struct stream *stream);
/* Takes in what has arrived, and posts what can now be posted. */
enum stream_news stream_progress(struct stream *stream);
/* As arm of struct link_ops. */
bool stream_arm(struct stream *stream);
void stream_end(struct stream *stream, enum stream_end end);
/* Makes the link notice a dead peer, with a write that a live one never sees. */
void stream_probe(struct stream *stream);
/* The same, and link.in_flight falls to 0 once everything so far has arrived. */
void stream_confirm(struct stream *stream);
/* Shows the peer that we can receive, with a word that changes nothing. */
void stream_greet(struct stream *stream);
/* Limits a lane's unacknowledged bytes, and tells the peer, which must then acknowledge sooner. */
void stream_set_budget(struct stream *stream, uint32_t bytes);
/* Tells the peer of a lane that this end has begun to use it. */
void stream_say_up(struct stream *stream);
/* Acknowledges all that was consumed, says "quiet", and confirms. False if it cannot post yet. */
bool stream_say_quiet(struct stream *stream);
/* The same for "leave", after which the peer ignores acknowledgements. It may follow a close. */
bool stream_say_leave(struct stream *stream, bool for_good);
/* Whether something waits to be posted, which a later stream_progress must do. */
bool stream_has_backlog(const struct stream *stream);
/* After END_CLOSE or END_RESET: whether nothing more can or need be delivered. */
bool stream_finished(const struct stream *stream);

/* tx.c */

static inline uint32_t stream_unposted(const struct stream *stream)
{
	return stream->tx.queued - stream->tx.posted;
}

/* On a lane: the bytes that the peer's program may not have consumed. */
static inline uint32_t stream_unacked(const struct stream *stream)
{
	return stream->tx.queued - stream->tx.acked;
}

/* Whether the writes have arrived that had been posted when tx.writes had this value. */
static inline bool stream_has_delivered(const struct stream *stream, uint32_t writes)
{
	return stream->link->in_flight <= stream->tx.writes - writes;
}

/* Posts all that can be posted. */
void stream_flush(struct stream *stream);
void stream_kill(struct stream *stream, enum reason fault);
/* Copies the last size bytes that were accepted, of those that are unacknowledged. */
void stream_recall(const struct stream *stream, struct cursor *to, uint32_t size);
/* Accepts as many bytes as the peer has room for. If that is not all, it may take in news. */
size_t stream_send(struct stream *stream, struct cursor *from);
/* Posts all of the bytes as one write, or takes none. size must not be 0. */
bool stream_send_whole(struct stream *stream, const void *bytes, size_t size);
/* The same, but only if the last stream_send_whole found room for this send too. */
bool stream_send_planned(struct stream *stream, const void *bytes, size_t size);
/* As stream_send_whole, but a later stream_flush posts the bytes. */
bool stream_hold(struct stream *stream, const void *bytes, size_t size);
/* Puts bytes in the ring, where they must fit, whether or not the peer has room. */
void stream_queue(struct stream *stream, struct cursor *from, uint32_t size);
bool stream_writable(const struct stream *stream);

/* rx.c */

static inline size_t stream_unread(const struct stream *stream)
{
	return (size_t)(stream->rx.arrived - stream->rx.consumed);
}

/* Copies size unread bytes, from skip bytes in. */
void stream_peek(const struct stream *stream, struct cursor *to, size_t skip, size_t size);
/* Copies size unread bytes, unless they wrap. */
bool stream_peek_whole(const struct stream *stream, void *to, size_t size);
/* Returns whether it has posted anything, or tried to. */
bool stream_consume(struct stream *stream, size_t size);
/* Drops what is unread and whatever comes, so that a peer that writes is not held up. */
void stream_discard(struct stream *stream);
/* The most unread bytes that can be waited for. */
size_t stream_low_water_max(const struct stream *stream);

/* grow.c */

/* The size of ring that this side wants now, or 0. */
uint32_t stream_ring_wanted(const struct stream *stream, enum stream_side side);
/* Ends the owner's turn. With is_short, no ring is wanted until stream_resume_growth. */
void stream_end_growth(struct stream *stream, bool is_short);
void stream_resume_growth(struct stream *stream);
/* Whether either end's ring is too small for a stream of bytes to pass at a fair speed. */
bool stream_is_narrow(const struct stream *stream);

/* replace.c */

/* Goes on in a larger ring, which region names. The last one is in use while growth.old has it. */
void stream_replace_ring(struct stream *stream, enum stream_side side, struct ring ring,
			 struct link_region region);

/* iomap.c: mapping and placing return -EAGAIN when they must wait for the link. */

int stream_map(struct stream *stream, void *buffer, size_t size, bool writable, uint64_t offset);
int stream_unmap(struct stream *stream, void *buffer, size_t size);
ssize_t stream_place(struct stream *stream, struct cursor *from, uint64_t offset);
/* Places all of the bytes or none, without the send ring. size is from 1 to link.inline_size. */
bool stream_place_inline(struct stream *stream, const void *bytes, uint32_t size, uint64_t offset);
void stream_unmap_all(struct stream *stream);

#endif
