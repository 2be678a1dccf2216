/*
 * Gives up a link that has stopped delivering, without waiting for the device's own retries. Those
 * can take seconds and differ between cards, and a return to TCP is safe even if it is needless.
 */
#include "remote/internal.h"

/* The limit is this many times the longest silence that the link has lately recovered from. */
#define MARGIN 3
/* Each check with progress forgets this fraction of that silence. */
#define MEMORY_CHECKS 512

static uint64_t progress_of(const struct stream *stream)
{
	return stream->rx.arrived + stream->tx.acked +
	       (stream->tx.writes - stream->link->in_flight);
}

/* It needs enough checks as well as enough time, so a paused process does not blame the link. */
static bool is_overdue(const struct silence *silence, int64_t span)
{
	return silence->checks > OVERDUE_MIN / QUIET_CHECK &&
	       span > MAX(OVERDUE_MIN, MARGIN * silence->longest);
}

void silence_check(struct remote *remote, int64_t now)
{
	struct silence *silence = &remote->silence;
	struct stream *stream = remote->stream;

	if (!stream || stream->phase != STREAM_LIVE || now < silence->check_at)
		return;
	silence->check_at = now - now % QUIET_CHECK + QUIET_CHECK;
	if (!stream->link->in_flight || progress_of(stream) != silence->mark) {
		silence->longest -= silence->longest / MEMORY_CHECKS;
		if (silence->checks)
			silence->longest = MAX(silence->longest, clock_raw() - silence->since);
		silence->mark = progress_of(stream);
		silence->checks = 0;
		return;
	}
	if (!silence->checks++)
		silence->since = clock_raw();
	/* The further write asks for a completion, and makes the peer report a lost packet. */
	if (is_overdue(silence, clock_raw() - silence->since))
		remote->route->kind->stop(remote->route);
	else
		stream_confirm(stream);
}

/* A silence that has ended must be measured at once, or the idle time after it would count. */
int64_t silence_due(const struct remote *remote)
{
	const struct stream *stream = remote->stream;

	return stream && stream->phase == STREAM_LIVE &&
			       (stream->link->in_flight || remote->silence.checks)
		       ? MAX(remote->silence.check_at, 1)
		       : NEVER;
}
