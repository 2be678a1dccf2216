/*
 * A third container that stands between the two ends of a connection.
 *
 *   stranger relay|scribble|stall SERVERS-DIRECTORY CLIENTS-DIRECTORY [KEY]
 *   stranger squat DIRECTORY CLIENTS-PORT
 *
 * It copies each entry of the server's directory to the client's. With relay it then passes on all
 * that the two say, and keeps their shared memory. With scribble it also spoils that memory. With
 * stall it answers nobody. It prints a line for each of these, and one if it finds talk.c's bytes.
 * The ends must have the smallest memory setting. With their key, it gets past the exchange.
 *
 * With squat it makes silent entries for the client's port before the server can, and calls at each
 * entry that the server makes as soon as it appears.
 */
#include "core/blake2s.h"
#include "peer/directory.h"
#include "peer/exchange.h"
#include "shm/layout.h"

#include <dirent.h>
#include <err.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/inotify.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#define LIMIT_SECONDS 60
#define PAGE 4096UL
#define TABLES (3 * PAGE)
#define HALF (TABLES + SLOTS_MIN * sizeof(struct slot) + CHUNKS_MIN * PAGE)
#define MEMORY_SIZE (PAGE + 2 * HALF)

static const char *mode;
static const char *key;
static uint8_t *memory;

static struct sockaddr_un path_of(const char *directory, const char *name)
{
	struct sockaddr_un path = { .sun_family = AF_UNIX };

	snprintf(path.sun_path, sizeof(path.sun_path), "%.60s/%.40s", directory, name);
	return path;
}

/* Makes the server's answer fit our own channel to the client, as docs/protocol.md gives it. */
static void confirm_anew(struct exchange_answer *answer, const uint8_t share[CURVE_SIZE],
			 int client)
{
	bool is_greater = memcmp(share, answer->share, CURVE_SIZE) > 0;
	uint8_t shares[2][CURVE_SIZE], secret[TOKEN_SIZE];
	uint64_t channel;

	if (getsockopt(client, SOL_SOCKET, SO_COOKIE, &channel, &(socklen_t){ sizeof(channel) }))
		err(1, "SO_COOKIE");
	memcpy(shares[is_greater], share, CURVE_SIZE);
	memcpy(shares[!is_greater], answer->share, CURVE_SIZE);
	blake2s(secret, TOKEN_SIZE, key, strlen(key), shares, sizeof(shares));
	blake2s(answer->confirmations[BY_KEY], TOKEN_SIZE, secret, TOKEN_SIZE, &channel,
		sizeof(channel));
}

/* Returns false at the end. The first message with two fds brings the memory. */
static bool pass_on(int from, int to)
{
	static uint8_t share[CURVE_SIZE];
	char bytes[256], control[CMSG_SPACE(2 * sizeof(int))];
	struct iovec part = { bytes, sizeof(bytes) };
	struct msghdr message = { NULL, 0, &part, 1, control, sizeof(control), 0 };
	ssize_t size = recvmsg(from, &message, 0);
	struct stat status;
	int fd;

	if (size <= 0)
		return false;
	if (size == sizeof(share))
		memcpy(share, bytes, sizeof(share));
	if (key && size == sizeof(struct exchange_answer))
		confirm_anew((void *)bytes, share, to);
	if (!memory && message.msg_controllen == sizeof(control) &&
	    CMSG_FIRSTHDR(&message)->cmsg_len == CMSG_LEN(2 * sizeof(int))) {
		memcpy(&fd, CMSG_DATA(CMSG_FIRSTHDR(&message)), sizeof(fd));
		if (fstat(fd, &status) || status.st_size != MEMORY_SIZE)
			errx(1, "the memory has another size");
		memory = mmap(NULL, MEMORY_SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
		puts("has the memory");
	}
	part.iov_len = size;
	return sendmsg(to, &message, MSG_NOSIGNAL) == size;
}

/* Each of these would make a peer that had proved itself reset the connection. */
static void scribble(void)
{
	for (int i = 0; i < 2 * (int)SLOTS_MIN; i++) {
		struct slot *slot = (struct slot *)(memory + PAGE + i % 2 * HALF + TABLES) + i / 2;

		slot->state |= SLOT_READY | SLOT_SWITCHED | SLOT_ASTRAY | SLOT_CONVINCED;
		slot->written = slot->consumed = UINT64_C(1) << 40;
	}
}

static void stand_between(int client, int server)
{
	struct pollfd ends[] = { { client, POLLIN, 0 }, { server, POLLIN, 0 } };
	bool scribbles = !strcmp(mode, "scribble");

	while (poll(ends, 2, scribbles ? 0 : 1) >= 0 &&
	       (!ends[0].revents || pass_on(client, server)) &&
	       (!ends[1].revents || pass_on(server, client))) {
		if (memory && scribbles)
			scribble();
		else if (memory && memmem(memory, MEMORY_SIZE, "is the same", 11))
			errx(1, "found the connection's bytes");
	}
}

static void pose_as(const char *name, char **directories)
{
	struct sockaddr_un servers = path_of(directories[0], name);
	struct sockaddr_un clients = path_of(directories[1], name);
	int listener = socket(AF_UNIX, SOCK_SEQPACKET, 0);
	int server = socket(AF_UNIX, SOCK_SEQPACKET, 0);
	int client;

	if (bind(listener, (void *)&clients, sizeof(clients)) || listen(listener, 1) || fork()) {
		close(listener);
		close(server);
		return;
	}
	client = accept(listener, NULL, NULL);
	unlink(clients.sun_path);
	if (connect(server, (void *)&servers, sizeof(servers)))
		exit(0);
	puts("has met both");
	if (!strcmp(mode, "stall"))
		pause();
	stand_between(client, server);
	exit(0);
}

static void take_name(const char *directory, unsigned long long number)
{
	int listener = socket(AF_UNIX, SOCK_SEQPACKET, 0);
	struct sockaddr_un path;
	char name[32];

	snprintf(name, sizeof(name), "sidelane3-%llx", number);
	path = path_of(directory, name);
	if (bind(listener, (void *)&path, sizeof(path)) || listen(listener, SOMAXCONN))
		err(1, "%s", path.sun_path);
}

/* The second call's bytes pass for a share, made with a wrong timestamp. */
static void call_first(struct sockaddr_un path)
{
	static const uint8_t share[CURVE_SIZE] = { 9 };

	for (int speaks = 0; speaks < 2; speaks++) {
		int caller = socket(AF_UNIX, SOCK_SEQPACKET, 0);

		if (connect(caller, (void *)&path, sizeof(path)))
			close(caller);
		else if (speaks)
			send(caller, share, sizeof(share), MSG_NOSIGNAL);
	}
}

static void squat(const char *directory, unsigned long port)
{
	union {
		struct inotify_event first;
		char bytes[PAGE];
	} events;
	int watch = inotify_init();

	alarm(LIMIT_SECONDS);
	take_name(directory, port);
	for (unsigned long long low = 0; low < 3; low++)
		take_name(directory, ENTRY_HAS_STAMP | low << ENTRY_STAMP_SHIFT | port);
	if (inotify_add_watch(watch, directory, IN_CREATE) < 0)
		err(1, "%s", directory);
	puts("has the names");
	for (ssize_t size; (size = read(watch, &events, sizeof(events))) > 0;) {
		for (char *at = events.bytes; at < events.bytes + size;) {
			const struct inotify_event *event = (void *)at;

			call_first(path_of(directory, event->name));
			at += sizeof(*event) + event->len;
		}
	}
}

int main(int argc, char **argv)
{
	if (argc < 4)
		errx(2, "usage: stranger MODE DIRECTORY DIRECTORY|PORT [KEY]");
	mode = argv[1];
	key = argv[4];
	setlinebuf(stdout);
	umask(0);
	if (!strcmp(mode, "squat")) {
		squat(argv[2], strtoul(argv[3], NULL, 10));
		return 1;
	}
	for (int turn = 0; turn < LIMIT_SECONDS * 1000; turn++) {
		DIR *directory = opendir(argv[2]);

		for (struct dirent *entry; (entry = readdir(directory));)
			if (entry->d_type == DT_SOCK)
				pose_as(entry->d_name, argv + 2);
		closedir(directory);
		usleep(1000);
	}
	return 0;
}
