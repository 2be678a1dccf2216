/* Fills in the locator, and notes the settings that this process started with. */
#include "core/locator.h"

#include "core/board.h"
#include "core/self.h"
#include "rsocket/calls.h"
#include "settings/settings.h"
#include "shim.h"

#include <string.h>

/* Longer than any value but a path. */
#define VALUE_MAX 512

static char notes[LOCATOR_NOTES_MAX];

/* Only the command reads it, and the compiler must not drop it for that. */
__attribute__((used)) static volatile struct locator locator = {
	.magic = LOCATOR_MAGIC,
	.mode = &current_mode,
	.forks = &self_forks,
	.usage = &usage,
	.reason_names = usage_reason_names,
	.memory = &usage_memory,
	.notes = notes,
	.board_lacks_room = &board_lacks_room,
};

/* Returns false if the notes would then be longer than limit. */
static bool note(size_t limit, enum note_kind kind, const char *name, const char *value,
		 const char *source, const char *origin)
{
	size_t room = limit - MIN(locator.notes_size, limit);
	size_t size = (size_t)snprintf(notes + locator.notes_size, room, "%c%c%s%c%s%c%s%c%s", kind,
				       0, name, 0, value, 0, source, 0, origin);

	if (size >= room)
		return false;
	locator.notes_size += (uint32_t)size + 1;
	return true;
}

void locator_note_fault(const char *text)
{
	note(sizeof(notes), NOTE_FAULT, "", text, "", "");
}

/* Rules come first, and must leave room for the settings. */
void locator_note_rule(const struct rule_line *line, void *unused)
{
	const struct setting_info *info = &setting_table[line->setting];
	char number[sizeof("4294967295")];
	char value[VALUE_MAX];

	(void)unused;
	info->format(value, sizeof(value), line->number, line->path);
	snprintf(number, sizeof(number), "%u", line->line);
	if (!note(sizeof(notes) / 2, NOTE_RULE, info->name, value, line->rule, number))
		locator.rules_left_out++;
}

static void note_setting(const struct settings *settings, enum setting setting)
{
	const struct setting_info *info = &setting_table[setting];
	const struct value *value = &settings->values[setting];
	char number[sizeof("4294967295")];
	char text[VALUE_MAX];

	info->format(text, sizeof(text), value->number, settings_path(settings, setting));
	snprintf(number, sizeof(number), "%u", value->line);
	if (!value->line)
		note(sizeof(notes), NOTE_SETTING, info->name, text, "variable", info->variable);
	else
		note(sizeof(notes), NOTE_SETTING, info->name, text,
		     value->source == FROM_FILE ? "file" : "rule", number);
}

static void note_tuning(void)
{
	char number[sizeof("4294967295")];

	for (const struct tuned *each = rsock_tuning; each < rsock_tuning + TUNABLES; each++) {
		snprintf(number, sizeof(number), "%u", each->number);
		if (each->origin)
			note(sizeof(notes), NOTE_RSOCKET, each->name, number,
			     each->is_variable ? "variable" : "file", each->origin);
	}
}

void locator_note_settings(const struct settings *settings)
{
	if (settings->file)
		note(sizeof(notes), NOTE_FILE, "", settings->file, "", "");
	for (enum setting setting = 0; setting < SETTINGS; setting++)
		if (settings->values[setting].source != FROM_DEFAULT)
			note_setting(settings, setting);
	if (settings->values[SETTING_MODE].number == SET_DIRECT)
		note_tuning();
}
