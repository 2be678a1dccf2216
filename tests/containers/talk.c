/*
 * The two ends of a connection whose bytes are the same in every run, but for the server's name.
 *
 *   talk serve PORT NAME [keeping-syns|unsplit]
 *   talk ask|stream|inherit|pass ADDRESS PORT [FROM-PORT [SECONDS]]
 *   talk ask|stream on-fd FD
 *
 * The client goes on until it has a lane, or has given up, or the time is over. It then sends a
 * secret, and prints the server's name and what carries the connection: "shm", or the reason for
 * TCP. The server is killed as soon as it has answered, and the client expects an end of file.
 * An unsplit server fails if a question comes in pieces. The client also says on standard error if
 * TCP has carried more segments than it has made sends.
 *
 * With inherit, a child gets the lane and is killed with a question open, and its parent goes on.
 * With pass, the killed server's answer is left for cat to read.
 */
#include <arpa/inet.h>
#include <err.h>
#include <linux/tcp.h>
#include <poll.h>
#include <sidelane/rsocket.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define LIMIT_SECONDS 60
#define MESSAGE 32
#define BATCH 50

static const char question[MESSAGE] = "? is the same in each container";
static const char filler[MESSAGE] = "- and so is this, with no reply";
static const char secret[MESSAGE] = "! for the server's eyes only";

#define need(condition) ((condition) ? (void)0 : err(1, "%s", #condition))

static struct sockaddr_in address_of(const char *ip, const char *port)
{
	return (struct sockaddr_in){
		AF_INET, htons(strtol(port, NULL, 10)), { inet_addr(ip) }, { 0 }
	};
}

static void answer(int fd, const char *name, bool is_unsplit)
{
	char message[MESSAGE];

	while (recv(fd, message, MESSAGE, MSG_PEEK) > 0 && *message != *secret) {
		need(recv(fd, message, MESSAGE,
			  is_unsplit && *message != *filler ? 0 : MSG_WAITALL) == MESSAGE);
		need(!memcmp(message, *message == *filler ? filler : question, MESSAGE));
		need(*message == *filler || write(fd, message, MESSAGE) == MESSAGE);
	}
	need(recv(fd, message, MESSAGE, MSG_WAITALL) == MESSAGE && !strcmp(message, secret));
	need(write(fd, name, strlen(name)) > 0);
	raise(SIGKILL);
}

static void serve(const char *port, const char *name, const char *manner)
{
	bool keeps_syns = !strcmp(manner, "keeping-syns");
	struct sockaddr_in address = address_of("0.0.0.0", port);
	int listener = socket(AF_INET, SOCK_STREAM, 0);

	need(!bind(listener, (void *)&address, sizeof(address)) && !listen(listener, BATCH));
	need(!keeps_syns ||
	     !setsockopt(listener, IPPROTO_TCP, TCP_SAVE_SYN, &(int){ 1 }, sizeof(int)));
	for (;;) {
		int fd = accept(listener, NULL, NULL);
		char syn[128];
		socklen_t size = sizeof(syn);

		need(!keeps_syns ||
		     (!getsockopt(fd, IPPROTO_TCP, TCP_SAVED_SYN, syn, &size) && size));
		if (!fork())
			answer(fd, name, !strcmp(manner, "unsplit"));
		close(fd);
	}
}

static int call(struct sockaddr_in from, struct sockaddr_in to)
{
	int fd = socket(AF_INET, SOCK_STREAM, 0);

	need(!from.sin_port || !bind(fd, (void *)&from, sizeof(from)));
	need(!connect(fd, (void *)&to, sizeof(to)));
	return fd;
}

static void report_splits(int fd, uint64_t sends)
{
	struct tcp_info info;
	socklen_t size = sizeof(info);

	need(!getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &size));
	if (info.tcpi_data_segs_out - info.tcpi_total_retrans > sends)
		warnx("its sends were split");
}

static struct sidelane_lane talk(int fd, bool streams, time_t until)
{
	struct sidelane_lane lane;
	socklen_t size = sizeof(lane);
	uint64_t sends = 0;
	char reply[MESSAGE];

	do {
		for (int i = 0; i < BATCH; i++, sends++) {
			need(write(fd, streams ? filler : question, MESSAGE) == MESSAGE);
			need(streams || (recv(fd, reply, MESSAGE, MSG_WAITALL) == MESSAGE &&
					 !memcmp(reply, question, MESSAGE)));
		}
		need(!getsockopt(fd, SOL_RDMA, SIDELANE_LANE, &lane, &size));
	} while (!(lane.lane_sent && (streams || lane.lane_received)) && !lane.for_good &&
		 time(NULL) < until);
	report_splits(fd, sends - lane.lane_sent / MESSAGE);
	return lane;
}

static struct sidelane_lane outlive_child(int fd, time_t until)
{
	struct sidelane_lane lane;
	char reply[MESSAGE];
	int report[2];
	int status;

	need(!pipe(report));
	if (!fork()) {
		lane = talk(fd, false, until);
		need(write(report[1], &lane, sizeof(lane)) > 0 && write(fd, question, MESSAGE) > 0);
		raise(SIGKILL);
	}
	need(wait(&status) > 0 && WIFSIGNALED(status) && read(report[0], &lane, sizeof(lane)) > 0);
	need(recv(fd, reply, MESSAGE, MSG_WAITALL) == MESSAGE && !memcmp(reply, question, MESSAGE));
	return lane;
}

/* No socket of cat's may seem to have come from its own host. */
static void pass_to_cat(int fd, const struct sockaddr_in *server, const struct sidelane_lane *lane)
{
	struct sockaddr_in peer = *server;

	need(poll(&(struct pollfd){ fd, EPOLLRDHUP, 0 }, 1, -1) == 1 && !dup2(fd, STDIN_FILENO));
	getpeername(fd, (void *)&peer, &(socklen_t){ sizeof(peer) });
	need(peer.sin_addr.s_addr == server->sin_addr.s_addr);
	dprintf(STDOUT_FILENO, "%s ", lane->moves ? "shm" : lane->reason);
	execle("/bin/cat", "cat", NULL, (char *[]){ NULL });
	err(1, "cat");
}

int main(int argc, char **argv)
{
	struct sockaddr_in from = address_of("0.0.0.0", argc > 4 ? argv[4] : "0");
	struct sockaddr_in to;
	struct sidelane_lane lane;
	char name[MESSAGE] = "";
	time_t until;
	int fd;

	need(argc > 3);
	if (!strcmp(argv[1], "serve"))
		serve(argv[2], argv[3], argc > 4 ? argv[4] : "");
	alarm(LIMIT_SECONDS);
	to = address_of(argv[2], argv[3]);
	fd = strcmp(argv[2], "on-fd") ? call(from, to) : (int)strtol(argv[3], NULL, 10);
	until = time(NULL) + (argc > 5 ? strtol(argv[5], NULL, 10) : LIMIT_SECONDS / 2);
	lane = strcmp(argv[1], "inherit") ? talk(fd, !strcmp(argv[1], "stream"), until)
					  : outlive_child(fd, until);
	need(write(fd, secret, MESSAGE) == MESSAGE);
	if (!strcmp(argv[1], "pass"))
		pass_to_cat(fd, &to, &lane);
	need(read(fd, name, MESSAGE - 1) > 0);
	need(read(fd, &(char){ 0 }, 1) == 0);
	printf("%s %s\n", name, lane.moves ? "shm" : lane.reason);
	return 0;
}
