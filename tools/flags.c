/* Wraps getopt_long, whose own messages would print whatever they were given. */
#include "flags.h"

#include "say.h"
#include "settings/words.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define INTERVAL_MIN 0.1
#define INTERVAL_MAX 86400
#define FLAGS_MAX 24

void say_unknown(const char *what, const char *word, const char *const *known, const char *command)
{
	size_t dashes = strspn(word, "-");
	const char *nearest = word_nearest(known, word + dashes, strcspn(word + dashes, "="), NULL);

	if (nearest && dashes != 1)
		say("unknown %s '%s'; did you mean '%s%s'?", what, word, dashes ? "--" : "",
		    nearest);
	else
		say("unknown %s '%s'; try 'sidelane %s%s--help'", what, word, command,
		    *command ? " " : "");
}

int next_flag(int argc, char **argv, const char *letters, const struct option *flags)
{
	const char *names[FLAGS_MAX + 1] = { NULL };
	char letter[] = { '-', '\0', '\0' };
	int first = optind;
	int flag;

	opterr = 0;
	flag = getopt_long(argc - 1, argv + 1, letters, flags, NULL);
	if (flag == ':') {
		say("%s needs a value", argv[optind]);
		return FLAG_BAD;
	}
	if (flag != '?')
		return flag;
	for (size_t i = 0; i < FLAGS_MAX && flags[i].name; i++)
		names[i] = flags[i].name;
	letter[1] = (char)optopt;
	if (optopt && optind > first && !strncmp(argv[optind], "--", 2) &&
	    strchr(argv[optind], '='))
		say("%.*s takes no value", (int)strcspn(argv[optind], "="), argv[optind]);
	else
		say_unknown("option", optopt ? letter : argv[optind], names, argv[1]);
	return FLAG_BAD;
}

bool read_whole_number(const char *flag, const char *text, long least, long most, long *number)
{
	char *end;

	*number = strtol(text, &end, 10);
	if (end != text && !*end && *number >= least && *number <= most)
		return true;
	say("%s takes a number from %ld to %ld, not '%s'", flag, least, most, text);
	return false;
}

bool read_interval(const char *flag, const char *text, double *seconds)
{
	char *end;

	*seconds = strtod(text, &end);
	return (!*end && *seconds >= INTERVAL_MIN && *seconds <= INTERVAL_MAX) ||
	       !say("%s takes seconds from %g to %d, not '%s'", flag, INTERVAL_MIN, INTERVAL_MAX,
		    text);
}
