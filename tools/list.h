/* A growing array. */
#ifndef SIDELANE_TOOLS_LIST_H
#define SIDELANE_TOOLS_LIST_H

#include <stddef.h>

struct list {
	void *items;
	size_t count;
	size_t room;
};

/* As reallocarray, but it ends the command if memory is short. */
void *allocate(void *old, size_t count, size_t size);
/* Returns a new zeroed item. */
void *list_grow(struct list *list, size_t item_size);
void list_sort(const struct list *list, size_t item_size, int (*order)(const void *, const void *));

#define list_add(list, type) ((type *)list_grow(list, sizeof(type)))
#define LIST_EACH(type, each, list)                                                            \
	for (type *each = (list)->items; each && each < (type *)(list)->items + (list)->count; \
	     each++)
#define ORDER(a, b) (((a) > (b)) - ((a) < (b)))

#endif
