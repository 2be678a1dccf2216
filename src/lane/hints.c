/*
 * Finds what the ends of a connection have in common when they meet in the shared directory. One
 * thing is the client's port, which most NAT keeps. The other is the TCP timestamp of the SYN,
 * which all NAT keeps, and to which the kernel adds an offset that other containers cannot see.
 */
#include "core/clock.h"
#include "core/opening.h"
#include "core/os.h"
#include "lane/flow.h"

#include <netinet/ip.h>
#include <netinet/ip6.h>
#include <netinet/tcp.h>

#define SYN_MAX 128
/* A timestamp this close to the clock has no offset. A SYN can be this much older than accept. */
#define NO_OFFSET_MS 120000U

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

void flow_note_opening(struct flow *flow, uint32_t began)
{
	flow->opened_by = flow_time_connect();
	if (!flow->opened_from)
		flow->opened_from = began ? began : flow->opened_by;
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

/*
 * What the socket adds to our clock to make a timestamp. The result may be 1 too low, as the kernel
 * hides the lowest bit, or too high if the clock ticks meanwhile.
 */
static bool find_offset(int fd, uint32_t *offset)
{
	socklen_t size = sizeof(*offset);
	uint32_t now = milliseconds();

	if (os_getsockopt(fd, IPPROTO_TCP, TCP_TIMESTAMP, offset, &size))
		return false;
	*offset -= now;
	return true;
}

/*
 * Whether anyone could tell the timestamp from the time, as when net.ipv4.tcp_timestamps is not 1.
 * A new socket shows the kernel's clock, from which ours differs in a time namespace.
 */
static bool is_guessable(const struct flow *flow, uint32_t stamp)
{
	static PER_PROCESS atomic_bool is_known;
	static PER_PROCESS _Atomic uint32_t clocks_differ_by;

	if (!is_known) {
		int fd = OPEN_PRIVATE(
			os_socket(flow->local.sa.sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
		uint32_t offset;

		if (find_offset(fd, &offset)) {
			clocks_differ_by = offset;
			is_known = true;
		}
		os_private_close(fd);
	}
	return stamp - (flow->opened_by + clocks_differ_by) + NO_OFFSET_MS < 2 * NO_OFFSET_MS;
}

static bool read_stamp_of_syn(struct hints *hints, struct flow *flow)
{
	uint8_t syn[SYN_MAX];
	socklen_t size = sizeof(syn);

	if (!flow->stamp && !flow_leaves_syns &&
	    !os_getsockopt(flow->fd, IPPROTO_TCP, TCP_SAVED_SYN, syn, &size))
		flow_note_syn(flow, syn, size);
	hints->earliest = hints->latest = flow->stamp;
	return flow->stamp;
}

static bool work_out_own_stamp(struct hints *hints, const struct flow *flow)
{
	uint32_t offset;

	if (!flow->opened_from || !find_offset(flow->fd, &offset))
		return false;
	hints->earliest = flow->opened_from + offset - 1;
	hints->latest = flow->opened_by + offset + 1;
	return true;
}

struct hints flow_hints(struct flow *flow)
{
	struct hints hints = { .port = ntohs(
				       addr_port(flow->accepted ? &flow->remote : &flow->local)) };

	hints.has_stamp = (flow->accepted ? read_stamp_of_syn(&hints, flow)
					  : work_out_own_stamp(&hints, flow)) &&
			  !is_guessable(flow, hints.latest);
	return hints;
}
