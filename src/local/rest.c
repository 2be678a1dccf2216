/* Passes on what is left of a lane whose peer has died, to the other holders of either socket. */
#include "local/internal.h"

/* A dying process closes its sockets just after its death shows. If not, another holds them. */
static uint32_t await_end(const struct local *local)
{
	struct naps naps = { .deadline = local->peer_died_at + ENDING_WAIT };
	uint32_t events;

	while (!(events = flow_events(local->lane.flow) & FLOW_ENDED) && os_nap(&naps))
		continue;
	return events;
}

/* A socket that is shut down both ways may have a live peer, and bytes for it. */
static void await_transmission(const struct flow *flow)
{
	struct naps naps = { .deadline = clock_now() + ENDING_WAIT };

	while (flow_unsent(flow) && flow_state(flow) != TCP_CLOSE && os_nap(&naps))
		continue;
}

bool rest_put_back(struct local *local)
{
	struct flow *flow = local->lane.flow;
	bool is_kept = local_kept(local) || local_shows_ending(local);
	uint32_t events = (is_kept || flow->error) && local->tx == OUT_DONE ? await_end(local) : 0;
	size_t queued = events ? flow_queued(flow) : 0;
	bool was_closed = local->translates && !(local->ending & ENDED_RESET);
	int error = local->latched ? ECONNRESET : flow->error;
	struct rest rest = { .bytes = local->kept.bytes + local->kept.start,
			     .size = local_kept(local),
			     .is_shut_down = local->ending & ENDED_WRITES };

	if (!events || (is_kept && queued != local_tcp_left(local)))
		return false;
	if (!error && !local_shows_ending(local) && (events & POLLERR))
		error = ECONNRESET;
	await_transmission(flow);
	local_hold(local, HOLD_BYTES);
	rest.resets = !was_closed && (error || (events & POLLHUP));
	rest.error = error;
	return flow_put_back(flow, &rest);
}

/* By then a socket that only the peer held has closed, and needs no sign. */
int64_t rest_sign_due(const struct local *local)
{
	bool has_all = local->tx == OUT_DONE && local->rx >= IN_KEPT &&
		       (!reader_unread(&local->in) || (local->peer_state & SLOT_DONE));

	return local->sign && local->peer_is_dead && has_all ? local->peer_died_at + ENDING_WAIT
							     : NEVER;
}

void rest_sign_if_due(struct local *local)
{
	int64_t due = rest_sign_due(local);

	if (due == NEVER || (clock_now() < due && !local_must_leave(local)))
		return;
	if (flow_state(local->lane.flow) != TCP_CLOSE)
		directory_put_sign(local->sign);
	local->sign = 0;
}
