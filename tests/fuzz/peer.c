/* Checks a stream's writes, and judges the messages that are delivered to it. */
#include "peer.h"

#include <stdlib.h>

#define RING_ADDRESS 0x100000
#define RING_KEY 7
#define INLINE_SIZE 64

static struct peer *peer_of(struct link *link)
{
	return container_of(link, struct peer, link);
}

static bool covers(uint64_t start, uint64_t length, uint64_t address, uint64_t size)
{
	return address >= start && address - start <= length && size <= length - (address - start);
}

static bool region_covers(struct link_region region, const struct link_write *write, uint32_t size)
{
	return write->key == region.key && covers(region.addr, region.size, write->addr, size);
}

static void count_heard(struct peer *peer)
{
	require(peer->heard != peer->limit_given);
	peer->heard++;
}

static void check_payload(struct peer *peer, const struct link_write *write, uint32_t size)
{
	const struct ring *ring = &peer->link.tx;

	require(size);
	for (int i = 0; i < 2 && write->from.size[i]; i++) {
		require(size <= INLINE_SIZE ||
			covers((uintptr_t)ring->base, ring->size, (uintptr_t)write->from.start[i],
			       write->from.size[i]));
		require(!memcmp(write->from.start[i], pattern_at(peer->received),
				write->from.size[i]));
		peer->received += write->from.size[i];
	}
}

static void check_data(struct peer *peer, const struct link_write *write, uint32_t size)
{
	struct link_region *target = &peer->targets[peer->targets_filled % STREAM_TARGETS];

	count_heard(peer);
	require(peer->targets_filled != peer->targets_given);
	require(write->addr == target->addr && region_covers(*target, write, size));
	require(peer->hello.lane_port ? write->word <= peer->sent : write->word == size);
	check_payload(peer, write, size);
	target->addr += size;
	target->size -= size;
	peer->targets_filled += !target->size;
}

static void check_placement(struct peer *peer, const struct link_write *write, uint32_t size)
{
	bool mapped = false;

	for (uint32_t i = 0; i < peer->iomap_count; i++)
		mapped |= region_covers(peer->iomaps[i].region, write, size);
	require(mapped);
	check_payload(peer, write, size);
}

static void check_entry(const struct peer *peer, const struct link_write *write, uint64_t offset)
{
	require(write->flags & LINK_COPY);
	require(write->key == peer->hello.table.key);
	require(write->addr == peer->hello.table.addr + offset);
}

static void check_grant(struct peer *peer, const struct link_write *write, uint32_t size)
{
	const struct link_region *ours = &peer->link.rx_region;
	struct link_region grant;

	require(size == sizeof(grant));
	check_entry(peer, write, peer->grants++ % peer->hello.table.size * sizeof(grant));
	memcpy(&grant, write->from.start[0], sizeof(grant));
	if (peer->hello.foreign_order)
		grant = wire_swap_region(grant);
	require(grant.key == ours->key && grant.addr == ours->addr + peer->granted % ours->size);
	require(grant.size && covers(ours->addr, ours->size, grant.addr, grant.size));
	peer->granted += grant.size;
}

static void check_message(struct peer *peer, const struct link_write *write, uint32_t size)
{
	uint32_t argument = write->word & WIRE_ARGUMENT_MASK;

	switch (write->word >> WIRE_OP_SHIFT) {
	case WIRE_DATA:
		check_data(peer, write, size);
		break;
	case WIRE_CREDIT:
		require((int16_t)(argument - peer->limit) >= 0);
		peer->limit = (uint16_t)argument;
		if (size)
			check_grant(peer, write, size);
		break;
	case WIRE_IOMAP:
		count_heard(peer);
		require(argument < peer->hello.iomaps && size == sizeof(struct wire_iomap));
		check_entry(peer, write,
			    peer->hello.table.size * sizeof(struct link_region) +
				    argument * sizeof(struct wire_iomap));
		break;
	case WIRE_ACK:
		require(peer->hello.lane_port && !size && argument <= peer->sent);
		break;
	case WIRE_BUDGET:
		require(peer->hello.grows && !size && argument);
		peer->budget = argument;
		break;
	default:
		require(write->word >> WIRE_OP_SHIFT == WIRE_CONTROL && !size);
	}
}

static int post(struct link *link, const struct link_write *writes, unsigned int count)
{
	struct peer *peer = peer_of(link);

	require(!peer->broke_rules && !link->failed);
	require(count && count <= LINK_BATCH && link->in_flight + count <= link->depth);
	for (const struct link_write *write = writes; write < writes + count; write++) {
		uint32_t size = write->from.size[0] + write->from.size[1];

		require(write->addr <= UINT64_MAX - size);
		if (write->flags & LINK_WORD)
			check_message(peer, write, size);
		else if (size)
			check_placement(peer, write, size);
		require(write->mark == peer->received);
		peer->marks[link->in_flight++] = write->mark;
	}
	return 0;
}

static bool wraps(struct link_region region)
{
	return region.addr + region.size < region.addr;
}

static bool may_ack(struct peer *peer, uint32_t argument)
{
	if (argument < peer->acked || argument > peer->received)
		return false;
	peer->acked = argument;
	return true;
}

static bool may_send(struct peer *peer, uint32_t argument, uint32_t size)
{
	uint32_t early;

	if (peer->said++ == peer->limit || peer->ended || size > peer->granted - peer->sent ||
	    !(peer->hello.lane_port ? may_ack(peer, argument) : argument == size))
		return false;
	early = (uint32_t)MIN(size, peer->old_until - MIN(peer->old_until, peer->sent));
	if (early)
		ring_write(&peer->old[SIDE_RX], peer->sent,
			   cursor_on(pattern_at(peer->sent), early), early);
	peer->sent += early;
	ring_write(&peer->link.rx, peer->sent, cursor_on(pattern_at(peer->sent), size - early),
		   size - early);
	peer->sent += size - early;
	return true;
}

static bool may_credit(struct peer *peer, uint16_t limit, uint32_t size)
{
	uint32_t slot = peer->targets_given % STREAM_TARGETS;
	struct link_region *target = &peer->targets[slot];
	uint16_t credits = (uint16_t)(limit - peer->heard);

	if (credits < (uint16_t)(peer->limit_given - peer->heard) || credits > peer->hello.credits)
		return false;
	peer->limit_given = limit;
	if (!size)
		return true;
	if (size != sizeof(*target) ||
	    peer->targets_given++ - peer->targets_filled == STREAM_TARGETS)
		return false;
	memcpy(target, peer->link.table + slot * sizeof(*target), sizeof(*target));
	return target->size && !wraps(*target);
}

static bool may_map(struct peer *peer, uint32_t slot, uint32_t size)
{
	if (peer->said++ == peer->limit || slot >= peer->iomap_count ||
	    size != sizeof(struct wire_iomap))
		return false;
	memcpy(&peer->iomaps[slot], peer->link.table + stream_table_size(slot), size);
	return !wraps(peer->iomaps[slot].region);
}

static bool may_say(struct peer *peer, struct link_message message)
{
	uint32_t argument = message.word & WIRE_ARGUMENT_MASK;

	switch (message.word >> WIRE_OP_SHIFT) {
	case WIRE_DATA:
		return may_send(peer, argument, message.size);
	case WIRE_ACK:
		return peer->hello.lane_port && may_ack(peer, argument);
	case WIRE_BUDGET:
		return peer->hello.grows && argument;
	case WIRE_CREDIT:
		return may_credit(peer, (uint16_t)argument, message.size);
	case WIRE_IOMAP:
		return may_map(peer, argument, message.size);
	case WIRE_CONTROL:
		peer->ended |= argument == WIRE_DISCONNECT || argument == WIRE_SHUTDOWN;
		return true;
	default:
		return false;
	}
}

static bool confirm(struct peer *peer)
{
	struct link *link = &peer->link;
	unsigned int count = MIN(peer->confirming, link->in_flight);

	peer->confirming = 0;
	if (!count)
		return false;
	link->delivered = peer->marks[count - 1];
	link->in_flight -= count;
	memmove(peer->marks, peer->marks + count, link->in_flight * sizeof(*peer->marks));
	return true;
}

static int poll_link(struct link *link, struct link_message *messages, unsigned int *count)
{
	struct peer *peer = peer_of(link);
	bool confirmed = confirm(peer);

	*count = MIN(peer->queued, LINK_POLL_BATCH);
	for (unsigned int i = 0; i < *count; i++) {
		messages[i] = peer->queue[i];
		peer->broke_rules = peer->broke_rules || !may_say(peer, messages[i]);
	}
	peer->queued -= *count;
	memmove(peer->queue, peer->queue + *count, peer->queued * sizeof(*peer->queue));
	link->failed = peer->failing && !peer->queued;
	return *count ? (int)*count : confirmed || link->failed;
}

static void *expose(struct link *link, void *buffer, uint32_t size, struct link_region *region)
{
	(void)link;
	*region = (struct link_region){ .size = size };
	return buffer;
}

static void conceal(void *exposed)
{
	require(exposed);
}

void peer_open(struct peer *peer, struct stream *stream, const struct hello *hello,
	       uint16_t credits, uint32_t depth, uint32_t iomaps)
{
	static const struct link_ops ops = { .post = post,
					     .post_one = link_post_one_slowly,
					     .poll = poll_link,
					     .expose = expose,
					     .conceal = conceal };
	static struct sidelane_stats stats;

	/* Separate blocks of the exact size, so that ASan sees a step outside any. */
	*peer = (struct peer){ .link = { .ops = &ops,
					 .tx = { malloc(PEER_RING), PEER_RING },
					 .rx = { malloc(PEER_RING), PEER_RING },
					 .rx_region = { RING_ADDRESS, RING_KEY, PEER_RING },
					 .table = calloc(1, stream_table_size(iomaps)),
					 .depth = depth,
					 .inline_size = INLINE_SIZE },
			       .hello = *hello,
			       .targets = { hello->buffer },
			       .targets_given = 1,
			       .iomap_count = iomaps,
			       .limit_given = hello->credits,
			       .granted = PEER_RING,
			       .grants = 1,
			       .limit = credits };
	stream_init(stream, &peer->link, credits, iomaps, &stats);
	stream_meet(stream, hello);
	stream->growth.most[SIDE_TX] = stream->growth.most[SIDE_RX] = PEER_RING_MAX;
}

void peer_grow(struct peer *peer, struct stream *stream, bool is_short)
{
	for (enum stream_side side = 0; side < SIDES && stream->growth.is_due; side++) {
		uint32_t size = is_short ? 0 : stream_ring_wanted(stream, side);

		if (!stream->growth.old[side].size) {
			free(peer->old[side].base);
			peer->old[side] = (struct ring){ 0 };
		}
		if (!size)
			continue;
		require(size <= PEER_RING_MAX && !peer->old[side].base);
		peer->old[side] = side == SIDE_TX ? peer->link.tx : peer->link.rx;
		require(size > peer->old[side].size);
		if (side == SIDE_RX)
			peer->old_until = peer->granted;
		stream_replace_ring(
			stream, side, (struct ring){ malloc(size), size },
			(struct link_region){ RING_ADDRESS + 2ULL * size, RING_KEY + size, size });
	}
	stream_end_growth(stream, is_short);
}

void peer_close(struct peer *peer, struct stream *stream)
{
	stream_unmap_all(stream);
	free(peer->link.tx.base);
	free(peer->link.rx.base);
	free(peer->link.table);
	free(peer->old[SIDE_TX].base);
	free(peer->old[SIDE_RX].base);
}

void peer_say(struct peer *peer, uint32_t word, uint32_t size)
{
	if (peer->queued < PEER_QUEUE)
		peer->queue[peer->queued++] = (struct link_message){ word, size };
}
