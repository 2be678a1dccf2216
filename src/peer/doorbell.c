/* Wakes the peer's threads, and tells ours which lanes have news. */
#include "core/budget.h"
#include "core/os.h"
#include "core/savings.h"
#include "core/self.h"
#include "peer/internal.h"
#include "shm/bell.h"
#include "shm/socket.h"

#define RINGS_MAX 64
/*
 * The doorbell that two peers get at their introduction. A thread waits on this one until the peer
 * has received the doorbell that the thread made for itself.
 */
#define COMMON_BELL 0U
#define NO_BELL UINT32_MAX

/* Its address names the thread. */
static THREAD_LOCAL char this_thread;
/* The last peer that had no doorbell to spare for this thread, and the one that it shares. */
static THREAD_LOCAL const struct peer *shared_with;
static THREAD_LOCAL uint32_t shared_bell;

static void open_bell(struct doorbell *bell, struct peer *peer, int fd)
{
	lock_take(&bell->lock);
	bell->peer = peer;
	bell->thread = NULL;
	bell->registered_in = 0;
	bell->fd = fd;
	lock_release(&bell->lock);
}

static void set_push(struct bell_push *push, int fd)
{
	lock_take(&push->lock);
	push->fd = fd;
	lock_release(&push->lock);
}

/* The common doorbell is one socket for both directions. */
void doorbells_open(struct peer *peer, int socket, int bell)
{
	for (uint32_t i = 0; i <= BELLS; i++) {
		open_bell(&peer->bells[i], peer, i ? -1 : bell);
		set_push(&peer->pushes[i], i == SERVICE_BELL ? socket : i ? -1 : bell);
	}
	peer->bells_made = 1;
	peer->pushes_made = 1;
	peer->arena.ours.head->bells_known = 1;
}

/* With the doorbell's lock held. */
static void end_hold(struct doorbell *bell)
{
	if (bell->holder)
		bell->holder->on_loss(bell->holder);
	bell->holder = NULL;
}

void doorbells_close(struct peer *peer)
{
	lock_take(&peer->bells_lock);
	for (uint32_t i = 0; i <= BELLS; i++) {
		int push = peer->pushes[i].fd;
		int bell = peer->bells[i].fd;

		set_push(&peer->pushes[i], -1);
		lock_take(&peer->bells[i].lock);
		peer->bells[i].fd = -1;
		end_hold(&peer->bells[i]);
		lock_release(&peer->bells[i].lock);
		if (i == COMMON_BELL || i == SERVICE_BELL) {
			shm_close_socket(push);
		} else {
			os_private_close(push);
			os_private_close(bell);
		}
	}
	lock_release(&peer->bells_lock);
}

static int make_bell(struct peer *peer, uint32_t number)
{
	int fd;
	int rc;

	if (peer->gone || !budget_has_fds(1) || !arena_prepare_news(&peer->arena, number))
		return -ENOMEM;
	os_hold_forks();
	fd = shm_bell_open();
	rc = fd < 0 ? fd : peer_send(peer, MESSAGE_BELL, number, fd);
	if (rc)
		os_private_close(fd);
	else
		open_bell(&peer->bells[number], peer, fd);
	os_release_forks();
	return rc;
}

static uint32_t find_own(const struct peer *peer)
{
	for (uint32_t number = 0; number < peer->bells_made; number++)
		if (peer->bells[number].thread == &this_thread)
			return number;
	return NO_BELL;
}

static bool is_spare(const struct doorbell *bell)
{
	return !bell->thread || os_call(tgkill, self_id, bell->thread_id) == -ESRCH;
}

/* A thread takes the doorbell of one that has ended, or else a new one, or else shares one. */
COLD static uint32_t take_bell(struct peer *peer)
{
	pid_t thread_id = os_call(gettid);
	uint32_t number = COMMON_BELL + 1;

	lock_take(&peer->bells_lock);
	while (number < peer->bells_made && !is_spare(&peer->bells[number]))
		number++;
	if (number == peer->bells_made && number < BELLS && !make_bell(peer, number))
		peer->bells_made++;
	if (number < peer->bells_made) {
		peer->bells[number].thread = &this_thread;
		peer->bells[number].thread_id = thread_id;
	} else {
		shared_bell = (uint32_t)thread_id % peer->bells_made;
		shared_with = peer;
		number = shared_bell;
	}
	lock_release(&peer->bells_lock);
	return number;
}

struct doorbell *doorbell_of_thread(struct peer *peer)
{
	uint32_t number = find_own(peer);

	if (number == NO_BELL)
		number = peer == shared_with && shared_bell < peer->bells_made ? shared_bell
									       : take_bell(peer);
	return &peer->bells[number < peer->arena.theirs.head->bells_known ? number : COMMON_BELL];
}

static uint32_t take_lowest(uint64_t *bits)
{
	uint32_t lowest = (uint32_t)__builtin_ctzll(*bits);

	*bits &= *bits - 1;
	return lowest;
}

static uint64_t take_bits(_Atomic uint64_t *word)
{
	return atomic_load(word) ? atomic_exchange(word, 0) : 0;
}

static struct news *our_news(const struct peer *peer, uint32_t bell)
{
	return arena_news(&peer->arena, &peer->arena.ours, bell);
}

static bool has_news(const struct news *news)
{
	for (uint32_t part = 0; part < NEWS_SUMMARY; part++)
		if (news->summary[part])
			return true;
	return false;
}

static void tell_news(const struct peer *peer, uint32_t bell, void (*tell)(struct owner *owner))
{
	const struct arena *arena = &peer->arena;
	struct news *news = our_news(peer, bell);

	for (uint32_t part = 0; part < NEWS_SUMMARY; part++) {
		for (uint64_t words = take_bits(&news->summary[part]); words;) {
			uint32_t first = (part * WORD_BITS + take_lowest(&words)) * WORD_BITS;
			uint64_t bits = first < arena_tenants(arena)
						? take_bits(&news->words[first / WORD_BITS])
						: 0;

			while (bits) {
				uint32_t tenant = first + take_lowest(&bits);
				struct owner *owner = tenant < arena_tenants(arena)
							      ? arena->tenants[tenant].owner
							      : NULL;

				if (owner)
					tell(owner);
			}
		}
	}
}

/* The peer sets a bit and then rung, so clear rung first. */
void doorbell_take_news(struct peer *peer, uint32_t bell, void (*tell)(struct owner *owner))
{
	our_news(peer, bell)->rung = 0;
	tell_news(peer, bell, tell);
}

/* With the doorbell's lock held, which keeps the peer's memory mapped while the fd is open. */
static bool is_rung(const struct doorbell *bell)
{
	return bell->fd >= 0 && our_news(bell->peer, doorbell_number(bell))->rung;
}

bool doorbell_is_rung(struct doorbell *bell)
{
	bool rung;

	lock_take(&bell->lock);
	rung = is_rung(bell);
	lock_release(&bell->lock);
	return rung;
}

bool doorbell_hold(struct doorbell *bell, struct bell_holder *holder,
		   void (*tell)(struct owner *owner))
{
	struct peer *peer;

	lock_take(&bell->lock);
	peer = !bell->holder && is_rung(bell) ? bell->peer : NULL;
	if (peer) {
		bell->holder = holder;
		peer->users++;
	}
	lock_release(&bell->lock);
	if (!peer)
		return false;
	tell_news(peer, doorbell_number(bell), tell);
	peer_release(peer);
	return true;
}

void doorbell_glance(struct doorbell *bell, void (*tell)(struct owner *owner))
{
	struct peer *peer;

	lock_take(&bell->lock);
	peer = is_rung(bell) && has_news(our_news(bell->peer, doorbell_number(bell))) ? bell->peer
										      : NULL;
	if (peer)
		peer->users++;
	lock_release(&bell->lock);
	if (!peer)
		return;
	tell_news(peer, doorbell_number(bell), tell);
	peer_release(peer);
}

/* Gives any fds that the peer has sent with its bytes. */
static void read_common_bell(const struct doorbell *bell, int fds[SHM_FDS])
{
	char rings[RINGS_MAX];
	int rc = shm_receive_bytes(bell->fd, rings, sizeof(rings), fds);

	/* A doorbell that stays readable would keep its waiters from sleeping, so end the peer. */
	if (rc != -EAGAIN && (rc <= 0 || fds[0] >= 0))
		os_call(shutdown, bell->peer->pushes[SERVICE_BELL].fd, SHUT_RDWR);
}

void doorbell_answer(struct doorbell *bell, void (*tell)(struct owner *owner))
{
	struct peer *peer = bell->peer;
	int fds[SHM_FDS] = { -1, -1 };

	lock_take(&bell->lock);
	if (bell->fd < 0) {
		lock_release(&bell->lock);
		return;
	}
	peer->users++;
	if (doorbell_number(bell) == COMMON_BELL)
		read_common_bell(bell, fds);
	else
		shm_bell_clear(bell->fd);
	our_news(peer, doorbell_number(bell))->rung = 0;
	end_hold(bell);
	lock_release(&bell->lock);
	shm_close_stranger(fds[0]);
	shm_close_stranger(fds[1]);
	tell_news(peer, doorbell_number(bell), tell);
	peer_release(peer);
}

static void ring(struct peer *peer, uint32_t bell, uint32_t tenant)
{
	struct news *news = arena_news(&peer->arena, &peer->arena.theirs, bell);
	struct bell_push *push = &peer->pushes[bell];
	uint32_t word = tenant / WORD_BITS;
	int64_t began;
	int rc;

	atomic_fetch_or(&news->words[word], UINT64_C(1) << tenant % WORD_BITS);
	atomic_fetch_or(&news->summary[word / WORD_BITS], UINT64_C(1) << word % WORD_BITS);
	if (atomic_load(&news->rung) || atomic_exchange(&news->rung, 1))
		return;
	began = savings_begin_wake();
	if (bell == SERVICE_BELL) {
		rc = peer_send(peer, MESSAGE_RING, 0, -1);
	} else {
		lock_take(&push->lock);
		rc = bell == COMMON_BELL
			     ? os_call(sendto, push->fd, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL)
			     : shm_bell_ring(push->fd);
		lock_release(&push->lock);
	}
	savings_end_wake(began);
	/* A full socket is readable already. After any other failure, the next news rings again. */
	if (rc < 0 && rc != -EAGAIN)
		news->rung = 0;
}

/* The word is odd while a thread may be sleeping on it. */
static void ring_futex(_Atomic uint32_t *word)
{
	uint32_t value = atomic_load(word);
	int64_t began;

	if (!(value & 1) || !atomic_compare_exchange_strong(word, &value, value + 1))
		return;
	began = savings_begin_wake();
	os_call(futex, word, FUTEX_WAKE, INT_MAX);
	savings_end_wake(began);
}

APART static void wake_sleepers(struct peer *peer, struct slot *slot)
{
	uint32_t bell = atomic_load(&slot->bell) ? atomic_exchange(&slot->bell, 0) : 0;

	ring_futex(&slot->futex);
	if (bell && bell <= BELLS + 1)
		ring(peer, bell - 1, (uint32_t)(slot - peer->arena.theirs.slots));
}

void doorbell_wake(struct peer *peer, struct slot *slot)
{
	if (atomic_load(&slot->bell) || (atomic_load(&slot->futex) & 1))
		wake_sleepers(peer, slot);
}

void doorbell_summon(struct peer *peer, uint32_t tenant)
{
	ring(peer, SERVICE_BELL, tenant);
}
