/* The sidelane command: picks a subcommand from its table. */
#include "commands.h"
#include "core/util.h"
#include "flags.h"
#include "say.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#ifndef PACKAGE_VERSION
#define PACKAGE_VERSION "unknown"
#endif

static const struct command {
	const char *name;
	const char *summary;
	int (*run)(int argc, char **argv);
	void (*help)(void);
} commands[] = {
	{ "run", "run a program under the shim", run_main, run_help },
	{ "stat", "list connections, what carries each, and why", stat_main, stat_help },
	{ "top", "show live what lanes are doing for each program", top_main, top_help },
	{ "off", "return running programs to TCP, and keep them there", switch_main, off_help },
	{ "on", "let them use lanes again", switch_main, on_help },
	{ "doctor", "check this host, or the path to another", doctor_main, doctor_help },
	{ "config", "show each setting and where it came from", config_main, config_help },
	{ "bench", "measure latency, throughput, message rate and connection rate", bench_main,
	  bench_help },
};

static const struct command *find_command(const char *name)
{
	const char *names[ARRAY_SIZE(commands) + 2] = { [ARRAY_SIZE(commands)] = "help" };

	for (size_t i = 0; i < ARRAY_SIZE(commands); i++) {
		if (!strcmp(commands[i].name, name))
			return &commands[i];
		names[i] = commands[i].name;
	}
	say_unknown(name[0] == '-' ? "option" : "command", name, names, "");
	return NULL;
}

static int help(const char *name)
{
	const struct command *command;

	if (name && strcmp(name, "help") != 0) {
		command = find_command(name);
		if (command)
			command->help();
		return command ? EXIT_SUCCESS : EXIT_USAGE;
	}
	puts("Usage: sidelane COMMAND [ARGUMENT...]\n"
	     "       sidelane --help | --version\n\n"
	     "Commands:");
	for (size_t i = 0; i < ARRAY_SIZE(commands); i++)
		printf("  %-8s %s\n", commands[i].name, commands[i].summary);
	puts("  help     show this text, or a command's own\n\n"
	     "Examples:\n"
	     "  sidelane run -- redis-server\n"
	     "  sidelane stat --summary\n"
	     "  sidelane doctor\n"
	     "  sidelane help stat");
	return EXIT_SUCCESS;
}

static int dispatch(int argc, char **argv)
{
	const struct command *command;

	if (argc < 2) {
		say("no command given; try 'sidelane --help'");
		return EXIT_USAGE;
	}
	if (!strcmp(argv[1], "help") || !strcmp(argv[1], "--help") || !strcmp(argv[1], "-h"))
		return help(argv[2]);
	if (!strcmp(argv[1], "--version")) {
		puts("sidelane " PACKAGE_VERSION);
		return EXIT_SUCCESS;
	}
	command = find_command(argv[1]);
	return command ? command->run(argc, argv) : EXIT_USAGE;
}

int main(int argc, char **argv)
{
	int status;

	/* A socket that got one of these numbers would be taken for a standard stream. */
	for (int fd = STDIN_FILENO; fd <= STDERR_FILENO && argc > 1 && strcmp(argv[1], "run") != 0;
	     fd++)
		if (fcntl(fd, F_GETFD) < 0 && open("/dev/null", O_RDONLY) < 0)
			return EXIT_FAILURE;
	setvbuf(stdout, NULL, _IOLBF, 0);
	status = dispatch(argc, argv);
	if (status || (!fflush(stdout) && !ferror(stdout)))
		return status;
	say("cannot write to standard output");
	return EXIT_FAILURE;
}
