/* The subcommands of sidelane, and their exit statuses. */
#ifndef SIDELANE_TOOLS_COMMANDS_H
#define SIDELANE_TOOLS_COMMANDS_H

#define EXIT_USAGE 2

/* Each gets the whole command line, with its own name in argv[1], and returns the exit status. */
int bench_main(int argc, char **argv);
void bench_help(void);
int config_main(int argc, char **argv);
void config_help(void);
int doctor_main(int argc, char **argv);
void doctor_help(void);
int run_main(int argc, char **argv);
void run_help(void);
int stat_main(int argc, char **argv);
void stat_help(void);
int switch_main(int argc, char **argv);
void off_help(void);
void on_help(void);
int top_main(int argc, char **argv);
void top_help(void);

#endif
