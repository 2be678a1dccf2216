/* What lanes between two processes cost in fds, mappings and memory, and how soon they start. */
#include "lanes/puppets.h"

#include <glob.h>
#include <stdio.h>
#include <sys/param.h>

#define KIB 1024L
#define MESSAGE 64
#define CROWD 400
#define LANE_BUDGET (2 * KIB)
/* Private memory and the counters' board grow by a mapping that serves many lanes. */
#define LANES_PER_SLAB 50
#define BURST (128 * KIB)
#define BURSTS 32
#define VISITS_MAX 2000
#define TRIPS 10
#define TRIPS_ON_TCP 4

/* The sum for both processes. Memory is in bytes. */
struct footprint {
	long fds;
	long arena_mappings;
	long other_mappings;
	long private_memory;
	long shared_memory; /* a page that both have mapped counts once */
};

static long count_files(pid_t pid, const char *folder)
{
	char pattern[64];
	glob_t found;
	long count;

	snprintf(pattern, sizeof(pattern), "/proc/%d/%s/*", pid, folder);
	assert_ok(glob(pattern, GLOB_NOSORT, NULL, &found));
	count = (long)found.gl_pathc;
	globfree(&found);
	return count;
}

static void add_mappings(pid_t pid, struct footprint *sum)
{
	bool is_ours = false;
	char line[512];
	FILE *smaps;

	snprintf(line, sizeof(line), "/proc/%d/smaps", pid);
	smaps = fopen(line, "re");
	ck_assert_ptr_nonnull(smaps);
	while (fgets(line, sizeof(line), smaps)) {
		const char *after_name = line + strcspn(line, " ");
		long bytes = KIB * strtol(after_name, NULL, 10);

		if (after_name[-1] != ':') {
			is_ours = strstr(line, "memfd:sidelane");
			++*(strstr(line, "memfd:sidelane (") ? &sum->arena_mappings
							     : &sum->other_mappings);
		} else if (!strncmp(line, "Anonymous:", after_name - line)) {
			sum->private_memory += bytes;
		} else if (is_ours && !strncmp(line, "Pss:", after_name - line)) {
			sum->shared_memory += bytes;
		}
	}
	fclose(smaps);
}

static struct footprint footprint_of(const struct parties *both)
{
	struct puppet *puppets[] = { both->client.puppet, both->server.puppet };
	struct footprint sum = { 0 };

	for (size_t i = 0; i < COUNT(puppets); i++) {
		puppet_await_sleep(puppets[i]);
		sum.fds += count_files(puppet_pid(puppets[i]), "fd");
		add_mappings(puppet_pid(puppets[i]), &sum);
	}
	return sum;
}

/* The connections exist before the processes meet, so that only their lanes are counted. */
TEST(a_further_lane_costs_no_fd_no_mapping_and_at_most_2_kib)
{
	static struct parties crowd[CROWD];
	struct parties first = connect_parties(start_parties());
	struct footprint before, after;

	for (int i = 0; i < CROWD; i++)
		crowd[i] = connect_parties(first);
	move_parties(&first);
	before = footprint_of(&first);
	ck_assert_int_eq(party_lane(&crowd[0].client).carrier, SIDELANE_TCP);
	for (int i = 0; i < CROWD; i++) {
		move_parties(&crowd[i]);
		round_trip(&crowd[i], MESSAGE);
	}
	after = footprint_of(&first);
	for (int i = 0; i < CROWD; i++)
		party_send_on_lane(&crowd[i].client, MESSAGE);
	ck_assert_int_le(after.fds, before.fds);
	ck_assert_int_le(after.arena_mappings, before.arena_mappings);
	/* A sanitizer's own records grow with all that is done. */
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
	ck_assert_int_le(after.other_mappings - before.other_mappings, 2 * CROWD / LANES_PER_SLAB);
	after.private_memory -= before.private_memory;
	after.shared_memory -= before.shared_memory;
	ck_assert_msg(after.private_memory + after.shared_memory <= 2 * LANE_BUDGET * CROWD,
		      "each end of a lane added %ld private and %ld shared bytes",
		      after.private_memory / CROWD / 2, after.shared_memory / CROWD / 2);
#endif
	dismiss_parties(first);
}

/* Returns the shared memory that the lanes take while they are empty. */
static long open_lanes(struct parties lanes[BURSTS])
{
	struct parties both = start_parties();

	for (int i = 0; i < BURSTS; i++) {
		lanes[i] = connect_parties(both);
		move_parties(&lanes[i]);
	}
	return footprint_of(&both).shared_memory;
}

TEST(lanes_that_take_turns_share_the_memory_for_their_bytes)
{
	struct parties lanes[BURSTS];
	long empty = open_lanes(lanes);

	for (int i = 0; i < BURSTS; i++) {
		party_send_on_lane(&lanes[i].client, BURST);
		party_catch_up(&lanes[i].server, &lanes[i].client);
	}
	ck_assert_int_le(footprint_of(lanes).shared_memory - empty, 4 * BURST);
	dismiss_parties(lanes[0]);
}

TEST(shared_memory_grows_by_the_bytes_that_are_unread)
{
	struct parties lanes[BURSTS];
	long empty = open_lanes(lanes);

	for (long count = 1; count <= BURSTS / 2; count++) {
		long grown;

		party_send_on_lane(&lanes[count].client, BURST);
		grown = footprint_of(lanes).shared_memory - empty;
		/* Memory may be made ready a little ahead of its use. */
		ck_assert_int_ge(grown, (count - 2) * BURST);
		ck_assert_int_le(grown, (count + 2) * BURST);
	}
	for (int i = 0; i < BURSTS; i++)
		party_catch_up(&lanes[i].server, &lanes[i].client);
	dismiss_parties(lanes[0]);
}

static void overflow_memory(long limit)
{
	struct parties lanes[BURSTS];
	long empty = open_lanes(lanes);
	int overflowed = 0;

	party_send_on_lane(&lanes[0].client, BURST);
	for (int i = 1; i < BURSTS; i++) {
		uint64_t on_tcp = party_lane(&lanes[i].client).tcp_sent;
		struct sidelane_lane lane;

		party_send(&lanes[i].client, BURST);
		lane = party_lane(&lanes[i].client);
		if (lane.carrier == api.lanes && lane.tcp_sent == on_tcp)
			continue;
		ck_assert_str_eq(lane.reason, "memory");
		overflowed++;
	}
	ck_assert_int_gt(overflowed, 0);
	ck_assert_int_le(footprint_of(lanes).shared_memory - empty, limit);
	for (int i = 0; i < BURSTS; i++) {
		party_catch_up(&lanes[i].server, &lanes[i].client);
		round_trip(&lanes[i], MESSAGE);
	}
	dismiss_parties(lanes[0]);
}

TEST(bytes_past_the_memory_setting_go_on_tcp_intact)
{
	if (getenv("SIDELANE_MEMORY"))
		overflow_memory(KIB * KIB);
	else
		rerun_with("SIDELANE_MEMORY", "1M");
}

/* Makes a short connection, and returns how many of its round trips were wholly on a lane. */
static long visit(struct parties both)
{
	struct sidelane_lane lane;

	both = connect_parties(both);
	for (int i = 0; i < TRIPS; i++)
		round_trip(&both, MESSAGE);
	lane = party_lane(&both.client);
	party_do(&both.client, DO_CLOSE, 0);
	party_expect_ending(&both.server, 0);
	party_do(&both.server, DO_CLOSE, 0);
	return (long)MIN(lane.lane_sent, lane.lane_received) / MESSAGE;
}

TEST(short_connections_between_processes_that_have_met_move_in_their_first_calls)
{
	struct parties both = parties_on_lane();

	party_do(&both.client, DO_CLOSE, 0);
	party_do(&both.server, DO_CLOSE, 0);
	for (int i = 0; i < 50; i++)
		ck_assert_int_ge(visit(both), TRIPS - TRIPS_ON_TCP);
	dismiss_parties(both);
}

TEST(processes_meet_through_short_connections_alone)
{
	struct parties both = start_parties();
	int visits = 0;

	while (visit(both) < TRIPS - TRIPS_ON_TCP)
		ck_assert_int_lt(++visits, VISITS_MAX);
	dismiss_parties(both);
}
