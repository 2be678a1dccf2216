/* Takes note of the TCP sockets and epoll sets that the kernel gives the program. */
#include "core/guard.h"
#include "core/os.h"
#include "fd/calls.h"
#include "fd/table.h"
#include "tcp/tcp.h"

#include <netinet/tcp.h>

/* Returns it locked, or NULL, which leaves the fd to the kernel. */
static struct sock *track(int fd, const struct sock_kind *kind)
{
	struct sock *sock = table_reserve(fd) ? NULL : sock_new(kind, AF_UNSPEC);

	if (!sock || kind != &kind_tcp)
		return sock;
	sock->tcp = (struct tcp){ .flow = { .fd = fd,
					    .reason = REASON_SHORT,
					    .low_water = 1,
					    .terms = lane_usual_terms },
				  .due = NEVER,
				  .watched_fd = -1,
				  .wait_fd = -1 };
	sock->in_kernel = true;
	return sock;
}

static void install(int fd, struct sock *sock)
{
	if (!sock) {
		sock_put(sock_detach(fd));
		return;
	}
	if (fd <= STDERR_FILENO && !sock->is_set)
		handover_begin(sock, fd, REASON_STDIO);
	sock_install(fd, sock);
}

static bool is_tcp(int family, int type, int protocol)
{
	return !call_check_socket(family, type, protocol) && (type & SOCK_STREAM);
}

void call_tcp_created(int fd, int family, int type, int protocol)
{
	struct sock *sock;

	if (!guard_enter())
		return;
	sock = is_tcp(family, type, protocol) ? track(fd, &kind_tcp) : NULL;
	if (sock) {
		sock->nonblock = type & SOCK_NONBLOCK;
		sock->tcp.options_known = true;
	}
	install(fd, sock);
	guard_leave();
}

void call_tcp_set_created(int fd)
{
	if (!guard_enter())
		return;
	install(fd, track(fd, &kind_set));
	guard_leave();
}

static void begin_connection(struct sock *sock)
{
	sock->tcp.connected = true;
	atomic_store(&sock->in_kernel, sock->tcp.flow.for_good);
}

/* A listener may have come through exec or a Unix socket, and so be unknown. */
void call_tcp_accepted(int listener, int fd, int flags)
{
	struct sock *sock;
	bool needs_tcp = false;
	bool adds_control = false;
	bool tcp = true;

	if (!guard_enter())
		return;
	sock = table_acquire(listener, false);
	if (sock) {
		needs_tcp = sock->tcp.needs_tcp;
		adds_control = sock->tcp.adds_control;
		sock_unlock(sock);
	} else {
		tcp = os_get_int(fd, SOL_SOCKET, SO_PROTOCOL) == IPPROTO_TCP;
	}
	sock = tcp ? track(fd, &kind_tcp) : NULL;
	if (sock) {
		sock->nonblock = flags & SOCK_NONBLOCK;
		sock->tcp.flow.accepted = true;
		flow_take_terms(&sock->tcp.flow, NULL);
		sock->tcp.adds_control = adds_control;
		if (needs_tcp)
			flow_give_up(&sock->tcp.flow, REASON_OPTION);
		begin_connection(sock);
	}
	install(fd, sock);
	guard_leave();
}

void call_tcp_connecting(int fd, const struct sockaddr *to, socklen_t size)
{
	union addr remote;
	struct sock *sock;
	struct flow *flow;

	if (addr_import(&remote, to->sa_family == AF_INET ? AF_INET : AF_INET6, to, size) ||
	    sock_enter(fd, &sock))
		return;
	flow = &sock->tcp.flow;
	/* Unless it is driving a connect to its end, the program is trying again after a failure.
	 */
	if (!sock->tcp.lane && !flow->accepted && !flow->sent.bytes && !flow->received.bytes) {
		flow->local.sa.sa_family = AF_UNSPEC;
		/* The wildcard means this host, at an address that the kernel picks. */
		flow->remote = addr_is_any(&remote) ? (union addr){ 0 } : remote;
		flow_take_terms(flow, &remote);
		if (!flow->terms.shm && (addr_is_loopback(&remote) || addr_is_any(&remote)))
			flow_give_up(flow, flow_forbids_rdma(flow, true));
		begin_connection(sock);
		/* In a set, it is being waited on already. */
		if (!LIST_EMPTY(&sock->watchers))
			tcp_use(sock);
	}
	sock_leave(sock, 0);
}

bool call_tcp_has_ended(int fd)
{
	struct sock *sock;

	if (sock_enter(fd, &sock))
		return false;
	tcp_update(sock);
	return sock_leave(sock, sock->tcp.engaged && lane_tcp_state(sock->tcp.lane) == TCP_CLOSE);
}
