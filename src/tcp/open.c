/* Takes note of the TCP sockets that the kernel gives the program. */
#include "core/guard.h"
#include "core/os.h"
#include "core/sandbox.h"
#include "core/self.h"
#include "tcp/tcp.h"

#include <netinet/tcp.h>

struct tcp *tcp_track(int fd, bool nonblock)
{
	struct sock *made = self_stays_on_tcp ? NULL : sock_new_for(fd, &tcp_type, &tcp_kind);
	struct tcp *tcp;

	if (!made)
		return NULL;
	sandbox_look();
	made->nonblock = nonblock;
	tcp = tcp_of(made);
	tcp->flow = (struct flow){
		.fd = fd, .reason = REASON_SHORT, .low_water = 1, .terms = lane_usual_terms
	};
	tcp->due = NEVER;
	tcp->watched_fd = -1;
	if (share_open(tcp))
		return tcp;
	sock_free(made);
	sock_unlock(made);
	return NULL;
}

static void install(int fd, struct tcp *tcp)
{
	if (tcp && fd <= STDERR_FILENO)
		handover_begin(tcp, fd, REASON_STDIO);
	sock_install(fd, tcp ? &tcp->sock : NULL);
}

void call_tcp_created(int fd, int family, int type, int protocol)
{
	struct tcp *tcp;

	if (!guard_enter())
		return;
	tcp = !call_check_socket(family, type, protocol) && (type & SOCK_STREAM)
		      ? tcp_track(fd, type & SOCK_NONBLOCK)
		      : NULL;
	if (tcp)
		tcp->options_known = true;
	install(fd, tcp);
	guard_leave();
}

/* Whether nobody can have set an option of OPTIONS_ALTER_CALLS for its connections to inherit. */
static bool has_usual_options(const struct tcp *listener)
{
	return listener->options == OPTIONS_USUAL && !share_is_shared(listener) &&
	       !listener->flow.for_good;
}

/* A listener may have come through exec or a Unix socket, and so be unknown. */
void call_tcp_accepted(int listener, int fd, int flags)
{
	enum tcp_options options = OPTIONS_USUAL;
	const char *option_name = NULL;
	bool usual = false;
	struct sock *known;
	struct tcp *tcp;

	if (!guard_enter())
		return;
	known = table_acquire(listener, false);
	if (known) {
		options = tcp_of(known)->options;
		option_name = tcp_of(known)->option_name;
		usual = has_usual_options(tcp_of(known));
		sock_unlock(known);
	}
	tcp = known || os_get_int(fd, SOL_SOCKET, SO_PROTOCOL) == IPPROTO_TCP
		      ? tcp_track(fd, flags & SOCK_NONBLOCK)
		      : NULL;
	if (tcp) {
		tcp->flow.accepted = true;
		flow_note_opening(&tcp->flow, 0);
		flow_take_terms(&tcp->flow, NULL);
		tcp->options = options;
		tcp->option_name = option_name;
		tcp->options_known = usual;
		if (options == OPTIONS_NEED_TCP)
			flow_give_up(&tcp->flow,
				     flow_detail(&tcp->flow, REASON_OPTION, option_name));
		tcp_stay_plain(tcp);
	}
	install(fd, tcp);
	guard_leave();
}

void call_tcp_connecting(int fd, const struct sockaddr *to, socklen_t size, uint32_t began)
{
	union addr remote;
	struct tcp *tcp;
	struct flow *flow;

	if (addr_import(&remote, to->sa_family == AF_INET ? AF_INET : AF_INET6, to, size) ||
	    tcp_enter(fd, &tcp))
		return;
	flow = &tcp->flow;
	/* The program may be repeating a connect to see it end, or trying anew after a failure. */
	if (!tcp->lane && !flow->accepted && !flow->sent.bytes && !flow->received.bytes) {
		flow->local.sa.sa_family = AF_UNSPEC;
		flow_note_opening(flow, began);
		/* The wildcard means this host, at an address that the kernel picks. */
		flow->remote = addr_is_any(&remote) ? (union addr){ 0 } : remote;
		flow_take_terms(flow, &remote);
		if (!flow->terms.shm && (addr_is_loopback(&remote) || addr_is_any(&remote)))
			flow_give_up(flow, flow_forbids_rdma(flow, true));
		tcp_stay_plain(tcp);
		/* A socket in an epoll set is being waited on already. */
		if (!LIST_EMPTY(&tcp->sock.watchers))
			tcp_use(tcp);
	}
	sock_leave(&tcp->sock, 0);
}

bool call_tcp_has_ended(int fd)
{
	struct tcp *tcp;

	if (tcp_enter(fd, &tcp))
		return false;
	tcp_update(tcp);
	return sock_leave(&tcp->sock,
			  tcp_is_engaged(tcp) && lane_tcp_state(tcp->lane) == TCP_CLOSE);
}
