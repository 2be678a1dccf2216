/* sidelane config: each setting's value, and where it came from. */
#include "colour.h"
#include "commands.h"
#include "config/setting_flags.h"
#include "json.h"
#include "run/program.h"
#include "say.h"
#include "settings/tuning.h"

#include <stdlib.h>
#include <string.h>

#define TEXT_MAX (PATH_MAX + 64)

enum {
	FLAG_PROGRAM = FIRST_OWN_FLAG,
	FLAG_PEER,
	FLAG_PORT,
	FLAG_REFERENCE,
};

struct question {
	struct settings_request request;
	union addr peer;
	long port;
	bool json;
};

void config_help(void)
{
	puts("Usage: sidelane config [OPTION...]\n\n"
	     "Checks the settings, and shows each one's value and where it came from.\n\n"
	     "  --program NAME       as they are for this program\n"
	     "  --peer ADDRESS       and for a connection to or from this address,\n"
	     "  --port PORT          whose server has this port\n"
	     "  -J, --json           print one JSON object\n"
	     "  --reference FORM     print the settings' documentation, as man or markdown\n\n"
	     "It also takes the flags of sidelane run:");
	print_setting_flags();
	puts("\nExamples:\n"
	     "  sidelane config\n"
	     "  sidelane config --config new.conf\n"
	     "  sidelane config --program postgres --peer 192.0.2.7 --port 5432\n\n"
	     "The status is 1 if a setting is wrong, and 2 for bad usage. See sidelane.conf(5).");
}

static void note_rule(const struct rule_line *line, void *rules)
{
	const struct setting_info *info = &setting_table[line->setting];
	char value[TEXT_MAX];

	info->format(value, sizeof(value), line->number, line->path);
	json_array_append_new(rules, json_pack("{so si ss so}", "rule", json_text(line->rule),
					       "line", (int)line->line, "name", info->name, "value",
					       json_text(value)));
}

static json_t *describe(const struct settings *settings, enum setting setting)
{
	static const char *const sources[] = {
		[FROM_DEFAULT] = "default",   [FROM_FILE] = "file", [FROM_PROGRAM_RULE] = "rule",
		[FROM_VARIABLE] = "variable", [FROM_FLAG] = "flag", [FROM_CONNECTION_RULE] = "rule",
	};
	const struct setting_info *info = &setting_table[setting];
	const struct value *value = &settings->values[setting];
	char text[TEXT_MAX];
	char origin[TEXT_MAX] = "";

	info->format(text, sizeof(text), value->number, settings_path(settings, setting));
	if (value->line)
		snprintf(origin, sizeof(origin), "%s:%u", settings->file, value->line);
	else if (value->source == FROM_VARIABLE)
		snprintf(origin, sizeof(origin), "%s", info->variable);
	else if (value->source == FROM_FLAG)
		snprintf(origin, sizeof(origin), "--%s", setting_flag(setting));
	return json_pack("{ss so ss so}", "name", info->name, "value", json_text(text), "source",
			 sources[value->source], "origin",
			 *origin ? json_text(origin) : json_null());
}

/* Lists those of rsocket's own settings that are set. Returns how many are wrong. */
static unsigned int describe_tuning(json_t *list)
{
	struct tuned tuning[TUNABLES];
	unsigned int faults = tuning_read(tuning, say_complaint, NULL);

	for (const struct tuned *each = tuning; each < tuning + TUNABLES; each++)
		if (each->origin)
			json_array_append_new(
				list, json_pack("{ss so ss ss}", "name", each->name, "value",
						json_sprintf("%u", each->number), "source",
						each->is_variable ? "variable" : "file", "origin",
						each->origin));
	return faults;
}

/* It lasts until the next call with the same buffer. */
static const char *field(char buffer[TEXT_MAX], const json_t *object, const char *key,
			 const char *if_empty)
{
	const char *text = json_string_value(json_object_get(object, key));

	return text && *text ? escape(buffer, TEXT_MAX, text) : if_empty;
}

static void print_table(const json_t *settings, const char *heading)
{
	char texts[4][TEXT_MAX];
	const json_t *each;
	size_t i;

	printf("%s%-15s %-20s FROM%s\n", colour(COLOUR_BOLD), heading, "VALUE",
	       colour(COLOUR_PLAIN));
	json_array_foreach(settings, i, each) {
		const char *origin = field(texts[3], each, "origin", "");

		printf("%-15s %-20s %s%s%s\n", field(texts[0], each, "name", ""),
		       field(texts[1], each, "value", "(none)"),
		       field(texts[2], each, "source", ""), *origin ? " " : "", origin);
	}
}

static void print_text(const json_t *report)
{
	const json_t *tuning = json_object_get(report, "rsocket");
	const json_t *rules = json_object_get(report, "rules");
	char texts[3][TEXT_MAX];
	const json_t *each;
	size_t i;

	print_table(json_object_get(report, "settings"), "SETTING");
	if (json_array_size(tuning)) {
		puts("\nrsocket's own settings, for the r* API and direct mode:");
		print_table(tuning, "NAME");
	}
	printf("\nConfig file: %s\n", field(texts[0], report, "file", "none"));
	json_array_foreach(rules, i, each)
		printf("  line %d: [%s] %s = %s\n",
		       (int)json_integer_value(json_object_get(each, "line")),
		       field(texts[0], each, "rule", ""), field(texts[1], each, "name", ""),
		       field(texts[2], each, "value", ""));
}

static int answer(struct question *question)
{
	static struct settings settings;
	json_t *rules = json_array();
	json_t *list = json_array();
	json_t *tuning = json_array();
	json_t *report;

	question->request.context = rules;
	report = json_pack("{so so so}", "settings", list, "rules", rules, "rsocket", tuning);
	if (!report || settings_load(&settings, &question->request) + describe_tuning(tuning)) {
		json_decref(report);
		return EXIT_FAILURE;
	}
	if ((question->peer.sa.sa_family || question->port) &&
	    settings.values[SETTING_MODE].number != SET_DIRECT)
		settings_apply_rules(&settings,
				     question->peer.sa.sa_family ? &question->peer : NULL,
				     (uint16_t)question->port, settings.values);
	for (enum setting setting = 0; setting < SETTINGS; setting++)
		json_array_append_new(list, describe(&settings, setting));
	json_object_set_new(report, "file", settings.file ? json_text(settings.file) : json_null());
	if (question->json)
		return json_print(report, false) ? EXIT_SUCCESS : EXIT_FAILURE;
	print_text(report);
	json_decref(report);
	return EXIT_SUCCESS;
}

static bool read_peer(union addr *peer, const char *text)
{
	struct subnet subnet;

	if (strchr(text, '/') || !subnet_parse(&subnet, text))
		return !say("--peer takes an IPv4 or IPv6 address, not '%s'", text);
	*peer = addr_from_ip6(&subnet.ip, 0);
	return true;
}

static bool take_flag(struct question *question, int flag)
{
	if (flag == FLAG_PROGRAM)
		program_names(optarg, question->request.program);
	if (flag == FLAG_PEER)
		return read_peer(&question->peer, optarg);
	if (flag == FLAG_PORT)
		return read_whole_number("--port", optarg, 1, UINT16_MAX, &question->port);
	if (flag == FLAG_REFERENCE)
		return print_reference(optarg) || !say("--reference takes man or markdown");
	question->json |= flag == 'J';
	return flag != FLAG_BAD;
}

int config_main(int argc, char **argv)
{
	static const struct option flags[] = {
		{ "program", required_argument, NULL, FLAG_PROGRAM },
		{ "peer", required_argument, NULL, FLAG_PEER },
		{ "port", required_argument, NULL, FLAG_PORT },
		{ "reference", required_argument, NULL, FLAG_REFERENCE },
		{ "json", no_argument, NULL, 'J' },
		{ "help", no_argument, NULL, 'h' },
		{ 0 },
	};
	struct question question = {
		.request = { .program = { "" }, .complain = say_complaint, .on_rule = note_rule }
	};
	int flag;

	while ((flag = next_own_flag(argc, argv, ":Jh", flags, &question.request)) != FLAG_END) {
		if (flag == 'h')
			config_help();
		if (!take_flag(&question, flag))
			return EXIT_USAGE;
		if (flag == 'h' || flag == FLAG_REFERENCE)
			return EXIT_SUCCESS;
	}
	if (argv[optind + 1]) {
		say("config takes no argument such as '%s'; try 'sidelane config --help'",
		    argv[optind + 1]);
		return EXIT_USAGE;
	}
	return answer(&question);
}
