/* Reads a small file whole, with no stream or malloc. The functions return a negative errno on
 * failure. */
#ifndef SIDELANE_SETTINGS_READING_H
#define SIDELANE_SETTINGS_READING_H

#include <stddef.h>

/* Fails with -EINVAL if the path names anything else. */
int open_regular_file(const char *path);
/* Closes fd. Returns the size, or -EFBIG unless that is less than room. */
int read_whole(int fd, char *bytes, size_t room);
/* Does both. */
int read_regular_file(const char *path, char *bytes, size_t room);
/* Puts an error of theirs into words, other than -EFBIG. */
const char *explain_reading(int error);

#endif
