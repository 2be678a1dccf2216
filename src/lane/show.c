/* Tells the operator where a connection is and why: in the log, on the board and by probes. */
#include "core/board.h"
#include "core/os.h"
#include "core/probe.h"
#include "core/sandbox.h"
#include "core/self.h"
#include "lane/flow.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#define LOG_TEXT_MAX 256
/* At the level info, a program logs this many moves, and this many connections for each reason. */
#define LINES_OF_A_KIND 20U
/* It then logs the total whenever that has grown to this, or to a power of ten times this. */
#define FIRST_TOTAL 100U

static void log_total(enum reason reason, uint64_t total)
{
	log_line(LOG_LEVEL_INFO, "total: %s %llu", board_name_of_total(reason),
		 (unsigned long long)total);
}

/* The log goes by the whole program's totals, since a server may fork for each connection. */
static uint64_t total_of(enum reason reason)
{
	return usage->tcp[reason].times;
}

void flow_count(enum reason reason)
{
	uint64_t before = total_of(reason);
	uint64_t step = FIRST_TOTAL;

	usage_count_reason(reason);
	while (step <= before && step <= UINT64_MAX / 10)
		step *= 10;
	if (total_of(reason) >= step)
		log_total(reason, step);
}

/* A forked process that has served only a few connections leaves the totals to the others. */
void flow_log_totals(void)
{
	uint64_t own = 0;

	for (enum reason reason = REASON_NONE; reason < REASON_COUNT; reason++)
		own += usage_own.tcp[reason].times;
	if (self_forks && own <= LINES_OF_A_KIND)
		return;
	for (enum reason reason = REASON_NONE; reason < REASON_COUNT; reason++)
		if (total_of(reason))
			log_total(reason, total_of(reason));
}

void flow_learn_addresses(struct flow *flow)
{
	if (!flow->local.sa.sa_family)
		flow->local = addr_of_socket(flow->fd, false);
	if (!flow->remote.sa.sa_family)
		flow->remote = addr_of_socket(flow->fd, true);
}

void flow_log(struct flow *flow, enum log_level level, const char *format, ...)
{
	char local[ADDR_TEXT_MAX];
	char remote[ADDR_TEXT_MAX];
	char text[LOG_TEXT_MAX];
	va_list arguments;

	if (!log_wants(level))
		return;
	flow_learn_addresses(flow);
	addr_text(&flow->local, local);
	addr_text(&flow->remote, remote);
	va_start(arguments, format);
	vsnprintf(text, sizeof(text), format, arguments);
	va_end(arguments);
	log_line(level, "%s -> %s: %s", local, remote, text);
}

/* A connection with no entry is taken to be short, so such a one costs no system call. */
static void take_entry(struct flow *flow)
{
	struct stat status;

	if (flow->reason == REASON_SHORT || flow->reason == REASON_CLOSED ||
	    (flow->reason == REASON_EXEC && !flow->is_held_back) ||
	    (flow->reason == REASON_SECCOMP && !board) || self_restricted ||
	    !sandbox_is_known_to_allow() || !self_is_owner() || fstat(flow->fd, &status))
		return;
	flow_learn_addresses(flow);
	flow->entry = board_take(status.st_ino, &flow->local, &flow->remote);
}

void flow_show(struct flow *flow)
{
	bool on_lane = flow->moves > flow->returns;

	if (!flow->entry)
		take_entry(flow);
	if (!flow->entry)
		return;
	strncpy(flow->entry->cause, reason_name(flow->reason), BOARD_WORD - 1);
	strncpy(flow->entry->detail, flow->detail ? flow->detail : "", BOARD_DETAIL - 1);
	flow->entry->carrier = on_lane ? flow->carrier : SIDELANE_TCP;
	flow->entry->moves = flow->moves;
}

/* Counts one more of a kind, and returns the level at which to log it. */
static enum log_level count(enum reason reason)
{
	bool is_early = total_of(reason) < LINES_OF_A_KIND;

	flow_count(reason);
	return is_early ? LOG_LEVEL_INFO : LOG_LEVEL_DEBUG;
}

void flow_report_move(struct flow *flow)
{
	const char *carrier = flow->carrier == SIDELANE_SHM ? "shm" : "rdma";
	enum log_level level = count(REASON_NONE);

	flow_show(flow);
	PROBE(move, flow->fd, carrier);
	flow_log(flow, level, "on a lane (%s)", carrier);
}

static void tell(struct flow *flow)
{
	enum reason reason = flow->reason;
	bool is_fault =
		reason == REASON_PROOF || reason == REASON_KEY || reason == REASON_LINK_ENDED;
	enum log_level level = count(reason);

	if (is_fault)
		PROBE(error, flow->fd, reason_name(reason));
	PROBE(tcp, flow->fd, reason_name(reason));
	flow_log(flow, is_fault ? LOG_LEVEL_ERROR : level, "on TCP (%s): %s%s%s",
		 reason_name(reason), reason_text(reason), flow->detail ? ": " : "",
		 flow->detail ? flow->detail : "");
}

/* These are how every connection ends, and so are neither counted nor logged as reasons. */
static bool is_ending(enum reason reason)
{
	return reason == REASON_CLOSED || reason == REASON_HALF_CLOSED;
}

bool flow_set_reason(struct flow *flow, enum reason given)
{
	bool is_explained = given == flow->insight.given;
	enum reason shown = is_explained ? flow->insight.shown : given;
	bool is_new = shown != flow->reason;

	/* A search that is cut short has kept the connection on TCP for all of its life. */
	if (flow->reason == REASON_SEEKING && is_ending(shown))
		tell(flow);
	flow->reason = shown;
	flow->detail = is_explained ? flow->insight.detail : NULL;
	flow->is_held_back &= !is_new;
	return is_new;
}

void flow_report(struct flow *flow)
{
	flow_show(flow);
	if (is_ending(flow->reason))
		flow_log(flow, LOG_LEVEL_DEBUG, "%s", reason_name(flow->reason));
	else
		tell(flow);
}
