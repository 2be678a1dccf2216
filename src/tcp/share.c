/*
 * Decides which of the processes that hold a TCP socket may move it. Each socket has a share, in
 * memory that a fork does not copy, so a fork need not touch any socket. The first process to use
 * the socket after a fork claims it. A second withdraws it, and waits for the first one's lane to
 * return. The first may renew the share once the second has ended. A process that leaves the socket
 * alone costs it nothing.
 */
#include "core/os.h"
#include "core/pool.h"
#include "peer/peer.h"
#include "tcp/tcp.h"

#include <fcntl.h>
#include <netinet/tcp.h>
#include <sys/mman.h>

/* Each mapping adds to the cost of a fork, so they grow with the number of sockets. */
#define AREA_MIN KIB(16)
#define AREA_MAX KIB(256)
#define WITHDRAWN 1U
#define ENGAGED 2U
/* The higher bits hold the pid for WITHDRAW_FOR_LIFE, and are all set for WITHDRAW_FOR_GOOD. */
#define WITHDRAWER_SHIFT 2
#define WITHDRAWN_FOR_GOOD (~ENGAGED)
/* What the socket's maker adds to holders. It is more than any number of forks. */
#define MAKER (INT64_C(1) << 40)

struct share {
	_Atomic uint64_t claim; /* a pid, and that process's fork_count at the time */
	/* MAKER until the maker lets go, when it adds its forks instead. Each child takes 1 off. */
	_Atomic int64_t holders;
	_Atomic uint64_t family; /* for flow_announce_holder, or 0 until it is needed */
	atomic_uint flags;
	atomic_uint waiters; /* for the lane to return, whose withdrawal a renewal must not undo */
	struct flow_will will;
};

/* A mapping of shares. It is unmapped when this process has no more use for any. */
struct share_area {
	struct share *shares;
	uint32_t size;
	unsigned int made;
	unsigned int users; /* its shares, in use or spare, and one while it is the newest */
};

/* A share that no other process knows, in place of its claim and holders. */
struct spare {
	struct spare *next;
	struct share_area *area;
};

static PER_PROCESS struct lock lock; /* guards the next three, and the areas */
static PER_PROCESS struct pool areas;
static PER_PROCESS struct share_area *newest;
static PER_PROCESS struct spare *spares;
/* Grows before and after each fork, in both processes, so it is odd during one. */
static atomic_uint fork_count;
/* The holders of these count the children that have neither ended nor run another program. */
static PER_PROCESS struct share *_Atomic children;
static struct share *parents_children; /* NULL once we have forked, and so must stay counted */
static PER_PROCESS atomic_bool has_left;
static PER_PROCESS bool has_uncounted_child;

static void leave_area(struct share_area *area)
{
	if (--area->users || self_restricted)
		return;
	munmap(area->shares, area->size);
	pool_give(&areas, area);
}

static bool open_area(void)
{
	struct share_area *area = pool_take(&areas, sizeof(*area));
	uint32_t size = newest ? CLAMP(4 * newest->users * (uint32_t)sizeof(struct share), AREA_MIN,
				       AREA_MAX)
			       : AREA_MIN;
	void *shares =
		area ? mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0)
		     : MAP_FAILED;

	if (shares == MAP_FAILED) {
		if (area)
			pool_give(&areas, area);
		return false;
	}
	if (newest)
		leave_area(newest);
	*area = (struct share_area){ shares, size, .users = 1 };
	newest = area;
	return true;
}

static struct share *take_share(struct share_area **area)
{
	struct share *share = NULL;

	lock_take(&lock);
	if (spares) {
		share = (struct share *)spares;
		*area = spares->area;
		spares = spares->next;
	} else if ((newest && newest->made < newest->size / sizeof(*share)) || open_area()) {
		share = &newest->shares[newest->made++];
		*area = newest;
		newest->users++;
	}
	lock_release(&lock);
	return share;
}

static uint64_t our_claim(void)
{
	return (uint64_t)self_id << 32 | fork_count;
}

static pid_t claimant(uint64_t claim)
{
	return (pid_t)(claim >> 32);
}

bool share_open(struct tcp *tcp)
{
	tcp->share = take_share(&tcp->share_area);
	if (!tcp->share)
		return false;
	tcp->claim = our_claim();
	tcp->forks_before = (uint32_t)tcp->claim & ~1U;
	memset(tcp->share, 0, sizeof(*tcp->share));
	atomic_init(&tcp->share->claim, tcp->claim);
	atomic_init(&tcp->share->holders, MAKER);
	tcp->flow.will = &tcp->share->will;
	return true;
}

bool share_is_shared(const struct tcp *tcp)
{
	return tcp->forks_before != fork_count || tcp->holder != HOLDER_MAKER;
}

void share_close(struct tcp *tcp)
{
	if (!tcp->share)
		return;
	lock_take(&lock);
	if (share_is_shared(tcp)) {
		leave_area(tcp->share_area);
	} else {
		struct spare spare = { spares, tcp->share_area };

		spares = memcpy(tcp->share, &spare, sizeof(spare));
	}
	lock_release(&lock);
}

void share_inherit(struct tcp *tcp, unsigned int generations, bool is_depended_on)
{
	bool is_counted = tcp->holder == HOLDER_MAKER && generations == 1;

	tcp->holder = is_counted ? HOLDER_CHILD : HOLDER_UNCOUNTED;
	/* A claim from the midst of the fork says nothing of what the parent did just after it. */
	if (is_depended_on || (tcp->claim & 1))
		tcp->claim = 0;
}

static bool is_engaged_elsewhere(const struct share *share)
{
	return (share->flags & ENGAGED) && claimant(share->claim) != self_id;
}

bool share_is_owned_elsewhere(const struct tcp *tcp)
{
	return tcp->share->claim != tcp->claim;
}

bool share_is_engaged_elsewhere(const struct tcp *tcp)
{
	return is_engaged_elsewhere(tcp->share);
}

/*
 * Whether the other end can still take what our owner has left in the lane. It too marks its socket
 * and then looks at ours, so no end relies on a resend that will not come.
 */
static bool may_leave_lane(const struct tcp *tcp, int fd)
{
	peer_mark_left(fd, true);
	peer_keep_mark(fd);
	return peer_find_mark(&tcp->flow.local, &tcp->flow.remote) == FAR_UNMARKED;
}

/* Whether we can go on without an owner that lives but does not answer. */
static bool take_hold(struct tcp *tcp, int fd)
{
	enum flow_hold loose = HOLD_LOOSE;

	if (tcp->share->will.hold != loose)
		return tcp->share->will.hold == HOLD_LOST;
	return may_leave_lane(tcp, fd) &&
	       atomic_compare_exchange_strong(&tcp->share->will.hold, &loose, HOLD_LOST);
}

/* A peer in another container cannot see our mark, so it leaves a sign once it has all bytes. */
static bool await_sign(const struct tcp *tcp, int fd, struct naps *naps)
{
	while (is_engaged_elsewhere(tcp->share) && !directory_take_sign(tcp->share->will.sign))
		if ((os_events(fd, 0) & POLLERR) || !os_nap(naps))
			return false;
	return true;
}

/* Returns false if the owner can neither return its lane nor be done without. */
static bool await_owner(struct tcp *tcp, int fd)
{
	int64_t start = clock_now();
	/* A lane over RDMA resets the connection by itself if the peer does not answer. */
	struct naps naps = { .deadline = start + LANE_PATIENCE + SECOND };

	do {
		pid_t owner = claimant(tcp->share->claim);

		if (!is_engaged_elsewhere(tcp->share))
			return true;
		if (os_process_has_ended(owner))
			return tcp->share->will.hold != HOLD_BYTES &&
			       (tcp->share->will.sign ? await_sign(tcp, fd, &naps)
						      : may_leave_lane(tcp, fd));
		flow_wake_watchers(fd);
		/* A process in a frozen cgroup does not show as stopped. */
		if ((os_process_is_stopped(owner) || clock_now() - start >= STALL_SPAN) &&
		    take_hold(tcp, fd))
			return true;
	} while (os_nap(&naps));
	return false;
}

/* The kernel's poll must show an error that the owner took from the socket, and never reported. */
static void put_error_back(struct tcp *tcp, int fd)
{
	/* A socket that was reset no longer tells its peer's address. */
	struct flow flow = { .fd = fd,
			     .local = tcp->flow.local,
			     .remote = tcp->flow.remote.sa.sa_family ? tcp->flow.remote
								     : tcp->flow.local };
	struct rest rest = { .resets = true };
	int error = tcp->share->will.error;

	/* A reset can bring about only these two. */
	if ((error != ECONNRESET && error != EPIPE) || flow_state(&flow) != TCP_CLOSE)
		return;
	rest.error = atomic_exchange(&tcp->share->will.error, 0);
	if (rest.error && !flow_put_back(&flow, &rest))
		tcp->share->will.error = rest.error;
}

/* Whether a withdrawal that these flags record is another process's, and still stands. */
static bool is_withdrawn_elsewhere(unsigned int flags)
{
	pid_t withdrawer = (pid_t)(flags >> WITHDRAWER_SHIFT);

	if ((flags & WITHDRAWN_FOR_GOOD) == WITHDRAWN_FOR_GOOD)
		return true;
	return withdrawer && withdrawer != self_id && !os_process_has_ended(withdrawer);
}

/* There is room for one process's name, so a second makes the withdrawal last for good. */
static unsigned int add_withdrawal(unsigned int flags, enum withdrawal span)
{
	if (span == WITHDRAW_FOR_NOW)
		return flags | WITHDRAWN;
	if (span == WITHDRAW_FOR_GOOD || is_withdrawn_elsewhere(flags))
		return flags | WITHDRAWN_FOR_GOOD;
	return (flags & ENGAGED) | WITHDRAWN | (unsigned int)self_id << WITHDRAWER_SHIFT;
}

bool share_renew(struct tcp *tcp)
{
	unsigned int flags = tcp->share->flags;

	if ((flags & ENGAGED) || tcp->share->waiters || share_is_owned_elsewhere(tcp) ||
	    is_withdrawn_elsewhere(flags) ||
	    !atomic_compare_exchange_strong(&tcp->share->flags, &flags, 0))
		return false;
	/* The process that kept it on TCP has ended, so the long rests have lost their cause. */
	if (flags >> WITHDRAWER_SHIFT)
		tcp->flow.setbacks = 0;
	return true;
}

/* The clock's nanoseconds tell one family from another well enough. */
uint64_t share_family(struct tcp *tcp)
{
	uint64_t none = 0;

	if (!tcp->share->family)
		atomic_compare_exchange_strong(
			&tcp->share->family, &none,
			((uint64_t)clock_now() ^ (uint64_t)self_id << 40) % FLOW_FAMILIES | 1);
	return tcp->share->family;
}

bool share_is_withdrawn_for_good(const struct tcp *tcp)
{
	return (tcp->share->flags & WITHDRAWN_FOR_GOOD) == WITHDRAWN_FOR_GOOD;
}

/* The lock stays held: in this process nothing can be done with the socket meanwhile. */
void share_withdraw(struct tcp *tcp, int fd, enum withdrawal span)
{
	struct share *share = tcp->share;
	unsigned int flags = share->flags;

	share->waiters++;
	while (!atomic_compare_exchange_weak(&share->flags, &flags, add_withdrawal(flags, span)))
		continue;
	if (is_engaged_elsewhere(share)) {
		bool is_whole;

		flow_learn_addresses(&tcp->flow);
		is_whole = await_owner(tcp, fd);
		if (atomic_fetch_and(&share->flags, ~ENGAGED) & ENGAGED) {
			share->will.left_sets = true;
			flow_carry_out_will(&share->will, fd, !is_whole);
			put_error_back(tcp, fd);
		}
	}
	share->waiters--;
	/* As on TCP, the first holder to be given an error is the only one. */
	if (share->will.error || tcp->shares_error) {
		tcp->flow.error = share->will.error;
		tcp->shares_error = tcp->flow.error;
	}
}

APART bool share_claim(struct tcp *tcp)
{
	uint64_t known = tcp->claim;
	uint64_t ours = our_claim();

	if (tcp->sock.state < STATE_PLAIN)
		return true;
	if (known != ours && !atomic_compare_exchange_strong(&tcp->share->claim, &known, ours))
		return false;
	/* Another holder may have changed the flag or the options. */
	if (tcp->claim != ours) {
		tcp->sock.nonblock = os_fcntl(tcp->flow.fd, F_GETFL, 0) & O_NONBLOCK;
		tcp->options_known = false;
	}
	tcp->claim = ours;
	return !share_is_withdrawn(tcp);
}

bool share_has_forked_since_claim(const struct tcp *tcp)
{
	return tcp->claim != our_claim();
}

bool share_is_withdrawn(const struct tcp *tcp)
{
	return atomic_load(&tcp->share->flags) & WITHDRAWN;
}

bool share_engage(struct tcp *tcp)
{
	unsigned int none = 0;

	if (!share_claim(tcp))
		return false;
	tcp->share->will.sign = 0;
	tcp->share->will.hold = tcp->lane->is_local ? HOLD_STEP : HOLD_BYTES;
	return atomic_compare_exchange_strong(&tcp->share->flags, &none, ENGAGED);
}

void share_disengage(struct tcp *tcp)
{
	tcp->share->will.error = tcp->flow.error;
	tcp->shares_error = tcp->flow.error;
	atomic_fetch_and(&tcp->share->flags, ~ENGAGED);
}

static int64_t forks_since_made(const struct tcp *tcp)
{
	return (fork_count - tcp->forks_before + 1) / 2;
}

/* A child that has forked in its turn stands for its own children, and so is never taken off. */
static bool counts_as_child(const struct tcp *tcp)
{
	return tcp->holder == HOLDER_CHILD && parents_children;
}

bool share_has_other_holders(const struct tcp *tcp)
{
	int64_t holders = tcp->share->holders;

	if (tcp->flow.is_lent)
		return true;
	if (tcp->holder != HOLDER_MAKER)
		return !counts_as_child(tcp) || holders > !tcp->released;
	if (!share_is_shared(tcp) || (children && !children->holders))
		return false;
	return tcp->released ? holders > 0 : holders - MAKER + forks_since_made(tcp) > 0;
}

void share_release(struct tcp *tcp)
{
	if (!tcp->released && tcp->holder == HOLDER_MAKER)
		tcp->share->holders += forks_since_made(tcp) - MAKER;
	else if (!tcp->released && counts_as_child(tcp))
		tcp->share->holders--;
	tcp->released = true;
}

void share_note_leaving(bool leaving)
{
	if (parents_children && atomic_exchange(&has_left, leaving) != leaving)
		parents_children->holders += leaving ? -1 : 1;
}

void tcp_note_exit(void)
{
	share_note_leaving(true);
}

void tcp_before_fork(bool may_map)
{
	struct share_area *area;

	share_note_leaving(false);
	parents_children = NULL;
	/* A child that could not be counted must be taken to live on. */
	if (!children && may_map && atomic_load(&table_end)) {
		struct share *counter = take_share(&area);

		if (counter)
			counter->holders = has_uncounted_child;
		children = counter;
	}
	if (children)
		children->holders++;
	has_uncounted_child |= !children && atomic_load(&table_end);
	fork_count++;
}

void tcp_after_fork(void)
{
	fork_count++;
}

void tcp_note_clone(void)
{
	fork_count += 2;
}

void tcp_adopt_parent(void)
{
	parents_children = children;
}
