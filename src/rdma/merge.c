/* Decides when a send is held, and sees that held bytes leave in time. */
#include "rdma/merge.h"

#include "tcp/tcp.h"

/* So many sends of a run always leave at once. */
#define MERGE_AFTER 4U

#define SENDS_PER_CLOCK 8U

/* Holding fewer sends than this is not worth the service thread's time. */
#define WORTHWHILE 4U
#define DOUBT_MAX 1024U

#define HOLDS 64U
#define CACHE_LINE 64
/* The service thread looks this many times after the last hold, so that a stream never wakes it. */
#define LOOKS 8U

/* Where the service thread finds held bytes. The lock of the sock guards setting and clearing it.
 */
struct hold {
	_Alignas(CACHE_LINE) struct sock *_Atomic sock;
	_Atomic int64_t due;
};

static void look(struct task *task, bool readable);

THREAD_LOCAL struct merge_run merge_run;
static THREAD_LOCAL struct hold *own_hold; /* which threads beyond HOLDS share */
static PER_PROCESS struct hold holds[HOLDS];
static atomic_uint threads;
static PER_PROCESS atomic_uint looks_left;
static struct task backstop = { .run = look };

static bool hold_bytes(struct sock *sock, const void *bytes, size_t size)
{
	return (sock->kind == &kind_tcp ? tcp_hold : connection_hold)(sock, bytes, size);
}

static bool post_bytes(struct sock *sock, const void *bytes, size_t size)
{
	return sock->kind == &kind_tcp ? tcp_send_quickly(sock, bytes, size)
				       : connection_send_quickly(sock, bytes, size);
}

/* False if someone else has done it. */
static bool post_held(struct hold *hold, struct sock *sock)
{
	if (atomic_load(&hold->sock) != sock)
		return false;
	atomic_store(&hold->sock, NULL);
	if (sock->kind && sock->kind->post_held)
		sock->kind->post_held(sock);
	return true;
}

static int64_t look_at(struct hold *hold, int64_t now)
{
	struct sock *sock = atomic_load(&hold->sock);
	int64_t due = atomic_load(&hold->due);

	if (!sock || now < due)
		return sock ? due : NEVER;
	sock_lock(sock);
	post_held(hold, sock);
	sock_unlock(sock);
	return NEVER;
}

/* A sender fills its hold and then renews looks_left, so either we go on or it schedules us. */
static void look(struct task *task, bool readable)
{
	unsigned int left = atomic_load(&looks_left);
	int64_t now = clock_now();
	int64_t next = now + MERGE_BACKSTOP;

	(void)readable;
	if (left && atomic_compare_exchange_strong(&looks_left, &left, left - 1))
		left--;
	if (!left)
		next = NEVER;
	for (unsigned int i = 0; i < MIN(atomic_load(&threads), HOLDS); i++) {
		int64_t due = look_at(&holds[i], now);

		next = MIN(next, due);
	}
	service_schedule(task, next);
}

static bool begin_holding(struct sock *sock, int64_t now)
{
	struct sock *none = NULL;

	if (!own_hold)
		own_hold = &holds[atomic_fetch_add(&threads, 1) % HOLDS];
	if (atomic_load(&own_hold->sock))
		return false;
	atomic_store(&own_hold->due, now + MERGE_BACKSTOP);
	if (!atomic_compare_exchange_strong(&own_hold->sock, &none, sock))
		return false;
	if (atomic_load(&looks_left) != LOOKS && !atomic_exchange(&looks_left, LOOKS))
		service_schedule(&backstop, now + MERGE_BACKSTOP);
	merge_run.hold = own_hold;
	merge_run.held = 0;
	merge_run.due = now + MERGE_HOLD_SPAN;
	return true;
}

/*
 * A post counts as in flight for as long again as it took. Completions cannot tell: most posts ask
 * for none, and Soft-RoCE has done all the work when the call returns.
 */
static void note_post(int64_t start)
{
	int64_t end = clock_now();

	merge_run.in_flight_until = end + CLAMP(end - start, FLIGHT_MIN, FLIGHT_MAX);
}

APART void merge_release_locked(void)
{
	struct merge_run *run = &merge_run;
	bool in_time = post_held(run->hold, run->sock);

	run->hold = NULL;
	if (in_time && run->held >= WORTHWHILE)
		run->doubt /= 2;
	else
		run->doubt = MIN(2 * run->doubt + MERGE_AFTER, DOUBT_MAX);
}

APART void merge_release(void)
{
	sock_lock(merge_run.sock);
	merge_release_locked();
	sock_unlock(merge_run.sock);
}

static void release_in_run(void)
{
	int64_t start = clock_now();

	merge_release_locked();
	note_post(start);
}

APART static bool send_first(struct sock *sock, const void *bytes, size_t size)
{
	int64_t now = clock_now();
	bool sent;

	if (now < merge_run.in_flight_until && begin_holding(sock, now)) {
		if (hold_bytes(sock, bytes, size))
			return true;
		merge_run.hold = NULL;
		post_held(own_hold, sock);
	}
	sent = post_bytes(sock, bytes, size);
	note_post(now);
	return sent;
}

/* A post into shared memory costs no more than holding does. */
static bool gains_by_merging(const struct sock *sock)
{
	return sock->kind != &kind_tcp ||
	       (sock->tcp.engaged && sock->tcp.flow.carrier == SIDELANE_RDMA);
}

static bool send_in_run(struct sock *sock, const void *bytes, size_t size)
{
	struct merge_run *run = &merge_run;

	if (run->hold && atomic_load_explicit(&run->hold->sock, memory_order_relaxed) == sock &&
	    hold_bytes(sock, bytes, size)) {
		if (++run->held % SENDS_PER_CLOCK == 0 && clock_now() >= run->due)
			release_in_run();
		return true;
	}
	if (run->hold)
		release_in_run();
	return send_first(sock, bytes, size);
}

bool merge_send(struct sock *sock, const void *bytes, size_t size)
{
	struct merge_run *run = &merge_run;

	if (++run->sends > MERGE_AFTER + run->doubt && size <= MERGE_SEND_MAX &&
	    sock == run->sock && gains_by_merging(sock))
		return send_in_run(sock, bytes, size);
	merge_yield(sock);
	return post_bytes(sock, bytes, size);
}
