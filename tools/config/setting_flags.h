/* The flags for settings, which run, config and doctor share. */
#ifndef SIDELANE_TOOLS_SETTING_FLAGS_H
#define SIDELANE_TOOLS_SETTING_FLAGS_H

#include "flags.h"
#include "settings/settings.h"

/* A command's own flags without a letter are numbered from here. */
#define FIRST_OWN_FLAG 512

/* setting_flags.c */

/* As next_flag, but those for settings go into request. own ends with a zeroed entry. */
int next_own_flag(int argc, char **argv, const char *letters, const struct option *own,
		  struct settings_request *request);
/* Without its dashes. */
const char *setting_flag(enum setting setting);
void print_setting_flags(void);
void say_complaint(const char *text, void *unused);
/* Hands the flags on to the programs that this one runs. False if memory is short. */
bool export_flags(const struct settings *settings, const struct settings_request *request);
/* The log's path if this user cannot write it, and otherwise NULL. */
const char *unwritable_log(const struct settings *settings);

/* reference.c */

/* Prints the settings' documentation. False unless the form is "man" or "markdown". */
bool print_reference(const char *form);

#endif
