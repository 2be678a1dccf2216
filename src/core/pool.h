/*
 * Objects of one size, without malloc, since the caller may be a signal handler. Their memory is
 * reused but never unmapped, so a stale pointer stays safe to follow.
 */
#ifndef SIDELANE_CORE_POOL_H
#define SIDELANE_CORE_POOL_H

#include "core/lock.h"

#include <stddef.h>

/* It starts zeroed. Make it PER_PROCESS, since a fork may catch another thread inside. */
struct pool {
	struct lock lock;
	void *free;
	char *fresh;
	size_t left;
};

/* Returns zeroes, or what a former user left in all but the first pointer's place. May be NULL. */
void *pool_take(struct pool *pool, size_t size);
void pool_give(struct pool *pool, void *object);

#endif
