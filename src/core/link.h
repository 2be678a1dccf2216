/* What the stream engine needs from a link: ordered writes into the peer's memory. */
#ifndef SIDELANE_CORE_LINK_H
#define SIDELANE_CORE_LINK_H

#include "core/ring.h"

#include <stdbool.h>

/* The most writes in one post, and the most bytes in a table write. */
#define LINK_BATCH 8
#define LINK_COPY_MAX 24
#define LINK_POLL_BATCH 32
/* What a program or its settings can ask of each queue, and of inline writes. */
#define LINK_QUEUE_MIN 16U
#define LINK_QUEUE_MAX 8192U
#define LINK_INLINE_MAX 1024U

/* Memory that the other end may write. */
struct link_region {
	uint64_t addr;
	uint32_t key;
	uint32_t size;
};

enum {
	LINK_WORD = 1,	  /* deliver word to the peer once the bytes are in place */
	LINK_CONFIRM = 2, /* report this write's delivery, rather than some later one's */
	LINK_COPY = 4,	  /* the bytes are outside the send ring, and gone after the post */
};

struct link_write {
	struct ring_span from;
	uint64_t addr;
	uint32_t key;
	uint32_t word;
	uint32_t mark; /* becomes link.delivered once the write is known to have arrived */
	unsigned int flags;
};

/* A word from the peer, and how many bytes the write that carried it placed. */
struct link_message {
	uint32_t word;
	uint32_t size;
};

/* The owner's lock guards all of this. */
struct link {
	const struct link_ops *ops;
	struct ring tx;
	struct ring rx;
	struct link_region rx_region;
	uint8_t *table; /* a second area that the peer may write */
	struct link_region table_region;
	uint32_t depth;	      /* writes that may be in flight */
	uint32_t inline_size; /* the post copies a write of no more, from anywhere */
	uint32_t in_flight;
	uint32_t delivered;
	/*
	 * A word travels apart from its bytes, as on iWARP. A message's size is then only a copy of
	 * its word, and a word that finds no receive at the peer ends the link.
	 */
	bool has_bare_words;
	bool failed; /* set by poll, after the messages that came before the failure */
	int fd;	     /* readable once an armed link has news */
	/* Where the peer's next word will land, which holds 0 until then. NULL if only poll tells.
	 */
	const volatile uint32_t *next_arrival;
};

struct link_ops {
	/* Returns 0, unless the link has failed. */
	int (*post)(struct link *link, const struct link_write *writes, unsigned int count);
	/* As post, for one write with LINK_WORD alone, of size bytes to the start of a region. */
	int (*post_one)(struct link *link, const void *bytes, uint32_t size,
			const struct link_region *to, uint32_t word, uint32_t mark);
	/* Posts up to inline_size bytes from anywhere, with no word. A later poll shows a failure.
	 */
	void (*place)(struct link *link, const void *bytes, uint32_t size,
		      const struct link_region *to, uint32_t mark);
	/*
	 * Takes in up to LINK_POLL_BATCH pieces of news and returns how many. Of those, *count are
	 * messages, and the rest have changed the fields above.
	 */
	int (*poll)(struct link *link, struct link_message *messages, unsigned int *count);
	/* True if it was armed already; if not, poll once more before sleeping. */
	bool (*arm)(struct link *link);
	/* Clears fd. True if that disarmed the link. */
	bool (*wake)(struct link *link);
	/* Lets the peer write a program's buffer, until conceal. NULL and errno on failure. */
	void *(*expose)(struct link *link, void *buffer, uint32_t size, struct link_region *region);
	void (*conceal)(void *exposed);
};

/* True if it is certain that no message waits, since no peer sends a word of 0. */
static inline bool link_is_quiet(const struct link *link)
{
	return link->next_arrival && !*link->next_arrival;
}

/* The write that post_one makes. */
static inline struct link_write link_one_write(const void *bytes, uint32_t size,
					       const struct link_region *to, uint32_t word,
					       uint32_t mark)
{
	return (struct link_write){
		{ { (uint8_t *)bytes }, { size } }, to->addr, to->key, word, mark, LINK_WORD
	};
}

/* A post_one for a link that has no quicker way than its post. */
static inline int link_post_one_slowly(struct link *link, const void *bytes, uint32_t size,
				       const struct link_region *to, uint32_t word, uint32_t mark)
{
	struct link_write write = link_one_write(bytes, size, to, word, mark);

	return link->ops->post(link, &write, 1);
}

#endif
