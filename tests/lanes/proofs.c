/* With no settings and no key: nothing of ours reaches a plain peer, whatever a stranger knows. */
#include "lanes/actor.h"
#include "scenarios/peers.h"

#include <endian.h>
#include <netinet/tcp.h>
#include <sys/ioctl.h>

#define GREETING "a greeting that anyone could guess"
#define SECRET "for the real peer only"
#define BITS 4

/* A busy client whose server is plain, and an actor whose claim holds. */
struct scene {
	int client;
	int plain;
	size_t sent;
	size_t received;
	struct actor actor;
};

static void greet(struct scene *scene, const char *text)
{
	send_text(scene->client, text);
	scene->sent += strlen(text);
}

static struct scene claimed_scene(bool doubts)
{
	union address address;
	int listener = plain_listener(&address);
	struct scene scene = { .client = connect_to(address) };

	link_load();
	hold_clock();
	scene.plain = plain_accept(listener);
	assert_ok(setsockopt(scene.plain, IPPROTO_TCP, TCP_NODELAY, &(int){ 1 }, sizeof(int)));
	while (!lane_of(scene.client).attempts) {
		greet(&scene, GREETING);
		plain_expect(scene.plain, GREETING);
	}
	scene.actor = actor_meet(scene.client, true);
	scene.actor.doubts = doubts;
	scene.actor.tcp[0].size = scene.sent;
	memcpy(scene.actor.tcp[0].head, GREETING, HEAD_SIZE);
	actor_introduce(&scene.actor);
	actor_say(&scene.actor, actor_claim(&scene.actor, true));
	return scene;
}

static void assert_untouched(struct scene *scene)
{
	link_drop(&scene->actor);
	greet(scene, "more");
	plain_expect(scene->plain, "more");
	plain_send(scene->plain, "!");
	for (size_t i = 0; i <= scene->received; i++)
		ck_assert_int_eq(receive_byte(scene->client), 1);
	assert_eventually(!lane_of(scene->client).changing);
	ck_assert_uint_eq(lane_of(scene->client).tcp_sent, scene->sent);
	ck_assert_int_eq(lane_of(scene->client).moves, 0);
}

static void reach_ready(struct scene *scene)
{
	actor_hear(&scene->actor, PAUSE);
	actor_say(&scene->actor, frame_of(PAUSE, scene->received));
	actor_say(&scene->actor, frame_of(READY, 0));
	actor_hear(&scene->actor, READY);
}

/* It says that it needs no proof, or that it has had one. */
TEST_LOOP(a_stranger_that_guesses_the_first_bytes_gets_no_record_written, 2)
{
	struct scene scene = claimed_scene(_i);

	if (_i)
		actor_say(&scene.actor, frame_of(SURE, 0));
	reach_ready(&scene);
	actor_say(&scene.actor, frame_of(GO, 0));
	assert_as_time_passes(100, link_poll(&scene.actor) > scene.actor.heard);
	actor_hear(&scene.actor, 0xff);
	assert_untouched(&scene);
}

/* Returns the size that was drawn. */
static size_t offer(struct scene *scene, bool cheats)
{
	struct note show = frame_of(SHOW, 0);
	struct note pledge = actor_pledge(&scene->actor, true, &show), draw;

	pledge.number = htobe64(scene->received << 8 | BITS);
	actor_say(&scene->actor, pledge);
	draw = actor_hear(&scene->actor, DRAW);
	show.token[0] ^= cheats;
	actor_say(&scene->actor, show);
	return actor_drawn_size(&scene->actor, true, &show, &draw, BITS);
}

static size_t count_queued(int fd)
{
	int size;

	assert_ok(plain_call(SYS_ioctl, fd, FIONREAD, (long)&size));
	return size;
}

/* It waits for the arrival, so that the kernel cannot merge these bytes with the next. */
static void send_plainly(struct scene *scene, size_t size)
{
	ck_assert_int_eq(plain_call(SYS_write, scene->plain, (long)GREETING, (long)size), size);
	scene->received += size;
	assert_eventually(count_queued(scene->client) == scene->received);
}

/* The plain peer's messages are one byte long, or longer than any size that is drawn. */
TEST_LOOP(a_plain_peers_own_traffic_is_no_proof, 2)
{
	struct scene scene = claimed_scene(true);

	for (int misses = 0; misses < 4;) {
		size_t size = offer(&scene, false);

		for (size_t i = 0; i < (_i ? 1 : size); i++)
			send_plainly(&scene, _i ? (1U << BITS) + 1 : 1);
		misses += _i || size > 1;
		if (misses < 4)
			actor_hear(&scene.actor, SEEN);
	}
	await_tcp(scene.client, "proof");
	assert_untouched(&scene);
}

/* A relay could otherwise choose the size that the real peer is going to send. */
TEST(a_secret_other_than_the_pledged_one_is_refused)
{
	struct scene scene = claimed_scene(true);

	offer(&scene, true);
	await_tcp(scene.client, "proof");
	assert_untouched(&scene);
}

TEST(a_prover_written_from_the_manual_gets_the_first_record)
{
	struct scene scene = claimed_scene(true);
	struct note record, expected = actor_record(&scene.actor, false, MOVE);

	for (int round = 0; round < 10; round++) {
		send_plainly(&scene, offer(&scene, false));
		actor_hear(&scene.actor, SEEN);
	}
	actor_hear(&scene.actor, SURE);
	link_give_credits(&scene.actor);
	for (size_t i = 0; i < scene.received; i++)
		ck_assert_int_eq(receive_byte(scene.client), 1);
	reach_ready(&scene);
	ck_assert_int_eq(plain_call(SYS_read, scene.plain, (long)&record, sizeof(record)),
			 sizeof(record));
	ck_assert_mem_eq(&record, &expected, sizeof(record));
}

/* The stranger plays the checker for one round, and then falls silent. */
TEST(a_stranger_can_only_split_and_delay_the_programs_bytes)
{
	struct scene scene = claimed_scene(true);
	struct note draw = frame_of(DRAW, 0), show;
	char first[1 << BITS];
	size_t size;

	/* An answer shows that the claim has been judged. */
	offer(&scene, false);
	greet(&scene, "1");
	plain_expect(scene.plain, "1");
	greet(&scene, SECRET);
	ck_assert_uint_eq(be64toh(actor_hear(&scene.actor, OFFER).number),
			  (scene.sent - strlen(SECRET)) << 8 | BITS);
	actor_say(&scene.actor, draw);
	show = actor_hear(&scene.actor, SHOW);
	size = actor_drawn_size(&scene.actor, false, &show, &draw, BITS);
	ck_assert_int_eq(plain_call(SYS_read, scene.plain, (long)first, sizeof(first)), size);
	ck_assert_mem_eq(first, SECRET, size);
	assert_as_time_passes(100, !lane_of(scene.client).changing);
	plain_expect(scene.plain, &SECRET[size]);
	ck_assert(!link_shows(&scene.actor, "real peer"));
	assert_untouched(&scene);
}

/* The raw write comes before the send that would be held, or after it. */
TEST_LOOP(a_raw_write_never_passes_held_bytes_in_silence, 2)
{
	struct scene scene = claimed_scene(true);

	offer(&scene, false);
	if (_i)
		send_text(scene.client, SECRET);
	plain_send(scene.client, "raw");
	if (_i) {
		char got[sizeof(SECRET)];
		long size;

		/* The reset may overtake the raw bytes. */
		link_drop(&scene.actor);
		size = plain_call(SYS_read, scene.plain, (long)got, sizeof(got));
		if (size == 3 && !memcmp(got, "raw", 3))
			size = plain_call(SYS_read, scene.plain, (long)got, sizeof(got));
		ck_assert_int_eq(size, -ECONNRESET);
	} else {
		plain_expect(scene.plain, "raw");
		send_text(scene.client, SECRET);
		plain_expect(scene.plain, SECRET);
		await_tcp(scene.client, "unseen");
	}
}
