/* The program gets the fds, the address space and the locked memory that it would get on TCP. */
#include "scenarios/peers.h"

#include "core/board.h"

#include <dirent.h>
#include <glob.h>
#include <link.h>
#include <stdio.h>
#include <sys/eventfd.h>
#include <sys/inotify.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/stat.h>
#include <sys/timerfd.h>

#define FD_LIMIT 256
/* The fds that Sidelane leaves free. */
#define MARGIN 4
/* Their entries fill several of the parts in which the board is mapped. */
#define MANY_PAIRS 150

static int hoard[FD_LIMIT];
static int hoarded;
static int waiting_listener;
/* Kept where a leak checker can find it. */
static DIR *volatile directory;

static void set_limit(int resource, rlim_t value)
{
	struct rlimit limit;

	assert_ok(getrlimit(resource, &limit));
	limit.rlim_cur = value;
	assert_ok(setrlimit(resource, &limit));
}

/* This passes the shim by, and so sees Sidelane's fds too. */
static int count_free_fds(void)
{
	int count = 0;

	for (int fd = 0; fd < FD_LIMIT; fd++)
		count += plain_call(SYS_fcntl, fd, F_GETFD, 0) == -EBADF;
	return count;
}

/* Takes fds as libc does inside its own functions, where the shim cannot see it. */
static void hoard_unseen(int left)
{
	for (int count = count_free_fds(); count > left; count--)
		hoard[hoarded++] = (int)plain_call(SYS_dup, STDERR_FILENO, 0, 0);
}

static void hoard_files(int count)
{
	while (count-- > 0) {
		hoard[hoarded] = open("/dev/null", O_RDONLY);
		ck_assert_msg(hoard[hoarded++] >= 0, "%d short: %s", count + 1, strerror(errno));
	}
}

static void release_hoard(void)
{
	while (hoarded)
		assert_ok(close(hoard[--hoarded]));
}

static void assert_talks_on_tcp(struct pair pair)
{
	talk(pair);
	ck_assert_int_eq(lane_of(pair.client).carrier, SIDELANE_TCP);
	ck_assert_int_eq(lane_of(pair.server).carrier, SIDELANE_TCP);
}

/* X(an expression that makes fds, and is true if it has) */
#define OPENERS(X)                                       \
	X(socket(AF_INET, SOCK_STREAM, 0) >= 0)          \
	X(accept(waiting_listener, NULL, NULL) >= 0)     \
	X(accept4(waiting_listener, NULL, NULL, 0) >= 0) \
	X(epoll_create1(0) >= 0)                         \
	X(dup(STDERR_FILENO) >= 0)                       \
	X(dup(waiting_listener) >= 0)                    \
	X(fcntl(STDERR_FILENO, F_DUPFD_CLOEXEC, 0) >= 0) \
	X(open("/dev/null", O_RDONLY) >= 0)              \
	X(open64("/dev/null", O_RDONLY) >= 0)            \
	X(openat(AT_FDCWD, "/dev/null", O_RDONLY) >= 0)  \
	X(creat("/dev/null", 0) >= 0)                    \
	X(fopen("/dev/null", "r"))                       \
	X(tmpfile())                                     \
	X((directory = opendir("/")))                    \
	X(!pipe(two))                                    \
	X(!pipe2(two, 0))                                \
	X(!socketpair(AF_UNIX, SOCK_STREAM, 0, two))     \
	X(eventfd(0, 0) >= 0)                            \
	X(timerfd_create(CLOCK_MONOTONIC, 0) >= 0)       \
	X(signalfd(-1, &(sigset_t){ 0 }, 0) >= 0)        \
	X(inotify_init1(0) >= 0)                         \
	X(memfd_create("test", 0) >= 0)

#define X(expression) #expression,
static const char *const openers[] = { OPENERS(X) };
#undef X

static bool run_opener(int which)
{
	int two[2];

#define X(expression) \
	if (!which--) \
		return expression;
	OPENERS(X)
#undef X
	return false;
}

TEST_LOOP(a_call_that_finds_no_free_fd_gets_one_of_ours, COUNT(openers))
{
	struct pair pair;

	set_limit(RLIMIT_NOFILE, FD_LIMIT);
	pair = new_pair();
	talk_on_lane(pair);
	waiting_listener = new_listener();
	plain_connect(name_of(waiting_listener));
	hoard_unseen(0);
	ck_assert_msg(run_opener(_i), "%s: %s", openers[_i], strerror(errno));
	assert_talks_on_tcp(pair);
	release_hoard();
}

TEST(open_gives_a_new_file_its_mode)
{
	int fd = open("/tmp", O_TMPFILE | O_RDWR, S_IRUSR);
	struct stat status;

	assert_ok(fstat(fd, &status));
	ck_assert_int_eq(status.st_mode & ALLPERMS, S_IRUSR);
}

static long wait_on_set(int set)
{
	struct epoll_event event;

	return epoll_wait(set, &event, 1, -1) == 1 ? event.data.fd : -1;
}

/* The set, the sleeping threads and the counters all have fds of their own. */
TEST(the_program_gets_every_fd_of_its_limit_and_its_sleepers_wake)
{
	struct epoll_event event = { .events = EPOLLIN };
	struct job in_epoll;
	struct job in_recv;
	struct pair pair;
	int listener;
	int free_fds;
	int set;

	set_limit(RLIMIT_NOFILE, FD_LIMIT);
	listener = new_listener();
	set = epoll_create1(0);
	free_fds = count_free_fds() - 2;
	pair = unmoved_pair(listener);
	event.data.fd = pair.server;
	assert_ok(epoll_ctl(set, EPOLL_CTL_ADD, pair.server, &event));
	talk_on_lane(pair);
	job_start(&in_epoll, wait_on_set, set);
	job_start(&in_recv, receive_byte, pair.client);
	job_await_sleep(&in_epoll);
	job_await_sleep(&in_recv);

	hold_clock();
	hoard_files(free_fds);
	release_clock();
	assert_fails(open("/dev/null", O_RDONLY), EMFILE);
	send_text(pair.client, "x");
	send_text(pair.server, "x");
	ck_assert_int_eq(job_join(&in_epoll), pair.server);
	ck_assert_int_eq(job_join(&in_recv), 1);
	expect_text(pair.server, "x");
	release_hoard();
}

TEST(lanes_stay_until_the_last_few_fds_and_then_leave_those_to_libc)
{
	struct pair pair;
	int listener;
	int free_fds;

	set_limit(RLIMIT_NOFILE, FD_LIMIT);
	listener = new_listener();
	free_fds = count_free_fds() - 2;
	pair = unmoved_pair(listener);
	talk_on_lane(pair);
	hold_clock();
	hoard_files(count_free_fds() - MARGIN);
	talk(pair);
	assert_on_lane(pair.client, 16);

	hoard_files(1);
	ck_assert_int_eq(count_free_fds(), free_fds - hoarded);
	assert_talks_on_tcp(pair);
}

static int open_board(void)
{
	glob_t found;
	int board_fd = -1;

	assert_ok(glob("/proc/self/fd/*", 0, NULL, &found));
	for (size_t i = 0; i < found.gl_pathc && board_fd < 0; i++) {
		char target[64] = { 0 };

		if (readlink(found.gl_pathv[i], target, sizeof(target) - 1) > 0 &&
		    strstr(target, BOARD_NAME))
			board_fd = open(found.gl_pathv[i], O_RDONLY);
	}
	globfree(&found);
	ck_assert_msg(board_fd >= 0, "there is no board");
	return board_fd;
}

/* Reads the board as `sidelane stat` does, and returns how many entries it has ever had. */
static uint32_t assert_counted(int fd)
{
	struct board_entry entry = { 0 };
	int board_fd = open_board();
	struct board header;
	struct stat status;

	assert_ok(fstat(fd, &status));
	ck_assert_int_eq(read(board_fd, &header, sizeof(header)), sizeof(header));
	for (uint32_t i = 0; i < header.entry_count && entry.inode != status.st_ino; i++)
		if (read(board_fd, &entry, sizeof(entry)) != sizeof(entry))
			break;
	ck_assert_uint_eq(entry.inode, status.st_ino);
	ck_assert_uint_eq(entry.carrier, api.lanes);
	ck_assert_uint_eq(entry.bytes[BOARD_SENT], lane_of(fd).lane_sent);
	assert_ok(close(board_fd));
	return header.entry_count;
}

TEST(lanes_and_counters_come_back_only_when_there_is_room)
{
	struct pair pair;
	int free_fds;

	set_limit(RLIMIT_NOFILE, FD_LIMIT);
	pair = new_pair();
	talk_on_lane(pair);
	hold_clock();
	hoard_unseen(0);
	hoard_files(1);
	free_fds = count_free_fds();
	for (int second = 0; second < 5; second++) {
		ask_for(pair.client, api.lanes);
		ask_for(pair.server, api.lanes);
		ck_assert_int_eq(count_free_fds(), free_fds);
		advance_clock(1000);
	}
	await_tcp(pair.client, "fd-limit");

	release_hoard();
	advance_clock(1000);
	talk_on_lane(pair);
	assert_counted(pair.client);
}

TEST(the_board_grows_and_reuses_its_entries)
{
	struct pair pairs[MANY_PAIRS];
	int listener = new_listener();

	set_limit(RLIMIT_NOFILE, 4096);
	for (int round = 0; round < 2; round++) {
		for (int i = 0; i < MANY_PAIRS; i++) {
			pairs[i] = unmoved_pair(listener);
			talk_on_lane(pairs[i]);
		}
		for (int i = 0; i < MANY_PAIRS; i++) {
			/* A closed connection may keep its entry for a moment. */
			ck_assert_uint_lt(assert_counted(pairs[i].client), 3L * MANY_PAIRS);
			assert_ok(close(pairs[i].client));
			assert_ok(close(pairs[i].server));
		}
	}
}

/* The sanitizers map memory of their own for each thread, and ignore mlockall. */
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)

/* A thread's stack, the board and the first sockets. */
#define FIXED_COST (1L << 20)

/* The process's address space, less the memory that it shares with peers unless that is asked. */
static long mapped_bytes(bool with_lanes)
{
	FILE *maps = fopen("/proc/self/maps", "re");
	char line[512];
	long total = 0, last = 0;

	while (fgets(line, sizeof(line), maps)) {
		char *rest;
		unsigned long start = strtoul(line, &rest, 16);
		long size = (long)(strtoul(rest + 1, NULL, 16) - start);

		/* A peer's private tables lie just below the shared memory. */
		total += with_lanes || !strstr(line, "/memfd:sidelane (") ? size : -last;
		last = size;
	}
	fclose(maps);
	return total;
}

TEST(the_service_thread_and_the_board_take_little_address_space)
{
	long before = mapped_bytes(false);
	struct pair pair = new_pair();

	talk_on_lane(pair);
	/* The end of a lane is the service thread's work too. */
	ask_for(pair.client, SIDELANE_TCP);
	await_tcp(pair.client, "asked");
	ck_assert_int_lt(mapped_bytes(false) - before, FIXED_COST);
}

static int add_shims_size(struct dl_phdr_info *object, size_t size, void *total)
{
	for (int i = 0;
	     size && strstr(object->dlpi_name, "libsidelane-preload") && i < object->dlpi_phnum;
	     i++)
		if (object->dlpi_phdr[i].p_type == PT_LOAD)
			*(long *)total += (long)object->dlpi_phdr[i].p_memsz;
	return 0;
}

/* A program that calls mlockall pays for all of it, out of a limit that is usually 8 MiB. */
TEST(the_shim_itself_takes_little_address_space)
{
	long total = 0;

	dl_iterate_phdr(add_shims_size, &total);
	ck_assert_int_gt(total, 0);
	ck_assert_int_lt(total, FIXED_COST);
}

/* MCL_CURRENT would count all that is mapped, and this program alone is over the usual limit. */
TEST(mlockall_unmaps_the_lanes_and_they_come_back)
{
	long before = mapped_bytes(true);
	int listener = new_listener();
	struct pair pairs[8];

	for (size_t i = 0; i < COUNT(pairs); i++) {
		pairs[i] = unmoved_pair(listener);
		talk_on_lane(pairs[i]);
	}
	ck_assert_int_gt(mapped_bytes(true) - before, FIXED_COST);
	assert_ok(mlockall(MCL_FUTURE));
	ck_assert_int_lt(mapped_bytes(true) - before, FIXED_COST);
	for (size_t i = 0; i < COUNT(pairs); i++)
		talk(pairs[i]);
	talk_on_lane(pairs[0]);
}

#endif
