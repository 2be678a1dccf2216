/* The five frames by which two ends prove each other and switch. */
#include "core/os.h"
#include "lane/internal.h"

#include <endian.h>
#include <netinet/tcp.h>
#include <sys/random.h>

#define PAUSE_DOUBLINGS_MAX 2U

static void say(struct lane *lane, enum frame_type type, uint64_t number, const uint8_t *token)
{
	struct note frame = { .type = (uint8_t)type, .number = htobe64(number) };
	struct iovec part;
	struct cursor from = cursor_over(&part, &frame, sizeof(frame));

	if (token)
		memcpy(frame.token, token, TOKEN_SIZE);
	stream_send(lane->stream, &from);
	if (from.left)
		stream_kill(lane->stream, REASON_PROTOCOL);
	lane->meeting.said = type == FRAME_QUIT ? FRAMES : lane->meeting.said + 1;
}

void meet_begin(struct lane *lane)
{
	struct meeting *meeting = &lane->meeting;
	bool me = lane->flow->accepted;
	uint8_t *nonce = meeting->transcript.parties[me].nonce;

	lane->deadline = clock_now() + MEET_SPAN;
	route_name_ends(lane->route, meeting->transcript.parties);
	if (os_call(getrandom, nonce, TOKEN_SIZE, GRND_NONBLOCK) != TOKEN_SIZE)
		stream_kill(lane->stream, REASON_RESOURCES);
	meeting->head_sizes[me] = (uint8_t)MIN(lane->flow->sent.bytes, FLOW_HEAD);
	say(lane, FRAME_INTRO, meeting->head_sizes[me], nonce);
}

void meet_say_quit(struct lane *lane)
{
	if (lane->meeting.said < FRAMES)
		say(lane, FRAME_QUIT, 0, NULL);
	stream_confirm(lane->stream);
}

/* False if the frame is out of turn or makes no sense. */
static bool hear(struct lane *lane, const struct note *frame)
{
	struct meeting *meeting = &lane->meeting;
	uint64_t number = be64toh(frame->number);
	bool peer = !lane->flow->accepted;

	if (frame->type != meeting->heard)
		return false;
	if (frame->type == FRAME_INTRO) {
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

static void make_claim(const struct lane *lane, bool by_dialler, uint8_t token[TOKEN_SIZE])
{
	const struct flow *flow = lane->flow;
	const uint8_t *heads[2];

	heads[flow->accepted] = flow->sent.head;
	heads[!flow->accepted] = flow->received.head;
	wire_make_claim(token, &lane->meeting.transcript, by_dialler, heads,
			lane->meeting.head_sizes);
}

/* The link stays until our own claim has arrived, so that the peer learns the reason too. */
static enum reason refuse_claim(struct lane *lane)
{
	if (!lane->meeting.refusing)
		stream_confirm(lane->stream);
	lane->meeting.refusing = true;
	if (lane->stream->link->in_flight && lane->stream->phase != STREAM_DEAD &&
	    clock_now() < lane->deadline)
		return REASON_NONE;
	if (!wire_has_key())
		return REASON_PROOF;
	lane->flow->refused++;
	return REASON_KEY;
}

static enum reason judge_claim(struct lane *lane)
{
	struct meeting *meeting = &lane->meeting;
	uint8_t token[TOKEN_SIZE];

	if (meeting->trusted || MIN(meeting->said, meeting->heard) <= FRAME_CLAIM)
		return REASON_NONE;
	make_claim(lane, !lane->flow->accepted, token);
	if (!wire_same_token(token, meeting->claim))
		return refuse_claim(lane);
	meeting->trusted = true;
	lane->deadline = clock_now() + MEET_SPAN + (PAUSE_SPAN << PAUSE_DOUBLINGS_MAX);
	meeting->received = UINT64_MAX;
	return REASON_NONE;
}

enum reason meet_listen(struct lane *lane)
{
	struct meeting *meeting = &lane->meeting;

	while (meeting->heard < FRAMES && stream_unread(lane->stream) >= sizeof(struct note)) {
		struct note frame;
		struct iovec part;
		struct cursor to = cursor_over(&part, &frame, sizeof(frame));

		stream_peek(lane->stream, &to, 0, sizeof(frame));
		stream_consume(lane->stream, sizeof(frame));
		if (frame.type == FRAME_QUIT) {
			meeting->heard = FRAMES;
			meeting->heard_quit = true;
		} else if (!hear(lane, &frame)) {
			return REASON_PROOF;
		}
	}
	return meeting->heard_quit ? REASON_PEER : judge_claim(lane);
}

static enum reason say_claim(struct lane *lane)
{
	const struct flow *flow = lane->flow;
	uint8_t token[TOKEN_SIZE];

	if (flow->received.bytes < lane->meeting.head_sizes[!flow->accepted])
		return REASON_NONE;
	make_claim(lane, flow->accepted, token);
	/*
	 * An echo or a proxy stops reading when it cannot write, so its source must pause first.
	 * That is as a rule the end that has sent more. Where that has failed, chance decides.
	 */
	lane->meeting.rank = flow->sent.bytes;
	if (flow->jammed)
		memcpy(&lane->meeting.rank, token, sizeof(lane->meeting.rank));
	say(lane, FRAME_CLAIM, lane->meeting.rank, token);
	return REASON_NONE;
}

static int64_t patience(const struct lane *lane, int64_t span)
{
	return clock_now() + (span << MIN(lane->flow->setbacks, PAUSE_DOUBLINGS_MAX));
}

/* The peer is holding bytes back for us, so give up soon if our program is not reading. */
static enum reason await_reader(struct lane *lane)
{
	struct meeting *meeting = &lane->meeting;

	if (meeting->heard > FRAME_PAUSE && meeting->received != lane->flow->received.bytes) {
		meeting->received = lane->flow->received.bytes;
		lane->deadline = patience(lane, DRAIN_SPAN);
	}
	return REASON_NONE;
}

static bool may_pause(const struct lane *lane)
{
	const struct meeting *meeting = &lane->meeting;

	if (!lane->waits.engaged || lane->tx == TX_RESEND)
		return false;
	return lane->tx == TX_HELD || meeting->rank >= meeting->peer_rank ||
	       (meeting->heard > FRAME_PAUSE && lane->flow->received.bytes >= meeting->peer_sent);
}

static enum reason say_pause(struct lane *lane)
{
	if (!lane->meeting.trusted)
		return REASON_NONE;
	if (!may_pause(lane))
		return await_reader(lane);
	lane->deadline = patience(lane, PAUSE_SPAN);
	lane->meeting.received = UINT64_MAX;
	lane_hold(lane);
	flow_push(lane->flow);
	say(lane, FRAME_PAUSE, lane->flow->sent.bytes, NULL);
	return REASON_NONE;
}

static enum reason say_ready(struct lane *lane)
{
	uint64_t received = lane->flow->received.bytes;

	/*
	 * Bytes past the pause may have overtaken the peer's Quit. If instead its shim never saw
	 * them, it finds that out by itself.
	 */
	if (received > lane->meeting.peer_sent)
		return REASON_PEER;
	if (received < lane->meeting.peer_sent || lane->waits.kernel_others)
		return await_reader(lane);
	lane->deadline = MAX(lane->deadline, clock_now() + PAUSE_SPAN);
	if (flow_match_counts(lane->flow) == FLOW_DIFFERS)
		return REASON_UNSEEN;
	if (flow_queued(lane->flow))
		return REASON_PEER;
	lane->rx = RX_EXPECT;
	lane->flow->mark_lowered = true;
	if (lane->flow->low_water > 1)
		os_set_int(lane->flow->fd, SOL_SOCKET, SO_RCVLOWAT, 1);
	say(lane, FRAME_READY, 0, NULL);
	return REASON_NONE;
}

static enum reason say_go(struct lane *lane)
{
	struct flow *flow = lane->flow;
	struct note record =
		wire_make_record(&lane->meeting.transcript, flow->accepted, RECORD_MOVE, 0);
	ssize_t written;

	if (flow_state(flow) != TCP_ESTABLISHED)
		return REASON_HALF_CLOSED;
	if (flow_match_counts(flow) == FLOW_DIFFERS)
		return REASON_UNSEEN;
	written = flow_put_forcibly(flow, &record, sizeof(record));
	if (written != sizeof(record)) {
		if (written > 0)
			flow_reset(flow->fd);
		return written == -EAGAIN ? REASON_RESOURCES : REASON_PEER_GONE;
	}
	flow_push(flow);
	lane->tx = TX_SWITCHED;
	/* Nothing depends on a program any more. */
	lane->deadline = clock_now() + MEET_SPAN;
	say(lane, FRAME_GO, 0, NULL);
	return REASON_NONE;
}

enum reason meet_speak(struct lane *lane)
{
	static enum reason (*const speeches[FRAMES])(struct lane *) = {
		[FRAME_CLAIM] = say_claim,
		[FRAME_PAUSE] = say_pause,
		[FRAME_READY] = say_ready,
		[FRAME_GO] = say_go,
	};
	const struct meeting *meeting = &lane->meeting;

	if (meeting->said == FRAMES || meeting->heard < meeting->said)
		return REASON_NONE;
	return speeches[meeting->said](lane);
}
