/* Measures what a program pays for sockets that do nothing: in a wait, an exit and a fork. */
#include <err.h>
#include <errno.h>
#include <poll.h>
#include <sidelane/rsocket.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "support.h"

#define NUMBER_MAX 10000
#define LANE_LIMIT_US 3e6
#define FORKS 200

static struct sockaddr_in address = { .sin_family = AF_INET };
static struct sockaddr *const name = (struct sockaddr *)&address;

static int open_listener(void)
{
	int listener = socket(AF_INET, SOCK_STREAM, 0);
	socklen_t size = sizeof(address);

	address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
	address.sin_port = 0;
	if (bind(listener, name, size) || listen(listener, 128) ||
	    getsockname(listener, name, &size))
		err(1, "listen");
	return listener;
}

/* Returns -1 without the shim. */
static int carrier_of(int fd)
{
	struct sidelane_lane lane;
	socklen_t size = sizeof(lane);

	return getsockopt(fd, SOL_RDMA, SIDELANE_LANE, &lane, &size) ? -1 : (int)lane.carrier;
}

/* Under the shim, it keeps the connection busy until that is on a lane. */
static void open_pair(int fds[2])
{
	double deadline = now_us() + LANE_LIMIT_US;
	int listener = open_listener();
	char byte = 0;

	fds[0] = socket(AF_INET, SOCK_STREAM, 0);
	if (connect(fds[0], name, sizeof(address)))
		err(1, "connect");
	fds[1] = accept(listener, NULL, NULL);
	close(listener);
	do {
		for (int i = 0; i < 2; i++)
			if (write(fds[i], &byte, 1) != 1 || read(fds[!i], &byte, 1) != 1)
				err(1, "cannot pass a byte");
		if (now_us() > deadline)
			errx(1, "the connection got no lane");
	} while (carrier_of(fds[0]) == SIDELANE_TCP || carrier_of(fds[1]) == SIDELANE_TCP);
}

static double cpu_us(void)
{
	struct timespec used;

	clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &used);
	return (double)used.tv_sec * 1e6 + (double)used.tv_nsec / 1e3;
}

/* Waits for that long in each of poll, select, epoll_wait and recv. */
static void wait_idly(size_t milliseconds)
{
	struct timeval span = { (time_t)milliseconds / 1000, (long)milliseconds % 1000 * 1000 };
	struct epoll_event event = { .events = EPOLLIN };
	int set = epoll_create1(0);
	fd_set readable;
	double before;
	int fds[2];
	char byte;

	open_pair(fds);
	FD_ZERO(&readable);
	FD_SET(fds[0], &readable);
	if (epoll_ctl(set, EPOLL_CTL_ADD, fds[0], &event) ||
	    setsockopt(fds[0], SOL_SOCKET, SO_RCVTIMEO, &span, sizeof(span)))
		err(1, "cannot prepare the waits");
	before = cpu_us();
	if (poll(&(struct pollfd){ fds[0], POLLIN, 0 }, 1, (int)milliseconds) ||
	    select(fds[0] + 1, &readable, NULL, NULL, &span) ||
	    epoll_wait(set, &event, 1, (int)milliseconds) || recv(fds[0], &byte, 1, 0) != -1 ||
	    errno != EAGAIN)
		errx(1, "a wait did not time out");
	printf("us=%.1f on_lane=%d\n", cpu_us() - before, carrier_of(fds[0]) == SIDELANE_SHM);
	close(set);
	close(fds[0]);
	close(fds[1]);
}

struct exit_report {
	double began_us;
	bool on_lane;
};

/* Nobody accepts, so a few connects complete and the rest stay pending. */
static void connect_and_exit(size_t count, struct exit_report *report)
{
	int fds[2];

	open_pair(fds);
	open_listener();
	for (size_t i = 0; i < count; i++)
		if (connect(socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0), name,
			    sizeof(address)) &&
		    errno != EINPROGRESS)
			err(1, "connect");
	*report = (struct exit_report){ now_us(), carrier_of(fds[0]) == SIDELANE_SHM };
	exit(0);
}

static void time_exit(size_t connects)
{
	struct exit_report *report = mmap(NULL, sizeof(*report), PROT_READ | PROT_WRITE,
					  MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	pid_t child = report == MAP_FAILED ? -1 : fork();
	int status;

	if (child < 0)
		err(1, "cannot start a child");
	if (!child)
		connect_and_exit(connects, report);
	if (waitpid(child, &status, 0) != child || status)
		errx(1, "the child failed");
	printf("us=%.1f on_lane=%d\n", now_us() - report->began_us, report->on_lane);
	munmap(report, sizeof(*report));
}

static double cpu_us_with_children(void)
{
	struct rusage used;

	getrusage(RUSAGE_CHILDREN, &used);
	return cpu_us() + (double)(used.ru_utime.tv_sec + used.ru_stime.tv_sec) * 1e6 +
	       (double)(used.ru_utime.tv_usec + used.ru_stime.tv_usec);
}

static double cpu_us_of_a_fork(void)
{
	double before = cpu_us_with_children();

	for (int i = 0; i < FORKS; i++) {
		pid_t child = fork();
		int status;

		if (!child)
			_exit(0);
		if (child < 0 || waitpid(child, &status, 0) != child || status)
			errx(1, "a child failed");
	}
	return (cpu_us_with_children() - before) / FORKS;
}

/* The sockets are both ends of connections that never carry a byte. */
static void time_forks(size_t sockets)
{
	static int fds[NUMBER_MAX];
	int listener = open_listener();
	size_t followed = 0;
	double open_us;

	for (size_t i = 0; i < sockets; i++) {
		fds[i] = i % 2 ? accept(listener, NULL, NULL) : socket(AF_INET, SOCK_STREAM, 0);
		if (fds[i] < 0 || (i % 2 == 0 && connect(fds[i], name, sizeof(address))))
			err(1, "cannot open socket %zu", i);
	}
	open_us = cpu_us_of_a_fork();
	for (size_t i = 0; i < sockets; i++) {
		followed += carrier_of(fds[i]) >= 0;
		close(fds[i]);
	}
	close(listener);
	printf("open_us=%.1f closed_us=%.1f followed=%zu\n", open_us, cpu_us_of_a_fork(), followed);
}

int main(int argc, char **argv)
{
	static const struct command commands[] = {
		{ "wait", wait_idly },
		{ "exit", time_exit },
		{ "fork", time_forks },
		{ NULL, NULL },
	};

	(void)argv;
	if (argc != 1)
		errx(2,
		     "usage: at-rest\n"
		     "It reads commands:\n"
		     "  wait MS      the CPU time of four idle waits, each that long\n"
		     "  exit COUNT   the time that an exit takes with that many connects pending\n"
		     "  fork COUNT   the CPU time of a fork with that many idle sockets, and after closing them");
	obey(commands, NUMBER_MAX);
	return 0;
}
