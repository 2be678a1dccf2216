/* Adds a survey up by program: what lanes and TCP have carried for each since it started. */
#include "stat/survey.h"

#include <stdlib.h>
#include <string.h>

static struct cause *cause_for(struct list *causes, const char *reason)
{
	struct cause *added;

	LIST_EACH(struct cause, cause, causes)
		if (!strcmp(cause->reason, reason))
			return cause;
	/* Only processes that lie have so many reasons. */
	if (causes->count >= 2 * (size_t)USAGE_REASONS)
		return (struct cause *)causes->items + causes->count - 1;
	added = list_add(causes, struct cause);
	memcpy(added->reason, reason, BOARD_WORD);
	return added;
}

static void add_amount(struct amount *to, struct amount amount)
{
	to->calls += amount.calls;
	to->bytes += amount.bytes;
}

static struct amount amount_of(const struct traffic *traffic)
{
	return (struct amount){ traffic->calls, traffic->bytes };
}

static void add_usage(struct program *program, const struct known_usage *known)
{
	add_amount(&program->on_lanes, amount_of(&known->usage.lanes));
	program->spin += known->usage.spin;
	program->moves += known->usage.tcp[REASON_NONE].times;
	for (size_t i = 0; i < USAGE_REASONS; i++) {
		const struct usage_on_tcp *on_tcp = &known->usage.tcp[i];
		struct cause *cause;

		add_amount(&program->on_tcp, amount_of(&on_tcp->traffic));
		if (i == REASON_NONE || !known->reasons[i][0] ||
		    !(on_tcp->times || on_tcp->traffic.calls))
			continue;
		cause = cause_for(&program->causes, known->reasons[i]);
		add_amount(&cause->on_tcp, amount_of(&on_tcp->traffic));
		cause->times += on_tcp->times;
	}
}

/* A process, and the one of its family whose name it goes by. */
struct member {
	const struct process *process;
	const struct process *head;
};

static uint64_t family_of(const struct process *process)
{
	return process->usage ? process->usage->usage.family : 0;
}

/* The head of a family comes first. */
static int by_family(const void *a, const void *b)
{
	const struct process *one = ((const struct member *)a)->process;
	const struct process *other = ((const struct member *)b)->process;

	if (family_of(one) != family_of(other))
		return ORDER(family_of(one), family_of(other));
	return one->forks != other->forks ? ORDER(one->forks, other->forks)
					  : ORDER(one->pid, other->pid);
}

static int by_program(const void *a, const void *b)
{
	return strcmp(((const struct member *)a)->head->name,
		      ((const struct member *)b)->head->name);
}

static struct list list_members(const struct survey *survey)
{
	struct list members = { 0 };
	const struct process *head = NULL;

	LIST_EACH(const struct process, process, &survey->processes)
		list_add(&members, struct member)->process = process;
	list_sort(&members, sizeof(struct member), by_family);
	LIST_EACH(struct member, member, &members) {
		if (!head || !family_of(head) || family_of(head) != family_of(member->process))
			head = member->process;
		member->head = head;
	}
	list_sort(&members, sizeof(struct member), by_program);
	return members;
}

static void add_member(struct program *program, const struct member *member)
{
	const struct process *process = member->process;

	program->processes++;
	program->memory += process->memory;
	if (!process->usage) {
		program->on_lanes.bytes +=
			process->lane_bytes[BOARD_SENT] + process->lane_bytes[BOARD_RECEIVED];
		program->moves += process->moves;
	} else if (process == member->head) {
		add_usage(program, process->usage);
	}
}

static void add_connection(struct program *program, const struct connection *connection)
{
	program->open[connection->carrier]++;
	if (connection->carrier == SIDELANE_TCP)
		cause_for(&program->causes, connection->reason)->open++;
}

static int by_weight(const void *a, const void *b)
{
	const struct cause *one = a;
	const struct cause *other = b;

	if (one->on_tcp.calls != other->on_tcp.calls)
		return ORDER(other->on_tcp.calls, one->on_tcp.calls);
	return one->open != other->open ? ORDER(other->open, one->open)
					: strcmp(one->reason, other->reason);
}

struct list group_programs(const struct survey *survey)
{
	struct list members = list_members(survey);
	const struct process *processes = survey->processes.items;
	/* For each process, the index of its program. */
	size_t *places = allocate(NULL, members.count + 1, sizeof(*places));
	struct list programs = { 0 };
	struct program *program = NULL;

	LIST_EACH(const struct member, member, &members) {
		if (!program || strcmp(program->name, member->head->name) != 0) {
			program = list_add(&programs, struct program);
			memcpy(program->name, member->head->name, sizeof(program->name));
		}
		add_member(program, member);
		places[member->process - processes] = programs.count - 1;
	}
	LIST_EACH(const struct connection, connection, &survey->connections)
		if (programs.items)
			add_connection((struct program *)programs.items +
					       places[connection->process],
				       connection);
	LIST_EACH(struct program, each, &programs)
		list_sort(&each->causes, sizeof(struct cause), by_weight);
	free(places);
	free(members.items);
	return programs;
}

void programs_free(struct list *programs)
{
	LIST_EACH(struct program, program, programs)
		free(program->causes.items);
	free(programs->items);
}

/* Totals fall when one of several processes of that name ends. */
static uint64_t growth(uint64_t now, uint64_t before)
{
	return now - MIN(now, before);
}

static struct amount amount_since(struct amount now, struct amount before)
{
	return (struct amount){ growth(now.calls, before.calls), growth(now.bytes, before.bytes) };
}

static int by_name(const void *name, const void *program)
{
	return strcmp(name, ((const struct program *)program)->name);
}

void program_subtract(struct program *program, const struct list *earlier)
{
	const struct program *before = earlier->count
					       ? bsearch(program->name, earlier->items,
							 earlier->count, sizeof(*before), by_name)
					       : NULL;

	if (!before)
		return;
	program->on_lanes = amount_since(program->on_lanes, before->on_lanes);
	program->on_tcp = amount_since(program->on_tcp, before->on_tcp);
	program->spin = growth(program->spin, before->spin);
	LIST_EACH(struct cause, cause, &program->causes)
		LIST_EACH(const struct cause, old, &before->causes)
			if (!strcmp(cause->reason, old->reason))
				cause->on_tcp = amount_since(cause->on_tcp, old->on_tcp);
	list_sort(&program->causes, sizeof(struct cause), by_weight);
}
