/* A test's results, and their two forms: lines for a reader, and JSON. */
#ifndef SIDELANE_BENCH_REPORT_H
#define SIDELANE_BENCH_REPORT_H

#include "histogram.h"
#include "options.h"

/* An interval, or the whole test. It counts only what arrived. */
struct span {
	double start;
	double seconds;
	uint64_t messages;
	uint64_t bytes;
	struct latency latency;
};

struct result {
	struct span whole;
	const char *carrier;
	double lane_share;
	char reason[32]; /* empty unless a lane was wanted and not had throughout */
	uint64_t lost;
	uint64_t posts;
	uint64_t server_posts;
};

struct reporter {
	void (*begin)(const struct options *options);
	void (*interval)(const struct plan *plan, const struct span *span);
	/* Returns 0, or -1 once it has said why not. */
	int (*end)(const struct plan *plan, const struct result *result);
};

extern const struct reporter text_reporter;
extern const struct reporter json_reporter;

/* What the name of a reason means. */
const char *explain_reason(const char *reason);

static inline double per_second(uint64_t count, const struct span *span)
{
	return span->seconds > 0 ? (double)count / span->seconds : 0;
}

#endif
