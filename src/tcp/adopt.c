/*
 * Lets a socket that has changed hands move again. Its new holder adopts it, with the kernel's
 * counts. Any holder may then try for a lane, after a busy spell in which it alone used the socket.
 */
#include "core/guard.h"
#include "core/os.h"
#include "core/sandbox.h"
#include "tcp/tcp.h"

#include <fcntl.h>
#include <netinet/tcp.h>
#include <stdio_ext.h>
#include <sys/stat.h>

/* A search for inherited sockets ends after this many closed fds in a row. */
#define GAP_MAX 8
#define FD_INFO_SIZE 256

static void take_counts(struct tcp *tcp, const struct counts *counts)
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
	flow_announce_holder(fd, fd <= STDERR_FILENO || is_standard_stream(tcp)
					 ? FLOW_NO_FAMILY
					 : share_family(tcp));
	tcp->is_announced = true;
}

/* The options take several calls, so they are read again only while the socket is set aside. */
void tcp_relearn(struct tcp *tcp)
{
	tcp->sock.nonblock = os_fcntl(tcp->flow.fd, F_GETFL, 0) & O_NONBLOCK;
	tcp->options_known &= !tcp->is_set_aside;
}

/* Returns false unless this process has the socket under another number. */
static bool follow_copy(int fd)
{
	uint64_t cookie = os_socket_cookie(fd);

	FOR_EACH_SOCK(sock, &tcp_type) {
		const struct flow *flow = &tcp_of(sock)->flow;

		if (sock->handles && flow->is_lent && os_socket_cookie(flow->fd) == cookie &&
		    !table_reserve(fd)) {
			sock_install(fd, sock);
			return true;
		}
	}
	return false;
}

/* Only the end that connected has its SYN counted as a byte, which tells the two ends apart. */
static void follow_connection(int fd)
{
	struct counts counts;
	struct tcp *tcp;

	if (tcp_has_unfit_option(fd) || !flow_ask_counts(&(struct flow){ .fd = fd }, &counts) ||
	    counts.written - counts.payload > 1) {
		flow_announce_holder(fd, FLOW_NO_FAMILY);
		return;
	}
	if (!os_private_floor)
		os_choose_floor();
	tcp = tcp_track(fd, os_fcntl(fd, F_GETFL, 0) & O_NONBLOCK);
	if (!tcp)
		return;
	tcp->flow.accepted = counts.written == counts.payload;
	take_counts(tcp, &counts);
	flow_lend(&tcp->flow, REASON_SHORT);
	flow_learn_addresses(&tcp->flow);
	flow_take_terms(&tcp->flow, tcp->flow.accepted ? NULL : &tcp->flow.remote);
	tcp->sock.state = STATE_PLAIN;
	tcp_announce(tcp, fd);
	sock_install(fd, &tcp->sock);
}

static bool is_unix_socket(int fd)
{
	char text[FD_INFO_SIZE];
	int info;
	int size;

	snprintf(text, sizeof(text), "/proc/self/fdinfo/%d", fd);
	info = os_call(openat, AT_FDCWD, text, O_RDONLY | O_CLOEXEC);
	size = os_call(read, info, text, sizeof(text) - 1);
	os_close(info);
	text[MAX(size, 0)] = '\0';
	return strstr(text, "scm_fds:");
}

/*
 * Returns false if the fd is not open. Many programs get a Unix socket and make no socket call,
 * which their seccomp filter may forbid. So this starts with calls that the loader makes too.
 */
static bool adopt(int fd)
{
	struct stat status;
	int state;

	if (fstat(fd, &status))
		return false;
	if (!S_ISSOCK(status.st_mode) || table_get(fd) || is_unix_socket(fd) ||
	    !sandbox_allows_lanes() || os_get_int(fd, SOL_SOCKET, SO_PROTOCOL) != IPPROTO_TCP)
		return true;
	state = flow_state(&(struct flow){ .fd = fd });
	if (state == TCP_LISTEN)
		flow_save_syns(fd);
	if (state == TCP_ESTABLISHED && !(flow_may_be_held_here(fd) && follow_copy(fd)))
		follow_connection(fd);
	return true;
}

void call_tcp_adopt(int first, int last)
{
	int saved_errno = errno;

	if (!guard_enter())
		return;
	for (int fd = first, gap = 0; fd <= last && gap < GAP_MAX; fd++)
		gap = adopt(fd) ? 0 : gap + 1;
	guard_leave();
	errno = saved_errno;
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
	enum flow_match match;
	struct counts counts;

	if (is_buffered_by_stdio(tcp))
		handover_begin(tcp, flow->fd, REASON_STDIO);
	else if (tcp_has_unfit_option(flow->fd))
		handover_begin(tcp, flow->fd, REASON_OPTION);
	if (flow->for_good)
		return flow->reason;
	if (share_is_withdrawn(tcp) && !share_renew(tcp))
		return REASON_FORK;
	tcp->is_set_aside = tcp->options_known = false;
	tcp_relearn(tcp);
	match = flow_match_counts(flow);
	if (match == FLOW_DIFFERS && flow_ask_counts(flow, &counts))
		take_counts(tcp, &counts);
	flow->against_rdma = find_reason_against_rdma(tcp);
	flow->sent_when_taken_back = flow->sent.bytes;
	/* The attempt itself tells of a connection that has ended. */
	return match == FLOW_MATCHES || flow_state(flow) != TCP_ESTABLISHED ? REASON_NONE
									    : REASON_FORK;
}
