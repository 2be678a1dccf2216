/* A test's results as lines for a reader. */
#include "report.h"

#include "../say.h"
#include "core/reason.h"
#include "core/util.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

const char *explain_reason(const char *reason)
{
	static const struct {
		const char *name;
		const char *text;
	} reasons[] = {
		/* We set SIDELANE_LANES ourselves, so the shim's own words would mislead. */
		{ "disabled", "shared memory needs both ends in one network namespace" },
#define X(id, name, error, text, advice) { name, text },
		REASONS(X, REASON_OMIT)
#undef X
			{ "no-shim", "the shim was not loaded, or refused its settings" },
		{ "unknown",
		  "a connection was on TCP for only a part of the run, and SIDELANE_LOG=info tells why" },
	};

	for (size_t i = 0; i < ARRAY_SIZE(reasons); i++)
		if (!strcmp(reasons[i].name, reason))
			return reasons[i].text;
	return "no cause is known";
}

static const char *unit_of(const struct plan *plan)
{
	if (plan->test == TEST_CONNECT)
		return "connections";
	return plan->test == TEST_LATENCY ? "round trips" : "messages";
}

static void print_heading(const struct options *options)
{
	const struct plan *plan = &options->plan;
	char host[256];

	snprintf(host, sizeof(host), "%s", options->host);
	make_printable(host);
	printf("Measuring %s to %s over %s, with %" PRIu64 "-byte messages, %" PRIu64
	       " in parallel\n",
	       test_names[plan->test], host, over_names[plan->over], plan->size, plan->parallel);
}

static void print_interval(const struct plan *plan, const struct span *span)
{
	printf("%7.2f-%-7.2f s %11.0f %s/s", span->start, span->start + span->seconds,
	       per_second(span->messages, span), unit_of(plan));
	if (span->latency.samples)
		printf("   p50 %.2f us   p99 %.2f us", span->latency.p50, span->latency.p99);
	if (!plan_has_replies(plan))
		printf(" %11.2f MB/s", per_second(span->bytes, span) / 1e6);
	putchar('\n');
}

static void print_carrier(const struct plan *plan, const struct result *result)
{
	printf("Carrier     %s", result->carrier);
	if (result->lane_share > 0)
		printf(", with %.2f%% of the bytes off %s", 100 * result->lane_share,
		       plan_uses_datagrams(plan) ? "UDP" : "TCP");
	if (result->reason[0])
		printf(" (%s: %s)", result->reason, explain_reason(result->reason));
	putchar('\n');
}

static int print_summary(const struct plan *plan, const struct result *result)
{
	const struct span *whole = &result->whole;
	const struct latency *latency = &whole->latency;
	double speed = per_second(whole->bytes, whole);

	printf("\nTotal       %" PRIu64 " %s in %.3f s\n", whole->messages, unit_of(plan),
	       whole->seconds);
	printf("Rate        %.0f %s/s\n", per_second(whole->messages, whole), unit_of(plan));
	if (!plan_has_replies(plan))
		printf("Throughput  %.2f MB/s (%.3f Gbit/s)\n", speed / 1e6, speed * 8 / 1e9);
	if (latency->samples)
		printf("Latency     min %.2f  mean %.2f  p50 %.2f  p99 %.2f  p99.9 %.2f  max %.2f us\n",
		       latency->min, latency->mean, latency->p50, latency->p99, latency->p99_9,
		       latency->max);
	if (plan_uses_datagrams(plan))
		printf("Lost        %" PRIu64 " of %" PRIu64 " (datagrams are not sent again)\n",
		       result->lost, result->lost + whole->messages);
	if (plan_uses_api(plan))
		printf("Posts       %" PRIu64 " here, %" PRIu64 " at the server\n", result->posts,
		       result->server_posts);
	if (plan->verify)
		puts("Verified    every byte that arrived");
	print_carrier(plan, result);
	return 0;
}

const struct reporter text_reporter = { print_heading, print_interval, print_summary };
