/* Decides when a connection tries for a lane. */
#include "core/budget.h"
#include "core/clock.h"
#include "core/guard.h"
#include "core/log.h"
#include "core/os.h"
#include "core/probe.h"
#include "core/sandbox.h"
#include "core/self.h"
#include "core/switch.h"
#include "lane/flow.h"
#include "peer/peer.h"

#include <netinet/tcp.h>
#include <sys/random.h>

/* A connection is busy after this many calls, or bytes, or after a few calls over some time. */
#define BUSY_CALLS 100U
#define STEADY_CALLS 6U
/* In eager mode, this many bytes start a later attempt. It is more than a greeting. */
#define EAGER_BUSY_BYTES KIB(64)
/*
 * A search that finds nobody takes some dozens of system calls, which is little beside this many.
 */
#define BUSY_CALLS_IF_PLAIN 1000U

/*
 * A move between known peers costs about one round trip on TCP. So a connection glances for its
 * other end as it begins a second one, or as soon after that as a peer is known. It does so late if
 * the service's last connection to move made too few calls.
 */
#define GLANCE_CALL 3U
#define LATE_GLANCE_CALL 16U
#define GLANCE_CALLS 16U
#define WORTHWHILE_CALLS 10U
/* A process with fewer connections than this starts no thread for the sake of short ones. */
#define SAMPLING_FROM 16U

#define REST_DOUBLINGS_MAX 8U
#define MISSES_MAX 3U
/* In the shared directory, a connection may meet the other end of one that has the same hints. */
#define MISMATCHES_MAX 16U
#define MISMATCH_DOUBLINGS_MAX 2U
/*
 * In a crowd the two ends seldom pick the same connections. So dials take short turns, and reach
 * many listeners during one turn of theirs. The turns of one miss add up to a whole search.
 */
#define LISTEN_TURNS_PER_MISS 5U
#define DIAL_TURNS_PER_MISS 8U
#define TURN_REST_STEPS 16U

#define PLACES 1024U

/*
 * The places of attempts that are seeking or meeting, by flow.accepted. Listening and dialling ends
 * have separate ones, since either kind could otherwise shut out the ends that it is waiting for.
 */
static PER_PROCESS struct pool {
	atomic_uint taken;
	_Atomic int64_t wanted_until;
} pools[2];

/* A service is a host and the server's port, since other programs on that host may well differ. */
in_port_t flow_service_port(const struct flow *flow)
{
	return addr_port(flow->accepted ? &flow->local : &flow->remote);
}

static bool service_gives_lanes(const struct flow *flow)
{
	return peer_recall(PEER_MOVES, &flow->remote, flow_service_port(flow));
}

bool flow_peer_seems_plain(const struct flow *flow)
{
	return peer_recall(PEER_PLAIN, &flow->remote, flow_service_port(flow));
}

bool flow_should_hold(const struct flow *flow)
{
	return flow->terms.eager && !flow->only_greets &&
	       flow->sent.bytes == flow->sent_when_taken_back && !flow_peer_seems_plain(flow) &&
	       flow_state(flow) == TCP_ESTABLISHED;
}

void flow_note_plain_peer(const struct flow *flow)
{
	peer_remember(PEER_PLAIN, &flow->remote, flow_service_port(flow), true);
}

bool flow_host_is_silent(const struct flow *flow)
{
	return peer_recall(PEER_SILENT, &flow->remote, 0) &&
	       !peer_recall(PEER_ANSWERS, &flow->remote, 0);
}

static bool pending_enter(struct flow *flow)
{
	struct pool *pool = &pools[flow->accepted];
	/* Peers that seem to be plain leave half of the places to others. */
	uint32_t limit = flow_peer_seems_plain(flow) ? PLACES / 2 : PLACES;
	uint32_t taken = pool->taken;

	do
		flow->pending = taken < limit;
	while (flow->pending && !atomic_compare_exchange_weak(&pool->taken, &taken, taken + 1));
	if (!flow->pending)
		atomic_store(&pool->wanted_until, clock_coarse() + DEMAND_SPAN);
	return flow->pending;
}

void pending_leave(struct flow *flow)
{
	if (flow->pending)
		atomic_fetch_sub(&pools[flow->accepted].taken, 1);
	flow->pending = false;
}

bool pending_is_wanted(const struct flow *flow)
{
	return clock_coarse() < atomic_load(&pools[flow->accepted].wanted_until);
}

static void start_counting(struct flow *flow)
{
	flow->calls = 0;
	flow->bytes_before = flow->sent.bytes + flow->received.bytes;
}

static bool is_plainly_on_this_host(const struct flow *flow)
{
	union addr ours = addr_with_port(&flow->local, 0);
	union addr theirs = addr_with_port(&flow->remote, 0);

	return addr_is_loopback(&theirs) || addr_equal(&ours, &theirs);
}

/* The introduction ends by itself, and only later calls or connections gain by it. */
static void introduce(const struct flow *flow, enum effort effort)
{
	if (!self_pauses && !self_exiting && !self_restricted && sandbox_allows_lanes() &&
	    !switch_is_off() && budget_has_fds(1) &&
	    (service_is_running() || !guard_in_handler()) && !service_start())
		introduction_begin(NULL,
				   &(struct wanted){ .local = flow->local,
						     .remote = flow->remote,
						     .accepted = flow->accepted },
				   effort, &(enum reason){ 0 });
}

/*
 * A connection needs more calls to be busy if earlier ones on its port found no Sidelane. A server
 * still dials each client once, just after the call at which one with Sidelane starts to listen.
 */
static uint32_t calls_to_be_busy(struct flow *flow)
{
	if (flow->calls == BUSY_CALLS && flow->terms.shm) {
		flow_learn_addresses(flow);
		flow->is_wary = flow_peer_seems_plain(flow) && !service_gives_lanes(flow);
	}
	if (!flow->is_wary || search_has_candidates(flow_service_port(flow)))
		return BUSY_CALLS;
	if (flow->calls == BUSY_CALLS + GLANCE_CALLS && flow->accepted)
		introduce(flow, EFFORT_DIAL);
	return BUSY_CALLS_IF_PLAIN;
}

bool flow_has_become_busy(struct flow *flow)
{
	uint64_t bytes = flow->sent.bytes + flow->received.bytes - flow->bytes_before;
	int64_t now = clock_coarse();
	uint32_t needed;
	bool is_busy;

	if (!flow->calls)
		flow->busy_since = now;
	flow->calls = MIN(flow->calls + 1, BUSY_CALLS_IF_PLAIN);
	needed = calls_to_be_busy(flow);
	is_busy = flow->calls >= needed || bytes >= flow->terms.busy_bytes ||
		  (flow->terms.eager && bytes >= EAGER_BUSY_BYTES) ||
		  (flow->calls >= STEADY_CALLS && now - flow->busy_since >= STEADY_SPAN);
	if (is_busy && now < flow->rest_until && flow->came_by && flow->reason == REASON_SHORT)
		flow_hold_back(flow, flow->came_by);
	return is_busy && now >= flow->rest_until;
}

static void sample(const struct flow *flow)
{
	struct search search;

	search_init(&search, flow->accepted ? &flow->remote : &flow->local,
		    flow->accepted ? &flow->local : &flow->remote);
	if (search_is_sampled(&search))
		introduce(flow, EFFORT_HALF);
}

bool flow_should_glance(struct flow *flow)
{
	static PER_PROCESS atomic_uint connections;
	bool samples;

	if (!flow->terms.shm || flow->is_lent || self_is_off || flow->calls < GLANCE_CALL ||
	    flow->calls > LATE_GLANCE_CALL)
		return false;
	samples = flow->calls == GLANCE_CALL && !flow->attempts &&
		  (connections >= SAMPLING_FROM || ++connections >= SAMPLING_FROM);
	if ((!samples && !search_has_any_candidates()) || clock_coarse() < flow->rest_until)
		return false;
	flow_learn_addresses(flow);
	flow->is_near = is_plainly_on_this_host(flow);
	if (!flow->is_near)
		return false;
	/* The server may be a process that we have not met, even if we know others like it. */
	if (samples)
		sample(flow);
	return search_has_candidates(flow_service_port(flow)) &&
	       (flow->calls == LATE_GLANCE_CALL ||
		!peer_recall(PEER_BRIEF, &flow->remote, flow_service_port(flow)));
}

bool flow_has_glanced_enough(const struct flow *flow)
{
	return flow->calls >= LATE_GLANCE_CALL + GLANCE_CALLS;
}

void flow_note_worth(const struct flow *flow, uint32_t calls)
{
	peer_remember(PEER_BRIEF, &flow->remote, flow_service_port(flow),
		      flow->calls + calls < WORTHWHILE_CALLS);
}

static enum reason check_connection(const struct flow *flow)
{
	int state = flow_state(flow);

	if (state == TCP_SYN_SENT)
		return REASON_NONE;
	if (state != TCP_ESTABLISHED)
		return state == TCP_CLOSE ? REASON_PEER_GONE : REASON_HALF_CLOSED;
	return flow_match_counts(flow) == FLOW_DIFFERS ? REASON_UNSEEN : REASON_NONE;
}

/*
 * The other end would take a process that is switched off for a plain one, and give up for good. So
 * such a process still searches until it has met that end. It then does so once more, because it
 * cannot tell whether that end had begun a search of its own.
 */
static bool begin_greeting(struct flow *flow)
{
	flow->only_greets = !flow->moves && !flow->has_greeted;
	flow->has_greeted = flow->has_met;
	return flow->only_greets;
}

enum reason flow_begin_attempt(struct flow *flow, bool asked)
{
	enum reason reason;

	flow->attempts++;
	flow->is_unproven = flow->only_greets = false;
	flow->insight = (struct insight){ 0 };
	flow->pending = false; /* a parent's, if it is set */
	flow_learn_addresses(flow);
	flow_log(flow, LOG_LEVEL_DEBUG, "at %lld ms it tries for a lane",
		 (long long)(clock_now() / MILLISECOND));
	if (!flow_is_hopeless(flow) && switch_forbids_lanes() && !begin_greeting(flow))
		return REASON_OFF;
	reason = flow_choose_carrier(flow, asked);
	/* A lane to a known peer needs no fd. */
	if (!reason && (!flow->is_near || !search_has_candidates(flow_service_port(flow))) &&
	    !budget_has_fds(1))
		reason = REASON_FD_LIMIT;
	if (!reason)
		reason = check_connection(flow);
	if (!reason && flow->carrier == SIDELANE_RDMA && !flow->terms.bypasses_ipsec &&
	    !is_plainly_on_this_host(flow))
		reason = flow_check_ipsec(flow);
	if (!reason && flow->carrier == SIDELANE_RDMA && !pending_enter(flow))
		reason = REASON_CROWDED;
	if (!reason && flow->only_greets) {
		if (flow_set_reason(flow, REASON_OFF))
			flow_report(flow);
	} else if (!reason && (flow->reason == REASON_SHORT || flow->reason == REASON_OFF ||
			       flow->is_held_back)) {
		flow_set_reason(flow, REASON_SEEKING);
		flow_show(flow);
	}
	return reason;
}

int64_t flow_turn(const struct flow *flow)
{
	return flow->accepted ? DIAL_TURN : LISTEN_TURN;
}

void flow_give_up(struct flow *flow, enum reason reason)
{
	if (flow->for_good)
		return;
	flow->for_good = true;
	flow_set_reason(flow, reason);
	/* Sockets that never connect are of no interest. */
	if (flow->accepted || flow->remote.sa.sa_family)
		flow_report(flow);
}

void flow_give_up_lost_fd(struct flow *flow)
{
	flow_give_up(flow, flow_detail(flow, REASON_UNSEEN, "it was closed without libc"));
}

void flow_hold_back(struct flow *flow, enum reason reason)
{
	if (!flow_set_reason(flow, reason))
		return;
	flow->is_held_back = true;
	flow_report(flow);
}

void flow_lend(struct flow *flow, enum reason reason)
{
	flow->is_lent = true;
	if (!flow->terms.eager)
		flow->rest_until = MAX(flow->rest_until, clock_coarse() + LENT_REST);
	start_counting(flow);
	if (!flow->for_good && flow_set_reason(flow, reason))
		flow_report(flow);
}

/* The process itself lacks something, so trying again at once would be in vain. */
static bool is_shortage(enum reason reason)
{
	return reason == REASON_LOCK_LIMIT || reason == REASON_RESOURCES ||
	       reason == REASON_FD_LIMIT || reason == REASON_NO_THREAD ||
	       reason == REASON_NO_NETLINK || reason == REASON_MLOCKALL ||
	       reason == REASON_NO_RDMA || reason == REASON_PORT_TAKEN;
}

static bool is_lending(enum reason reason)
{
	return reason == REASON_EXEC || reason == REASON_SPAWN || reason == REASON_FD_PASSED ||
	       reason == REASON_FORK || reason == REASON_STDIO;
}

/* What has never worked for a connection is not tried for ever. */
static bool is_final(const struct flow *flow, enum reason reason)
{
	if (flow->is_unproven && (reason == REASON_PROOF || reason == REASON_PEER))
		return !flow->moves && flow->setbacks >= MISMATCHES_MAX;
	switch (reason) {
	case REASON_DISABLED:
	case REASON_RULE:
	case REASON_LOOPBACK:
	case REASON_IPSEC:
	case REASON_UNSEEN:
	case REASON_HALF_CLOSED:
	case REASON_PEER_GONE:
	case REASON_CLOSED:
		return true;
	case REASON_NO_RDMA:
		/* RDMA goes first, and the shared directory must still have its turn. */
		return !flow->moves &&
		       (flow->setbacks >= MISSES_MAX || !flow->terms.shm || !directory_exists());
	case REASON_NO_PEER:
	case REASON_NO_ANSWER:
		/* A peer that gives others lanes may just have had no place for this one. */
		return !flow->moves && !flow->has_met && flow->setbacks >= MISSES_MAX &&
		       !service_gives_lanes(flow);
	case REASON_PORT_TAKEN:
	case REASON_PROOF:
	case REASON_KEY:
		return !flow->moves && flow->setbacks >= MISSES_MAX;
	default:
		return false;
	}
}

/*
 * Two ends that do not belong together fail together, and after equal rests they would meet again.
 * So each rests for a random time, too short for the other end's search to run out.
 */
static int64_t rest_after_setback(const struct flow *flow)
{
	uint32_t chance = 0;

	if (!flow->is_unproven || flow->setbacks >= MISMATCHES_MAX)
		return REST_FIRST << MIN(flow->setbacks, REST_DOUBLINGS_MAX);
	os_call(getrandom, &chance, sizeof(chance), GRND_NONBLOCK);
	return chance % (REST_FIRST << MIN(flow->setbacks, MISMATCH_DOUBLINGS_MAX));
}

static void count_setback(struct flow *flow, enum reason reason)
{
	/* The dialling end sets the pace. The other must be listening whenever it dials. */
	bool rests = (flow->accepted && reason != REASON_IDLE) || is_shortage(reason) ||
		     flow->is_unproven;

	/* A peer with another key may give up first, and its absence then tells nothing new. */
	if (reason == REASON_NO_PEER && flow->reason == REASON_KEY)
		reason = REASON_KEY;
	/* A hand-over is one setback, and finding the last holder's bytes is often a second. */
	if (is_lending(reason))
		rests = flow->setbacks >= 2;
	flow->setbacks = reason == REASON_IDLE ? 0 : flow->setbacks + 1;
	if (reason == REASON_NO_PEER)
		peer_remember(PEER_NEARBY, &flow->remote, flow_service_port(flow), false);
	if (is_final(flow, reason))
		flow_give_up(flow, reason);
	if (flow->for_good)
		return;
	if (reason == REASON_NO_ANSWER && !flow_host_is_silent(flow))
		peer_remember(PEER_SILENT, &flow->remote, 0, true);
	if (flow->only_greets ? flow_set_reason(flow, REASON_OFF)
			      : flow_set_reason(flow, reason) || !is_lending(reason))
		flow_report(flow);
	start_counting(flow);
	if (rests)
		flow->rest_until = clock_coarse() + rest_after_setback(flow);
}

/* It is no fault of this connection's, so its rests do not grow, and one line tells of it. */
static void put_off(struct flow *flow, enum reason reason, int64_t rest)
{
	if (flow->for_good)
		return;
	if (flow_set_reason(flow, reason))
		flow_report(flow);
	/* It need not show again that it is busy. */
	flow->calls = BUSY_CALLS_IF_PLAIN;
	flow->rest_until = clock_coarse() + rest;
}

/*
 * A client cannot tell that a proxy on this host has taken its connection, until the proxy listens
 * for it. So one that can have no RDMA looks a few times before it gives up.
 */
static bool looks_for_proxy(const struct flow *flow, enum reason reason)
{
	return !flow->accepted && flow->terms.shm && !flow->moves &&
	       (reason == REASON_NO_RDMA || reason == REASON_DISABLED || reason == REASON_RULE);
}

/* Without a rest, the same few would take the places each time, in the order of the program. */
static void end_turn(struct flow *flow)
{
	uint32_t per_miss = flow->accepted ? DIAL_TURNS_PER_MISS : LISTEN_TURNS_PER_MISS;
	uint32_t steps = (addr_hash(&flow->local) + addr_hash(&flow->remote)) % TURN_REST_STEPS;

	if (!service_gives_lanes(flow))
		flow_note_plain_peer(flow);
	if (++flow->turns % per_miss)
		put_off(flow, REASON_CROWDED, TURN_REST + steps * REST_FIRST);
	else
		count_setback(flow, REASON_NO_PEER);
}

void flow_set_back(struct flow *flow, enum reason reason)
{
	flow_suspect_container(flow, reason);
	if (looks_for_proxy(flow, reason)) {
		put_off(flow, reason, PROXY_REST);
		flow->for_good |= ++flow->setbacks >= MISSES_MAX && !flow->has_met;
	} else if (reason == REASON_OFF) {
		put_off(flow, reason, OFF_REST);
	} else if (reason != REASON_CROWDED) {
		count_setback(flow, reason);
	} else if (flow->pending) {
		end_turn(flow);
	} else {
		put_off(flow, reason, CROWDED_REST);
	}
	flow->only_greets = false;
	pending_leave(flow);
}

void flow_note_move(struct flow *flow)
{
	pending_leave(flow);
	flow->moves++;
	flow->insight = (struct insight){ 0 };
	if (!flow->for_good)
		flow_set_reason(flow, REASON_NONE);
	peer_remember(PEER_PLAIN, &flow->remote, flow_service_port(flow), false);
	peer_remember(PEER_MOVES, &flow->remote, flow_service_port(flow), true);
	peer_remember(PEER_NEARBY, &flow->remote, flow_service_port(flow),
		      flow->carrier == SIDELANE_SHM);
	flow_report_move(flow);
}

void flow_note_return(struct flow *flow, int64_t lasted, enum reason reason)
{
	PROBE(return, flow->fd, reason_name(reason));
	flow->returns++;
	flow_show(flow);
	if (lasted >= WORTHWHILE_LIFE)
		flow->setbacks = 0;
}

void flow_note_refusal(struct flow *flow)
{
	flow->refused++;
	/* Without netlink, the true peer looks like a stranger too. */
	if (peer_lacks_netlink) {
		flow_explain(flow, REASON_NO_PEER, REASON_NO_NETLINK, NULL);
		return;
	}
	flow_count(REASON_PROOF);
	PROBE(error, flow->fd, reason_name(REASON_PROOF));
	flow_log(flow, LOG_LEVEL_ERROR,
		 "refused a process that did not show that it holds the other end");
}

void flow_note_end(struct flow *flow)
{
	if (!flow->attempts && flow->reason == REASON_SHORT)
		flow_give_up(flow, REASON_SHORT);
}
