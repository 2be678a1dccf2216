/* Finds the peer by an abstract name, which leaves nothing in the file system, and passes a memfd.
 */
#include "core/os.h"
#include "shm/shm.h"

#include <stdio.h>
#include <sys/un.h>

#define BACKLOG 4
#define FLAGS (SOCK_NONBLOCK | SOCK_CLOEXEC)

union control {
	struct cmsghdr header;
	char space[CMSG_SPACE(sizeof(int))];
};

/* Two of the longest addresses just fit. */
static socklen_t name_for(struct sockaddr_un *name, const union addr *client,
			  const union addr *server)
{
	char from[ADDR_TEXT_MAX];
	char to[ADDR_TEXT_MAX];
	int size;

	addr_text(client, from);
	addr_text(server, to);
	*name = (struct sockaddr_un){ .sun_family = AF_UNIX };
	size = snprintf(name->sun_path + 1, sizeof(name->sun_path) - 1, "sidelane1 %s %s", from,
			to);
	return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 +
			   MIN((size_t)size, sizeof(name->sun_path) - 2));
}

static int open_socket(const union addr *client, const union addr *server, bool listens)
{
	int fd = os_private_add(os_socket(AF_UNIX, SOCK_STREAM | FLAGS, 0));
	struct sockaddr_un name;
	socklen_t size = name_for(&name, client, server);
	int rc;

	if (fd < 0)
		return fd;
	rc = listens ? os_call(bind, fd, &name, size) : os_call(connect, fd, &name, size);
	if (!rc && listens)
		rc = os_call(listen, fd, BACKLOG);
	if (!rc)
		return fd;
	os_private_close(fd);
	return rc;
}

int shm_listen(const union addr *client, const union addr *server)
{
	return open_socket(client, server, true);
}

int shm_dial(const union addr *client, const union addr *server)
{
	return open_socket(client, server, false);
}

int shm_accept(int listener)
{
	return os_private_add(os_call(accept4, listener, NULL, NULL, FLAGS));
}

int shm_send_memory(int socket, int memory)
{
	union control control = { .header = { CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS } };
	struct iovec part = { &(char){ 0 }, 1 };
	struct msghdr message = { .msg_iov = &part,
				  .msg_iovlen = 1,
				  .msg_control = &control,
				  .msg_controllen = sizeof(control) };
	int rc;

	memcpy(control.space + CMSG_LEN(0), &memory, sizeof(memory));
	rc = os_call(sendmsg, socket, &message, MSG_NOSIGNAL);
	return MIN(rc, 0);
}

/* The control buffer has room for one fd, so the kernel drops any others. */
int shm_receive_memory(int socket)
{
	union control control = { .space = { 0 } };
	struct iovec part = { &(char){ 0 }, 1 };
	struct msghdr message = { .msg_iov = &part,
				  .msg_iovlen = 1,
				  .msg_control = &control,
				  .msg_controllen = CMSG_LEN(sizeof(int)) };
	int rc = os_call(recvmsg, socket, &message, MSG_CMSG_CLOEXEC);
	int memory;

	if (rc <= 0)
		return rc ? rc : -ECONNRESET;
	if (control.header.cmsg_type != SCM_RIGHTS ||
	    control.header.cmsg_len != CMSG_LEN(sizeof(int)))
		return message.msg_flags & MSG_CTRUNC ? -EMFILE : -EPROTO;
	memcpy(&memory, control.space + CMSG_LEN(0), sizeof(memory));
	return os_private_add(memory);
}
