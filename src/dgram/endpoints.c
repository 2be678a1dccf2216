/* Opens and frees a datagram socket's endpoints, of which it has one for each device and port. */
#include "core/os.h"
#include "dgram/internal.h"

#include <stdlib.h>

void endpoint_free(struct endpoint *endpoint)
{
	ud_close(&endpoint->ud);
	free(endpoint->slots);
	free(endpoint);
}

static enum reason endpoint_open(struct dgram *dgram, struct rdma_cm_id *id,
				 struct endpoint **opened)
{
	struct endpoint *endpoint = calloc(1, sizeof(*endpoint));
	enum reason reason;

	if (!endpoint)
		return REASON_RESOURCES;
	endpoint->ud.stats = dgram->stats;
	reason = ud_open(&endpoint->ud, id, dgram->config.rx_bytes);
	if (reason) {
		free(endpoint);
		return reason;
	}
	endpoint->slots = calloc(endpoint->ud.rx_slots, sizeof(*endpoint->slots));
	if (!endpoint->slots ||
	    os_epoll_add(dgram->fd, endpoint->ud.cq.channel->fd, EPOLLIN, NULL)) {
		endpoint_free(endpoint);
		return REASON_RESOURCES;
	}
	/* A thread may be asleep on our fd already. */
	cq_arm(&endpoint->ud.cq);
	SLIST_INSERT_HEAD(&dgram->endpoints, endpoint, next);
	*opened = endpoint;
	return REASON_NONE;
}

enum reason endpoint_for(struct dgram *dgram, struct rdma_cm_id *id, struct endpoint **endpoint)
{
	struct device *device;
	enum reason reason = device_of(id, &device);

	if (reason)
		return reason;
	SLIST_FOREACH(*endpoint, &dgram->endpoints, next)
		if ((*endpoint)->ud.device == device && (*endpoint)->ud.port == id->port_num)
			return REASON_NONE;
	return endpoint_open(dgram, id, endpoint);
}
