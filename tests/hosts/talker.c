/*
 * Talks to itself over TCP until the connection has moved or has given up, and then some more.
 * Prints what carries it: "lane", or the reason for TCP, or "plain" if no shim follows it.
 *
 *   talker [ADDRESS]
 */
#include <arpa/inet.h>
#include <poll.h>
#include <sidelane/rsocket.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define LIMIT_SECONDS 60
#define TRIPS 150

static void need(int holds)
{
	if (!holds) {
		perror("talker");
		exit(EXIT_FAILURE);
	}
}

static void talk(int client, int server)
{
	for (int trip = 0; trip < TRIPS; trip++) {
		int got = -1;

		need(write(client, &trip, sizeof(trip)) == sizeof(trip));
		need(read(server, &got, sizeof(got)) == sizeof(got) && got == trip);
		need(write(server, &got, sizeof(got)) == sizeof(got));
		need(poll(&(struct pollfd){ client, POLLIN, 0 }, 1, -1) == 1);
		need(read(client, &got, sizeof(got)) == sizeof(got) && got == trip);
	}
}

int main(int argc, char **argv)
{
	struct sockaddr_in address = {
		AF_INET, 0, { inet_addr(argc > 1 ? argv[1] : "127.0.0.1") }, { 0 }
	};
	struct sockaddr *name = (struct sockaddr *)&address;
	int listener = socket(AF_INET, SOCK_STREAM, 0);
	int client = socket(AF_INET, SOCK_STREAM, 0);
	struct sidelane_lane lane = { 0 };
	socklen_t size = sizeof(address);
	int server;

	alarm(LIMIT_SECONDS);
	need(!bind(listener, name, size) && !listen(listener, 1) &&
	     !getsockname(listener, name, &size));
	need(!connect(client, name, size));
	server = accept(listener, NULL, NULL);
	do {
		talk(client, server);
		size = sizeof(lane);
		if (getsockopt(client, SOL_RDMA, SIDELANE_LANE, &lane, &size))
			return puts("plain") < 0;
		/* An idle wait, in which the connection must be woken. */
		need(poll(&(struct pollfd){ client, POLLIN, 0 }, 1, 1) == 0);
	} while (!lane.for_good && !(lane.lane_sent && lane.lane_received));
	talk(client, server);
	return puts(lane.for_good ? lane.reason : "lane") < 0;
}
