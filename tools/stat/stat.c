/* sidelane stat: its flags, and the loop of --watch. */
#include "commands.h"
#include "flags.h"
#include "say.h"
#include "settings/words.h"
#include "stat/survey.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum {
	FLAG_PID = 256,
	FLAG_PROGRAM,
	FLAG_ADDRESS,
	FLAG_CARRIER,
	FLAG_REASON,
	FLAG_PROMETHEUS,
};

static const struct option flags[] = {
	{ "pid", required_argument, NULL, FLAG_PID },
	{ "program", required_argument, NULL, FLAG_PROGRAM },
	{ "port", required_argument, NULL, 'p' },
	{ "address", required_argument, NULL, FLAG_ADDRESS },
	{ "carrier", required_argument, NULL, FLAG_CARRIER },
	{ "reason", required_argument, NULL, FLAG_REASON },
	{ "summary", no_argument, NULL, 's' },
	{ "watch", optional_argument, NULL, 'w' },
	{ "count", required_argument, NULL, 'n' },
	{ "json", no_argument, NULL, 'J' },
	{ "prometheus", no_argument, NULL, FLAG_PROMETHEUS },
	{ "help", no_argument, NULL, 'h' },
	{ 0 },
};

struct wishes {
	struct filter filter;
	struct subnet subnet;
	bool summary;
	bool json;
	bool prometheus;
	double interval; /* 0 unless watching */
	long count;
};

void stat_help(void)
{
	puts("Usage: sidelane stat [OPTION...]\n\n"
	     "Lists the connections of your processes that run Sidelane, or as root of all: what\n"
	     "carries each, its bytes, and why one is not on a lane.\n\n"
	     "Only those:\n"
	     "      --pid PID           of this process\n"
	     "      --program NAME      of processes with this name, which may have * and ?\n"
	     "  -p, --port PORT         with this port at either end, or one of FIRST-LAST\n"
	     "      --address SUBNET    with either end at this address, or in this subnet\n"
	     "      --carrier WHAT      that rdma, shm or tcp carries\n"
	     "      --reason NAME       that are on TCP for this reason, as --summary names it\n\n"
	     "Output:\n"
	     "  -s, --summary           what lanes have done for each program, and why not more\n"
	     "  -w, --watch [SECONDS]   again every second, or at this interval\n"
	     "  -n, --count N           stop watching after this many times\n"
	     "  -J, --json              one JSON object; with --watch, one on each line\n"
	     "      --prometheus        metrics in Prometheus's text format; with --summary, only\n"
	     "                          those by program\n\n"
	     "Examples:\n"
	     "  sidelane stat\n"
	     "  sidelane stat --port 5432 --carrier tcp\n"
	     "  sidelane stat --summary\n"
	     "  sidelane stat --prometheus >sidelane.prom");
}

static bool read_word(const char *what, const char *const *words, const char **chosen)
{
	int found = word_find(words, optarg, strlen(optarg));

	if (found < 0)
		say_unknown(what, optarg, words, "stat");
	else
		*chosen = words[found];
	return found >= 0;
}

/* getopt knows an optional value only if it is joined to its flag. */
static bool read_watch(struct wishes *wishes, char **argv)
{
	const char *text = optarg;

	if (!text && argv[optind + 1] && argv[optind + 1][0] != '-')
		text = argv[1 + optind++];
	return read_interval("--watch", text ? text : "1", &wishes->interval);
}

static bool take_flag(struct wishes *wishes, int flag, char **argv)
{
	struct filter *filter = &wishes->filter;

	switch (flag) {
	case FLAG_PID:
		return read_whole_number("--pid", optarg, 1, INT_MAX, &filter->pid);
	case FLAG_PROGRAM:
		filter->program = optarg;
		return true;
	case 'p':
		return port_range_parse(&filter->ports, optarg) ||
		       !say("--port takes a port from 1 to 65535 or FIRST-LAST, not '%s'", optarg);
	case FLAG_ADDRESS:
		filter->subnet = &wishes->subnet;
		return subnet_parse(&wishes->subnet, optarg) ||
		       !say("--address takes an IP address or ADDRESS/BITS, not '%s'", optarg);
	case FLAG_CARRIER:
		return read_word("carrier", carrier_names, &filter->carrier);
	case FLAG_REASON:
		return read_word("reason", reason_names + 1, &filter->reason);
	case 'w':
		return read_watch(wishes, argv);
	case 'n':
		return read_whole_number("--count", optarg, 1, INT_MAX, &wishes->count);
	default:
		wishes->summary |= flag == 's';
		wishes->json |= flag == 'J';
		wishes->prometheus |= flag == FLAG_PROMETHEUS;
		return flag != FLAG_BAD;
	}
}

static bool make_sense(const struct wishes *wishes, const char *argument)
{
	if (argument)
		return !say("stat takes no argument such as '%s'; try 'sidelane stat --help'",
			    argument);
	if (wishes->prometheus && wishes->json)
		return !say("--json and --prometheus do not go together");
	return !wishes->count || wishes->interval || !say("--count needs --watch");
}

static void explain_gaps(const struct survey *survey, const struct wishes *wishes)
{
	bool for_people = !wishes->json && !wishes->prometheus;

	if (for_people && !survey->processes.count)
		say("found no process with sockets under Sidelane; 'sidelane run' starts one%s",
		    getuid() ? ", and only root sees other users'" : "");
	if (for_people && survey->hidden)
		say("only root can look at %zu of your processes", survey->hidden);
	if (wishes->summary && survey->unread)
		say("you may not read the memory of %zu processes, so their totals lack some traffic; try as root",
		    survey->unread);
	if (survey->partly_seen)
		say("the kernel did not list the TCP sockets of %zu processes, so some are missing",
		    survey->partly_seen);
}

static bool show(const struct wishes *wishes)
{
	struct survey survey;
	bool shown = true;

	survey_take(&survey, &wishes->filter);
	if (wishes->json) {
		shown = print_json(&survey, &wishes->filter, wishes->summary, wishes->interval > 0);
	} else if (wishes->prometheus) {
		print_prometheus(&survey, &wishes->filter, wishes->summary);
	} else {
		if (wishes->interval && isatty(STDOUT_FILENO))
			fputs("\033[H\033[2J", stdout);
		if (wishes->summary)
			print_summary(&survey, &wishes->filter);
		else
			print_connections(&survey);
	}
	if (!fflush(stdout) && !wishes->interval)
		explain_gaps(&survey, wishes);
	survey_free(&survey);
	return !ferror(stdout) && shown;
}

int stat_main(int argc, char **argv)
{
	static char output[1 << 16];
	struct wishes wishes = { 0 };
	struct timespec pause;
	int flag;

	while ((flag = next_flag(argc, argv, "+:p:sw::n:Jh", flags)) != FLAG_END) {
		if (flag == 'h') {
			stat_help();
			return EXIT_SUCCESS;
		}
		if (!take_flag(&wishes, flag, argv))
			return EXIT_USAGE;
	}
	if (!make_sense(&wishes, argv[optind + 1]))
		return EXIT_USAGE;
	if (!filter_is_possible(&wishes.filter))
		return EXIT_FAILURE;
	setvbuf(stdout, output, _IOFBF, sizeof(output));
	pause.tv_sec = (time_t)wishes.interval;
	pause.tv_nsec = (long)((wishes.interval - (double)pause.tv_sec) * 1e9);
	while (show(&wishes)) {
		if (!wishes.interval || !--wishes.count)
			return EXIT_SUCCESS;
		nanosleep(&pause, NULL);
	}
	if (ferror(stdout))
		say("cannot write to standard output");
	return EXIT_FAILURE;
}
