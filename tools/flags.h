/* Reads a subcommand's flags, and says what was probably meant by a wrong one. */
#ifndef SIDELANE_TOOLS_FLAGS_H
#define SIDELANE_TOOLS_FLAGS_H

#include <getopt.h>
#include <stdbool.h>

#define FLAG_END (-1)
#define FLAG_BAD '?'

/* getopt_long for the command named in argv[1]. It has said what is wrong if it returns FLAG_BAD.
 */
int next_flag(int argc, char **argv, const char *letters, const struct option *flags);
/* known ends with NULL. command is the one whose help would tell more, or empty. */
void say_unknown(const char *what, const char *word, const char *const *known, const char *command);
/* False, with a line said, unless text is a whole number from least to most. */
bool read_whole_number(const char *flag, const char *text, long least, long most, long *number);
/* The same for the seconds between two updates of a view. */
bool read_interval(const char *flag, const char *text, double *seconds);

#endif
