/*
 * A word in shared memory for each TCP socket that a fork has put in several processes. The first
 * to use the socket owns it and may move it. A second withdraws it, and waits for the owner's lane
 * to return. A process that leaves it alone costs it nothing.
 */
#include "core/os.h"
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
	struct share *next; /* the first that is unused */
};

static unsigned int mine(void)
{
	return (unsigned int)self_id << OWNER_SHIFT;
}

static struct share_area *open_area(size_t count)
{
	size_t page = (size_t)getpagesize();
	size_t size = page + count * sizeof(struct share);
	struct share_area *area = os_map(size);

	if (!area)
		return NULL;
	area->next = mmap((char *)area + page, size - page, PROT_READ | PROT_WRITE,
			  MAP_SHARED | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
	if (area->next == MAP_FAILED) {
		munmap(area, size);
		return NULL;
	}
	area->users = 1;
	area->size = size;
	return area;
}

void share_leave_area(struct share_area *area)
{
	if (area && atomic_fetch_sub(&area->users, 1) == 1 && !self_restricted)
		munmap(area, area->size);
}

bool share_add_holder(struct tcp *tcp, struct share_area **area)
{
	unsigned int word = mine();

	if (!tcp->share) {
		if (!*area && !(*area = open_area(sock_count)))
			return false;
		/* A socket that another thread has made since the count may find no room. */
		if ((char *)((*area)->next + 1) > (char *)*area + (*area)->size)
			return false;
		tcp->share = (*area)->next++;
		*tcp->share = (struct share){ word | (tcp_is_engaged(tcp) ? ENGAGED : 0), 1 };
		tcp->share_area = *area;
		(*area)->users++;
	}
	tcp->share->holders++;
	/* If nothing here depends on the socket yet, either process may go on with it. */
	if (!tcp->lane && !tcp->sock.calls && LIST_EMPTY(&tcp->sock.watchers))
		atomic_compare_exchange_strong(&tcp->share->word, &word, 0);
	return true;
}

static bool is_engaged_elsewhere(unsigned int word)
{
	return (word & ENGAGED) && word >> OWNER_SHIFT != (unsigned int)self_id;
}

bool share_is_owned_elsewhere(const struct tcp *tcp)
{
	unsigned int owner = tcp->share ? atomic_load(&tcp->share->word) >> OWNER_SHIFT : 0;

	return owner && owner != (unsigned int)self_id;
}

bool share_is_engaged_elsewhere(const struct tcp *tcp)
{
	return tcp->share && is_engaged_elsewhere(atomic_load(&tcp->share->word));
}

/* The lock stays held: in this process nothing can be done with the socket meanwhile. */
void share_withdraw(struct tcp *tcp, int fd)
{
	struct share *share = tcp->share;
	unsigned int word = share ? atomic_fetch_or(&share->word, WITHDRAWN) : 0;
	struct naps naps = { 0 };

	if (!is_engaged_elsewhere(word))
		return;
	/* The owner resets it by itself if the peer does not answer. */
	naps.deadline = clock_now() + LANE_PATIENCE + SECOND;
	while ((word & ENGAGED) && os_call(kill, word >> OWNER_SHIFT, 0) != -ESRCH) {
		flow_wake_watchers(fd);
		if (!os_nap(&naps))
			break;
		word = atomic_load(&share->word);
	}
	/* An owner that has not finished by now took bytes with it. */
	if (atomic_fetch_and(&share->word, ~ENGAGED) & ENGAGED)
		flow_reset(fd);
}

APART bool share_claim(struct tcp *tcp)
{
	unsigned int word = atomic_load(&tcp->share->word);

	if ((word & ~ENGAGED) == mine() || tcp->sock.state < STATE_PLAIN)
		return true;
	/* An inherited epoll registration would go on watching the kernel's socket. */
	if (word || tcp->sock.was_watched ||
	    !atomic_compare_exchange_strong(&tcp->share->word, &word, mine()))
		return false;
	/* Another holder may have changed the flag or the options. */
	tcp->sock.nonblock = os_fcntl(tcp->flow.fd, F_GETFL, 0) & O_NONBLOCK;
	tcp->options_known = false;
	return true;
}

bool share_is_withdrawn(const struct tcp *tcp)
{
	return tcp->share && (atomic_load(&tcp->share->word) & WITHDRAWN);
}

bool share_engage(struct tcp *tcp)
{
	unsigned int word = mine();

	return !tcp->share ||
	       atomic_compare_exchange_strong(&tcp->share->word, &word, word | ENGAGED);
}

void share_disengage(struct tcp *tcp)
{
	if (tcp->share)
		atomic_fetch_and(&tcp->share->word, ~ENGAGED);
}

bool share_has_other_holders(const struct tcp *tcp)
{
	return tcp->share && atomic_load(&tcp->share->holders) > !tcp->released;
}

void share_release(struct tcp *tcp)
{
	if (tcp->share && !tcp->released)
		atomic_fetch_sub(&tcp->share->holders, 1);
	tcp->released = true;
}
