/* Finds a program, and tells whether a preloaded library can reach it. */
#ifndef SIDELANE_TOOLS_PROGRAM_H
#define SIDELANE_TOOLS_PROGRAM_H

#include "settings/settings.h"

/*
 * Sets the names by which the shim in that program would match rules. The last is that of the file
 * that would run, which for a script is its interpreter, or NULL. They last until the next call.
 */
void program_names(const char *name, const char *names[PROGRAM_NAMES]);
/* Why the shim cannot work in it, to follow its name; or NULL if nothing says so. */
const char *program_obstacle(const char *path);
/* Whether it is linked against gcc's AddressSanitizer. */
bool program_needs_libasan(const char *path);

#endif
