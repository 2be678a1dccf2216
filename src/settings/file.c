/*
 * Parses the config file. inih would not do: it cuts lines at 200 bytes and sections at 50, knows
 * no quotes, and takes an indented line for the rest of the one before.
 */
#include "core/os.h"
#include "settings/names.h"
#include "settings/text.h"
#include "settings/words.h"

#include <stdio.h>
#include <string.h>

#define COMMENTS "#;"

enum keyword {
	BY_PROGRAM,
	BY_SUBNET,
	BY_PORT,
	GENERAL, /* and those after it */
};

static const char *const keywords[] = { "program",  "subnet",  "port",	  "global",
					"sidelane", "default", "general", NULL };

struct parser {
	struct loader *loader;
	size_t size;
	struct clause *clauses; /* the next free one */
	struct own_names own_names;
	/* Of the present section. */
	struct name_list programs;
	const char *lone_address; /* the title's last word, if that is an address without /BITS */
	bool is_bad;
	struct rule rule;
};

static bool is_one_of(char letter, const char *letters)
{
	return letter && strchr(letters, letter);
}

static bool is_rest_blank(const char *text)
{
	text += strspn(text, BLANKS);
	return !*text || strchr(COMMENTS, *text);
}

static bool make_room_for_rules(struct parser *parser)
{
	struct settings *settings = parser->loader->settings;
	size_t rules = settings_rules_max(parser->size);

	if (!settings->rules) {
		settings->rules = os_map(settings_rules_size(parser->size));
		parser->clauses = settings->rules ? (void *)(settings->rules + rules) : NULL;
	}
	if (!settings->rules)
		loader_complain(parser->loader, NULL, "there is no memory for the rules");
	return settings->rules;
}

/* Applies a netmask such as 255.255.0.0 to the address before it. False if the word is none. */
static bool take_netmask(struct parser *parser, const char *word)
{
	struct subnet *last = parser->lone_address ? &parser->clauses[-1].subnet : NULL;
	struct subnet mask;
	uint32_t hosts;

	if (!last || !IN6_IS_ADDR_V4MAPPED(&last->ip) || strncmp(word, "255.", 4) != 0 ||
	    strchr(word, '/') || !subnet_parse(&mask, word))
		return false;
	hosts = ~ntohl(mask.ip.s6_addr32[3]);
	if (hosts & (hosts + 1))
		return false;
	last->bits -= (unsigned int)__builtin_popcount(hosts);
	parser->lone_address = NULL;
	return true;
}

/* An address that ends in zero, with no netmask after it, was probably meant as a network. */
static void end_address(struct parser *parser)
{
	if (parser->lone_address && !parser->clauses[-1].subnet.ip.s6_addr[15])
		loader_refuse_rule(parser->loader, parser->lone_address,
				   "looks like a network: add its /BITS, as in 192.0.2.0/24");
	parser->lone_address = NULL;
}

static bool add_clause(struct parser *parser, enum keyword keyword, char *word)
{
	struct clause clause = { .is_subnet = keyword == BY_SUBNET };

	if (clause.is_subnet && take_netmask(parser, word))
		return true;
	end_address(parser);
	/* Or the rule would hold for more than was meant. */
	if (keyword == BY_PROGRAM &&
	    (subnet_parse(&clause.subnet, word) || port_range_parse(&clause.ports, word))) {
		loader_complain(parser->loader, NULL,
				"\"" SHOWN "\" needs the word subnet or port before it", word);
		return false;
	}
	if (keyword == BY_PROGRAM) {
		name_list_add(&parser->programs, parser->loader, &parser->own_names, word);
		return true;
	}
	name_list_end(&parser->programs, parser->loader);
	if (clause.is_subnet ? !subnet_parse(&clause.subnet, word)
			     : !port_range_parse(&clause.ports, word)) {
		loader_complain(parser->loader, word_nearest(keywords, word, strlen(word), NULL),
				"\"" SHOWN "\" is no %s", word,
				clause.is_subnet
					? "subnet, such as 192.0.2.0/24 or 2001:db8::/32"
					: "port from 1 to 65535, or range such as 6379-6390");
		return false;
	}
	if (!make_room_for_rules(parser))
		return false;
	if (!parser->rule.clause_count++)
		parser->rule.clauses = parser->clauses;
	*parser->clauses++ = clause;
	if (clause.is_subnet && !strchr(word, '/'))
		parser->lone_address = word;
	return true;
}

/* Cuts the next word out of *text, which is left at what follows. NULL at the end. */
static char *next_word(char **text)
{
	char *word = *text + strspn(*text, BLANKS ",");
	bool quoted = is_one_of(*word, QUOTES);
	char *end = quoted ? strchrnul(word + 1, *word) : word + strcspn(word, BLANKS ",");

	if (!*word)
		return NULL;
	*text = end + (*end != '\0');
	*end = '\0';
	return word + quoted;
}

/* Passes a keyword and any colon or equals sign after it. -1 if none is there. */
static int next_keyword(char **text)
{
	char *word = *text + strspn(*text, BLANKS ",");
	size_t size = strcspn(word, BLANKS ":=" QUOTES);
	int keyword = word_find(keywords, word, size);

	if (keyword < 0)
		return -1;
	word += size + strspn(word + size, BLANKS);
	/* An IPv6 address may begin with two colons. */
	*text = word + (*word == '=' || (*word == ':' && strspn(word, ":") != 2));
	return keyword;
}

/* Reads the rest of a rule's title, whose first keyword has been passed. */
static bool parse_rule(struct parser *parser, int keyword, char *text)
{
	unsigned int ended = 0; /* a bit for each keyword that another has followed */

	for (bool owed = true; owed || text[strspn(text, BLANKS ",")] != '#';) {
		int next = owed ? -1 : next_keyword(&text);
		char *word = next < 0 ? next_word(&text) : NULL;

		if (next >= GENERAL || (!word && owed)) {
			loader_complain(parser->loader, NULL, "[" SHOWN "] is incomplete",
					parser->loader->title);
			return false;
		}
		owed = next >= 0;
		if (!owed && (!word || !add_clause(parser, (enum keyword)keyword, word)))
			return !word;
		if (!owed || next == keyword)
			continue;
		if (ended & 1U << next)
			loader_refuse_rule(
				parser->loader, keywords[next],
				"comes twice, but a title is one rule: give each its own section");
		ended |= 1U << keyword;
		keyword = next;
	}
	return true;
}

static bool parse_title(struct parser *parser, char *text)
{
	int keyword = next_keyword(&text);

	if (keyword >= GENERAL && !*text)
		return true;
	if (keyword < 0 || keyword >= GENERAL) {
		loader_complain(
			parser->loader,
			keyword < 0 ? word_nearest(keywords, text, strcspn(text, BLANKS ":="), NULL)
				    : NULL,
			"[" SHOWN "] is not [global], nor a rule by program, subnet or port",
			parser->loader->title);
		return false;
	}
	if (!parse_rule(parser, keyword, text))
		return false;
	end_address(parser);
	name_list_end(&parser->programs, parser->loader);
	return true;
}

static bool section_applies(const struct parser *parser)
{
	return !parser->is_bad && !parser->loader->is_rule_refused &&
	       name_list_has_us(&parser->programs);
}

static void end_section(struct parser *parser)
{
	struct settings *settings = parser->loader->settings;

	if (parser->rule.clause_count && section_applies(parser))
		settings->rules[settings->rule_count++] = parser->rule;
	parser->rule = (struct rule){ 0 };
	parser->programs = (struct name_list){ 0 };
	parser->loader->is_rule_refused = false;
	parser->lone_address = NULL;
}

static void begin_section(struct parser *parser, char *text)
{
	char *end = strchr(text, ']');

	end_section(parser);
	parser->is_bad = !end || !is_rest_blank(end + 1);
	if (parser->is_bad) {
		loader_complain(parser->loader, NULL, "a section's line must end with ]");
		return;
	}
	*end = '\0';
	text = text_trim(text + 1);
	snprintf(parser->loader->title, sizeof(parser->loader->title), "%s", text);
	parser->is_bad = !parse_title(parser, text);
	parser->loader->source = parser->rule.clause_count   ? FROM_CONNECTION_RULE
				 : parser->programs.is_begun ? FROM_PROGRAM_RULE
							     : FROM_FILE;
}

/*
 * In a path, a comment's sign is text unless a blank comes before it. So is a semicolon between two
 * words, which may be meant as a list. NULL if a quote is open.
 */
static char *cut_value(char *text, bool may_be_path)
{
	char *end;

	if (is_one_of(*text, QUOTES)) {
		end = strchr(text + 1, *text);
		if (!end || !is_rest_blank(end + 1))
			return NULL;
		*end = '\0';
		return text_trim(text + 1);
	}
	for (end = text; *end; end++)
		if (strchr(COMMENTS, *end) &&
		    (end == text || strchr(BLANKS, end[-1]) ||
		     (!may_be_path &&
		      (*end == '#' || is_rest_blank(end + 1) || strchr(BLANKS, end[1])))))
			break;
	*end = '\0';
	return text_trim(text);
}

static int find_setting(struct loader *loader, const char *name)
{
	const char *names[SETTINGS + 1] = { NULL };
	const char *variables[SETTINGS + 1] = { NULL };
	int found;

	for (size_t i = 0; i < SETTINGS; i++) {
		names[i] = setting_table[i].name;
		variables[i] = setting_table[i].variable;
	}
	found = MAX(word_find(names, name, strlen(name)), word_find(variables, name, strlen(name)));
	if (found < 0)
		loader_complain(loader, word_nearest(names, name, strlen(name), NULL),
				"\"" SHOWN "\" is no setting", name);
	return found;
}

static void keep(struct parser *parser, const struct rule_line *line)
{
	struct loader *loader = parser->loader;
	bool by_connection = loader->source == FROM_CONNECTION_RULE;
	bool is_direct = line->setting == SETTING_MODE && line->number == SET_DIRECT;

	if (is_one_of(*line->path, "~" QUOTES)) {
		loader_complain(loader, NULL,
				"write the path in full, with any quotes around the whole value");
		return;
	}
	if (by_connection && (line->setting >= RULE_SETTINGS || is_direct)) {
		loader_complain(loader, NULL, "%s holds for a whole process, not by subnet or port",
				is_direct ? "mode = direct" : setting_table[line->setting].name);
		return;
	}
	if (loader->source != FROM_FILE && !loader->is_rule_refused && loader->request->on_rule)
		loader->request->on_rule(line, loader->request->context);
	if (by_connection)
		parser->rule.values[line->setting] =
			(struct value){ line->number, loader->source, line->line };
	else if (section_applies(parser))
		loader_set(loader, line->setting, line->number, line->path);
}

static void parse_assignment(struct parser *parser, char *text)
{
	struct loader *loader = parser->loader;
	struct rule_line line = { .rule = parser->loader->title, .line = loader->line };
	char *value = text + strcspn(text, "=:");
	int found;

	if (!*value) {
		loader_complain(loader, NULL, "\"" SHOWN "\" is not NAME = VALUE", text);
		return;
	}
	*value = '\0';
	found = find_setting(loader, text_trim(text));
	if (found < 0)
		return;
	line.setting = (enum setting)found;
	value = cut_value(text_trim(value + 1), line.setting >= SETTING_LOG);
	if (!value)
		loader_complain(loader, NULL, "the quotes must enclose the whole value");
	else if (loader_parse(loader, line.setting, value, &line.number, &line.path))
		keep(parser, &line);
}

void file_parse(struct loader *loader, char *bytes, size_t size)
{
	struct parser parser = { .loader = loader, .size = size };

	if (text_is_utf16(bytes, size)) {
		int converted = text_from_utf16(bytes + size, bytes, size);

		if (converted < 0) {
			loader_complain(
				loader, NULL,
				"iconv cannot convert it from UTF-16: save it as UTF-8 text");
			return;
		}
		bytes += size;
		size = (size_t)converted;
	}
	if (memchr(bytes, '\0', size)) {
		loader_complain(loader, NULL, "it has NUL bytes: save it as UTF-8 text");
		return;
	}
	bytes[size] = '\0';
	text_make_plain(bytes);
	for (char *line; (line = strsep(&bytes, "\n"));) {
		loader->line++;
		line = text_trim(line);
		if (*line == '[')
			begin_section(&parser, line);
		else if (!is_rest_blank(line))
			parse_assignment(&parser, line);
	}
	end_section(&parser);
}
