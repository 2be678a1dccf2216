/* Sets the switch of each process that an order names, and waits for their answers. */
#include "switch/change.h"

#include "core/clock.h"
#include "core/switch.h"
#include "stat/survey.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

/* A child that is forked during one pass over the processes is found in the next. */
#define PASSES_MAX 8
#define ASK_GAP_FIRST (2 * MILLISECOND)
#define ASK_GAP_MAX (100 * MILLISECOND)

enum answer {
	NO_THREAD, /* and so no lane */
	SAYS_ON,
	SAYS_OFF,
};

static int by_pid(const void *a, const void *b)
{
	return ORDER(((const struct change *)a)->pid, ((const struct change *)b)->pid);
}

static struct change *find(const struct list *changes, size_t sorted, pid_t pid)
{
	struct change key = { .pid = pid };

	return sorted ? bsearch(&key, changes->items, sorted, sizeof(key), by_pid) : NULL;
}

/* Without glibc's handler the signal would kill. One that is pending already will do as well. */
static void interrupt(pid_t pid, pid_t thread, int directory)
{
	const long long bit = 1LL << (SWITCH_SIGNAL - 1);
	long long caught = task_status(directory, "SigCgt:", 16);
	siginfo_t info = { .si_signo = SWITCH_SIGNAL, .si_code = SI_QUEUE };

	if (caught >= 0 && (caught & bit) && !(task_status(directory, "SigPnd:", 16) & bit))
		syscall(SYS_rt_tgsigqueueinfo, pid, thread, SWITCH_SIGNAL, &info);
}

static enum answer answer_of(int thread)
{
	char name[PROCESS_NAME_MAX];

	task_read_name(thread, name);
	if (!strcmp(name, SWITCH_NAME_OFF))
		return SAYS_OFF;
	return strcmp(name, SWITCH_NAME_ON) != 0 ? NO_THREAD : SAYS_ON;
}

/*
 * Reads the name of the service thread, and interrupts that thread unless it says what is wanted.
 * The threads that it starts inherit its name, but are listed after it.
 */
static enum answer ask(const struct target *target, enum answer wanted)
{
	DIR *all = target_list_threads(target);
	enum answer answer = NO_THREAD;

	for (pid_t id; !answer && (id = target_next(all));) {
		int thread = id == target->pid ? -1 : task_open(id);

		if (thread < 0)
			continue;
		answer = answer_of(thread);
		if (answer && answer != wanted)
			interrupt(target->pid, id, thread);
		close(thread);
	}
	if (all)
		closedir(all);
	return answer;
}

static enum outcome await_one(const struct target *target, bool off)
{
	enum answer wanted = off ? SAYS_OFF : SAYS_ON;
	enum answer answer = ask(target, wanted);

	if (!answer || answer == wanted)
		return OUTCOME_DONE;
	return task_is_stopped(target->directory) ? OUTCOME_STOPPED : OUTCOME_SILENT;
}

static size_t count_lanes(const struct survey *survey, pid_t pid, bool *has_rsockets)
{
	const struct process *process = survey_find(survey, pid);

	*has_rsockets = process && process->rsockets;
	return process ? process->lanes : 0;
}

/* If its memory is closed to us, a process is known by having lanes that no thread answers for. */
static enum outcome find_obstacle(const struct target *target, size_t lanes, bool has_rsockets)
{
	if (target->sight != SIGHT_DENIED)
		return target->sight == SIGHT_NONE   ? OUTCOME_OLD
		       : target->mode == MODE_DIRECT ? OUTCOME_DIRECT
						     : OUTCOME_DONE;
	if ((!lanes && !has_rsockets) || ask(target, SAYS_ON))
		return OUTCOME_DONE;
	return lanes ? OUTCOME_OLD : OUTCOME_DIRECT;
}

static void set_switch(struct change *change, const struct target *target, bool off)
{
	int rc = target_get_switch(target);

	change->was_needed = rc >= 0 && rc != off;
	if (change->was_needed)
		rc = target_set_switch(target, off);
	change->error = MAX(-rc, 0);
	if (rc < 0)
		change->outcome = rc == -ESRCH ? OUTCOME_GONE : OUTCOME_REFUSED;
	else
		change->outcome = await_one(target, off);
}

static bool has_parent_among(const struct list *changes, const struct target *target)
{
	long long parent = task_status(target->directory, "PPid:", 10);

	LIST_EACH(const struct change, change, changes)
		if (change->pid == parent)
			return true;
	return false;
}

/*
 * We may be allowed to switch a process but not to see whether it runs the shim, as root in a
 * container is. The switch is harmless to any process, so a good sign is enough.
 */
static bool seems_ours(const struct list *changes, const struct target *target,
		       const struct order *order, size_t *hidden)
{
	if (target->shim != SHIM_HIDDEN || target_get_switch(target) < 0)
		return target->shim >= SHIM_PRESENT;
	if (order->pid || order->program || ask(target, SAYS_ON) ||
	    has_parent_among(changes, target))
		return true;
	++*hidden;
	return false;
}

/* Returns whether it has moved a switch. */
static bool change_one(struct list *changes, pid_t pid, const struct order *order,
		       const struct survey *survey, size_t *hidden)
{
	struct change *change = NULL;
	struct target target;
	bool has_rsockets;
	bool is_named;

	if (!target_open(&target, pid))
		return false;
	is_named = target_is_named(&target, order->program);
	if (is_named)
		target_inspect(&target);
	if (is_named && seems_ours(changes, &target, order, hidden)) {
		change = list_add(changes, struct change);
		change->pid = pid;
		memcpy(change->name, target.name, sizeof(change->name));
		change->lanes = count_lanes(survey, pid, &has_rsockets);
		/* A process that cannot be switched off is on, as `sidelane on` wants it. */
		if (order->off)
			change->outcome = find_obstacle(&target, change->lanes, has_rsockets);
		if (!change->outcome)
			set_switch(change, &target, order->off);
	}
	target_close(&target);
	return change && change->was_needed;
}

static bool make_pass(struct list *changes, const struct order *order, const struct survey *survey,
		      size_t *hidden)
{
	DIR *all = opendir("/proc");
	size_t sorted = changes->count;
	bool any = false;

	*hidden = 0;
	for (pid_t pid; (pid = target_next(all));)
		if (!find(changes, sorted, pid))
			any |= change_one(changes, pid, order, survey, hidden);
	if (all)
		closedir(all);
	list_sort(changes, sizeof(struct change), by_pid);
	return any;
}

/* Returns whether any is still silent. */
static bool ask_again(const struct list *changes, bool off)
{
	bool any = false;

	LIST_EACH(struct change, change, changes) {
		struct target target;

		if (change->outcome != OUTCOME_SILENT)
			continue;
		change->outcome = OUTCOME_GONE;
		if (!target_open(&target, change->pid))
			continue;
		change->outcome = await_one(&target, off);
		any |= change->outcome == OUTCOME_SILENT;
		target_close(&target);
	}
	return any;
}

struct list change_all(const struct order *order, size_t *hidden)
{
	struct list changes = { 0 };
	struct survey survey;
	int64_t gap = ASK_GAP_FIRST;
	int64_t deadline;

	survey_take(&survey, &(struct filter){ .pid = order->pid, .program = order->program });
	*hidden = 0;
	if (order->pid)
		change_one(&changes, (pid_t)order->pid, order, &survey, hidden);
	for (int pass = 0; !order->pid && pass < PASSES_MAX; pass++)
		if (!make_pass(&changes, order, &survey, hidden))
			break;
	survey_free(&survey);
	deadline = clock_now() + order->seconds * SECOND;
	while (ask_again(&changes, order->off) && clock_now() < deadline) {
		nanosleep(&(struct timespec){ .tv_nsec = gap }, NULL);
		gap = MIN(2 * gap, ASK_GAP_MAX);
	}
	return changes;
}
