/* Follows the program's limits, and gives way when it needs what Sidelane holds. */
#include "core/os.h"
#include "shim.h"

/* The most entries that a wait on one socket polls. */
#define FDS_TO_WAIT 4

static bool may_give_way(void)
{
	return shim_has_tcp() && self_is_owner();
}

/* Near the limit we give way early, for the calls inside libc that the shim cannot repeat. */
APART bool shim_mind_fd_limit(int fd)
{
	if (fd >= 0) {
		if (os_private_count() && may_give_way() && budget_is_near_fd_limit(fd))
			process_give_way();
		return false;
	}
	if (errno != EMFILE || !may_give_way())
		return false;
	process_give_way();
	/* The call may succeed now even if it was another thread that gave way. */
	return budget_in_fd_shortage();
}

bool before_setting_limit(pid_t process, int resource, const struct rlimit *limit)
{
	if ((resource != RLIMIT_NOFILE && resource != RLIMIT_NPROC) || !limit || !may_give_way() ||
	    (process && process != self_id))
		return false;
	/* The kernel refuses a poll of more entries than this limit, so no wait could be ours. */
	if (resource == RLIMIT_NOFILE && limit->rlim_cur < FDS_TO_WAIT)
		call_hand_over_all(REASON_FD_LIMIT);
	if (resource == RLIMIT_NPROC && limit->rlim_cur <= 1)
		process_start_early();
	return false;
}

/*
 * The kernel would count every mapping of the lanes against the limit, and fill it with pages. So
 * they end first, and come back within the smaller budget.
 */
int wrap_mlockall(int flags)
{
	bool paused = before_changing_all_threads(REASON_MLOCKALL);
	int rc = REAL(mlockall)(flags);

	if (!rc)
		budget_note_locking(true);
	if (paused)
		process_resume();
	return rc;
}

int wrap_munlockall(void)
{
	int rc = REAL(munlockall)();

	if (!rc)
		budget_note_locking(false);
	return rc;
}
