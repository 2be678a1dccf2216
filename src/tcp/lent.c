/*
 * A socket that has changed hands, and that a process which we cannot see may hold. Any holder may
 * try for a lane, after a busy spell in which it alone used the socket.
 */
#include "core/os.h"
#include "tcp/tcp.h"
#include "tcp/unfit.h"

#include <fcntl.h>
#include <netinet/tcp.h>
#include <stdio_ext.h>

void tcp_take_counts(struct tcp *tcp, const struct counts *counts)
{
	struct flow *flow = &tcp->flow;
	uint64_t sent = counts->written - !flow->accepted;

	if ((flow->sent.bytes < FLOW_HEAD && flow->sent.bytes != sent) ||
	    (flow->received.bytes < FLOW_HEAD && flow->received.bytes != counts->read))
		flow->is_headless = !flow_fetch_heads(flow);
	tcp->bytes_written += sent - flow->sent.bytes;
	tcp->bytes_read += counts->read - flow->received.bytes;
	flow->sent.bytes = sent;
	flow->received.bytes = counts->read;
}

static bool is_on_fd(const struct tcp *tcp, int fd)
{
	return table_get(fd) == &tcp->sock;
}

static bool is_standard_stream(const struct tcp *tcp)
{
	return is_on_fd(tcp, STDIN_FILENO) || is_on_fd(tcp, STDOUT_FILENO) ||
	       is_on_fd(tcp, STDERR_FILENO);
}

void tcp_announce(struct tcp *tcp, int fd)
{
	flow_announce_holder(fd, share_family(tcp));
	if (fd <= STDERR_FILENO || is_standard_stream(tcp))
		flow_announce_unseen_holder(fd);
	tcp->is_announced = true;
}

/* A server may have thousands of sockets and spawn often, so this repeats nothing that stands. */
void tcp_brief_next_holder(struct tcp *tcp, int fd, enum reason reason)
{
	struct flow *flow = &tcp->flow;
	bool is_vfork_child = !self_is_owner();

	/* Such a child may have given that number to another file. */
	if (!flow->is_lent ||
	    (is_vfork_child && flow_state(&(struct flow){ .fd = fd }) != TCP_ESTABLISHED))
		return;
	if (!tcp->has_left_heads)
		flow_leave_heads(flow, fd);
	tcp->has_left_heads = flow->sent.bytes >= FLOW_HEAD && flow->received.bytes >= FLOW_HEAD;
	if (is_vfork_child || reason == REASON_EXEC || reason == REASON_STDIO)
		flow_announce_unseen_holder(fd);
	else if (!tcp->is_announced)
		tcp_announce(tcp, fd);
}

/* The options take several calls, so they are read again only while the socket is set aside. */
void tcp_relearn(struct tcp *tcp)
{
	tcp->sock.nonblock = os_fcntl(tcp->flow.fd, F_GETFL, 0) & O_NONBLOCK;
	tcp->options_known &= !tcp->is_set_aside;
}

/* A lane would make each of stdio's reads late. Its writes only end the lane. */
static bool is_buffered_by_stdio(const struct tcp *tcp)
{
	return (is_on_fd(tcp, STDIN_FILENO) && __fbufsize(stdin)) ||
	       (is_on_fd(tcp, STDOUT_FILENO) && __fpending(stdout));
}

/* Only a lane in shared memory can deliver what stdio or another process writes. */
static enum reason find_reason_against_rdma(struct tcp *tcp)
{
	if (tcp->flow.is_headless)
		return REASON_UNSEEN;
	if (is_standard_stream(tcp))
		return REASON_STDIO;
	return flow_has_outside_holder(tcp->flow.fd, share_family(tcp)) ? REASON_FORK : REASON_NONE;
}

enum reason tcp_take_back(struct tcp *tcp)
{
	struct flow *flow = &tcp->flow;
	const char *option = tcp_find_unfit_option(flow->fd);
	enum flow_match match;
	struct counts counts;

	if (is_buffered_by_stdio(tcp) || option) {
		share_withdraw(tcp, flow->fd, WITHDRAW_FOR_GOOD);
		flow_give_up(flow,
			     option ? flow_detail(flow, REASON_OPTION, option) : REASON_STDIO);
		return flow->reason;
	}
	if (share_is_withdrawn(tcp) && !share_renew(tcp))
		return REASON_FORK;
	tcp->is_set_aside = tcp->options_known = false;
	tcp_relearn(tcp);
	match = flow_match_counts(flow);
	if (match == FLOW_DIFFERS && flow_ask_counts(flow, &counts))
		tcp_take_counts(tcp, &counts);
	flow->against_rdma = find_reason_against_rdma(tcp);
	flow->sent_when_taken_back = flow->sent.bytes;
	/* The attempt itself tells of a connection that has ended. */
	return match == FLOW_MATCHES || flow_state(flow) != TCP_ESTABLISHED ? REASON_NONE
									    : REASON_FORK;
}
