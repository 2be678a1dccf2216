/* Serves bench/load from an epoll set: echoes each request, unless it asks for a download. */
#include <err.h>
#include <unistd.h>

#include "support.h"

static void send_download(int fd)
{
	static char piece[DOWNLOAD_PIECE];

	for (size_t left = DOWNLOAD_SIZE; left;) {
		ssize_t sent = write(fd, piece, left < sizeof(piece) ? left : sizeof(piece));

		if (sent < 0)
			err(1, "write");
		left -= (size_t)sent;
	}
}

static void answer(int fd)
{
	char message[MESSAGE_SIZE];
	ssize_t got = read(fd, message, sizeof(message));

	if (got > 0 && message[0] == DOWNLOAD_REQUEST)
		send_download(fd);
	else if (got > 0 && write(fd, message, (size_t)got) == got)
		return;
	close(fd);
}

int main(int argc, char **argv)
{
	if (argc != 3)
		errx(2, "usage: load-server IPV4-ADDRESS PORT");
	serve_with_epoll(tcp_listen(parse_address(argv[1], argv[2])), answer);
}
