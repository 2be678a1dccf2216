/* Processes of this host that mean harm, played by hand from docs/protocol.md. */
#include "lanes/loaded.h"
#include "scenarios/peers.h"

#include "core/blake2s.h"
#include "peer/greeting.h"

#include <glob.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/un.h>

#define OTHER_USER 65533
#define PAGE 4096UL
#define SECRET "for the real peer only"
#define KEY "the key that both ends have"
/* The head, and two halves with the fewest slots and chunks. */
#define SMALLEST_SIZE (PAGE + 2 * (3 * PAGE + SLOTS_MIN * sizeof(struct slot) + CHUNKS_MIN * PAGE))

static const char *our_key;

void key_tag(uint8_t tag[TOKEN_SIZE], const void *subject, size_t size)
{
	blake2s(tag, TOKEN_SIZE, our_key, our_key ? strlen(our_key) : 0, subject, size);
}

/* Dials or listens at the name of a connection, in place of its server. */
static int open_name(int client, bool listens)
{
	struct sockaddr_un name = { .sun_family = AF_UNIX };
	socklen_t size = sizeof(name.sun_family) + 1 +
			 snprintf(name.sun_path + 1, sizeof(name.sun_path) - 1,
				  "sidelane3 127.0.0.1:%d 127.0.0.1:%d", ntohs(port_of(client)),
				  ntohs(peer_of(client).in.sin_port));
	int fd = socket(AF_UNIX, SOCK_SEQPACKET, 0);

	if (listens)
		assert_ok(bind(fd, (struct sockaddr *)&name, size) || listen(fd, 1));
	else
		assert_eventually(!connect(fd, (struct sockaddr *)&name, size));
	return fd;
}

static void greet(int fd, enum greeting_type type, uid_t from, const int fds[2])
{
	struct greeting greeting = { type, GREETING_ACCEPTED, 1,    1, { SLOTS_MIN, CHUNKS_MIN },
				     from, geteuid(),	      { 0 } };
	union {
		struct cmsghdr header;
		char space[CMSG_SPACE(2 * sizeof(int))];
	} control = { .header = { CMSG_LEN(2 * sizeof(int)), SOL_SOCKET, SCM_RIGHTS } };
	struct iovec part = { &greeting, sizeof(greeting) };
	struct msghdr message = { .msg_iov = &part,
				  .msg_iovlen = 1,
				  .msg_control = &control,
				  .msg_controllen = fds ? sizeof(control) : 0 };

	greeting_make_tag(&greeting, greeting.tag);
	if (fds)
		memcpy(control.space + CMSG_LEN(0), fds, 2 * sizeof(int));
	ck_assert_int_eq(sendmsg(fd, &message, 0), sizeof(greeting));
}

static enum greeting_type hear(int fd)
{
	struct greeting greeting;

	ck_assert_int_eq(recv(fd, &greeting, sizeof(greeting), 0), sizeof(greeting));
	return greeting.type;
}

/* Has the client dial us, and takes its hello. */
static int take_hello(int client)
{
	int listener = open_name(client, true);
	int fd;

	ask_for(client, api.lanes);
	fd = accept(listener, NULL, NULL);
	assert_ok(close(listener));
	ck_assert_int_eq(hear(fd), GREETING_HELLO);
	return fd;
}

struct area {
	uint8_t *start;
	size_t size;
};

/* A mapping of our own, of the first memory that this process shares with a peer. */
static struct area find_area(void)
{
	FILE *maps = fopen("/proc/self/maps", "re");
	unsigned long start = 0, end = 0;
	char line[512], *rest;

	while (!start && fgets(line, sizeof(line), maps)) {
		if (!strstr(line, "memfd:sidelane ("))
			continue;
		start = strtoul(line, &rest, 16);
		end = strtoul(rest + 1, NULL, 16);
	}
	fclose(maps);
	if (!start)
		return (struct area){ NULL, 0 };
	return (struct area){ mremap((void *)start, 0, end - start, MREMAP_MAYMOVE), end - start };
}

enum flaw {
	NO_FLAW,
	UNSEALED,
	TOO_SMALL,
	A_PIPE,
	BELL_IS_A_PIPE,
	FLAWS
};

static void welcome(int fd, enum flaw flaw)
{
	int memory = memfd_create("sidelane", MFD_ALLOW_SEALING);
	int ends[2], bells[2];

	assert_ok(ftruncate(memory, SMALLEST_SIZE - (flaw == TOO_SMALL ? PAGE : 0)));
	if (flaw != UNSEALED)
		assert_ok(fcntl(memory, F_ADD_SEALS, F_SEAL_SHRINK));
	assert_ok(pipe(ends) || socketpair(AF_UNIX, SOCK_STREAM, 0, bells));
	greet(fd, GREETING_WELCOME, geteuid(),
	      (int[]){ flaw == A_PIPE ? ends[0] : memory,
		       flaw == BELL_IS_A_PIPE ? ends[1] : bells[1] });
}

static void assert_refused_and_whole(int client, int listener)
{
	assert_eventually(lane_of(client).refused == 1);
	ck_assert_ptr_null(find_area().start);
	ck_assert_int_eq(lane_of(client).tcp_sent, 0);
	talk_on_lane((struct pair){ client, accept_from(listener) });
}

TEST_LOOP(memory_that_could_fault_is_refused_and_counted, FLAWS)
{
	int listener = new_listener();
	int client = connect_to(name_of(listener));

	hold_clock();
	welcome(take_hello(client), _i);
	if (_i == NO_FLAW)
		assert_eventually(count_fds("memfd:sidelane (") == 1 && find_area().start);
	else
		assert_refused_and_whole(client, listener);
}

TEST_LOOP(only_a_process_with_the_key_becomes_a_peer, 3)
{
	const char *const keys[] = { NULL, "a key that is not theirs", KEY };
	int listener, client, fd;
	char path[64];

	if (!getenv("SIDELANE_KEY_FILE")) {
		fd = memfd_create("key", 0);
		ck_assert_int_eq(write(fd, KEY "\n", sizeof(KEY)), sizeof(KEY));
		snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);
		rerun_with("SIDELANE_KEY_FILE", path);
		return;
	}
	listener = new_listener();
	client = connect_to(name_of(listener));
	our_key = keys[_i];
	hold_clock();
	ask_for(client, api.lanes);
	fd = open_name(client, false);
	greet(fd, GREETING_HELLO, geteuid(), NULL);
	ck_assert_int_eq(hear(fd), _i == 2 ? GREETING_WELCOME : GREETING_WRONG_KEY);
	if (_i == 2)
		return;
	await_tcp(client, "key");
	assert_refused_and_whole(client, listener);
}

static int become(uid_t user)
{
	return setgid(user) || setuid(user);
}

/* With made_by_root, the socket's owner is not the user that serves it. */
static pid_t serve_as(uid_t user, int listener, int cue, bool made_by_root)
{
	pid_t child = fork();
	int fd;

	if (child)
		return child;
	assert_ok(!made_by_root && become(user));
	fd = accept_from(listener);
	assert_ok(made_by_root && become(user));
	await_cue(cue);
	move_end(fd);
	_exit(echo_to_end(fd));
}

/* Only root can be several users. */
TEST_LOOP(two_users_get_a_lane_and_a_third_is_refused, 2)
{
	int listener = new_listener();
	bool root = geteuid() == 0;
	pid_t server, stranger;
	int cue[2], client;

	hold_clock();
	assert_ok(socketpair(AF_UNIX, SOCK_STREAM, 0, cue));
	server = serve_as(root ? OTHER_USER : geteuid(), listener, cue[0], _i);
	assert_ok(root && seteuid(NOBODY));
	client = connect_to(name_of(listener));
	ask_for(client, api.lanes);
	if (root && !_i) {
		stranger = fork();
		if (!stranger)
			_exit(seteuid(0) || become(OTHER_USER - 1) ||
			      receive_byte(open_name(client, false)) > 0);
		ck_assert_int_eq(reap(stranger), 0);
		ck_assert_int_eq(lane_of(client).refused, 1);
	}
	give_cue(cue[1]);
	move_end(client);
	send_text(client, "between users");
	expect_text(client, "between users");
	assert_on_lane(client, 26);
	assert_ok(shutdown(client, SHUT_WR));
	ck_assert_int_eq(reap(server), 0);
}

static uint8_t *half_of(struct area area, bool second)
{
	return area.start + PAGE + second * (area.size - PAGE) / 2;
}

static struct slot *slots_of(struct area area, bool second)
{
	size_t more_offers = sizeof(uint64_t) * OFFERS * OFFER_GROWTH * (1 + OFFER_GROWTH);
	size_t half = (area.size - PAGE) / 2 - more_offers;

	/* The default memory setting gives as many bytes of chunks as twice those of slots. */
	ck_assert_uint_gt(half, 3UL * SLOTS_MAX * sizeof(struct slot));
	return (struct slot *)(half_of(area, second) + half) - 3UL * SLOTS_MAX;
}

static _Atomic uint64_t *find_offer(struct area area, bool *second)
{
	for (size_t i = 0; i < 2UL * OFFERS; i++) {
		_Atomic uint64_t *offer =
			(_Atomic uint64_t *)half_of(area, i / OFFERS) + i % OFFERS;

		*second = i / OFFERS;
		if (*offer)
			return offer;
	}
	return NULL;
}

/*
 * It is a peer by an honest connection, and then answers the offer of one that it has not proved.
 */
static int claim_next_connection(int listener, int cue, bool spoils)
{
	int honest = accept_from(listener);
	_Atomic uint64_t *offer;
	struct slot *slots;
	struct area area;
	in_port_t port;
	bool second;
	int plain;

	move_end(honest);
	area = find_area();
	plain = (int)plain_call(SYS_accept, listener, 0, 0);
	port = peer_of(plain).in.sin_port;
	give_cue(cue);
	assert_eventually((offer = find_offer(area, &second)));
	slots = slots_of(area, !second);
	slots[1].name = slots[0].name;
	memcpy(slots[1].name.ports[0], &port, sizeof(port));
	slots[1].partner = *offer;
	slots[1].state = SLOT_READY | (spoils ? SLOT_ASTRAY : 0);
	*offer += 2;
	assert_eventually(slots[1].partner & 0xffff);
	give_cue(cue);
	plain_expect(plain, SECRET);
	await_cue(cue);
	return slots_of(area, second)[1].written > SEALED;
}

TEST_LOOP(a_peer_can_neither_read_nor_reset_a_connection_that_it_has_not_proved_to_hold,
	  geteuid() ? 0 : 2)
{
	int listener = new_listener();
	int cue[2], honest, target;
	pid_t child;

	hold_clock();
	assert_ok(socketpair(AF_UNIX, SOCK_STREAM, 0, cue));
	child = fork();
	if (!child)
		_exit(become(OTHER_USER) || claim_next_connection(listener, cue[0], _i));
	honest = connect_to(name_of(listener));
	move_end(honest);
	target = connect_to(name_of(listener));
	await_cue(cue[1]);
	ask_for(target, api.lanes);
	assert_eventually(lane_of(target).changing && (events_now(cue[1]) & POLLIN));
	send_text(target, SECRET);
	assert_as_time_passes(100, !lane_of(target).changing);
	await_tcp(target, "proof");
	ck_assert_int_eq(lane_of(target).moves, 0);
	give_cue(cue[1]);
	ck_assert_int_eq(reap(child), 0);
}

/* Mostly small changes to words that are in use, since any other just resets the connection. */
static void scribble(struct area area, unsigned int *seed)
{
	bool second = rand_r(seed) % 2;
	uint8_t *slot = (uint8_t *)&slots_of(area, second)[rand_r(seed) % 4];
	uint8_t *tables = half_of(area, second);
	volatile uint8_t *byte = slot + rand_r(seed) % offsetof(struct slot, bytes);

	if (rand_r(seed) % 2)
		byte = slot + rand_r(seed) % 3 * (size_t)CACHE_LINE +
		       rand_r(seed) % 10 * sizeof(uint32_t);
	else if (rand_r(seed) % 2)
		byte = tables + rand_r(seed) % ((uint8_t *)slots_of(area, second) - tables);
	*byte ^= 1 << rand_r(seed) % 8;
}

TEST(garbage_in_shared_memory_harms_only_the_connections_to_that_peer)
{
	static char buffer[1 << 16];
	int own_listener = new_listener();
	struct pair pair = pair_up(new_socket(AF_INET, SOCK_STREAM), own_listener);
	struct area area = find_area();
	unsigned int seed = 1, ended = 0;
	int listener = new_listener();
	int other = connect_to(name_of(listener));
	pid_t child = fork();

	if (!child) {
		other = accept_from(listener);
		move_end(other);
		_exit(echo_to_end(other));
	}
	move_end(other);
	for (int second = 0; second < 2; second++)
		((struct head *)area.start)[second].offer_tables = UINT32_MAX;
	for (int round = 0; round < 200; round++) {
		for (int step = 0; step < 40; step++) {
			int fd = rand_r(&seed) % 2 ? pair.client : pair.server;

			scribble(area, &seed);
			send(fd, buffer, rand_r(&seed) % 3000, MSG_DONTWAIT | MSG_NOSIGNAL);
			recv(fd, buffer, rand_r(&seed) % 4000, MSG_DONTWAIT);
			events_now(fd);
		}
		ended += lane_of(pair.client).carrier == SIDELANE_TCP;
		assert_ok(close(pair.client) || close(pair.server));
		/* Only the scribbles of each round count, so that the next connection can move. */
		for (int second = 0; second < 2; second++) {
			memset(half_of(area, second), 0,
			       (uint8_t *)slots_of(area, second) - half_of(area, second));
			for (int i = 0; i < 4; i++)
				slots_of(area, second)[i].released = true;
		}
		pair = pair_up(new_socket(AF_INET, SOCK_STREAM), own_listener);
	}
	ck_assert_uint_gt(ended, 50);
	send_pattern(other, 0, LOADED);
	expect_pattern(other, 0, LOADED);
	assert_on_lane(other, 2UL * LOADED);
	assert_ok(shutdown(other, SHUT_WR));
	ck_assert_int_eq(reap(child), 0);
}

static bool is_stopped(pid_t process)
{
	bool stopped = true;
	char text[128];
	glob_t threads;

	snprintf(text, sizeof(text), "/proc/%d/task/*/stat", process);
	assert_ok(glob(text, 0, NULL, &threads));
	for (size_t i = 0; i < threads.gl_pathc; i++) {
		read_line(threads.gl_pathv[i], text, sizeof(text));
		stopped &= strstr(text, ") T ") != NULL;
	}
	globfree(&threads);
	return stopped;
}

/* Its last close would linger for longer than a test may take. */
TEST(an_fd_that_is_slow_to_close_holds_nothing_up)
{
	struct linger linger = { 1, 100 };
	struct pair stuffed = reference_pair();
	int listener = new_listener();
	int client = connect_to(name_of(listener));
	int caller, cue[2];
	pid_t child;

	hold_clock();
	fill_socket(stuffed.client);
	assert_ok(setsockopt(stuffed.client, SOL_SOCKET, SO_LINGER, &linger, sizeof(linger)));
	caller = take_hello(client);
	assert_ok(socketpair(AF_UNIX, SOCK_STREAM, 0, cue));
	child = fork();
	if (!child) {
		/* The parent is stopped, so that the fd in flight is the last. */
		await_cue(cue[0]);
		kill(getppid(), SIGSTOP);
		assert_eventually(is_stopped(getppid()));
		greet(caller, GREETING_WELCOME, geteuid(),
		      (int[]){ stuffed.client, stuffed.client });
		close(stuffed.client);
		_exit(kill(getppid(), SIGCONT));
	}
	assert_ok(close(stuffed.client));
	give_cue(cue[1]);
	ck_assert_int_eq(reap(child), 0);
	assert_refused_and_whole(client, listener);
}
