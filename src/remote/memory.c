/* The memory of a lane over RDMA: its rings as they grow, and its bytes outside the link. */
#include "core/os.h"
#include "remote/internal.h"

#include <sys/mman.h>

/* Twice the most held, so moving them to the front copies no more than was sent meanwhile. */
#define HELD_ROOM (2 * (size_t)LANE_HOLD_MAX)
/* After this many checks in a row, the rings are not going to grow, and TCP would be faster. */
#define CRAMPED_CHECKS 20U

/* The mapping has room for a record and a resend, then for held bytes, and then for kept ones. */
static size_t front_size(uint32_t ring)
{
	return sizeof(struct note) + ring;
}

static size_t mapping_size(uint32_t ring)
{
	return front_size(ring) + HELD_ROOM + ring;
}

void stashes_free(struct remote *remote)
{
	if (remote->held)
		munmap(remote->held - front_size(remote->stash_ring),
		       mapping_size(remote->stash_ring));
}

/* The pages are touched only when a move, a return or a full ring needs them. */
bool stashes_fit(struct remote *remote, uint32_t ring)
{
	size_t owed = stash_size(&remote->owed);
	uint8_t *held;

	if (ring <= remote->stash_ring)
		return true;
	held = os_map(mapping_size(ring));
	if (!held)
		return false;
	madvise(held, mapping_size(ring), MADV_DONTFORK);
	held += front_size(ring);
	if (owed)
		memcpy(held, remote->owed.start, owed);
	stashes_free(remote);
	remote->held = held;
	remote->stash_ring = ring;
	remote->owed = (struct stash){ held, held + owed };
	remote->kept = (struct stash){ held + HELD_ROOM, held + HELD_ROOM };
	return true;
}

void stashes_hold(struct remote *remote, struct cursor *from, size_t size)
{
	struct stash *owed = &remote->owed;
	size_t before = stash_size(owed);

	if (!before || owed->end + size > remote->held + HELD_ROOM) {
		memmove(remote->held, owed->start, before);
		*owed = (struct stash){ remote->held, remote->held + before };
	}
	cursor_take(from, owed->end, size);
	owed->end += size;
}

/*
 * At a return, the peer resends up to a whole ring, and its socket may then pass to another program
 * at once. So our kernel must have room for the ring.
 */
static void fit_ring_to_kernel(struct remote *remote)
{
	uint32_t wanted = stream_ring_wanted(remote->stream, SIDE_RX);
	uint32_t room;

	if (wanted <= RING_USUAL)
		return;
	room = lane_check_fd(&remote->lane) ? flow_reserve_window(remote->lane.flow, wanted) : 0;
	if (room < wanted)
		remote->stream->growth.most[SIDE_RX] = round_down_pow2(MAX(room, RING_USUAL));
}

void remote_grow(struct remote *remote)
{
	struct stream *stream = remote->stream;

	if (remote->phase != PHASE_UP || !stream->growth.is_due)
		return;
	fit_ring_to_kernel(remote);
	if (!stashes_fit(remote, MAX(stream_ring_wanted(stream, SIDE_TX),
				     stream_ring_wanted(stream, SIDE_RX))))
		stream_end_growth(stream, true);
	remote->route->kind->grow(remote->route);
}

bool remote_is_cramped(struct remote *remote)
{
	remote->overflows = remote->has_overflowed && stream_is_narrow(remote->stream)
				    ? remote->overflows + 1
				    : 0;
	remote->has_overflowed = false;
	return remote->overflows >= CRAMPED_CHECKS;
}
