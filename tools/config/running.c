/* Reads from a process's memory the notes that the shim made of its settings. */
#include "config/running.h"

#include "json.h"
#include "say.h"
#include "target.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

/* Returns the start of the next note, or NULL if this one is not whole. */
static const char *split_note(const char *at, const char *end, const char *fields[NOTE_FIELDS])
{
	for (size_t i = 0; at && i < NOTE_FIELDS; i++) {
		const char *stop = memchr(at, '\0', (size_t)(end - at));

		fields[i] = at;
		at = stop ? stop + 1 : NULL;
	}
	return at;
}

static json_t *describe_value(const char *fields[NOTE_FIELDS], const char *origin)
{
	return json_pack("{so so so so}", "name", json_text(fields[NOTE_NAME]), "value",
			 json_text(fields[NOTE_VALUE]), "source", json_text(fields[NOTE_SOURCE]),
			 "origin", json_text(origin));
}

/* A setting that this release does not know goes last. */
static void take_setting(json_t *report, const char *fields[NOTE_FIELDS])
{
	const char *file = json_string_value(json_object_get(report, "file"));
	json_t *list = json_object_get(report, "settings");
	bool is_in_file = file && strcmp(fields[NOTE_SOURCE], "variable") != 0;
	char origin[2 * PATH_MAX];
	const json_t *each;
	size_t i;

	snprintf(origin, sizeof(origin), "%s%s%s", is_in_file ? file : "", is_in_file ? ":" : "",
		 fields[NOTE_ORIGIN]);
	json_array_foreach(list, i, each) {
		const char *name = json_string_value(json_object_get(each, "name"));

		if (name && !strcmp(name, fields[NOTE_NAME])) {
			json_array_set_new(list, i, describe_value(fields, origin));
			return;
		}
	}
	json_array_append_new(list, describe_value(fields, origin));
}

static bool take_note(json_t *report, const char *fields[NOTE_FIELDS], pid_t pid)
{
	switch (*fields[NOTE_KIND]) {
	case NOTE_FAULT:
		return !say("process %d stays on TCP, since it started with a wrong setting: %s",
			    pid, fields[NOTE_VALUE]);
	case NOTE_FILE:
		json_object_set_new(report, "file", json_text(fields[NOTE_VALUE]));
		break;
	case NOTE_SETTING:
		take_setting(report, fields);
		break;
	case NOTE_RSOCKET:
		json_array_append_new(json_object_get(report, "rsocket"),
				      describe_value(fields, fields[NOTE_ORIGIN]));
		break;
	case NOTE_RULE:
		json_array_append_new(json_object_get(report, "rules"),
				      json_pack("{so si so so}", "rule",
						json_text(fields[NOTE_SOURCE]), "line",
						(int)strtol(fields[NOTE_ORIGIN], NULL, 10), "name",
						json_text(fields[NOTE_NAME]), "value",
						json_text(fields[NOTE_VALUE])));
		break;
	default:
		break;
	}
	return true;
}

static bool take_notes(json_t *report, const struct target *target)
{
	static char notes[LOCATOR_NOTES_MAX];
	size_t size = MIN(target->locator.notes_size, sizeof(notes));
	const char *fields[NOTE_FIELDS];

	if (!target_read(target, target->locator.notes, notes, size))
		return !say("the settings of process %d cannot be read", target->pid);
	for (const char *at = notes; (at = split_note(at, notes + size, fields));)
		if (!take_note(report, fields, target->pid))
			return false;
	if (target->mode < MODE_DIRECT)
		return !say("process %d has loaded the shim, which is not active there",
			    target->pid);
	if (target->locator.rules_left_out)
		say("process %d also obeys %u lines of rules that are not listed", target->pid,
		    target->locator.rules_left_out);
	return true;
}

static bool can_be_read(const struct target *target)
{
	if (target->shim == SHIM_ABSENT)
		return !say("process %d does not run Sidelane's shim", target->pid);
	if (target->sight == SIGHT_DENIED)
		return !say("you may not read the memory of process %d; try as root", target->pid);
	return target->sight == SIGHT_FOUND ||
	       !say("process %d runs an earlier release of Sidelane, which does not tell its settings",
		    target->pid);
}

bool describe_running(json_t *report, pid_t pid)
{
	struct target target;
	bool described;

	if (!target_open(&target, pid))
		return !say("there is no process %d", pid);
	target_inspect(&target);
	described = can_be_read(&target) && take_notes(report, &target);
	json_object_set_new(report, "process", json_text(target.name));
	json_object_set_new(report, "pid", json_integer(pid));
	json_object_set_new(
		report, "switched_off",
		json_boolean(target.mode == MODE_LANES && target_get_switch(&target) > 0));
	target_close(&target);
	return described;
}
