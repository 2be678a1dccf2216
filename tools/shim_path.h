/* Finds the shim that belongs to this command, and puts it in LD_PRELOAD. */
#ifndef SIDELANE_TOOLS_SHIM_PATH_H
#define SIDELANE_TOOLS_SHIM_PATH_H

#include <limits.h>

#define SHIM_NAME "libsidelane-preload.so"

/* Both return 0 or a negative errno, which shim_error puts into words. */
int shim_find(char path[PATH_MAX]);
/* Keeps the entries that are there, and adds none if this process already has a shim. */
int shim_preload(void);
/* Lets a program with gcc's AddressSanitizer start although the shim is loaded before that. */
int shim_allow_before_asan(void);
const char *shim_error(int error);

#endif
