/*
 * Has the kernel mark our death in each peer's memory, by the list of robust futexes that it walks
 * when a thread ends. The list is the service thread's, which ends only with the process. libc's
 * robust mutexes would not do, since they keep their pointers where the peer could change them.
 */
#include "core/os.h"
#include "peer/internal.h"

static PER_PROCESS struct robust_list_head list;

void life_begin(struct arena *arena)
{
	struct robust_list *entry = arena_life_entry(arena);

	if (!list.list.next)
		list = (struct robust_list_head){ { &list.list }, getpagesize(), NULL };
	arena->ours.head->life = (uint32_t)os_call(gettid);
	entry->next = list.list.next;
	/* A kill may come between any two instructions. */
	atomic_signal_fence(memory_order_seq_cst);
	list.list.next = entry;
	os_call(set_robust_list, &list, sizeof(list));
}

void life_end(struct arena *arena)
{
	const struct robust_list *entry = arena_life_entry(arena);
	struct robust_list *before = &list.list;

	while (before->next != entry)
		before = before->next;
	before->next = entry->next;
}
