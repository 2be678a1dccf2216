/* The table of programs, with totals for `stat --summary` and with rates for `top`. */
#include "colour.h"
#include "core/times.h"
#include "say.h"
#include "stat/survey.h"

#include <inttypes.h>
#include <string.h>

#define CAUSES_SHOWN 3

/* It says 0% and 100% only if they are exact. */
static const char *share_text(char text[FIGURE_MAX], uint64_t part, uint64_t rest)
{
	double share = 100 * (double)part / ((double)part + (double)rest);

	if (!part || !rest)
		return part ? "100%" : rest ? "0%" : "-";
	snprintf(text, FIGURE_MAX, "%.1f%%", CLAMP(share, 0.1, 99.9));
	return text;
}

static void print_traffic(uint64_t on_lanes, uint64_t on_tcp, double unit, double seconds,
			  bool knows_share)
{
	char total[FIGURE_MAX];
	char share[FIGURE_MAX];

	printf(" %7s %8s",
	       figure_text(total, ((double)on_lanes + (double)on_tcp) / (seconds ? seconds : 1),
			   unit),
	       knows_share ? share_text(share, on_lanes, on_tcp) : "-");
}

static void print_causes(const struct program *program)
{
	size_t shown = 0;

	LIST_EACH(const struct cause, cause, &program->causes) {
		uint64_t calls = cause->on_tcp.calls;
		char share[FIGURE_MAX];

		if (shown == CAUSES_SHOWN || !(calls || cause->open))
			break;
		printf("%s%s", shown++ ? ", " : "  ", cause->reason);
		if (calls)
			printf(" %s", share_text(share, calls,
						 program->on_tcp.calls -
							 MIN(calls, program->on_tcp.calls)));
	}
}

static void print_program(const struct program *program, int name_width, double seconds)
{
	bool knows_shares = program->on_lanes.calls || program->on_tcp.calls;
	uint64_t lanes = program->open[SIDELANE_SHM] + program->open[SIDELANE_RDMA];
	double spin = (double)program->spin / (double)SECOND;
	char name[ESCAPED_NAME_MAX];
	char memory[FIGURE_MAX];

	printf("%-*s %5zu %6" PRIu64 " %6" PRIu64, name_width,
	       escape(name, sizeof(name), program->name), program->processes,
	       lanes + program->open[SIDELANE_TCP], lanes);
	print_traffic(program->on_lanes.bytes, program->on_tcp.bytes, KIB(1), seconds,
		      knows_shares);
	print_traffic(program->on_lanes.calls, program->on_tcp.calls, 1000, seconds, knows_shares);
	printf(" %7s", figure_text(memory, (double)program->memory, KIB(1)));
	if (seconds)
		printf(" %6.1f%%", 100 * spin / seconds);
	else
		printf(" %6.*fs", spin < 100 ? 2 : 0, spin);
	print_causes(program);
	putchar('\n');
}

void print_programs(const struct list *programs, double seconds)
{
	int name_width = (int)strlen("PROGRAM");
	char name[ESCAPED_NAME_MAX];

	LIST_EACH(const struct program, program, programs)
		name_width =
			MAX(name_width, (int)strlen(escape(name, sizeof(name), program->name)));
	printf("%s%-*s PROCS   OPEN  LANES %7s ON-LANES %7s ON-LANES  MEMORY    SPIN  WHY ON TCP%s\n",
	       colour(COLOUR_BOLD), name_width, "PROGRAM", seconds ? "BYTES/S" : "BYTES",
	       seconds ? "CALLS/S" : "CALLS", colour(COLOUR_PLAIN));
	LIST_EACH(const struct program, program, programs)
		print_program(program, name_width, seconds);
}
