/* Borrows a socket's options for as long as its bytes may be outside the kernel. */
#include "core/os.h"
#include "core/times.h"
#include "lane/flow.h"

#include <netinet/tcp.h>

static void borrow_keepalive(struct flow *flow)
{
	struct flow_options *options = &flow->options;

	options->keepalive = os_get_int(flow->fd, SOL_SOCKET, SO_KEEPALIVE);
	options->keepidle = os_get_int(flow->fd, IPPROTO_TCP, TCP_KEEPIDLE);
	options->keepintvl = os_get_int(flow->fd, IPPROTO_TCP, TCP_KEEPINTVL);
	flow->will->options = *options;
	/* The kernel waits this long after each probe, even one that was answered. */
	os_set_int(flow->fd, IPPROTO_TCP, TCP_KEEPINTVL, MIN(options->keepintvl, KEEPIDLE_SECONDS));
	if (options->keepalive && options->keepidle <= KEEPIDLE_SECONDS)
		return;
	os_set_int(flow->fd, IPPROTO_TCP, TCP_KEEPIDLE, KEEPIDLE_SECONDS);
	os_set_int(flow->fd, SOL_SOCKET, SO_KEEPALIVE, 1);
}

static void restore_keepalive(int fd, const struct flow_options *options)
{
	os_set_int(fd, SOL_SOCKET, SO_KEEPALIVE, options->keepalive);
	os_set_int(fd, IPPROTO_TCP, TCP_KEEPIDLE, options->keepidle);
	os_set_int(fd, IPPROTO_TCP, TCP_KEEPINTVL, options->keepintvl);
}

void flow_set_resetting(int fd, bool resets)
{
	os_setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){ .l_onoff = resets },
		      sizeof(struct linger));
}

void flow_borrow_options(struct flow *flow)
{
	socklen_t size = sizeof(flow->options.linger);

	if (flow->options.borrowed)
		return;
	flow->options.borrowed = true;
	os_getsockopt(flow->fd, SOL_SOCKET, SO_LINGER, &flow->options.linger, &size);
	borrow_keepalive(flow);
	flow_set_resetting(flow->fd, true);
}

/* The kernel must not see the program's value even for a moment, since a kill may come then. */
static int set_linger(struct flow *flow, const void *value, socklen_t size)
{
	struct linger linger;

	if (size < sizeof(int) || (int)size < 0)
		return -EINVAL;
	if (!value || size < sizeof(linger))
		return value ? -EINVAL : -EFAULT;
	memcpy(&linger, value, sizeof(linger));
	flow->options.linger.l_onoff = !!linger.l_onoff;
	if (linger.l_onoff)
		flow->options.linger.l_linger = linger.l_linger;
	flow->will->options = flow->options;
	return 0;
}

int flow_set_borrowed(struct flow *flow, int level, int name, const void *value, socklen_t size)
{
	int rc;

	if (level == SOL_SOCKET && name == SO_LINGER)
		return set_linger(flow, value, size);
	restore_keepalive(flow->fd, &flow->options);
	rc = os_setsockopt(flow->fd, level, name, value, size);
	borrow_keepalive(flow);
	return rc;
}

static void set_options(int fd, const struct flow_options *options)
{
	/* Turning lingering off leaves its time as it was. */
	struct linger time = { .l_onoff = 1, .l_linger = options->linger.l_linger };

	if (time.l_linger)
		os_setsockopt(fd, SOL_SOCKET, SO_LINGER, &time, sizeof(time));
	os_setsockopt(fd, SOL_SOCKET, SO_LINGER, &options->linger, sizeof(options->linger));
	restore_keepalive(fd, options);
}

void flow_restore_options(struct flow *flow)
{
	if (!flow->options.borrowed)
		return;
	set_options(flow->fd, &flow->options);
	flow->options.borrowed = flow->will->options.borrowed = false;
}

void flow_carry_out_will(struct flow_will *will, int fd, bool loses_bytes)
{
	if (loses_bytes)
		flow_reset(fd);
	else if (will->fin_due)
		os_call(shutdown, fd, SHUT_WR);
	/* Last, so that a kill of this process cannot send a FIN in place of that reset. */
	if (will->options.borrowed)
		set_options(fd, &will->options);
	will->options.borrowed = false;
}
