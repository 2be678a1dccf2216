/* What happens in the middle of a call, or behind a process's back. */
#include "lanes/loaded.h"

#include <dlfcn.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/sendfile.h>
#include <sys/wait.h>

#define FILE_SIZE (3 << 20)

static struct pair on_lane_or_not(int listener, bool moved)
{
	struct pair pair;

	if (moved)
		return pair_up(new_socket(AF_INET, SOCK_STREAM), listener);
	pair.client = connect_to(name_of(listener));
	pair.server = -1;
	return pair;
}

static pthread_t target;
static _Atomic bool storm_over;

static long send_pairs_of_signals(int rounds)
{
	for (int i = 1; i <= rounds; i++) {
		long until = now_ms() + PATIENCE_MS;

		pthread_kill(target, SIGUSR1);
		pthread_kill(target, SIGUSR2);
		while (signals_caught < 2 * i && now_ms() < until)
			usleep(50);
		if (signals_caught < 2 * i)
			break;
	}
	storm_over = true;
	return signals_caught;
}

TEST(signals_that_come_together_leave_the_mask_as_it_was)
{
	struct pair pair = new_pair();
	struct job job;
	char byte;

	catch_signal(SIGUSR1, SA_RESTART);
	catch_signal(SIGUSR2, SA_RESTART);
	target = pthread_self();
	job_start(&job, send_pairs_of_signals, 300);
	while (!storm_over)
		if (send(pair.client, "x", 1, 0) != 1 || recv(pair.server, &byte, 1, 0) != 1)
			ck_abort_msg("%s", strerror(errno));
	ck_assert_int_eq(job_join(&job), 600);
	assert_on_lane(pair.server, 1);
}

static int doomed;

static void close_doomed(int number)
{
	(void)number;
	close(doomed);
}

TEST_LOOP(a_handler_that_closes_the_socket_ends_a_restarted_call, 2)
{
	struct job job;

	doomed = on_lane_or_not(new_listener(), _i).client;
	signal(SIGUSR1, close_doomed);
	job_start(&job, receive_byte, doomed);
	job_await_sleep(&job);
	pthread_kill(job.thread, SIGUSR1);
	assert_fails(job_join(&job), EBADF);
}

static _Thread_local bool signal_on_leaving;

/* Once the program has cancelled a thread, the shim calls this just before it sleeps. */
int pthread_setcancelstate(int state, int *oldstate)
{
	static __typeof__(&pthread_setcancelstate) _Atomic real;

	if (!real)
		real = dlsym(RTLD_NEXT, "pthread_setcancelstate");
	if (!oldstate && signal_on_leaving) {
		signal_on_leaving = false;
		raise(SIGUSR1);
	}
	return real(state, oldstate);
}

/* TSan sees no lock that a thread takes once it has been cancelled in a call on a socket. */
static long sleep_until_cancelled(int unused)
{
	(void)unused;
	return pause();
}

TEST_LOOP(a_handler_that_closes_the_socket_just_before_a_sleep_ends_the_call, !!api.lanes)
{
	struct job cancelled;

	doomed = new_pair().client;
	job_start(&cancelled, sleep_until_cancelled, -1);
	job_await_sleep(&cancelled);
	assert_ok(pthread_cancel(cancelled.thread));
	job_join(&cancelled);
	signal(SIGUSR1, close_doomed);
	alarm(PATIENCE_MS / 1000);
	signal_on_leaving = true;
	assert_fails(receive_byte(doomed), EBADF);
}

static _Atomic pid_t forked = -1;

static void fork_and_return(int number)
{
	(void)number;
	forked = fork();
}

/* Nothing that the parent's wait was using may be left for the child's. */
static void sleep_on_a_new_lane(void)
{
	struct pair pair = new_pair();
	struct job waker;

	job_start_waker(&waker, pair.client);
	ck_assert_int_eq(receive_byte(pair.server), 1);
	job_join(&waker);
}

/* The parent leaves the socket to the child. */
static long receive_in_child(int fd)
{
	long got = receive_byte(fd);

	if (forked)
		return got;
	if (got != -1 || errno != EINTR)
		_exit(EXIT_FAILURE);
	sleep_on_a_new_lane();
	assert_ok(close(fd));
	for (alarm(PATIENCE_MS / 1000 * 2);;)
		pause();
}

TEST_LOOP(a_child_that_a_handler_forked_goes_on_with_the_interrupted_call, 2)
{
	struct sigaction action = { .sa_handler = fork_and_return };
	int listener = new_listener();
	struct pair pair = on_lane_or_not(listener, _i);
	struct job job;

	assert_ok(sigaction(SIGUSR1, &action, NULL));
	job_start(&job, receive_in_child, pair.client);
	job_await_sleep(&job);
	pthread_kill(job.thread, SIGUSR1);
	assert_fails(job_join(&job), EINTR);
	assert_ok(close(pair.client));
	expect_end(_i ? pair.server : accept_from(listener));
	assert_ok(kill(forked, SIGKILL));
	ck_assert_int_eq(reap(forked), SIGKILL);
}

static int end_the_main_thread(int fd, int cue, int variant)
{
	(void)cue;
	(void)variant;
	expect_pattern(fd, TAKEN, LOADED - TAKEN);
	pthread_exit(NULL);
}

TEST(a_process_ends_with_the_last_of_its_own_threads)
{
	struct owner owner;
	int fd = loaded_with_owner(&owner, end_the_main_thread, 0);

	ck_assert_int_eq(reap(owner.pid), 0);
	expect_pattern(fd, TAKEN, LOADED - TAKEN);
	expect_end(fd);
}

static long die_at_the_end(int fd)
{
	receive_byte(fd);
	abort();
}

TEST(exit_shows_other_threads_nothing_of_its_closing)
{
	pid_t child = fork();

	if (!child) {
		static struct job job;

		job_start(&job, die_at_the_end, new_pair().server);
		job_await_sleep(&job);
		exit(0);
	}
	ck_assert_int_eq(reap(child), 0);
}

static long send_a_file(int fd)
{
	int file = memfd_create("pattern", 0);
	off_t offset = 0;

	assert_ok(ftruncate(file, FILE_SIZE));
	fill_pattern(mmap(NULL, FILE_SIZE, PROT_WRITE, MAP_SHARED, file, 0), 0, FILE_SIZE);
	return sendfile(fd, file, &offset, FILE_SIZE);
}

TEST(a_blocking_sendfile_goes_on_when_the_socket_becomes_the_kernels)
{
	struct pair pair = new_pair();
	struct job job;

	job_start(&job, send_a_file, pair.server);
	expect_pattern(pair.client, 0, FILE_SIZE / 3);
	assert_lane_carried(pair.client, 1);
	ck_assert_ptr_nonnull(fdopen(pair.server, "w"));
	expect_pattern(pair.client, FILE_SIZE / 3, FILE_SIZE - FILE_SIZE / 3);
	ck_assert_int_eq(job_join(&job), FILE_SIZE);
}

/* The client's FIN then races the end of the link, and must not pass for its death. */
TEST(a_half_closed_client_hands_over_the_answer_of_a_closed_server)
{
	for (int round = 0; round < 10; round++) {
		struct pair pair = new_pair();
		static char answer[LOADED + 1];
		FILE *stream;

		assert_ok(shutdown(pair.client, SHUT_WR));
		expect_end(pair.server);
		send_pattern(pair.server, 0, LOADED);
		assert_on_lane(pair.server, LOADED);
		assert_ok(close(pair.server));
		await_events(pair.client, POLLRDHUP);
		stream = fdopen(pair.client, "r");
		ck_assert_int_eq(fread(answer, 1, sizeof(answer), stream), LOADED);
		ck_assert(feof(stream));
		check_pattern(answer, 0, LOADED);
		fclose(stream);
	}
}

static int stop_and_then_read(int fd, int cue, int size)
{
	(void)cue;
	raise(SIGSTOP);
	expect_pattern(fd, TAKEN, size - TAKEN);
	expect_end(fd);
	return 0;
}

static void write_to_a_stopped_reader(int report)
{
	/* More than a lane holds. */
	const int size = api.lanes == SIDELANE_SHM
				 ? get_int(reference_pair().client, SOL_SOCKET, SO_SNDBUF) / 10 * 9
				 : 330000;
	struct owner owner;
	int fd = loaded_with_owner(&owner, stop_and_then_read, size);
	int status;

	ck_assert_int_eq(waitpid(owner.pid, &status, WUNTRACED), owner.pid);
	expect_pattern(fd, TAKEN, LOADED - TAKEN);
	send_pattern(fd, LOADED, size - LOADED);
	ck_assert(!api.lanes || !strcmp(lane_of(fd).reason, "stalled"));
	ck_assert_int_eq(write(report, &owner.pid, sizeof(owner.pid)), sizeof(owner.pid));
	_exit(0);
}

/* The reader's record comes late, and would reset a socket that had gone with bytes unsent. */
TEST(a_stopped_reader_gets_all_from_a_writer_that_stalled_and_left)
{
	pid_t reader, writer;
	int report[2];

	assert_ok(prctl(PR_SET_CHILD_SUBREAPER, 1));
	assert_ok(pipe(report));
	writer = fork();
	if (!writer)
		write_to_a_stopped_reader(report[1]);
	ck_assert_int_eq(read(report[0], &reader, sizeof(reader)), sizeof(reader));
	/* Longer than an exit waits when nothing is at stake. */
	usleep(api.lanes ? 1500000 : 0);
	assert_ok(kill(reader, SIGCONT));
	ck_assert_int_eq(reap(writer), 0);
	ck_assert_int_eq(reap(reader), 0);
}

static _Atomic bool trickling = true;

static long trickle(int fd)
{
	while (trickling && send(fd, "x", 1, MSG_DONTWAIT) != 0)
		continue;
	return 0;
}

static struct iovec whole_buffer;

static long receive_whole(int fd)
{
	return recv(fd, whole_buffer.iov_base, whole_buffer.iov_len, MSG_WAITALL);
}

TEST(a_signal_ends_a_whole_receive_that_never_has_to_sleep)
{
	size_t size = 1UL << 30;
	void *buffer = mmap(NULL, size, PROT_READ | PROT_WRITE,
			    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
	struct pair pair = new_pair();
	struct job sender, receiver;

	whole_buffer = (struct iovec){ buffer, size };
	catch_signal(SIGUSR1, SA_RESTART);
	job_start(&sender, trickle, pair.client);
	job_start(&receiver, receive_whole, pair.server);
	assert_eventually(((volatile char *)buffer)[1000]);
	pthread_kill(receiver.thread, SIGUSR1);
	ck_assert_int_gt(job_join(&receiver), 1000);
	trickling = false;
	job_join(&sender);
	assert_lane_carried(pair.server, 1000);
}

TEST(a_small_send_buffer_bounds_what_is_accepted)
{
	static char chunk[4096];
	struct pair pair = new_pair();
	size_t accepted = 0;
	ssize_t sent;

	hold_clock();
	set_int(pair.client, SOL_SOCKET, SO_SNDBUF, 4096);
	set_int(pair.server, SOL_SOCKET, SO_RCVBUF, 4096);
	while ((sent = send(pair.client, chunk, sizeof(chunk), MSG_DONTWAIT)) > 0)
		accepted += sent;
	ck_assert_uint_lt(accepted, 200000);
	assert_lane_carried(pair.client, 1);
}
