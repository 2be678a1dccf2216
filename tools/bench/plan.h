/* What a client asks a server to measure, and the limits that both hold it to. */
#ifndef SIDELANE_BENCH_PLAN_H
#define SIDELANE_BENCH_PLAN_H

#include "core/clock.h"

#include <stdbool.h>
#include <stdint.h>

#define PARALLEL_MAX 128U
#define SECONDS_MAX 86400U
/* For setting up and draining, beyond the time that was asked for. */
#define SPARE_SECONDS 90
#define PLAN_WORDS 6

/* Both travel by position: never reorder them. */
enum test {
	TEST_LATENCY,
	TEST_THROUGHPUT,
	TEST_RATE,
	TEST_CONNECT,
	TESTS
};

enum over {
	OVER_AUTO,
	OVER_TCP,
	OVER_RSOCKET,
	OVER_DGRAM,
	OVER_SHM,
	OVER_RDMA,
	OVER_UDP,
	OVER_UDP_RDMA,
	OVERS
};

struct plan {
	enum test test;
	enum over over;
	uint64_t size;
	uint64_t parallel;
	uint64_t seconds; /* that the test lasts at most */
	bool verify;
};

extern const char *const test_names[TESTS];
extern const char *const over_names[OVERS];

/* These return what is wrong with the plan, or NULL. */
const char *plan_check(const struct plan *plan);
const char *plan_decode(struct plan *plan, const uint64_t words[PLAN_WORDS]);
void plan_encode(const struct plan *plan, uint64_t words[PLAN_WORDS]);

static inline bool plan_has_replies(const struct plan *plan)
{
	return plan->test == TEST_LATENCY || plan->test == TEST_CONNECT;
}

static inline bool plan_uses_api(const struct plan *plan)
{
	return plan->over == OVER_RSOCKET || plan->over == OVER_DGRAM;
}

static inline bool plan_uses_datagrams(const struct plan *plan)
{
	return plan->over == OVER_DGRAM || plan->over == OVER_UDP || plan->over == OVER_UDP_RDMA;
}

static inline bool plan_demands_lane(const struct plan *plan)
{
	return plan->over == OVER_SHM || plan->over == OVER_RDMA;
}

static inline bool plan_uses_shim(const struct plan *plan)
{
	return plan->over == OVER_AUTO || plan->over == OVER_UDP_RDMA || plan_demands_lane(plan);
}

/* Left to itself the shim keeps short connections on TCP, and that is what auto must show. */
static inline bool plan_awaits_lane(const struct plan *plan)
{
	return plan_demands_lane(plan) || (plan->over == OVER_AUTO && plan->test != TEST_CONNECT);
}

#endif
