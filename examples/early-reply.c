/* Connects and sends in one call, and prints the reply. Try it against echo-server. */
#include "address.h"

#include <sidelane/rsocket.h>
#include <stdio.h>
#include <string.h>

static void explain(int fd)
{
	char reason[SIDELANE_REASON_MAX] = "";
	socklen_t size = sizeof(reason);

	rgetsockopt(fd, SOL_RDMA, SIDELANE_REASON, reason, &size);
	err(1, "%s", reason);
}

int main(int argc, char **argv)
{
	struct addrinfo *server;
	char reply[256];
	ssize_t got;
	int fd;

	if (argc != 4)
		errx(2, "usage: early-reply ADDRESS PORT TEXT");
	server = resolve(argv[1], argv[2]);
	fd = rsocket(server->ai_family, SOCK_STREAM, 0);
	if (fd < 0)
		err(1, "rsocket");
	/* The request leaves ahead of the handshake's last message, and is answered without it. */
	if (rsendto(fd, argv[3], strlen(argv[3]), MSG_FASTOPEN, server->ai_addr,
		    server->ai_addrlen) < 0)
		explain(fd);
	freeaddrinfo(server);
	rshutdown(fd, SHUT_WR);
	while ((got = rrecv(fd, reply, sizeof(reply), 0)) > 0)
		fwrite(reply, 1, (size_t)got, stdout);
	if (got < 0)
		explain(fd);
	putchar('\n');
	return rclose(fd) ? 1 : 0;
}
