/*
 * Lets two ends agree on the link where TCP resumes, so that they return without records. A program
 * may be in a raw read, which would take a record for data.
 */
#include "remote/internal.h"

static bool is_possible(const struct remote *remote)
{
	return remote->rx == RX_LANE && remote->stream->phase == STREAM_LIVE &&
	       remote->end != END_RESET && remote->peer_end != END_RESET;
}

static bool is_wanted(const struct remote *remote)
{
	if (!remote->stream->peer_leave && remote->peer_end >= END_CLOSE)
		return false;
	/* A peer that tired of waiting for our word has written its record. */
	return !flow_queued(remote->lane.flow) && !flow_wrote_unseen(remote->lane.flow);
}

/* An answer shows that our word has arrived, even before the link confirms it. */
static bool is_agreed(const struct remote *remote)
{
	const struct stream *stream = remote->stream;

	return remote->leave.is_said && stream->peer_leave &&
	       ((stream->peer_leave & LEAVE_ANSWERS) ||
		stream_has_delivered(stream, remote->leave.writes));
}

/*
 * The end that said "leave" first lets the other one stop the link. Stopping it now could lose the
 * acknowledgement of that end's answer, and that end would then write a record.
 */
static bool awaits_disconnect(const struct remote *remote)
{
	const struct flow *flow = remote->lane.flow;

	return (remote->stream->peer_leave & LEAVE_ANSWERS) && !flow_read_unseen(flow);
}

bool leave_is_pending(struct remote *remote, enum reason reason)
{
	struct leave *leave = &remote->leave;

	if (!is_possible(remote) || (!leave->reason && !is_wanted(remote)))
		return false;
	if (!leave->reason) {
		leave->reason = reason;
		if (!remote->lane.flow->for_good)
			flow_set_reason(remote->lane.flow, reason);
		remote->stall_at = remote->deadline = NEVER;
		leave->until =
			clock_now() + (remote->leave_by ? STALL_SPAN_WHEN_LEAVING : LAST_WORD_SPAN);
		/* The peer must not take the FIN of our death for the end of a resend. */
		remote_unsettle(remote);
	}
	if (!leave->is_said && stream_say_leave(remote->stream, remote->lane.flow->for_good)) {
		leave->is_said = true;
		leave->writes = remote->stream->tx.writes;
		leave->at = remote->consumed;
	}
	return (!is_agreed(remote) || awaits_disconnect(remote)) && clock_now() < leave->until;
}

static void resume_at_our_word(struct remote *remote)
{
	remote->rx = RX_OVERLAP;
	remote->tcp_at = remote->leave.at;
}

bool leave_conclude(struct remote *remote)
{
	struct leave *leave = &remote->leave;

	leave->is_heard = remote->stream->peer_leave;
	if (remote->stream->peer_leave & LEAVE_FOR_GOOD)
		flow_give_up(remote->lane.flow, REASON_PEER);
	if (remote->rx == RX_LANE && is_agreed(remote))
		resume_at_our_word(remote);
	return leave->saw_record || !leave->is_said || !leave->is_heard;
}

/* A peer that has heard our word may have gone on, although we do not know that it has. */
bool leave_follow_tcp(struct remote *remote, enum tcp_head head)
{
	bool is_heard =
		remote->phase == PHASE_UP ? remote->stream->peer_leave : remote->leave.is_heard;
	/* Without the peer's word, a reset or an early FIN may come from its death. */
	bool may_be_death =
		!is_heard && ((remote->tcp_events & POLLERR) || remote_unread_from_link(remote));

	if (!remote->leave.is_said || (head == HEAD_END && may_be_death))
		return false;
	resume_at_our_word(remote);
	return true;
}
