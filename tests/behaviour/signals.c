/* Signals and cancellation during a call, as the kernel's TCP treats them. */
#include "support/test.h"

#include <setjmp.h>

static void interrupt(struct job *job, int number)
{
	int before = signals_caught;

	job_await_sleep(job);
	ck_assert_int_eq(pthread_kill(job->thread, number), 0);
	assert_eventually(signals_caught > before);
}

TEST_LOOP(a_handler_interrupts_recv, 2)
{
	struct job job;

	catch_signal(SIGUSR1, _i ? SA_RESETHAND : 0);
	job_start(&job, receive_byte, new_pair().server);
	interrupt(&job, SIGUSR1);
	assert_fails(job_join(&job), EINTR);
}

TEST(a_restarting_handler_does_not)
{
	struct pair pair = new_pair();
	struct job job;

	catch_signal(SIGUSR1, SA_RESTART);
	job_start(&job, receive_byte, pair.server);
	interrupt(&job, SIGUSR1);
	interrupt(&job, SIGUSR1);
	send_text(pair.client, "x");
	ck_assert_int_eq(job_join(&job), 1);
}

TEST(each_handler_has_its_own_way)
{
	struct job job;

	catch_signal(SIGUSR1, SA_RESTART);
	catch_signal(SIGUSR2, 0);
	job_start(&job, receive_byte, new_pair().server);
	interrupt(&job, SIGUSR1);
	interrupt(&job, SIGUSR2);
	assert_fails(job_join(&job), EINTR);
}

static volatile long sleeps_before_call;
static volatile sig_atomic_t interruptions;
static volatile sig_atomic_t interrupter_came;
static timer_t timers[2];

/*
 * A signal that comes before the thread has slept may have come before the call, or before its
 * restart. It does not count, and is soon sent again. A signal that counts must end the call, so
 * only a call that has lost it is still there for the next one.
 */
static void count_interruption(int number)
{
	struct itimerspec again = { .it_value = { 0, 10000000 } };

	if (number == SIGUSR1) {
		sleeps_before_call = count_sleeps();
		return;
	}
	interrupter_came = true;
	if (count_sleeps() != sleeps_before_call) {
		interruptions++;
		again.it_value.tv_sec = PATIENCE_MS / 1000;
	}
	timer_settime(timers[1], 0, &again, NULL);
}

/* The timers sweep the first milliseconds of a wait, in which it changes how it sleeps. */
TEST(no_signal_is_lost_or_mistaken_whenever_it_comes)
{
	struct sigaction action = { .sa_handler = count_interruption };
	struct sigevent to_thread = { .sigev_notify = SIGEV_THREAD_ID };
	struct pair pair;

	sigaddset(&action.sa_mask, SIGUSR2);
	assert_ok(sigaction(SIGUSR2, &action, NULL));
	action.sa_flags = SA_RESTART;
	assert_ok(sigaction(SIGUSR1, &action, NULL));
	pair = new_pair();
	to_thread._sigev_un._tid = gettid();
	for (int i = 0; i < 2; i++) {
		to_thread.sigev_signo = i ? SIGUSR2 : SIGUSR1;
		assert_ok(timer_create(CLOCK_MONOTONIC, &to_thread, &timers[i]));
	}
	for (long us = 9000; us < 13000; us += 25) {
		interruptions = interrupter_came = 0;
		sleeps_before_call = count_sleeps();
		timer_settime(timers[0], 0, &(struct itimerspec){ { 0, 0 }, { 0, us * 500 } },
			      NULL);
		timer_settime(timers[1], 0, &(struct itimerspec){ { 0, 0 }, { 0, us * 1000 } },
			      NULL);
		assert_fails(receive_byte(pair.server), EINTR);
		ck_assert(interrupter_came);
		ck_assert_int_le(interruptions, 1);
	}
}

TEST(a_call_with_a_timeout_is_never_restarted)
{
	struct pair pair = new_pair();
	struct job job;

	catch_signal(SIGUSR1, SA_RESTART);
	set_timeout(pair.server, SO_RCVTIMEO, PATIENCE_MS);
	job_start(&job, receive_byte, pair.server);
	interrupt(&job, SIGUSR1);
	assert_fails(job_join(&job), EINTR);
}

static long poll_input(int fd)
{
	struct pollfd entry = { .fd = fd, .events = POLLIN };

	return api.poll(&entry, 1, -1);
}

static long epoll_input(int fd)
{
	struct epoll_event event = { .events = EPOLLIN };
	int set = api.epoll_create(0);

	assert_ok(api.epoll_ctl(set, EPOLL_CTL_ADD, fd, &event));
	return api.epoll_wait(set, &event, 1, -1);
}

static long (*const waits[])(int) = { poll_input, epoll_input, receive_byte };

TEST_LOOP(a_poll_is_never_restarted, 2)
{
	struct job job;

	catch_signal(SIGUSR1, SA_RESTART);
	job_start(&job, waits[_i], new_pair().server);
	interrupt(&job, SIGUSR1);
	assert_fails(job_join(&job), EINTR);
}

TEST_LOOP(a_cancelled_wait_leaves_the_socket_usable, COUNT(waits))
{
	struct pair pair = new_pair();
	static struct job job;
	void *result;

	settle_service_thread();
	job_start(&job, waits[_i], pair.server);
	job_await_sleep(&job);
	ck_assert_int_eq(pthread_cancel(job.thread), 0);
	ck_assert_int_eq(pthread_join(job.thread, &result), 0);
	ck_assert_ptr_eq(result, PTHREAD_CANCELED);
	send_text(pair.client, "still here");
	expect_text(pair.server, "still here");
}

static sigjmp_buf escape;

static void jump_out(int number)
{
	siglongjmp(escape, number);
}

static void overwrite_stack(void)
{
	volatile char junk[16384];

	for (size_t i = 0; i < sizeof(junk); i++)
		junk[i] = (char)0xa5;
}

static long wait_until_escape(int fd)
{
	if (!sigsetjmp(escape, 1))
		return receive_byte(fd);
	overwrite_stack();
	signals_caught++;
	expect_text(fd, "after the jump");
	return -2;
}

TEST(a_longjmp_out_of_a_wait_leaves_the_socket_usable)
{
	struct pair pair = new_pair();
	struct job job;

	signal(SIGUSR1, jump_out);
	job_start(&job, wait_until_escape, pair.server);
	interrupt(&job, SIGUSR1);
	send_text(pair.client, "after the jump");
	ck_assert_int_eq(job_join(&job), -2);
}
