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
			   .summary = "when a connection moves to a lane",
			   .help = "With auto, a connection starts on TCP and moves in the "
				   "background once it is busy, which usually takes 100 sends and "
				   "receives, or busy_bytes. With eager, a connection "
				   "tries to move as soon as it is used, which can delay its "
				   "first bytes by about a second, so use eager only if the peers "
				   "run Sidelane. With direct, the program uses RDMA in place of "
				   "TCP from the start, except on loopback addresses, and cannot "
				   "fall back to TCP. Only direct works on iWARP cards or carries "
				   "UDP.",
			   .words = modes,
			   .parse = parse_mode,
			   .format = format_mode },
	[SETTING_LANES] = { .name = "lanes",
			    .variable = "SIDELANE_LANES",
			    .argument = "LIST",
			    .preset = "shm,rdma",
			    .takes = "none, or any of shm and rdma with commas between",
			    .summary = "which kinds of lane a connection may use",
			    .help = "shm is shared memory, within one host, and rdma is RDMA. With "
				    "none, every connection stays on TCP. Two programs on one host "
				    "use shared memory if both allow shm, and RDMA only if both "
				    "leave shm out. Otherwise they stay on TCP.",
			    .words = lanes,
			    .parse = parse_lanes,
			    .format = format_lanes },
	[SETTING_IDLE] = { .name = "idle",
			   .variable = "SIDELANE_IDLE",
			   .argument = "TIME",
			   .preset = "30s",
			   .takes = "never, or a time such as 500ms, 30s, 5m or 1h, from 100ms up",
			   .summary = "how long an unused lane is kept",
			   .help = "After that time without traffic, or up to a quarter longer, "
				   "the connection returns to TCP and frees the lane's memory. It "
				   "moves again when it is next busy. Set never at both ends if "
				   "the first message after a pause must be fast.",
			   .words = never,
			   .parse = parse_idle,
			   .format = format_idle },
	[SETTING_BUSY_BYTES] = { .name = "busy_bytes",
				 .variable = "SIDELANE_BUSY_BYTES",
				 .argument = "SIZE",
				 .preset = "1 MiB",
				 .takes = "a size such as 4096, 64k or 2 MiB, up to 1 GiB",
				 .summary = "how many bytes make a connection busy",
				 .help = "Bytes sent and bytes received both count. Every unit is a "
					 "power of 1024, so 64k is 65,536 bytes.",
				 .parse = parse_size,
				 .format = format_size },
	[SETTING_BYPASS_IPSEC] = { .name = "bypass_ipsec",
				   .variable = "SIDELANE_BYPASS_IPSEC",
				   .argument = "on|off",
				   .preset = "off",
				   .takes = "on or off",
				   .summary = "whether a connection under IPsec may move to RDMA",
				   .help = "An RDMA card does not apply the host's IPsec policies. If both "
					   "ends set on, such a connection's bytes cross the network "
					   "unencrypted.",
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
				    .help = "Set it if your network is lossless for one class only. The "
					    "number is the IP header's whole ToS byte, so dscp 26 is the "
					    "same as 104. With auto, a lane uses the IP_TOS or IPV6_TCLASS "
					    "that the program set on its socket. A class of 0 leaves the "
					    "choice to the host's RDMA settings or to the peer.",
				    .words = automatic,
				    .parse = parse_class,
				    .format = format_class },
	[SETTING_MEMORY] = { .name = "memory",
			     .variable = "SIDELANE_MEMORY",
			     .argument = "SIZE",
			     .preset = "auto",
			     .takes = "auto, or a size such as 512k or 8 MiB, from 64 KiB to 1 GiB",
			     .summary = "how much unread data a process may have in shared memory",
			     .help = "It limits the bytes that the process has sent on all its shm "
				     "lanes and that its peers have not yet read. A connection that needs "
				     "more returns to TCP. auto means 32 MiB, or less if there is a tight limit "
				     "on the cgroup's memory, on address space or, in a program "
				     "that calls mlockall, on locked memory. A size is rounded down "
				     "to a multiple of 64 KiB.",
			     .words = automatic,
			     .parse = parse_memory,
			     .format = format_memory },
	[SETTING_SPIN] = { .name = "spin",
			   .variable = "SIDELANE_SPIN",
			   .argument = "TIME",
			   .preset = "auto",
			   .takes = "auto, off, or a time such as 50us or 2ms, up to 1s",
			   .summary = "how long a thread polls a lane for data before it sleeps",
			   .help = "Polling makes replies arrive sooner, and costs CPU time. With "
				   "auto, a thread polls only while data keeps arriving quickly, "
				   "and spends no more CPU time than its lanes have saved over "
				   "TCP. With a time, every wait polls for up to that long, so "
				   "each waiting thread can use a whole core.",
			   .words = spins,
			   .parse = parse_spin,
			   .format = format_spin },
	[SETTING_COUNTERS] = { .name = "counters",
			       .variable = "SIDELANE_COUNTERS",
			       .argument = "on|off",
			       .preset = "on",
			       .takes = "on or off",
			       .summary = "whether a process keeps counters for sidelane stat",
			       .help = "The counters take one file descriptor in each process, or two "
				       "in one that has a TCP socket and forks. Without "
				       "them, sidelane stat cannot tell which of that process's "
				       "connections are on a lane.",
			       .words = switches,
			       .parse = parse_switch,
			       .format = format_switch },
	[SETTING_LOG] = { .name = "log",
			  .variable = "SIDELANE_LOG",
			  .argument = "LEVEL[:FILE]",
			  .preset = "off",
			  .takes = "off, error, info or debug, with :FILE after it to log to a "
				   "file",
			  .summary = "what to log, and where",
			  .help = "With info, a program logs its first 20 moves to a lane and the first 20 "
				  "of each reason for TCP, and after that only totals. Errors are logged "
				  "every time. debug logs every connection. Lines go to standard error, or are "
				  "appended to FILE, as in info:/var/log/sidelane.log. FILE is "
				  "opened anew for each line, so a program that changes user must "
				  "be able to write it as each user.",
			  .words = levels,
			  .parse = parse_log,
			  .format = format_log },
	[SETTING_KEY_FILE] = { .name = "key_file",
			       .variable = "SIDELANE_KEY_FILE",
			       .argument = "FILE",
			       .preset = "",
			       .takes =
				       "a regular file that this user can read, of 16 to 4096 bytes",
			       .summary = "the file that holds a secret key shared with the peers",
			       .help = "A connection moves to a lane only if both ends have the same "
				       "key, or neither has one.",
			       .parse = parse_path,
			       .format = format_path },
	[SETTING_DIRECTORY] = { .name = "directory",
				.variable = "SIDELANE_DIRECTORY",
				.argument = "DIR",
				.preset = "/run/sidelane",
				.takes = "none, or a directory",
				.summary = "where containers on one host find each other",
				.help = "Two programs in different network namespaces can use a lane in "
					"shared memory if both see this directory. Sidelane never "
					"creates it: create it yourself, and mount it into each "
					"container.",
				.parse = parse_directory,
				.format = format_directory },
};
