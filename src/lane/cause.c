/* Looks up and counts the causes. */
#include "lane/cause.h"

#include "core/log.h"

#include <stdatomic.h>

static const struct {
	const char *name;
	const char *text;
} causes[] = {
#define X(symbol, name, text) [CAUSE_##symbol] = { name, text },
	CAUSES(X)
#undef X
};

static atomic_ulong counts[CAUSE_COUNT];

const char *cause_name(enum cause cause)
{
	return causes[cause].name;
}

const char *cause_text(enum cause cause)
{
	return causes[cause].text;
}

void cause_count(enum cause cause)
{
	atomic_fetch_add_explicit(&counts[cause], 1, memory_order_relaxed);
}

void cause_log_totals(void)
{
	for (enum cause cause = CAUSE_NONE; cause < CAUSE_COUNT; cause++)
		if (counts[cause])
			log_line(LOG_LEVEL_INFO, "total: %s %lu",
				 cause == CAUSE_NONE ? "moved" : cause_name(cause), counts[cause]);
}

void cause_after_fork(void)
{
	for (enum cause cause = CAUSE_NONE; cause < CAUSE_COUNT; cause++)
		atomic_store(&counts[cause], 0);
}
