/* The short path for a send or a receive on TCP: leaves it to the kernel, and counts its bytes. */
#include "core/guard.h"
#include "core/sanitizer.h"
#include "tcp/tcp.h"
#include "wait/block.h"

/*
 * A blocking call needs a process with one thread, which has no lanes and can start none during the
 * call. One that moves much must be ours, since the connection may get a lane in the midst of it.
 */
static bool suits_kernel(struct tcp *tcp, size_t size, int flags, bool sending)
{
	if (!os_has_one_thread() || !SANITIZER_ALLOWS_RAW_SLEEPS || self_exiting ||
	    ((sending || (flags & MSG_WAITALL)) && size >= tcp->flow.terms.busy_bytes))
		return false;
	tcp_use(tcp);
	return tcp->sock.state == STATE_PLAIN && !tcp->lane && !tcp->flow.error;
}

APART static void follow_traffic(struct tcp *tcp)
{
	tcp_note_traffic(tcp);
	tcp_update_for_io(tcp);
}

static void count(struct tcp *tcp, const void *buffer, size_t size, bool sending)
{
	struct tally *tally = sending ? &tcp->flow.sent : &tcp->flow.received;

	if (tally->bytes < FLOW_HEAD)
		memcpy(tally->head + tally->bytes, buffer, MIN(size, FLOW_HEAD - tally->bytes));
	tally->bytes += size;
	usage_count_tcp(tcp->flow.reason, size);
	if (sending) {
		tcp->bytes_written += size;
	} else {
		tcp->bytes_read += size;
		tcp->waits.empty_reads = 0;
		tcp->waits.seen = true;
	}
	if (!tcp_is_left_to_service(tcp))
		follow_traffic(tcp);
}

static ssize_t transfer_blocking(struct tcp *tcp, void *buffer, size_t size, int flags,
				 bool sending)
{
	struct sock *sock = &tcp->sock;
	uint32_t generation = sock->generation;
	int fd = tcp->flow.fd;
	int rc;

	if (!suits_kernel(tcp, size, flags, sending))
		return CALL_PASS;
	sock_leave(sock, 0);
	rc = sending ? os_call(sendto, fd, buffer, size, flags)
		     : os_call(recvfrom, fd, buffer, size, flags);
	guard_enter();
	sock_lock(sock);
	/* A signal handler has closed the socket, or has forked and this is the child. */
	if (sock->generation != generation)
		return rc;
	/* A handler has forked, and its child may be making this same call again, unseen. */
	if (share_has_forked_since_claim(tcp))
		handover_begin(tcp, tcp->flow.fd, REASON_FORK);
	if (rc > 0)
		count(tcp, buffer, (size_t)rc, sending);
	return rc;
}

/*
 * The general path looks after eager mode's first bytes, programs that wait past the shim, and
 * sockets that other holders can make block.
 */
static ssize_t transfer_at_once(struct tcp *tcp, void *buffer, size_t size, int flags, bool sending)
{
	int fd = tcp->flow.fd;
	int rc;

	if (!tcp->waits.seen || tcp->flow.terms.eager || tcp->flow.is_lent || self_exiting)
		return CALL_PASS;
	/* This finds out whether another process has made the socket block since a fork. */
	tcp_use(tcp);
	if (tcp->sock.state != STATE_PLAIN || tcp->flow.error || io_may_block(&tcp->sock, flags) ||
	    (tcp->lane && !tcp_is_left_to_service(tcp)))
		return CALL_PASS;
	rc = sending ? os_call(sendto, fd, buffer, size, flags | MSG_DONTWAIT | MSG_NOSIGNAL)
		     : os_call(recvfrom, fd, buffer, size, flags | MSG_DONTWAIT);
	if (sending)
		tcp->shown.full = rc != (ssize_t)size;
	if (rc > 0)
		count(tcp, buffer, (size_t)rc, sending);
	/* A second try fails in the same way, and raises SIGPIPE. */
	return sending && rc == -EPIPE ? CALL_PASS : rc;
}

HOT ssize_t tcp_transfer_plainly(struct sock *sock, void *buffer, size_t size, int flags,
				 bool sending)
{
	struct tcp *tcp = tcp_of(sock);
	ssize_t rc = (io_may_block(sock, flags) ? transfer_blocking : transfer_at_once)(
		tcp, buffer, size, flags, sending);

	/* The fd was closed behind our back, and now names something else. */
	if (rc != -ENOTSOCK)
		return rc;
	flow_give_up_lost_fd(&tcp->flow);
	return CALL_PASS;
}

void call_tcp_count(int fd, size_t size)
{
	const struct sock *sock = table_get(fd);
	enum reason reason = sock && sock->state == STATE_KERNEL ? sock->left_for : REASON_NONE;

	if (reason)
		usage_count_tcp(reason, size);
}
