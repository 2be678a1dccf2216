/*
 * What lanes and TCP have carried for a program since it started, for `sidelane stat --summary`.
 *
 * The processes of a program share their totals: see process/totals.c. Each thread adds
 * to them in batches, since a shared cache line would cost more than a send on a lane does.
 */
#ifndef SIDELANE_CORE_USAGE_H
#define SIDELANE_CORE_USAGE_H

#include "core/reason.h"
#include "core/util.h"

#include <stdatomic.h>
#include <stdint.h>

#define USAGE_REASONS 64
#define USAGE_NAME_SIZE 16
/* A thread flushes after this many bytes, where each call counts for USAGE_CALL_WEIGHT more. */
#define USAGE_BATCH KIB(256)
#define USAGE_CALL_WEIGHT KIB(4)

/* Of the sends and receives that moved bytes. */
struct traffic {
	_Atomic uint64_t calls;
	_Atomic uint64_t bytes;
};

/* The command may be of another release, so fields are only ever appended. */
struct usage {
	uint64_t family;       /* names the processes that share it, or is 0 before any fork */
	_Atomic uint64_t spin; /* nanoseconds */
	struct traffic lanes;
	struct usage_on_tcp {
		struct traffic traffic;
		_Atomic uint64_t times; /* that the reason has come; for REASON_NONE, moves */
	} tcp[USAGE_REASONS];		/* by enum reason */
};

struct usage_batch {
	uint64_t calls;
	uint64_t bytes;
};

/* The totals of this process alone, and those of its program, which are the same at first. */
extern struct usage usage_own;
extern struct usage *_Atomic usage;
extern const char usage_reason_names[USAGE_REASONS][USAGE_NAME_SIZE];
/* The bytes of shared memory that this process holds for its lanes. */
extern _Atomic uint64_t usage_memory;
extern THREAD_LOCAL struct usage_batch usage_on_lanes;
/* What is left of USAGE_BATCH. A new thread has none, so its first call arranges its last flush. */
extern THREAD_LOCAL int64_t usage_room;

/* Adds this thread's batches to the totals. */
void usage_flush(void);
void usage_count_tcp(enum reason reason, size_t size);
/* REASON_NONE counts a move. */
void usage_count_reason(enum reason reason);
void usage_count_spin(int64_t span);
void usage_count_memory(int64_t change);
void usage_add_own(struct usage *to);
void usage_begin_child(void);

static inline void usage_add(struct usage_batch *batch, size_t size)
{
	batch->calls++;
	batch->bytes += size;
	usage_room -= (int64_t)(size + USAGE_CALL_WEIGHT);
	if (usage_room <= 0)
		usage_flush();
}

static inline void usage_count_lane(size_t size)
{
	if (size)
		usage_add(&usage_on_lanes, size);
}

#endif
