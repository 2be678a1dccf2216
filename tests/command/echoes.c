/*
 * A server with a worker, and clients that check every byte that it echoes.
 *
 *   echoes serve ADDRESS PORT              SIGHUP kills its worker and forks another
 *   echoes flood ADDRESS PORT CONNECTIONS  until SIGTERM; it then reads the rest, and says how much
 *   echoes visit ADDRESS PORT CONNECTIONS ROUND-TRIPS    of 100 bytes; it then says so, and stays
 *
 * The variable STYLE may be "headless", for a worker whose main thread ends; "peeking";
 * "threads", for a new thread for each round trip; or "deaf", to leave one more echo unread.
 */
#include <arpa/inet.h>
#include <err.h>
#include <errno.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#define LIMIT_SECONDS 600
#define CONNECTIONS_MAX 16
#define SEND_MAX 20000
#define IN_FLIGHT_MAX 100000
#define VISIT_BYTES 100
#define UNREAD_BYTES 300000

#define need(condition) ((condition) ? (void)0 : err(1, "%s", #condition))

struct stream {
	int fd;
	uint64_t sent;
	uint64_t checked;
};

static struct sockaddr_in address = { .sin_family = AF_INET };
static volatile sig_atomic_t is_ending;

static void *echo(void *argument)
{
	int fd = (int)(intptr_t)argument;
	char bytes[SEND_MAX];
	ssize_t size;

	while ((size = read(fd, bytes, sizeof(bytes))) > 0)
		if (send(fd, bytes, size, MSG_NOSIGNAL) != size)
			break;
	close(fd);
	return NULL;
}

static bool has_style(const char *name)
{
	const char *style = getenv("STYLE");

	return style && !strcmp(style, name);
}

static void *accept_all(void *listener)
{
	for (;;) {
		int fd = accept((int)(intptr_t)listener, NULL, NULL);
		pthread_t thread;

		need(fd >= 0 && !pthread_create(&thread, NULL, echo, (void *)(intptr_t)fd));
		pthread_detach(thread);
	}
}

static void work(int listener)
{
	pthread_t thread;

	prctl(PR_SET_PDEATHSIG, SIGKILL);
	if (!has_style("headless"))
		accept_all((void *)(intptr_t)listener);
	need(!pthread_create(&thread, NULL, accept_all, (void *)(intptr_t)listener));
	pthread_exit(NULL);
}

static void serve(void)
{
	int listener = socket(AF_INET, SOCK_STREAM, 0);
	sigset_t reload;

	sigemptyset(&reload);
	sigaddset(&reload, SIGHUP);
	sigprocmask(SIG_BLOCK, &reload, NULL);
	need(!setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &(int){ 1 }, sizeof(int)));
	need(!setsockopt(listener, IPPROTO_TCP, TCP_NODELAY, &(int){ 1 }, sizeof(int)));
	need(!bind(listener, (struct sockaddr *)&address, sizeof(address)));
	need(!listen(listener, CONNECTIONS_MAX));
	for (;;) {
		pid_t worker = fork();

		need(worker >= 0);
		if (!worker)
			work(listener);
		sigwait(&reload, &(int){ 0 });
		kill(worker, SIGKILL);
		waitpid(worker, NULL, 0);
	}
}

static int dial(void)
{
	int fd = socket(AF_INET, SOCK_STREAM, 0);

	need(!connect(fd, (struct sockaddr *)&address, sizeof(address)));
	need(!setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){ 1 }, sizeof(int)));
	return fd;
}

static char byte_at(const struct stream *stream, uint64_t offset)
{
	return (char)(((offset + stream->fd) * UINT64_C(0x9e3779b97f4a7c15)) >> 56);
}

/* Two sends in three are small. */
static void send_some(struct stream *stream)
{
	size_t size = 1 + (stream->sent * 7919) % (stream->sent % 3 ? 200 : SEND_MAX);
	char bytes[SEND_MAX];
	ssize_t sent;

	for (size_t i = 0; i < size; i++)
		bytes[i] = byte_at(stream, stream->sent + i);
	sent = send(stream->fd, bytes, size, MSG_DONTWAIT);
	need(sent > 0 || errno == EAGAIN);
	stream->sent += sent > 0 ? sent : 0;
}

/* Returns false at the end of the stream. */
static bool check_some(struct stream *stream, int flags)
{
	char bytes[SEND_MAX];
	ssize_t size = recv(stream->fd, bytes, sizeof(bytes), flags);

	need(size >= 0 || errno == EAGAIN);
	for (ssize_t i = 0; i < size; i++)
		if (bytes[i] != byte_at(stream, stream->checked++))
			errx(1, "byte %llu is wrong", (unsigned long long)stream->checked);
	return size != 0;
}

static void note_ending(int number)
{
	is_ending = number;
}

static void flood(int count)
{
	struct stream streams[CONNECTIONS_MAX];
	int set = epoll_create1(0);
	uint64_t total = 0;

	signal(SIGTERM, note_ending);
	for (int i = 0; i < count; i++) {
		streams[i] = (struct stream){ .fd = dial() };
		need(!epoll_ctl(set, EPOLL_CTL_ADD, streams[i].fd,
				&(struct epoll_event){ EPOLLIN, { .ptr = &streams[i] } }));
		send_some(&streams[i]);
	}
	while (!is_ending) {
		struct epoll_event event;
		struct stream *stream;

		if (epoll_wait(set, &event, 1, -1) != 1)
			continue;
		stream = event.data.ptr;
		need(check_some(stream, MSG_DONTWAIT));
		for (int i = 0; i < 3 && stream->sent - stream->checked < IN_FLIGHT_MAX; i++)
			send_some(stream);
	}
	for (struct stream *stream = streams; stream < streams + count; stream++) {
		need(!shutdown(stream->fd, SHUT_WR));
		while (check_some(stream, 0))
			;
		need(stream->checked == stream->sent);
		total += stream->checked;
	}
	printf("checked %llu bytes\n", (unsigned long long)total);
}

static void *make_round_trip(void *socket)
{
	char bytes[VISIT_BYTES] = "";
	int fd = *(int *)socket;

	need(write(fd, bytes, sizeof(bytes)) == sizeof(bytes));
	if (has_style("peeking"))
		need(recv(fd, bytes, 1, MSG_PEEK) == 1);
	need(recv(fd, bytes, sizeof(bytes), MSG_WAITALL) == sizeof(bytes));
	return NULL;
}

static void leave_unread(int fd)
{
	static char bytes[UNREAD_BYTES];

	need(write(fd, bytes, sizeof(bytes)) == sizeof(bytes));
	need(recv(fd, bytes, sizeof(bytes), MSG_PEEK | MSG_WAITALL) == sizeof(bytes));
}

static void visit(int count, int round_trips)
{
	while (count--) {
		int fd = dial();
		pthread_t thread;

		for (int i = 0; i < round_trips; i++) {
			if (has_style("threads"))
				need(!pthread_create(&thread, NULL, make_round_trip, &fd) &&
				     !pthread_join(thread, NULL));
			else
				make_round_trip(&fd);
		}
		if (has_style("deaf"))
			leave_unread(fd);
		else
			close(fd);
	}
	puts("visited");
	fflush(stdout);
	pause();
}

static int number(const char *text)
{
	return (int)strtol(text, NULL, 10);
}

int main(int argc, char **argv)
{
	if (argc < 4 || inet_pton(AF_INET, argv[2], &address.sin_addr) != 1)
		errx(2, "usage: echoes serve|flood|visit IPV4-ADDRESS PORT [NUMBER...]");
	address.sin_port = htons(number(argv[3]));
	alarm(LIMIT_SECONDS);
	if (argc == 4)
		serve();
	else if (argc == 5)
		flood(number(argv[4]));
	else
		visit(number(argv[4]), number(argv[5]));
	return 0;
}
