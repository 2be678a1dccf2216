/* The five frames by which two ends prove each other and switch. */
#include "core/os.h"
#include "remote/internal.h"

#include <endian.h>
#include <netinet/tcp.h>
#include <sys/random.h>

#define PAUSE_DOUBLINGS_MAX 2U

void meet_say(struct remote *remote, enum frame_type type, uint64_t number, const uint8_t *token)
{
	struct note frame = { .type = (uint8_t)type, .number = htobe64(number) };
	struct iovec part;
	struct cursor from = cursor_over(&part, &frame, sizeof(frame));

	if (token)
		memcpy(frame.token, token, TOKEN_SIZE);
	stream_send(remote->stream, &from);
	if (from.left)
		stream_kill(remote->stream, REASON_PROTOCOL);
}

static void say(struct remote *remote, enum frame_type type, uint64_t number, const uint8_t *token)
{
	meet_say(remote, type, number, token);
	remote->meeting.said = type == FRAME_QUIT ? FRAMES : remote->meeting.said + 1;
}

void meet_draw(struct remote *remote, uint8_t token[TOKEN_SIZE])
{
	if (os_call(getrandom, token, TOKEN_SIZE, GRND_NONBLOCK) != TOKEN_SIZE)
		stream_kill(remote->stream, REASON_RESOURCES);
}

void meet_begin(struct remote *remote)
{
	struct meeting *meeting = &remote->meeting;
	bool me = remote->lane.flow->accepted;
	uint8_t *nonce = meeting->transcript.parties[me].nonce;

	remote->deadline = clock_now() + MEET_SPAN;
	route_name_ends(remote->route, meeting->transcript.parties);
	meet_draw(remote, nonce);
	meeting->head_sizes[me] = (uint8_t)MIN(remote->lane.flow->sent.bytes, FLOW_HEAD);
	meeting->proof.is_sure = key_is_set();
	say(remote, FRAME_INTRO,
	    meeting->head_sizes[me] | (meeting->proof.is_sure ? 0 : INTRO_DOUBTS), nonce);
}

void meet_say_quit(struct remote *remote)
{
	if (remote->meeting.said < FRAMES)
		say(remote, FRAME_QUIT, 0, NULL);
	stream_confirm(remote->stream);
}

/* False if the frame is out of turn or makes no sense. */
static bool hear(struct remote *remote, const struct note *frame)
{
	struct meeting *meeting = &remote->meeting;
	uint64_t number = be64toh(frame->number);
	bool peer = !remote->lane.flow->accepted;

	if (frame->type != meeting->heard)
		return meeting->heard == FRAME_PAUSE && proof_hear(remote, frame);
	if (frame->type == FRAME_INTRO) {
		meeting->proof.is_under_way = (number & INTRO_DOUBTS) && !meeting->proof.is_sure;
		number &= ~(uint64_t)INTRO_DOUBTS;
		if (number < meeting->head_seen || number > FLOW_HEAD)
			return false;
		meeting->head_sizes[peer] = (uint8_t)number;
		memcpy(meeting->transcript.parties[peer].nonce, frame->token, TOKEN_SIZE);
	} else if (frame->type == FRAME_CLAIM) {
		memcpy(meeting->claim, frame->token, TOKEN_SIZE);
		meeting->peer_rank = number;
	} else if (frame->type == FRAME_PAUSE) {
		meeting->peer_sent = number;
	}
	/* Each answers our frame before it. */
	return meeting->heard++ <= meeting->said;
}

static void make_claim(const struct remote *remote, bool by_dialler, uint8_t token[TOKEN_SIZE])
{
	const struct flow *flow = remote->lane.flow;
	const uint8_t *heads[2];

	heads[flow->accepted] = flow->sent.head;
	heads[!flow->accepted] = flow->received.head;
	wire_make_claim(token, &remote->meeting.transcript, by_dialler, heads,
			remote->meeting.head_sizes);
}

/* The link stays until our own claim has arrived, so that the peer learns the reason too. */
static enum reason refuse_claim(struct remote *remote)
{
	if (!remote->meeting.refusing)
		stream_confirm(remote->stream);
	remote->meeting.refusing = true;
	if (remote->stream->link->in_flight && remote->stream->phase != STREAM_DEAD &&
	    clock_now() < remote->deadline)
		return REASON_NONE;
	if (!key_is_set())
		return REASON_PROOF;
	remote->lane.flow->refused++;
	return REASON_KEY;
}

static enum reason judge_claim(struct remote *remote)
{
	struct meeting *meeting = &remote->meeting;
	uint8_t token[TOKEN_SIZE];

	if (meeting->trusted || MIN(meeting->said, meeting->heard) <= FRAME_CLAIM)
		return REASON_NONE;
	make_claim(remote, !remote->lane.flow->accepted, token);
	if (!key_same_tag(token, meeting->claim))
		return refuse_claim(remote);
	meeting->trusted = true;
	meeting->proof.hold_until = clock_now() + PAUSE_SPAN;
	remote->deadline = clock_now() + MEET_SPAN + (PAUSE_SPAN << PAUSE_DOUBLINGS_MAX);
	meeting->received = UINT64_MAX;
	return REASON_NONE;
}

enum reason meet_listen(struct remote *remote)
{
	struct meeting *meeting = &remote->meeting;

	while (meeting->heard < FRAMES && stream_unread(remote->stream) >= sizeof(struct note)) {
		struct note frame;
		struct iovec part;
		struct cursor to = cursor_over(&part, &frame, sizeof(frame));

		stream_peek(remote->stream, &to, 0, sizeof(frame));
		stream_consume(remote->stream, sizeof(frame));
		if (frame.type == FRAME_QUIT) {
			meeting->heard = FRAMES;
			meeting->heard_quit = true;
		} else if (!hear(remote, &frame)) {
			return REASON_PROOF;
		}
	}
	return meeting->heard_quit ? REASON_PEER : judge_claim(remote);
}

static enum reason say_claim(struct remote *remote)
{
	const struct flow *flow = remote->lane.flow;
	uint8_t token[TOKEN_SIZE];

	if (flow->received.bytes < remote->meeting.head_sizes[!flow->accepted])
		return REASON_NONE;
	make_claim(remote, flow->accepted, token);
	/*
	 * An echo or a proxy stops reading when it cannot write, so its source must pause first.
	 * That is as a rule the end that has sent more. Where that has failed, chance decides.
	 */
	remote->meeting.rank = flow->sent.bytes;
	if (flow->jammed)
		memcpy(&remote->meeting.rank, token, sizeof(remote->meeting.rank));
	say(remote, FRAME_CLAIM, remote->meeting.rank, token);
	return REASON_NONE;
}

static int64_t patience(const struct remote *remote, int64_t span)
{
	return clock_now() + (span << MIN(remote->lane.flow->setbacks, PAUSE_DOUBLINGS_MAX));
}

/* The peer is holding bytes back for us, so give up soon if our program is not reading. */
static enum reason await_reader(struct remote *remote)
{
	struct meeting *meeting = &remote->meeting;

	if (meeting->heard > FRAME_PAUSE &&
	    meeting->received != remote->lane.flow->received.bytes) {
		meeting->received = remote->lane.flow->received.bytes;
		remote->deadline = patience(remote, DRAIN_SPAN);
	}
	return REASON_NONE;
}

static bool may_pause(const struct remote *remote)
{
	const struct meeting *meeting = &remote->meeting;

	if (!remote->lane.waits.engaged || remote->tx == TX_RESEND)
		return false;
	return remote->tx == TX_HELD || meeting->rank >= meeting->peer_rank ||
	       (meeting->heard > FRAME_PAUSE &&
		remote->lane.flow->received.bytes >= meeting->peer_sent);
}

static enum reason say_pause(struct remote *remote)
{
	if (!remote->meeting.trusted)
		return REASON_NONE;
	if (remote->meeting.proof.is_under_way) {
		enum reason reason = proof_step(remote);

		if (reason || remote->meeting.proof.is_under_way)
			return reason;
	}
	if (!may_pause(remote))
		return await_reader(remote);
	remote->deadline = patience(remote, PAUSE_SPAN);
	remote->meeting.received = UINT64_MAX;
	remote_hold(remote);
	if (remote->tx != TX_HELD)
		return REASON_UNSEEN;
	flow_push(remote->lane.flow);
	say(remote, FRAME_PAUSE, remote->lane.flow->sent.bytes, NULL);
	return REASON_NONE;
}

static enum reason say_ready(struct remote *remote)
{
	struct meeting *meeting = &remote->meeting;
	uint64_t received = remote->lane.flow->received.bytes;

	/*
	 * Bytes past the pause may have overtaken the peer's Quit. If instead its shim never saw
	 * them, it finds that out by itself.
	 */
	if (received > meeting->peer_sent)
		return REASON_PEER;
	if (received < meeting->peer_sent || remote->lane.waits.kernel_others)
		return await_reader(remote);
	if (!meeting->is_drained)
		remote->deadline = MAX(remote->deadline, clock_now() + PAUSE_SPAN);
	meeting->is_drained = true;
	/*
	 * The end that has sent more may next begin a raw read, which a move can harm only after
	 * this frame. So it speaks last, and need not then wait for the peer's program.
	 */
	if (meeting->rank > meeting->peer_rank && meeting->heard <= FRAME_READY)
		return REASON_NONE;
	if (flow_match_counts(remote->lane.flow) == FLOW_DIFFERS)
		return REASON_UNSEEN;
	if (flow_queued(remote->lane.flow))
		return REASON_PEER;
	record_expect(remote);
	say(remote, FRAME_READY, 0, NULL);
	return REASON_NONE;
}

static enum reason say_go(struct remote *remote)
{
	struct flow *flow = remote->lane.flow;
	struct note record =
		wire_make_record(&remote->meeting.transcript, flow->accepted, RECORD_MOVE, 0);
	struct iovec part;
	struct cursor from = cursor_over(&part, &record, sizeof(record));
	ssize_t written;

	/* The peer's record is a proof too. */
	if (!remote->meeting.proof.is_sure && remote->rx != RX_LANE)
		return REASON_NONE;
	if (flow_state(flow) != TCP_ESTABLISHED)
		return REASON_HALF_CLOSED;
	if (flow_match_counts(flow) == FLOW_DIFFERS)
		return REASON_UNSEEN;
	/* Making room wakes a raw read, which could then take the peer's record. */
	written = flow_put(flow, &from);
	if (written == -EAGAIN)
		written = flow_put_forcibly(flow, &from);
	if (written != sizeof(record)) {
		if (written > 0)
			flow_reset(flow->fd);
		return written == -EAGAIN ? REASON_RESOURCES : REASON_PEER_GONE;
	}
	flow_push(flow);
	remote->tx = TX_SWITCHED;
	/* Nothing depends on a program any more. */
	remote->deadline = clock_now() + MEET_SPAN;
	say(remote, FRAME_GO, 0, NULL);
	return REASON_NONE;
}

enum reason meet_speak(struct remote *remote)
{
	static enum reason (*const speeches[FRAMES])(struct remote *) = {
		[FRAME_CLAIM] = say_claim,
		[FRAME_PAUSE] = say_pause,
		[FRAME_READY] = say_ready,
		[FRAME_GO] = say_go,
	};
	const struct meeting *meeting = &remote->meeting;

	if (meeting->said == FRAMES || meeting->heard < meeting->said)
		return REASON_NONE;
	return speeches[meeting->said](remote);
}
