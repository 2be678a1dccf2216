/* Allocates and registers memory, keeping count against the lock limit. */
#include "rdma/pinned.h"

#include "core/opening.h"
#include "core/os.h"
#include "core/ring.h"
#include "rdma/siw.h"

#include <fcntl.h>
#include <linux/capability.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>

#define RING_WHEN_BUSY KIB(64)
/* No driver that we know of pins more than this for a queue of the default size. */
#define QUEUE_PINS_MAX KIB(256)
#define STATUS_SIZE 4096

struct budget {
	uint64_t total;
	uint64_t used;
	bool is_limit; /* the kernel enforces total */
};

static PER_PROCESS atomic_size_t in_use;

static bool exempt_from_limit(void)
{
	struct __user_cap_header_struct header = { .version = _LINUX_CAPABILITY_VERSION_3 };
	struct __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3] = { 0 };

	return !siw_is_in_use() && !os_call(capget, &header, sets) &&
	       (sets[CAP_TO_INDEX(CAP_IPC_LOCK)].effective & CAP_TO_MASK(CAP_IPC_LOCK));
}

/* VmPin, which includes a driver's pinned queues and the program's own registrations. */
static uint64_t pinned_by_kernels_count(void)
{
	static const char label[] = "\nVmPin:";
	char status[STATUS_SIZE];
	const char *field;

	opening_read_text("/proc/thread-self/status", status, sizeof(status));
	field = strstr(status, label);
	return field ? strtoull(field + strlen(label), NULL, 10) * KIB(1) : 0;
}

/* Read each time, since a program may change its limit or drop its privileges. */
static struct budget read_budget(void)
{
	uint64_t most = (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)getpagesize() / 4;
	uint64_t ours = atomic_load(&in_use);
	struct rlimit limit;
	uint64_t all;

	if (exempt_from_limit() || getrlimit(RLIMIT_MEMLOCK, &limit) || limit.rlim_cur > most)
		return (struct budget){ most, ours, false };
	all = pinned_by_kernels_count();
	return (struct budget){ limit.rlim_cur, MAX(ours, all), true };
}

static uint32_t largest_ring(struct budget budget)
{
	return round_down_pow2((uint32_t)CLAMP(budget.total / 8, RING_MIN, RING_MAX));
}

uint32_t pinned_ring_allowance(void)
{
	struct budget budget = read_budget();

	if (budget.used < budget.total / 4)
		return largest_ring(budget);
	return budget.used < budget.total / 2 ? MIN(largest_ring(budget), RING_WHEN_BUSY)
					      : RING_MIN;
}

/* Half of the budget is kept for the first rings of other connections. */
uint32_t pinned_growth_allowance(void)
{
	struct budget budget = read_budget();

	if (budget.used >= budget.total / 2)
		return 0;
	return round_down_pow2((uint32_t)MIN(budget.total / 2 - budget.used, largest_ring(budget)));
}

enum reason pinned_explain_failure(void)
{
	bool may_be_limit = errno == ENOMEM || errno == EPERM;
	struct budget budget = read_budget();

	return may_be_limit && budget.is_limit && budget.used + QUEUE_PINS_MAX > budget.total
		       ? REASON_LOCK_LIMIT
		       : REASON_RESOURCES;
}

static size_t whole_pages(size_t size)
{
	return roundup(size, (size_t)getpagesize());
}

enum reason pinned_open(struct pinned *pinned, struct ibv_pd *pd, size_t size, unsigned int access)
{
	void *base = mmap(NULL, size, PROT_READ | PROT_WRITE,
			  MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
	struct ibv_mr *mr;

	if (base == MAP_FAILED)
		return REASON_RESOURCES;
	/* fork would otherwise copy every pinned page for a child that cannot use it. */
	madvise(base, size, MADV_DONTFORK);
	mr = ibv_reg_mr(pd, base, size, access);
	if (!mr) {
		bool over_limit = errno == ENOMEM || errno == EPERM;

		munmap(base, size);
		return over_limit ? REASON_LOCK_LIMIT : REASON_RESOURCES;
	}
	*pinned = (struct pinned){ .base = base, .size = size, .mr = mr };
	atomic_fetch_add(&in_use, whole_pages(size));
	return REASON_NONE;
}

void pinned_close(struct pinned *pinned)
{
	if (!pinned->mr)
		return;
	ibv_dereg_mr(pinned->mr);
	munmap(pinned->base, pinned->size);
	atomic_fetch_sub(&in_use, whole_pages(pinned->size));
	pinned->mr = NULL;
}
