/* What load.c shares with the files that parse the config file. */
#ifndef SIDELANE_SETTINGS_INTERNAL_H
#define SIDELANE_SETTINGS_INTERNAL_H

#include "settings/settings.h"

/* No more of a bad word is repeated. */
#define SHOWN "%.60s"
#define RULE_SHOWN 200

struct loader {
	struct settings *settings;
	const struct settings_request *request;
	unsigned int faults;
	enum source source; /* of what is being read */
	unsigned int line;
	/* Of the present section of the file. */
	char title[RULE_SHOWN];
	bool is_rule_refused;
};

/* nearest may be NULL. A line of the file is named. */
void loader_complain(struct loader *loader, const char *nearest, const char *format, ...)
	__attribute__((format(printf, 3, 4)));
/* Leaves out the present rule, because of a word in its title. The rest of the file still holds. */
void loader_refuse_rule(struct loader *loader, const char *word, const char *why);
/* Complains if it fails. */
bool loader_parse(struct loader *loader, enum setting setting, const char *text, int64_t *number,
		  const char **path);
/* Keeps the value unless one from a stronger source is there. */
void loader_set(struct loader *loader, enum setting setting, int64_t number, const char *path);

/* A rule takes at least eight bytes of the file, and a clause two. */
static inline size_t settings_rules_max(size_t file_size)
{
	return file_size / 8 + 1;
}

static inline size_t settings_rules_size(size_t file_size)
{
	return settings_rules_max(file_size) * sizeof(struct rule) +
	       (file_size / 2 + 1) * sizeof(struct clause);
}

/* bytes has room for 2 * size + 1 more after its size, and is changed. */
void file_parse(struct loader *loader, char *bytes, size_t size);

#endif
