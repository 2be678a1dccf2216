/*
 * Shows, with none of our bytes in the stream, that the link's peer holds the TCP connection: it
 * sends its program's bytes in segments whose sizes are drawn by lot. docs/lanes.md has the rules.
 */
#include "core/os.h"
#include "remote/internal.h"

#include <endian.h>
#include <netinet/tcp.h>

/* A round is worth up to this many bits. More would use up a small message in one round. */
#define ROUND_BITS_MAX 4U
#define PROOF_BITS 40U
/* An honest peer misses a round only if TCP sends a segment twice. */
#define MISSES_MAX 4U

void proof_note_send(struct remote *remote, size_t size)
{
	struct meeting *meeting = &remote->meeting;

	if (remote->phase != PHASE_MEETING || remote->tx != TX_TCP || !meeting->trusted ||
	    !meeting->proof.is_under_way || size < 2)
		return;
	remote_hold(remote);
	meeting->proof.uses_bytes = true;
}

static void release(struct remote *remote)
{
	resend_begin(remote, false);
	if (remote->tx == TX_RESEND)
		resend_feed(remote);
}

static void conclude(struct remote *remote)
{
	remote->meeting.proof.is_under_way = false;
	remote->deadline = MAX(remote->deadline, clock_now() + MEET_SPAN);
	vouch_end(remote);
	/* In eager mode, first bytes that no round has touched go on waiting for the lane. */
	if (remote->meeting.proof.uses_bytes)
		release(remote);
}

/* An end that is to move at once may have too few bytes for the rounds, so it tries this first. */
static void say_vouch(struct remote *remote)
{
	struct proof *proof = &remote->meeting.proof;
	const struct flow *flow = remote->lane.flow;

	if (proof->has_vouched || proof->proving != PROVING_IDLE ||
	    !(flow->terms.eager || flow->is_asked))
		return;
	proof->has_vouched = true;
	if (!vouch_begin(remote))
		return;
	proof->proving = PROVING_VOUCHED;
	meet_say(remote, FRAME_VOUCH, 0, NULL);
}

static void check_vouch(struct remote *remote)
{
	struct proof *proof = &remote->meeting.proof;

	proof->checking = CHECKING_IDLE;
	if (vouch_is_good(remote))
		proof->bits_in_a_row = PROOF_BITS;
	else
		meet_say(remote, FRAME_SEEN, 0, NULL);
}

static void say_offer(struct remote *remote)
{
	struct proof *proof = &remote->meeting.proof;
	struct flow *flow = remote->lane.flow;
	uint32_t range = (uint32_t)MIN(stash_size(&remote->owed), 1U << ROUND_BITS_MAX);
	uint8_t pledge[TOKEN_SIZE];

	proof->our_bits = (unsigned int)__builtin_ctz(round_down_pow2(range));
	proof->proving = PROVING_OFFERED;
	proof->uses_bytes = true;
	meet_draw(remote, proof->secret);
	wire_make_pledge(pledge, &remote->meeting.transcript, flow->accepted, proof->secret);
	flow_push(flow);
	meet_say(remote, FRAME_OFFER, flow->sent.bytes << OFFER_SHIFT | proof->our_bits, pledge);
}

/* The checker has all earlier bytes, so the kernel has room. If not, the round is missed. */
static void hear_draw(struct remote *remote, const uint8_t nonce[TOKEN_SIZE])
{
	struct proof *proof = &remote->meeting.proof;
	struct flow *flow = remote->lane.flow;
	struct stash *owed = &remote->owed;
	struct iovec part;
	struct cursor from = cursor_over(&part, owed->start,
					 wire_draw_size(&remote->meeting.transcript, flow->accepted,
							proof->secret, nonce, proof->our_bits));
	ssize_t sent = flow_put_forcibly(flow, &from);

	flow_push(flow);
	/* Later sends need the whole of the buffer behind these bytes. */
	owed->end -= MAX(sent, 0);
	memmove(owed->start, owed->start + MAX(sent, 0), stash_size(owed));
	proof->proving = PROVING_SHOWN;
	meet_say(remote, FRAME_SHOW, flow->sent.bytes + stash_size(owed), proof->secret);
}

static bool hear_offer(struct proof *proof, const struct note *frame)
{
	uint64_t number = be64toh(frame->number);

	proof->bits = number % (1U << OFFER_SHIFT);
	proof->expected.bytes = number >> OFFER_SHIFT;
	proof->checking = CHECKING_OFFERED;
	proof->uses_bytes = true;
	memcpy(proof->pledge, frame->token, TOKEN_SIZE);
	return proof->bits && proof->bits <= ROUND_BITS_MAX;
}

static bool hear_show(struct remote *remote, const struct note *frame)
{
	const uint8_t *secret = frame->token;
	const struct transcript *transcript = &remote->meeting.transcript;
	struct proof *proof = &remote->meeting.proof;
	bool peer = !remote->lane.flow->accepted;
	uint8_t pledge[TOKEN_SIZE];

	proof->expected.bytes +=
		wire_draw_size(transcript, peer, secret, proof->nonce, proof->bits);
	proof->expected.segments++;
	proof->whole_at = be64toh(frame->number);
	proof->checking = CHECKING_SHOWN;
	wire_make_pledge(pledge, transcript, peer, secret);
	return key_same_tag(pledge, proof->pledge);
}

static void end_round(struct remote *remote)
{
	remote->meeting.proof.proving = PROVING_IDLE;
	/* Eager mode would rather wait, so only a round that stalls ends its hold. */
	if (remote->lane.flow->terms.eager)
		remote->meeting.proof.hold_until = clock_now() + PAUSE_SPAN;
	vouch_end(remote);
}

bool proof_hear(struct remote *remote, const struct note *frame)
{
	struct proof *proof = &remote->meeting.proof;

	if (frame->type < FRAME_OFFER || frame->type > FRAME_VOUCH)
		return false;
	/* It has crossed a Sure. */
	if (!proof->is_under_way)
		return true;
	if (frame->type == FRAME_SURE)
		conclude(remote);
	else if (frame->type == FRAME_DRAW && proof->proving == PROVING_OFFERED)
		hear_draw(remote, frame->token);
	else if (frame->type == FRAME_SEEN && proof->proving >= PROVING_SHOWN)
		end_round(remote);
	else if (frame->type == FRAME_VOUCH && proof->checking == CHECKING_IDLE)
		proof->checking = CHECKING_VOUCHED;
	else if (frame->type == FRAME_OFFER && proof->checking == CHECKING_IDLE)
		return hear_offer(proof, frame);
	else
		return frame->type == FRAME_SHOW && proof->checking == CHECKING_DRAWN &&
		       hear_show(remote, frame);
	return true;
}

static bool awaits_arrival(const struct proof *proof)
{
	return proof->checking == CHECKING_OFFERED || proof->checking == CHECKING_SHOWN;
}

void proof_reveal(struct remote *remote)
{
	struct proof *proof = &remote->meeting.proof;
	bool is_coming = remote->phase == PHASE_MEETING &&
			 (proof->is_under_way || proof->whole_at != UINT64_MAX);

	if (!proof->hide_until || (is_coming && clock_now() < proof->hide_until &&
				   flow_arrivals(remote->lane.flow).bytes < proof->whole_at))
		return;
	proof->hide_until = 0;
	remote->lane.changed = true;
	remote->tcp_events = flow_events(remote->lane.flow);
}

size_t proof_visible(const struct remote *remote)
{
	const struct proof *proof = &remote->meeting.proof;

	return proof->hide_until
		       ? proof->hide_from - MIN(proof->hide_from, remote->lane.flow->received.bytes)
		       : SIZE_MAX;
}

/* Many programs count on a small message arriving whole, although TCP does not promise it. */
static void hide(struct remote *remote, uint64_t from)
{
	struct proof *proof = &remote->meeting.proof;

	proof_reveal(remote);
	if (!proof->hide_until) {
		proof->hide_from = from;
		proof->hide_until = clock_now() + PAUSE_SPAN;
	}
	proof->whole_at = UINT64_MAX;
}

static void check_arrivals(struct remote *remote)
{
	struct proof *proof = &remote->meeting.proof;
	struct arrivals now = flow_arrivals(remote->lane.flow);

	proof->look_at = clock_now() + ARRIVAL_CHECK;
	if (now.bytes < proof->expected.bytes)
		return;
	/* A delayed acknowledgement would make the peer's kernel send the segment again. */
	os_set_int(remote->lane.flow->fd, IPPROTO_TCP, TCP_QUICKACK, 1);
	if (proof->checking == CHECKING_OFFERED) {
		hide(remote, now.bytes);
		proof->expected = now;
		proof->checking = CHECKING_DRAWN;
		meet_draw(remote, proof->nonce);
		meet_say(remote, FRAME_DRAW, 0, proof->nonce);
		return;
	}
	if (now.bytes == proof->expected.bytes && now.segments == proof->expected.segments) {
		proof->bits_in_a_row += proof->bits;
	} else {
		proof->bits_in_a_row = 0;
		proof->misses++;
	}
	proof->checking = CHECKING_IDLE;
	meet_say(remote, FRAME_SEEN, 0, NULL);
}

enum reason proof_step(struct remote *remote)
{
	struct proof *proof = &remote->meeting.proof;

	if (awaits_arrival(proof))
		check_arrivals(remote);
	else if (proof->checking == CHECKING_VOUCHED)
		check_vouch(remote);
	if (proof->bits_in_a_row >= PROOF_BITS) {
		proof->is_sure = true;
		meet_say(remote, FRAME_SURE, 0, NULL);
		conclude(remote);
		return REASON_NONE;
	}
	if (proof->misses >= MISSES_MAX)
		return REASON_PROOF;
	say_vouch(remote);
	if (remote->end != END_OPEN && proof->proving != PROVING_VOUCHED)
		return REASON_HALF_CLOSED;
	if (remote->tx == TX_HELD && clock_now() >= proof->hold_until)
		return REASON_UNREAD;
	if (clock_now() >= remote->deadline)
		return REASON_FEW_BYTES;
	if (remote->tx != TX_HELD || proof->proving != PROVING_IDLE)
		return REASON_NONE;
	if (stash_size(&remote->owed) >= 2)
		say_offer(remote);
	else
		release(remote);
	return REASON_NONE;
}

int64_t proof_due(const struct remote *remote)
{
	const struct proof *proof = &remote->meeting.proof;
	int64_t due = proof->hide_until ? proof->hide_until : NEVER;

	if (remote->phase != PHASE_MEETING || !proof->is_under_way || !remote->meeting.trusted)
		return due;
	if (remote->tx == TX_HELD)
		due = MIN(due, proof->hold_until);
	return awaits_arrival(proof) ? MIN(due, proof->look_at) : due;
}
