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

#define LOG_TEXT_MAX 160

_Static_assert(REASON_COUNT <= BOARD_TOTALS, "each reason has a total on the board");

/* How often each reason came, until there is a board to count on. REASON_NONE counts moves. */
static PER_PROCESS _Atomic uint64_t counts[REASON_COUNT];
static PER_PROCESS atomic_bool counts_on_board;

void flow_count(enum reason reason)
{
	atomic_fetch_add_explicit(counts_on_board ? &board->totals[reason].count : &counts[reason],
				  1, memory_order_relaxed);
	usage_count_reason(reason);
}

static const char *name_of_total(enum reason reason)
{
	return reason == REASON_NONE ? "moved" : reason_name(reason);
}

/* Runs for every new entry, so that it also moves a count that raced with its first run. */
static void move_counts_to_board(void)
{
	bool first = !atomic_exchange(&counts_on_board, true);

	for (enum reason reason = REASON_NONE; reason < REASON_COUNT; reason++) {
		if (first)
			strncpy(board->totals[reason].cause, name_of_total(reason), BOARD_WORD - 1);
		if (counts[reason])
			board->totals[reason].count += atomic_exchange(&counts[reason], 0);
	}
}

void flow_log_totals(void)
{
	for (enum reason reason = REASON_NONE; reason < REASON_COUNT; reason++) {
		unsigned long count =
			counts[reason] + (counts_on_board ? board->totals[reason].count : 0);

		if (count)
			log_line(LOG_LEVEL_INFO, "total: %s %lu", name_of_total(reason), count);
	}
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
	    flow->reason == REASON_EXEC || (flow->reason == REASON_SECCOMP && !board) ||
	    self_restricted || !sandbox_is_known_to_allow() || !self_is_owner() ||
	    fstat(flow->fd, &status))
		return;
	flow_learn_addresses(flow);
	flow->entry = board_take(status.st_ino, &flow->local, &flow->remote);
	if (flow->entry)
		move_counts_to_board();
}

void flow_show(struct flow *flow)
{
	bool on_lane = flow->moves > flow->returns;

	if (!flow->entry)
		take_entry(flow);
	if (!flow->entry)
		return;
	strncpy(flow->entry->cause, reason_name(flow->reason), BOARD_WORD - 1);
	flow->entry->carrier = on_lane ? flow->carrier : SIDELANE_TCP;
	flow->entry->moves = flow->moves;
}

void flow_report(struct flow *flow, enum reason reason)
{
	bool is_fault =
		reason == REASON_PROOF || reason == REASON_KEY || reason == REASON_LINK_ENDED;
	const char *carrier = flow->carrier == SIDELANE_SHM ? "shm" : "rdma";

	flow_count(reason);
	flow_show(flow);
	if (reason == REASON_NONE) {
		PROBE(move, flow->fd, carrier);
		flow_log(flow, LOG_LEVEL_INFO, "on a lane (%s)", carrier);
		return;
	}
	if (is_fault)
		PROBE(error, flow->fd, reason_name(reason));
	PROBE(tcp, flow->fd, reason_name(reason));
	flow_log(flow, is_fault ? LOG_LEVEL_ERROR : LOG_LEVEL_INFO, "on TCP (%s): %s",
		 reason_name(reason), reason_text(reason));
}
