/* Holds many TCP connections to an epoll echo server of its own, and tells what they cost. */
#include <dirent.h>
#include <err.h>
#include <sched.h>
#include <sidelane/rsocket.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "support.h"

#define COUNT_MAX 100000
/* How many connections are opened together, and how many messages are in flight. */
#define FEW 4
#define WAIT_LIMIT_MS 20000
#define LANE_LIMIT_US 3e6
#define WARM_UP_US 2e4

static struct sockaddr_in address;
static pid_t server;
static int set;
static int fds[COUNT_MAX];
static size_t count;

/* Left to the scheduler, the two ends share a core in some runs and not in others. */
static void pin(int place)
{
	cpu_set_t cpus;

	if (sched_getaffinity(0, sizeof(cpus), &cpus))
		err(1, "sched_getaffinity");
	for (size_t cpu = 0; cpu < CPU_SETSIZE; cpu++) {
		if (!CPU_ISSET(cpu, &cpus) || place--)
			continue;
		CPU_ZERO(&cpus);
		CPU_SET(cpu, &cpus);
		if (sched_setaffinity(0, sizeof(cpus), &cpus))
			err(1, "sched_setaffinity");
		return;
	}
}

static void create_set(void)
{
	set = epoll_create1(0);
	if (set < 0)
		err(1, "epoll_create1");
}

static void echo(int fd)
{
	char message[MESSAGE_SIZE];
	ssize_t size = recv(fd, message, sizeof(message), 0);

	if (size <= 0 || send(fd, message, (size_t)size, 0) != size)
		err(1, "the server lost a connection");
}

static void serve(int ready)
{
	int listener = tcp_listen(address);

	if (write(ready, "", 1) != 1)
		err(1, "write");
	serve_with_epoll(listener, echo);
}

static void start_server(void)
{
	int ready[2];
	char byte;

	if (pipe(ready))
		err(1, "pipe");
	server = fork();
	if (server < 0)
		err(1, "fork");
	if (!server) {
		prctl(PR_SET_PDEATHSIG, SIGKILL);
		pin(0);
		serve(ready[1]);
	}
	close(ready[1]);
	if (read(ready[0], &byte, 1) != 1)
		errx(1, "the server did not start");
	close(ready[0]);
}

static void send_request(int fd)
{
	char request[MESSAGE_SIZE] = { 0 };

	memcpy(request, &fd, sizeof(fd));
	if (send(fd, request, sizeof(request), 0) != MESSAGE_SIZE)
		err(1, "send");
}

static void receive_reply(int fd)
{
	char reply[MESSAGE_SIZE];

	if (recv(fd, reply, sizeof(reply), MSG_WAITALL) != MESSAGE_SIZE)
		err(1, "recv");
	if (memcmp(reply, &fd, sizeof(fd)) != 0)
		errx(1, "the reply differs from the request");
}

/* One round trip on each of the few connections from `first` on. */
static void exchange(size_t first)
{
	struct epoll_event events[FEW];

	for (size_t i = first; i < first + FEW; i++)
		send_request(fds[i]);
	for (int left = FEW; left > 0;) {
		int found = epoll_wait(set, events, FEW, WAIT_LIMIT_MS);

		if (found <= 0)
			errx(1, "no reply came, with %zu connections", count);
		for (int i = 0; i < found; i++)
			receive_reply(events[i].data.fd);
		left -= found;
	}
}

/* Without the shim the option is unknown, and the zeros stand for TCP. */
static struct sidelane_lane lane_of(int fd)
{
	struct sidelane_lane lane = { 0 };
	socklen_t size = sizeof(lane);

	getsockopt(fd, SOL_RDMA, SIDELANE_LANE, &lane, &size);
	return lane;
}

static size_t count_carried(size_t first, enum sidelane_carrier carrier)
{
	size_t carried = 0;

	for (size_t i = first; i < count; i++)
		carried += lane_of(fds[i]).carrier == carrier;
	return carried;
}

static void open_few(void)
{
	for (size_t i = 0; i < FEW; i++) {
		int fd = tcp_connect(address);

		watch_input(set, fd);
		fds[count++] = fd;
	}
	exchange(count - FEW);
}

/* Returns whether any of the latest few got a lane. */
static bool await_lanes(void)
{
	double deadline = now_us() + LANE_LIMIT_US;

	while (count_carried(count - FEW, SIDELANE_TCP) && now_us() < deadline) {
		usleep(200);
		exchange(count - FEW);
	}
	return count_carried(count - FEW, SIDELANE_TCP) < FEW;
}

static size_t count_fds(pid_t pid)
{
	const struct dirent *entry;
	size_t total = 0;
	char path[64];
	DIR *directory;

	snprintf(path, sizeof(path), "/proc/%d/fd", pid);
	directory = opendir(path);
	if (!directory)
		err(1, "%s", path);
	while ((entry = readdir(directory)))
		total += entry->d_name[0] != '.';
	closedir(directory);
	return total;
}

/* The figure in /proc/PID/status lags, and this one is counted on the spot. */
static size_t anonymous_kib(pid_t pid)
{
	static const char label[] = "Anonymous:";
	size_t kib = 0;
	char text[256];
	FILE *file;

	snprintf(text, sizeof(text), "/proc/%d/smaps_rollup", pid);
	file = fopen(text, "r");
	if (!file)
		err(1, "%s", text);
	while (fgets(text, sizeof(text), file))
		if (strncmp(text, label, strlen(label)) == 0)
			kib = strtoul(text + strlen(label), NULL, 10);
	fclose(file);
	return kib;
}

static void print_state(void)
{
	const char *reason = "none";
	struct sidelane_lane lane;

	for (size_t i = count; i-- > 0;) {
		lane = lane_of(fds[i]);
		if (lane.reason[0]) {
			reason = lane.reason;
			break;
		}
	}
	printf("connections=%zu rdma=%zu shm=%zu tcp=%zu reason=%s ", count,
	       count_carried(0, SIDELANE_RDMA), count_carried(0, SIDELANE_SHM),
	       count_carried(0, SIDELANE_TCP), reason);
	printf("client_fds=%zu server_fds=%zu client_kib=%zu server_kib=%zu\n", count_fds(getpid()),
	       count_fds(server), anonymous_kib(getpid()), anonymous_kib(server));
}

static void open_connections(size_t total)
{
	while (count < total)
		open_few();
	print_state();
}

static void open_lanes(size_t total)
{
	while (count < total) {
		open_few();
		if (!await_lanes())
			break;
	}
	print_state();
}

static uint64_t lane_bytes(size_t among)
{
	uint64_t total = 0;

	for (size_t i = 0; i < among; i++) {
		struct sidelane_lane lane = lane_of(fds[i]);

		total += lane.lane_sent + lane.lane_received;
	}
	return total;
}

/* Goes round the first `among` connections in whole laps, and returns the messages, both ways. */
static size_t go_round(size_t among, double duration)
{
	double deadline = now_us() + duration;
	size_t messages = 0;

	do {
		for (size_t first = 0; first < among; first += FEW)
			exchange(first);
		messages += 2 * among;
	} while (now_us() < deadline);
	return messages;
}

static void time_messages(size_t among, size_t milliseconds)
{
	uint64_t before;
	size_t messages;
	double start;
	double span;

	if (!count)
		errx(2, "no connection is open");
	go_round(among, WARM_UP_US);
	before = lane_bytes(among);
	start = now_us();
	messages = go_round(among, (double)milliseconds * 1e3);
	span = now_us() - start;
	printf("us=%.4f messages=%zu lane_share=%.3f ", span / (double)messages, messages,
	       (double)(lane_bytes(among) - before) / (double)(messages * MESSAGE_SIZE));
	print_state();
}

static void time_few(size_t milliseconds)
{
	time_messages(FEW, milliseconds);
}

static void time_all(size_t milliseconds)
{
	time_messages(count, milliseconds);
}

int main(int argc, char **argv)
{
	static const struct command commands[] = {
		{ "open", open_connections }, { "lanes", open_lanes }, { "few", time_few },
		{ "all", time_all },	      { NULL, NULL },
	};

	if (argc != 3)
		errx(2, "usage: crowd IPV4-ADDRESS PORT\n"
			"It reads commands:\n"
			"  open COUNT    open connections in fours, up to that many\n"
			"  lanes COUNT   the same, awaiting their lanes, until four get none\n"
			"  few MS        time messages on the first four\n"
			"  all MS        time messages that go round all, four at a time");
	address = parse_address(argv[1], argv[2]);
	start_server();
	pin(1);
	create_set();
	obey(commands, COUNT_MAX);
	kill(server, SIGKILL);
	waitpid(server, NULL, 0);
	/* Closing the lanes in good order takes long and shows nothing. */
	_exit(0);
}
