/* Executes the command again with the shim's settings for a test, which it reads only at load. */
#include "reexec.h"

#include "../shim_path.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

/* The control connection's fd and the plan's words, in decimal. */
#define HANDOVER "SIDELANE_BENCH_HANDOVER"

static const char *failure(const char *what, const char *why)
{
	static char text[200];

	snprintf(text, sizeof(text), "%s: %s", what, why);
	return text;
}

static const char *execute(char **argv)
{
	execv("/proc/self/exe", argv);
	return failure("cannot execute /proc/self/exe", strerror(errno));
}

/* Under a shim that the user preloaded, another mode would take the control connection off TCP. */
const char *reexec_without_mode(char **argv)
{
	if (!getenv("SIDELANE_MODE"))
		return NULL;
	unsetenv("SIDELANE_MODE");
	return execute(argv);
}

static const char *lanes_for(const struct plan *plan)
{
	if (plan_demands_lane(plan))
		return over_names[plan->over];
	return plan->over == OVER_AUTO ? "shm,rdma" : "none";
}

static const char *mode_for(const struct plan *plan)
{
	if (plan->over == OVER_UDP_RDMA)
		return "direct";
	return plan_awaits_lane(plan) ? "eager" : "auto";
}

/* The shim leaves an inherited socket on TCP, which is where the control connection belongs. */
const char *reexec_for_test(char **argv, int control, const struct plan *plan)
{
	int error = plan_uses_shim(plan) ? shim_preload() : 0;
	char text[(PLAN_WORDS + 1) * 24];
	int used = snprintf(text, sizeof(text), "%d", control);
	uint64_t words[PLAN_WORDS];

	if (error)
		return failure("cannot load the shim", shim_error(error));
	plan_encode(plan, words);
	for (int i = 0; i < PLAN_WORDS; i++)
		used += snprintf(text + used, sizeof(text) - (size_t)used, " %" PRIu64, words[i]);
	if (setenv(HANDOVER, text, 1) || setenv("SIDELANE_LANES", lanes_for(plan), 1) ||
	    setenv("SIDELANE_MODE", mode_for(plan), 1) || fcntl(control, F_SETFD, 0))
		return failure("cannot prepare the test", strerror(errno));
	return execute(argv);
}

int reexec_inherit(struct plan *plan)
{
	char *text = getenv(HANDOVER);
	uint64_t words[PLAN_WORDS];
	struct plan inherited;
	int control;

	/* The kernel would call us "exe". */
	prctl(PR_SET_NAME, "sidelane");
	if (!text)
		return -1;
	control = (int)strtol(text, &text, 10);
	for (int i = 0; i < PLAN_WORDS; i++)
		words[i] = strtoull(text, &text, 10);
	if (plan_decode(&inherited, words))
		return -1;
	*plan = inherited;
	return control;
}
