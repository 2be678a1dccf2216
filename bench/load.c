/* Puts an ordinary load on a server, and prints the CPU time of both and the time of a reply. */
#include <err.h>
#include <limits.h>
#include <sidelane/rsocket.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <sys/timerfd.h>
#include <time.h>
#include <unistd.h>

#include "support.h"

#define SPAN_US 1e6
/* A run lasts for a second, or until it has enough replies for a 99th percentile. */
#define REPLIES_MIN 300U
#define REPLIES_MAX (1U << 20)
#define WARM_UP_TRIPS 300
#define WARM_UP_PAUSE_US 100
#define DOWNLOADS 100
#define CROWD_TRIPS 20
#define CROWD_MAX 30000
#define CROWD_COUNTED_AT_US 2e6
#define BATCH 256

/* Redis answers this with 64 bytes too. */
static const char request[MESSAGE_SIZE + 1] =
	"ECHO 012345678901234567890123456789012345678901234567890123456\r\n";

static struct sockaddr_in address;
static clockid_t server_clock;
static double waits[REPLIES_MAX];
static size_t replies;
static double began_us;
static double began_cpu_us;

static double cpu_us(void)
{
	return read_us(CLOCK_PROCESS_CPUTIME_ID) + read_us(server_clock);
}

static void begin(void)
{
	replies = 0;
	began_cpu_us = cpu_us();
	began_us = now_us();
}

static bool goes_on(void)
{
	return replies < REPLIES_MIN || (replies < REPLIES_MAX && now_us() - began_us < SPAN_US);
}

static void report(void)
{
	double span = now_us() - began_us;
	double cpu = cpu_us() - began_cpu_us;
	double middle = median(waits, replies);

	printf("requests=%zu rate=%f cpu=%f p50=%f p99=%f slowest=%f\n", replies,
	       (double)replies * 1e6 / span, cpu / (double)replies, middle,
	       waits[replies * 99 / 100], waits[replies - 1]);
}

/* Returns the time of sending. */
static double ask(int fd)
{
	double now = now_us();

	if (write(fd, request, MESSAGE_SIZE) != MESSAGE_SIZE)
		err(1, "write");
	return now;
}

static void take_reply(int fd, double asked_at)
{
	char reply[MESSAGE_SIZE];

	if (read(fd, reply, sizeof(reply)) != MESSAGE_SIZE ||
	    memcmp(reply + strlen("ECHO "), request + strlen("ECHO "),
		   MESSAGE_SIZE - strlen("ECHO ")) != 0)
		errx(1, "the reply differs from the request");
	waits[replies++] = now_us() - asked_at;
}

/* The pauses give a lane the time to come up. */
static int connect_and_warm_up(void)
{
	int fd = tcp_connect(address);

	for (int i = 0; i < WARM_UP_TRIPS; i++) {
		take_reply(fd, ask(fd));
		usleep(WARM_UP_PAUSE_US);
	}
	return fd;
}

static int start_timer(size_t rate)
{
	struct timespec interval = { .tv_nsec = 999999999 / (long)rate };
	int timer = timerfd_create(CLOCK_MONOTONIC, 0);

	if (timerfd_settime(timer, 0, &(struct itimerspec){ interval, interval }, NULL))
		err(1, "timerfd");
	return timer;
}

/* One request is out at a time. With a rate of 0, each follows the last reply at once. */
static void run_paced(size_t rate)
{
	int fd = connect_and_warm_up();
	int set = epoll_create1(0);
	uint64_t due = rate ? 0 : UINT64_MAX;
	double asked_at = 0;

	watch_input(set, fd);
	if (rate)
		watch_input(set, start_timer(rate));
	for (begin(); asked_at > 0 || goes_on();) {
		struct epoll_event events[2];
		uint64_t ticks;

		if (due && asked_at <= 0) {
			due--;
			asked_at = ask(fd);
		}
		for (int i = epoll_wait(set, events, 2, -1); i-- > 0;) {
			if (events[i].data.fd == fd) {
				take_reply(fd, asked_at);
				asked_at = 0;
			} else if (read(events[i].data.fd, &ticks, sizeof(ticks)) > 0) {
				due += ticks;
			}
		}
	}
	report();
}

static void run_with_pauses(size_t pause_us)
{
	int fd = connect_and_warm_up();

	for (begin(); goes_on(); usleep((useconds_t)pause_us))
		take_reply(fd, ask(fd));
	report();
}

static void run_downloads(void)
{
	static char piece[DOWNLOAD_PIECE];

	for (begin(); replies < DOWNLOADS;) {
		double start = now_us();
		int fd = tcp_connect(address);
		ssize_t got = write(fd, &(char){ DOWNLOAD_REQUEST }, 1);
		size_t total = 0;

		while (got > 0 && (got = read(fd, piece, sizeof(piece))) > 0)
			total += (size_t)got;
		if (got || total != DOWNLOAD_SIZE)
			errx(1, "a download ended after %zu bytes", total);
		close(fd);
		waits[replies++] = now_us() - start;
	}
	report();
}

static void print_lanes(const int *fds, size_t count)
{
	size_t lanes = 0;

	for (size_t i = 0; i < count; i++) {
		struct sidelane_lane lane;
		socklen_t size = sizeof(lane);

		lanes += !getsockopt(fds[i], SOL_RDMA, SIDELANE_LANE, &lane, &size) &&
			 lane.carrier == SIDELANE_SHM;
	}
	printf("lanes=%zu ", lanes);
}

/* Every connection has a request out, until it has made its round trips. */
static void run_crowd(size_t count)
{
	static double asked_at[2 * CROWD_MAX];
	static int trips[2 * CROWD_MAX];
	static int fds[CROWD_MAX];
	int set = epoll_create1(0);
	bool has_counted = false;

	for (size_t i = 0; i < count; i++)
		watch_input(set, fds[i] = tcp_connect(address));
	begin();
	for (size_t i = 0; i < count; i++)
		asked_at[fds[i]] = ask(fds[i]);
	while (replies < count * CROWD_TRIPS) {
		struct epoll_event events[BATCH];
		int ready = epoll_wait(set, events, BATCH, -1);

		for (int i = 0; i < ready; i++) {
			int fd = events[i].data.fd;

			take_reply(fd, asked_at[fd]);
			if (++trips[fd] < CROWD_TRIPS)
				asked_at[fd] = ask(fd);
		}
		if (!has_counted && (replies == count * CROWD_TRIPS ||
				     now_us() - began_us >= CROWD_COUNTED_AT_US)) {
			print_lanes(fds, count);
			has_counted = true;
		}
	}
	report();
}

int main(int argc, char **argv)
{
	const char *kind = argc >= 5 ? argv[4] : "";

	if (argc >= 5) {
		address = parse_address(argv[1], argv[2]);
		if (clock_getcpuclockid((pid_t)parse_number(argv[3], INT_MAX), &server_clock))
			errx(2, "there is no process %s", argv[3]);
	}
	/* The default slack would add 50 us to each pause. */
	prctl(PR_SET_TIMERSLACK, 1000);
	if (argc == 6 && !strcmp(kind, "paced"))
		run_paced(parse_number(argv[5], 1000000));
	else if (argc == 5 && !strcmp(kind, "saturated"))
		run_paced(0);
	else if (argc == 6 && !strcmp(kind, "pauses"))
		run_with_pauses(parse_number(argv[5], 100000));
	else if (argc == 5 && !strcmp(kind, "downloads"))
		run_downloads();
	else if (argc == 6 && !strcmp(kind, "crowd"))
		run_crowd(parse_number(argv[5], CROWD_MAX));
	else
		errx(2,
		     "usage: load IPV4-ADDRESS PORT SERVER-PID LOAD\n"
		     "LOAD is 'paced PER-SECOND', 'saturated', 'pauses MICROSECONDS', 'downloads' "
		     "or 'crowd CONNECTIONS'.\nTimes are printed in microseconds.");
	return 0;
}
