/*
 * Exchanges checked bytes with an echo server at each address, on a thread each, until standard
 * input ends. Prints each one's longest pause in milliseconds.
 */
#include <arpa/inet.h>
#include <err.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define MESSAGE_MAX 20000
#define SERVERS_MAX 2
#define LIMIT_SECONDS 150

struct echo {
	struct sockaddr_in server;
	pthread_t thread;
	long longest;
};

static long now_ms(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

static void exchange(int fd, unsigned int *seed)
{
	char sent[MESSAGE_MAX], echoed[MESSAGE_MAX];
	ssize_t size = 1 + rand_r(seed) % MESSAGE_MAX;

	for (ssize_t i = 0; i < size; i++)
		sent[i] = (char)rand_r(seed);
	if (write(fd, sent, size) != size || recv(fd, echoed, size, MSG_WAITALL) != size)
		err(1, "the connection broke");
	if (memcmp(sent, echoed, size) != 0)
		errx(1, "the echo differs");
}

static void *keep_exchanging(void *argument)
{
	struct pollfd input = { STDIN_FILENO, POLLIN, 0 };
	struct echo *echo = argument;
	unsigned int seed = echo->server.sin_addr.s_addr;
	int fd = socket(AF_INET, SOCK_STREAM, 0);

	if (connect(fd, (struct sockaddr *)&echo->server, sizeof(echo->server)) ||
	    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){ 1 }, sizeof(int)))
		err(1, "connect");
	while (!poll(&input, 1, 0)) {
		long start = now_ms();

		exchange(fd, &seed);
		if (now_ms() - start > echo->longest)
			echo->longest = now_ms() - start;
	}
	return NULL;
}

int main(int argc, char **argv)
{
	static struct echo echoes[SERVERS_MAX];
	int count = argc - 2;

	if (count < 1 || count > SERVERS_MAX)
		errx(2, "usage: echo-client PORT IPV4-ADDRESS [IPV4-ADDRESS]");
	alarm(LIMIT_SECONDS);
	for (int i = 0; i < count; i++) {
		echoes[i].server.sin_family = AF_INET;
		echoes[i].server.sin_port = htons(strtol(argv[1], NULL, 10));
		if (inet_pton(AF_INET, argv[i + 2], &echoes[i].server.sin_addr) != 1)
			errx(2, "%s is no IPv4 address", argv[i + 2]);
		if (pthread_create(&echoes[i].thread, NULL, keep_exchanging, &echoes[i]))
			errx(1, "no thread");
	}
	for (int i = 0; i < count; i++) {
		pthread_join(echoes[i].thread, NULL);
		printf("%ld%c", echoes[i].longest, i + 1 < count ? ' ' : '\n');
	}
	return 0;
}
