/* The RDMA side of a UDP socket: opens it, waits for it together with the kernel, and leaves it. */
#include "udp/udp.h"

#include "core/opening.h"
#include "epoll/epoll.h"
#include "lane/flow.h"
#include "rdma/rdma.h"

#include <stdlib.h>

/* A name server's client is done before this many, and so never costs a thread or a queue pair. */
#define OPEN_AFTER 8U
/* The kernel's socket, and the channels of a few devices. */
#define EVENTS_MAX 16

/* An RDMA card would send in clear what the kernel encrypts. */
static bool may_reach(const union addr *peer)
{
	struct flow trial = { .fd = OPEN_PRIVATE(
				      os_socket(peer->sa.sa_family, SOCK_DGRAM | SOCK_CLOEXEC, 0)),
			      .remote = *peer };
	bool is_allowed;

	if (trial.fd < 0)
		return false;
	is_allowed = !os_call(connect, trial.fd, peer, addr_size(peer));
	trial.local = addr_of_socket(trial.fd, false);
	is_allowed = is_allowed && (lane_usual_terms.bypasses_ipsec || !flow_check_ipsec(&trial));
	os_private_close(trial.fd);
	return is_allowed;
}

static struct dgram_config config_of(const struct udp *udp)
{
	int tos = udp->family == AF_INET ? os_get_int(udp->fd, IPPROTO_IP, IP_TOS)
					 : os_get_int(udp->fd, IPPROTO_IPV6, IPV6_TCLASS);

	return (struct dgram_config){
		.rx_bytes = udp->rx_bytes,
		.tos = (uint8_t)(rdma_usual_traffic_class < 0 ? MAX(tos, 0)
							      : rdma_usual_traffic_class),
		.v6only = os_get_int(udp->fd, IPPROTO_IPV6, IPV6_V6ONLY) > 0,
		.timeout = ASK_SPAN,
		.has_kernel = true,
		.shares_port = os_get_int(udp->fd, SOL_SOCKET, SO_REUSEADDR) ||
			       os_get_int(udp->fd, SOL_SOCKET, SO_REUSEPORT),
		.may_reach = may_reach,
	};
}

/* Opens the RDMA side for a local address, or returns NULL. With owner.is_busy it needs no lock. */
static struct dgram *build(struct udp *udp, const union addr *name, struct dgram_config config)
{
	struct dgram *dgram = calloc(1, sizeof(*dgram));

	if (!dgram)
		return NULL;
	dgram->listener = &udp->cm;
	dgram->stats = &udp->stats;
	dgram->config = config;
	if (!cm_open(&udp->cm, &udp->sock.owner, RDMA_PS_UDP, CM_SHARED) &&
	    !cm_bind(&udp->cm, name, false, config.v6only) && !dgram_open(dgram))
		return dgram;
	cm_close(&udp->cm);
	free(dgram);
	return NULL;
}

static int watch_kernel(struct udp *udp, int op)
{
	struct epoll_event event = { .events =
					     EPOLLET | EPOLLIN | (udp->awaits_room ? EPOLLOUT : 0),
				     .data.ptr = udp };

	return os_epoll_ctl(udp->sock.wait_fd, op, udp->fd, &event);
}

static void engage(struct udp *udp)
{
	if (udp->dgram && !udp->is_leaving) {
		sock_set_wait_fd(&udp->sock, udp->dgram->fd);
		udp->sock.state = STATE_ENGAGED;
		sock_engagements++;
		udp->is_leaving = watch_kernel(udp, EPOLL_CTL_ADD) || epoll_take_over(&udp->sock);
	}
	if (!udp->dgram || udp->is_leaving)
		side_leave(udp);
	else
		side_follow_names(udp);
}

void side_open_now(struct udp *udp)
{
	union addr name = addr_of_socket(udp->fd, false);

	side_follow_names(udp);
	if (udp->is_leaving || udp->dgram || udp->sock.owner.is_busy || guard_in_handler())
		return;
	udp->dgram = build(udp, &name, config_of(udp));
	engage(udp);
}

void side_count_datagram(struct udp *udp)
{
	if (udp->dgram || udp->is_to_open || ++udp->datagrams < OPEN_AFTER || guard_in_handler())
		return;
	udp->is_to_open = true;
	if (service_start())
		side_leave(udp);
	else
		service_schedule(&udp->sock.owner.task, clock_now());
}

/* The program's calls go on through the kernel meanwhile. */
static void begin_slow_work(struct udp *udp)
{
	udp->sock.owner.is_busy = true;
	sock_unlock(&udp->sock);
}

static void end_slow_work(struct udp *udp)
{
	sock_lock(&udp->sock);
	udp->sock.owner.is_busy = false;
	sock_notify(&udp->sock, WATCH_RECHECK);
}

static void open_in_background(struct udp *udp)
{
	union addr name = addr_of_socket(udp->fd, false);
	struct dgram_config config = config_of(udp);
	struct dgram *dgram;

	begin_slow_work(udp);
	dgram = build(udp, &name, config);
	end_slow_work(udp);
	udp->dgram = dgram;
	engage(udp);
}

/* A connect can give the socket another address, and a disconnect another port. */
void side_follow_names(struct udp *udp)
{
	union addr name = addr_of_socket(udp->fd, false);
	struct dgram *dgram = udp_rdma_side(udp);
	bool has_moved =
		dgram && !addr_equal(&dgram->local, &name) &&
		(!addr_is_any(&dgram->local) || addr_port(&dgram->local) != addr_port(&name));

	udp->peer = addr_of_socket(udp->fd, true);
	if (dgram)
		dgram->only = udp->peer;
	if (has_moved || udp->is_leaving || (!addr_is_any(&name) && !udp_suits_rdma(&name)))
		side_leave(udp);
}

static void become_kernels(struct udp *udp)
{
	if (!sock_is_plain(&udp->sock))
		watch_kernel(udp, EPOLL_CTL_DEL);
	udp->sock.state = STATE_KERNEL;
	epoll_give_back(&udp->sock, udp->fd);
	sock_notify(&udp->sock, WATCH_RECHECK);
	if (udp->dgram)
		service_schedule(&udp->sock.owner.task, clock_now());
}

static bool finished(const struct sock *sock)
{
	const struct dgram *dgram = udp_rdma_side(udp_of(sock));

	return !dgram || (dgram->has_left == udp_of(sock)->is_leaving && dgram_finished(dgram));
}

/* A socket that has left RDMA keeps its queue pairs, to answer late senders with a goodbye. */
static bool has_backlog(const struct sock *sock)
{
	const struct dgram *dgram = udp_rdma_side(udp_of(sock));

	return dgram && (dgram->has_left || dgram_has_backlog(dgram));
}

/* Has the service thread take the socket off RDMA. */
static void leave_later(struct udp *udp)
{
	if (udp->dgram && !udp->is_leaving)
		service_schedule(&udp->sock.owner.task, clock_now());
	udp->is_leaving = true;
}

void side_update(struct udp *udp)
{
	struct dgram *dgram = udp_rdma_side(udp);

	if (dgram)
		sock_publish(&udp->sock, &dgram->edges, has_backlog(&udp->sock));
	if (dgram && dgram->error == ENETDOWN)
		leave_later(udp);
	if (udp->is_leaving && udp->sock.state != STATE_KERNEL &&
	    (!dgram || (dgram->has_left && !dgram->unread)))
		become_kernels(udp);
}

/* Taking datagrams in may allocate, which a signal handler must not. */
void side_progress(struct udp *udp)
{
	struct dgram *dgram = udp_rdma_side(udp);

	if (dgram && guard_in_handler())
		leave_later(udp);
	else if (dgram)
		dgram_progress(dgram);
	side_update(udp);
}

void side_leave(struct udp *udp)
{
	struct dgram *dgram = udp_rdma_side(udp);

	/* A vfork child has fds of its own. */
	if (!self_is_owner() || (dgram && guard_in_handler())) {
		leave_later(udp);
		return;
	}
	udp->is_leaving = true;
	if (dgram) {
		cm_close(&udp->cm);
		dgram_progress(dgram);
		dgram_leave(dgram);
		dgram_progress(dgram);
	}
	side_update(udp);
}

void side_change_fd(struct udp *udp, int fd)
{
	bool is_watched = !sock_is_plain(&udp->sock);

	if (is_watched)
		watch_kernel(udp, EPOLL_CTL_DEL);
	udp->fd = fd;
	if (fd < 0 || (is_watched && watch_kernel(udp, EPOLL_CTL_ADD)))
		side_leave(udp);
}

void side_close(struct udp *udp)
{
	sock_set_wait_fd(&udp->sock, -1);
	if (udp->dgram)
		dgram_close(udp->dgram);
	free(udp->dgram);
	udp->dgram = NULL;
	udp->rdma_turn = 0;
	cm_close(&udp->cm);
}

/* Returns whether the kernel's socket has had news since the last call. */
static bool take_kernel_edges(struct udp *udp)
{
	struct epoll_event events[EVENTS_MAX];

	for (int count = os_epoll_wait(udp->sock.wait_fd, events, EVENTS_MAX, 0); count > 0;
	     count--) {
		if (events[count - 1].data.ptr != udp)
			continue;
		udp->is_kernel_idle = false;
		sock_notify(&udp->sock, events[count - 1].events | WATCH_RECHECK);
		return true;
	}
	return false;
}

/* Every send through the kernel would wake a sleeper that always watched for room. */
void side_await_room(struct udp *udp, bool awaits_room)
{
	if (udp->awaits_room == awaits_room)
		return;
	udp->awaits_room = awaits_room;
	udp->is_kernel_idle &= !awaits_room;
	if (!sock_is_plain(&udp->sock))
		watch_kernel(udp, EPOLL_CTL_MOD);
	if (!awaits_room)
		sock_notify(&udp->sock, POLLOUT);
}

static uint32_t kernel_events(struct udp *udp)
{
	uint32_t events;

	take_kernel_edges(udp);
	if (udp->is_kernel_idle)
		return POLLOUT;
	events = os_events(udp->fd, POLLIN | POLLOUT);
	udp->is_kernel_idle = events == POLLOUT;
	side_await_room(udp, !(events & POLLOUT));
	return events;
}

static uint32_t poll_udp(struct sock *sock)
{
	struct udp *udp = udp_of(sock);
	struct dgram *dgram = udp_rdma_side(udp);
	uint32_t events;

	side_progress(udp);
	if (sock_is_plain(sock))
		return os_events(udp->fd, POLLIN | POLLOUT | POLLRDHUP);
	events = kernel_events(udp) | (udp->error ? POLLERR : 0);
	if (dgram && !dgram_writable(dgram))
		events &= ~(uint32_t)POLLOUT;
	return events | (dgram && dgram->unread ? POLLIN : 0);
}

static bool arm(struct sock *sock)
{
	struct dgram *dgram = udp_rdma_side(udp_of(sock));

	return !dgram || dgram_arm(dgram);
}

static bool wake(struct sock *sock)
{
	struct dgram *dgram = udp_rdma_side(udp_of(sock));
	bool has_news = take_kernel_edges(udp_of(sock));

	return (dgram && dgram_wake(dgram)) || has_news;
}

/* A thread or a one-shot that waits for the kernel's socket alone would miss a datagram of ours. */
static bool is_awaited_in_kernel(const struct sock *sock)
{
	const struct watcher *watcher;

	LIST_FOREACH(watcher, &sock->watchers, link)
		if (watcher->in_kernel)
			return true;
	return false;
}

/* Until there is a queue pair, no datagram can come or go over RDMA, so the lock is not needed. */
static void serve(struct udp *udp, const struct cm_event *event, int64_t now)
{
	struct dgram *dgram = udp->dgram;
	bool is_slow = !dgram_has_endpoint(dgram);

	dgram->is_deaf = udp->is_leaving || is_awaited_in_kernel(&udp->sock);
	if (is_slow)
		begin_slow_work(udp);
	else
		dgram_progress(dgram);
	if (event)
		dgram_on_event(dgram, event);
	else
		dgram_tick(dgram, now);
	if (is_slow) {
		end_slow_work(udp);
		side_follow_names(udp);
	}
	side_update(udp);
}

static void on_notice(struct sock *sock, struct notice *notice)
{
	struct udp *udp = udp_of(sock);
	const struct cm_event *event = udp->dgram ? cm_take(notice, &udp->cm) : NULL;

	if (event)
		serve(udp, event, 0);
}

static int64_t tick(struct sock *sock, int64_t now)
{
	struct udp *udp = udp_of(sock);

	if (!udp->dgram && udp->is_to_open && !udp->is_leaving)
		open_in_background(udp);
	if (udp->dgram && udp->dgram->next_deadline <= now)
		serve(udp, NULL, now);
	if (!udp->dgram)
		return NEVER;
	if (udp->is_leaving)
		side_leave(udp);
	if (sock->state != STATE_KERNEL)
		return udp->dgram->next_deadline;
	if (now < udp->dgram->trusted_until || !dgram_finished(udp->dgram))
		return MIN(udp->dgram->next_deadline,
			   MAX(udp->dgram->trusted_until, now + WAIT_SLICE));
	side_close(udp);
	return NEVER;
}

static void shed(struct sock *sock)
{
	struct udp *udp = udp_of(sock);

	if (!udp->dgram || !dgram_has_lost_device(udp->dgram))
		return;
	udp->is_leaving = true;
	become_kernels(udp);
	side_close(udp);
}

static int shut(struct sock *sock, int how)
{
	side_leave(udp_of(sock));
	return os_call(shutdown, udp_of(sock)->fd, how);
}

static void end_udp(struct sock *sock)
{
	side_leave(udp_of(sock));
}

const struct sock_kind kind_udp = {
	.poll = poll_udp,
	.shutdown = shut,
	.arm = arm,
	.wake = wake,
	.on_notice = on_notice,
	.tick = tick,
	.shed = shed,
	.has_backlog = has_backlog,
	.end = end_udp,
	.finished = finished,
};
