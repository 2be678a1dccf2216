/* Gives way when the program needs the fds or the locked memory that Sidelane holds. */
#include "core/os.h"
#include "shim.h"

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

/*
 * The kernel would count every mapping of the lanes against the limit, and fill it with pages. So
 * they end first, and come back within the smaller budget.
 */
int wrap_mlockall(int flags)
{
	bool paused = before_leaving_context(REASON_RESOURCES);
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
