/* Finds libc's own version of each intercepted function. */
#include "shim.h"

#include <dlfcn.h>

struct libc libc;

/* Stands in for a function that this libc is too old to have. */
static long missing(void)
{
	errno = ENOSYS;
	return -1;
}

static void *next(const char *name)
{
	void *function = dlsym(RTLD_NEXT, name);

	return function ? function : (void *)missing;
}

/* All at once and early, since dlsym is not safe in a signal handler or after a fork. */
COLD __attribute__((constructor)) void libc_look_up(void)
{
	int saved_errno = errno;

#define X(result, name, ...) libc.name = next(#name);
	INTERCEPTS(X)
	PREPARED_INTERCEPTS(X)
	OPENING_INTERCEPTS(X)
	OPEN_INTERCEPTS(X)
	IRREGULAR_INTERCEPTS(X)
#undef X
#define X(name) libc.name = next(#name);
	SIGNAL_INTERCEPTS(X)
#undef X
#define X(name, ...) libc.name = next(#name);
	VARIADIC_INTERCEPTS(X)
#undef X
	errno = saved_errno;
}
