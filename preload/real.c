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

/* Once rebind.c has run, a second look would find our own wrappers. */
#define NAMED(name) libc.name = libc.name ? libc.name : next(#name);
	EACH_INTERCEPT()
#undef NAMED
	errno = saved_errno;
}
