/*
 * Keeps the doorbells of an epoll set.
 *
 * A wait that finds just one doorbell rung reads from shared memory which lanes have news, and then
 * holds the doorbell: it leaves that fd readable until no item is hot. The set's fd stays readable
 * meanwhile without our eventfd, and the peer need not ring again, so both save system calls.
 */
#include "core/os.h"
#include "epoll/set.h"

static void remember(struct set *set, struct doorbell *bell)
{
	unsigned int place = set->bell_count;

	for (unsigned int i = 0; i < set->bell_count; i++) {
		if (set->bells[i] == bell)
			return;
		if (set->bells[i]->fd < 0)
			place = i;
	}
	if (place == SET_BELLS) {
		set->has_unlisted = true;
		return;
	}
	set->bells[place] = bell;
	set->bell_count += place == set->bell_count;
}

/* A doorbell stays in the set until it is closed, whichever sockets use it. */
bool bells_register(struct set *set, struct doorbell *bell)
{
	uint64_t name = set->inner_serial;
	int rc = 0;

	if (atomic_load(&bell->registered_in) == name)
		return true;
	lock_take(&bell->lock);
	if (bell->fd >= 0)
		rc = os_epoll_add(set->inner, bell->fd, EPOLLIN | EPOLLET,
				  (char *)bell + IS_DOORBELL);
	if (!rc || rc == -EEXIST)
		bell->registered_in = name;
	lock_release(&bell->lock);
	remember(set, bell);
	return !rc || rc == -EEXIST;
}

/* Any thread may call this, when it reads or closes the doorbell. */
static void lose_hold(struct bell_holder *holder)
{
	struct set *set = container_of(holder, struct set, holder);

	lock_take(&set->hot_lock);
	set->held_bell = NULL;
	set_update_eventfd(set);
	lock_release(&set->hot_lock);
}

static struct doorbell *find_only_rung(const struct set *set)
{
	struct doorbell *found = NULL;

	for (unsigned int i = 0; i < set->bell_count; i++) {
		if (!doorbell_is_rung(set->bells[i]))
			continue;
		if (found)
			return NULL;
		found = set->bells[i];
	}
	return found;
}

bool bells_hold_one(struct set *set)
{
	/*
	 * A doorbell that is held rings no more, so it would give no edges. And a peer that stops
	 * halfway through ringing leaves it unreadable, which would fail another waiting thread.
	 */
	bool may_hold =
		!set->has_unlisted && !set->held_bell && !set->gives_edges && set->waiters == 1;
	struct doorbell *bell = may_hold ? find_only_rung(set) : NULL;

	if (!bell || bell->registered_in != set->inner_serial)
		return false;
	/* A pass follows. Set first, since the hold may be lost as soon as it has been taken. */
	lock_take(&set->hot_lock);
	set->passing = true;
	set->held_bell = bell;
	lock_release(&set->hot_lock);
	set->holder.on_loss = lose_hold;
	if (sock_hold_doorbell(bell, &set->holder))
		return true;
	lose_hold(&set->holder);
	return false;
}

void bells_glance(const struct set *set)
{
	for (unsigned int i = 0; i < set->bell_count; i++)
		sock_glance_at_doorbell(set->bells[i]);
}

/* The lock waits for another thread that is in lose_hold. */
void bells_let_go(struct set *set)
{
	struct doorbell *bell;

	lock_take(&set->hot_lock);
	bell = set->held_bell;
	lock_release(&set->hot_lock);
	if (bell)
		sock_answer(bell);
}
