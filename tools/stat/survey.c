/* Takes a survey of all processes, filters it, and adds it up. */
#include "stat/survey.h"

#include "core/reason.h"
#include "core/util.h"
#include "say.h"

#include <stdlib.h>
#include <string.h>

/* Beside the shim's own reasons, those that can be told only from outside. */
#define ALL_REASONS(X)                                                                                \
	REASONS(X, REASON_OMIT)                                                                       \
	X(SETTINGS, "settings", 0, "a setting is wrong, so Sidelane is off in this process",          \
	  "run sidelane config in the environment of the program")                                    \
	X(UNCOUNTED, "uncounted", 0,                                                                  \
	  "counters are off in this process, or it has no memory for them, so a lane would not show", \
	  "turn the counters setting on, raise ulimit -v or ulimit -f, or read the log")              \
	X(UNFOLLOWED, "unfollowed", 0,                                                                \
	  "it is busy, but Sidelane keeps no record of it in this process",                           \
	  "turn off io_uring or raw system calls in the program, if it has such an option")

const char *const carrier_names[] = {
	[SIDELANE_TCP] = "tcp", [SIDELANE_RDMA] = "rdma", [SIDELANE_SHM] = "shm", NULL
};

const char *const reason_names[] = {
#define X(symbol, name, error, text, advice) name,
	ALL_REASONS(X)
#undef X
		NULL
};

static const struct explanation {
	const char *words;
	const char *next_step;
} explanations[] = {
#define X(symbol, name, error, text, advice) { text, advice },
	ALL_REASONS(X)
#undef X
		{ "this release of the command does not know that reason",
		  "use the sidelane command of the release that the process runs" }
};

static const struct explanation *explain(const char *reason)
{
	size_t i = 0;

	while (reason_names[i] && strcmp(reason, reason_names[i]) != 0)
		i++;
	return &explanations[i];
}

const char *reason_words(const char *reason)
{
	return explain(reason)->words;
}

const char *reason_next_step(const char *reason)
{
	return explain(reason)->next_step;
}

bool filter_is_possible(const struct filter *filter)
{
	return !filter->pid || process_parent((pid_t)filter->pid) >= 0 ||
	       !say("there is no process %ld", filter->pid);
}

bool filter_keeps_processes_whole(const struct filter *filter)
{
	return !filter->ports.first && !filter->subnet && !filter->carrier && !filter->reason;
}

static int by_pid(const void *pid, const void *process)
{
	return ORDER(*(const pid_t *)pid, ((const struct process *)process)->pid);
}

const struct process *survey_find(const struct survey *survey, pid_t pid)
{
	const struct list *all = &survey->processes;

	return all->count ? bsearch(&pid, all->items, all->count, sizeof(struct process), by_pid)
			  : NULL;
}

const struct process *process_of(const struct survey *survey, const struct connection *connection)
{
	return (const struct process *)survey->processes.items + connection->process;
}

static int by_holder(const void *a, const void *b)
{
	const struct connection *one = a;
	const struct connection *other = b;

	return one->process != other->process ? ORDER(one->process, other->process)
					      : ORDER(one->fd, other->fd);
}

/* Of a socket's holders, the one that knows most of it comes first. */
static int by_socket(const void *a, const void *b)
{
	const struct connection *one = a;
	const struct connection *other = b;
	int knows_less =
		ORDER(other->from_board + !!other->carrier, one->from_board + !!one->carrier);

	if (one->inode != other->inode)
		return ORDER(one->inode, other->inode);
	return knows_less ? knows_less : by_holder(a, b);
}

static bool lets_through(const struct filter *filter, const char *carrier, const char *reason)
{
	return (!filter->carrier || !strcmp(filter->carrier, carrier)) &&
	       (!filter->reason || !strcmp(filter->reason, reason));
}

static bool is_wanted(const struct filter *filter, const struct connection *connection)
{
	bool has_port = !filter->ports.first;
	bool has_address = !filter->subnet;

	for (int end = 0; end < 2; end++) {
		const union addr *addr = end ? &connection->peer : &connection->local;

		has_port |= port_range_holds(filter->ports, ntohs(addr_port(addr)));
		has_address |= filter->subnet && subnet_holds(filter->subnet, addr);
	}
	return has_port && has_address &&
	       lets_through(filter, carrier_names[connection->carrier], connection->reason);
}

static void keep_wanted(struct list *list, const struct filter *filter, size_t processes)
{
	struct connection *all = list->items;
	uint64_t last = 0;
	size_t kept = 0;

	if (!list->count)
		return;
	qsort(all, list->count, sizeof(*all), by_socket);
	for (size_t i = 0; i < list->count; i++) {
		bool is_new = all[i].inode != last || last == BOARD_RSOCKET;

		last = all[i].inode;
		if (is_new && all[i].process < processes && is_wanted(filter, &all[i]))
			all[kept++] = all[i];
	}
	list->count = kept;
	qsort(all, kept, sizeof(*all), by_holder);
}

static void process_free(const struct process *process)
{
	free(process->totals.items);
	free(process->usage);
}

void survey_take(struct survey *survey, const struct filter *filter)
{
	DIR *all = filter->pid ? NULL : opendir("/proc");
	size_t wanted;

	*survey = (struct survey){ 0 };
	if (filter->pid)
		process_survey(survey, (pid_t)filter->pid, filter);
	for (pid_t pid; (pid = target_next(all));)
		process_survey(survey, pid, filter);
	if (all)
		closedir(all);
	wanted = survey->processes.count;
	/* A socket that the parent uses is the parent's. */
	if (filter->pid && wanted)
		process_survey(survey, process_parent((pid_t)filter->pid), filter);
	kernel_forget();
	keep_wanted(&survey->connections, filter, wanted);
	while (survey->processes.count > wanted)
		process_free((struct process *)survey->processes.items + --survey->processes.count);
}

void survey_free(struct survey *survey)
{
	LIST_EACH(struct process, process, &survey->processes)
		process_free(process);
	free(survey->processes.items);
	free(survey->connections.items);
}

static struct group *group_for(struct list *groups, enum sidelane_carrier carrier,
			       const char *reason)
{
	struct group *added;

	LIST_EACH(struct group, group, groups)
		if (group->carrier == carrier && !strcmp(group->reason, reason))
			return group;
	/* Only a board that lies has so many reasons. */
	if (groups->count >= 2 * (size_t)BOARD_TOTALS)
		return (struct group *)groups->items + groups->count - 1;
	added = list_add(groups, struct group);
	added->carrier = carrier;
	memcpy(added->reason, reason, BOARD_WORD);
	return added;
}

static int by_size(const void *a, const void *b)
{
	const struct group *one = a;
	const struct group *other = b;

	return one->open != other->open ? ORDER(other->open, one->open)
					: strcmp(one->reason, other->reason);
}

struct list group_connections(const struct connection *connections, size_t count)
{
	struct list groups = { 0 };

	for (size_t i = 0; i < count; i++) {
		struct group *group =
			group_for(&groups, connections[i].carrier, connections[i].reason);

		group->open++;
		for (size_t way = 0; way < ARRAY_SIZE(group->lane_bytes); way++) {
			group->lane_bytes[way] += connections[i].lane_bytes[way];
			group->tcp_bytes[way] += connections[i].tcp_bytes[way];
		}
	}
	list_sort(&groups, sizeof(struct group), by_size);
	return groups;
}

struct list summarise(const struct survey *survey, const struct filter *filter)
{
	struct list groups =
		group_connections(survey->connections.items, survey->connections.count);

	/* The totals are of whole processes. */
	if (filter->ports.first || filter->subnet)
		return groups;
	LIST_EACH(const struct process, process, &survey->processes)
		LIST_EACH(const struct total, total, &process->totals)
			if (lets_through(filter, carrier_names[SIDELANE_TCP], total->reason))
				group_for(&groups, SIDELANE_TCP, total->reason)->times +=
					total->count;
	return groups;
}
