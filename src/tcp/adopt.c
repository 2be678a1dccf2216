/* Follows the TCP connections that a process has inherited or been sent. */
#include "core/guard.h"
#include "core/opening.h"
#include "core/os.h"
#include "core/sandbox.h"
#include "tcp/tcp.h"
#include "tcp/unfit.h"

#include <fcntl.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <sys/stat.h>

/* A search for inherited sockets ends after this many closed fds in a row. */
#define GAP_MAX 8
#define FD_INFO_SIZE 256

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
static void follow_connection(int fd, enum reason came_by)
{
	struct counts counts;
	struct tcp *tcp;

	if (tcp_find_unfit_option(fd) || !flow_ask_counts(&(struct flow){ .fd = fd }, &counts) ||
	    counts.written - counts.payload > 1) {
		flow_announce_unseen_holder(fd);
		return;
	}
	if (!os_private_floor)
		os_choose_floor();
	tcp = tcp_track(fd, os_fcntl(fd, F_GETFL, 0) & O_NONBLOCK);
	if (!tcp)
		return;
	tcp->flow.accepted = counts.written == counts.payload;
	tcp_take_counts(tcp, &counts);
	flow_lend(&tcp->flow, REASON_SHORT);
	flow_note_opening(&tcp->flow, 0);
	flow_learn_addresses(&tcp->flow);
	flow_take_terms(&tcp->flow, tcp->flow.accepted ? NULL : &tcp->flow.remote);
	tcp->flow.came_by = came_by;
	/* It has been busy already, but must show that again in this process. */
	if (counts.written + counts.read >= tcp->flow.terms.busy_bytes)
		flow_hold_back(&tcp->flow, came_by);
	tcp->sock.state = STATE_PLAIN;
	tcp_announce(tcp, fd);
	sock_install(fd, &tcp->sock);
}

static bool is_unix_socket(int fd)
{
	char text[FD_INFO_SIZE];

	snprintf(text, sizeof(text), "/proc/self/fdinfo/%d", fd);
	opening_read_text(text, text, sizeof(text));
	return strstr(text, "scm_fds:");
}

/*
 * Returns false if the fd is not open. Many programs get a Unix socket and make no socket call,
 * which their seccomp filter may forbid. So this starts with calls that the loader makes too.
 */
static bool adopt(int fd, enum reason came_by)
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
		follow_connection(fd, came_by);
	return true;
}

void call_tcp_adopt(int first, int last, enum reason came_by)
{
	int saved_errno = errno;

	if (!lanes_are_allowed() || !guard_enter())
		return;
	for (int fd = first, gap = 0; fd <= last && gap < GAP_MAX; fd++)
		gap = adopt(fd, came_by) ? 0 : gap + 1;
	guard_leave();
	errno = saved_errno;
}
