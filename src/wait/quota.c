/* Remembers whether the cgroup leaves enough processor time for spinning. */
#include "core/cgroup.h"
#include "wait/wait.h"

bool quota_is_tight(void)
{
	static atomic_int answer = -1;

	if (answer < 0)
		answer = cgroup_limits_to_one_cpu();
	return answer;
}
