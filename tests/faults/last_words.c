/*
 * Takes a lane to a server and leaves it idle. At a line on standard input it does what its last
 * argument says, and then sleeps, away from the socket, until that input ends.
 */
#include <arpa/inet.h>
#include <err.h>
#include <sidelane/rsocket.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define LIMIT_SECONDS 100
/* The service thread has then stopped looking after the last send, and has just probed. */
#define IDLE_SECONDS 6

static void say(int fd, const char *text)
{
	if (write(fd, text, strlen(text)) != (ssize_t)strlen(text))
		err(1, "write");
}

/* The dots keep the server trying too, and are long enough for the proof to split. */
static void move(int fd)
{
	struct sidelane_lane lane = { 0 };

	while (lane.carrier != SIDELANE_RDMA) {
		say(fd, "................");
		usleep(10000);
		if (setsockopt(fd, SOL_RDMA, SIDELANE_CARRIER, &(int){ SIDELANE_RDMA },
			       sizeof(int)) ||
		    getsockopt(fd, SOL_RDMA, SIDELANE_LANE, &lane, &(socklen_t){ sizeof(lane) }))
			err(1, "asking for a lane");
	}
}

int main(int argc, char **argv)
{
	struct sockaddr_in server = { .sin_family = AF_INET };
	int fd = socket(AF_INET, SOCK_STREAM, 0);

	if (argc != 4 || inet_pton(AF_INET, argv[1], &server.sin_addr) != 1)
		errx(2, "usage: last-words IPV4-ADDRESS PORT [send][+shutdown|+close|+exit]");
	server.sin_port = htons(strtol(argv[2], NULL, 10));
	alarm(LIMIT_SECONDS);
	if (connect(fd, (struct sockaddr *)&server, sizeof(server)))
		err(1, "connect");
	move(fd);
	say(fd, "first ");
	sleep(IDLE_SECONDS);
	puts("idle");
	fflush(stdout);
	getchar();
	if (strstr(argv[3], "send"))
		say(fd, "last");
	if (strstr(argv[3], "exit"))
		return 0;
	if ((strstr(argv[3], "shutdown") && shutdown(fd, SHUT_WR)) ||
	    (strstr(argv[3], "close") && close(fd)))
		err(1, "%s", argv[3]);
	while (getchar() != EOF)
		;
	return 0;
}
