/* Switching running processes off or on, and what came of it for each. */
#ifndef SIDELANE_TOOLS_CHANGE_H
#define SIDELANE_TOOLS_CHANGE_H

#include "list.h"
#include "target.h"

enum outcome {
	OUTCOME_DONE,
	OUTCOME_GONE, /* the process has ended meanwhile */
	/* These two have been switched, and follow the switch as soon as they can. */
	OUTCOME_STOPPED,
	OUTCOME_SILENT,
	/* The rest have not been switched. */
	OUTCOME_REFUSED,
	OUTCOME_DIRECT,
	OUTCOME_OLD,
};

struct change {
	pid_t pid;
	char name[PROCESS_NAME_MAX];
	bool was_needed; /* the switch stood the other way */
	size_t lanes;	 /* that the process had before */
	enum outcome outcome;
	int error; /* for OUTCOME_REFUSED */
};

struct order {
	bool off;
	long pid;	     /* or 0 */
	const char *program; /* or NULL */
	long seconds;	     /* to wait for answers */
};

/*
 * Returns a list of struct change, by pid, whose items the caller frees. Sets *hidden to the number
 * of processes that were left alone although they may run the shim.
 */
struct list change_all(const struct order *order, size_t *hidden);

#endif
