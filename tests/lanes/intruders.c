/* No one gets in, over RDMA: by coming first, by a replay or a relay, or without the key. */
#include "lanes/actor.h"
#include "scenarios/peers.h"

#include <stdio.h>
#include <sys/mman.h>
#include <sys/param.h>

#define GREETING "a greeting that only the two ends know"
#define KEY "the key that both ends have"
#define SECRET "for the real peer only"

static struct tally tally_of(const void *bytes, size_t size)
{
	struct tally tally = { .size = size };

	memcpy(tally.head, bytes, MIN(size, HEAD_SIZE));
	return tally;
}

/* A connection whose ends the shim has, of which only one has been used. It has greeted. */
struct scene {
	struct pair pair;
	int target;
	int other;
};

static struct scene greeted_scene(bool by_client)
{
	struct pair pair = unmoved_pair(new_listener());
	struct scene scene = { pair, by_client ? pair.client : pair.server,
			       by_client ? pair.server : pair.client };

	send_text(scene.target, GREETING);
	assert_as_time_passes(100, lane_of(scene.target).tcp_sent == strlen(GREETING));
	/* So that the next attempt has all of its time. */
	ask_for(scene.target, SIDELANE_TCP);
	assert_eventually(!lane_of(scene.target).changing);
	return scene;
}

/* Its guess at the greeting is right, unless the test spoils it. */
static struct actor stranger_in(struct scene scene, bool doubts)
{
	struct actor actor = actor_meet(scene.target, scene.target == scene.pair.client);

	actor.doubts = doubts;
	actor.tcp[!actor.dials] = tally_of(GREETING, strlen(GREETING));
	actor_introduce(&actor);
	return actor;
}

static void assert_refused(struct actor *actor, int fd, const char *reason)
{
	await_tcp(fd, reason);
	ck_assert_int_eq(lane_of(fd).refused, 1);
	ck_assert_int_eq(lane_of(fd).moves, 0);
	ck_assert_uint_eq(link_poll(actor), 2 * sizeof(struct note));
}

/* Nothing but the program's bytes has entered the stream, and the real peer still gets a lane. */
static void assert_untouched(struct scene scene)
{
	ck_assert_int_eq(lane_of(scene.target).tcp_sent, strlen(GREETING));
	expect_text(scene.other, GREETING);
	talk_on_lane(scene.pair);
}

TEST_LOOP(a_stranger_that_dials_or_listens_first_is_refused, 2)
{
	struct scene scene = greeted_scene(_i);
	struct actor actor = stranger_in(scene, false);

	actor.tcp[!actor.dials].head[HEAD_SIZE - 1] ^= 1;
	actor_say(&actor, actor_claim(&actor, actor.dials));
	assert_refused(&actor, scene.target, "proof");
	assert_untouched(scene);
}

TEST_LOOP(a_claim_that_is_sent_back_is_refused, 2)
{
	struct scene scene = greeted_scene(_i);
	struct actor actor = stranger_in(scene, false);

	actor_say(&actor, actor_claim(&actor, !actor.dials));
	assert_refused(&actor, scene.target, "proof");
	assert_untouched(scene);
}

/* The stranger goes through the rest of the handshake, and the target waits for its record. */
static void assert_no_record(struct actor *actor, struct scene scene)
{
	actor_hear(actor, PAUSE);
	actor_say(actor, frame_of(PAUSE, 0));
	actor_say(actor, frame_of(READY, 0));
	actor_hear(actor, READY);
	actor_say(actor, frame_of(GO, 0));
	assert_as_time_passes(100, link_poll(actor) > actor->heard);
	link_drop(actor);
	release_clock();
	ck_assert_int_eq(lane_of(scene.target).tcp_sent, strlen(GREETING));
	actor_hear(actor, QUIT);
	expect_text(scene.other, GREETING);
}

TEST_LOOP(a_program_that_asks_for_a_lane_writes_no_record_for_a_stranger, 2)
{
	struct scene scene = greeted_scene(_i);
	struct actor actor = stranger_in(scene, false);

	actor_say(&actor, actor_claim(&actor, actor.dials));
	assert_no_record(&actor, scene);
}

/* The raw call changes the user of this thread alone. */
static void *open_voucher_as_nobody(void *argument)
{
	const struct actor *actor = argument;

	assert_ok(plain_call(SYS_setresuid, -1, NOBODY, -1));
	actor_open_voucher(actor, actor->dials);
	return NULL;
}

/* Only the target has a socket for the link, or in the second round another user has one too. */
TEST_LOOP(a_stranger_cannot_vouch_for_its_link, geteuid() ? 1 : 2)
{
	struct scene scene = greeted_scene(false);
	struct actor actor = stranger_in(scene, true);
	pthread_t thread;

	if (_i)
		ck_assert(!pthread_create(&thread, NULL, open_voucher_as_nobody, &actor) &&
			  !pthread_join(thread, NULL));
	actor_say(&actor, actor_claim(&actor, actor.dials));
	actor_hear(&actor, VOUCH);
	actor_say(&actor, frame_of(VOUCH, 0));
	actor_hear(&actor, SEEN);
	actor_say(&actor, frame_of(SURE, 0));
	assert_no_record(&actor, scene);
}

TEST(a_claim_that_held_once_is_refused_the_next_time)
{
	struct pair pair = unmoved_pair(new_listener());
	struct actor first = actor_meet(pair.client, true), second;

	actor_introduce(&first);
	actor_say(&first, actor_claim(&first, true));
	actor_hear(&first, PAUSE);
	link_drop(&first);
	assert_eventually(!lane_of(pair.client).changing);
	second = actor_meet(pair.client, true);
	actor_introduce(&second);
	ck_assert_mem_ne(first.parties[0].nonce, second.parties[0].nonce, 16);
	actor_say(&second, actor_claim(&first, true));
	assert_refused(&second, pair.client, "proof");
	ck_assert_int_eq(lane_of(pair.client).tcp_sent, 0);
	talk_on_lane(pair);
}

/* No byte has been sent, so only the names of the links tell the relay from the peer. */
TEST(a_relayed_handshake_is_refused_at_both_ends)
{
	struct pair pair = unmoved_pair(new_listener());
	struct actor to_server = actor_meet(pair.server, false);
	struct actor to_client = actor_meet(pair.client, true);

	for (int type = INTRO; type <= CLAIM; type++) {
		struct note servers = actor_hear(&to_server, type);

		actor_say(&to_server, actor_hear(&to_client, type));
		actor_say(&to_client, servers);
	}
	assert_refused(&to_server, pair.server, "proof");
	assert_refused(&to_client, pair.client, "proof");
	ck_assert_int_eq(lane_of(pair.client).tcp_sent + lane_of(pair.server).tcp_sent, 0);
	talk_on_lane(pair);
}

/* A connection whose client the shim has not seen, so that an actor can be its real peer. */
struct duet {
	int server;
	int plain;
	struct actor actor;
};

static struct duet introduced_duet(const char *key)
{
	int listener = new_listener();
	struct duet duet = { .plain = plain_connect(name_of(listener)) };
	struct note claim;

	duet.server = accept_from(listener);
	duet.actor = actor_meet(duet.server, false);
	duet.actor.key = key;
	duet.actor.doubts = !key;
	claim = actor_introduce(&duet.actor);
	ck_assert_mem_eq(claim.token, actor_claim(&duet.actor, true).token, sizeof(claim.token));
	return duet;
}

static void count(struct tally *tally, const struct note *record)
{
	if (!tally->size)
		memcpy(tally->head, record, HEAD_SIZE);
	tally->size += sizeof(*record);
}

static void write_record(struct duet *duet, struct note record)
{
	ck_assert_int_eq(plain_call(SYS_write, duet->plain, (long)&record, sizeof(record)),
			 sizeof(record));
	count(&duet->actor.tcp[0], &record);
}

static void expect_record(struct duet *duet, uint8_t type)
{
	struct note record, expected = actor_record(&duet->actor, true, type);

	ck_assert_int_eq(plain_call(SYS_read, duet->plain, (long)&record, sizeof(record)),
			 sizeof(record));
	ck_assert_mem_eq(&record, &expected, sizeof(record));
	count(&duet->actor.tcp[1], &record);
}

static void move_duet(struct duet *duet)
{
	actor_reach_go(&duet->actor);
	expect_record(duet, MOVE);
	write_record(duet, actor_record(&duet->actor, false, MOVE));
	actor_say(&duet->actor, frame_of(GO, 0));
	assert_eventually(lane_of(duet->server).carrier == api.lanes);
}

static struct duet moved_duet(const char *key)
{
	struct duet duet = introduced_duet(key);

	move_duet(&duet);
	return duet;
}

static void talk_to_actor(struct duet *duet)
{
	link_send(&duet->actor, SECRET, strlen(SECRET));
	expect_text(duet->server, SECRET);
	send_text(duet->server, SECRET);
	assert_eventually(link_shows(&duet->actor, SECRET));
	assert_on_lane(duet->server, 2 * strlen(SECRET));
}

/* Returns the lane to TCP, and begins the next handshake of the same connection. */
static void meet_again(struct duet *duet)
{
	struct actor old;

	write_record(duet, actor_record(&duet->actor, false, RETURN));
	expect_record(duet, RETURN);
	link_drop(&duet->actor);
	assert_eventually(!lane_of(duet->server).changing);
	old = duet->actor;
	duet->actor = actor_meet(duet->server, false);
	duet->actor.doubts = true;
	memcpy(duet->actor.tcp, old.tcp, sizeof(old.tcp));
	actor_introduce(&duet->actor);
}

TEST(a_peer_written_from_the_manual_gets_a_lane)
{
	struct duet duet = moved_duet(NULL);

	meet_again(&duet);
	move_duet(&duet);
	talk_to_actor(&duet);
}

/* The actor knows the stream, but of the records only the last lane's, or the server's own. */
TEST_LOOP(a_replayed_move_record_is_just_data_and_opens_no_lane, 2)
{
	struct duet duet = moved_duet(NULL);
	struct note replayed = actor_record(&duet.actor, false, MOVE), got;

	meet_again(&duet);
	actor_reach_go(&duet.actor);
	expect_record(&duet, MOVE);
	send_text(duet.server, SECRET);
	actor_say(&duet.actor, frame_of(GO, 0));
	link_send(&duet.actor, "intruding", 9);
	if (_i)
		replayed = actor_record(&duet.actor, true, MOVE);
	write_record(&duet, replayed);
	ck_assert_int_eq(recv(duet.server, &got, sizeof(got), MSG_WAITALL), sizeof(got));
	ck_assert_mem_eq(&got, &replayed, sizeof(got));
	expect_record(&duet, RETURN);
	plain_expect(duet.plain, SECRET);
	plain_send(duet.plain, "on TCP");
	expect_text(duet.server, "on TCP");
	ck_assert_int_eq(lane_of(duet.server).moves, 1);
	ck_assert(!link_shows(&duet.actor, SECRET));
}

TEST(a_replayed_return_record_gives_an_error_and_no_byte)
{
	struct duet duet = moved_duet(NULL);
	struct note replayed = actor_record(&duet.actor, false, RETURN);

	meet_again(&duet);
	move_duet(&duet);
	talk_to_actor(&duet);
	write_record(&duet, replayed);
	assert_fails(receive_byte(duet.server), ECONNRESET);
}

TEST(a_peer_cannot_write_into_another_connections_lane)
{
	struct duet victim = moved_duet(NULL), cheat = moved_duet(NULL);

	link_send(&victim.actor, "unread", 6);
	await_events(victim.server, POLLIN);
	link_overreach(&cheat.actor, &victim.actor);
	assert_eventually(lane_of(cheat.server).returns == 1);
	expect_text(victim.server, "unread");
	talk_to_actor(&victim);
}

/* The second peer announces bytes that it never wrote, so we deliver whatever the ring held. */
TEST(a_new_lane_shows_nothing_of_the_last_one)
{
	static const char zeros[sizeof(SECRET)];
	struct duet duet = moved_duet(NULL);
	char got[sizeof(SECRET)];

	talk_to_actor(&duet);
	assert_ok(plain_call(SYS_close, duet.plain, 0, 0));
	assert_eventually(lane_of(duet.server).for_good);
	duet = moved_duet(NULL);
	ck_assert(!link_shows(&duet.actor, SECRET));
	link_send(&duet.actor, NULL, sizeof(got));
	ck_assert_int_eq(recv(duet.server, got, sizeof(got), MSG_WAITALL), sizeof(got));
	ck_assert_mem_eq(got, zeros, sizeof(got));
	assert_on_lane(duet.server, sizeof(got));
}

/* The shim reads the key at the start, so this process runs the test anew and sees it pass. */
static bool has_key(void)
{
	char path[64];
	int file;

	if (getenv("SIDELANE_KEY_FILE"))
		return true;
	file = memfd_create("key", 0);
	ck_assert_int_eq(write(file, KEY "\n", sizeof(KEY)), sizeof(KEY));
	snprintf(path, sizeof(path), "/proc/self/fd/%d", file);
	rerun_with("SIDELANE_KEY_FILE", path);
	return false;
}

TEST(a_stranger_that_knows_the_stream_but_not_the_key_gets_no_record_written)
{
	if (!has_key())
		return;
	for (int dials = 0; dials < 2; dials++) {
		struct scene scene = greeted_scene(dials);
		struct actor actor = stranger_in(scene, false);

		actor.key = dials ? NULL : "a key that is not theirs";
		actor_say(&actor, actor_claim(&actor, actor.dials));
		assert_refused(&actor, scene.target, "key");
		assert_untouched(scene);
	}
}

TEST(claims_and_records_are_keyed_as_the_manual_says)
{
	const char *path = getenv("SIDELANE_KEY_FILE");
	struct duet duet;

	if (!has_key())
		return;
	/* As a server does that gives up its right to the file. */
	ck_assert(path && !truncate(path, 0));
	duet = moved_duet(KEY);
	talk_to_actor(&duet);
}
