/* Puts a thread to sleep, with the program's signals and cancellation, and wakes it. */
#include "core/opening.h"
#include "core/os.h"
#include "core/sanitizer.h"
#include "core/unwind.h"
#include "peer/peer.h"
#include "wait/wait.h"

#define SPARES 64

/* Each holds an eventfd plus one, or 0. */
static PER_PROCESS atomic_int spares[SPARES];
static PER_PROCESS atomic_bool withholding;

static int take_eventfd(void)
{
	for (size_t i = 0; i < SPARES; i++) {
		int held = atomic_load(&spares[i]) ? atomic_exchange(&spares[i], 0) : 0;

		if (held)
			return held - 1;
	}
	return atomic_load(&withholding) ? -1 : OPEN_PRIVATE(os_eventfd_open());
}

static void return_eventfd(int eventfd)
{
	for (size_t i = 0; i < SPARES && !atomic_load(&withholding); i++) {
		int empty = 0;

		if (atomic_compare_exchange_strong(&spares[i], &empty, eventfd + 1))
			return;
	}
	os_private_close(eventfd);
}

void wait_withhold_eventfds(bool on)
{
	atomic_store(&withholding, on);
	for (size_t i = 0; on && i < SPARES; i++)
		os_private_close(atomic_exchange(&spares[i], 0) - 1);
}

static void wake(struct watcher *watcher, uint32_t events)
{
	struct sleep *sleep = container_of(watcher, struct interest, watcher)->sleep;

	(void)events;
	if (watcher->in_kernel || atomic_exchange(&sleep->woken, true))
		return;
	if (sleep->futex.word)
		os_futex_wake_all(sleep->futex.word);
	else if (sleep->eventfd >= 0)
		os_eventfd_signal(sleep->eventfd);
}

void sleep_watch(struct sleep *sleep, size_t index, struct sock *sock, uint32_t mask,
		 struct pollfd *slot)
{
	struct doorbell *bell = sock_doorbell(sock);

	if (!sleep->wakeable)
		sleep->eventfd = take_eventfd();
	sleep->wakeable = true;
	*slot = (struct pollfd){ .fd = bell ? bell->fd : sock->wait_fd, .events = POLLIN };
	sleep->interests[index] =
		(struct interest){ { .mask = mask, .notify = wake }, sleep, slot, bell };
	sock_watch(sock, &sleep->interests[index].watcher);
}

/* A futex cannot let held signals in as it begins. */
bool sleep_may_use_futex(const struct sock *sock)
{
	return sock->has_doorbells && sock->wait_fd >= 0 && guard_sees_handlers &&
	       !guard.holds_signals && SANITIZER_ALLOWS_RAW_SLEEPS;
}

void sleep_watch_futex(struct sleep *sleep, struct sock *sock, uint32_t mask)
{
	sleep->call = SLEEP_FUTEX;
	sleep->wakeable = true;
	sleep->interests[0] =
		(struct interest){ { .mask = mask, .notify = wake }, sleep, NULL, NULL };
	sock_watch(sock, &sleep->interests[0].watcher);
}

void sleep_watch_kernel(struct sleep *sleep, size_t index, struct sock *sock, uint32_t mask)
{
	sleep->interests[index] = (struct interest){
		{ .in_kernel = true, .mask = mask, .notify = wake }, sleep, NULL, NULL
	};
	sock_watch(sock, &sleep->interests[index].watcher);
}

static bool is_readable(const struct interest *interest)
{
	return interest->wait_fd && interest->wait_fd->revents;
}

void sleep_end(struct sleep *sleep)
{
	struct doorbell *answered = NULL;

	/* After a fork in a signal handler, the eventfd and the watchers are the parent's. */
	if (sleep->forks != self_forks)
		return;
	for (size_t i = 0; i < sleep->interest_count; i++) {
		struct interest *interest = &sleep->interests[i];
		struct sock *sock = interest->watcher.sock;

		if (!sock)
			continue;
		sock_lock(sock);
		if (interest->watcher.linked) {
			sock_unwatch(&interest->watcher);
			/* A move may have been waiting for this thread to leave the kernel. */
			if (interest->watcher.in_kernel && sock->type->end_wait)
				sock->type->end_wait(sock);
			else if (is_readable(interest))
				sock_wake(sock);
		}
		sock_unlock(sock);
		if (interest->bell && interest->bell != answered && is_readable(interest)) {
			answered = interest->bell;
			sock_answer(answered);
		}
	}
	if (sleep->eventfd < 0)
		return;
	/* Waking needs a socket's lock, so any write to the eventfd is complete by now. */
	if (sleep->woken)
		os_eventfd_clear(sleep->eventfd);
	return_eventfd(sleep->eventfd);
}

static void abandon(void *sleep)
{
	if (!guard_enter())
		return;
	sleep_end(sleep);
	guard_leave();
}

/*
 * It is a cancellation point, as libc's own sleeps are. It always has a time-out, since the kernel
 * would otherwise restart it after a handler without asking us.
 */
static int sleep_on_futex(const struct futex_wait *futex)
{
	int type = PTHREAD_CANCEL_DEFERRED;
	int rc;

	os_set_cancel_type(PTHREAD_CANCEL_ASYNCHRONOUS, &type);
	rc = os_call(futex, futex->word, FUTEX_WAIT, futex->value, &guard.futex_limit);
	os_set_cancel_type(type, NULL);
	return rc == -EINTR ? rc : 0;
}

/* Call outside the guard. Returns inside it. */
static int call_kernel(const struct sleep *sleep, nfds_t count, int64_t deadline,
		       const sigset_t *mask)
{
	bool timed = deadline != NEVER && sleep->call != SLEEP_PEEK;
	struct timespec left = timed ? clock_until(deadline) : (struct timespec){ 0 };
	int left_ms = timed ? (int)MIN(howmany(clock_span_of(&left), MILLISECOND), INT_MAX) : -1;
	int saved_errno = errno;
	char byte;
	int rc;

	if (sleep->call == SLEEP_PEEK)
		rc = os_result(os_recv(sleep->fds->fd, &byte, 1, MSG_PEEK));
	else if (sleep->call == SLEEP_FUTEX)
		rc = sleep_on_futex(&sleep->futex);
	else if (sleep->call == SLEEP_EPOLL)
		rc = os_result(
			os_epoll_pwait(sleep->fds->fd, sleep->events, (int)count, left_ms, mask));
	else
		rc = os_result(os_ppoll(sleep->fds, count, timed ? &left : NULL, mask));
	errno = saved_errno;
	guard_enter();
	return rc;
}

/* Leaves the guard, unless signals are being held. */
static bool step_out(void)
{
	guard_leave_quickly();
	if (!guard.holds_signals)
		return true;
	guard_enter();
	return false;
}

/*
 * Signals are held between two sleeps, so that one that comes then interrupts the second. With the
 * shim's relay a call's first sleep can spare that: a signal just before it is like one just before
 * the call. A peek always can, since the kernel restarts it as it would the program's own recv.
 * So can a futex, since a handler that runs just before it clears its time-out.
 */
int sleep_on(struct sleep *sleep, nfds_t count, int64_t deadline)
{
	struct unwind unwind;
	int rc;

	guard.handled = guard.missed;
	guard.missed = 0;
	if (guard.handled)
		return -EINTR;
	unwind_push(&unwind, abandon, sleep);
	if (sleep->call == SLEEP_FUTEX)
		guard.futex_limit = deadline == NEVER ? (struct timespec){ .tv_sec = INT32_MAX }
						      : clock_until(deadline);
	if (guard_sees_handlers &&
	    (!guard.slept || sleep->call == SLEEP_PEEK || sleep->call == SLEEP_FUTEX) &&
	    step_out()) {
		rc = call_kernel(sleep, count, deadline, sleep->mask);
	} else {
		sigset_t program = *guard_hold_signals();

		/* A sleep that was to be on a futex only lets the signal in. */
		deadline = sleep->call == SLEEP_FUTEX ? 0 : deadline;
		sleep->call = sleep->call == SLEEP_EPOLL ? SLEEP_EPOLL : SLEEP_POLL;
		guard.holds_signals = false;
		guard_leave_quickly();
		rc = call_kernel(sleep, count, deadline, sleep->mask ? sleep->mask : &program);
		guard.mask = program;
		guard.holds_signals = true;
	}
	unwind_pop(&unwind);
	if (sleep->call != SLEEP_PEEK) {
		guard.missed = rc == -EINTR ? 0 : guard.handled;
		guard.slept = true;
	}
	return rc;
}

int sleep_run(struct sleep *sleep)
{
	int rc = -EINVAL;

	if (sleep->call == SLEEP_FUTEX)
		return sleep_on(sleep, 0, sleep->deadline);
	if (sleep->wakeable)
		sleep->fds[sleep->count] =
			(struct pollfd){ .fd = sleep->eventfd, .events = POLLIN };
	if (!sleep->wakeable || sleep->eventfd >= 0)
		rc = sleep_on(sleep, sleep->count + sleep->wakeable, sleep->deadline);
	/* There is no eventfd, or it makes one more entry than the limit on fds allows. */
	if (rc == -EINVAL && sleep->wakeable)
		rc = sleep_on(sleep, sleep->count, MIN(sleep->deadline, clock_now() + WAIT_SLICE));
	return rc;
}
