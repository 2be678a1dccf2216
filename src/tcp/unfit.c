/* Names the socket options that no lane can honour, and finds them on a socket. */
#include "tcp/unfit.h"

#include "core/os.h"

#include <fcntl.h>

static const struct unfit_option {
	int level;
	int name;
	int least_if_set;
	const char *text;
} unfit[] = {
#define X(level, name, concern, ...) { level, name, __VA_ARGS__ },
	UNFIT_OPTIONS(X)
#undef X
};

const char *tcp_name_unfit_option(int level, int name)
{
	for (size_t i = 0; i < ARRAY_SIZE(unfit); i++)
		if (unfit[i].level == level && unfit[i].name == name)
			return unfit[i].text;
	return NULL;
}

/* The kernel does not show a socket's keys, so an option that means nothing to TCP marks it. */
void tcp_mark_as_unfit(int fd)
{
	os_set_int(fd, IPPROTO_IP, IP_MULTICAST_LOOP, 0);
}

const char *tcp_find_unfit_option(int fd)
{
	for (const struct unfit_option *each = unfit; each < unfit + ARRAY_SIZE(unfit); each++)
		if (each->least_if_set != UNREAD &&
		    os_get_int(fd, each->level, each->name) >= each->least_if_set)
			return each->text;
	if (os_fcntl(fd, F_GETFL, 0) & O_ASYNC)
		return "O_ASYNC";
	return os_get_int(fd, IPPROTO_IP, IP_MULTICAST_LOOP) ? NULL
							     : "one that another process set";
}
