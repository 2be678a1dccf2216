/* Makes a flag of each setting in the table. */
#include "config/setting_flags.h"

#include "say.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define FIRST_SETTING_FLAG 256
#define FLAG_CONFIG (FIRST_SETTING_FLAG + SETTINGS)
#define OWN_FLAGS_MAX 12

const char *setting_flag(enum setting setting)
{
	static char names[SETTINGS][24];

	snprintf(names[setting], sizeof(names[setting]), "%s", setting_table[setting].name);
	for (char *at = names[setting]; (at = strchr(at, '_'));)
		*at = '-';
	return names[setting];
}

int next_own_flag(int argc, char **argv, const char *letters, const struct option *own,
		  struct settings_request *request)
{
	struct option all[SETTINGS + OWN_FLAGS_MAX + 2] = {
		[SETTINGS] = { "config", required_argument, NULL, FLAG_CONFIG }
	};
	int flag;

	for (enum setting setting = 0; setting < SETTINGS; setting++)
		all[setting] = (struct option){ setting_flag(setting), required_argument, NULL,
						FIRST_SETTING_FLAG + (int)setting };
	for (size_t i = 0; i < OWN_FLAGS_MAX && own[i].name; i++)
		all[SETTINGS + 1 + i] = own[i];
	while ((flag = next_flag(argc, argv, letters, all)) >= FIRST_SETTING_FLAG &&
	       flag <= FLAG_CONFIG) {
		if (flag == FLAG_CONFIG)
			request->file = optarg;
		else
			request->flags[flag - FIRST_SETTING_FLAG] = optarg;
	}
	return flag;
}

void print_setting_flags(void)
{
	for (enum setting setting = 0; setting < SETTINGS; setting++) {
		const struct setting_info *info = &setting_table[setting];
		char flag[40];

		snprintf(flag, sizeof(flag), "--%.20s %s", setting_flag(setting), info->argument);
		printf("  %-20s %s%s%s%s\n", flag, info->summary, *info->preset ? " (default " : "",
		       info->preset, *info->preset ? ")" : "");
		printf("  %-20s   %s\n", "", info->takes);
	}
	printf("  %-20s read this in place of " CONFIG_DEFAULT "\n", "--config FILE");
}

void say_complaint(const char *text, void *unused)
{
	(void)unused;
	say("%s", text);
}

/* Paths are made absolute, since a program may change its directory and then run another. */
bool export_flags(const struct settings *settings, const struct settings_request *request)
{
	const char *file = request->file ? request->file : getenv(CONFIG_VARIABLE);
	char directory[PATH_MAX];
	char text[PATH_MAX + 32];

	for (enum setting setting = 0; setting < SETTINGS; setting++) {
		if (!request->flags[setting])
			continue;
		setting_table[setting].format(text, sizeof(text), settings->values[setting].number,
					      settings_path(settings, setting));
		if (setenv(setting_table[setting].variable, text, 1))
			return false;
	}
	if (!file || !*file)
		return true;
	/* Not realpath: the paths in the file start from where it was named. */
	if (*file != '/' && getcwd(directory, sizeof(directory)) &&
	    snprintf(text, sizeof(text), "%s/%s", directory, file) < PATH_MAX)
		file = text;
	return !setenv(CONFIG_VARIABLE, file, 1);
}

const char *unwritable_log(const struct settings *settings)
{
	const char *path = settings_path(settings, SETTING_LOG);
	char directory[PATH_MAX];

	if (!*path || !settings->values[SETTING_LOG].number || !access(path, W_OK))
		return NULL;
	snprintf(directory, sizeof(directory), "%.*s", (int)(basename(path) - path), path);
	return errno == ENOENT && !access(directory, W_OK) ? NULL : path;
}
