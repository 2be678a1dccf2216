/* Programs that reach libc, or the kernel, by a way that does not lead through the shim. */
#include "lanes/loaded.h"
#include "scenarios/peers.h"

#include <aio.h>
#include <dlfcn.h>
#include <gnu/lib-names.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/wait.h>

/* The sanitizers refuse RTLD_DEEPBIND, and come between the shim and libc. */
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define WAYS_INTO_LIBC 0
#else
#define WAYS_INTO_LIBC 3
#endif

static void *find(int way, const char *name)
{
	char own_name[32];
	void *library = way == 2
				? dlopen(LIBC_SO, RTLD_NOW)
				: dlopen(PLUGIN_PATH, RTLD_DEEPBIND | (way ? RTLD_NOW : RTLD_LAZY));

	ck_assert_msg(library, "%s", dlerror());
	snprintf(own_name, sizeof(own_name), "plugin_%s", name);
	return dlsym(library, way == 2 ? name : own_name);
}

TEST_LOOP(a_deeply_bound_plugin_and_libcs_own_handle_use_the_lane, WAYS_INTO_LIBC)
{
	struct pair pair = new_pair();
	__typeof__(&write) their_write = find(_i, "write");
	__typeof__(&read) their_read = find(_i, "read");
	__typeof__(&close) their_close = find(_i, "close");
	char bytes[4];

	ck_assert_int_eq(their_write(pair.client, "ping", 4), 4);
	expect_text(pair.server, "ping");
	send_text(pair.server, "pong");
	ck_assert_int_eq(their_read(pair.client, bytes, 4), 4);
	ck_assert_mem_eq(bytes, "pong", 4);
	assert_on_lane(pair.client, 8);
	assert_ok(their_close(pair.client));
	expect_end(pair.server);
}

TEST_LOOP(a_plugin_with_a_libc_of_its_own_finds_the_socket_on_tcp, api.lanes &&WAYS_INTO_LIBC)
{
	struct pair pair = new_pair();
	__typeof__(&read) their_read;
	char bytes[4];

	send_text(pair.server, "left");
	assert_on_lane(pair.server, 4);
	their_read = dlsym(dlmopen(LM_ID_NEWLM, PLUGIN_PATH, RTLD_NOW), "plugin_read");
	ck_assert_int_eq(their_read(pair.client, bytes, 4), 4);
	ck_assert_mem_eq(bytes, "left", 4);
}

TEST(a_list_of_asynchronous_requests_is_served_by_tcp)
{
	struct pair pair = new_pair();
	char text[] = "second";
	struct aiocb request = { .aio_fildes = pair.client,
				 .aio_lio_opcode = LIO_WRITE,
				 .aio_buf = text,
				 .aio_nbytes = strlen(text) };

	send_text(pair.client, "first");
	assert_on_lane(pair.client, 5);
	assert_ok(lio_listio(LIO_WAIT, (struct aiocb *[]){ NULL, &request }, 2, NULL));
	expect_text(pair.server, "first");
	expect_text(pair.server, text);
	await_tcp(pair.client, "splice");
}

enum maker {
	BY_OPEN,
	BY_FOPEN,
	BY_MKSTEMP,
	BY_MEMFD,
	BY_SYSCALL,
	BY_DUP,
	BY_FCNTL,
	BY_RECVMMSG,
	BY_RECVMSG,
	MAKERS,
};

static int receive_fd_in_batch(int channel)
{
	_Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))];
	struct mmsghdr message = { .msg_hdr = { .msg_iov = &(struct iovec){ &(char){ 0 }, 1 },
						.msg_iovlen = 1,
						.msg_control = control,
						.msg_controllen = sizeof(control) } };
	int fd;

	ck_assert_int_eq(recvmmsg(channel, &message, 1, 0, NULL), 1);
	memcpy(&fd, control + CMSG_LEN(0), sizeof(fd));
	return fd;
}

static int make_file(enum maker maker, int spare, int channel)
{
	char path[] = "/tmp/sidelane-XXXXXX";
	int fd;

	switch (maker) {
	case BY_OPEN:
		snprintf(path, sizeof(path), "/proc/self/fd/%d", spare);
		return open(path, O_RDWR);
	case BY_FOPEN:
		return fileno(tmpfile());
	case BY_MKSTEMP:
		fd = mkstemp(path);
		unlink(path);
		return fd;
	case BY_MEMFD:
		return memfd_create("file", 0);
	case BY_SYSCALL:
		return (int)syscall(SYS_memfd_create, "file", 0);
	case BY_DUP:
		return dup(spare);
	case BY_FCNTL:
		return fcntl(spare, F_DUPFD, 0);
	case BY_RECVMMSG:
		return receive_fd_in_batch(channel);
	default:
		return carry_fd(channel, -1);
	}
}

TEST_LOOP(a_file_that_takes_the_number_of_a_raw_close_gets_its_own_bytes, MAKERS)
{
	int spare = memfd_create("spare", 0);
	struct pair pair;
	int channel[2];
	char bytes[8];
	int file;

	assert_ok(socketpair(AF_UNIX, SOCK_STREAM, 0, channel));
	carry_fd(channel[0], spare);
	pair = new_pair();
	talk_on_lane(pair);
	/* So that the socket's number is the lowest that is free. */
	while (dup(spare) < pair.client)
		continue;
	assert_ok(plain_call(SYS_close, pair.client, 0, 0));
	file = make_file(_i, spare, channel[1]);
	ck_assert_int_eq(file, pair.client);
	ck_assert_int_eq(write(file, "journal!", 8), 8);
	ck_assert_int_eq(pread(file, bytes, 8, 0), 8);
	ck_assert_mem_eq(bytes, "journal!", 8);
	ck_assert_int_le(receive_byte(pair.server), 0);
}

TEST(a_raw_close_in_a_forked_child_leaves_its_parent_the_lane)
{
	struct pair pair = new_pair();
	pid_t child;

	talk_on_lane(pair);
	child = fork();
	if (!child) {
		plain_call(SYS_close, pair.client, 0, 0);
		while (memfd_create("file", 0) < pair.client)
			continue;
		_exit(0);
	}
	ck_assert_int_eq(reap(child), 0);
	talk(pair);
	assert_on_lane(pair.client, 1);
	ck_assert_int_eq(lane_of(pair.client).returns, 0);
}

static void write_raw(int fd, const char *text)
{
	ck_assert_int_eq(plain_call(SYS_write, fd, (long)text, (long)strlen(text)), strlen(text));
}

enum sequel {
	THEN_CLOSE,
	THEN_SHUTDOWN,
	THEN_SEND,
	THEN_NOTHING,
	SEQUELS
};

static void go_on(int fd, enum sequel sequel)
{
	if (sequel == THEN_CLOSE)
		assert_ok(close(fd));
	/* The peer may have reset the connection already. */
	else if (sequel == THEN_SHUTDOWN)
		ck_assert(!shutdown(fd, SHUT_WR) || errno == ENOTCONN);
	else if (sequel == THEN_SEND)
		send_text(fd, "after");
}

/* The reader is stopped in half of the rounds, so that the writer is the first to notice. */
TEST_LOOP(a_raw_write_takes_its_place_behind_the_bytes_in_shared_memory,
	  api.lanes == SIDELANE_SHM ? 2 * SEQUELS : 0)
{
	enum sequel sequel = _i % SEQUELS;
	int listener = new_listener();
	int fd = connect_to(name_of(listener));
	pid_t reader;
	int cue[2];

	hold_clock();
	assert_ok(socketpair(AF_UNIX, SOCK_STREAM, 0, cue));
	reader = fork();
	if (!reader) {
		assert_ok(close(fd));
		fd = accept_from(listener);
		move_end(fd);
		send_text(fd, "moved");
		await_cue(cue[0]);
		expect_text(fd, "before");
		expect_text(fd, sequel == THEN_SEND ? "rawafter" : "raw");
		if (sequel <= THEN_SHUTDOWN)
			expect_end(fd);
		_exit(lane_of(fd).lane_received != strlen("before"));
	}
	move_end(fd);
	expect_text(fd, "moved");
	if (_i >= SEQUELS)
		assert_ok(kill(reader, SIGSTOP) || waitpid(reader, NULL, WUNTRACED) < 0);
	send_text(fd, "before");
	assert_on_lane(fd, strlen("before"));
	write_raw(fd, "raw");
	go_on(fd, sequel);
	assert_ok(kill(reader, SIGCONT));
	give_cue(cue[1]);
	release_clock();
	ck_assert_int_eq(reap(reader), 0);
}

/* More sends than a process checks for raw writes. */
#define MANY_SENDS 1100

/* In shared memory, the process then checks every send. */
TEST_LOOP(a_raw_write_whose_place_is_unknown_gives_an_error, THEN_SHUTDOWN + 1)
{
	struct pair pair = new_pair();

	for (int i = 0; i < (api.lanes == SIDELANE_SHM ? MANY_SENDS : 1); i++)
		talk(pair);
	assert_on_lane(pair.client, 1);
	write_raw(pair.client, "last");
	go_on(pair.client, _i);
	assert_fails(receive_byte(pair.server), ECONNRESET);
	if (api.lanes != SIDELANE_SHM)
		return;
	pair = new_pair();
	talk_on_lane(pair);
	write_raw(pair.client, "last");
	expect_text(pair.server, "last");
}

TEST_LOOP(a_checked_send_notices_that_a_file_has_taken_the_sockets_place, api.lanes == SIDELANE_SHM)
{
	int file = memfd_create("file", 0);
	struct pair pair;

	hold_clock();
	pair = new_pair();
	talk_on_lane(pair);
	signal(SIGPIPE, SIG_IGN);
	ck_assert_int_eq(plain_call(SYS_dup3, file, pair.client, 0), pair.client);
	if (write(pair.client, "journal!", 8) >= 0)
		ck_assert_int_eq(lseek(file, 0, SEEK_END), 8);
	ck_assert_int_le(receive_byte(pair.server), 0);
}

static long read_raw(int fd)
{
	char byte = 0;
	long size = plain_call(SYS_read, fd, (long)&byte, 1);

	return size == 1 ? byte : size;
}

static long poll_raw(int fd)
{
	return plain_call(SYS_poll, (long)&(struct pollfd){ .fd = fd, .events = POLLIN }, 1, -1);
}

/* Over RDMA, each end takes three checks to fall quiet. */
static void let_time_pass(int milliseconds)
{
	for (int passed = 0; passed < milliseconds; passed += 10)
		advance_clock(10);
}

enum news {
	A_BYTE,
	A_SHUTDOWN,
	A_CLOSE,
	A_BYTE_AND_A_CLOSE,
	A_RETURN_AND_A_BYTE,
	NEWS
};

TEST_LOOP(a_raw_read_gets_what_the_peer_did_within_a_second, NEWS)
{
	bool has_byte = _i == A_BYTE || _i >= A_BYTE_AND_A_CLOSE;
	struct job reader;
	struct pair pair;
	long start;

	hold_clock();
	pair = new_pair();
	talk_on_lane(pair);
	job_start(&reader, read_raw, pair.server);
	let_time_pass(200);
	start = sidelane_ms();
	if (_i == A_RETURN_AND_A_BYTE)
		ask_for(pair.client, SIDELANE_TCP);
	if (has_byte)
		send_text(pair.client, "x");
	if (_i == A_SHUTDOWN)
		assert_ok(shutdown(pair.client, SHUT_WR));
	if (_i == A_CLOSE || _i == A_BYTE_AND_A_CLOSE)
		assert_ok(close(pair.client));
	assert_as_time_passes(10, lane_of(pair.server).returns);
	ck_assert_int_le(sidelane_ms() - start, 1200);
	release_clock();
	ck_assert_int_eq(job_join(&reader), has_byte ? 'x' : 0);
	/* libc must not give that byte again. */
	if (_i == A_BYTE || _i == A_RETURN_AND_A_BYTE) {
		send_text(pair.client, "y");
		expect_text(pair.server, "y");
	} else {
		expect_end(pair.server);
	}
}

TEST(a_raw_wait_ends_although_the_program_has_waited_through_libc)
{
	struct job waiter;
	struct pair pair;

	hold_clock();
	pair = new_pair();
	talk_on_lane(pair);
	job_start(&waiter, poll_raw, pair.server);
	send_text(pair.client, "x");
	let_time_pass(1200);
	ck_assert_int_eq(lane_of(pair.client).carrier, SIDELANE_TCP);
	ck_assert_int_eq(job_join(&waiter), 1);
	expect_text(pair.server, "x");
}

TEST(raw_reads_at_both_ends_see_nothing_of_a_return_for_idleness)
{
	struct job readers[2];
	struct pair pair;

	hold_clock();
	pair = new_pair();
	talk_on_lane(pair);
	job_start(&readers[0], read_raw, pair.client);
	job_start(&readers[1], read_raw, pair.server);
	let_time_pass(200);
	assert_by_polling(lane_of(pair.client).returns && lane_of(pair.server).returns, "idle",
			  (usleep(1000), advance_clock(lane_of(pair.client).changing ||
								       lane_of(pair.server).changing
							       ? 0
							       : 400)));
	await_tcp(pair.client, "idle");
	await_tcp(pair.server, "idle");
	send_text(pair.client, "x");
	send_text(pair.server, "y");
	ck_assert_int_eq(job_join(&readers[0]), 'y');
	ck_assert_int_eq(job_join(&readers[1]), 'x');
}
