/* Grows and sorts lists. */
#include "list.h"

#include "core/util.h"
#include "say.h"

#include <stdlib.h>
#include <string.h>

void *allocate(void *old, size_t count, size_t size)
{
	void *memory = reallocarray(old, count, size);

	if (!memory) {
		say("out of memory");
		exit(EXIT_FAILURE);
	}
	return memory;
}

void *list_grow(struct list *list, size_t item_size)
{
	if (list->count == list->room) {
		list->room = MAX(2 * list->room, 16);
		list->items = allocate(list->items, list->room, item_size);
	}
	return memset((char *)list->items + list->count++ * item_size, 0, item_size);
}

void list_sort(const struct list *list, size_t item_size, int (*order)(const void *, const void *))
{
	if (list->count)
		qsort(list->items, list->count, item_size, order);
}
