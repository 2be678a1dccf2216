/* Adds a connection's lanes to what TCP_INFO and TCP_INQ say of it. */
#include "core/clock.h"
#include "tcp/tcp.h"

#include <linux/bpf.h> /* for the states, since netinet/tcp.h clashes with the next */
#include <linux/tcp.h>
#include <string.h>

static void note_count(struct progress *progress, uint64_t bytes, int64_t now)
{
	if (bytes > progress->bytes)
		*progress = (struct progress){ bytes, now };
}

/* The data path reads no clock, so bytes count as having passed when this first sees them. */
void tcp_note_progress(struct tcp *tcp, int64_t now)
{
	if (!tcp_is_engaged(tcp) || !tcp->flow.moves)
		return;
	note_count(&tcp->sending,
		   tcp->bytes_written - MIN(tcp->bytes_written, lane_unsent(tcp->lane)), now);
	note_count(&tcp->receiving, tcp->bytes_read + lane_unread(tcp->lane), now);
}

/* Takes the bytes that went over TCP off a count of the kernel's, and adds all of the program's. */
static uint64_t recount(uint64_t kernels, uint64_t on_tcp, uint64_t all,
			const struct progress *progress)
{
	return MAX(kernels + all - MIN(on_tcp, kernels + all), progress->bytes);
}

static uint32_t sooner(uint32_t milliseconds, const struct progress *progress, int64_t now)
{
	return progress->bytes ? (uint32_t)MIN((now - progress->at) / MILLISECOND, milliseconds)
			       : milliseconds;
}

void tcp_correct_info(struct tcp *tcp, void *value, socklen_t size)
{
	const struct flow *flow = &tcp->flow;
	struct tcp_info info = { 0 };
	int64_t now = clock_now();
	uint64_t on_tcp = flow->received.bytes;

	if (!flow->moves || !size)
		return;
	tcp_note_progress(tcp, now);
	size = MIN(size, sizeof(info));
	memcpy(&info, value, size);
	/* What the kernel has queued may be a record of ours, or bytes that the lane has too. */
	if (tcp_is_engaged(tcp))
		on_tcp += flow_queued(flow);
	info.tcpi_bytes_received =
		recount(info.tcpi_bytes_received, on_tcp, tcp->bytes_read, &tcp->receiving);
	info.tcpi_bytes_acked =
		recount(info.tcpi_bytes_acked, flow->sent.bytes, tcp->bytes_written, &tcp->sending);
	info.tcpi_bytes_sent =
		recount(info.tcpi_bytes_sent, flow->sent.bytes, tcp->bytes_written, &tcp->sending);
	info.tcpi_last_data_recv = sooner(info.tcpi_last_data_recv, &tcp->receiving, now);
	info.tcpi_last_data_sent = sooner(info.tcpi_last_data_sent, &tcp->sending, now);
	info.tcpi_last_ack_recv = MIN(info.tcpi_last_ack_recv,
				      MIN(info.tcpi_last_data_recv, info.tcpi_last_data_sent));
	memcpy(value, &info, size);
}

/* As in the kernel, the peer's FIN counts as a byte, so that the program reads on to find it. */
static int count_unread(struct tcp *tcp)
{
	bool engaged = tcp_is_engaged(tcp);
	size_t unread;
	int state;

	if (!engaged && tcp->flow.unread >= 0)
		return tcp->flow.unread;
	unread = engaged ? lane_unread(tcp->lane) : flow_queued(&tcp->flow);
	if (unread && engaged)
		tcp->lane->has_shown = true;
	if (unread || (engaged && !(lane_events(tcp->lane) & POLLRDHUP)))
		return (int)unread;
	state = engaged ? lane_tcp_state(tcp->lane) : flow_state(&tcp->flow);
	return state != BPF_TCP_ESTABLISHED && state != BPF_TCP_FIN_WAIT1 &&
	       state != BPF_TCP_FIN_WAIT2;
}

void tcp_tell_unread(struct tcp *tcp, struct io *io)
{
	int unread = io->message->msg_control ? count_unread(tcp) : 0;

	io->control_size = 0;
	io_add_control(io, IPPROTO_TCP, TCP_CM_INQ, &unread, sizeof(unread));
}
