/* The calls that never wait and that every socket has. Each product gives them their meaning. */
#include "core/os.h"
#include "fd/calls.h"
#include "fd/table.h"

#include <sys/time.h>

int call_ioctl(int fd, unsigned long request, void *argument)
{
	struct sock *sock;
	int rc = sock_enter(fd, &sock);

	return rc ? rc : (int)sock_leave(sock, sock->type->ioctl(sock, fd, request, argument));
}

int call_shutdown(int fd, int how)
{
	struct sock *sock;
	int rc = sock_enter(fd, &sock);

	if (rc)
		return rc;
	if (how != SHUT_RD && how != SHUT_WR && how != SHUT_RDWR)
		rc = -EINVAL;
	else
		rc = sock->kind->shutdown ? sock->kind->shutdown(sock, how) : -ENOTCONN;
	return (int)sock_leave(sock, rc);
}

void call_put_back_error(int fd, int error)
{
	struct sock *sock;

	if ((error != -ECONNRESET && error != -ECONNREFUSED) || sock_enter(fd, &sock))
		return;
	sock->type->keep_error(sock, -error);
	sock_leave(sock, 0);
}

int call_setsockopt(int fd, int level, int name, const void *value, socklen_t size)
{
	struct sock *sock;
	int rc = sock_enter(fd, &sock);

	return rc ? rc
		  : (int)sock_leave(sock,
				    sock->type->set_option(sock, fd, level, name, value, size));
}

int call_getsockopt(int fd, int level, int name, void *value, socklen_t *size)
{
	struct sock *sock;
	int rc = sock_enter(fd, &sock);

	return rc ? rc
		  : (int)sock_leave(sock,
				    sock->type->get_option(sock, fd, level, name, value, size));
}

int option_export(const void *from, size_t from_size, void *value, socklen_t *size)
{
	*size = (socklen_t)MIN(*size, from_size);
	if (*size)
		memcpy(value, from, *size);
	return 0;
}

int64_t option_timeout(int fd, int name)
{
	struct timeval value = { 0 };
	socklen_t size = sizeof(value);

	os_getsockopt(fd, SOL_SOCKET, name, &value, &size);
	return timerisset(&value) ? clock_span(value.tv_sec, value.tv_usec * MICROSECOND) : NEVER;
}

void option_follow_timeout(struct sock *sock, int fd, int name, const void *value, socklen_t size)
{
	*(name == SO_RCVTIMEO ? &sock->recv_timeout : &sock->send_timeout) =
		option_timeout_is_negative(value, size) ? 0 : option_timeout(fd, name);
}

bool option_timeout_is_negative(const void *value, socklen_t size)
{
	struct timeval span = { 0 };

	if (value && size >= sizeof(span))
		memcpy(&span, value, sizeof(span));
	return span.tv_sec < 0;
}

void io_add_control(struct io *io, int level, int type, const void *value, size_t size)
{
	size_t room = io->message->msg_control ? io->message->msg_controllen - io->control_size : 0;
	struct cmsghdr header = { MIN(CMSG_LEN(size), room), level, type };
	uint8_t *place;

	if (room < CMSG_LEN(size))
		io->result_flags |= MSG_CTRUNC;
	if (room < sizeof(header))
		return;
	place = (uint8_t *)io->message->msg_control + io->control_size;
	memcpy(place, &header, sizeof(header));
	memcpy(place + sizeof(header), value, header.cmsg_len - sizeof(header));
	io->control_size += MIN(CMSG_SPACE(size), room);
}
