/* What the benchmark programs share: the clock, arguments, medians, sockets and commands. */
#ifndef BENCH_SUPPORT_H
#define BENCH_SUPPORT_H

#include <netinet/in.h>
#include <stddef.h>
#include <time.h>

#define MESSAGE_SIZE 64
#define DOWNLOAD_REQUEST 'D'
#define DOWNLOAD_SIZE 8000000U
#define DOWNLOAD_PIECE 65536

/* A line "NAME NUMBER" on standard input. `run` prints one line of NAME=VALUE words. */
struct command {
	const char *name;
	void (*run)(size_t number);
};

double read_us(clockid_t clock);
double now_us(void);

/* Sorts the values. */
double median(double *values, size_t count);

/* These end the program on bad text. */
size_t parse_number(const char *text, size_t most);
struct sockaddr_in parse_address(const char *host, const char *port);

/* These end the program on failure. Each connection has TCP_NODELAY. */
int tcp_listen(struct sockaddr_in address);
int tcp_connect(struct sockaddr_in address);
/* Adds fd to an epoll set, for reading. */
void watch_input(int set, int fd);
/* Accepts connections for ever, and calls answer for each one that an epoll set finds readable. */
void serve_with_epoll(int listener, void (*answer)(int fd));

/* Returns at the end of standard input. The table ends with a null name. */
void obey(const struct command *commands, size_t most);

#endif
