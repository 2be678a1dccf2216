/* Drives a stream: hands each message to its half, and ends it. */
#include "stream/internal.h"

uint32_t stream_table_size(uint32_t iomaps)
{
	return (uint32_t)wire_table_size(STREAM_TARGETS, iomaps);
}

void stream_init(struct stream *stream, struct link *link, uint16_t credits, uint32_t iomaps,
		 struct sidelane_stats *stats)
{
	/* The hello grants the whole ring, so that a short connection needs no further grant. */
	*stream = (struct stream){
		.link = link,
		.tx = { .budget = link->tx.size, .budget_max = UINT32_MAX },
		.rx = { .granted = link->rx.size,
			.grant_from = link->rx.size / 4,
			.ack_from = UINT64_MAX,
			.grant_ends = { link->rx.size },
			.grants_made = 1,
			.peer_slot = 1,
			.credits = credits,
			.limit = credits },
		.iomaps.entries = iomaps,
		.stats = stats,
	};
}

struct hello stream_hello(const struct stream *stream)
{
	const struct link *link = stream->link;

	return (struct hello){
		.grows = true,
		.credits = stream->rx.credits,
		.iomaps = stream->iomaps.entries,
		.table = { link->table_region.addr, link->table_region.key, STREAM_TARGETS },
		.buffer = link->rx_region,
		.tx_ring = link->tx.size,
	};
}

void stream_meet(struct stream *stream, const struct hello *peer)
{
	stream->peer = *peer;
	stream->lane = peer->lane_port;
	if (stream->lane)
		rx_plan_ack(stream);
	stream->tx.targets[0] = peer->buffer;
	stream->tx.targets_taken = 1;
	stream->tx.window = peer->buffer.size;
	stream->tx.limit = peer->credits;
	stream->tx.writable = stream_writable(stream);
}

void stream_release(struct stream *stream)
{
	if (stream->phase != STREAM_HELD)
		return;
	stream->phase = STREAM_LIVE;
	stream->edges |= POLLOUT;
	stream_flush(stream);
}

/* The link stays usable, since a peer that has closed still wants our acknowledgements. */
static void on_lane_control(struct stream *stream, uint32_t argument)
{
	if (argument == WIRE_DISCONNECT || argument == WIRE_SHUTDOWN)
		stream->peer_end = END_SHUTDOWN;
	if (argument == WIRE_DISCONNECT || argument == WIRE_RESET)
		stream->peer_left = argument == WIRE_RESET ? END_RESET : END_CLOSE;
	stream->peer_up |= argument == WIRE_UP;
	if (argument == WIRE_QUIET)
		stream->rx.quiet_at = stream->rx.arrived;
	if ((argument & ~(LEAVE_FOR_GOOD | LEAVE_ANSWERS)) == WIRE_LEAVE)
		stream->peer_leave = argument;
	rx_plan_ack(stream);
	if (argument < WIRE_QUIET &&
	    (stream->peer_end != END_OPEN || stream->peer_left != END_OPEN))
		stream->edges |= EDGES_ALL;
}

/* Other arguments are left for later versions to use. */
static void on_control(struct stream *stream, uint32_t argument)
{
	if (argument != WIRE_DISCONNECT && argument != WIRE_SHUTDOWN)
		return;
	stream->peer_end =
		MAX(stream->peer_end, argument == WIRE_SHUTDOWN ? END_SHUTDOWN : END_CLOSE);
	stream->edges |= EDGES_ALL;
}

static bool on_budget(struct stream *stream, uint32_t bytes)
{
	stream->peer.tx_ring = bytes;
	stream->growth.is_pending = true;
	if (stream->lane)
		rx_plan_ack(stream);
	return bytes;
}

APART static bool on_other_message(struct stream *stream, struct link_message message)
{
	stream->tx.planned_bytes = 0;
	switch (message.word >> WIRE_OP_SHIFT) {
	case WIRE_ACK:
		return stream->lane && tx_on_ack(stream, message.word);
	case WIRE_BUDGET:
		return stream->peer.grows && on_budget(stream, message.word & WIRE_ARGUMENT_MASK);
	case WIRE_CREDIT:
		return tx_on_credit(stream, message);
	case WIRE_IOMAP:
		return rx_count_message(stream) && iomap_on_entry(stream, message);
	case WIRE_CONTROL:
		(stream->lane ? on_lane_control : on_control)(stream,
							      message.word & WIRE_ARGUMENT_MASK);
		return true;
	default:
		return false;
	}
}

static void take_messages(struct stream *stream, const struct link_message *messages,
			  unsigned int count)
{
	uint64_t arrived = stream->rx.arrived;

	stream->heard = true;
	/* A peer that can send can receive. */
	if (stream->phase == STREAM_HELD)
		stream->phase = STREAM_LIVE;
	for (const struct link_message *next = messages; next < messages + count; next++) {
		if (next->word >> WIRE_OP_SHIFT == WIRE_DATA
			    ? !rx_count_message(stream) || !rx_on_data(stream, *next)
			    : !on_other_message(stream, *next)) {
			stream_kill(stream, REASON_PROTOCOL);
			break;
		}
	}
	if (stream->rx.arrived != arrived)
		rx_end_arrivals(stream, stream->rx.arrived - arrived);
}

/* Enough for all that can be queued at once, yet a bound on a peer that floods us with words. */
static uint32_t rounds_max(const struct stream *stream)
{
	return 4 + (stream->rx.credits + stream->link->depth) / LINK_POLL_BATCH;
}

/* Goes on from a poll that found got pieces of news, of which count are messages. */
APART static void progress_fully(struct stream *stream, struct link_message *messages,
				 unsigned int count, int got)
{
	struct link *link = stream->link;

	for (uint32_t rounds = 1;; rounds++) {
		unsigned int taken = rx_take_planned(stream, messages, count);

		stream->unfetched = got == LINK_POLL_BATCH;
		if (taken < count) {
			take_messages(stream, messages + taken, count - taken);
			rx_plan_arrivals(stream);
		}
		if (!stream->unfetched || rounds == rounds_max(stream))
			break;
		got = link->ops->poll(link, messages, &count);
	}
	if (link->failed)
		stream_kill(stream, REASON_LINK);
	if (stream->stalled || rx_update_due(stream))
		stream_flush(stream);
	if (!stream->tx.writable)
		tx_note_edge(stream);
	if (stream->growth.is_pending)
		growth_review(stream);
	rx_plan_arrivals(stream);
}

enum stream_news stream_progress(struct stream *stream)
{
	struct link_message messages[LINK_POLL_BATCH];
	struct link *link = stream->link;
	unsigned int count;
	int got;

	if (stream->phase == STREAM_DEAD)
		return NEWS_NONE;
	got = link->ops->poll(link, messages, &count);
	stream->unfetched = false;
	if (got == 1 && count && !link->failed && !stream->stalled && stream->tx.writable &&
	    !stream->growth.is_pending && rx_take_planned(stream, messages, 1))
		return NEWS_BYTES;
	if (!got)
		return NEWS_NONE;
	progress_fully(stream, messages, count, got);
	return NEWS_ANY;
}

size_t stream_send(struct stream *stream, struct cursor *from)
{
	size_t sent = tx_send(stream, from);

	/* A soft device may have delivered all of the bytes during the post, so look first. */
	if (from->left && growth_note_shortage(stream, from->left)) {
		stream_progress(stream);
		growth_judge_wire(stream);
	}
	return sent;
}

bool stream_arm(struct stream *stream)
{
	/* Its queue is no longer emptied, and some devices would signal that at once. */
	if (stream->phase == STREAM_DEAD)
		return true;
	/* Completions that came before arming raise no event, so none may be left unfetched. */
	return stream->link->ops->arm(stream->link) && !stream->unfetched;
}

/* Makes the next flush acknowledge all that has been consumed. Only a lane has acknowledgements. */
static void hasten_ack(struct stream *stream)
{
	if (stream->lane && stream->rx.consumed != stream->rx.acked)
		stream->rx.ack_from = stream->rx.consumed;
}

void stream_end(struct stream *stream, enum stream_end end)
{
	if (end <= stream->end || stream->end_sent >= END_CLOSE)
		return;
	stream->end = end;
	hasten_ack(stream);
	stream->edges |= EDGES_ALL;
	stream_flush(stream);
}

static bool post_empty(struct stream *stream, unsigned int flags, uint32_t word)
{
	struct batch batch;

	batch.count = 0;
	if (!batch_has_room(stream, &batch))
		return false;
	batch_add(stream, &batch, flags, word);
	stream_post(stream, &batch);
	return true;
}

static bool post_nothing(struct stream *stream, unsigned int flags, uint32_t word)
{
	return stream_can_post(stream) && post_empty(stream, flags, word);
}

void stream_probe(struct stream *stream)
{
	post_nothing(stream, 0, 0);
}

void stream_greet(struct stream *stream)
{
	post_nothing(stream, LINK_WORD, wire_word(WIRE_CREDIT, stream->rx.limit));
}

void stream_confirm(struct stream *stream)
{
	post_nothing(stream, LINK_CONFIRM, 0);
}

void stream_set_budget(struct stream *stream, uint32_t bytes)
{
	stream->tx.budget_max = bytes;
	tx_fit_budget(stream);
	stream_flush(stream);
}

void stream_say_up(struct stream *stream)
{
	post_nothing(stream, LINK_WORD, wire_word(WIRE_CONTROL, WIRE_UP));
}

static bool acknowledge_all(struct stream *stream)
{
	hasten_ack(stream);
	stream_flush(stream);
	return stream->rx.consumed == stream->rx.acked;
}

bool stream_say_quiet(struct stream *stream)
{
	return acknowledge_all(stream) && !stream->stalled &&
	       post_nothing(stream, LINK_WORD | LINK_CONFIRM, wire_word(WIRE_CONTROL, WIRE_QUIET));
}

bool stream_say_leave(struct stream *stream, bool for_good)
{
	uint32_t flags = (for_good ? LEAVE_FOR_GOOD : 0) | (stream->peer_leave ? LEAVE_ANSWERS : 0);

	return acknowledge_all(stream) && stream->phase == STREAM_LIVE &&
	       post_empty(stream, LINK_WORD | LINK_CONFIRM,
			  wire_word(WIRE_CONTROL, WIRE_LEAVE | flags));
}

bool stream_has_backlog(const struct stream *stream)
{
	if (stream->phase == STREAM_DEAD || stream->peer_end >= END_CLOSE)
		return false;
	return stream->unfetched || stream->stalled;
}

bool stream_finished(const struct stream *stream)
{
	return stream->phase == STREAM_DEAD || stream->peer_end >= END_CLOSE ||
	       (stream->end_sent >= END_CLOSE && !stream->link->in_flight);
}
