/* Keeps the list of peers, and lets one go when it has died or has long had no lane. */
#include "core/clock.h"
#include "core/os.h"
#include "core/pool.h"
#include "peer/internal.h"

/* The kernel walks no more than 2,048 robust futexes. */
#define PEERS_MAX 2000U

PER_PROCESS struct lock peers_lock;
PER_PROCESS struct peer_list peers;
PER_PROCESS _Atomic uint64_t peers_ports;

static PER_PROCESS struct pool pool;
static PER_PROCESS unsigned int peer_count;

static void wake_owner(struct owner *owner)
{
	service_schedule(&owner->task, 1);
}

void peer_trim_later(struct peer *peer)
{
	if (!atomic_load(&peer->timed) && !atomic_exchange(&peer->timed, true))
		service_schedule(&peer->task, clock_coarse() + TRIM_INTERVAL);
}

void peer_release(struct peer *peer)
{
	int left;

	atomic_store_explicit(&peer->was_used, true, memory_order_relaxed);
	left = atomic_fetch_sub(&peer->users, 1) - 1;
	if (left == 1)
		peer_trim_later(peer);
	if (left)
		return;
	arena_unmap(&peer->arena);
	pool_give(&pool, peer);
}

/* Its lanes keep the memory until each has returned. */
static void let_go(struct peer *peer)
{
	const struct peer *other;
	uint64_t ports = 0;

	peer->listed = false;
	peer->gone = true;
	peer_count--;
	TAILQ_REMOVE(&peers, peer, link);
	TAILQ_FOREACH(other, &peers, link)
		ports |= other->ports;
	peers_ports = ports;
	life_end(&peer->arena);
	service_unwatch(peer->pushes[SERVICE_BELL].fd);
	doorbells_close(peer);
	for (uint32_t slot = 0; slot < peer->arena.plan.slots; slot++) {
		struct owner *owner = peer->arena.tenants[slot].owner;

		if (owner)
			wake_owner(owner);
	}
	peer_release(peer);
}

/* Returns whether the peer is still worth its memory and its fds. */
static bool tidy(struct peer *peer)
{
	int64_t now = clock_coarse();

	peer->timed = false;
	if (atomic_exchange(&peer->was_used, false) || peer->users > 1)
		peer->unused_since = now;
	if (arena_trim(&peer->arena) || peer->users == 1)
		peer_trim_later(peer);
	return now - peer->unused_since < PEER_LIFETIME;
}

static void attend(struct task *task, bool readable)
{
	struct peer *peer = container_of(task, struct peer, task);

	lock_take(&peers_lock);
	if (peer->listed && !(readable ? peer_take_messages(peer) : tidy(peer)))
		let_go(peer);
	else if (peer->listed)
		doorbell_take_news(peer, SERVICE_BELL, wake_owner);
	lock_release(&peers_lock);
}

int peers_add(const struct acquaintance *acquaintance)
{
	struct peer *peer = peer_count < PEERS_MAX ? pool_take(&pool, sizeof(*peer)) : NULL;
	int rc = peer ? arena_map(&peer->arena, acquaintance->memory, acquaintance->plan,
				  acquaintance->second)
		      : -ENOMEM;

	if (!rc) {
		peer->task.run = attend;
		rc = service_watch(&peer->task, acquaintance->socket, EPOLLIN);
		if (rc)
			arena_unmap(&peer->arena);
	}
	if (rc) {
		if (peer)
			pool_give(&pool, peer);
		return rc;
	}
	peer->token = acquaintance->token;
	peer->user = acquaintance->user;
	peer->channel = acquaintance->channel;
	peer->is_trusted = !peer->channel && peer_user_rules(peer->user, geteuid());
	peer->trusts_us = !peer->channel && peer_user_rules(geteuid(), peer->user);
	peer->ports = 0;
	peer->users = 1;
	peer->gone = false;
	peer->timed = false;
	peer->was_used = true;
	peer->listed = true;
	doorbells_open(peer, acquaintance->socket, acquaintance->bell);
	life_begin(&peer->arena);
	if (!peer_count++)
		TAILQ_INIT(&peers);
	TAILQ_INSERT_HEAD(&peers, peer, link);
	peer_trim_later(peer);
	return 0;
}

/* A process that is connected to itself is in the list twice. */
bool peers_note_port(uint64_t token, uid_t user, in_port_t port)
{
	struct peer *peer;
	bool found = false;

	TAILQ_FOREACH(peer, &peers, link) {
		if (peer->channel || peer->token != token || peer->user != user)
			continue;
		peer->ports |= port_bit(port);
		peers_ports |= port_bit(port);
		found = true;
	}
	return found;
}

bool peers_have_foreign(uint64_t token)
{
	const struct peer *peer;

	TAILQ_FOREACH(peer, &peers, link)
		if (peer->channel && peer->token == token)
			return true;
	return false;
}

void peers_part(void)
{
	lock_take(&peers_lock);
	introductions_cancel();
	while (!TAILQ_EMPTY(&peers))
		let_go(TAILQ_FIRST(&peers));
	lock_release(&peers_lock);
}
