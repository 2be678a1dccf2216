/* sidelane config: each setting's value, and where it came from. */
#include "colour.h"
#include "commands.h"
#include "config/running.h"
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
	FLAG_PID,
	FLAG_PEER,
	FLAG_PORT,
	FLAG_REFERENCE,
};

struct question {
	struct settings_request request;
	union addr peer;
	long port;
	long pid;
	bool json;
	bool has_refused_rules;
};

void config_help(void)
{
	puts("Usage: sidelane config [OPTION...]\n\n"
	     "Checks the settings, and shows each one's value and where it came from.\n\n"
	     "  --pid PID            those that this running process uses\n"
	     "  --program NAME       as they would be for this program\n"
	     "  --peer ADDRESS       and for a connection to or from this address,\n"
	     "  --port PORT          whose server has this port\n"
	     "  -J, --json           print one JSON object\n"
	     "  --reference FORM     print the settings' documentation, as man or markdown\n\n"
	     "It also takes the flags of sidelane run:");
	print_setting_flags();
	puts("\nExamples:\n"
	     "  sidelane config\n"
	     "  sidelane config --pid 4211\n"
	     "  sidelane config --config new.conf\n"
	     "  sidelane config --program postgres --peer 192.0.2.7 --port 5432\n\n"
	     "The status is 1 if a setting or rule is wrong, and 2 for bad usage. See sidelane.conf(5).");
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

	if (json_object_get(report, "pid"))
		printf("Process %d (%s) uses the settings that it read when it started.%s\n\n",
		       (int)json_integer_value(json_object_get(report, "pid")),
		       field(texts[0], report, "process", ""),
		       json_is_true(json_object_get(report, "switched_off"))
			       ? "\nIt is switched off, and stays on TCP until 'sidelane on'."
			       : "");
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

static void describe_all(json_t *report, const struct settings *settings)
{
	for (enum setting setting = 0; setting < SETTINGS; setting++)
		json_array_append_new(json_object_get(report, "settings"),
				      describe(settings, setting));
	json_object_set_new(report, "file",
			    settings->file ? json_text(settings->file) : json_null());
}

static bool describe_defaults_and_process(json_t *report, pid_t pid)
{
	static struct settings defaults;
	const char *path;

	for (enum setting setting = 0; setting < SETTINGS; setting++)
		setting_table[setting].parse(setting_table[setting].preset,
					     &defaults.values[setting].number, &path);
	describe_all(report, &defaults);
	return describe_running(report, pid);
}

static bool describe_new_process(json_t *report, struct question *question)
{
	static struct settings settings;

	question->request.context = json_object_get(report, "rules");
	if (settings_load(&settings, &question->request) +
	    describe_tuning(json_object_get(report, "rsocket")))
		return false;
	question->has_refused_rules = settings.refused_rules;
	if ((question->peer.sa.sa_family || question->port) &&
	    settings.values[SETTING_MODE].number != SET_DIRECT)
		settings_apply_rules(&settings,
				     question->peer.sa.sa_family ? &question->peer : NULL,
				     (uint16_t)question->port, settings.values);
	describe_all(report, &settings);
	return true;
}

static int answer(struct question *question)
{
	json_t *report = json_pack("{s[] s[] s[]}", "settings", "rules", "rsocket");
	bool is_printed = true;

	if (!report || !(question->pid ? describe_defaults_and_process(report, (pid_t)question->pid)
				       : describe_new_process(report, question))) {
		json_decref(report);
		return EXIT_FAILURE;
	}
	if (question->json) {
		is_printed = json_print(report, false);
	} else {
		print_text(report);
		json_decref(report);
	}
	return is_printed && !question->has_refused_rules ? EXIT_SUCCESS : EXIT_FAILURE;
}

/* Whether a flag asks what a new process would use. */
static bool supposes(const struct question *question)
{
	bool any = question->request.file || *question->request.program[0] ||
		   question->peer.sa.sa_family || question->port;

	for (enum setting setting = 0; setting < SETTINGS; setting++)
		any |= question->request.flags[setting] != NULL;
	return any;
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
	if (flag == FLAG_PID)
		return read_whole_number("--pid", optarg, 1, INT_MAX, &question->pid);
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
		{ "pid", required_argument, NULL, FLAG_PID },
		{ "peer", required_argument, NULL, FLAG_PEER },
		{ "port", required_argument, NULL, FLAG_PORT },
		{ "reference", required_argument, NULL, FLAG_REFERENCE },
		{ "json", no_argument, NULL, 'J' },
		{ "help", no_argument, NULL, 'h' },
		{ 0 },
	};
	struct question question = { .request = { .program = { "" },
						  .complain = say_complaint,
						  .on_refusal = say_complaint,
						  .on_rule = note_rule } };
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
	if (question.pid && supposes(&question)) {
		say("--pid shows what a process already uses, so only --json goes with it");
		return EXIT_USAGE;
	}
	return answer(&question);
}
