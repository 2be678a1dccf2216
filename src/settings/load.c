/* Gathers the settings from each source, and applies the rules to a connection. */
#include "core/os.h"
#include "settings/internal.h"
#include "settings/reading.h"
#include "settings/words.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/mman.h>

#define PREFIX "SIDELANE_"
#define PREFIX_SIZE (sizeof(PREFIX) - 1)
#define COMPLAINT_MAX 440
#define NAME_SIZE 32

static bool is_in_file(const struct loader *loader)
{
	return loader->source != FROM_VARIABLE && loader->source != FROM_FLAG;
}

__attribute__((format(printf, 3, 0))) static void compose(const struct loader *loader,
							  char text[COMPLAINT_MAX],
							  const char *format, va_list arguments)
{
	*text = '\0';
	if (is_in_file(loader))
		snprintf(text, COMPLAINT_MAX,
			 loader->line ? "%.180s:%u: " : "%.180s: ", loader->settings->file,
			 loader->line);
	vsnprintf(text + strlen(text), COMPLAINT_MAX - strlen(text), format, arguments);
}

__attribute__((format(printf, 2, 3))) static void tell_of_refusal(const struct loader *loader,
								  const char *format, ...)
{
	char text[COMPLAINT_MAX];
	va_list arguments;

	va_start(arguments, format);
	compose(loader, text, format, arguments);
	va_end(arguments);
	loader->request->on_refusal(text, loader->request->context);
}

void loader_refuse_rule(struct loader *loader, const char *word, const char *why)
{
	if (loader->is_rule_refused)
		return;
	loader->is_rule_refused = true;
	loader->settings->refused_rules++;
	if (loader->request->on_refusal)
		tell_of_refusal(loader, "the rule [" SHOWN "] is ignored: \"" SHOWN "\" %s",
				loader->title, word, why);
}

void loader_complain(struct loader *loader, const char *nearest, const char *format, ...)
{
	char text[COMPLAINT_MAX];
	va_list arguments;

	va_start(arguments, format);
	compose(loader, text, format, arguments);
	va_end(arguments);
	if (nearest)
		snprintf(text + strlen(text), sizeof(text) - strlen(text),
			 " (did you mean \"%s\"?)", nearest);
	loader->faults++;
	loader->request->complain(text, loader->request->context);
}

/* For the first word of text that is none of the setting's. */
static const char *suggest(const struct setting_info *info, const char *text)
{
	while (info->words && *text) {
		size_t size = strcspn(text, ",: ");

		if (size && word_find(info->words, text, size) < 0)
			return word_nearest(info->words, text, size, NULL);
		text += size + (text[size] != '\0');
	}
	return NULL;
}

/* The setting's name as its present source spells it. */
static const char *spell(const struct loader *loader, enum setting setting, char name[NAME_SIZE])
{
	const struct setting_info *info = &setting_table[setting];

	snprintf(name, NAME_SIZE, "%s%s", loader->source == FROM_FLAG ? "--" : "",
		 loader->source == FROM_VARIABLE ? info->variable : info->name);
	if (loader->source == FROM_FLAG && strchr(name, '_'))
		*strchr(name, '_') = '-';
	return name;
}

static void refuse(struct loader *loader, enum setting setting, const char *text)
{
	const struct setting_info *info = &setting_table[setting];
	char name[NAME_SIZE];

	loader_complain(loader, suggest(info, text), "%s is \"" SHOWN "\", but takes %s",
			spell(loader, setting, name), text, info->takes);
}

bool loader_parse(struct loader *loader, enum setting setting, const char *text, int64_t *number,
		  const char **path)
{
	*path = "";
	if (setting_table[setting].parse(text, number, path))
		return true;
	refuse(loader, setting, text);
	return false;
}

/* The program may change its directory, and a file is read from any. */
static bool make_absolute(const struct loader *loader, char whole[PATH_MAX], const char *path)
{
	const char *file = is_in_file(loader) ? loader->settings->file : "";
	const char *slash = strrchr(file, '/');
	size_t used = 0;

	if (!*path || *path == '/')
		return snprintf(whole, PATH_MAX, "%s", path) < PATH_MAX;
	if (*file != '/') {
		if (!getcwd(whole, PATH_MAX - 1))
			return false;
		used = strlen(whole);
		whole[used++] = '/';
	}
	return (size_t)snprintf(whole + used, PATH_MAX - used, "%.*s%s",
				slash ? (int)(slash + 1 - file) : 0, file, path) < PATH_MAX - used;
}

void loader_set(struct loader *loader, enum setting setting, int64_t number, const char *path)
{
	struct settings *settings = loader->settings;

	if (loader->source < settings->values[setting].source)
		return;
	settings->values[setting] = (struct value){ number, loader->source, loader->line };
	/* A default leaves the pages of the paths untouched. */
	if (setting >= SETTING_LOG && loader->source != FROM_DEFAULT &&
	    !make_absolute(loader, settings->paths[setting - SETTING_LOG], path))
		refuse(loader, setting, path);
}

static void take(struct loader *loader, enum source source, enum setting setting, const char *text)
{
	const char *path;
	int64_t number;

	loader->source = source;
	loader->line = 0;
	if (text && loader_parse(loader, setting, text, &number, &path))
		loader_set(loader, setting, number, path);
}

static void read_file(struct loader *loader)
{
	static const size_t room = 3 * (size_t)CONFIG_SIZE_MAX + 1;
	const char *named =
		loader->request->file ? loader->request->file : secure_getenv(CONFIG_VARIABLE);
	const char *path = named && *named ? named : CONFIG_DEFAULT;
	int fd = open_regular_file(path);
	char *bytes;
	int size = fd;

	/* It is the way to say that there is no file. */
	if (!strcmp(path, "/dev/null") || (path != named && (fd == -ENOENT || fd == -ENOTDIR)))
		return;
	loader->settings->file = path;
	loader->source = FROM_FILE;
	bytes = fd < 0 ? NULL : os_map(room);
	if (bytes) {
		size = read_whole(fd, bytes, CONFIG_SIZE_MAX + 1);
		if (size >= 0)
			file_parse(loader, bytes, (size_t)size);
		munmap(bytes, room);
	} else if (fd >= 0) {
		os_close(fd);
		size = -ENOMEM;
	}
	if (size < 0)
		loader_complain(loader, NULL, "cannot be read: %s",
				size == -EFBIG ? "it is larger than 1 MiB" : explain_reading(size));
}

/* Others with our prefix are the scripts', or a later release's. */
static void check_variable_name(struct loader *loader, const char *entry)
{
	const char *names[SETTINGS + 2] = { [SETTINGS] = &CONFIG_VARIABLE[PREFIX_SIZE] };
	size_t size = strcspn(entry, "=") - PREFIX_SIZE;
	const char *nearest;
	size_t slips;

	for (size_t i = 0; i < SETTINGS; i++)
		names[i] = setting_table[i].variable + PREFIX_SIZE;
	nearest = word_nearest(names, entry + PREFIX_SIZE, size, &slips);
	if (nearest && slips > (strlen(nearest) + 1) / 4)
		nearest = NULL;
	/* Such as SIDELANE_KEY or SIDELANE_LOG_LEVEL. */
	for (size_t i = 0; !nearest && names[i] && size >= 3; i++)
		if (!strncmp(names[i], entry + PREFIX_SIZE, MIN(size, strlen(names[i]))) &&
		    (size < strlen(names[i]) || entry[PREFIX_SIZE + strlen(names[i])] == '_'))
			nearest = names[i];
	if (nearest &&
	    (strlen(nearest) != size || strncmp(nearest, entry + PREFIX_SIZE, size) != 0))
		loader_complain(loader, nearest - PREFIX_SIZE, "%.*s is no setting",
				(int)(PREFIX_SIZE + size), entry);
}

static void read_variables(struct loader *loader)
{
	for (enum setting setting = 0; setting < SETTINGS; setting++) {
		const char *text = secure_getenv(setting_table[setting].variable);

		/* The program will not see a variable that a flag replaces. */
		take(loader, FROM_VARIABLE, setting,
		     text && *text && !loader->request->flags[setting] ? text : NULL);
	}
	for (char **entry = environ; entry && *entry && !getauxval(AT_SECURE); entry++)
		if (**entry == PREFIX[0] && !strncmp(*entry, PREFIX, PREFIX_SIZE))
			check_variable_name(loader, *entry);
}

static const char *explain_key(int size)
{
	if (size == -EFBIG || size > (int)KEY_MAX)
		return "it has more than 4096 bytes";
	return size < 0 ? explain_reading(size) : "it has fewer than 16 bytes";
}

static void read_key(struct loader *loader)
{
	struct settings *settings = loader->settings;
	const struct value *value = &settings->values[SETTING_KEY_FILE];
	const char *path = settings_path(settings, SETTING_KEY_FILE);
	char name[NAME_SIZE];
	int size;

	if (value->source == FROM_DEFAULT || !*path)
		return;
	size = read_regular_file(path, settings->key, sizeof(settings->key));
	while (size > 0 && (settings->key[size - 1] == '\n' || settings->key[size - 1] == '\r'))
		size--;
	loader->source = value->source;
	loader->line = value->line;
	if (size >= (int)KEY_MIN && size <= (int)KEY_MAX)
		settings->key_size = (size_t)size;
	else
		loader_complain(loader, NULL, "%s is \"%.160s\", which cannot be used: %s",
				spell(loader, SETTING_KEY_FILE, name), path, explain_key(size));
}

static void read_flags(struct loader *loader)
{
	for (enum setting setting = 0; setting < SETTINGS; setting++)
		take(loader, FROM_FLAG, setting, loader->request->flags[setting]);
}

unsigned int settings_check_flags(const struct settings_request *request)
{
	struct settings unused = { .file = NULL };
	struct loader loader = { .settings = &unused, .request = request };

	read_flags(&loader);
	return loader.faults;
}

unsigned int settings_load(struct settings *settings, const struct settings_request *request)
{
	struct loader loader = { .settings = settings, .request = request };

	for (enum setting setting = 0; setting < SETTINGS; setting++)
		take(&loader, FROM_DEFAULT, setting, setting_table[setting].preset);
	read_file(&loader);
	read_variables(&loader);
	read_flags(&loader);
	read_key(&loader);
	return loader.faults;
}

static bool rule_holds(const struct rule *rule, const union addr *peer, uint16_t port)
{
	bool asked[2] = { false, false };
	bool met[2] = { false, false };

	for (const struct clause *clause = rule->clauses;
	     clause < rule->clauses + rule->clause_count; clause++) {
		asked[clause->is_subnet] = true;
		met[clause->is_subnet] |= clause->is_subnet
						  ? peer && subnet_holds(&clause->subnet, peer)
						  : port_range_holds(clause->ports, port);
	}
	return asked[0] == met[0] && asked[1] == met[1];
}

void settings_apply_rules(const struct settings *settings, const union addr *peer, uint16_t port,
			  struct value values[RULE_SETTINGS])
{
	for (size_t i = 0; i < settings->rule_count; i++) {
		const struct rule *rule = &settings->rules[i];

		if (!rule_holds(rule, peer, port))
			continue;
		for (size_t setting = 0; setting < RULE_SETTINGS; setting++)
			if (rule->values[setting].source)
				values[setting] = rule->values[setting];
	}
}
