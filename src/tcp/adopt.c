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

/* The search for inherited sockets ends after this many closed fds in a row, or at that fd. */
#define GAP_MAX 8
#define INHERITED_MAX 64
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

/* Only the end that connected has its SYN counted as a byte, which tells the two ends apart. */
static void adopt(int fd)
{
	struct flow flow = { .fd = fd };
	int state = os_get_int(fd, SOL_SOCKET, SO_PROTOCOL) == IPPROTO_TCP ? flow_state(&flow) : 0;
	struct counts counts;
	struct tcp *tcp;

	if (state == TCP_LISTEN)
		flow_save_syns(fd);
	if (state != TCP_ESTABLISHED)
		return;
	flow_announce_holder(fd);
	if (tcp_has_unfit_option(fd) || !flow_ask_counts(&flow, &counts) ||
	    counts.written - counts.payload > 1)
		return;
	if (!os_private_floor)
		os_choose_floor();
	tcp = tcp_track(fd, os_fcntl(fd, F_GETFL, 0) & O_NONBLOCK);
	if (!tcp)
		return;
	tcp->flow.accepted = counts.written == counts.payload;
	tcp->flow.is_lent = tcp->is_announced = true;
	take_counts(tcp, &counts);
	flow_learn_addresses(&tcp->flow);
	flow_take_terms(&tcp->flow, tcp->flow.accepted ? NULL : &tcp->flow.remote);
	tcp->sock.state = STATE_PLAIN;
	sock_install(fd, &tcp->sock);
}

void call_tcp_adopt(int fd)
{
	if (!guard_enter())
		return;
	adopt(fd);
	guard_leave();
}

/*
 * Many programs inherit a Unix socket and make no socket call, which their seccomp filter may
 * forbid. So this asks /proc, with calls that the loader has just made.
 */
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

static void adopt_inherited(int fd, const ino_t *inodes)
{
	for (int copy = 0; copy < fd; copy++) {
		if (inodes[copy] != inodes[fd])
			continue;
		if (table_get(copy))
			call_follow_dup(copy, fd);
		return;
	}
	if (!is_unix_socket(fd) && sandbox_allows_lanes())
		call_tcp_adopt(fd);
}

void call_tcp_adopt_inherited(void)
{
	ino_t inodes[INHERITED_MAX] = { 0 };
	int saved_errno = errno;

	flow_found_family();
	for (int fd = 0, gap = 0; fd < INHERITED_MAX && gap < GAP_MAX; fd++) {
		struct stat status;

		gap = fstat(fd, &status) ? gap + 1 : 0;
		if (gap || !S_ISSOCK(status.st_mode) || table_get(fd))
			continue;
		inodes[fd] = status.st_ino;
		adopt_inherited(fd, inodes);
	}
	errno = saved_errno;
}

static bool is_on_fd(const struct tcp *tcp, int fd)
{
	return table_get(fd) == &tcp->sock;
}

/* A lane would make each of stdio's reads late. Its writes only end the lane. */
static bool is_buffered_by_stdio(const struct tcp *tcp)
{
	return (is_on_fd(tcp, STDIN_FILENO) && __fbufsize(stdin)) ||
	       (is_on_fd(tcp, STDOUT_FILENO) && __fpending(stdout));
}

enum reason tcp_take_back(struct tcp *tcp)
{
	struct flow *flow = &tcp->flow;
	struct counts counts;

	flow->is_standard = is_on_fd(tcp, STDIN_FILENO) || is_on_fd(tcp, STDOUT_FILENO) ||
			    is_on_fd(tcp, STDERR_FILENO);
	if (is_buffered_by_stdio(tcp))
		handover_begin(tcp, flow->fd, REASON_STDIO);
	else if (tcp_has_unfit_option(flow->fd))
		handover_begin(tcp, flow->fd, REASON_OPTION);
	if (flow->for_good)
		return flow->reason;
	if (share_is_withdrawn(tcp) && !share_renew(tcp))
		return REASON_FORK;
	tcp->is_set_aside = false;
	/* Another holder may have changed the flag or the options. */
	tcp->sock.nonblock = os_fcntl(flow->fd, F_GETFL, 0) & O_NONBLOCK;
	tcp->options_known = false;
	if (flow_match_counts(flow) != FLOW_DIFFERS)
		return REASON_NONE;
	if (flow_ask_counts(flow, &counts))
		take_counts(tcp, &counts);
	return REASON_FORK;
}
