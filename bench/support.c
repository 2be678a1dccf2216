/* What the benchmark programs share: the clock, arguments, medians, sockets and commands. */
#include "support.h"

#include <arpa/inet.h>
#include <err.h>
#include <netinet/tcp.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>

#define BATCH 256

double read_us(clockid_t clock)
{
	struct timespec now;

	clock_gettime(clock, &now);
	return (double)now.tv_sec * 1e6 + (double)now.tv_nsec / 1e3;
}

double now_us(void)
{
	return read_us(CLOCK_MONOTONIC);
}

static int by_value(const void *a, const void *b)
{
	double left = *(const double *)a;
	double right = *(const double *)b;

	return (left > right) - (left < right);
}

double median(double *values, size_t count)
{
	qsort(values, count, sizeof(*values), by_value);
	return values[count / 2];
}

size_t parse_number(const char *text, size_t most)
{
	char *end;
	size_t number = strtoul(text, &end, 10);

	if (*end || !number || number > most)
		errx(2, "'%s' is not a number from 1 to %zu", text, most);
	return number;
}

struct sockaddr_in parse_address(const char *host, const char *port)
{
	struct sockaddr_in address = {
		.sin_family = AF_INET,
		.sin_port = htons((uint16_t)parse_number(port, UINT16_MAX)),
	};

	if (inet_pton(AF_INET, host, &address.sin_addr) != 1)
		errx(2, "'%s' is not an IPv4 address", host);
	return address;
}

static void switch_on(int fd, int level, int name)
{
	int on = 1;

	if (setsockopt(fd, level, name, &on, sizeof(on)))
		err(1, "setsockopt");
}

int tcp_listen(struct sockaddr_in address)
{
	int listener = socket(AF_INET, SOCK_STREAM, 0);

	switch_on(listener, SOL_SOCKET, SO_REUSEADDR);
	/* Accepted sockets inherit it. */
	switch_on(listener, IPPROTO_TCP, TCP_NODELAY);
	if (bind(listener, (const struct sockaddr *)&address, sizeof(address)) ||
	    listen(listener, SOMAXCONN))
		err(1, "listen");
	return listener;
}

int tcp_connect(struct sockaddr_in address)
{
	int fd = socket(AF_INET, SOCK_STREAM, 0);

	switch_on(fd, IPPROTO_TCP, TCP_NODELAY);
	if (connect(fd, (const struct sockaddr *)&address, sizeof(address)))
		err(1, "connect");
	return fd;
}

void watch_input(int set, int fd)
{
	if (epoll_ctl(set, EPOLL_CTL_ADD, fd, &(struct epoll_event){ EPOLLIN, { .fd = fd } }))
		err(1, "epoll_ctl");
}

void obey(const struct command *commands, size_t most)
{
	char name[32];
	char number[32];

	while (scanf("%31s %31s", name, number) == 2) {
		const struct command *command = commands;

		while (command->name && strcmp(command->name, name) != 0)
			command++;
		if (!command->name)
			errx(2, "unknown command '%s'", name);
		command->run(parse_number(number, most));
		fflush(stdout);
	}
}

void serve_with_epoll(int listener, void (*answer)(int fd))
{
	struct epoll_event events[BATCH];
	int set = epoll_create1(0);

	watch_input(set, listener);
	for (int count; (count = epoll_wait(set, events, BATCH, -1)) > 0;) {
		for (int i = 0; i < count; i++) {
			if (events[i].data.fd == listener)
				watch_input(set, accept(listener, NULL, NULL));
			else
				answer(events[i].data.fd);
		}
	}
	err(1, "epoll_wait");
}
