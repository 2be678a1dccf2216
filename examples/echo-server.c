/* An echo server for any number of clients, on one thread with repoll. */
#include "address.h"

#include <fcntl.h>
#include <sidelane/rsocket.h>

static void watch(int set, int op, int fd, uint32_t events)
{
	struct epoll_event event = { .events = events, .data.fd = fd };

	if (repoll_ctl(set, op, fd, &event))
		err(1, "repoll_ctl");
}

/* Peeks, and then consumes only what could be sent back, so it needs no buffer per client. */
static void echo(int set, int fd)
{
	char buffer[16384];
	ssize_t got = rrecv(fd, buffer, sizeof(buffer), MSG_PEEK);
	ssize_t sent = got > 0 ? rsend(fd, buffer, (size_t)got, MSG_NOSIGNAL) : got;

	if (!got || (sent < 0 && errno != EAGAIN)) {
		rclose(fd);
		return;
	}
	if (sent > 0)
		rrecv(fd, buffer, (size_t)sent, 0);
	watch(set, EPOLL_CTL_MOD, fd, sent < got ? EPOLLOUT : EPOLLIN);
}

static void admit(int set, int listener)
{
	int fd = raccept(listener, NULL, NULL);

	if (fd < 0 || rfcntl(fd, F_SETFL, O_NONBLOCK))
		err(1, "raccept");
	watch(set, EPOLL_CTL_ADD, fd, EPOLLIN);
}

int main(int argc, char **argv)
{
	struct epoll_event events[64];
	struct addrinfo *local;
	int set = repoll_create(EPOLL_CLOEXEC);
	int listener;
	int count;

	if (argc != 3)
		errx(2, "usage: echo-server ADDRESS PORT");
	local = resolve(argv[1], argv[2]);
	listener = rsocket(local->ai_family, SOCK_STREAM, 0);
	if (listener < 0 || rbind(listener, local->ai_addr, local->ai_addrlen) ||
	    rlisten(listener, SOMAXCONN))
		err(1, "cannot listen");
	freeaddrinfo(local);
	watch(set, EPOLL_CTL_ADD, listener, EPOLLIN);
	while ((count = repoll_wait(set, events, 64, -1)) >= 0 || errno == EINTR) {
		for (int i = 0; i < count; i++) {
			if (events[i].data.fd == listener)
				admit(set, listener);
			else
				echo(set, events[i].data.fd);
		}
	}
	err(1, "repoll_wait");
}
