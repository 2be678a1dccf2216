/*
 * Fuzzes what a lane reads from its peer: records in TCP, and the handshake's frames. The input
 * spoils genuine ones, since it could never guess a tag. TCP and the route are stand-ins.
 */
#include "fuzz.h"
#include "remote/internal.h"

#include <endian.h>
#include <netinet/tcp.h>

enum forgery {
	GENUINE,
	REFLECTED,
	OF_ANOTHER_LINK,
	FORGERIES,
};

static struct flow flow;
static struct remote remote;
static struct transcript transcript;

static struct tcp {
	struct note head;
	size_t queued;
	size_t dropped;
	bool given_up;
	bool held;
	bool moved;
} tcp;

size_t flow_queued(const struct flow *unused)
{
	(void)unused;
	return tcp.queued;
}

bool flow_peek(const struct flow *unused, void *bytes, size_t size)
{
	(void)unused;
	require(size && size <= tcp.queued && size <= sizeof(tcp.head));
	memcpy(bytes, &tcp.head, size);
	return true;
}

size_t flow_drop(struct flow *unused, size_t size)
{
	(void)unused;
	require(size <= tcp.queued);
	tcp.queued -= size;
	tcp.dropped += size;
	return size;
}

void flow_give_up(struct flow *unused, enum reason reason)
{
	(void)unused;
	require(reason == REASON_PEER);
	tcp.given_up = true;
}

ssize_t flow_put_forcibly(struct flow *ours, struct cursor *from)
{
	struct note move = wire_make_record(&transcript, ours->accepted, RECORD_MOVE, 0);

	require(!tcp.moved && from->left == sizeof(move) &&
		!memcmp(from->part->iov_base, &move, sizeof(move)));
	tcp.moved = true;
	return sizeof(move);
}

ssize_t flow_put(struct flow *ours, struct cursor *from)
{
	return flow_put_forcibly(ours, from);
}

void flow_push(const struct flow *unused)
{
	(void)unused;
}

void flow_set_mark(struct flow *ours, uint8_t mark)
{
	ours->lanes_mark = mark;
}

void flow_reset(int fd)
{
	(void)fd;
	fail(__FILE__, __LINE__, "no frame resets TCP");
}

int flow_state(const struct flow *unused)
{
	(void)unused;
	return TCP_ESTABLISHED;
}

enum flow_match flow_match_counts(const struct flow *unused)
{
	(void)unused;
	return FLOW_MATCHES;
}

uint32_t flow_events(const struct flow *unused)
{
	(void)unused;
	return 0;
}

struct arrivals flow_arrivals(const struct flow *ours)
{
	return (struct arrivals){ ours->received.bytes, 0 };
}

bool vouch_begin(struct remote *unused)
{
	(void)unused;
	return true;
}

void vouch_end(struct remote *unused)
{
	(void)unused;
}

bool vouch_is_good(const struct remote *unused)
{
	(void)unused;
	return false;
}

void remote_hold(struct remote *held)
{
	held->tx = TX_HELD;
	tcp.held = true;
}

void route_name_ends(const struct route *route, struct party parties[2])
{
	(void)route;
	memcpy(parties, transcript.parties, sizeof(transcript.parties));
}

/* Flips bits in up to three bytes, and says whether that left a difference. */
static bool spoil(struct input *input, uint8_t *bytes, size_t size)
{
	uint8_t before[sizeof(struct transcript)];

	memcpy(before, bytes, size);
	for (uint64_t count = take(input, 1) % 4; count; count--) {
		size_t at = take(input, 1) % size;

		bytes[at] ^= (uint8_t)take(input, 1);
	}
	return memcmp(before, bytes, size) != 0;
}

/* Chooses whose tag is to be made, and says whether that is the peer's. */
static bool take_signer(struct input *input, struct transcript *signed_over, bool *by_dialler)
{
	enum forgery forgery = take(input, 1) % FORGERIES;

	*signed_over = transcript;
	*by_dialler = forgery == REFLECTED ? flow.accepted : !flow.accepted;
	if (forgery == OF_ANOTHER_LINK)
		return !spoil(input, (uint8_t *)signed_over, sizeof(*signed_over));
	return forgery == GENUINE;
}

static bool is_in_turn(uint8_t type, uint64_t offset)
{
	if (remote.rx == RX_EXPECT)
		return type == RECORD_MOVE;
	return (type == RECORD_RETURN || type == RECORD_RETURN_FOR_GOOD) &&
	       offset <= remote.consumed;
}

/* Exactly the bytes that were already read from the lane are dropped. */
static void check_overlap(uint64_t offset)
{
	size_t overlap = MIN(tcp.queued, remote.consumed - offset);
	bool caught_up;

	tcp.dropped = 0;
	caught_up = overlap_drop(&remote);
	require(tcp.dropped == overlap && remote.tcp_at == offset + overlap);
	require(caught_up ==
		(remote.tcp_at == remote.consumed || (remote.tcp_events & FLOW_ENDED)));
}

static void check_record(struct input *input, uint8_t options)
{
	uint8_t type = (uint8_t)take(input, 1);
	uint64_t offset = take(input, 8);
	struct transcript signed_over;
	bool by_dialler;
	bool genuine = take_signer(input, &signed_over, &by_dialler);
	enum tcp_head head;
	bool due;

	tcp.head = wire_make_record(&signed_over, by_dialler, type, offset);
	genuine &= !spoil(input, (uint8_t *)&tcp.head, sizeof(tcp.head));
	tcp.queued = take(input, 1);
	remote.consumed = take(input, 8);
	remote.meeting.transcript = transcript;
	remote.rx = options & 1 ? RX_LANE : RX_EXPECT;
	remote.lane.waits.kernel_readers = options & 2;
	remote.tcp_events = POLLIN | (options & 4 ? POLLRDHUP : 0);
	due = genuine && tcp.queued >= sizeof(struct note) && is_in_turn(type, offset);

	head = record_take(&remote, 0);
	if (due && !remote.lane.waits.kernel_readers) {
		require(head == (type == RECORD_MOVE ? HEAD_MOVE : HEAD_RETURN));
		require(tcp.dropped == sizeof(struct note) && remote.tcp_at == offset);
		require(tcp.given_up == (type == RECORD_RETURN_FOR_GOOD));
		if (head == HEAD_RETURN)
			check_overlap(offset);
		return;
	}
	require(head != HEAD_MOVE && head != HEAD_RETURN && !tcp.dropped && !tcp.given_up);
	/* What only looks like the start of a record must reach the program in the end. */
	if (tcp.queued && !due)
		require(record_take(&remote, 10 * SECOND) == HEAD_PAYLOAD);
}

/* What the peer has said, kept apart from the lane's own account of it. */
static struct said {
	struct link_message message;
	unsigned int frames;
	uint8_t head_sizes[2];
	uint64_t paused_at;
	bool proved;
	bool is_proofs; /* the last frame, which the lane may take or refuse */
} said;

static int post(struct link *link, const struct link_write *writes, unsigned int count)
{
	link->delivered = writes[count - 1].mark;
	return 0;
}

static int poll_link(struct link *link, struct link_message *messages, unsigned int *count)
{
	(void)link;
	messages[0] = said.message;
	*count = 1;
	return 1;
}

static bool take_claim(struct input *input, uint8_t token[TOKEN_SIZE])
{
	struct transcript signed_over;
	const uint8_t *heads[2];
	bool by_dialler;
	bool genuine = take_signer(input, &signed_over, &by_dialler);
	uint8_t head[FLOW_HEAD];

	memcpy(head, flow.received.head, sizeof(head));
	spoil(input, head, sizeof(head));
	genuine &= !memcmp(head, flow.received.head, said.head_sizes[!flow.accepted]);
	heads[flow.accepted] = flow.sent.head;
	heads[!flow.accepted] = head;
	wire_make_claim(token, &signed_over, by_dialler, heads, said.head_sizes);
	return !spoil(input, token, TOKEN_SIZE) && genuine;
}

/* Says the next frame, and returns whether the lane must take it. */
static bool say_frame(struct input *input)
{
	struct stream *stream = remote.stream;
	struct note frame = { .type = (uint8_t)take(input, 1) };
	uint64_t number = take(input, 8);
	bool sound = frame.type == said.frames && said.frames <= remote.meeting.said;

	frame.number = htobe64(number);
	said.is_proofs = said.frames == FRAME_PAUSE && frame.type >= FRAME_OFFER &&
			 frame.type <= FRAME_VOUCH;
	if (sound && frame.type == FRAME_INTRO) {
		number &= ~(uint64_t)INTRO_DOUBTS;
		sound = number >= remote.meeting.head_seen && number <= FLOW_HEAD;
		said.head_sizes[!flow.accepted] = (uint8_t)number;
		memcpy(frame.token, transcript.parties[!flow.accepted].nonce, TOKEN_SIZE);
	} else if (sound && frame.type == FRAME_CLAIM) {
		said.proved = take_claim(input, frame.token);
	} else if (sound && frame.type == FRAME_PAUSE) {
		said.paused_at = number;
	}
	said.frames += sound;
	said.message = (struct link_message){ wire_word(WIRE_DATA, 0), sizeof(frame) };
	ring_write(&stream->link->rx, stream->rx.arrived, cursor_on(&frame, sizeof(frame)),
		   sizeof(frame));
	stream_progress(stream);
	return sound;
}

static void begin_meeting(struct input *input, bool is_sure)
{
	static const struct link_ops ops = { .post = post, .poll = poll_link };
	static uint8_t tx[RING_MIN], rx[RING_MIN];
	static struct sidelane_stats stats;
	static struct stream stream;
	static struct link link;
	struct hello hello;

	link = (struct link){ .ops = &ops,
			      .tx = { tx, RING_MIN },
			      .rx = { rx, RING_MIN },
			      .rx_region.size = RING_MIN,
			      .depth = LINK_BATCH };
	stream_init(&stream, &link, 64, 0, &stats);
	hello = stream_hello(&stream);
	hello.lane_port = 1;
	stream_meet(&stream, &hello);
	stream_release(&stream);

	flow.sent.bytes = take(input, 1);
	flow.received.bytes = take(input, 1);
	memcpy(flow.sent.head, pattern_at(1000), FLOW_HEAD);
	memcpy(flow.received.head, pattern_at(2000), FLOW_HEAD);
	said = (struct said){ 0 };
	said.head_sizes[flow.accepted] = (uint8_t)MIN(flow.sent.bytes, FLOW_HEAD);
	remote.meeting.head_seen = (uint8_t)MIN(flow.received.bytes, FLOW_HEAD);
	remote.stream = &stream;
	remote.lane.waits.engaged = true;
	meet_begin(&remote);
	remote.meeting.proof.is_sure = is_sure;
	/* In place of the random nonce, so that an input always does the same. */
	remote.meeting.transcript.parties[flow.accepted] = transcript.parties[flow.accepted];
}

/* is_sure stands for a key. */
static void check_frames(struct input *input, bool is_sure)
{
	const struct meeting *meeting = &remote.meeting;
	enum reason reason = REASON_NONE;

	begin_meeting(input, is_sure);
	while (input->size && !reason) {
		uint64_t step = take(input, 1);

		if (step % 3 == 0 && said.frames < FRAMES) {
			bool sound = say_frame(input);

			reason = meet_listen(&remote);
			require(sound ? !reason || !said.proved : reason || said.is_proofs);
		} else if (step % 3 == 1) {
			reason = meet_speak(&remote);
			require(reason != REASON_PROOF || !said.proved);
		} else if (meeting->said <= FRAME_READY) {
			flow.received.bytes += step / 3;
		}
		require(said.proved || !(meeting->trusted || tcp.held || tcp.moved));
		/* No input can pass the proof. */
		require(is_sure || !tcp.moved);
		require(meeting->said <= said.frames + 1);
		require(tcp.moved == (meeting->said == FRAMES));
		require(remote.rx == RX_TCP || flow.received.bytes == said.paused_at);
	}
}

void run(struct input *input)
{
	uint8_t options = (uint8_t)take(input, 1);

	flow = (struct flow){ .fd = -1, .accepted = options & 1, .is_asked = options & 8 };
	remote = (struct remote){ .lane.flow = &flow, .fragment_until = NEVER };
	tcp = (struct tcp){ 0 };
	memcpy(&transcript, pattern_at(take(input, 1)), sizeof(transcript));
	if (options & 2)
		check_frames(input, !(options & 4));
	else
		check_record(input, options >> 2);
}

void make_seeds(void)
{
	for (unsigned int type = RECORD_MOVE; type <= RECORD_RETURN_FOR_GOOD; type++) {
		PUT(type == RECORD_MOVE ? 0 : 4, 0, (uint8_t)type);
		put(type == RECORD_MOVE ? 0 : 100, 8);
		PUT(OF_ANOTHER_LINK, 1, 0, 0, 1, sizeof(struct note) - 1, 0, 60);
		put(110, 8);
		end_seed();
	}
	PUT(2, 0, 20, 5);
	for (unsigned int type = FRAME_INTRO; type < FRAMES; type++) {
		PUT(0, (uint8_t)type);
		put(5, 8);
		if (type == FRAME_CLAIM)
			PUT(OF_ANOTHER_LINK, 1, 0, 0, 1, 0, 0, 1, TOKEN_SIZE - 1, 0);
		PUT(1);
	}
	end_seed();
}
