/* Reads this process's switch. */
#include "core/switch.h"

#include "core/os.h"
#include "core/self.h"
#include "core/service.h"

static void look_again(struct task *task, bool readable)
{
	(void)task;
	(void)readable;
	service_follow_switch(false);
}

static struct task looker = { .run = look_again };

bool switch_is_off(void)
{
	struct rlimit64 limit = { 0, 0 };

	os_call(prlimit64, 0, SWITCH_LIMIT, NULL, &limit);
	return switch_shows_off(&limit);
}

bool switch_forbids_lanes(void)
{
	if (switch_is_off())
		return true;
	if (!self_is_off || !service_is_running())
		return false;
	service_schedule(&looker, 1);
	return true;
}
