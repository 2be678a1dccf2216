/* Finds this process's control group, and reads the limits from there up to the root. */
#include "core/cgroup.h"

#include "core/opening.h"
#include "core/os.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>

/* Both are small enough for the stack of a signal handler. */
#define PATH_SIZE 512
#define LIST_SIZE 2048

#define NO_LIMIT UINT64_MAX

struct hierarchy {
	const char *marker; /* precedes the group's path in /proc/self/cgroup */
	const char *root;
};

static const struct hierarchy unified = { "0::", "/sys/fs/cgroup" };
static const struct hierarchy v1_memory = { ":memory:", "/sys/fs/cgroup/memory" };

/* Reads a small file whose path is given in two parts. The text is empty if that fails. */
static void read_text(const char *directory, const char *name, char *text, size_t size)
{
	char path[PATH_SIZE];

	*text = '\0';
	if (strlen(directory) + strlen(name) >= sizeof(path))
		return;
	stpcpy(stpcpy(path, directory), name);
	opening_read_text(path, text, size);
}

/* Gives the directory of our group, or the hierarchy's root if the group cannot be found. */
static void find_group(const struct hierarchy *hierarchy, char group[PATH_SIZE])
{
	char *end = stpcpy(group, hierarchy->root);
	char list[LIST_SIZE];
	char *path;

	read_text("/proc/self", "/cgroup", list, sizeof(list));
	path = strstr(list, hierarchy->marker);
	if (!path)
		return;
	path += strlen(hierarchy->marker);
	path[strcspn(path, "\n")] = '\0';
	if (strcmp(path, "/") != 0 && strlen(path) < (size_t)(group + PATH_SIZE - end))
		stpcpy(end, path);
}

/* In a container the group's own directory may be missing, and the root then has its limits. */
static uint64_t least_limit(const struct hierarchy *hierarchy, uint64_t (*limit_of)(const char *))
{
	int saved_errno = errno;
	uint64_t least = NO_LIMIT;
	char group[PATH_SIZE];
	char *slash;

	find_group(hierarchy, group);
	do {
		uint64_t limit = limit_of(group);

		least = MIN(least, limit);
		slash = strrchr(group + strlen(hierarchy->root), '/');
		if (slash)
			*slash = '\0';
	} while (slash);
	errno = saved_errno;
	return least;
}

/* The file holds a number of bytes, or "max". */
static uint64_t read_bytes(const char *group, const char *name)
{
	char text[32];
	char *rest;
	uint64_t bytes;

	read_text(group, name, text, sizeof(text));
	bytes = strtoull(text, &rest, 10);
	return rest == text ? NO_LIMIT : bytes;
}

static uint64_t unified_memory_limit(const char *group)
{
	uint64_t max = read_bytes(group, "/memory.max");
	uint64_t high = read_bytes(group, "/memory.high");

	return MIN(max, high);
}

static uint64_t v1_memory_limit(const char *group)
{
	return read_bytes(group, "/memory.limit_in_bytes");
}

uint64_t cgroup_memory_limit(void)
{
	uint64_t limit = least_limit(&unified, unified_memory_limit);

	return limit == NO_LIMIT ? least_limit(&v1_memory, v1_memory_limit) : limit;
}
