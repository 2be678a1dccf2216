/* Uses the kernel's socket, and counts every byte that passes. */
#include "lane/flow.h"

#include "core/os.h"

#include <linux/sockios.h>
#include <linux/tcp.h>
#include <sys/ioctl.h>

#ifndef SO_BUF_LOCK
#define SO_BUF_LOCK 72
#endif

#define SEND_BUFFER_LOCKED 1
#define RECEIVE_BUFFER_LOCKED 2
/* About what TCP takes with the smallest send buffer, since the peer buffers too. */
#define BUDGET_MIN KIB(64)
#define COUNT_TRIES 8
/* A call that must not pass a limit gives the kernel no more parts than this. */
#define CLIP_PARTS 16
/* A first receive that discards up to this much takes no extra system call. */
#define DISCARD_MAX 512
#define SEND_BUFFER_WANTED ((int)MIB(1))

/* A cursor cannot be given to the kernel from the middle of a part, so that part goes alone. */
static struct msghdr next_message(const struct cursor *cursor, struct iovec *rest, size_t *size)
{
	bool ended = cursor->offset && cursor->offset == cursor->part->iov_len;
	struct msghdr message = { .msg_iov = (struct iovec *)cursor->part + ended };

	if (cursor->offset && !ended) {
		const struct iovec *part = cursor->part;

		*size = part->iov_len - cursor->offset;
		*rest = (struct iovec){ (char *)part->iov_base + cursor->offset, *size };
		return (struct msghdr){ .msg_iov = rest, .msg_iovlen = 1 };
	}
	for (*size = 0; *size < cursor->left;)
		*size += message.msg_iov[message.msg_iovlen++].iov_len;
	return message;
}

static void tally_add(struct tally *tally, struct cursor *cursor, size_t size)
{
	size_t head = tally->bytes < FLOW_HEAD ? MIN(size, FLOW_HEAD - tally->bytes) : 0;

	if (head)
		cursor_take(cursor, tally->head + tally->bytes, head);
	cursor_skip(cursor, size - head);
	tally->bytes += size;
}

static int receive_counting(struct flow *flow, struct msghdr message, int flags)
{
	union {
		struct cmsghdr header;
		char space[CMSG_SPACE(sizeof(int))];
	} control = { .space = { 0 } };
	int rc;

	message.msg_control = &control;
	message.msg_controllen = sizeof(control);
	rc = os_call(recvmsg, flow->fd, &message, flags);
	if (control.header.cmsg_level == IPPROTO_TCP)
		memcpy(&flow->unread, control.space + CMSG_LEN(0), sizeof(flow->unread));
	return rc;
}

/* The kernel takes one buffer more cheaply than a list of one. */
static int call_kernel(struct flow *flow, const struct msghdr *message, int flags, bool sending)
{
	const struct iovec *part = message->msg_iov;
	int fd = flow->fd;

	flags |= MSG_DONTWAIT | (sending ? MSG_NOSIGNAL : 0);
	if (!sending && flow->counts_unread)
		return receive_counting(flow, *message, flags);
	if (message->msg_iovlen != 1)
		return sending ? os_call(sendmsg, fd, message, flags)
			       : os_call(recvmsg, fd, message, flags);
	if (sending)
		return os_call(sendto, fd, part->iov_base, part->iov_len, flags);
	return os_call(recvfrom, fd, part->iov_base, part->iov_len, flags);
}

static ssize_t transfer(struct flow *flow, struct cursor *cursor, int flags, bool sending)
{
	bool peeking = !sending && (flags & MSG_PEEK);
	ssize_t done = 0;
	size_t size;
	int rc;

	do {
		struct iovec rest;
		struct msghdr message = next_message(cursor, &rest, &size);

		rc = call_kernel(flow, &message, flags, sending);
		if (rc <= 0 || peeking)
			break;
		tally_add(sending ? &flow->sent : &flow->received, cursor, (size_t)rc);
		done += rc;
	} while ((size_t)rc == size && cursor->left);
	if (done && rc < 0 && rc != -EAGAIN && rc != -EPIPE && rc != -EFAULT)
		flow->error = -rc;
	return done ? done : rc;
}

/* For a call of the program's, but not for our records and resends. Returns rc. */
static ssize_t count_call(const struct flow *flow, ssize_t rc)
{
	if (rc > 0)
		usage_count_tcp(flow->reason, (size_t)rc);
	return rc;
}

ssize_t flow_send(struct flow *flow, struct cursor *from, int flags)
{
	return count_call(flow, transfer(flow, from, flags, true));
}

/* The two ends know each other by the stream's first bytes, so even discarded ones must be seen. */
APART static ssize_t discard_head(struct flow *flow, struct cursor *to, int flags)
{
	uint8_t bytes[DISCARD_MAX];
	struct iovec part;
	struct cursor into = cursor_over(&part, bytes, MIN(to->left, sizeof(bytes)));
	ssize_t seen = transfer(flow, &into, flags & ~MSG_TRUNC, false);
	ssize_t rest;

	if (seen <= 0)
		return seen;
	cursor_skip(to, (size_t)seen);
	rest = into.left || !to->left ? 0 : transfer(flow, to, flags, false);
	if (rest < 0 && rest != -EAGAIN && rest != -EPIPE)
		flow->error = (int)-rest;
	return seen + MAX(rest, 0);
}

ssize_t flow_receive(struct flow *flow, struct cursor *to, int flags)
{
	if (flags & MSG_PEEK)
		return transfer(flow, to, flags, false);
	return count_call(flow, (flags & MSG_TRUNC) && flow->received.bytes < FLOW_HEAD
					? discard_head(flow, to, flags)
					: transfer(flow, to, flags, false));
}

static ssize_t transfer_at_most(struct flow *flow, struct cursor *cursor, size_t most, int flags,
				bool sending)
{
	struct iovec parts[CLIP_PARTS];
	struct cursor clip = cursor_clip(*cursor, most, parts, CLIP_PARTS);
	ssize_t rc = clip.left ? (sending ? flow_send : flow_receive)(flow, &clip, flags) : -EAGAIN;

	if (rc > 0)
		cursor_skip(cursor, (size_t)rc);
	return rc;
}

ssize_t flow_send_at_most(struct flow *flow, struct cursor *from, size_t most, int flags)
{
	return transfer_at_most(flow, from, most, flags, true);
}

ssize_t flow_receive_at_most(struct flow *flow, struct cursor *to, size_t most, int flags)
{
	return transfer_at_most(flow, to, most, flags, false);
}

ssize_t flow_send_file(struct flow *flow, int file, off_t *offset, size_t size)
{
	int rc = os_call(sendfile, flow->fd, file, offset, size);

	flow->sent.bytes += (uint64_t)MAX(rc, 0);
	return count_call(flow, rc);
}

ssize_t flow_put(struct flow *flow, struct cursor *from)
{
	ssize_t rc = transfer(flow, from, 0, true);

	/* The kernel gives an error only once, and it is the program's. */
	if (rc < 0 && rc != -EAGAIN && rc != -EPIPE)
		flow->error = (int)-rc;
	return rc;
}

bool flow_peek(const struct flow *flow, void *bytes, size_t size)
{
	return os_call(recvfrom, flow->fd, bytes, size, MSG_PEEK | MSG_DONTWAIT) == (int)size;
}

size_t flow_drop(struct flow *flow, size_t size)
{
	uint8_t head[FLOW_HEAD];
	struct iovec part;
	struct cursor to = cursor_over(&part, head, MIN(size, FLOW_HEAD));
	/* The stream's first bytes must be seen, even when they are ours. */
	ssize_t seen = flow->received.bytes < FLOW_HEAD ? transfer(flow, &to, 0, false) : 0;
	int rest = 0;

	if (seen < 0)
		return 0;
	if ((size_t)seen < size)
		rest = os_call(recvfrom, flow->fd, NULL, size - (size_t)seen,
			       MSG_TRUNC | MSG_DONTWAIT);
	flow->received.bytes += (uint64_t)MAX(rest, 0);
	return (size_t)(seen + MAX(rest, 0));
}

static size_t queue_length(const struct flow *flow, unsigned long request)
{
	int size = 0;

	os_call(ioctl, flow->fd, request, &size);
	return (size_t)size;
}

size_t flow_queued(const struct flow *flow)
{
	return queue_length(flow, SIOCINQ);
}

size_t flow_unacked(const struct flow *flow)
{
	return queue_length(flow, SIOCOUTQ);
}

size_t flow_unsent(const struct flow *flow)
{
	return queue_length(flow, SIOCOUTQNSD);
}

/*
 * The kernel's poll takes no lock, so in the midst of a reset it can show the error without the
 * hang-up. The call to flow_state takes the socket's lock, and so waits for the reset to finish.
 */
uint32_t flow_events(const struct flow *flow)
{
	const uint32_t asked = POLLIN | POLLOUT | POLLPRI | POLLRDHUP;
	uint32_t events = flow->fd < 0 ? POLLERR | POLLHUP : os_events(flow->fd, asked);

	if ((events & (POLLERR | POLLHUP)) != POLLERR)
		return events;
	flow_state(flow);
	return os_events(flow->fd, asked);
}

void flow_learn_low_water(struct flow *flow)
{
	int mark = os_get_int(flow->fd, SOL_SOCKET, SO_RCVLOWAT);

	flow->low_water = MAX(mark, 1);
}

static int kernels_mark(const struct flow *flow)
{
	return flow->lanes_mark ? flow->lanes_mark : flow->low_water;
}

void flow_set_mark(struct flow *flow, uint8_t mark)
{
	int before = kernels_mark(flow);

	flow->lanes_mark = mark;
	if (kernels_mark(flow) != before)
		os_set_int(flow->fd, SOL_SOCKET, SO_RCVLOWAT, kernels_mark(flow));
}

uint32_t flow_send_budget(const struct flow *flow)
{
	int locks = os_get_int(flow->fd, SOL_SOCKET, SO_BUF_LOCK);
	int buffer = locks > 0 && (locks & SEND_BUFFER_LOCKED)
			     ? os_get_int(flow->fd, SOL_SOCKET, SO_SNDBUF)
			     : -1;

	return MAX((uint32_t)buffer, BUDGET_MIN);
}

/* All zero if the fd is no longer a socket. */
static struct tcp_info info_of(const struct flow *flow)
{
	struct tcp_info info = { 0 };
	socklen_t size = sizeof(info);

	os_getsockopt(flow->fd, IPPROTO_TCP, TCP_INFO, &info, &size);
	return info;
}

int flow_state(const struct flow *flow)
{
	return info_of(flow).tcpi_state;
}

/* The SYN counts for the end that sent it first. */
uint64_t flow_acked(const struct flow *flow)
{
	return info_of(flow).tcpi_bytes_acked - !flow->accepted;
}

/*
 * The totals and the queue lengths come from separate calls, so the totals are read on both sides.
 * tcpi_bytes_sent would spare that, but counts a segment twice if its first transmission failed.
 */
bool flow_ask_counts(const struct flow *flow, struct counts *counts)
{
	struct tcp_info after = info_of(flow);

	for (int tries = 0; tries < COUNT_TRIES; tries++) {
		struct tcp_info before = after;

		counts->written = before.tcpi_bytes_acked + flow_unacked(flow);
		counts->read = before.tcpi_bytes_received - flow_queued(flow);
		counts->payload = before.tcpi_bytes_sent - before.tcpi_bytes_retrans +
				  before.tcpi_notsent_bytes;
		after = info_of(flow);
		if (after.tcpi_bytes_acked == before.tcpi_bytes_acked &&
		    after.tcpi_bytes_received == before.tcpi_bytes_received)
			return true;
	}
	return false;
}

enum flow_match flow_match_counts(const struct flow *flow)
{
	struct counts counts;

	if (!flow_ask_counts(flow, &counts))
		return FLOW_UNSURE;
	if (counts.written - !flow->accepted == flow->sent.bytes &&
	    counts.read == flow->received.bytes)
		return FLOW_MATCHES;
	return flow_events(flow) & FLOW_ENDED ? FLOW_UNSURE : FLOW_DIFFERS;
}

/* After a reset, only the count of bytes sent shows those that were never acknowledged. */
static bool may_have_queued(const struct flow *flow, const struct tcp_info *info)
{
	return info->tcpi_notsent_bytes || info->tcpi_bytes_sent > flow->sent.bytes;
}

/* An acknowledgement between the two calls makes the sum too small, so then it asks again. */
bool flow_wrote_unseen(const struct flow *flow)
{
	struct tcp_info info = info_of(flow);
	uint64_t ours = flow->sent.bytes + !flow->accepted;

	for (int tries = 0; tries < COUNT_TRIES && may_have_queued(flow, &info); tries++) {
		uint64_t acked = info.tcpi_bytes_acked;

		if (acked + flow_unacked(flow) > ours)
			return true;
		info = info_of(flow);
		if (info.tcpi_bytes_acked == acked)
			break;
	}
	return !info.tcpi_state || info.tcpi_bytes_acked > ours;
}

/* A FIN counts as a byte, and an urgent byte hides those behind it. */
bool flow_read_unseen(const struct flow *flow)
{
	uint64_t arrived = info_of(flow).tcpi_bytes_received;
	uint64_t ours = flow->received.bytes + flow_queued(flow);
	uint32_t events;

	if (arrived <= ours)
		return false;
	events = flow_events(flow);
	return !(events & (POLLERR | POLLPRI)) && arrived > ours + !!(events & POLLRDHUP);
}

uint32_t flow_open_window(const struct flow *flow)
{
	struct tcp_info info = info_of(flow);
	uint64_t unacked = flow->sent.bytes + !flow->accepted - info.tcpi_bytes_acked;

	return info.tcpi_notsent_bytes
		       ? 0
		       : (uint32_t)(info.tcpi_snd_wnd - MIN(info.tcpi_snd_wnd, unacked));
}

struct arrivals flow_arrivals(const struct flow *flow)
{
	struct tcp_info info = info_of(flow);

	return (struct arrivals){ info.tcpi_bytes_received, info.tcpi_data_segs_in };
}

void flow_push(const struct flow *flow)
{
	int nodelay = os_get_int(flow->fd, IPPROTO_TCP, TCP_NODELAY);

	os_set_int(flow->fd, IPPROTO_TCP, TCP_NODELAY, 1);
	if (!nodelay)
		os_set_int(flow->fd, IPPROTO_TCP, TCP_NODELAY, 0);
}

/* Setting the buffer's size ends its automatic tuning, which only SO_BUF_LOCK can undo. */
ssize_t flow_put_forcibly(struct flow *flow, struct cursor *from)
{
	int locks = os_get_int(flow->fd, SOL_SOCKET, SO_BUF_LOCK);
	int buffer = os_get_int(flow->fd, SOL_SOCKET, SO_SNDBUF);
	int unsent = os_get_int(flow->fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT);
	bool grow = locks >= 0 && buffer > 0 && buffer < SEND_BUFFER_WANTED;
	ssize_t rc;

	if (grow)
		os_set_int(flow->fd, SOL_SOCKET, SO_SNDBUF, SEND_BUFFER_WANTED);
	os_set_int(flow->fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, -1);
	rc = flow_put(flow, from);
	os_set_int(flow->fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, unsent);
	if (grow) {
		os_set_int(flow->fd, SOL_SOCKET, SO_SNDBUF, buffer / 2);
		os_set_int(flow->fd, SOL_SOCKET, SO_BUF_LOCK, locks);
	}
	return rc;
}

/* The kernel enlarges an unlocked buffer to fit a low-water mark, and leaves it so afterwards. */
int flow_widen_window(const struct flow *flow, uint64_t size)
{
	int locks = os_get_int(flow->fd, SOL_SOCKET, SO_BUF_LOCK);

	if (locks > 0)
		os_set_int(flow->fd, SOL_SOCKET, SO_BUF_LOCK, locks & ~RECEIVE_BUFFER_LOCKED);
	os_set_int(flow->fd, SOL_SOCKET, SO_RCVLOWAT, (int)MIN(2 * size, INT_MAX));
	os_set_int(flow->fd, SOL_SOCKET, SO_RCVLOWAT, flow->low_water);
	return locks;
}

void flow_restore_window(const struct flow *flow, int locks, int buffer)
{
	if (locks > 0 && (locks & RECEIVE_BUFFER_LOCKED))
		os_set_int(flow->fd, SOL_SOCKET, SO_RCVBUF, buffer / 2);
}

/* Up to half of a receive buffer goes to the kernel's own overhead. */
uint32_t flow_reserve_window(const struct flow *flow, uint32_t size)
{
	int locks = os_get_int(flow->fd, SOL_SOCKET, SO_BUF_LOCK);
	int buffer;

	if (locks <= 0 || !(locks & RECEIVE_BUFFER_LOCKED))
		os_set_int(flow->fd, SOL_SOCKET, SO_RCVLOWAT, (int)(2 * size));
	os_set_int(flow->fd, SOL_SOCKET, SO_RCVLOWAT, kernels_mark(flow));
	buffer = os_get_int(flow->fd, SOL_SOCKET, SO_RCVBUF);
	return (uint32_t)MAX(buffer, 0) / 2;
}

uint8_t flow_traffic_class(const struct flow *flow)
{
	int class = flow->terms.traffic_class;

	if (class < 0)
		class = flow->remote.sa.sa_family == AF_INET6
				? os_get_int(flow->fd, IPPROTO_IPV6, IPV6_TCLASS)
				: os_get_int(flow->fd, IPPROTO_IP, IP_TOS);
	return (uint8_t)MAX(class, 0);
}

void flow_reset(int fd)
{
	struct sockaddr nowhere = { .sa_family = AF_UNSPEC };

	os_call(connect, fd, &nowhere, sizeof(nowhere));
}

/* Setting this option, even to its present value, tells every waiter that there is room. */
void flow_wake_watchers(int fd)
{
	os_set_int(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT,
		   os_get_int(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT));
}
