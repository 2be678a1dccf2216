/*
 * The locator, which tells the sidelane command where things are in the memory of a process that
 * runs the shim. The command finds it by its magic number among the shim's data, through
 * /proc/PID/mem. So a process pays nothing to be looked at, and need not be running.
 *
 * The command may be of another release, so fields are only ever appended.
 */
#ifndef SIDELANE_CORE_LOCATOR_H
#define SIDELANE_CORE_LOCATOR_H

#include "core/usage.h"

#define LOCATOR_MAGIC UINT64_C(0x31636f6c65444c53)
#define LOCATOR_NOTES_MAX KIB(16)

/* What the shim does with the program's sockets. */
enum mode {
	MODE_UNREAD,
	MODE_KERNEL,
	MODE_DIRECT,
	MODE_LANES,
};

/*
 * A note says what the process found in its settings. It is a string for each of these fields. A
 * setting that has its default gets no note.
 */
enum note_field {
	NOTE_KIND, /* a letter of enum note_kind */
	NOTE_NAME,
	NOTE_VALUE,
	NOTE_SOURCE, /* in words; for a line of a rule, the rule */
	NOTE_ORIGIN, /* the variable, the file or the line number, or else empty */
	NOTE_FIELDS,
};

enum note_kind {
	NOTE_SETTING = 's',
	NOTE_RSOCKET = 't', /* one of rsocket's own settings */
	NOTE_FILE = 'c',    /* the value is the config file's path */
	NOTE_RULE = 'r',
	NOTE_FAULT = 'f', /* the value says why the shim is off */
};

struct locator {
	uint64_t magic;
	const _Atomic enum mode *mode;
	const unsigned int *forks; /* between the first process of its family and this one */
	struct usage *_Atomic const *usage;
	const void *reason_names; /* as usage_reason_names */
	const _Atomic uint64_t *memory;
	const char *notes;
	uint32_t notes_size;
	uint32_t rules_left_out; /* for lack of room among the notes */
	const atomic_bool *board_lacks_room;
};

#endif
