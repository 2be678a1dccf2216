/* The command line of sidelane bench. */
#include "options.h"

#include "../commands.h"
#include "../flags.h"
#include "../say.h"
#include "core/util.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define DEFAULT_SECONDS 5
/* What fits one packet on a 1500-byte Ethernet. */
#define DEFAULT_BULK_DATAGRAM 980
#define COUNT_MAX (1ULL << 48)

enum {
	FLAG_TEST = 256,
	FLAG_OVER,
	FLAG_VERIFY
};

static const char letters[] = "-:sc:B:p:1l:P:t:n:i:Jh";
static const struct option flags[] = {
	{ "server", no_argument, NULL, 's' },
	{ "client", required_argument, NULL, 'c' },
	{ "bind", required_argument, NULL, 'B' },
	{ "port", required_argument, NULL, 'p' },
	{ "once", no_argument, NULL, '1' },
	{ "test", required_argument, NULL, FLAG_TEST },
	{ "over", required_argument, NULL, FLAG_OVER },
	{ "size", required_argument, NULL, 'l' },
	{ "parallel", required_argument, NULL, 'P' },
	{ "time", required_argument, NULL, 't' },
	{ "count", required_argument, NULL, 'n' },
	{ "interval", required_argument, NULL, 'i' },
	{ "verify", no_argument, NULL, FLAG_VERIFY },
	{ "json", no_argument, NULL, 'J' },
	{ "help", no_argument, NULL, 'h' },
	{ NULL, 0, NULL, 0 },
};

void bench_help(void)
{
	puts("Usage: sidelane bench --server [-B ADDRESS] [-p PORT] [-1]\n"
	     "       sidelane bench [--client] HOST [OPTION...]\n\n"
	     "Measures the path between two ends, and says what really carried the bytes.\n\n"
	     "Server:\n"
	     "  -s, --server        serve one client after another, over any transport\n"
	     "  -B, --bind ADDRESS  listen there only (default: all, IPv4 and IPv6)\n"
	     "  -p, --port PORT     the TCP port for requests (default 7470)\n"
	     "  -1, --once          end after one test\n\n"
	     "Client:\n"
	     "  -c, --client HOST   the server's name or address\n"
	     "  -p, --port PORT     the server's port (default 7470)\n"
	     "      --test TEST     latency (default), throughput, rate or connect\n"
	     "      --over WHAT     auto      the lane that the shim picks, or TCP (default)\n"
	     "                      tcp       the kernel's TCP\n"
	     "                      shm       the shim's lane in shared memory\n"
	     "                      rdma      the shim's lane over RDMA\n"
	     "                      rsocket   a stream of the r* API\n"
	     "                      dgram     datagrams of the r* API\n"
	     "                      udp       the kernel's UDP\n"
	     "                      udp-rdma  UDP over RDMA, under the shim in direct mode\n"
	     "  -l, --size BYTES    of a message, as 64, 64k or 1M (default 64; throughput 128k,\n"
	     "                      or 980 for datagrams)\n"
	     "  -P, --parallel N    connections, each with its own thread (default 1)\n"
	     "  -t, --time SECONDS  how long to measure (default 5)\n"
	     "  -n, --count N       end after this many messages in all\n"
	     "  -i, --interval S    seconds between lines, or 0 for none (default 1)\n"
	     "      --verify        check every byte that arrives\n"
	     "  -J, --json          print one JSON object\n\n"
	     "Examples:\n"
	     "  sidelane bench --server &\n"
	     "  sidelane bench localhost                  # round trips through shared memory\n"
	     "  sidelane bench localhost --over tcp       # the same on the kernel's TCP\n"
	     "  sidelane bench HOST --test throughput --over rdma -P 4 -t 10\n"
	     "  sidelane bench HOST --test rate --over dgram --verify --json\n\n"
	     "The status is 1 if the test fails or the lane named is not had, and 2 for bad usage.");
}

static const char *flag_name(int flag)
{
	const struct option *option = flags;

	while (option->name && option->val != flag)
		option++;
	return option->name;
}

/* Returns 0 unless the text is a whole number from 1 to most. */
static uint64_t read_number(const char *text, uint64_t most, bool with_unit)
{
	static const char units[] = "kmg";
	const char *unit;
	unsigned int shift = 0;
	uint64_t value;
	char *end;

	if (!isdigit((unsigned char)*text))
		return 0;
	value = strtoull(text, &end, 10);
	unit = with_unit && *end ? strchr(units, tolower((unsigned char)*end)) : NULL;
	if (unit) {
		shift = 10 * (unsigned int)(unit - units + 1);
		end++;
	}
	return *end || value > most >> shift ? 0 : value << shift;
}

/* Returns nanoseconds, or -1. */
static int64_t read_seconds(const char *text)
{
	char *end;
	double seconds = strtod(text, &end);

	if (end == text || *end || !(seconds >= 0 && seconds <= SECONDS_MAX))
		return -1;
	return (int64_t)(seconds * SECOND);
}

/* Returns count if the text is none of the names. */
static unsigned int read_name(const char *text, const char *const *names, unsigned int count)
{
	unsigned int found = 0;

	while (found < count && strcmp(names[found], text) != 0)
		found++;
	return found;
}

/* Returns what the flag takes if the text is not that, and otherwise NULL. */
static const char *take_value(struct options *options, int flag, const char *text)
{
	struct plan *plan = &options->plan;

	switch (flag) {
	case 'p':
		options->port = (uint16_t)read_number(text, UINT16_MAX, false);
		return options->port ? NULL : "a number from 1 to 65535";
	case FLAG_TEST:
		plan->test = (enum test)read_name(text, test_names, TESTS);
		return plan->test < TESTS ? NULL : "latency, throughput, rate or connect";
	case FLAG_OVER:
		plan->over = (enum over)read_name(text, over_names, OVERS);
		return plan->over < OVERS ? NULL
					  : "auto, tcp, shm, rdma, rsocket, dgram, udp or udp-rdma";
	case 'l':
		plan->size = read_number(text, MIB(16), true);
		return plan->size ? NULL : "from 1 byte to 16M, written as 64, 64k or 1M";
	case 'P':
		plan->parallel = read_number(text, PARALLEL_MAX, false);
		return plan->parallel ? NULL : "a number from 1 to 128";
	case 'n':
		options->count = read_number(text, COUNT_MAX, false);
		return options->count ? NULL : "a whole number from 1 to 2^48";
	case 't':
		options->duration = read_seconds(text);
		return options->duration >= MILLISECOND ? NULL : "from 0.001 to 86400 seconds";
	default:
		options->interval = read_seconds(text);
		if (options->interval && options->interval < 10 * MILLISECOND)
			return "from 0.01 to 86400 seconds, or 0 for no intervals";
		return NULL;
	}
}

static int take(struct options *options, int flag, const char *text)
{
	const char *takes;

	switch (flag) {
	case 's':
		options->server = true;
		return 0;
	case '1':
		options->once = true;
		return 0;
	case 'J':
		options->json = true;
		return 0;
	case 'h':
		options->help = true;
		return 0;
	case FLAG_VERIFY:
		options->plan.verify = true;
		return 0;
	case 'B':
		options->bind = text;
		return 0;
	case 'c':
		if (options->host)
			return say("one host is enough, but got '%s' and '%s'", options->host,
				   text);
		options->host = text;
		return 0;
	default:
		takes = take_value(options, flag, text);
		return takes ? say("--%s takes %s, not '%.60s'", flag_name(flag), takes, text) : 0;
	}
}

static int complete_client(struct options *options)
{
	struct plan *plan = &options->plan;
	const char *fault;

	if (!options->host)
		return say("give a host to measure, or --server; try 'sidelane bench --help'");
	if (options->bind || options->once)
		return say("--%s is for the server", options->bind ? "bind" : "once");
	if (!plan->size && plan->test == TEST_THROUGHPUT)
		plan->size = plan_uses_datagrams(plan) ? DEFAULT_BULK_DATAGRAM : KIB(128);
	if (!plan->size)
		plan->size = 64;
	if (!options->duration)
		options->duration = (options->count ? SECONDS_MAX : DEFAULT_SECONDS) * SECOND;
	plan->seconds = (uint64_t)((options->duration + SECOND - 1) / SECOND);
	if (options->count && options->count < plan->parallel)
		return say("--count must be at least --parallel");
	fault = plan_check(plan);
	return fault ? say("%s", fault) : 0;
}

int options_parse(struct options *options, int argc, char **argv)
{
	int client_flag = 0;
	int flag;

	*options = (struct options){
		.argv = argv, .port = BENCH_PORT, .plan.parallel = 1, .interval = SECOND
	};
	while ((flag = next_flag(argc, argv, letters, flags)) != FLAG_END) {
		if (flag == FLAG_BAD)
			return -1;
		/* This is how getopt returns a bare word. */
		if (flag == 1)
			flag = 'c';
		if (take(options, flag, optarg))
			return -1;
		if (flag != 's' && flag != 'B' && flag != 'p' && flag != '1')
			client_flag = flag;
	}
	for (int i = optind + 1; i < argc; i++, client_flag = 'c')
		if (take(options, 'c', argv[i]))
			return -1;
	if (options->help)
		return 0;
	if (!options->server)
		return complete_client(options);
	if (client_flag == 'c')
		return say("give a host or --server, not both; the server's address is --bind");
	return client_flag ? say("--%s is for the client", flag_name(client_flag)) : 0;
}
