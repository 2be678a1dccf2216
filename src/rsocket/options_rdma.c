/* The options of level SOL_RDMA: rsocket's, and ours. */
#include "dgram/dgram.h"
#include "rsocket/rsock.h"

#include <infiniband/sa.h>
#include <stdlib.h>

#define VENDOR_ID_MAX 0xffffffU
#define ROUTE_RECORDS_MAX 6

static int set_route(struct conn_config *config, const void *value, socklen_t size)
{
	void *route;

	if (size % sizeof(struct ibv_path_data) ||
	    size > ROUTE_RECORDS_MAX * sizeof(struct ibv_path_data))
		return -EINVAL;
	route = malloc(size);
	if (!route)
		return -ENOMEM;
	memcpy(route, value, size);
	free(config->route);
	config->route = route;
	config->route_size = size;
	return 0;
}

static int set_required_ece(struct conn_config *config, const void *value, socklen_t size)
{
	struct sidelane_ece ece;

	if (size < sizeof(ece))
		return -EINVAL;
	memcpy(&ece, value, sizeof(ece));
	if (ece.vendor_id > VENDOR_ID_MAX || (ece.options && !ece.vendor_id))
		return -EINVAL;
	config->required_ece = ece;
	return 0;
}

static int set_number(struct conn_config *config, int name, uint32_t number)
{
	switch (name) {
	case RDMA_SQSIZE:
		config->depth = CLAMP(number, LINK_QUEUE_MIN, LINK_QUEUE_MAX);
		return 0;
	case RDMA_RQSIZE:
		config->credits = CLAMP(number, LINK_QUEUE_MIN, LINK_QUEUE_MAX);
		return 0;
	case RDMA_INLINE:
		config->inline_size = MIN(number, LINK_INLINE_MAX);
		return 0;
	case RDMA_IOMAPSIZE:
		config->iomaps = wire_round_iomaps(number);
		return 0;
	default:
		if (!number)
			return -EINVAL;
		config->timeout = number * MILLISECOND;
		return 0;
	}
}

int options_set_rdma(struct rsock *rs, int name, const void *value, socklen_t size)
{
	struct conn_config *config = &rs->options.conn;
	int number = -1;

	if ((name < RDMA_SQSIZE || name > RDMA_ROUTE) && name != SIDELANE_REQUIRE_ECE &&
	    name != SIDELANE_CONNECT_TIMEOUT)
		return -ENOPROTOOPT;
	/* Each of them shapes the handshake. A listener's apply to later connections. */
	if (rs->sock.kind == &kind_connection)
		return -EINVAL;
	if (name == RDMA_ROUTE)
		return set_route(config, value, size);
	if (name == SIDELANE_REQUIRE_ECE)
		return set_required_ece(config, value, size);
	if (size >= sizeof(number))
		memcpy(&number, value, sizeof(number));
	return number < 0 ? -EINVAL : set_number(config, name, (uint32_t)number);
}

static int get_route(const struct rsock *rs, void *value, socklen_t *size)
{
	const struct conn_config *config = &rs->options.conn;
	struct ibv_path_data path;

	if (config->route)
		return option_export(config->route, config->route_size, value, size);
	if (rs->sock.kind != &kind_connection || !cm_path(&rs->cm, &path))
		return option_export(NULL, 0, value, size);
	return option_export(&path, sizeof(path), value, size);
}

static int get_reason(struct rsock *rs, char *value, socklen_t *size)
{
	if (!*size)
		return -EINVAL;
	rs->sock.kind->poll(&rs->sock);
	failure_describe(rs->failure, value, *size);
	*size = (socklen_t)strlen(value) + 1;
	return 0;
}

/* params is NULL until there is a connection. */
static int get_number(struct rsock *rs, int name, const struct sidelane_params *params)
{
	const struct conn_config *config = &rs->options.conn;

	switch (name) {
	case RDMA_SQSIZE:
		return (int)(params ? params->send_queue : config->depth);
	case RDMA_RQSIZE:
		return (int)(params ? params->recv_credits : config->credits);
	case RDMA_INLINE:
		return (int)(params ? params->inline_size : config->inline_size);
	case RDMA_IOMAPSIZE:
		return (int)config->iomaps;
	case SIDELANE_CONNECT_TIMEOUT:
		return (int)(config->timeout / MILLISECOND);
	case SIDELANE_MAX_DATAGRAM:
		if (rs->sock.kind != &kind_datagram)
			return -ENOPROTOOPT;
		return (int)dgram_max_payload(rs->dgram, &rs->peer);
	default:
		return -ENOPROTOOPT;
	}
}

int options_get_rdma(struct rsock *rs, int name, void *value, socklen_t *size)
{
	const struct conn_config *config = &rs->options.conn;
	bool connected = connection_has_stream(rs);
	const struct sidelane_params *params = connected ? &rs->conn->params : NULL;
	int number;

	switch (name) {
	case RDMA_ROUTE:
		return get_route(rs, value, size);
	case SIDELANE_PARAMS:
		return params ? option_export(params, sizeof(*params), value, size) : -ENOTCONN;
	case SIDELANE_REASON:
		return get_reason(rs, value, size);
	case SIDELANE_REQUIRE_ECE:
		return option_export(&config->required_ece, sizeof(config->required_ece), value,
				     size);
	case SIDELANE_STATS:
		rs->sock.kind->poll(&rs->sock);
		return option_export(&rs->stats, sizeof(rs->stats), value, size);
	default:
		number = get_number(rs, name, params);
		return number < 0 ? number : option_export(&number, sizeof(number), value, size);
	}
}
