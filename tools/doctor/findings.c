/* Prints findings as they come, or keeps them for one JSON object. */
#include "colour.h"
#include "doctor/doctor.h"
#include "json.h"

#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#define TEXT_MAX 640

static const char *const verdict_names[] = { "ok", "warning", "problem" };
static unsigned int counts[VERDICT_PROBLEM + 1];
static enum verdict last_verdict;
static const char *conclusion = "";
static bool wants_json;
static json_t *findings;
static json_t *last_fixes;

void findings_begin(bool as_json)
{
	wants_json = as_json;
	findings = as_json ? json_array() : NULL;
}

#define COMPOSE(text, format)                                     \
	do {                                                      \
		va_list arguments;                                \
		va_start(arguments, format);                      \
		vsnprintf(text, sizeof(text), format, arguments); \
		va_end(arguments);                                \
		make_printable(text);                             \
	} while (0)

void find(enum verdict verdict, const char *check, const char *format, ...)
{
	static const enum colour colours[] = { COLOUR_GOOD, COLOUR_WARNING, COLOUR_BAD };
	char text[TEXT_MAX];
	json_t *finding;

	COMPOSE(text, format);
	counts[verdict]++;
	last_verdict = verdict;
	if (!wants_json) {
		printf("%s%-7s%s  %-11s  %s\n", colour(colours[verdict]), verdict_names[verdict],
		       colour(COLOUR_PLAIN), check, text);
		return;
	}
	finding = json_pack("{ss ss ss s[]}", "check", check, "verdict", verdict_names[verdict],
			    "text", text, "fixes");
	last_fixes =
		json_array_append_new(findings, finding) ? NULL : json_object_get(finding, "fixes");
}

void suggest(const char *note, const char *format, ...)
{
	char text[TEXT_MAX];

	COMPOSE(text, format);
	if (wants_json)
		json_array_append_new(last_fixes,
				      json_pack("{ss ss?}", "command", text, "note", note));
	else
		printf("%20s  %s%s%s%s%s\n",
		       last_verdict == VERDICT_OK ? "optional:" : "fix:", colour(COLOUR_BOLD), text,
		       colour(COLOUR_PLAIN), note ? "  # " : "", note ? note : "");
}

unsigned int findings_problems(void)
{
	return counts[VERDICT_PROBLEM];
}

void findings_conclude(const char *sentence)
{
	conclusion = sentence;
}

int findings_end(void)
{
	unsigned int problems = counts[VERDICT_PROBLEM];
	unsigned int warnings = counts[VERDICT_WARNING];

	if (!wants_json)
		printf("\n%u problem%s and %u warning%s.%s%s\n", problems, problems == 1 ? "" : "s",
		       warnings, warnings == 1 ? "" : "s", *conclusion ? " " : "", conclusion);
	else if (!json_print(json_pack("{sb so}", "ok", !problems, "findings", findings), false))
		return EXIT_FAILURE;
	return problems ? EXIT_FAILURE : EXIT_SUCCESS;
}

const char *quote(char to[QUOTED_MAX], const char *word)
{
	static const char plain[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"
				    "0123456789_-.:/";
	char *at = to;

	if (*word && !word[strspn(word, plain)])
		return word;
	*at++ = '\'';
	for (; *word && at + sizeof("'\\'''") < to + QUOTED_MAX; word++)
		at = *word == '\'' ? stpcpy(at, "'\\''") : mempcpy(at, word, 1);
	stpcpy(at, "'");
	return to;
}
