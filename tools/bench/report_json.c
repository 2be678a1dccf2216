/* A test's results as one JSON object. */
#include "../say.h"
#include "report.h"

#include <jansson.h>

/* Bounds the memory of a long test with short intervals. */
#define INTERVALS_MAX 100000

static json_t *intervals;
static bool out_of_memory;

static void put(json_t *object, const char *key, json_t *value)
{
	if (json_object_set_new(object, key, value))
		out_of_memory = true;
}

static json_t *whole_number(uint64_t value)
{
	return json_integer((json_int_t)value);
}

static json_t *describe_latency(const struct latency *latency, bool with_extremes)
{
	json_t *object = json_object();

	if (with_extremes)
		put(object, "min", json_real(latency->min));
	put(object, "mean", json_real(latency->mean));
	put(object, "p50", json_real(latency->p50));
	put(object, "p99", json_real(latency->p99));
	put(object, "p99_9", json_real(latency->p99_9));
	if (with_extremes)
		put(object, "max", json_real(latency->max));
	return object;
}

static void put_span(json_t *object, const struct plan *plan, const struct span *span, bool whole)
{
	double rate = per_second(span->messages, span);

	put(object, "seconds", json_real(span->seconds));
	put(object, "messages", whole_number(span->messages));
	put(object, "bytes", whole_number(span->bytes));
	put(object, "messages_per_second", json_real(rate));
	put(object, "bytes_per_second", json_real(per_second(span->bytes, span)));
	put(object, "connections_per_second",
	    plan->test == TEST_CONNECT ? json_real(rate) : json_null());
	put(object, "latency_us",
	    span->latency.samples ? describe_latency(&span->latency, whole) : json_null());
}

static void begin(const struct options *options)
{
	(void)options;
	intervals = json_array();
}

static void keep_interval(const struct plan *plan, const struct span *span)
{
	json_t *object;

	if (json_array_size(intervals) >= INTERVALS_MAX)
		return;
	object = json_object();
	put(object, "start", json_real(span->start));
	put_span(object, plan, span, false);
	if (json_array_append_new(intervals, object))
		out_of_memory = true;
}

static int print_object(const struct plan *plan, const struct result *result)
{
	bool api = plan_uses_api(plan);
	json_t *object = json_object();

	put(object, "test", json_string(test_names[plan->test]));
	put(object, "over", json_string(over_names[plan->over]));
	put(object, "carrier", json_string(result->carrier));
	put(object, "lane_share", json_real(result->lane_share));
	put(object, "reason", result->reason[0] ? json_string(result->reason) : json_null());
	put(object, "size", whole_number(plan->size));
	put(object, "parallel", whole_number(plan->parallel));
	put_span(object, plan, &result->whole, true);
	put(object, "lost", plan_uses_datagrams(plan) ? whole_number(result->lost) : json_null());
	put(object, "posts", api ? whole_number(result->posts) : json_null());
	put(object, "server_posts", api ? whole_number(result->server_posts) : json_null());
	put(object, "verified", json_boolean(plan->verify));
	put(object, "intervals", intervals);
	if (!out_of_memory) {
		json_dumpf(object, stdout, JSON_INDENT(2) | JSON_REAL_PRECISION(12));
		putchar('\n');
	}
	json_decref(object);
	return out_of_memory ? say("out of memory") : 0;
}

const struct reporter json_reporter = { begin, keep_interval, print_object };
