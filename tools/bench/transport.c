/* The socket calls of libc and of the r* API behind one table, with what each says it carried. */
#include "transport.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

/* With _GNU_SOURCE, libc declares these with a union in place of the address. */
static int libc_bind(int fd, const struct sockaddr *address, socklen_t size)
{
	return bind(fd, address, size);
}

static int libc_accept(int fd, struct sockaddr *address, socklen_t *size)
{
	return accept(fd, address, size);
}

static int libc_connect(int fd, const struct sockaddr *address, socklen_t size)
{
	return connect(fd, address, size);
}

static int libc_getsockname(int fd, struct sockaddr *address, socklen_t *size)
{
	return getsockname(fd, address, size);
}

static ssize_t libc_recvfrom(int fd, void *data, size_t size, int flags, struct sockaddr *from,
			     socklen_t *from_size)
{
	return recvfrom(fd, data, size, flags, from, from_size);
}

static struct carriage carriage_by(const struct sidelane_stats *stats)
{
	return (struct carriage){ .fast_bytes = stats->bytes_received,
				  .posts = stats->posts,
				  .carriers = CARRIER_BIT(SIDELANE_RDMA) };
}

static struct carriage libc_carriage(int fd)
{
	struct carriage carriage = { 0 };
	struct sidelane_lane lane;
	struct sidelane_stats stats;
	socklen_t size = sizeof(lane);

	/* Of libc's sockets, only a UDP one in direct mode has these. */
	if (!getsockopt(fd, SOL_RDMA, SIDELANE_STATS, &stats, &(socklen_t){ sizeof(stats) }))
		return carriage_by(&stats);
	if (getsockopt(fd, SOL_RDMA, SIDELANE_LANE, &lane, &size))
		return (struct carriage){ .hopeless = true, .reason = "no-shim" };
	carriage.fast_bytes = lane.lane_received;
	carriage.carriers = lane.carrier == SIDELANE_TCP ? 0 : CARRIER_BIT(lane.carrier);
	carriage.hopeless = lane.for_good;
	memcpy(carriage.reason, lane.reason, sizeof(carriage.reason) - 1);
	return carriage;
}

static void libc_explain(int fd, int error, char text[SIDELANE_REASON_MAX])
{
	(void)fd;
	snprintf(text, SIDELANE_REASON_MAX, "%s", strerror(error));
}

static struct carriage api_carriage(int fd)
{
	struct sidelane_stats stats = { 0 };
	socklen_t size = sizeof(stats);

	rgetsockopt(fd, SOL_RDMA, SIDELANE_STATS, &stats, &size);
	return carriage_by(&stats);
}

static void api_explain(int fd, int error, char text[SIDELANE_REASON_MAX])
{
	socklen_t size = SIDELANE_REASON_MAX;

	if (fd < 0 && error == ENODEV)
		snprintf(text, size, "the host has no RDMA device");
	else if (rgetsockopt(fd, SOL_RDMA, SIDELANE_REASON, text, &size) || !size || !text[0])
		libc_explain(fd, error, text);
}

static const struct transport libc_calls = {
	.socket = socket,
	.bind = libc_bind,
	.listen = listen,
	.accept = libc_accept,
	.connect = libc_connect,
	.getsockname = libc_getsockname,
	.setsockopt = setsockopt,
	.send = send,
	.recv = recv,
	.recvfrom = libc_recvfrom,
	.shutdown = shutdown,
	.close = close,
	.carriage = libc_carriage,
	.explain = libc_explain,
};

static const struct transport api_calls = {
	.socket = rsocket,
	.bind = rbind,
	.listen = rlisten,
	.accept = raccept,
	.connect = rconnect,
	.getsockname = rgetsockname,
	.setsockopt = rsetsockopt,
	.send = rsend,
	.recv = rrecv,
	.recvfrom = rrecvfrom,
	.shutdown = rshutdown,
	.close = rclose,
	.carriage = api_carriage,
	.explain = api_explain,
};

const struct transport *transport_for(const struct plan *plan)
{
	return plan_uses_api(plan) ? &api_calls : &libc_calls;
}
