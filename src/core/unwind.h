/*
 * Cleanups for a thread that leaves a sleep sideways. glibc runs these on cancellation and also on
 * a longjmp out of a signal handler, which pthread_cleanup_push does not cover.
 */
#ifndef SIDELANE_CORE_UNWIND_H
#define SIDELANE_CORE_UNWIND_H

#include <pthread.h>

struct unwind {
	struct _pthread_cleanup_buffer buffer;
};

/* glibc exports both, and no longer declares them. */
void _pthread_cleanup_push(struct _pthread_cleanup_buffer *buffer, void (*run)(void *), void *arg);
void _pthread_cleanup_pop(struct _pthread_cleanup_buffer *buffer, int execute);

static inline void unwind_push(struct unwind *unwind, void (*run)(void *), void *arg)
{
	_pthread_cleanup_push(&unwind->buffer, run, arg);
}

/* Withdraws the latest cleanup without running it. */
static inline void unwind_pop(struct unwind *unwind)
{
	_pthread_cleanup_pop(&unwind->buffer, 0);
}

#endif
