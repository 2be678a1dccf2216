/* Hands out objects from mappings of its own. */
#include "core/pool.h"

#include "core/os.h"

#define SLAB_SIZE KIB(32)

void *pool_take(struct pool *pool, size_t size)
{
	void *object;

	lock_take(&pool->lock);
	if (!pool->free && pool->left < size) {
		pool->fresh = os_map(SLAB_SIZE);
		pool->left = pool->fresh ? SLAB_SIZE : 0;
	}
	object = pool->free;
	if (object) {
		pool->free = *(void **)object;
	} else if (pool->left) {
		object = pool->fresh;
		pool->fresh += size;
		pool->left -= size;
	}
	lock_release(&pool->lock);
	return object;
}

void pool_give(struct pool *pool, void *object)
{
	lock_take(&pool->lock);
	*(void **)object = pool->free;
	pool->free = object;
	lock_release(&pool->lock);
}
