/* Makes one call on one end, and reduces what it gave to a form that can be compared. */
#include "lanes/twins.h"

#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/uio.h>

struct call {
	struct twin *twin;
	const struct step *step;
	int fd;
	char *bytes;
	struct iovec parts[2];
	struct mmsghdr messages[2]; /* one for each part */
};

static char source[FILE_SIZE];
static int source_file;

void twins_prepare(void)
{
	fill_pattern(source, 0, FILE_SIZE);
	source_file = memfd_create("pattern", MFD_CLOEXEC);
	ck_assert_int_eq(write(source_file, source, FILE_SIZE), FILE_SIZE);
	catch_signal(SIGPIPE, SA_RESTART);
}

struct twin twin_open(int fd)
{
	set_int(fd, IPPROTO_TCP, TCP_NODELAY, 1);
	/* No call should block, and one that does must still fail with its history. */
	set_timeout(fd, SO_SNDTIMEO, PATIENCE_MS);
	set_timeout(fd, SO_RCVTIMEO, PATIENCE_MS);
	return (struct twin){ .fds = { fd }, .copies = 1, .set = epoll_create1(0), .watched = -1 };
}

static long call_send(struct call *call)
{
	return send(call->fd, call->bytes, call->step->size, call->step->flags);
}

static long call_writev(struct call *call)
{
	return writev(call->fd, call->parts, 2);
}

static long call_sendmsg(struct call *call)
{
	struct msghdr message = { .msg_iov = call->parts, .msg_iovlen = 2 };

	return sendmsg(call->fd, &message, call->step->flags);
}

static long call_sendfile(struct call *call)
{
	off_t offset = (off_t)call->step->offset;

	return sendfile(call->fd, source_file, &offset, call->step->size);
}

static unsigned int message_count(const struct call *call)
{
	return call->parts[1].iov_len ? 2 : 1;
}

static long call_sendmmsg(struct call *call)
{
	if (sendmmsg(call->fd, call->messages, message_count(call), call->step->flags) < 0)
		return -1;
	return (long)call->messages[0].msg_len + call->messages[1].msg_len;
}

static long call_recv(struct call *call)
{
	return recv(call->fd, call->bytes, call->step->size, call->step->flags);
}

static long call_readv(struct call *call)
{
	long result;

	fcntl(call->fd, F_SETFL, call->step->flags & MSG_DONTWAIT ? O_NONBLOCK : 0);
	result = readv(call->fd, call->parts, 2);
	fcntl(call->fd, F_SETFL, 0);
	return result;
}

static long call_recvmmsg(struct call *call)
{
	struct mmsghdr *messages = call->messages;

	if (recvmmsg(call->fd, messages, message_count(call), call->step->flags, NULL) < 0)
		return -1;
	memmove(call->bytes + messages[0].msg_len, call->parts[1].iov_base, messages[1].msg_len);
	return (long)messages[0].msg_len + messages[1].msg_len;
}

static long call_fionread(struct call *call)
{
	int bytes;

	return ioctl(call->fd, FIONREAD, &bytes) ? -1 : bytes;
}

static long call_poll(struct call *call)
{
	struct pollfd entry = { .fd = call->fd, .events = (short)call->step->flags };
	long count = poll(&entry, 1, 0);

	return count < 0 ? -1 : count << 16 | entry.revents;
}

static long call_select(struct call *call)
{
	static const int events[] = { POLLIN, POLLOUT, POLLPRI };
	struct timeval none = { 0 };
	fd_set sets[COUNT(events)];
	long result;

	for (size_t i = 0; i < COUNT(events); i++) {
		FD_ZERO(&sets[i]);
		if (call->step->flags & events[i])
			FD_SET(call->fd, &sets[i]);
	}
	result = select(call->fd + 1, &sets[0], &sets[1], &sets[2], &none);
	if (result < 0)
		return -1;
	result <<= 16;
	for (size_t i = 0; i < COUNT(events); i++)
		result |= FD_ISSET(call->fd, &sets[i]) ? events[i] : 0;
	return result;
}

static int unwatch(struct twin *twin)
{
	int fd = twin->watched;

	twin->watched = -1;
	return fd < 0 ? 0 : epoll_ctl(twin->set, EPOLL_CTL_DEL, fd, NULL);
}

/* The registration stays between steps, so that moves and returns meet it. */
static long call_epoll(struct call *call)
{
	struct epoll_event event = { .events = call->step->flags };
	struct twin *twin = call->twin;
	bool added = twin->watched == call->fd;
	long count;

	if (!added && unwatch(twin))
		return -1;
	if (epoll_ctl(twin->set, added ? EPOLL_CTL_MOD : EPOLL_CTL_ADD, call->fd, &event))
		return -1;
	twin->watched = call->fd;
	count = epoll_wait(twin->set, &event, 1, 0);
	return count <= 0 ? count : count << 16 | event.events;
}

static long call_so_error(struct call *call)
{
	int error;
	socklen_t size = sizeof(error);

	return getsockopt(call->fd, SOL_SOCKET, SO_ERROR, &error, &size) ? -1 : error;
}

static long call_getpeername(struct call *call)
{
	union address address;
	socklen_t size = sizeof(address);

	return getpeername(call->fd, &address.sa, &size) ? -1 : (long)size;
}

static long call_dup(struct call *call)
{
	int copy = dup(call->fd);

	if (copy < 0)
		return -1;
	call->twin->fds[call->twin->copies++] = copy;
	return 0;
}

static long call_close(struct call *call)
{
	struct twin *twin = call->twin;

	twin->fds[call->step->copy] = twin->fds[--twin->copies];
	if (twin->copies && twin->watched == call->fd && unwatch(twin))
		return -1;
	if (close(call->fd))
		return -1;
	return twin->copies ? 0 : close(twin->set);
}

static long call_linger_zero(struct call *call)
{
	struct linger linger = { 1, 0 };

	return setsockopt(call->fd, SOL_SOCKET, SO_LINGER, &linger, sizeof(linger));
}

static long call_shutdown(struct call *call)
{
	return shutdown(call->fd, call->step->flags);
}

static const struct {
	const char *name;
	long (*make)(struct call *call);
} calls[] = {
#define X(symbol, name) { #name, call_##name },
	TWIN_CALLS(X)
#undef X
};

const char *twin_call_name(enum twin_call call)
{
	return calls[call].name;
}

void twin_apply(struct twin *twin, const struct step *step, struct outcome *outcome)
{
	char *bytes = step->call <= CALL_SENDMMSG ? source + step->offset : outcome->bytes;
	struct call call = {
		.twin = twin,
		.step = step,
		.fd = twin->fds[step->copy],
		.bytes = bytes,
		.parts = { { bytes, step->split },
			   { bytes + step->split, step->size - step->split } },
	};

	for (size_t i = 0; i < COUNT(call.parts); i++)
		call.messages[i].msg_hdr =
			(struct msghdr){ .msg_iov = &call.parts[i], .msg_iovlen = 1 };
	memset(outcome->bytes, 0, step->size);
	signals_caught = 0;
	errno = 0;
	outcome->result = calls[step->call].make(&call);
	outcome->error = outcome->result < 0 ? errno : 0;
	outcome->signals = signals_caught;
}
