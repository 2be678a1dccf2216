/* Defines each setting once: its names, its default, its documentation and how it is written. */
#include "core/budget.h"
#include "core/clock.h"
#include "settings/settings.h"
#include "settings/words.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define DIGITS "0123456789"
#define IDLE_MIN (100 * MILLISECOND)
#define SPIN_MAX SECOND
#define TIME_DIGITS_MAX 6
#define SIZE_DIGITS_MAX 10
#define CLASS_DIGITS_MAX 3
#define BYTES_MAX (INT64_C(1) << 30)

static const char *const modes[] = { "auto", "eager", "direct", NULL };
static const char *const lanes[] = { "none", "shm", "rdma", NULL };
static const char *const never[] = { "never", NULL };
static const char *const automatic[] = { "auto", NULL };
static const char *const switches[] = { "off", "on", "no", "yes", "false", "true", "0", "1", NULL };
static const char *const levels[] = { "off", "error", "info", "debug", NULL };

static bool parse_mode(const char *text, int64_t *number, const char **path)
{
	(void)path;
	*number = word_find(modes, text, strlen(text));
	return *number >= 0;
}

static void format_mode(char *text, size_t size, int64_t number, const char *path)
{
	(void)path;
	snprintf(text, size, "%s", modes[number]);
}

static bool parse_lanes(const char *text, int64_t *number, const char **path)
{
	(void)path;
	*number = 0;
	if (!word_find(lanes, text, strlen(text)))
		return true;
	do {
		size_t size = strcspn(text, ", \t");
		int found = word_find(lanes, text, size);

		if (found <= 0)
			return false;
		*number |= found;
		text += size + strspn(text + size, ", \t");
	} while (*text);
	return true;
}

static void format_lanes(char *text, size_t size, int64_t number, const char *path)
{
	(void)path;
	snprintf(text, size, "%s", number == (SET_SHM | SET_RDMA) ? "shm,rdma" : lanes[number]);
}

/* Returns the position of the unit that follows a whole number, or -1. */
static int read_quantity(const char *text, size_t digits_max, const char *const *units,
			 int64_t *count)
{
	size_t digits = strspn(text, DIGITS);
	const char *unit = text + digits + strspn(text + digits, " \t");

	if (!digits || digits > digits_max)
		return -1;
	*count = strtoll(text, NULL, 10);
	return word_find(units, unit, strlen(unit));
}

static const char *const time_units[] = { "h", "m", "s", "ms", "", "sec", "min", NULL };
static const int64_t time_spans[] = { 3600 * SECOND, 60 * SECOND, SECOND,     MILLISECOND,
				      SECOND,	     SECOND,	  60 * SECOND };

static bool parse_idle(const char *text, int64_t *number, const char **path)
{
	int unit = read_quantity(text, TIME_DIGITS_MAX, time_units, number);

	(void)path;
	*number = unit < 0 ? NEVER : *number * time_spans[unit];
	return unit < 0 ? !word_find(never, text, strlen(text)) : *number >= IDLE_MIN;
}

/* Uses the first unit that gives a whole number. */
static void format_time(char *text, size_t size, int64_t number, const char *const *units,
			const int64_t *spans)
{
	int unit = 0;

	while (number % spans[unit])
		unit++;
	snprintf(text, size, "%" PRId64 "%s", number / spans[unit], units[unit]);
}

static void format_idle(char *text, size_t size, int64_t number, const char *path)
{
	(void)path;
	if (number == NEVER)
		snprintf(text, size, "%s", never[0]);
	else
		format_time(text, size, number, time_units, time_spans);
}

/* Three spellings of each power of 1024. */
static const char *const size_units[] = { "",  "b",  "bytes", "KiB", "k",  "kb", "MiB",
					  "m", "mb", "GiB",   "g",   "gb", NULL };

static bool parse_size(const char *text, int64_t *number, const char **path)
{
	int unit = read_quantity(text, SIZE_DIGITS_MAX, size_units, number);
	int shift = unit / 3 * 10;

	(void)path;
	if (unit < 0 || !*number || *number > BYTES_MAX >> shift)
		return false;
	*number <<= shift;
	return true;
}

static void format_size(char *text, size_t size, int64_t number, const char *path)
{
	size_t unit = 0;

	(void)path;
	for (; number % 1024 == 0; number /= 1024)
		unit += 3;
	snprintf(text, size, "%" PRId64 "%s%s", number, unit ? " " : "", size_units[unit]);
}

/* 0 stands for auto. */
static bool parse_memory(const char *text, int64_t *number, const char **path)
{
	*number = 0;
	return !word_find(automatic, text, strlen(text)) ||
	       (parse_size(text, number, path) && *number >= BUDGET_MEMORY_MIN);
}

static void format_memory(char *text, size_t size, int64_t number, const char *path)
{
	if (number)
		format_size(text, size, number, path);
	else
		snprintf(text, size, "%s", automatic[0]);
}

/* -1 stands for auto. */
static bool parse_class(const char *text, int64_t *number, const char **path)
{
	static const char *const no_unit[] = { "", NULL };
	static const char label[] = "dscp";
	bool is_dscp = !strncasecmp(text, label, strlen(label));

	(void)path;
	*number = -1;
	if (!word_find(automatic, text, strlen(text)))
		return true;
	if (is_dscp)
		text += strlen(label) + strspn(text + strlen(label), " \t");
	if (read_quantity(text, CLASS_DIGITS_MAX, no_unit, number))
		return false;
	*number <<= is_dscp ? DSCP_SHIFT : 0;
	return *number <= UINT8_MAX;
}

static void format_class(char *text, size_t size, int64_t number, const char *path)
{
	(void)path;
	if (number < 0)
		snprintf(text, size, "%s", automatic[0]);
	else
		snprintf(text, size, "%" PRId64, number);
}

static const char *const spins[] = { "off", "auto", "0", NULL };
static const char *const spin_units[] = { "s", "ms", "us", "\u00b5s", "\u03bcs", NULL };
static const int64_t spin_spans[] = { SECOND, MILLISECOND, MICROSECOND, MICROSECOND, MICROSECOND };

static bool parse_spin(const char *text, int64_t *number, const char **path)
{
	int word = word_find(spins, text, strlen(text));
	int unit = read_quantity(text, TIME_DIGITS_MAX, spin_units, number);

	(void)path;
	*number = unit >= 0 ? *number * spin_spans[unit] : word == 1 ? SPIN_AUTO : 0;
	return unit >= 0 ? *number <= SPIN_MAX : word >= 0;
}

static void format_spin(char *text, size_t size, int64_t number, const char *path)
{
	(void)path;
	if (number > 0)
		format_time(text, size, number, spin_units, spin_spans);
	else
		snprintf(text, size, "%s", spins[number == SPIN_AUTO]);
}

static bool parse_switch(const char *text, int64_t *number, const char **path)
{
	int found = word_find(switches, text, strlen(text));

	(void)path;
	*number = found % 2;
	return found >= 0;
}

static void format_switch(char *text, size_t size, int64_t number, const char *path)
{
	(void)path;
	snprintf(text, size, "%s", switches[number]);
}

static bool parse_log(const char *text, int64_t *number, const char **path)
{
	size_t size = strcspn(text, ":");

	*number = word_find(levels, text, size);
	*path = text + size + (text[size] == ':');
	*path += strspn(*path, " \t");
	return *number >= 0 && (!text[size] || **path);
}

static void format_log(char *text, size_t size, int64_t number, const char *path)
{
	snprintf(text, size, "%s%s%s", levels[number], *path ? ":" : "", path);
}

static bool parse_path(const char *text, int64_t *number, const char **path)
{
	*number = 0;
	*path = text;
	return true;
}

static void format_path(char *text, size_t size, int64_t number, const char *path)
{
	(void)number;
	snprintf(text, size, "%s", path);
}

static const char *const none[] = { "none", NULL };

static bool parse_directory(const char *text, int64_t *number, const char **path)
{
	return parse_path(word_find(none, text, strlen(text)) ? text : "", number, path);
}

static void format_directory(char *text, size_t size, int64_t number, const char *path)
{
	format_path(text, size, number, *path ? path : none[0]);
}

const struct setting_info setting_table[SETTINGS] = {
	[SETTING_MODE] = { .name = "mode",
			   .variable = "SIDELANE_MODE",
			   .argument = "MODE",
			   .preset = "auto",
			   .takes = "auto, eager or direct",
			   .summary = "when a connection tries for a lane",
			   .help = "In auto, it tries in the background once it is busy: after 100 sends "
				   "and receives, or 6 over half a second, or busy_bytes. Between processes "
				   "of one host that have met before, 3 are enough, and 100 becomes 1,000 for a "
				   "host and server port that lately had no Sidelane peer. In eager, it tries at "
				   "its first send, receive or wait, and its first bytes wait up to a second "
				   "for the lane, after loading RDMA. On one host, a few go ahead on TCP. "
				   "That is for peers that are known to run Sidelane. In direct, there is no "
				   "TCP, except on loopback addresses. Only direct uses iWARP or carries UDP.",
			   .words = modes,
			   .parse = parse_mode,
			   .format = format_mode },
	[SETTING_LANES] = { .name = "lanes",
			    .variable = "SIDELANE_LANES",
			    .argument = "LIST",
			    .preset = "shm,rdma",
			    .takes = "none, or any of shm and rdma with commas between",
			    .summary = "the lanes that may be used",
			    .help = "Two ends on one host must agree on whether shm is allowed.",
			    .words = lanes,
			    .parse = parse_lanes,
			    .format = format_lanes },
	[SETTING_IDLE] = { .name = "idle",
			   .variable = "SIDELANE_IDLE",
			   .argument = "TIME",
			   .preset = "30s",
			   .takes = "never, or a time such as 500ms, 30s, 5m or 1h, from 100ms up",
			   .summary = "how long an idle lane is kept",
			   .help = "After that, or up to a quarter later, it returns to TCP and frees its "
				   "memory. It moves again once it is busy. With never at both ends, the "
				   "first message after a pause stays fast.",
			   .words = never,
			   .parse = parse_idle,
			   .format = format_idle },
	[SETTING_BUSY_BYTES] = { .name = "busy_bytes",
				 .variable = "SIDELANE_BUSY_BYTES",
				 .argument = "SIZE",
				 .preset = "1 MiB",
				 .takes = "a size such as 4096, 64k or 2 MiB, up to 1 GiB",
				 .summary = "the bytes that make a connection busy",
				 .help = "They are counted in both directions. Every unit is a power of 1024.",
				 .parse = parse_size,
				 .format = format_size },
	[SETTING_BYPASS_IPSEC] = { .name = "bypass_ipsec",
				   .variable = "SIDELANE_BYPASS_IPSEC",
				   .argument = "on|off",
				   .preset = "off",
				   .takes = "on or off",
				   .summary = "whether RDMA may carry what IPsec protects",
				   .help = "An RDMA card does not apply the host's IPsec policies, so with on at both ends "
					   "those bytes cross the network in clear.",
				   .words = switches,
				   .parse = parse_switch,
				   .format = format_switch },
	[SETTING_TRAFFIC_CLASS] = { .name = "traffic_class",
				    .variable = "SIDELANE_TRAFFIC_CLASS",
				    .argument = "CLASS",
				    .preset = "auto",
				    .takes =
					    "auto, a number from 0 to 255, or dscp N with N from 0 to 63",
				    .summary = "the class of service of RDMA packets",
				    .help = "The number is the IP header's whole ToS byte, so dscp 26 is 104. Set it if the "
					    "network is lossless for one class only. In auto, a connection has its socket's "
					    "IP_TOS or IPV6_TCLASS. A class of 0 leaves the choice to the host or the peer.",
				    .words = automatic,
				    .parse = parse_class,
				    .format = format_class },
	[SETTING_MEMORY] = { .name = "memory",
			     .variable = "SIDELANE_MEMORY",
			     .argument = "SIZE",
			     .preset = "auto",
			     .takes = "auto, or a size such as 512k or 8 MiB, from 64 KiB to 1 GiB",
			     .summary = "the most bytes in flight on shm lanes",
			     .help = "It counts what the whole process has sent and its peers have not yet "
				     "read. Past it, bytes go on TCP. auto is 32 MiB, or less under a limit on "
				     "the cgroup's memory, on address space or, after mlockall, on locked "
				     "memory. A size is rounded down to a multiple of 64 KiB.",
			     .words = automatic,
			     .parse = parse_memory,
			     .format = format_memory },
	[SETTING_SPIN] = { .name = "spin",
			   .variable = "SIDELANE_SPIN",
			   .argument = "TIME",
			   .preset = "auto",
			   .takes = "auto, off, or a time such as 50us or 2ms, up to 1s",
			   .summary = "how long a wait on a lane polls before it sleeps",
			   .help = "In auto, a thread spins only while its waits are short, and only with "
				   "CPU time that its lanes have saved. With a time, every wait spins for "
				   "that long. Replies then come sooner, but each waiting thread can use "
				   "a whole core.",
			   .words = spins,
			   .parse = parse_spin,
			   .format = format_spin },
	[SETTING_COUNTERS] = { .name = "counters",
			       .variable = "SIDELANE_COUNTERS",
			       .argument = "on|off",
			       .preset = "on",
			       .takes = "on or off",
			       .summary = "whether sidelane stat can see the connections",
			       .help = "They cost an fd.",
			       .words = switches,
			       .parse = parse_switch,
			       .format = format_switch },
	[SETTING_LOG] = { .name = "log",
			  .variable = "SIDELANE_LOG",
			  .argument = "LEVEL[:FILE]",
			  .preset = "off",
			  .takes = "off, error, info or debug, and then perhaps :FILE",
			  .summary = "what to log, and where",
			  .help = "info gives a line for each move and each reason, and totals at exit. "
				  "Lines go to standard error, or are appended to FILE. That is opened "
				  "for each line, so every user that the program becomes must be able to "
				  "write it.",
			  .words = levels,
			  .parse = parse_log,
			  .format = format_log },
	[SETTING_KEY_FILE] = { .name = "key_file",
			       .variable = "SIDELANE_KEY_FILE",
			       .argument = "FILE",
			       .preset = "",
			       .takes =
				       "a regular file that this user can read, of 16 to 4096 bytes",
			       .summary = "the file that holds the shared key",
			       .help = "Only ends with the same key, or both with none, get a lane.",
			       .parse = parse_path,
			       .format = format_path },
	[SETTING_DIRECTORY] = { .name = "directory",
				.variable = "SIDELANE_DIRECTORY",
				.argument = "DIR",
				.preset = "/run/sidelane",
				.takes = "none, or a directory",
				.summary = "where containers on one host find each other",
				.help = "Sidelane never creates it. If it exists, and the other end of a connection "
					"sees the same directory, the two get a lane in shared memory across network "
					"namespaces.",
				.parse = parse_directory,
				.format = format_directory },
};
