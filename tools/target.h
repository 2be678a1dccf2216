/* Another process, as /proc shows it. Root looks at every user's, so nothing read is trusted. */
#ifndef SIDELANE_TOOLS_TARGET_H
#define SIDELANE_TOOLS_TARGET_H

#include "core/locator.h"

#include <dirent.h>
#include <stdio.h>
#include <sys/types.h>

#define PROCESS_NAME_MAX 64
#define ESCAPED_NAME_MAX (4 * PROCESS_NAME_MAX)

enum shim {
	SHIM_HIDDEN, /* this user may not look */
	SHIM_ABSENT,
	SHIM_PRESENT,
	SHIM_OFF, /* for a wrong setting */
	SHIM_UNCOUNTED,
};

/* What has come of looking for the locator. */
enum sight {
	SIGHT_DENIED, /* this user may not read the process's memory */
	SIGHT_NONE,   /* the shim is of a release that has no locator */
	SIGHT_FOUND,
};

struct target {
	pid_t pid;
	int directory;		     /* in /proc */
	char name[PROCESS_NAME_MAX]; /* any bytes */
	/* target_inspect sets the rest. */
	enum shim shim;
	bool is_confined; /* a seccomp filter rules its lanes out */
	bool lacks_task;  /* in which to try its filter */
	bool maps_board;
	enum sight sight;
	int memory; /* an fd, or -1 */
	struct locator locator;
	enum mode mode; /* MODE_UNREAD without a locator */
};

/* Returns the next id in a list of processes or threads, or 0. It skips our own, and takes NULL. */
pid_t target_next(DIR *all);
/* Returns false if there is no such process. */
bool target_open(struct target *target, pid_t pid);
void target_close(struct target *target);
/* Returns NULL if the process has gone. */
DIR *target_list_threads(const struct target *target);
/* The pattern may have wildcards. NULL matches all. */
bool target_is_named(const struct target *target, const char *pattern);
/* Finds out whether it runs the shim, and if so reads the locator. */
void target_inspect(struct target *target);
/* Copies from its memory. */
bool target_read(const struct target *target, const void *from, void *to, size_t size);
/* Opens the directory of a process or a thread in /proc. Returns -1 if the task has gone. */
int task_open(pid_t id);
/* Reads a name such as comm, in a directory of /proc. It is empty if the task has gone. */
void task_read_name(int directory, char name[PROCESS_NAME_MAX]);
/* The number after a label such as "PPid:" in a task's status, or -1. */
long long task_status(int directory, const char *label, int base);
bool task_is_stopped(int directory);

/* limit.c: these return a negative errno on failure. */

/* Returns 1 if it is switched off, or else 0. */
int target_get_switch(const struct target *target);
int target_set_switch(const struct target *target, bool off);

#endif
