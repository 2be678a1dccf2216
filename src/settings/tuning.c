/* Reads rsocket's tuning files, each of which holds one number, and the variables that override
 * them. */
#include "settings/tuning.h"

#include "core/link.h"
#include "settings/reading.h"

#include <stdio.h>
#include <stdlib.h>

#define FILE_SIZE_MAX 4096
#define COMPLAINT_MAX 200
#define SPACES " \t\r\n"
#define BYTE_ORDER_MARK "\xef\xbb\xbf"
#define NAME_AND_PATH(name) name, TUNING_DIRECTORY "/" name

static const struct {
	const char *name;
	const char *path;
	const char *variable; /* or NULL */
	uint32_t least;
	uint32_t most;
} table[TUNABLES] = {
	[TUNE_RECEIVE_RING] = { NAME_AND_PATH("mem_default"), NULL, RING_MIN, RING_MAX },
	[TUNE_SEND_RING] = { NAME_AND_PATH("wmem_default"), NULL, RING_MIN, RING_MAX },
	[TUNE_SEND_QUEUE] = { NAME_AND_PATH("sqsize_default"), "RS_SQ_SIZE", LINK_QUEUE_MIN,
			      LINK_QUEUE_MAX },
	[TUNE_RECEIVE_QUEUE] = { NAME_AND_PATH("rqsize_default"), "RS_RQ_SIZE", LINK_QUEUE_MIN,
				 LINK_QUEUE_MAX },
	[TUNE_INLINE] = { NAME_AND_PATH("inline_default"), "RS_INLINE", 0, LINK_INLINE_MAX },
	[TUNE_IOMAPS] = { NAME_AND_PATH("iomap_size"), NULL, 0, UINT16_MAX },
	[TUNE_SPIN_MICROSECONDS] = { NAME_AND_PATH("polling_time"), NULL, 0, 1000000 },
};

static const char *skip_spaces_and_comments(const char *text)
{
	for (text += strspn(text, SPACES); *text == '#'; text += strspn(text, SPACES))
		text += strcspn(text, "\n");
	return text;
}

static bool parse(const char *text, unsigned long long *number)
{
	size_t digits;

	text = skip_spaces_and_comments(text);
	text += *text == '+';
	digits = strspn(text, "0123456789");
	*number = strtoull(text, NULL, 10);
	return digits && !*skip_spaces_and_comments(text + digits);
}

static void set(struct tuned *tuned, enum tunable which, const char *origin,
		unsigned long long number)
{
	tuned->origin = origin;
	tuned->is_variable = origin == table[which].variable;
	tuned->number = (uint32_t)CLAMP(number, table[which].least, table[which].most);
	if (which == TUNE_RECEIVE_RING || which == TUNE_SEND_RING)
		tuned->number = round_up_pow2(tuned->number);
}

/* This and read_variable write a complaint if the value is bad. */
static void read_file(struct tuned *tuned, enum tunable which, char complaint[COMPLAINT_MAX])
{
	const char *path = table[which].path;
	char bytes[FILE_SIZE_MAX + 1];
	int size = read_regular_file(path, bytes, sizeof(bytes));
	const char *text = bytes;
	unsigned long long number;

	if (size == -ENOENT || size == -ENOTDIR)
		return;
	if (size < 0) {
		snprintf(complaint, COMPLAINT_MAX, "%s cannot be read: %s", path,
			 size == -EFBIG ? "it is too large for one number" : explain_reading(size));
		return;
	}
	bytes[size] = '\0';
	if (!strncmp(text, BYTE_ORDER_MARK, strlen(BYTE_ORDER_MARK)))
		text += strlen(BYTE_ORDER_MARK);
	if (strlen(bytes) != (size_t)size)
		snprintf(complaint, COMPLAINT_MAX,
			 "%s has NUL bytes, as UTF-16 has; save it as UTF-8", path);
	else if (parse(text, &number))
		set(tuned, which, path, number);
	else
		snprintf(complaint, COMPLAINT_MAX,
			 "%s has \"%.*s\", but takes one whole number with no unit", path,
			 (int)MIN(strcspn(text, "\r\n"), 40), text);
}

/* As for rsocket, 0 leaves the default. */
static void read_variable(struct tuned *tuned, enum tunable which, char complaint[COMPLAINT_MAX])
{
	const char *name = table[which].variable;
	const char *text = name ? secure_getenv(name) : NULL;
	unsigned long long number;

	if (!text || !*text)
		return;
	if (!parse(text, &number))
		snprintf(complaint, COMPLAINT_MAX,
			 "%s is \"%.40s\", but takes one whole number with no unit", name, text);
	else if (number)
		set(tuned, which, name, number);
}

unsigned int tuning_read(struct tuned tuning[TUNABLES],
			 void (*complain)(const char *text, void *context), void *context)
{
	unsigned int faults = 0;

	for (enum tunable which = 0; which < TUNABLES; which++) {
		char complaints[2][COMPLAINT_MAX] = { "", "" };

		tuning[which] = (struct tuned){ .name = table[which].name };
		read_file(&tuning[which], which, complaints[0]);
		read_variable(&tuning[which], which, complaints[1]);
		for (size_t i = 0; i < ARRAY_SIZE(complaints); i++) {
			if (!*complaints[i])
				continue;
			complain(complaints[i], context);
			faults++;
		}
	}
	return faults;
}
