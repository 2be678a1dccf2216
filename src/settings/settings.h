/*
 * The shim's settings, from flags, variables and the config file. Nothing here calls malloc or
 * opens a stream, since the shim may need them from inside any libc call. The one exception is
 * iconv, which runs only for a config file in UTF-16.
 */
#ifndef SIDELANE_SETTINGS_SETTINGS_H
#define SIDELANE_SETTINGS_SETTINGS_H

#include "settings/subnet.h"

#include <limits.h>
#include <stddef.h>

#define CONFIG_VARIABLE "SIDELANE_CONFIG"
/* sidelane run sets it once it has printed the faults, so that the shim does not repeat them. */
#define REPORTED_VARIABLE "SIDELANE_REPORTED"
#define CONFIG_DEFAULT "/etc/sidelane.conf"
#define CONFIG_SIZE_MAX (1U << 20)
#define KEY_MIN 16U
#define KEY_MAX 4096U
#define PROGRAM_NAMES 3

enum setting {
	SETTING_MODE,
	SETTING_LANES,
	SETTING_IDLE,
	SETTING_BUSY_BYTES,
	SETTING_BYPASS_IPSEC,
	SETTING_TRAFFIC_CLASS,
	RULE_SETTINGS, /* those above may differ by connection */
	SETTING_MEMORY = RULE_SETTINGS,
	SETTING_SPIN,
	SETTING_COUNTERS,
	SETTING_LOG, /* it and the rest may have a path */
	SETTING_KEY_FILE,
	SETTING_DIRECTORY,
	SETTINGS,
};

enum setting_mode {
	SET_AUTO,
	SET_EAGER,
	SET_DIRECT,
};

#define SET_SHM 1
#define SET_RDMA 2

/* A later one wins. */
enum source {
	FROM_DEFAULT,
	FROM_FILE,
	FROM_PROGRAM_RULE,
	FROM_VARIABLE,
	FROM_FLAG,
	FROM_CONNECTION_RULE,
};

struct value {
	int64_t number;
	enum source source;
	unsigned int line; /* in the file */
};

struct setting_info {
	const char *name;
	const char *variable;
	const char *argument; /* what stands for its value in help */
	const char *preset;
	const char *takes;
	const char *summary;
	const char *help;
	const char *const *words; /* among which to look for the one that was meant, or NULL */
	/* If the value has a path, it is the rest of text from *path on. */
	bool (*parse)(const char *text, int64_t *number, const char **path);
	void (*format)(char *text, size_t size, int64_t number, const char *path);
};

/* table.c */

extern const struct setting_info setting_table[SETTINGS];

/* Either has bits or a range. */
struct clause {
	bool is_subnet;
	struct subnet subnet;
	struct port_range ports;
};

/* It holds for a connection that matches one of its subnets, if any, and one of its ranges. */
struct rule {
	const struct clause *clauses;
	size_t clause_count;
	struct value values[RULE_SETTINGS];
};

/* It must start zeroed. The rules stay mapped for good. */
struct settings {
	struct value values[SETTINGS];
	const char *file; /* NULL if there is none */
	struct rule *rules;
	size_t rule_count;
	size_t refused_rules; /* which are no faults */
	size_t key_size;
	char paths[SETTINGS - SETTING_LOG][PATH_MAX];
	char key[KEY_MAX + sizeof("\r\n")];
};

/* One line of the file that is in a rule. */
struct rule_line {
	const char *rule; /* as written between the brackets */
	unsigned int line;
	enum setting setting;
	int64_t number;
	const char *path;
};

struct settings_request {
	const char *flags[SETTINGS]; /* each may be NULL, as may all but complain */
	const char *file;
	const char *program[PROGRAM_NAMES]; /* by default, this process's */
	void (*complain)(const char *text, void *context);
	/* Told of a rule that is left out, since its title would not mean what it looks like. */
	void (*on_refusal)(const char *text, void *context);
	void (*on_rule)(const struct rule_line *line, void *context);
	void *context;
};

/* load.c */

/* Returns the number of faults, each of which it has complained of. */
unsigned int settings_load(struct settings *settings, const struct settings_request *request);
/* As settings_load, but checks only the flags' values, and opens no file that they name. */
unsigned int settings_check_flags(const struct settings_request *request);
/* Lays a connection's rules over values. peer may be NULL. port is the server's, in host order. */
void settings_apply_rules(const struct settings *settings, const union addr *peer, uint16_t port,
			  struct value values[RULE_SETTINGS]);

static inline const char *settings_path(const struct settings *settings, enum setting setting)
{
	if (setting == SETTING_DIRECTORY && settings->values[setting].source == FROM_DEFAULT)
		return setting_table[setting].preset;
	return setting < SETTING_LOG ? "" : settings->paths[setting - SETTING_LOG];
}

#endif
