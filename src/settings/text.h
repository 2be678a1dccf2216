/* Turns the bytes of a config file into plain UTF-8 text. */
#ifndef SIDELANE_SETTINGS_TEXT_H
#define SIDELANE_SETTINGS_TEXT_H

#include <stdbool.h>
#include <stddef.h>

#define BLANKS " \t"
#define QUOTES "\"'"

/* Whether the bytes begin with one of UTF-16's byte-order marks. */
bool text_is_utf16(const char *bytes, size_t size);
/* to has room for 2 * size bytes. Returns the size of the UTF-8, or a negative errno. */
int text_from_utf16(char *to, char *from, size_t size);
/* Undoes what editors do: byte-order marks, other line ends, and typographic spaces and quotes. */
void text_make_plain(char *text);
/* Cuts the blanks from the end of text, and returns its start past any blanks. */
char *text_trim(char *text);

#endif
