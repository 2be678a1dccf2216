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

#define FAULT_MAX 512
/* As a shell's. */
#define EXIT_CANNOT_RUN 126
#define EXIT_NOT_FOUND 127

void run_help(void)
{
	puts("Usage: sidelane run [OPTION...] [--] PROGRAM [ARGUMENT...]\n\n"
	     "Runs a program with Sidelane's library, the shim, preloaded. If the other end of a busy\n"
	     "TCP connection runs under Sidelane too, the connection moves to a lane: shared memory\n"
	     "within a host, or RDMA between two hosts.\n");
	print_setting_flags();
	puts("\nExamples:\n"
	     "  sidelane run -- redis-server\n"
	     "  sidelane run --log info -- iperf3 -c HOST\n"
	     "  sidelane run --mode eager --lanes rdma -- psql -h HOST\n\n"
	     "A mistake in the config file, the key file or a variable is printed, and the program\n"
	     "starts on plain TCP. The pid, the signals and the exit status are the program's own.\n"
	     "If it does not start, the status is 2 for a wrong flag, 126 if it cannot be run and 127\n"
	     "if it is not found. sidelane.conf(5) explains each setting.");
}

/* Holds each fault back until the next comes, so that the last can say what happens now. */
static void hold_fault(const char *text, void *held)
{
	if (*(char *)held)
		say("%s", (char *)held);
	snprintf(held, FAULT_MAX, "%s", text);
}

static void warn_of_surprises(const struct settings *settings, const char *binary)
{
	const char *obstacle = binary ? program_obstacle(binary) : NULL;

	if (obstacle)
		say("warning: %s %s; expect it to stay on TCP", binary, obstacle);
	if (settings->values[SETTING_MODE].number == SET_DIRECT && getenv("RDMAV_FORK_SAFE"))
		say("warning: RDMAV_FORK_SAFE is set, but in direct mode a forked child cannot use "
		    "its parent's connections; run a server that accepts and then forks in the default mode");
	if (unwritable_log(settings))
		say("warning: this user cannot write the log file %s", unwritable_log(settings));
}

/*
 * Sets up the environment for the program, which starts whatever goes wrong here. The shim is
 * loaded even with faulty settings: it finds the same faults, stays off, and lets sidelane stat
 * see why.
 */
static void prepare(const char *name, struct settings_request request)
{
	static struct settings settings;
	char fault[FAULT_MAX] = "";
	const char *binary;
	int error = 0;

	request.complain = hold_fault;
	request.context = fault;
	program_names(name, request.program);
	binary = request.program[PROGRAM_NAMES - 1];
	if (settings_load(&settings, &request))
		say("%s; starting %s on TCP", fault, name);
	if (!export_flags(&settings, &request) ||
	    (*fault || settings.refused_rules ? setenv(REPORTED_VARIABLE, "1", 1)
					      : unsetenv(REPORTED_VARIABLE)))
		error = -ENOMEM;
	if (!error && binary && program_needs_libasan(binary))
		error = shim_allow_before_asan();
	if (!error)
		error = shim_preload();
	if (error)
		say("cannot load the shim: %s; starting %s on TCP", shim_error(error), name);
	else if (!*fault)
		warn_of_surprises(&settings, binary);
}

static int become(char **argv, const struct settings_request *request)
{
	int error;

	if (settings_check_flags(request))
		return EXIT_USAGE;
	prepare(argv[0], *request);
	execvp(argv[0], argv);
	error = errno;
	say("cannot run '%s': %s", argv[0], strerror(error));
	return error == ENOENT ? EXIT_NOT_FOUND : EXIT_CANNOT_RUN;
}

int run_main(int argc, char **argv)
{
	static const struct option flags[] = { { "help", no_argument, NULL, 'h' }, { 0 } };
	struct settings_request request = { .complain = say_complaint,
					    .on_refusal = say_complaint };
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
