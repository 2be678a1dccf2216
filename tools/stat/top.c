/* sidelane top: the table of programs, drawn again and again with the rates of each interval. */
#include "commands.h"
#include "core/clock.h"
#include "flags.h"
#include "say.h"
#include "stat/survey.h"

#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <termios.h>
#include <unistd.h>

#define CLEAR_SCREEN "\033[H\033[2J"
#define CUT_LONG_LINES "\033[?7l"
#define WRAP_LONG_LINES "\033[?7h"
/* The title, the heading, and the line on which the cursor rests. */
#define OTHER_LINES 3

enum {
	FLAG_PID = 256,
	FLAG_PROGRAM,
};

struct view {
	struct filter filter;
	double interval;
	long count; /* or 0 for no end */
	bool is_on_terminal;
	bool reads_keys;
	sigset_t waiting_mask;
};

static volatile sig_atomic_t is_interrupted;

void top_help(void)
{
	puts("Usage: sidelane top [OPTION...]\n\n"
	     "Shows what lanes are doing for each program now, busiest first. It has the columns of\n"
	     "'sidelane stat --summary', for the last interval. Press q to quit.\n\n"
	     "      --pid PID           only this process\n"
	     "      --program NAME      only processes with this name, which may have * and ?\n"
	     "  -d, --interval SECONDS  the time between updates (default 1)\n"
	     "  -n, --count N           quit after this many updates\n\n"
	     "Examples:\n"
	     "  sudo sidelane top\n"
	     "  sidelane top --program nginx --interval 5 --count 12 >minute.txt");
}

static void note_interrupt(int number)
{
	is_interrupted = number;
}

/* The signals come only while it waits, so that it can restore the terminal. */
static void catch_interrupts(struct view *view)
{
	static const int numbers[] = { SIGINT, SIGTERM, SIGHUP, SIGQUIT };
	sigset_t caught;

	sigemptyset(&caught);
	for (size_t i = 0; i < ARRAY_SIZE(numbers); i++) {
		sigaddset(&caught, numbers[i]);
		signal(numbers[i], note_interrupt);
	}
	sigprocmask(SIG_BLOCK, &caught, &view->waiting_mask);
}

/* Returns false if the user has asked to quit. */
static bool wait_until(const struct view *view, int64_t deadline)
{
	struct pollfd keys = { .fd = view->reads_keys ? STDIN_FILENO : -1, .events = POLLIN };

	do {
		struct timespec left = clock_until(deadline);
		char key;

		if (ppoll(&keys, 1, &left, &view->waiting_mask) > 0 &&
		    (read(STDIN_FILENO, &key, 1) != 1 || key == 'q' || key == 'Q'))
			return false;
	} while (!is_interrupted && clock_now() < deadline);
	return !is_interrupted;
}

static int by_calls(const void *a, const void *b)
{
	const struct program *one = a;
	const struct program *other = b;
	int order = ORDER(other->on_lanes.calls + other->on_tcp.calls,
			  one->on_lanes.calls + one->on_tcp.calls);

	return order ? order : strcmp(one->name, other->name);
}

static void draw(const struct view *view, const struct survey *survey, const struct list *earlier,
		 double seconds)
{
	struct list programs = group_programs(survey);
	struct list shown = programs;
	struct winsize size = { 0 };

	LIST_EACH(struct program, program, &programs)
		program_subtract(program, earlier);
	list_sort(&programs, sizeof(struct program), by_calls);
	if (view->is_on_terminal) {
		fputs(CLEAR_SCREEN CUT_LONG_LINES, stdout);
		if (!ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) && size.ws_row > OTHER_LINES)
			shown.count = MIN(shown.count, (size_t)size.ws_row - OTHER_LINES);
	}
	printf("Programs under Sidelane: %zu. Figures are for the last %.1f s.%s%s\n",
	       programs.count, seconds, geteuid() ? " Only root sees other users'." : "",
	       view->reads_keys ? " Press q to quit." : "");
	print_programs(&shown, seconds);
	fputs(view->is_on_terminal ? WRAP_LONG_LINES : "\n", stdout);
	fflush(stdout);
	programs_free(&programs);
}

static void watch(const struct view *view)
{
	struct list earlier = { 0 };
	int64_t taken_at = 0;
	long updates = 0;

	do {
		int64_t now = clock_now();
		struct survey survey;

		survey_take(&survey, &view->filter);
		if (taken_at) {
			draw(view, &survey, &earlier, (double)(now - taken_at) / (double)SECOND);
			updates++;
		}
		programs_free(&earlier);
		earlier = group_programs(&survey);
		survey_free(&survey);
		taken_at = now;
	} while (!ferror(stdout) && (!view->count || updates < view->count) &&
		 wait_until(view, taken_at + (int64_t)(view->interval * (double)SECOND)));
	programs_free(&earlier);
}

static void run(struct view *view)
{
	static char output[1 << 16];
	struct termios usual;
	struct termios by_key;

	setvbuf(stdout, output, _IOFBF, sizeof(output));
	catch_interrupts(view);
	view->is_on_terminal = isatty(STDOUT_FILENO);
	/* A job in the background would be stopped for touching the terminal's input. */
	view->reads_keys = view->is_on_terminal && tcgetpgrp(STDIN_FILENO) == getpgrp() &&
			   !tcgetattr(STDIN_FILENO, &usual);
	if (!view->reads_keys) {
		watch(view);
		return;
	}
	by_key = usual;
	by_key.c_lflag &= ~(tcflag_t)(ICANON | ECHO);
	by_key.c_cc[VMIN] = 1;
	tcsetattr(STDIN_FILENO, TCSANOW, &by_key);
	watch(view);
	tcsetattr(STDIN_FILENO, TCSANOW, &usual);
}

static bool take_flag(struct view *view, int flag)
{
	if (flag == FLAG_PID)
		return read_whole_number("--pid", optarg, 1, INT_MAX, &view->filter.pid);
	if (flag == 'd')
		return read_interval("--interval", optarg, &view->interval);
	if (flag == 'n')
		return read_whole_number("--count", optarg, 1, INT_MAX, &view->count);
	if (flag == FLAG_PROGRAM)
		view->filter.program = optarg;
	return flag != FLAG_BAD;
}

int top_main(int argc, char **argv)
{
	static const struct option flags[] = {
		{ "pid", required_argument, NULL, FLAG_PID },
		{ "program", required_argument, NULL, FLAG_PROGRAM },
		{ "interval", required_argument, NULL, 'd' },
		{ "count", required_argument, NULL, 'n' },
		{ "help", no_argument, NULL, 'h' },
		{ 0 },
	};
	struct view view = { .interval = 1 };
	int flag;

	while ((flag = next_flag(argc, argv, "+:d:n:h", flags)) != FLAG_END) {
		if (flag == 'h') {
			top_help();
			return EXIT_SUCCESS;
		}
		if (!take_flag(&view, flag))
			return EXIT_USAGE;
	}
	if (argv[optind + 1]) {
		say("top takes no argument such as '%s'; try 'sidelane top --help'",
		    argv[optind + 1]);
		return EXIT_USAGE;
	}
	if (!filter_is_possible(&view.filter))
		return EXIT_FAILURE;
	run(&view);
	return EXIT_SUCCESS;
}
