/* Finds processes in /proc, and the shim and its locator in each. */
#include "target.h"

#include "core/board.h"
#include "shim_path.h"

#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* The kernel keeps only this much of a process's name. */
#define KEPT_NAME_SIZE 15
/* The shim's initialised data is a few pages, and more under a sanitizer. */
#define DATA_MAX KIB(512)
#define STATUS_LINE_MAX 256

struct span {
	uintptr_t start;
	uintptr_t end;
};

static FILE *open_in(int directory, const char *name)
{
	int fd = openat(directory, name, O_RDONLY | O_CLOEXEC);
	FILE *file = fd < 0 ? NULL : fdopen(fd, "r");

	if (!file && fd >= 0)
		close(fd);
	return file;
}

pid_t target_next(DIR *all)
{
	for (const struct dirent *each; all && (each = readdir(all));) {
		pid_t pid = (pid_t)strtol(each->d_name, NULL, 10);

		if (pid > 0 && pid != getpid())
			return pid;
	}
	return 0;
}

void task_read_name(int directory, char name[PROCESS_NAME_MAX])
{
	FILE *file = open_in(directory, "comm");
	size_t size = file ? fread(name, 1, PROCESS_NAME_MAX - 1, file) : 0;

	/* Only the last line break is the kernel's. */
	name[size ? size - 1 : 0] = '\0';
	if (file)
		fclose(file);
}

/* Returns what follows the label, or NULL. */
static const char *read_status(int directory, const char *label, char line[STATUS_LINE_MAX])
{
	FILE *status = open_in(directory, "status");
	bool found = false;

	while (status && !found && fgets(line, STATUS_LINE_MAX, status))
		found = !strncmp(line, label, strlen(label));
	if (status)
		fclose(status);
	return found ? line + strlen(label) : NULL;
}

long long task_status(int directory, const char *label, int base)
{
	char line[STATUS_LINE_MAX];
	const char *text = read_status(directory, label, line);

	return text ? (long long)(strtoull(text, NULL, base) & INT64_MAX) : -1;
}

static bool is_in_state(int directory, char wanted)
{
	char line[STATUS_LINE_MAX];
	const char *state = read_status(directory, "State:\t", line);

	return state && *state == wanted;
}

bool task_is_stopped(int directory)
{
	return is_in_state(directory, 'T');
}

DIR *target_list_threads(const struct target *target)
{
	int tasks = openat(target->directory, "task", O_RDONLY | O_DIRECTORY | O_CLOEXEC);

	return tasks < 0 ? NULL : fdopendir(tasks);
}

int task_open(pid_t id)
{
	char path[sizeof("/proc/-2147483648")];

	snprintf(path, sizeof(path), "/proc/%d", id);
	return open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
}

/* Once its main thread has ended, only another thread's directory shows its memory and fds. */
static void turn_to_living_thread(struct target *target)
{
	DIR *threads = target_list_threads(target);
	int directory = -1;

	for (pid_t id; directory < 0 && (id = target_next(threads));)
		directory = id == target->pid ? -1 : task_open(id);
	if (threads)
		closedir(threads);
	if (directory < 0)
		return;
	close(target->directory);
	target->directory = directory;
}

bool target_open(struct target *target, pid_t pid)
{
	*target = (struct target){ .pid = pid, .directory = task_open(pid), .memory = -1 };
	if (target->directory < 0)
		return false;
	task_read_name(target->directory, target->name);
	if (is_in_state(target->directory, 'Z'))
		turn_to_living_thread(target);
	return true;
}

void target_close(struct target *target)
{
	if (target->memory >= 0)
		close(target->memory);
	close(target->directory);
}

bool target_is_named(const struct target *target, const char *pattern)
{
	return !pattern || !fnmatch(pattern, target->name, 0) ||
	       (strlen(target->name) == KEPT_NAME_SIZE &&
		!strncmp(pattern, target->name, KEPT_NAME_SIZE));
}

static bool is_mark(const char *mapping, enum board_mark mark)
{
	const char *access = strstr(mapping, " ---p ");

	return access && strstr(access, " /dev/zero") && strtoull(access + 6, NULL, 16) == mark;
}

/* Sets *data to the shim's last writable mapping. */
static enum shim find_shim(struct target *target, struct span *data)
{
	FILE *maps = open_in(target->directory, "maps");
	enum shim shim = !maps && (errno == EACCES || errno == EPERM) ? SHIM_HIDDEN : SHIM_ABSENT;
	char *line = NULL;
	size_t size = 0;

	while (maps && getline(&line, &size, maps) > 0) {
		char *rest;

		if (is_mark(line, BOARD_BAD_SETTINGS))
			shim = SHIM_OFF;
		else if (is_mark(line, BOARD_UNWANTED))
			shim = MAX(shim, SHIM_UNCOUNTED);
		target->is_confined |= is_mark(line, BOARD_SECCOMP);
		target->lacks_task |= is_mark(line, BOARD_NO_THREAD);
		target->maps_board |= strstr(line, "/memfd:" BOARD_NAME) != NULL;
		if (!strstr(line, "/" SHIM_NAME))
			continue;
		shim = MAX(shim, SHIM_PRESENT);
		if (strstr(line, " rw-p ")) {
			data->start = strtoull(line, &rest, 16);
			data->end = strtoull(rest + 1, NULL, 16);
		}
	}
	free(line);
	if (maps)
		fclose(maps);
	return shim;
}

bool target_read(const struct target *target, const void *from, void *to, size_t size)
{
	return pread(target->memory, to, size, (off_t)(uintptr_t)from) == (ssize_t)size;
}

static enum sight find_locator(struct target *target, struct span data)
{
	static char bytes[DATA_MAX];
	const uint64_t magic = LOCATOR_MAGIC;
	const char *found;
	ssize_t size;

	target->memory = openat(target->directory, "mem", O_RDONLY | O_CLOEXEC);
	size = pread(target->memory, bytes, MIN(data.end - data.start, sizeof(bytes)),
		     (off_t)data.start);
	if (size <= 0)
		return SIGHT_DENIED;
	found = memmem(bytes, (size_t)size, &magic, sizeof(magic));
	if (!found || found + sizeof(target->locator) > bytes + size)
		return SIGHT_NONE;
	memcpy(&target->locator, found, sizeof(target->locator));
	/* In a process that is just starting, the loader has yet to fill in the addresses. */
	return target_read(target, (const void *)target->locator.mode, &target->mode,
			   sizeof(target->mode))
		       ? SIGHT_FOUND
		       : SIGHT_DENIED;
}

void target_inspect(struct target *target)
{
	struct span data = { 0, 0 };

	target->shim = find_shim(target, &data);
	if (target->shim >= SHIM_PRESENT)
		target->sight = find_locator(target, data);
}
