/*
 * For a real UDP socket: chooses between RDMA and the kernel for each peer. The kernel takes a
 * peer's datagrams until the peer has agreed to RDMA, and again whenever that is in doubt.
 */
#include "core/clock.h"
#include "dgram/internal.h"

/* A name server's client sends fewer datagrams than this, and so never asks. */
#define ASK_AFTER 3U
/* A socket that shares its port may see a peer's first few, and then leave it to another socket. */
#define ADMIT_AFTER_IF_SHARED 16U

bool choice_has_kernel(const struct dgram *dgram, const struct peer *peer)
{
	return dgram->config.has_kernel && (!peer->routed || (peer->flags & DGRAM_HAS_KERNEL));
}

static void note_send(struct dgram *dgram, struct peer *peer)
{
	struct choice *choice = &peer->choice;
	int64_t now = clock_coarse();
	bool is_stale = now - peer->confirmed > ROUTE_LIFETIME;

	/* While a silent peer is asked again, only a steady sender stays on RDMA. */
	if (now - peer->last_sent > ROUTE_LIFETIME) {
		choice->sent = 0;
		choice->uses_rdma &= !is_stale;
	}
	peer->last_sent = now;
	if (!choice->uses_rdma && choice->sent < ASK_AFTER)
		choice->sent++;
	if (!peer->resolver.id && !choice->is_to_ask &&
	    (choice->uses_rdma ? is_stale
			       : choice->sent == ASK_AFTER && now >= choice->rests_until)) {
		choice->is_to_ask = true;
		dgram_schedule(dgram, now);
	}
	peer_refile(dgram, peer);
}

int dgram_offer(struct dgram *dgram, const union addr *source, const union addr *to,
		struct cursor *from)
{
	struct peer *peer = peer_get(dgram, to);
	union addr named;
	int rc;

	if (!peer)
		return -ENOTCONN;
	if (!choice_has_kernel(dgram, peer))
		return dgram_send(dgram, to, from);
	note_send(dgram, peer);
	named = addr_with_port(source, addr_port(&peer->source));
	if (!peer->choice.uses_rdma || (!addr_is_any(&named) && !addr_equal(&named, &peer->source)))
		return -ENOTCONN;
	rc = send_to_peer(dgram, peer, from);
	if (!rc || rc == -EAGAIN)
		return rc;
	if (rc != -EMSGSIZE)
		choice_rest(dgram, peer);
	return -ENOTCONN;
}

void choice_rest(struct dgram *dgram, struct peer *peer)
{
	struct choice *choice = &peer->choice;

	peer_give_up(dgram, peer);
	choice->uses_rdma = false;
	choice->rest = CLAMP(2 * choice->rest, ASK_REST_FIRST, ASK_REST_MAX);
	choice->rests_until = clock_coarse() + choice->rest;
	peer_refile(dgram, peer);
}

void choice_ask(struct dgram *dgram, struct peer *peer)
{
	peer->choice.is_to_ask = false;
	if (dgram->has_left || !dgram->config.may_reach(&peer->addr) || resolve_start(dgram, peer))
		choice_rest(dgram, peer);
}

void dgram_note_kernel_sender(struct dgram *dgram, const union addr *sender)
{
	struct peer *peer = peer_get(dgram, sender);

	if (!peer)
		return;
	peer->choice.heard += peer->choice.heard < UINT32_MAX;
	peer_refile(dgram, peer);
}

/*
 * Datagrams that came through the kernel show that the firewall lets this peer in, that no other
 * socket gets them, and that the program reads through us. If it has read none through us since the
 * peer's last request, someone else may be reading the kernel's socket.
 */
bool choice_admits(struct dgram *dgram, const union addr *asker)
{
	struct peer *peer = peer_find(dgram, asker);

	if (!peer || (dgram->only.sa.sa_family && !addr_equal(&dgram->only, asker)))
		return false;
	if (dgram->unread && peer->choice.reads_at_request == dgram->reads)
		peer->choice.heard = 0;
	peer->choice.reads_at_request = dgram->reads;
	return peer->choice.heard >= (dgram->config.shares_port ? ADMIT_AFTER_IF_SHARED : 1);
}
