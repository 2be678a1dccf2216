/* Direct placement: buffers that we map for the peer, and writes into those that it maps. */
#include "stream/internal.h"

#include <byteswap.h>
#include <stdlib.h>

COLD bool iomap_on_entry(struct stream *stream, struct link_message message)
{
	struct stream_iomaps *iomaps = &stream->iomaps;
	uint32_t slot = message.word & WIRE_ARGUMENT_MASK;
	struct wire_iomap entry;

	if (slot >= iomaps->entries ||
	    (!stream->link->has_bare_words && message.size != sizeof(entry)))
		return false;
	memcpy(&entry, stream->link->table + stream_table_size(slot), sizeof(entry));
	if (entry.region.size && !wire_region_sound(entry.region))
		return false;
	if (!iomaps->theirs)
		iomaps->theirs = calloc(iomaps->entries, sizeof(entry));
	if (!iomaps->theirs) {
		stream_kill(stream, REASON_RESOURCES);
		return false;
	}
	iomaps->theirs[slot] = entry;
	iomaps->theirs_end = MAX(iomaps->theirs_end, slot + 1);
	return true;
}

/* Whether a write posted now would follow every byte sent so far, which another thread may hold. */
static bool can_post_in_order(struct stream *stream)
{
	if (stream_unposted(stream))
		stream_flush(stream);
	return stream_can_post(stream) && !stream_unposted(stream) &&
	       stream->link->in_flight < stream->link->depth;
}

static void announce(struct stream *stream, uint32_t slot, struct wire_iomap entry)
{
	uint64_t offset = wire_table_size(stream->peer.table.size, slot);
	struct batch batch;

	if (stream->peer.foreign_order)
		entry = (struct wire_iomap){ bswap_64(entry.offset),
					     wire_swap_region(entry.region) };
	batch.count = 0;
	memcpy(batch_add_entry(stream, &batch, wire_word(WIRE_IOMAP, slot), offset, sizeof(entry)),
	       &entry, sizeof(entry));
	stream->tx.messages++;
	stream_post(stream, &batch);
}

/*
 * Exposed maps lead the list, by slot. The lowest free slot is reused first, so that an rsocket
 * peer, which is not told of an unmap, has its stale entry overwritten.
 */
static struct stream_map **place_for(struct stream *stream, uint32_t *slot)
{
	struct stream_map **place = &stream->iomaps.ours;

	for (*slot = 0; *place && (*place)->exposed && (*place)->slot == *slot; (*slot)++)
		place = &(*place)->next;
	return place;
}

int stream_map(struct stream *stream, void *buffer, size_t size, bool writable, uint64_t offset)
{
	struct stream_map made = { .buffer = buffer, .size = size };
	struct stream_map **place = place_for(stream, &made.slot);
	struct wire_iomap entry = { .offset = offset };
	struct stream_map *map;

	if (writable && made.slot >= stream->peer.iomaps)
		return -ENOMEM;
	if (writable && (!can_post_in_order(stream) || !tx_has_credit(stream)))
		return -EAGAIN;
	map = malloc(sizeof(*map));
	if (!map)
		return -ENOMEM;
	if (writable) {
		made.exposed = stream->link->ops->expose(stream->link, buffer, (uint32_t)size,
							 &entry.region);
		if (!made.exposed) {
			int rc = last_error();

			free(map);
			return rc;
		}
		announce(stream, made.slot, entry);
	}
	while (!writable && *place)
		place = &(*place)->next;
	made.next = *place;
	*map = made;
	*place = map;
	return 0;
}

static void forget(struct stream *stream, struct stream_map **place)
{
	struct stream_map *map = *place;

	if (map->exposed)
		stream->link->ops->conceal(map->exposed);
	*place = map->next;
	free(map);
}

int stream_unmap(struct stream *stream, void *buffer, size_t size)
{
	struct stream_map **place = &stream->iomaps.ours;

	while (*place && ((*place)->buffer != buffer || (*place)->size != size))
		place = &(*place)->next;
	if (!*place)
		return -EINVAL;
	/*
	 * Telling the peer is a courtesy, which turns its mistake into an errno instead of a
	 * broken connection. rsocket would never give the message's credit back.
	 */
	if ((*place)->exposed && stream->peer.sidelane && stream_can_post(stream) &&
	    stream->link->in_flight < stream->link->depth && tx_has_credit(stream))
		announce(stream, (*place)->slot, (struct wire_iomap){ 0 });
	forget(stream, place);
	return 0;
}

void stream_unmap_all(struct stream *stream)
{
	while (stream->iomaps.ours)
		forget(stream, &stream->iomaps.ours);
	free(stream->iomaps.theirs);
	stream->iomaps = (struct stream_iomaps){ .entries = stream->iomaps.entries };
}

/* The peer's memory from offset to the end of its map; of size 0 if there is none. */
static struct link_region region_at(const struct stream_iomaps *iomaps, uint64_t offset)
{
	for (uint32_t slot = 0; slot < iomaps->theirs_end; slot++) {
		struct link_region region = iomaps->theirs[slot].region;
		uint64_t into = offset - iomaps->theirs[slot].offset;

		if (into < region.size)
			return (struct link_region){ region.addr + into, region.key,
						     region.size - (uint32_t)into };
	}
	return (struct link_region){ 0 };
}

/* The bytes pass through the send ring, since the caller may reuse its buffer at once. */
ssize_t stream_place(struct stream *stream, struct cursor *from, uint64_t offset)
{
	struct link_region target = region_at(&stream->iomaps, offset);
	uint32_t size = (uint32_t)MIN(from->left, MIN(target.size, tx_ring_room(stream)));
	struct batch batch;

	if (!target.size)
		return -EINVAL;
	if (!size || !can_post_in_order(stream))
		return -EAGAIN;
	stream_queue(stream, from, size);
	batch.count = 0;
	tx_add_bytes(stream, &batch, target, size, 0);
	stream_post(stream, &batch);
	return size;
}

bool stream_place_inline(struct stream *stream, const void *bytes, uint32_t size, uint64_t offset)
{
	struct link_region target = region_at(&stream->iomaps, offset);
	struct link *link = stream->link;

	if (size > target.size || !can_post_in_order(stream))
		return false;
	link->ops->place(link, bytes, size, &target, stream->tx.posted);
	stream->stats->bytes_sent += size;
	tx_count_post(stream, 1);
	return true;
}
