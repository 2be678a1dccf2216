/* Reads and sets the resource limit that serves as another process's switch. */
#include "core/switch.h"
#include "target.h"

#include <errno.h>
#include <unistd.h>

static int call_prlimit(pid_t pid, const struct rlimit64 *wanted, struct rlimit64 *before)
{
	return prlimit64(pid, SWITCH_LIMIT, wanted, before) ? -errno : 0;
}

/* In a container, root lacks CAP_SYS_RESOURCE. The process's own real ids do as well. */
static int use_limit(const struct target *target, const struct rlimit64 *wanted,
		     struct rlimit64 *before)
{
	int rc = call_prlimit(target->pid, wanted, before);
	uid_t user = getuid();
	gid_t group = getgid();

	if (rc != -EPERM || geteuid())
		return rc;
	if (!setresgid((gid_t)task_status(target->directory, "Gid:", 10), (gid_t)-1, (gid_t)-1) &&
	    !setresuid((uid_t)task_status(target->directory, "Uid:", 10), (uid_t)-1, (uid_t)-1))
		rc = call_prlimit(target->pid, wanted, before);
	if (setresuid(user, (uid_t)-1, (uid_t)-1) || setresgid(group, (gid_t)-1, (gid_t)-1))
		return -errno;
	return rc;
}

int target_get_switch(const struct target *target)
{
	struct rlimit64 limit = { 0, 0 };
	int rc = use_limit(target, NULL, &limit);

	return rc ? rc : switch_shows_off(&limit);
}

int target_set_switch(const struct target *target, bool off)
{
	struct rlimit64 limit = { 0, 0 };
	int rc = use_limit(target, NULL, &limit);

	limit.rlim_cur = switch_position(&limit, off);
	return rc ? rc : use_limit(target, &limit, NULL);
}
