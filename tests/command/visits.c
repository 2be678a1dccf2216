/*
 * Many ordinary connections, one after another, which each end closes normally.
 *
 *   visits serve|fork|make PORT CONNECTIONS ROUND-TRIPS
 *
 * With `fork`, the server gives each connection a process. All of it is on loopback.
 */
#include <arpa/inet.h>
#include <err.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define LIMIT_SECONDS 100

#define need(condition) ((condition) ? (void)0 : err(1, "%s", #condition))

static void echo(int fd)
{
	char byte;

	while (read(fd, &byte, 1) == 1)
		need(write(fd, &byte, 1) == 1);
}

static void serve(const struct sockaddr_in *address, long count, bool forks)
{
	int listener = socket(AF_INET, SOCK_STREAM, 0);

	need(!setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &(int){ 1 }, sizeof(int)));
	need(!bind(listener, (const void *)address, sizeof(*address)) && !listen(listener, 1));
	while (count--) {
		int fd = accept(listener, NULL, NULL);

		if (!forks) {
			echo(fd);
		} else if (!fork()) {
			echo(fd);
			exit(0);
		}
		need(!close(fd) && (!forks || wait(NULL) > 0));
	}
}

/* It ends the connections in each of the three usual ways, by turns. */
static void make(const struct sockaddr_in *address, long count, long trips)
{
	while (count--) {
		int fd = socket(AF_INET, SOCK_STREAM, 0);
		char byte;

		need(!connect(fd, (const void *)address, sizeof(*address)));
		for (long trip = 0; trip < trips; trip++)
			need(write(fd, "?", 1) == 1 && read(fd, &byte, 1) == 1 && byte == '?');
		if (count % 3)
			need(!shutdown(fd, count % 3 == 1 ? SHUT_WR : SHUT_RDWR) &&
			     !read(fd, &byte, 1));
		need(!close(fd));
	}
}

int main(int argc, char **argv)
{
	struct sockaddr_in address = { AF_INET, 0, { htonl(INADDR_LOOPBACK) }, { 0 } };

	if (argc != 5)
		errx(2, "usage: visits serve|fork|make PORT CONNECTIONS ROUND-TRIPS");
	address.sin_port = htons(strtol(argv[2], NULL, 10));
	alarm(LIMIT_SECONDS);
	if (!strcmp(argv[1], "make"))
		make(&address, strtol(argv[3], NULL, 10), strtol(argv[4], NULL, 10));
	else
		serve(&address, strtol(argv[3], NULL, 10), !strcmp(argv[1], "fork"));
	return 0;
}
