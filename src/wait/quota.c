/* Reads the limit that cgroup v2 puts on our processor time. */
#include "core/os.h"
#include "wait/wait.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>

/* Reads a small file whose path is given in two parts. */
static void read_text(const char *directory, const char *name, char *text, size_t size)
{
	char path[PATH_MAX / 8];
	int fd;

	memset(text, 0, size);
	if (strlen(directory) + strlen(name) >= sizeof(path))
		return;
	stpcpy(stpcpy(path, directory), name);
	fd = os_call(openat, AT_FDCWD, path, O_RDONLY | O_CLOEXEC);
	if (fd < 0)
		return;
	os_call(read, fd, text, size - 1);
	os_close(fd);
}

/* In cgroup v2 a limit is "QUOTA PERIOD", and none is "max PERIOD". */
static bool limits_to_one_cpu(const char *group)
{
	char text[64];
	char *rest;
	long quota;

	read_text(group, "/cpu.max", text, sizeof(text));
	quota = strtol(text, &rest, 10);
	return quota > 0 && quota <= strtol(rest, NULL, 10);
}

static bool find_quota(void)
{
	static const char root[] = "/sys/fs/cgroup";
	char group[PATH_MAX / 8];
	char list[sizeof(group) - sizeof(root)];
	char *line;
	char *end;

	read_text("/proc/self", "/cgroup", list, sizeof(list));
	line = strstr(list, "0::/");
	end = stpcpy(group, root);
	if (line) {
		line[strcspn(line, "\n")] = '\0';
		stpcpy(end, line + strlen("0::"));
	}
	while (!limits_to_one_cpu(group)) {
		char *slash = strrchr(group, '/');

		if (slash < end)
			return false;
		*slash = '\0';
	}
	return true;
}

bool quota_is_tight(void)
{
	static atomic_int answer = -1;

	if (answer < 0)
		answer = find_quota();
	return answer;
}
