/*
 * A word in shared memory for each TCP socket that a fork has put in several processes. The first
 * to use the socket owns it and may move it. A second withdraws it, and waits for the owner's lane
 * to return. A process that leaves it alone costs it nothing.
 */
#include "core/os.h"
#include "fd/calls.h"
#include "tcp/tcp.h"

#include <fcntl.h>
#include <sys/mman.h>

#define WITHDRAWN 1U
#define ENGAGED 2U
#define OWNER_SHIFT 2

struct share {
	atomic_uint word;   /* the owner's pid or 0, and the two flags */
	atomic_int holders; /* too high, if one was killed or has run another program */
};

/* One private page, followed by the shares that one fork needed. */
struct share_area {
	atomic_uint users; /* in this process */
	size_t size;
};

static unsigned int mine(void)
{
	return (unsigned int)self_id << OWNER_SHIFT;
}

static struct share_area *open_area(size_t count, struct share **shares)
{
	size_t page = (size_t)getpagesize();
	size_t size = page + count * sizeof(**shares);
	struct share_area *area = os_map(size);

	if (!area)
		return NULL;
	*shares = mmap((char *)area + page, size - page, PROT_READ | PROT_WRITE,
		       MAP_SHARED | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
	if (*shares == MAP_FAILED) {
		munmap(area, size);
		return NULL;
	}
	area->users = 1;
	area->size = size;
	return area;
}

static void leave_area(struct share_area *area)
{
	if (area && atomic_fetch_sub(&area->users, 1) == 1 && !self_restricted)
		munmap(area, area->size);
}

static bool can_move(const struct sock *sock)
{
	return sock->kind == &kind_tcp && sock->handles &&
	       (!sock->tcp.flow.for_good || sock->tcp.engaged);
}

static void add_holder(struct sock *sock)
{
	struct tcp *tcp = &sock->tcp;
	unsigned int word = mine();

	atomic_fetch_add(&tcp->share->holders, 1);
	/* If nothing here depends on it yet, either process may be the one to go on with it. */
	if (!tcp->lane && !tcp->calls && LIST_EMPTY(&sock->watchers))
		atomic_compare_exchange_strong(&tcp->share->word, &word, 0);
}

void share_before_fork(void)
{
	struct sock *first = sock_first_made();
	struct share_area *area = NULL;
	struct share *next = NULL;
	size_t count = 0;

	if (self_restricted)
		return;
	for (struct sock *sock = first; sock; sock = sock->next_made)
		count++;
	for (struct sock *sock = first; sock; sock = sock->next_made) {
		sock_lock(sock);
		if (can_move(sock) && !sock->tcp.share &&
		    (area || (area = open_area(count, &next)))) {
			*next = (struct share){ mine() | (sock->tcp.engaged ? ENGAGED : 0), 1 };
			sock->tcp.share = next++;
			sock->tcp.share_area = area;
			atomic_fetch_add(&area->users, 1);
		}
		if (sock->kind == &kind_tcp && sock->handles && sock->tcp.share) {
			add_holder(sock);
		} else if (can_move(sock)) {
			handover_now(sock, sock->tcp.flow.fd, REASON_RESOURCES);
		}
		sock_unlock(sock);
	}
	leave_area(area);
}

static bool is_engaged_elsewhere(unsigned int word)
{
	return (word & ENGAGED) && word >> OWNER_SHIFT != (unsigned int)self_id;
}

bool share_is_owned_elsewhere(const struct sock *sock)
{
	unsigned int owner =
		sock->tcp.share ? atomic_load(&sock->tcp.share->word) >> OWNER_SHIFT : 0;

	return owner && owner != (unsigned int)self_id;
}

bool share_is_engaged_elsewhere(const struct sock *sock)
{
	return sock->tcp.share && is_engaged_elsewhere(atomic_load(&sock->tcp.share->word));
}

/* The lock stays held: in this process nothing can be done with the socket meanwhile. */
void share_withdraw(struct sock *sock, int fd)
{
	struct share *share = sock->tcp.share;
	unsigned int word = share ? atomic_fetch_or(&share->word, WITHDRAWN) : 0;
	struct naps naps = { 0 };

	if (!is_engaged_elsewhere(word))
		return;
	/* The owner resets it by itself if the peer does not answer. */
	naps.deadline = clock_now() + LANE_PATIENCE + SECOND;
	while ((word & ENGAGED) && os_call(kill, word >> OWNER_SHIFT, 0) != -ESRCH) {
		flow_nudge(fd);
		if (!os_nap(&naps))
			break;
		word = atomic_load(&share->word);
	}
	/* An owner that has not finished by now took bytes with it. */
	if (atomic_fetch_and(&share->word, ~ENGAGED) & ENGAGED)
		flow_reset(fd);
}

APART void share_claim(struct sock *sock)
{
	struct tcp *tcp = &sock->tcp;
	unsigned int word = atomic_load(&tcp->share->word);

	if ((word & ~ENGAGED) == mine() || atomic_load(&sock->in_kernel))
		return;
	/* A registration that we cannot see would go on watching the kernel's socket. */
	if (word || tcp->was_watched ||
	    !atomic_compare_exchange_strong(&tcp->share->word, &word, mine())) {
		handover_begin(sock, tcp->flow.fd, REASON_FORK);
		return;
	}
	/* Another holder may have changed them. */
	sock->nonblock = os_fcntl(tcp->flow.fd, F_GETFL, 0) & O_NONBLOCK;
	tcp->options_known = false;
}

/* For a wait on an inherited epoll set, which may hold any of them. */
void share_claim_watched(void)
{
	for (struct sock *sock = sock_first_made(); sock; sock = sock->next_made) {
		if (sock->is_set)
			continue;
		sock_lock(sock);
		if (sock->kind == &kind_tcp && sock->tcp.share && sock->tcp.was_watched)
			share_claim(sock);
		sock_unlock(sock);
	}
}

bool share_is_withdrawn(const struct sock *sock)
{
	return sock->tcp.share && (atomic_load(&sock->tcp.share->word) & WITHDRAWN);
}

bool share_engage(struct sock *sock)
{
	unsigned int word = mine();

	return !sock->tcp.share ||
	       atomic_compare_exchange_strong(&sock->tcp.share->word, &word, word | ENGAGED);
}

void share_disengage(struct sock *sock)
{
	if (sock->tcp.share)
		atomic_fetch_and(&sock->tcp.share->word, ~ENGAGED);
}

bool share_has_other_holders(const struct sock *sock)
{
	return sock->tcp.share && atomic_load(&sock->tcp.share->holders) > !sock->tcp.released;
}

void share_release(struct sock *sock)
{
	if (sock->tcp.share && !sock->tcp.released)
		atomic_fetch_sub(&sock->tcp.share->holders, 1);
	sock->tcp.released = true;
}

void share_forget(struct sock *sock)
{
	leave_area(sock->tcp.share_area);
}
