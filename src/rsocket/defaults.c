/* The options that a new rsocket starts with: ours, as rsocket's own settings change them. */
#include "core/log.h"
#include "rsocket/rsock.h"
#include "settings/tuning.h"
#include "wait/calls.h"

/* Only call_take_tuning changes them, before the first socket. */
static struct options defaults = {
	.conn = { .tx_ring = RING_USUAL,
		  .rx_ring = RING_USUAL,
		  .ring_max = { RING_MAX, RING_MAX },
		  .depth = CONN_DEPTH,
		  .credits = CONN_CREDITS,
		  .inline_size = CONN_INLINE,
		  .iomaps = 64,
		  .timeout = CONNECT_TIMEOUT },
	.low_water = 1,
};

void rsock_init(struct rsock *rs, int family, enum rdma_port_space port_space)
{
	rs->sock.state = STATE_ENGAGED;
	rs->family = family;
	rs->port_space = port_space;
	rs->name = addr_any(family, 0);
	rs->options = defaults;
}

static void complain(const char *text, void *unused)
{
	(void)unused;
	log_complaint("%s; using the default", text);
}

static void take(enum tunable which, uint32_t number)
{
	struct conn_config *config = &defaults.conn;

	switch (which) {
	case TUNE_RECEIVE_RING:
		config->rx_ring = config->ring_max[SIDE_RX] = number;
		defaults.rx_ring_chosen = true;
		break;
	case TUNE_SEND_RING:
		config->tx_ring = config->ring_max[SIDE_TX] = number;
		break;
	case TUNE_SEND_QUEUE:
		config->depth = number;
		break;
	case TUNE_RECEIVE_QUEUE:
		config->credits = number;
		break;
	case TUNE_INLINE:
		config->inline_size = number;
		break;
	case TUNE_IOMAPS:
		config->iomaps = wire_round_iomaps(number);
		break;
	default:
		spin_setting = number * MICROSECOND;
	}
}

struct tuned rsock_tuning[TUNABLES];

void call_take_tuning(void)
{
	struct tuned *tuning = rsock_tuning;
	int saved_errno = errno;

	tuning_read(tuning, complain, NULL);
	for (enum tunable which = 0; which < TUNABLES; which++)
		if (tuning[which].origin)
			take(which, tuning[which].number);
	errno = saved_errno;
}
