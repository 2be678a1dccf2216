/* Finds the peer by an abstract name, which leaves no file behind, and passes it a memfd. */
#include "core/os.h"
#include "core/service.h"
#include "shm/shm.h"

#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/un.h>

#define BACKLOG 4
#define FLAGS (SOCK_NONBLOCK | SOCK_CLOEXEC)

#define FDS_MAX 253
#define RINGS_MAX 64
#define CLOSERS_MAX 64

static PER_PROCESS atomic_int closers;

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
	union {
		struct cmsghdr header;
		char space[CMSG_SPACE(sizeof(int))];
	} control = { .header = { CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS } };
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

static void *close_slowly(void *fd)
{
	os_private_close((int)(intptr_t)fd);
	atomic_fetch_sub(&closers, 1);
	return NULL;
}

void shm_close_stranger(int fd)
{
	if (fd >= 0 && (atomic_fetch_add(&closers, 1) >= CLOSERS_MAX ||
			service_spawn(close_slowly, (void *)(intptr_t)fd)))
		close_slowly((void *)(intptr_t)fd);
}

/* Makes room for all of a message's fds, since the kernel would close the rest on our thread. */
static int receive(int socket, size_t size, int *first)
{
	union {
		struct cmsghdr header;
		char space[CMSG_SPACE(FDS_MAX * sizeof(int))];
	} control;
	char bytes[RINGS_MAX];
	struct iovec part = { bytes, size };
	struct msghdr message = { .msg_iov = &part,
				  .msg_iovlen = 1,
				  .msg_control = &control,
				  .msg_controllen = sizeof(control) };
	int rc = os_call(recvmsg, socket, &message, MSG_CMSG_CLOEXEC | MSG_DONTWAIT);

	*first = rc > 0 && (message.msg_flags & MSG_CTRUNC) ? -EMFILE : -EPROTO;
	if (rc <= 0 || !message.msg_controllen || control.header.cmsg_type != SCM_RIGHTS)
		return rc;
	for (size_t at = CMSG_LEN(0); at < control.header.cmsg_len; at += sizeof(int)) {
		int fd;

		memcpy(&fd, control.space + at, sizeof(fd));
		fd = os_private_add(fd);
		if (*first < 0)
			*first = fd;
		else
			shm_close_stranger(fd);
	}
	return rc;
}

int shm_receive_memory(int socket)
{
	int memory;
	int rc = receive(socket, 1, &memory);

	return rc > 0 ? memory : rc ? rc : -ECONNRESET;
}

int shm_take_rings(int socket)
{
	int fd;
	int rc = receive(socket, RINGS_MAX, &fd);

	shm_close_stranger(fd);
	return fd < 0 ? rc : 0;
}

void shm_close_socket(int socket)
{
	bool listens = socket >= 0 && os_get_int(socket, SOL_SOCKET, SO_ACCEPTCONN) > 0;
	int queued = 0;
	int caller;

	if (socket < 0)
		return;
	/* Nothing more can come after this. */
	os_call(shutdown, socket, SHUT_RD);
	while (listens && (caller = shm_accept(socket)) >= 0)
		shm_close_stranger(caller);
	if (!listens) {
		shm_take_rings(socket);
		os_call(ioctl, socket, FIONREAD, &queued);
	}
	if (queued)
		shm_close_stranger(socket);
	else
		os_private_close(socket);
}
