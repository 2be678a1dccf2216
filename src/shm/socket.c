/* Opens the sockets between peers, and passes fds over them. */
#include "shm/socket.h"

#include "core/opening.h"
#include "core/os.h"
#include "core/service.h"

#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>

#define BACKLOG 4
#define FLAGS (SOCK_NONBLOCK | SOCK_CLOEXEC)

#define FDS_MAX 253
#define CLOSERS_MAX 64
#define UNREAD_MAX 64
#define DRAIN_TRIES 4

static PER_PROCESS atomic_int closers;

/* Two of the longest addresses just fit. */
struct shm_name shm_name_of(const union addr *client, const union addr *server)
{
	struct shm_name name = { .address.sun_family = AF_UNIX };
	char *text = name.address.sun_path + 1;
	char from[ADDR_TEXT_MAX];
	char to[ADDR_TEXT_MAX] = "*";

	addr_text(client, from);
	if (server)
		addr_text(server, to);
	snprintf(text, sizeof(name.address.sun_path) - 1, SHM_PROTOCOL " %.47s %.47s", from, to);
	name.size = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + strlen(text));
	return name;
}

struct shm_name shm_name_at(int fd, const char *entry)
{
	struct shm_name name = { .address.sun_family = AF_UNIX, .size = sizeof(name.address) };

	snprintf(name.address.sun_path, sizeof(name.address.sun_path),
		 "/proc/thread-self/fd/%d%s%s", fd, *entry ? "/" : "", entry);
	return name;
}

static int open_socket(const struct shm_name *name, bool listens)
{
	int fd = OPEN_PRIVATE(os_socket(AF_UNIX, SOCK_SEQPACKET | FLAGS, 0));
	int rc;

	if (fd < 0)
		return fd;
	rc = listens ? os_call(bind, fd, &name->address, name->size)
		     : os_call(connect, fd, &name->address, name->size);
	if (!rc && listens)
		rc = os_call(listen, fd, BACKLOG);
	if (!rc)
		return fd;
	os_private_close(fd);
	return rc;
}

int shm_listen(struct shm_name name)
{
	return open_socket(&name, true);
}

int shm_dial(struct shm_name name)
{
	return open_socket(&name, false);
}

int shm_accept(int listener)
{
	return OPEN_PRIVATE(os_call(accept4, listener, NULL, NULL, FLAGS));
}

int shm_open_pair(int fds[2])
{
	int rc;

	opening_hold_numbers();
	rc = os_call(socketpair, AF_UNIX, SOCK_STREAM | FLAGS, 0, fds);
	for (size_t i = 0; i < 2; i++)
		fds[i] = rc ? -1 : os_private_add(fds[i]);
	opening_release_numbers();
	return rc;
}

int shm_send(int socket, const void *message, size_t size, const int *fds, size_t fd_count)
{
	union {
		struct cmsghdr header;
		char space[CMSG_SPACE(SHM_FDS * sizeof(int))];
	} control = { .space = { 0 } };
	struct iovec part = { (void *)message, size };
	struct msghdr whole = { .msg_iov = &part, .msg_iovlen = 1 };
	int rc;

	if (fd_count) {
		control.header = (struct cmsghdr){ CMSG_LEN(fd_count * sizeof(int)), SOL_SOCKET,
						   SCM_RIGHTS };
		memcpy(control.space + CMSG_LEN(0), fds, fd_count * sizeof(int));
		whole.msg_control = &control;
		whole.msg_controllen = CMSG_SPACE(fd_count * sizeof(int));
	}
	rc = os_call(sendmsg, socket, &whole, MSG_NOSIGNAL | MSG_DONTWAIT);
	return MIN(rc, 0);
}

bool shm_is_socket(int fd)
{
	return fd >= 0 && os_get_int(fd, SOL_SOCKET, SO_DOMAIN) == AF_UNIX;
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
int shm_receive_bytes(int socket, void *message, size_t size, int fds[SHM_FDS])
{
	union {
		struct cmsghdr header;
		char space[CMSG_SPACE(FDS_MAX * sizeof(int))];
	} control;
	struct iovec part = { message, size };
	struct msghdr whole = { .msg_iov = &part,
				.msg_iovlen = 1,
				.msg_control = &control,
				.msg_controllen = sizeof(control) };
	int rc = os_call(recvmsg, socket, &whole, MSG_CMSG_CLOEXEC | MSG_DONTWAIT);
	size_t count = 0;

	fds[0] = fds[1] = -1;
	if (rc < 0)
		return rc;
	/* A socket that the peer made may put credentials first. */
	for (struct cmsghdr *header = CMSG_FIRSTHDR(&whole); header;
	     header = CMSG_NXTHDR(&whole, header)) {
		for (size_t at = CMSG_LEN(0);
		     header->cmsg_type == SCM_RIGHTS && at < header->cmsg_len; at += sizeof(int)) {
			int fd;

			memcpy(&fd, (char *)header + at, sizeof(fd));
			fd = os_private_add(fd);
			if (count < SHM_FDS)
				fds[count++] = fd;
			else
				shm_close_stranger(fd);
		}
	}
	return rc;
}

int shm_receive(int socket, void *message, size_t size, int fds[SHM_FDS])
{
	int rc;

	opening_hold_numbers();
	rc = shm_receive_bytes(socket, message, size, fds);
	opening_release_numbers();
	return rc;
}

void shm_close_socket(int socket)
{
	bool listens = socket >= 0 && os_get_int(socket, SOL_SOCKET, SO_ACCEPTCONN) > 0;
	char bytes[UNREAD_MAX];
	int fds[SHM_FDS];
	int caller;
	int rc = 0;

	if (socket < 0)
		return;
	/*
	 * Nothing more can come after this, and the peer learns of it even if a child has a copy.
	 */
	os_call(shutdown, socket, SHUT_RDWR);
	while (listens && (caller = shm_accept(socket)) >= 0)
		shm_close_stranger(caller);
	for (int tries = 0; !listens && tries < DRAIN_TRIES; tries++) {
		rc = shm_receive(socket, bytes, sizeof(bytes), fds);
		shm_close_stranger(fds[0]);
		shm_close_stranger(fds[1]);
		if (rc <= 0)
			break;
	}
	if (!listens)
		os_call(ioctl, socket, FIONREAD, &rc);
	if (rc > 0)
		shm_close_stranger(socket);
	else
		os_private_close(socket);
}
