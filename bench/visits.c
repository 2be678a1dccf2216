/* Makes connections one after another, each of a few 64-byte round trips, and prints their rate. */
#include <err.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "support.h"

#define TRIPS_MAX 100000
#define SPAN_US 1e6
/* Each leaves a port in TIME_WAIT, and connect slows down once half of the ports are taken. */
#define VISITS_MAX 12000

static void send_message(int fd, const char *message)
{
	if (send(fd, message, MESSAGE_SIZE, 0) != MESSAGE_SIZE)
		err(1, "send");
}

/* Returns 0 at the end of the stream. */
static ssize_t receive_message(int fd, char *message)
{
	ssize_t got = recv(fd, message, MESSAGE_SIZE, MSG_WAITALL);

	if (got && got != MESSAGE_SIZE)
		err(1, "recv gave %zd", got);
	return got;
}

static void serve(const struct sockaddr_in *address)
{
	int listener = tcp_listen(*address);
	char message[MESSAGE_SIZE];

	for (int fd; (fd = accept(listener, NULL, NULL)) >= 0; close(fd))
		while (receive_message(fd, message))
			send_message(fd, message);
	err(1, "accept");
}

static void visit(const struct sockaddr_in *address, size_t trips)
{
	static size_t serial;
	char request[MESSAGE_SIZE] = { 0 };
	char reply[MESSAGE_SIZE];
	int fd = tcp_connect(*address);

	while (trips--) {
		serial++;
		memcpy(request, &serial, sizeof(serial));
		send_message(fd, request);
		if (!receive_message(fd, reply) || memcmp(request, reply, MESSAGE_SIZE) != 0)
			errx(1, "the reply differs from the request");
	}
	close(fd);
}

static void measure(const struct sockaddr_in *address, size_t trips)
{
	double start = now_us();
	int visits = 0;
	double span;

	do {
		visit(address, trips);
		span = now_us() - start;
	} while (++visits < VISITS_MAX && span < SPAN_US);
	printf("%d %.1f\n", visits, visits * 1e6 / span);
}

int main(int argc, char **argv)
{
	struct sockaddr_in address;

	if (!(argc == 4 && !strcmp(argv[1], "-s")) && !(argc == 5 && !strcmp(argv[1], "-c")))
		errx(2, "usage: visits -s IPV4-ADDRESS PORT\n"
			"       visits -c IPV4-ADDRESS PORT ROUND-TRIPS\n"
			"The client prints how many connections it made, and how many a second.");
	address = parse_address(argv[2], argv[3]);
	if (argc == 4)
		serve(&address);
	else
		measure(&address, parse_number(argv[4], TRIPS_MAX));
	return 0;
}
