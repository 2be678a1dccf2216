/*
 * One direction of a lane: a run of bytes that starts in the sender's slot and goes on in a chain
 * of chunks. Each end keeps its own position here, so that the other cannot lead it astray.
 */
#ifndef SIDELANE_SHM_PIPE_H
#define SIDELANE_SHM_PIPE_H

#include "core/cursor.h"
#include "shm/arena.h"

struct writer {
	struct arena *arena;
	struct slot *slot;
	uint64_t written;
	uint64_t consumed; /* as last seen */
	uint64_t base;	   /* the count at the slot's first byte */
	uint64_t end;	   /* of the last block: the slot, or else the tail */
	uint64_t claimed;  /* end, when writer_claim_block last ran */
	uint8_t *next;	   /* the place of the byte at written, unless that is end */
	uint32_t chunks;   /* in the chain from head to tail */
	uint32_t head;
	uint32_t tail;
	bool sealed;
	bool spoiled; /* the peer has broken a rule */
};

/* A place in the peer's run. */
struct place {
	uint64_t count;
	uint64_t base;
	uint64_t end;	/* of the block that holds the byte before count */
	uint32_t chunk; /* that block, or NO_CHUNK for the slot */
};

struct reader {
	const struct arena *arena;
	struct slot *slot;
	struct place at;
	uint64_t arrived;
	const uint8_t *next; /* where the next byte will probably be */
	bool sealed;
	bool spoiled;
};

void writer_open(struct writer *writer, struct arena *arena, struct slot *slot);
/* Sends size bytes, up to PIPE_BURST, or none. Returns 0, -EPIPE if it is sealed, or -ENOMEM. */
int writer_put(struct writer *writer, struct cursor *from, size_t size);
/* A large send is shown this much at a time, so that the two ends' copies overlap. With less, the
 * reader follows so closely that it takes cache lines from under the writer. */
#define PIPE_BURST KIB(128)
/* The same for bytes that fit writer_block_room. */
int writer_put_in_block(struct writer *writer, const void *bytes, size_t size);
/* Takes the rest of the last block out of the reader's cache, for the small sends to come. */
void writer_claim_block(struct writer *writer);
/* Learns what the peer has consumed, and frees the chunks that held it. */
void writer_reclaim(struct writer *writer);
/* Seals and freezes the direction, after which written and consumed are final. */
void writer_freeze(struct writer *writer);
/* Describes bytes from the count from, which is not consumed. Returns how many parts it filled. */
size_t writer_describe(const struct writer *writer, uint64_t from, struct iovec *parts,
		       size_t room);
/* Frees every chunk. The direction must be frozen. */
void writer_close(struct writer *writer);
/* Leaves what is unconsumed for the peer to read. The direction must be sealed. */
void writer_abandon(struct writer *writer);

void reader_open(struct reader *reader, const struct arena *arena, struct slot *slot);
/* Updates arrived and sealed. */
void reader_look(struct reader *reader);
/*
 * Takes size bytes that have arrived, with the MSG_PEEK and MSG_TRUNC of flags. Returns false, and
 * takes none, if the direction is frozen or spoiled.
 */
bool reader_take(struct reader *reader, struct cursor *to, size_t size, int flags);
/* Copies the last size bytes, frozen or not. Only a sender that is dead leaves them in place. */
bool reader_salvage(struct reader *reader, struct cursor *to, size_t size);

static inline void pipe_seal(struct slot *slot)
{
	atomic_fetch_or(&slot->written, SEALED);
}

static inline void pipe_freeze(struct slot *slot)
{
	atomic_fetch_or(&slot->consumed, FROZEN);
}

static inline bool pipe_is_frozen(const struct slot *slot)
{
	return atomic_load(&slot->consumed) & FROZEN;
}

static inline size_t writer_block_room(const struct writer *writer)
{
	return writer->sealed ? 0 : writer->end - writer->written;
}

static inline size_t writer_unconsumed(const struct writer *writer)
{
	return writer->written - writer->consumed;
}

static inline size_t reader_unread(const struct reader *reader)
{
	return reader->arrived - reader->at.count;
}

#endif
