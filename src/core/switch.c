/* Reads this process's switch. */
#include "core/switch.h"

#include "core/os.h"

bool switch_is_off(void)
{
	struct rlimit64 limit = { 0, 0 };

	os_call(prlimit64, 0, SWITCH_LIMIT, NULL, &limit);
	return switch_shows_off(&limit);
}
