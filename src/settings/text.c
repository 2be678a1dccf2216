/* Turns the bytes of a config file into plain UTF-8 text. */
#include "settings/text.h"

#include "core/util.h"

#include <iconv.h>
#include <string.h>

/* In bytes of UTF-16. */
#define LONGEST_CHARACTER 4

bool text_is_utf16(const char *bytes, size_t size)
{
	return size >= 2 && (!memcmp(bytes, "\xff\xfe", 2) || !memcmp(bytes, "\xfe\xff", 2));
}

int text_from_utf16(char *to, char *from, size_t size)
{
	iconv_t converter = iconv_open("UTF-8//IGNORE", "UTF-16");
	size_t room = 2 * size;
	char *end = to;

	if ((intptr_t)converter == -1)
		return last_error();
	/* iconv also fails after it has skipped a broken character, so judge by what is left. */
	iconv(converter, &from, &size, &end, &room);
	iconv_close(converter);
	return size < LONGEST_CHARACTER ? (int)(end - to) : -EILSEQ;
}

/* Each swap begins with CR or a byte outside ASCII, and does not make the text longer. */
void text_make_plain(char *text)
{
	static const char *const swaps[][2] = {
		{ "\r\n", "\n" },   { "\r", "\n" },	{ "\ufeff", "" },  { "\u00a0", " " },
		{ "\u201c", "\"" }, { "\u201d", "\"" }, { "\u2018", "'" }, { "\u2019", "'" },
	};
	const size_t count = ARRAY_SIZE(swaps);
	char *to = text;

	while (*text) {
		size_t i = *text == '\r' || (*text & 0x80) ? 0 : count;

		while (i < count && strncmp(text, swaps[i][0], strlen(swaps[i][0])) != 0)
			i++;
		if (i == count) {
			*to++ = *text++;
			continue;
		}
		text += strlen(swaps[i][0]);
		to = mempcpy(to, swaps[i][1], strlen(swaps[i][1]));
	}
	*to = '\0';
}

char *text_trim(char *text)
{
	char *end = text + strlen(text);

	while (end > text && strchr(BLANKS, end[-1]))
		*--end = '\0';
	return text + strspn(text, BLANKS);
}
