/* What a client asks a server to measure, and the limits that both hold it to. */
#include "plan.h"

#include "core/util.h"

#define DATAGRAM_MAX 65507

const char *const test_names[TESTS] = { "latency", "throughput", "rate", "connect" };
const char *const over_names[OVERS] = { "auto", "tcp",	"rsocket", "dgram",
					"shm",	"rdma", "udp",	   "udp-rdma" };

const char *plan_check(const struct plan *plan)
{
	if (!plan->size || plan->size > MIB(16))
		return "the size must be from 1 byte to 16M";
	if (!plan->parallel || plan->parallel > PARALLEL_MAX)
		return "there must be from 1 to 128 parallel connections";
	if (plan->size * plan->parallel > MIB(256))
		return "the size times the parallel connections must be at most 256M";
	if (!plan->seconds || plan->seconds > SECONDS_MAX)
		return "a test must last at most a day";
	if (plan_uses_datagrams(plan) && plan->test == TEST_CONNECT)
		return "datagrams have no connections to count";
	if (plan_uses_datagrams(plan) && plan->size < 16)
		return "a datagram must have at least 16 bytes, as it carries its number";
	if (plan_uses_datagrams(plan) && plan->size > DATAGRAM_MAX)
		return "a datagram can have at most 65507 bytes";
	return NULL;
}

const char *plan_decode(struct plan *plan, const uint64_t words[PLAN_WORDS])
{
	if (words[0] >= TESTS || words[1] >= OVERS || words[5] > 1)
		return "the test, the transport or a flag is unknown";
	*plan = (struct plan){
		.test = (enum test)words[0],
		.over = (enum over)words[1],
		.size = words[2],
		.parallel = words[3],
		.seconds = words[4],
		.verify = words[5],
	};
	return plan_check(plan);
}

void plan_encode(const struct plan *plan, uint64_t words[PLAN_WORDS])
{
	words[0] = plan->test;
	words[1] = plan->over;
	words[2] = plan->size;
	words[3] = plan->parallel;
	words[4] = plan->seconds;
	words[5] = plan->verify;
}
