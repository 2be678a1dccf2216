/* Holds the facts about this process. */
#include "core/self.h"

#include "core/os.h"

atomic_int self_id;
unsigned int self_forks;
atomic_bool self_restricted;
atomic_bool self_is_cleared;
atomic_bool self_stays_on_tcp;
PER_PROCESS atomic_bool self_is_off;
bool self_has_lanes;
PER_PROCESS atomic_int self_pauses;
PER_PROCESS atomic_bool self_exiting;
THREAD_LOCAL bool self_is_exiting_thread;
PER_PROCESS _Atomic int64_t self_hold_until;

bool self_is_owner(void)
{
	return !self_id || self_restricted || self_id == getpid();
}

void self_await_exit(void)
{
	struct naps naps = { 0 };

	while ((naps.deadline = self_hold_until) && !self_is_exiting_thread && os_nap(&naps))
		continue;
}
