/* sidelane run: checks the settings, and becomes a program under the shim. */
#include "commands.h"
#include "config/setting_flags.h"
#include "run/program.h"
#include "say.h"
#include "shim_path.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* As a shell's. */
#define EXIT_CANNOT_RUN 126
#define EXIT_NOT_FOUND 127

void run_help(void)
{
	puts("Usage: sidelane run [OPTION...] [--] PROGRAM [ARGUMENT...]\n\n"
	     "Runs a program under the shim. Its busy TCP connections move to shared memory or RDMA\n"
	     "if the other end runs under Sidelane too.\n");
	print_setting_flags();
	puts("\nExamples:\n"
	     "  sidelane run -- redis-server\n"
	     "  sidelane run --log info -- iperf3 -c HOST\n"
	     "  sidelane run --mode eager --lanes rdma -- psql -h HOST\n\n"
	     "The pid, the signals and the status are the program's own. If it cannot start, the\n"
	     "status is 2 for bad usage or settings, 126 if it cannot be run and 127 if it is not found.");
}

static int become(char **argv, struct settings_request *request)
{
	static struct settings settings;
	const char *binary;
	const char *obstacle;
	int error;

	program_names(argv[0], request->program);
	binary = request->program[PROGRAM_NAMES - 1];
	obstacle = binary ? program_obstacle(binary) : NULL;
	if (settings_load(&settings, request))
		return EXIT_USAGE;
	error = export_flags(&settings, request) ? shim_preload() : -ENOMEM;
	if (!error && binary && program_needs_libasan(binary))
		error = shim_allow_before_asan();
	if (error) {
		say("cannot load the shim: %s", shim_error(error));
		return EXIT_CANNOT_RUN;
	}
	if (obstacle)
		say("warning: %s %s; expect it to stay on TCP", binary, obstacle);
	if (settings.values[SETTING_MODE].number == SET_DIRECT && getenv("RDMAV_FORK_SAFE"))
		say("warning: RDMAV_FORK_SAFE is set, but in direct mode a forked child cannot use "
		    "its parent's connections; run a server that accepts and then forks in the default mode");
	if (unwritable_log(&settings))
		say("warning: cannot write the log %s", unwritable_log(&settings));
	execvp(argv[0], argv);
	error = errno;
	say("cannot run '%s': %s", argv[0], strerror(error));
	return error == ENOENT ? EXIT_NOT_FOUND : EXIT_CANNOT_RUN;
}

int run_main(int argc, char **argv)
{
	static const struct option flags[] = { { "help", no_argument, NULL, 'h' }, { 0 } };
	struct settings_request request = { .complain = say_complaint };
	int flag = next_own_flag(argc, argv, "+:h", flags, &request);

	if (flag == 'h')
		run_help();
	if (flag != FLAG_END)
		return flag == 'h' ? EXIT_SUCCESS : EXIT_USAGE;
	if (!argv[optind + 1]) {
		say("no program given; try 'sidelane run --help'");
		return EXIT_USAGE;
	}
	return become(argv + optind + 1, &request);
}
