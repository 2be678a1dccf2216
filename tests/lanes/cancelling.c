/* Cancellations that glibc delivers by signal, at any instruction. */
#include "support/test.h"

#include <sys/syscall.h>

/* glibc's own, which its functions refuse to name. */
#define CANCEL_SIGNAL __SIGRTMIN
#define ROUNDS 100

static struct pair pair;
static _Atomic int exchanges;
static _Atomic bool awaits_cancellation, has_sent;

static void assert_still_carries(void)
{
	char byte;

	send_text(pair.client, ".");
	do
		ck_assert_int_eq(recv(pair.server, &byte, 1, 0), 1);
	while (byte == 'x');
	ck_assert_int_eq(byte, '.');
	assert_on_lane(pair.server, 1);
}

static long exchange_until_cancelled(int unused)
{
	pthread_setcanceltype(PTHREAD_CANCEL_ASYNCHRONOUS, NULL);
	while (send(pair.client, "x", 1, 0) == 1 && receive_byte(pair.server) == 1)
		exchanges++;
	return unused - 1;
}

TEST(a_thread_that_is_cancelled_asynchronously_leaves_its_sockets_usable)
{
	pair = new_pair();
	alarm(3 * PATIENCE_MS / 1000);
	for (int round = 0; round < ROUNDS; round++) {
		struct job job;

		exchanges = 0;
		job_start(&job, exchange_until_cancelled, 0);
		assert_eventually(exchanges);
		assert_ok(pthread_cancel(job.thread));
		ck_assert_int_eq(job_join(&job), 0);
		assert_still_carries();
	}
}

/* Only a process's first cancellation finds threads inside the shim with cancellation enabled. */
TEST_LOOP(the_first_thread_that_a_process_cancels_leaves_its_sockets_usable, 20)
{
	struct job job;

	pair = new_pair();
	alarm(3 * PATIENCE_MS / 1000);
	job_start(&job, exchange_until_cancelled, 0);
	assert_eventually(exchanges);
	assert_ok(pthread_cancel(job.thread));
	ck_assert_int_eq(job_join(&job), 0);
	assert_still_carries();
}

static const uint64_t cancel_set = UINT64_C(1) << (CANCEL_SIGNAL - 1);

static void mask_cancel_signal(int how)
{
	syscall(SYS_rt_sigprocmask, how, &cancel_set, NULL, sizeof(cancel_set));
}

/* Takes the signal unseen by glibc, which then believes it to be on its way. It stays blocked. */
static void intercept_cancellation(void)
{
	mask_cancel_signal(SIG_BLOCK);
	awaits_cancellation = true;
	syscall(SYS_rt_sigtimedwait, &cancel_set, NULL, NULL, sizeof(cancel_set));
}

static void deliver_cancellation(struct job *job)
{
	syscall(SYS_tgkill, getpid(), job->tid, CANCEL_SIGNAL);
	ck_assert_int_eq(job_join(job), 0);
}

static void send_a_byte(int number)
{
	(void)number;
	has_sent = send(pair.client, "x", 1, 0) == 1;
}

static void send_with_a_cancellation_on_its_way(int number)
{
	intercept_cancellation();
	mask_cancel_signal(SIG_UNBLOCK);
	send_a_byte(number);
}

static long pause_for_ever(int unused)
{
	while (pause())
		continue;
	return unused - 1;
}

static bool has_stopped(const struct job *job)
{
	return has_sent || job_is_in_futex(job);
}

/* The signal could as well have come during a call of libibverbs, and ended the thread there. */
TEST(a_handler_locks_no_socket_while_a_cancellation_is_on_its_way)
{
	struct sigaction action = { .sa_handler = send_with_a_cancellation_on_its_way };
	struct job job;

	pair = new_pair();
	settle_service_thread();
	alarm(PATIENCE_MS / 1000);
	assert_ok(sigaction(SIGUSR1, &action, NULL));
	job_start(&job, pause_for_ever, 0);
	job_await_sleep(&job);
	assert_ok(pthread_kill(job.thread, SIGUSR1));
	assert_eventually(awaits_cancellation);
	assert_ok(pthread_cancel(job.thread));
	assert_eventually(has_stopped(&job));
	assert_still_carries();
	deliver_cancellation(&job);
}

/* As when a signal interrupts glibc's handler before that has noted the cancellation. */
static long take_a_signal_in_the_midst_of_cancellation(int unused)
{
	pthread_setcanceltype(PTHREAD_CANCEL_ASYNCHRONOUS, NULL);
	intercept_cancellation();
	syscall(SYS_tgkill, getpid(), gettid(), SIGUSR1);
	mask_cancel_signal(SIG_UNBLOCK);
	return pause_for_ever(unused);
}

TEST(a_handler_does_not_wait_for_the_cancellation_that_it_interrupted)
{
	struct sigaction action = { .sa_handler = send_a_byte };
	struct job job;

	pair = new_pair();
	settle_service_thread();
	assert_ok(sigaction(SIGUSR1, &action, NULL));
	job_start(&job, take_a_signal_in_the_midst_of_cancellation, 0);
	assert_eventually(awaits_cancellation);
	assert_ok(pthread_cancel(job.thread));
	assert_eventually(has_sent);
	deliver_cancellation(&job);
	assert_still_carries();
}
