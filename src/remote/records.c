/* Writes our return record and what follows it, and takes the peer's records out of TCP. */
#include "core/os.h"
#include "remote/internal.h"

#include <endian.h>

#define HIDING_MARK (sizeof(struct note) + 1)

static void prepend(struct stash *stash, const void *bytes, size_t size)
{
	stash->start -= size;
	memcpy(stash->start, bytes, size);
}

/* Returns the offset of the first byte recalled. */
static uint64_t recall_unconsumed(struct remote *remote)
{
	uint32_t size = remote_unconsumed(remote);
	struct iovec part;
	struct cursor to;

	remote->owed.start -= size;
	to = cursor_over(&part, remote->owed.start, size);
	stream_recall(remote->stream, &to, size);
	return remote->sent - size;
}

void resend_begin(struct remote *remote, bool with_record)
{
	const struct flow *flow = remote->lane.flow;
	uint64_t offset = remote->tx == TX_LANE ? recall_unconsumed(remote) : 0;

	if (remote->tx == TX_TCP || remote->tx == TX_RESEND)
		return;
	/* A send would take the error of a reset, and a raw read would then get end of file. */
	if (remote->tx == TX_LANE && (flow_events(flow) & POLLERR)) {
		remote->owed.start = remote->owed.end;
	} else if (with_record && remote->tx != TX_HELD) {
		struct note record = wire_make_record(
			&remote->meeting.transcript, flow->accepted,
			flow->for_good ? RECORD_RETURN_FOR_GOOD : RECORD_RETURN, offset);

		prepend(&remote->owed, &record, sizeof(record));
	}
	remote->tx = TX_RESEND;
	remote->hold_until = NEVER;
	if (stash_size(&remote->owed)) {
		struct iovec part;
		struct cursor from =
			cursor_over(&part, remote->owed.start, stash_size(&remote->owed));
		ssize_t sent = flow_put_forcibly(remote->lane.flow, &from);

		remote->owed.start += MAX(sent, 0);
	}
}

void resend_feed(struct remote *remote)
{
	struct stash *owed = &remote->owed;
	struct iovec part;
	struct cursor from = cursor_over(&part, owed->start, stash_size(owed));
	ssize_t sent = from.left ? flow_put(remote->lane.flow, &from) : 0;

	if (sent == -EAGAIN)
		return;
	/* A closed peer has answered with a reset, and our send has taken its error. */
	if (sent == -EPIPE && !remote->lane.flow->error)
		remote->lane.flow->error = EPIPE;
	owed->start = sent < 0 ? owed->end : owed->start + sent;
	if (stash_size(owed))
		return;
	*owed = (struct stash){ remote->held, remote->held };
	flow_push(remote->lane.flow);
	remote->tx = TX_TCP;
}

void resend_shut_down(struct remote *remote, int64_t now)
{
	bool waits = remote->fin_by != NEVER && now < remote->fin_by &&
		     !(remote->tcp_events & FLOW_ENDED);

	if (remote->fin_due && remote->tx == TX_TCP && !waits) {
		remote->fin_due = false;
		remote->fin_by = NEVER;
		os_call(shutdown, remote->lane.flow->fd, SHUT_WR);
	}
	if (remote->shut_rd_due && remote->rx == RX_TCP) {
		remote->shut_rd_due = false;
		os_call(shutdown, remote->lane.flow->fd, SHUT_RD);
	}
}

/*
 * A low-water mark above the record's size keeps the kernel from waking a raw read for it. But a
 * thread of ours that is blocked in the kernel's recv depends on the record to wake it.
 */
void record_expect(struct remote *remote)
{
	remote->rx = RX_EXPECT;
	flow_set_mark(remote->lane.flow, remote->lane.waits.kernel_readers ? 1 : HIDING_MARK);
}

static bool is_hidden(const struct remote *remote)
{
	return remote->lane.flow->lanes_mark == HIDING_MARK;
}

bool record_is_imminent(const struct remote *remote)
{
	return is_hidden(remote) && remote->meeting.heard == FRAMES && !remote->meeting.heard_quit;
}

/* Without a link, nothing else would tell us of a record. Nor may the program's mark hide one. */
void record_follow_mark(struct remote *remote)
{
	if (remote->rx == RX_TCP)
		flow_set_mark(remote->lane.flow, 0);
	else if (is_hidden(remote) && (remote->rx != RX_EXPECT || remote->phase == PHASE_DOWN))
		flow_set_mark(remote->lane.flow, 1);
}

static enum tcp_head on_fragment(struct remote *remote, int64_t now)
{
	if (remote->fragment_until == NEVER)
		remote->fragment_until = now + FRAGMENT_SPAN;
	if (now < remote->fragment_until && !(remote->tcp_events & FLOW_ENDED))
		return HEAD_NOTHING;
	remote->fragment_until = NEVER;
	return HEAD_PAYLOAD;
}

static enum tcp_head kind_of(const struct remote *remote, const struct note *record)
{
	if (remote->rx == RX_EXPECT)
		return record->type == RECORD_MOVE ? HEAD_MOVE : HEAD_PAYLOAD;
	if (record->type != RECORD_RETURN && record->type != RECORD_RETURN_FOR_GOOD)
		return HEAD_PAYLOAD;
	return be64toh(record->number) <= remote->consumed ? HEAD_RETURN : HEAD_PAYLOAD;
}

/* Nothing here reads an empty queue, since that would take the socket's error from the program. */
enum tcp_head record_take(struct remote *remote, int64_t now)
{
	struct flow *flow = remote->lane.flow;
	bool may_have_bytes = (remote->tcp_events & POLLIN) || is_hidden(remote);
	size_t size = may_have_bytes ? MIN(flow_queued(flow), sizeof(struct note)) : 0;
	struct note record;
	enum tcp_head head;

	if (!size)
		return remote->tcp_events & FLOW_ENDED ? HEAD_END
		       : remote->tcp_events & POLLPRI  ? HEAD_PAYLOAD
						       : HEAD_NOTHING;
	if (!flow_peek(flow, &record, size) ||
	    !wire_is_record(&remote->meeting.transcript, !flow->accepted, &record, size))
		return HEAD_PAYLOAD;
	if (size < sizeof(record))
		return on_fragment(remote, now);
	remote->fragment_until = NEVER;
	head = kind_of(remote, &record);
	if (head == HEAD_PAYLOAD)
		return head;
	/*
	 * Leave the record in the socket until every thread blocked in recv has woken. Removing it
	 * sooner would leave them asleep with nothing to wake them.
	 */
	if (remote->lane.waits.kernel_readers)
		return HEAD_NOTHING;
	flow_drop(flow, sizeof(record));
	remote->tcp_at = be64toh(record.number);
	if (record.type == RECORD_RETURN_FOR_GOOD)
		flow_give_up(flow, REASON_PEER);
	return head;
}

bool overlap_drop(struct remote *remote)
{
	size_t queued = flow_queued(remote->lane.flow);
	size_t dropped = MIN(queued, remote->consumed - remote->tcp_at);
	bool ended = remote->tcp_events & FLOW_ENDED;
	bool hurried = remote->lane.requested == RETURN_HAND_OVER || remote->leave_by ||
		       remote_closed(remote);

	if (dropped)
		dropped = flow_drop(remote->lane.flow, dropped);
	remote->tcp_at += dropped;
	/* A resend that was cut short ends in a reset, which the kernel reports by itself. */
	if (remote->tcp_at < remote->consumed)
		return ended && queued == dropped && (hurried || !stash_size(&remote->kept));
	/* Bytes, or an end of stream, that the program has been told of must not vanish. */
	return hurried ||
	       (queued - dropped >= stash_size(&remote->kept) && (ended || !remote->peer_ended));
}
