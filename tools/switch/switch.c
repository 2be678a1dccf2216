/* sidelane off and sidelane on: their flags, and their report. */
#include "colour.h"
#include "commands.h"
#include "flags.h"
#include "json.h"
#include "say.h"
#include "switch/change.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define SECONDS_DEFAULT 5
#define SECONDS_MAX 3600
#define WORDS_MAX 160

enum {
	FLAG_PID = 256,
	FLAG_PROGRAM,
	FLAG_TIMEOUT,
};

enum result {
	RESULT_CHANGED,
	RESULT_UNCHANGED,
	RESULT_NO_ANSWER,
	RESULT_FAILED,
	RESULTS,
};

static const char *const result_names[] = { "changed", "unchanged", "no-answer", "failed" };

static void print_flags(const char *command)
{
	printf("\nOnly:\n"
	       "      --pid PID           this process\n"
	       "      --program NAME      processes with this name, which may have * and ?\n\n"
	       "      --timeout SECONDS   how long to wait for answers (default %d)\n"
	       "  -J, --json              print one JSON object\n\n"
	       "Examples:\n"
	       "  sudo sidelane %s\n"
	       "  sidelane %s --program redis-server\n\n"
	       "The status is 1 if a process did not answer or could not be switched, or if --pid or\n"
	       "--program matches none. It is 2 for bad usage.\n",
	       SECONDS_DEFAULT, command, command);
}

void off_help(void)
{
	puts("Usage: sidelane off [OPTION...]\n\n"
	     "Returns the connections of running programs to TCP, with no byte lost, and keeps them\n"
	     "there until 'sidelane on'. Processes that those programs start later are off too.\n"
	     "It acts on your own processes, or as root on all.");
	print_flags("off");
}

void on_help(void)
{
	puts("Usage: sidelane on [OPTION...]\n\n"
	     "Undoes 'sidelane off', so that busy connections move to lanes again.\n"
	     "It acts on your own processes, or as root on all.");
	print_flags("on");
}

static enum result result_of(const struct change *change)
{
	if (change->outcome == OUTCOME_DONE)
		return change->was_needed ? RESULT_CHANGED : RESULT_UNCHANGED;
	return change->outcome < OUTCOME_REFUSED ? RESULT_NO_ANSWER : RESULT_FAILED;
}

static const char *describe_success(char text[WORDS_MAX], const struct change *change, bool off)
{
	if (!change->was_needed)
		return off ? "was off already" : "was on already";
	if (!off || !change->lanes)
		return off ? "switched off" : "switched on";
	snprintf(text, WORDS_MAX, "switched off; %zu connection%s returned to TCP", change->lanes,
		 change->lanes == 1 ? "" : "s");
	return text;
}

static const char *describe(char text[WORDS_MAX], const struct change *change, bool off)
{
	switch (change->outcome) {
	case OUTCOME_STOPPED:
		return off ? "no answer: it is stopped, and switches off when it runs again"
			   : "no answer: it is stopped, and switches on when it runs again";
	case OUTCOME_SILENT:
		return off ? "no answer: it or a peer is paused or starved of CPU; its lanes return once both run"
			   : "no answer: it is paused or starved of CPU, and switches on when it runs";
	case OUTCOME_REFUSED:
		snprintf(text, WORDS_MAX, "not switched: %s%s", strerror(change->error),
			 geteuid() ? "; try as root" : "");
		return text;
	case OUTCOME_DIRECT:
		return "not switched: in direct mode it has no TCP to return to";
	case OUTCOME_OLD:
		return "not switched: its release of Sidelane has no switch; restart it";
	default:
		return describe_success(text, change, off);
	}
}

static void print_table(const struct list *changes, const size_t counts[RESULTS], bool off)
{
	char name[ESCAPED_NAME_MAX];
	char text[WORDS_MAX];

	printf("%s%-15s %7s  RESULT%s\n", colour(COLOUR_BOLD), "PROCESS", "PID",
	       colour(COLOUR_PLAIN));
	LIST_EACH(const struct change, change, changes) {
		if (change->outcome == OUTCOME_GONE)
			continue;
		printf("%-15s %7d  %s%s%s\n", escape(name, sizeof(name), change->name), change->pid,
		       colour(change->outcome ? COLOUR_BAD : COLOUR_PLAIN),
		       describe(text, change, off), colour(COLOUR_PLAIN));
	}
	printf("%zu switched %s, %zu unchanged, %zu did not answer, %zu failed\n",
	       counts[RESULT_CHANGED], off ? "off" : "on", counts[RESULT_UNCHANGED],
	       counts[RESULT_NO_ANSWER], counts[RESULT_FAILED]);
}

static bool print_as_json(const struct list *changes, bool off)
{
	json_t *list = json_array();
	char text[WORDS_MAX];

	LIST_EACH(const struct change, change, changes)
		if (change->outcome != OUTCOME_GONE)
			json_array_append_new(list,
					      json_pack("{so si ss ss sI}", "process",
							json_text(change->name), "pid", change->pid,
							"result", result_names[result_of(change)],
							"why", describe(text, change, off), "lanes",
							(json_int_t)change->lanes));
	return json_print(json_pack("{so}", "processes", list), false);
}

static void explain_none(const struct order *order)
{
	const char *others = geteuid() ? "; only root can switch other users' processes" : "";
	struct target target;

	if (!order->pid && order->program) {
		say("no process named '%s' runs Sidelane%s", order->program, others);
	} else if (!order->pid) {
		say("no process runs Sidelane%s", others);
	} else if (!target_open(&target, (pid_t)order->pid)) {
		say("there is no process %ld", order->pid);
	} else {
		target_inspect(&target);
		if (target.shim == SHIM_HIDDEN)
			say("you may not switch process %ld%s", order->pid,
			    geteuid() ? "; try as root" : "");
		else if (!target_is_named(&target, order->program))
			say("process %ld is not named '%s'", order->pid, order->program);
		else
			say("process %ld does not run Sidelane's shim", order->pid);
		target_close(&target);
	}
}

static int carry_out(const struct order *order, bool json)
{
	size_t counts[RESULTS] = { 0 };
	size_t hidden;
	struct list changes = change_all(order, &hidden);
	bool failed = !changes.count && (order->pid || order->program);

	LIST_EACH(const struct change, change, &changes)
		counts[result_of(change)] += change->outcome != OUTCOME_GONE;
	if (json)
		failed |= !print_as_json(&changes, order->off);
	else if (changes.count)
		print_table(&changes, counts, order->off);
	if (!changes.count)
		explain_none(order);
	if (hidden)
		say("processes that you may not look into and that have no lane were left alone: %zu; --pid or --program switches those too",
		    hidden);
	free(changes.items);
	return failed || counts[RESULT_NO_ANSWER] || counts[RESULT_FAILED] ? EXIT_FAILURE
									   : EXIT_SUCCESS;
}

static bool take_flag(struct order *order, int flag)
{
	if (flag == FLAG_PID)
		return read_whole_number("--pid", optarg, 1, INT_MAX, &order->pid);
	if (flag == FLAG_TIMEOUT)
		return read_whole_number("--timeout", optarg, 0, SECONDS_MAX, &order->seconds);
	if (flag == FLAG_PROGRAM)
		order->program = optarg;
	return flag != FLAG_BAD;
}

int switch_main(int argc, char **argv)
{
	static const struct option flags[] = {
		{ "pid", required_argument, NULL, FLAG_PID },
		{ "program", required_argument, NULL, FLAG_PROGRAM },
		{ "timeout", required_argument, NULL, FLAG_TIMEOUT },
		{ "json", no_argument, NULL, 'J' },
		{ "help", no_argument, NULL, 'h' },
		{ 0 },
	};
	struct order order = { .off = !strcmp(argv[1], "off"), .seconds = SECONDS_DEFAULT };
	bool json = false;
	int flag;

	while ((flag = next_flag(argc, argv, "+:Jh", flags)) != FLAG_END) {
		if (flag == 'h') {
			(order.off ? off_help : on_help)();
			return EXIT_SUCCESS;
		}
		/* With a second one, the first would be left alone without a word. */
		if ((flag == FLAG_PID && order.pid) || (flag == FLAG_PROGRAM && order.program)) {
			say("%s takes one --pid and one --program; run it again for another",
			    argv[1]);
			return EXIT_USAGE;
		}
		if (!take_flag(&order, flag))
			return EXIT_USAGE;
		json |= flag == 'J';
	}
	if (argv[optind + 1]) {
		say("%s takes no argument such as '%s'; name a process with --pid or --program",
		    argv[1], argv[optind + 1]);
		return EXIT_USAGE;
	}
	return carry_out(&order, json);
}
