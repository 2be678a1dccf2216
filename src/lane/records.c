/* Writes our return record and what follows it, and takes the peer's records out of TCP. */
#include "core/os.h"
#include "lane/internal.h"

#include <endian.h>

static void prepend(struct stash *stash, const void *bytes, size_t size)
{
	stash->start -= size;
	memcpy(stash->start, bytes, size);
}

/* Returns the offset of the first byte recalled. */
static uint64_t recall_unconsumed(struct lane *lane)
{
	/* The handshake's frames may be unacknowledged too. */
	uint32_t size = (uint32_t)MIN(stream_unacked(lane->stream), lane->sent);
	struct iovec part;
	struct cursor to;

	lane->owed.start -= size;
	to = cursor_over(&part, lane->owed.start, size);
	stream_recall(lane->stream, &to, size);
	return lane->sent - size;
}

void resend_begin(struct lane *lane, bool with_record)
{
	const struct flow *flow = lane->flow;
	uint64_t offset = lane->tx == TX_LANE ? recall_unconsumed(lane) : 0;

	if (lane->tx == TX_TCP || lane->tx == TX_RESEND)
		return;
	if (with_record && lane->tx != TX_HELD) {
		struct note record = wire_make_record(
			&lane->meeting.transcript, flow->accepted,
			flow->for_good ? RECORD_RETURN_FOR_GOOD : RECORD_RETURN, offset);

		prepend(&lane->owed, &record, sizeof(record));
	}
	lane->tx = TX_RESEND;
	lane->hold_until = NEVER;
	if (stash_size(&lane->owed)) {
		ssize_t sent =
			flow_put_forcibly(lane->flow, lane->owed.start, stash_size(&lane->owed));

		lane->owed.start += MAX(sent, 0);
	}
}

void resend_feed(struct lane *lane)
{
	struct stash *owed = &lane->owed;
	ssize_t sent = stash_size(owed) ? flow_put(lane->flow, owed->start, stash_size(owed)) : 0;

	if (sent == -EAGAIN)
		return;
	/* A closed peer has answered these bytes with a reset, and our send has taken its error. */
	if (sent == -EPIPE && lane->peer_end == END_CLOSE && !lane->flow->error)
		lane->flow->error = EPIPE;
	owed->start = sent < 0 ? owed->end : owed->start + sent;
	if (stash_size(owed))
		return;
	*owed = (struct stash){ lane_memory(lane)->held, lane_memory(lane)->held };
	flow_push(lane->flow);
	lane->tx = TX_TCP;
}

void resend_shut_down(struct lane *lane, int64_t now)
{
	bool waits =
		lane->fin_by != NEVER && now < lane->fin_by && !(lane->tcp_events & FLOW_ENDED);

	if (lane->fin_due && lane->tx == TX_TCP && !waits) {
		lane->fin_due = false;
		lane->fin_by = NEVER;
		os_call(shutdown, lane->flow->fd, SHUT_WR);
	}
	if (lane->shut_rd_due && lane->rx == RX_TCP) {
		lane->shut_rd_due = false;
		os_call(shutdown, lane->flow->fd, SHUT_RD);
	}
}

static enum tcp_head on_fragment(struct lane *lane, int64_t now)
{
	if (lane->fragment_until == NEVER)
		lane->fragment_until = now + FRAGMENT_SPAN;
	if (now < lane->fragment_until && !(lane->tcp_events & FLOW_ENDED))
		return HEAD_NOTHING;
	lane->fragment_until = NEVER;
	return HEAD_PAYLOAD;
}

static enum tcp_head kind_of(const struct lane *lane, const struct note *record)
{
	if (lane->rx == RX_EXPECT)
		return record->type == RECORD_MOVE ? HEAD_MOVE : HEAD_PAYLOAD;
	if (record->type != RECORD_RETURN && record->type != RECORD_RETURN_FOR_GOOD)
		return HEAD_PAYLOAD;
	return be64toh(record->number) <= lane->consumed ? HEAD_RETURN : HEAD_PAYLOAD;
}

/* Nothing here reads an empty queue, since that would take the socket's error from the program. */
enum tcp_head record_take(struct lane *lane, int64_t now)
{
	struct flow *flow = lane->flow;
	size_t size = lane->tcp_events & POLLIN ? MIN(flow_queued(flow), sizeof(struct note)) : 0;
	struct note record;
	enum tcp_head head;

	if (!size)
		return lane->tcp_events & FLOW_ENDED ? HEAD_END
		       : lane->tcp_events & POLLPRI  ? HEAD_PAYLOAD
						     : HEAD_NOTHING;
	if (!flow_peek(flow, &record, size) ||
	    !wire_is_record(&lane->meeting.transcript, !flow->accepted, &record, size))
		return HEAD_PAYLOAD;
	if (size < sizeof(record))
		return on_fragment(lane, now);
	lane->fragment_until = NEVER;
	head = kind_of(lane, &record);
	if (head == HEAD_PAYLOAD)
		return head;
	/*
	 * Leave the record in the socket until every thread blocked in recv has woken. Removing it
	 * sooner would leave them asleep with nothing to wake them.
	 */
	if (lane->waits.kernel_readers)
		return HEAD_NOTHING;
	flow_drop(flow, sizeof(record));
	lane->tcp_at = be64toh(record.number);
	if (record.type == RECORD_RETURN_FOR_GOOD)
		flow_give_up(flow, REASON_PEER);
	return head;
}

bool overlap_drop(struct lane *lane)
{
	size_t queued = flow_queued(lane->flow);
	size_t dropped = MIN(queued, lane->consumed - lane->tcp_at);
	bool ended = lane->tcp_events & FLOW_ENDED;
	bool hurried = lane->requested == RETURN_HAND_OVER || lane->leave_by || lane_closed(lane);

	if (dropped)
		dropped = flow_drop(lane->flow, dropped);
	lane->tcp_at += dropped;
	/* A resend that was cut short ends in a reset, which the kernel reports by itself. */
	if (lane->tcp_at < lane->consumed)
		return ended && queued == dropped && (hurried || !stash_size(&lane->kept));
	/* Bytes, or an end of stream, that the program has been told of must not vanish. */
	return hurried ||
	       (queued - dropped >= stash_size(&lane->kept) && (ended || !lane->peer_ended));
}
