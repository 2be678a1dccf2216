/* Allocates and registers memory, keeping count against the lock limit. */
#include "rdma/pinned.h"

#include "core/os.h"
#include "core/ring.h"

#include <linux/capability.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/resource.h>

#define RING_WHEN_BUSY KIB(64)

static PER_PROCESS atomic_size_t in_use;

static bool exempt_from_limit(void)
{
	struct __user_cap_header_struct header = { .version = _LINUX_CAPABILITY_VERSION_3 };
	struct __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3] = { 0 };

	return !os_call(capget, &header, sets) &&
	       (sets[CAP_TO_INDEX(CAP_IPC_LOCK)].effective & CAP_TO_MASK(CAP_IPC_LOCK));
}

/* Read each time, since a program may change its limit or drop its privileges. */
static uint64_t budget(void)
{
	uint64_t most = (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)getpagesize() / 4;
	struct rlimit limit;

	if (exempt_from_limit() || getrlimit(RLIMIT_MEMLOCK, &limit))
		return most;
	return MIN(limit.rlim_cur, most);
}

uint32_t pinned_ring_allowance(void)
{
	uint64_t total = budget();
	uint64_t used = atomic_load(&in_use);
	uint32_t share = round_down_pow2((uint32_t)CLAMP(total / 8, RING_MIN, RING_MAX));

	if (used < total / 4)
		return share;
	return used < total / 2 ? MIN(share, RING_WHEN_BUSY) : RING_MIN;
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
	atomic_fetch_add(&in_use, size);
	return REASON_NONE;
}

void pinned_close(struct pinned *pinned)
{
	if (!pinned->mr)
		return;
	ibv_dereg_mr(pinned->mr);
	munmap(pinned->base, pinned->size);
	atomic_fetch_sub(&in_use, pinned->size);
	pinned->mr = NULL;
}
