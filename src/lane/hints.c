/*
 * Finds the hints under which the ends of a connection meet in the shared directory. One is the
 * client's port, which most NAT keeps. The other is the TCP timestamp of the SYN, which all NAT
 * keeps.
 */
#include "core/clock.h"
#include "core/os.h"
#include "lane/flow.h"

#include <netinet/ip.h>
#include <netinet/ip6.h>
#include <netinet/tcp.h>

#define SYN_MAX 128
#define STAMP_HINT (UINT64_C(1) << 32)

atomic_bool flow_leaves_syns;

void flow_save_syns(int listener)
{
	if (lanes_are_allowed() && directory_exists() &&
	    !os_get_int(listener, IPPROTO_TCP, TCP_SAVE_SYN))
		os_set_int(listener, IPPROTO_TCP, TCP_SAVE_SYN, 1);
}

static uint32_t milliseconds(void)
{
	return (uint32_t)(clock_now() / MILLISECOND);
}

uint32_t flow_time_connect(void)
{
	return *directory_path ? milliseconds() : 0;
}

void flow_note_syn(struct flow *flow, const uint8_t *syn, size_t size)
{
	size_t at = sizeof(struct tcphdr);

	if (!size)
		return;
	at += syn[0] >> 4 == IPVERSION ? (syn[0] & 0xfU) * sizeof(uint32_t)
				       : sizeof(struct ip6_hdr);
	while (at + TCPOLEN_TIMESTAMP <= size && syn[at] != TCPOPT_EOL) {
		if (syn[at] == TCPOPT_TIMESTAMP) {
			memcpy(&flow->stamp, &syn[at + 2], sizeof(flow->stamp));
			flow->stamp = ntohl(flow->stamp);
			return;
		}
		at += syn[at] == TCPOPT_NOP ? 1U : MAX(syn[at + 1], 1U);
	}
}

/* The kernel shows a socket its own timestamp without the lowest bit. */
static void add_stamp(struct hints *hints, uint32_t stamp)
{
	hints->numbers[hints->count++] = STAMP_HINT | stamp >> 1;
}

static void add_stamp_of_syn(struct hints *hints, struct flow *flow)
{
	uint8_t syn[SYN_MAX];
	socklen_t size = sizeof(syn);

	if (!flow->stamp && !flow_leaves_syns &&
	    !os_getsockopt(flow->fd, IPPROTO_TCP, TCP_SAVED_SYN, syn, &size))
		flow_note_syn(flow, syn, size);
	if (flow->stamp)
		add_stamp(hints, flow->stamp);
}

/* Counts back from the present timestamp to the connect. The SYN may have left one tick later. */
static void add_own_stamps(struct hints *hints, const struct flow *flow)
{
	uint32_t stamp;
	socklen_t size = sizeof(stamp);

	if (!flow->stamp || os_getsockopt(flow->fd, IPPROTO_TCP, TCP_TIMESTAMP, &stamp, &size))
		return;
	stamp -= milliseconds() - flow->stamp;
	add_stamp(hints, stamp);
	add_stamp(hints, stamp + 2);
}

/* Another connection may have the first hint too, so every second attempt starts with the next. */
struct hints flow_hints(struct flow *flow)
{
	uint64_t port = ntohs(addr_port(flow->accepted ? &flow->remote : &flow->local));
	bool port_goes_first = flow->attempts % 2;
	struct hints hints = { { port }, port_goes_first };

	if (flow->accepted)
		add_stamp_of_syn(&hints, flow);
	else
		add_own_stamps(&hints, flow);
	if (!port_goes_first)
		hints.numbers[hints.count++] = port;
	return hints;
}
