/* Times connections from rsocket to the first reply, using only calls that rdma-core has too. */
#include <arpa/inet.h>
#include <err.h>
#include <rdma/rsocket.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define MESSAGE_SIZE 64
#define COUNT_MAX 100000

static double now_us(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return (double)now.tv_sec * 1e6 + (double)now.tv_nsec / 1e3;
}

static int open_socket(void)
{
	int fd = rsocket(AF_INET, SOCK_STREAM, 0);

	if (fd < 0)
		err(1, "rsocket");
	return fd;
}

static void send_message(int fd, const char *message)
{
	if (rsend(fd, message, MESSAGE_SIZE, 0) != MESSAGE_SIZE)
		err(1, "rsend");
}

static void receive_message(int fd, char *message)
{
	if (rrecv(fd, message, MESSAGE_SIZE, MSG_WAITALL) != MESSAGE_SIZE)
		err(1, "rrecv");
}

static void serve(const struct sockaddr_in *address, size_t count)
{
	int listener = open_socket();

	if (rbind(listener, (const struct sockaddr *)address, sizeof(*address)) ||
	    rlisten(listener, SOMAXCONN))
		err(1, "listen");
	for (size_t i = 0; i < count; i++) {
		char message[MESSAGE_SIZE];
		int fd = raccept(listener, NULL, NULL);

		if (fd < 0)
			err(1, "raccept");
		receive_message(fd, message);
		send_message(fd, message);
		rrecv(fd, message, 1, 0);
		rclose(fd);
	}
	rclose(listener);
}

static double time_one(const struct sockaddr_in *address, size_t number)
{
	char request[MESSAGE_SIZE] = { 0 };
	char reply[MESSAGE_SIZE];
	double start;
	double span;
	int fd;

	snprintf(request, sizeof(request), "request %zu", number);
	start = now_us();
	fd = open_socket();
	if (rconnect(fd, (const struct sockaddr *)address, sizeof(*address)))
		err(1, "rconnect");
	send_message(fd, request);
	receive_message(fd, reply);
	span = now_us() - start;
	if (memcmp(request, reply, MESSAGE_SIZE) != 0)
		errx(1, "the reply differs from the request");
	rclose(fd);
	return span;
}

static int by_value(const void *a, const void *b)
{
	double left = *(const double *)a;
	double right = *(const double *)b;

	return (left > right) - (left < right);
}

static void measure(const struct sockaddr_in *address, size_t count)
{
	static double spans[COUNT_MAX];

	for (size_t i = 0; i < count; i++)
		spans[i] = time_one(address, i);
	qsort(spans, count, sizeof(*spans), by_value);
	printf("%.1f\n", spans[count / 2]);
}

int main(int argc, char **argv)
{
	struct sockaddr_in address = { .sin_family = AF_INET };
	size_t count = argc == 5 ? strtoul(argv[4], NULL, 10) : 0;

	if (!count || count > COUNT_MAX || inet_pton(AF_INET, argv[2], &address.sin_addr) != 1 ||
	    (strcmp(argv[1], "-s") != 0 && strcmp(argv[1], "-c") != 0))
		errx(2, "usage: first-reply -s|-c IPV4-ADDRESS PORT COUNT");
	address.sin_port = htons((uint16_t)strtoul(argv[3], NULL, 10));
	if (argv[1][1] == 's')
		serve(&address, count);
	else
		measure(&address, count);
	return 0;
}
