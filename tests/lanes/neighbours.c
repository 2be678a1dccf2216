/* A peer on this host that means harm, and what a busy lane costs. */
#include "lanes/actor_shm.h"
#include "lanes/loaded.h"
#include "scenarios/peers.h"

#include <glob.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/ptrace.h>
#include <sys/resource.h>
#include <sys/wait.h>

#define OTHER_USER 65533

enum flaw {
	NO_MEMORY,
	UNSEALED,
	TOO_SMALL,
	A_PIPE,
	FLAWS
};

static int flawed_memory(enum flaw flaw)
{
	int memory = memfd_create("flawed", MFD_ALLOW_SEALING);
	int ends[2];

	assert_ok(ftruncate(memory, flaw == TOO_SMALL ? AREA_SIZE - 4096 : AREA_SIZE));
	if (flaw != UNSEALED)
		assert_ok(fcntl(memory, F_ADD_SEALS, F_SEAL_SHRINK));
	assert_ok(pipe(ends));
	return flaw == NO_MEMORY ? -1 : flaw == A_PIPE ? ends[0] : memory;
}

static void assert_refused_and_whole(int client, int listener)
{
	struct pair pair = { .client = client };

	assert_eventually(lane_of(client).refused == 1);
	ck_assert_int_eq(lane_of(client).tcp_sent, 0);
	pair.server = accept_from(listener);
	move_pair(pair);
	send_text(client, "whole");
	expect_text(pair.server, "whole");
	assert_on_lane(pair.server, 5);
}

TEST_LOOP(memory_that_could_fault_is_refused_and_counted, FLAWS)
{
	int listener = new_listener();
	int client = connect_to(name_of(listener));

	hold_clock();
	ask_for(client, api.lanes);
	offer(dial(client), flawed_memory(_i));
	assert_refused_and_whole(client, listener);
}

static int become(uid_t user)
{
	return setgid(user) || setuid(user);
}

static pid_t serve_as(uid_t user, int listener, int cue)
{
	pid_t child = fork();
	int fd;

	if (child)
		return child;
	assert_ok(become(user));
	fd = accept_from(listener);
	await_cue(cue);
	move_end(fd);
	_exit(echo_to_end(fd));
}

/* Only root can be several users. */
TEST(two_users_get_a_lane_and_a_third_is_refused)
{
	int listener = new_listener();
	bool root = geteuid() == 0;
	pid_t server, stranger;
	int cue[2], client;

	hold_clock();
	assert_ok(socketpair(AF_UNIX, SOCK_STREAM, 0, cue));
	server = serve_as(root ? OTHER_USER : geteuid(), listener, cue[0]);
	assert_ok(root && seteuid(NOBODY));
	client = connect_to(name_of(listener));
	ask_for(client, api.lanes);
	if (root) {
		stranger = fork();
		if (!stranger)
			_exit(seteuid(0) || become(OTHER_USER - 1) ||
			      receive_byte(dial(client)) > 0);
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

/* Gives the client the server's own memory, and passes on the doorbells until one end hangs up. */
static int relay(struct pair pair, int cue)
{
	int listener = listen_in_place_of_peer(pair.server);
	struct pollfd ends[2] = { { .events = POLLIN }, { .events = POLLIN } };
	int memory;

	give_cue(cue);
	ends[0].fd = take_dial(listener, &memory);
	give_cue(cue);
	ends[1].fd = dial(pair.client);
	offer(ends[1].fd, memory);
	while (poll(ends, 2, PATIENCE_MS) > 0) {
		int from = !ends[0].revents;

		if (receive_byte(ends[from].fd) != 1)
			return 0;
		send(ends[!from].fd, "", 1, MSG_NOSIGNAL);
	}
	return 1;
}

/* Any user may dial a socket that root made. Nothing keeps out a relay of the ends' own user. */
TEST_LOOP(another_user_cannot_relay_a_handshake_by_passing_the_memory_on, geteuid() == 0)
{
	struct pair pair = unmoved_pair(new_listener());
	pid_t child;
	int cue[2];

	hold_clock();
	assert_ok(socketpair(AF_UNIX, SOCK_STREAM, 0, cue));
	child = fork();
	if (!child)
		_exit(become(NOBODY) || relay(pair, cue[0]));
	await_cue(cue[1]);
	ask_for(pair.server, api.lanes);
	await_cue(cue[1]);
	ask_for(pair.client, api.lanes);
	await_tcp(pair.client, "proof");
	await_tcp(pair.server, "proof");
	ck_assert_int_eq(reap(child), 0);
	ck_assert_int_eq(lane_of(pair.client).tcp_sent + lane_of(pair.server).tcp_sent, 0);
	talk_on_lane(pair);
}

/* Both ends of this process's only lane map the same memory, so either mapping will do. */
static uint8_t *find_area(void)
{
	FILE *maps = fopen("/proc/self/maps", "re");
	void *start = NULL;
	char line[512];

	while (!start && fgets(line, sizeof(line), maps))
		if (strstr(line, "memfd:sidelane ("))
			start = (void *)strtoul(line, NULL, 16);
	fclose(maps);
	ck_assert_ptr_nonnull(start);
	/* A mapping of our own outlives the lane's. */
	return mremap(start, 0, AREA_SIZE, MREMAP_MAYMOVE);
}

/* Mostly messages that look current, since anything else just ends the link. */
static void scribble(uint8_t *area, unsigned int *seed)
{
	uint8_t *half = area + (size_t)(rand_r(seed) % 2) * HALF_SIZE;
	uint64_t word =
		(uint64_t)(rand_r(seed) % 8) << 29 | (rand_r(seed) >> (2 + rand_r(seed) % 29));
	uint64_t size =
		rand_r(seed) % 3 ? rand_r(seed) % 3 * 8 : rand_r(seed) >> (7 + rand_r(seed) % 20);

	if (rand_r(seed) % 4)
		((volatile uint64_t *)(half + QUEUE_OFFSET))[rand_r(seed) % 48] =
			1ULL << 56 | size << 32 | word;
	else
		half[rand_r(seed) % (rand_r(seed) % 2 ? QUEUE_OFFSET : CONTROL_SIZE)] =
			rand_r(seed);
}

TEST(garbage_in_shared_memory_harms_only_its_own_connection)
{
	static char buffer[1 << 16];
	unsigned int seed = 1, ended = 0;
	int sockets = count_fds("socket:");

	for (int round = 0; round < 100; round++) {
		struct pair pair = new_pair();
		uint8_t *area = find_area();

		ck_assert_ptr_ne(area, MAP_FAILED);
		for (int step = 0; step < 40; step++) {
			int fd = rand_r(&seed) % 2 ? pair.client : pair.server;

			scribble(area, &seed);
			send(fd, buffer, rand_r(&seed) % 2000, MSG_DONTWAIT | MSG_NOSIGNAL);
			recv(fd, buffer, sizeof(buffer), MSG_DONTWAIT);
			events_now(fd);
		}
		ended += lane_of(pair.client).carrier == SIDELANE_TCP;
		munmap(area, AREA_SIZE);
		assert_ok(close(pair.client));
		assert_ok(close(pair.server));
		assert_as_time_passes(100, count_fds("socket:") <= sockets);
	}
	ck_assert_uint_gt(ended, 50);
	finish_pair(loaded_pair());
}

static long resident_pages(const uint8_t *area)
{
	static unsigned char pages[AREA_SIZE / 4096];
	long count = 0;

	assert_ok(mincore((void *)area, AREA_SIZE, pages));
	for (size_t i = 0; i < COUNT(pages); i++)
		count += pages[i] & 1;
	return count;
}

TEST(a_quiet_lane_touches_few_pages)
{
	struct pair pair = new_pair();

	send_text(pair.client, "few");
	expect_text(pair.server, "few");
	assert_on_lane(pair.server, 3);
	ck_assert_int_le(resident_pages(find_area()), 4);
}

#define ROUNDS 20000

/* One thread plays both ends, so that neither ever has to sleep. */
static void converse(struct pair pair, int set, int idle)
{
	struct pollfd entries[] = { { pair.client, POLLIN, 0 }, { idle, POLLIN, 0 } };
	struct epoll_event event;
	char byte;

	for (int i = 0; i < ROUNDS; i++)
		if (write(pair.client, "q", 1) != 1 || epoll_wait(set, &event, 1, -1) != 1 ||
		    read(pair.server, &byte, 1) != 1 || write(pair.server, "a", 1) != 1 ||
		    poll(entries, 2, -1) != 1 || read(pair.client, &byte, 1) != 1)
			_exit(1);
}

static int busy_set(struct pair pair, int idle)
{
	struct epoll_event lane = { EPOLLIN, { .fd = pair.server } },
			   other = { EPOLLIN, { .fd = idle } };
	int set = epoll_create1(0);

	assert_ok(epoll_ctl(set, EPOLL_CTL_ADD, pair.server, &lane));
	assert_ok(epoll_ctl(set, EPOLL_CTL_ADD, idle, &other));
	return set;
}

/* The clock paces the looks at the kernel, so only with the clock held is the count repeatable. */
TEST(busy_ends_make_next_to_no_system_call)
{
	long stops = 0;
	pid_t child;
	int status;

	child = fork();
	if (!child) {
		struct pair pair = new_pair();
		int ends[2], set;

		hold_clock();
		assert_ok(pipe(ends));
		set = busy_set(pair, ends[0]);
		converse(pair, set, ends[0]);
		assert_ok(ptrace(PTRACE_TRACEME, 0, 0, 0));
		raise(SIGSTOP);
		converse(pair, set, ends[0]);
		raise(lane_of(pair.server).lane_received == 2UL * ROUNDS ? SIGUSR1 : SIGUSR2);
	}
	for (status = reap(child); WIFSTOPPED(status) && (!stops || WSTOPSIG(status) == SIGTRAP);
	     stops++) {
		assert_ok(ptrace(PTRACE_SYSCALL, child, 0, 0));
		ck_assert_int_eq(waitpid(child, &status, 0), child);
	}
	assert_ok(kill(child, SIGKILL));
	ck_assert(WIFSTOPPED(status) && WSTOPSIG(status) == SIGUSR1);
	/* A system call stops twice, and TCP would make six a round. */
	ck_assert_int_lt(stops / 2, ROUNDS / 4);
}

TEST(a_busy_lane_does_not_starve_an_ordinary_fd)
{
	struct pair pair = new_pair();
	struct pollfd entries[2] = { { pair.server, POLLIN, 0 } };
	struct epoll_event events[2];
	int ends[2], set;

	assert_ok(pipe(ends));
	set = busy_set(pair, ends[0]);
	converse(pair, set, ends[0]);
	entries[1] = (struct pollfd){ ends[0], POLLIN, 0 };
	send_text(pair.client, "x");
	ck_assert_int_eq(write(ends[1], "x", 1), 1);
	/* A wait that is this much later always asks the kernel. */
	usleep(250);
	ck_assert_int_eq(epoll_wait(set, events, 2, -1), 2);
	ck_assert_int_eq(poll(entries, 2, -1), 2);
	assert_on_lane(pair.server, ROUNDS);
}

TEST(pacing_starves_no_poll_of_other_fds)
{
	struct pair pair = new_pair();
	struct pollfd quiet[2] = { { pair.client, POLLOUT, 0 } }, ready[2] = { quiet[0] };
	int ends[2];

	assert_ok(pipe(ends));
	quiet[1] = (struct pollfd){ ends[0], POLLIN, 0 };
	ready[1] = (struct pollfd){ ends[1], POLLOUT, 0 };
	for (int i = 0; i < 3000; i++)
		if (poll(quiet, 2, -1) != 1)
			ck_abort_msg("round %d", i);
	ck_assert_int_eq(poll(quiet, 2, -1) + poll(ready, 2, -1), 3);
	assert_on_lane(pair.client, 0);
}

TEST(a_wait_shows_what_its_own_thread_has_just_written)
{
	struct pair pair = new_pair();
	struct epoll_event events[2];
	int ends[2], set;

	assert_ok(pipe(ends));
	set = busy_set(pair, ends[0]);
	converse(pair, set, ends[0]);
	ck_assert_int_eq(write(pair.client, "x", 1) + write(ends[1], "x", 1) +
				 epoll_wait(set, events, 2, -1),
			 4);
	assert_on_lane(pair.server, ROUNDS);
}

TEST(an_idle_lane_gives_its_pages_back)
{
	struct pair pair = new_pair();
	uint8_t *area = find_area();

	hold_clock();
	for (size_t offset = 0; offset < 3 << 20; offset += LOADED) {
		send_pattern(pair.client, offset, LOADED);
		expect_pattern(pair.server, offset, LOADED);
	}
	send_text(pair.server, "an acknowledgement");
	send_pattern(pair.client, 0, LOADED);
	ck_assert_int_gt(resident_pages(area), 250);
	assert_as_time_passes(100, resident_pages(area) < 20);
	expect_pattern(pair.server, 0, LOADED);
	assert_on_lane(pair.server, 3 << 20);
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
	ask_for(client, api.lanes);
	caller = dial(client);
	assert_ok(socketpair(AF_UNIX, SOCK_STREAM, 0, cue));
	child = fork();
	if (!child) {
		/* The parent is stopped, so that the fd in flight is the last. */
		await_cue(cue[0]);
		kill(getppid(), SIGSTOP);
		assert_eventually(is_stopped(getppid()));
		offer(caller, stuffed.client);
		close(stuffed.client);
		_exit(kill(getppid(), SIGCONT));
	}
	assert_ok(close(stuffed.client));
	give_cue(cue[1]);
	ck_assert_int_eq(reap(child), 0);
	assert_refused_and_whole(client, listener);
}

TEST(many_lanes_leave_select_its_fd_numbers)
{
	struct rlimit limit = { 4096, 4096 };
	struct {
		fd_set in;
		char behind[512];
	} sets;
	struct pair pair;

	assert_ok(setrlimit(RLIMIT_NOFILE, &limit));
	for (int i = 0; i < 350; i++)
		pair = new_pair();
	ck_assert_int_lt(pair.server, FD_SETSIZE);
	memset(&sets, 0xff, sizeof(sets));
	FD_ZERO(&sets.in);
	FD_SET(pair.server, &sets.in);
	send_text(pair.client, "x");
	ck_assert_int_eq(select(getdtablesize(), &sets.in, NULL, NULL, NULL), 1);
	assert_on_lane(pair.client, 1);
}
