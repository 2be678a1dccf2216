/* The frames and tags of an end that is played by hand. */
#include "lanes/actor.h"

#include "core/blake2s.h"

#include <endian.h>
#include <sys/param.h>
#include <sys/un.h>

#define SUBJECT_SIZE (2 * (1 + HEAD_SIZE))

static void name_address(struct party *party, union address address)
{
	party->ip[10] = party->ip[11] = 0xff;
	memcpy(party->ip + 12, &address.in.sin_addr, 4);
	party->port = address.in.sin_port;
}

struct actor actor_meet(int fd, bool dials)
{
	struct actor actor = { .dials = dials };

	/* The other end must not give up on an actor that the host is slow to run. */
	hold_clock();
	(dials ? link_dial : link_listen)(&actor, fd);
	name_address(&actor.parties[dials], peer_of(fd));
	name_address(&actor.parties[!dials], name_of(fd));
	return actor;
}

void actor_say(struct actor *actor, struct note frame)
{
	link_send(actor, &frame, sizeof(frame));
}

struct note actor_hear(struct actor *actor, uint8_t type)
{
	struct note frame;

	assert_eventually(link_poll(actor) >= actor->heard + sizeof(frame));
	memcpy(&frame, actor->ring + actor->heard, sizeof(frame));
	actor->heard += sizeof(frame);
	ck_assert_int_eq(frame.type, type);
	return frame;
}

struct note frame_of(uint8_t type, uint64_t number)
{
	return (struct note){ .type = type, .number = htobe64(number) };
}

struct note actor_introduce(struct actor *actor)
{
	struct note intro = actor_hear(actor, INTRO);

	ck_assert_uint_eq(be64toh(intro.number),
			  MIN(actor->tcp[!actor->dials].size, HEAD_SIZE) |
				  (getenv("SIDELANE_KEY_FILE") ? 0 : DOUBTS));
	memcpy(actor->parties[!actor->dials].nonce, intro.token, sizeof(intro.token));
	/* Its own nonce is always zero, so whatever is fresh is the other's doing. */
	actor_say(actor, frame_of(INTRO, MIN(actor->tcp[actor->dials].size, HEAD_SIZE) |
						 (actor->doubts ? DOUBTS : 0)));
	return actor_hear(actor, CLAIM);
}

static void tag(const struct actor *actor, struct note *note, uint8_t purpose, bool by_dialler,
		const uint8_t subject[SUBJECT_SIZE])
{
	uint8_t hashed[144];

	memcpy(hashed, actor->parties, 108);
	hashed[108] = purpose;
	hashed[109] = by_dialler;
	memcpy(hashed + 110, subject, sizeof(hashed) - 110);
	blake2s(note->token, sizeof(note->token), actor->key, actor->key ? strlen(actor->key) : 0,
		hashed, sizeof(hashed));
}

struct note actor_claim(const struct actor *actor, bool by_dialler)
{
	struct note claim = frame_of(CLAIM, 0);
	uint8_t subject[SUBJECT_SIZE];

	for (size_t i = 0; i < 2; i++) {
		subject[i * (1 + HEAD_SIZE)] = MIN(actor->tcp[i].size, HEAD_SIZE);
		memcpy(subject + i * (1 + HEAD_SIZE) + 1, actor->tcp[i].head, HEAD_SIZE);
	}
	tag(actor, &claim, 1, by_dialler, subject);
	return claim;
}

struct note actor_record(const struct actor *actor, bool by_dialler, uint8_t type)
{
	struct note record = { .magic = { 0xf5, 0xc1, 'S', 'L', 'a', 'n', 'e' }, .type = type };
	uint8_t subject[SUBJECT_SIZE] = { 0 };

	memcpy(subject, &record, offsetof(struct note, token));
	tag(actor, &record, 2, by_dialler, subject);
	return record;
}

struct note actor_pledge(const struct actor *actor, bool by_dialler, const struct note *show)
{
	struct note offer = frame_of(OFFER, 0);
	uint8_t subject[SUBJECT_SIZE] = { 0 };

	memcpy(subject, show->token, sizeof(show->token));
	tag(actor, &offer, 3, by_dialler, subject);
	return offer;
}

size_t actor_drawn_size(const struct actor *actor, bool by_dialler, const struct note *show,
			const struct note *draw, unsigned int bits)
{
	uint8_t subject[SUBJECT_SIZE] = { 0 };
	struct note lot;

	memcpy(subject, show->token, sizeof(show->token));
	memcpy(subject + sizeof(show->token), draw->token, sizeof(draw->token));
	tag(actor, &lot, 4, by_dialler, subject);
	return 1 + lot.token[0] % (1U << bits);
}

int actor_open_voucher(const struct actor *actor, bool by_dialler)
{
	static const char start[] = "\0sidelane-link ";
	struct sockaddr_un name = { .sun_family = AF_UNIX };
	int fd = socket(AF_UNIX, SOCK_SEQPACKET, 0);
	struct note link;

	tag(actor, &link, 5, by_dialler, (uint8_t[SUBJECT_SIZE]){ 0 });
	memcpy(mempcpy(name.sun_path, start, sizeof(start) - 1), link.token, sizeof(link.token));
	assert_ok(bind(fd, (struct sockaddr *)&name,
		       offsetof(struct sockaddr_un, sun_path) + sizeof(start) - 1 +
			       sizeof(link.token)));
	assert_ok(listen(fd, 1));
	return fd;
}

void actor_reach_go(struct actor *actor)
{
	actor_say(actor, actor_claim(actor, actor->dials));
	if (actor->doubts) {
		int voucher = actor_open_voucher(actor, actor->dials);

		actor_hear(actor, VOUCH);
		actor_say(actor, frame_of(VOUCH, 0));
		actor_hear(actor, SURE);
		assert_ok(close(voucher));
	}
	actor_hear(actor, PAUSE);
	actor_say(actor, frame_of(PAUSE, actor->tcp[actor->dials].size));
	actor_say(actor, frame_of(READY, 0));
	actor_hear(actor, READY);
	actor_hear(actor, GO);
}
