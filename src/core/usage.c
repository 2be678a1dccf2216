/* Gathers each thread's counts, and adds them to the program's totals and to the board. */
#include "core/usage.h"

#include "core/board.h"
#include "core/times.h"

#include <pthread.h>
#include <string.h>

/* A thread keeps batches for this many reasons at once. */
#define TCP_BATCHES 4U
/* For a higher key, pthread_setspecific calls malloc, which a signal handler may not. */
#define KEYS_WITHOUT_MALLOC 32U
#define SPIN_BATCH (250 * MICROSECOND)

_Static_assert(REASON_COUNT <= USAGE_REASONS, "each reason has its totals");

const char usage_reason_names[USAGE_REASONS][USAGE_NAME_SIZE] = {
#define X(symbol, name, ...) [REASON_##symbol] = name,
	REASONS(X, REASON_OMIT)
#undef X
};

PER_PROCESS struct usage usage_own;
struct usage *_Atomic usage = &usage_own;
PER_PROCESS _Atomic uint64_t usage_memory;
THREAD_LOCAL struct usage_batch usage_on_lanes;
THREAD_LOCAL int64_t usage_room;

static pthread_key_t exit_key = KEYS_WITHOUT_MALLOC;

static THREAD_LOCAL struct {
	struct usage_batch on_tcp[TCP_BATCHES];
	uint8_t reasons[TCP_BATCHES];
	int64_t spin;
} pending;

static void add(_Atomic uint64_t *total, uint64_t amount)
{
	if (amount)
		atomic_fetch_add_explicit(total, amount, memory_order_relaxed);
}

/* Adds to a field of this process's totals, of the program's, and of the board's. */
#define ADD(field, amount)                                \
	do {                                              \
		struct usage *shared = usage;             \
		struct board *shown = board;              \
                                                          \
		add(&usage_own.field, amount);            \
		if (shared != &usage_own)                 \
			add(&shared->field, amount);      \
		if (shown)                                \
			add(&shown->usage.field, amount); \
	} while (0)

static struct usage_batch take(struct usage_batch *batch)
{
	struct usage_batch taken = *batch;

	*batch = (struct usage_batch){ 0 };
	return taken;
}

static void flush_tcp(size_t place)
{
	struct usage_batch batch = take(&pending.on_tcp[place]);

	ADD(tcp[pending.reasons[place]].traffic.calls, batch.calls);
	ADD(tcp[pending.reasons[place]].traffic.bytes, batch.bytes);
}

static void flush_all(void)
{
	struct usage_batch batch = take(&usage_on_lanes);

	ADD(lanes.calls, batch.calls);
	ADD(lanes.bytes, batch.bytes);
	ADD(spin, (uint64_t)pending.spin);
	pending.spin = 0;
	for (size_t place = 0; place < TCP_BATCHES; place++)
		if (pending.on_tcp[place].calls)
			flush_tcp(place);
}

/* Another destructor may still use a socket, and its call then arranges one more flush. */
static void flush_at_thread_exit(void *unused)
{
	(void)unused;
	flush_all();
	usage_room = 0;
}

__attribute__((constructor)) static void watch_thread_exits(void)
{
	pthread_key_create(&exit_key, flush_at_thread_exit);
}

void usage_flush(void)
{
	flush_all();
	usage_room = USAGE_BATCH;
	if (exit_key < KEYS_WITHOUT_MALLOC)
		pthread_setspecific(exit_key, &exit_key);
}

void usage_count_tcp(enum reason reason, size_t size)
{
	size_t place = reason % TCP_BATCHES;

	if (pending.reasons[place] != reason) {
		flush_tcp(place);
		pending.reasons[place] = (uint8_t)reason;
	}
	usage_add(&pending.on_tcp[place], size);
}

void usage_count_reason(enum reason reason)
{
	ADD(tcp[reason].times, 1);
	board_show_times(reason);
	usage_flush();
}

void usage_count_spin(int64_t span)
{
	pending.spin += span;
	if (pending.spin >= SPIN_BATCH)
		usage_flush();
}

void usage_count_memory(int64_t change)
{
	struct board *shown = board;

	add(&usage_memory, (uint64_t)change);
	if (shown)
		shown->memory = usage_memory;
}

static void add_traffic(struct traffic *to, const struct traffic *from)
{
	add(&to->calls, from->calls);
	add(&to->bytes, from->bytes);
}

void usage_add_own(struct usage *to)
{
	add(&to->spin, usage_own.spin);
	add_traffic(&to->lanes, &usage_own.lanes);
	for (size_t reason = 0; reason < REASON_COUNT; reason++) {
		add_traffic(&to->tcp[reason].traffic, &usage_own.tcp[reason].traffic);
		add(&to->tcp[reason].times, usage_own.tcp[reason].times);
	}
}

void usage_begin_child(void)
{
	take(&usage_on_lanes);
	memset(&pending, 0, sizeof(pending));
}
