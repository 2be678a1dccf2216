/*
 * The shared memory and its data path. One end's send ring is the other's receive ring, so a write
 * only adds a message to the queue. The peer can change any of it at any time: each word is read
 * once, and no address or size is ever taken from it unchecked.
 */
#include "core/guard.h"
#include "core/os.h"
#include "shm/shm.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>

/* Two lines, since processors fetch them in pairs. */
#define APART_BYTES 128
#define PAGE 4096
#define QUEUE (2UL * SHM_CREDITS)
#define TABLE_SIZE 128U
/* A large send shows this much at a time, so that the peer copies while we do. */
#define BURST KIB(32)

#define SIZE_SHIFT 32
#define SIZE_MASK 0xffffffU
#define LAP_SHIFT 56

enum {
	KEY_RING = 1,
	KEY_TABLE,
};

enum {
	WANTS_BELL = 1,
	HALTED = 2,
};

/* What one end receives. */
struct shm_half {
	_Alignas(PAGE)
		atomic_uint flags; /* the receiver sets these, and the sender clears WANTS_BELL */
	atomic_int cpu;		   /* on which the receiver last sent */
	_Alignas(APART_BYTES) uint8_t table[TABLE_SIZE];
	_Alignas(APART_BYTES) _Atomic uint64_t queue[QUEUE];
	_Alignas(PAGE) uint8_t ring[SHM_RING];
};

/* The listening end's, then the dialling end's. */
struct shm_area {
	struct shm_half halves[2];
};

_Static_assert(SHM_RING <= SIZE_MASK, "a message can cover the ring");
_Static_assert(offsetof(struct shm_half, queue) == 256 && offsetof(struct shm_half, ring) == 20480,
	       "the layout is as docs/protocol.md says");

static struct shm *shm_of(struct link *link)
{
	return container_of(link, struct shm, link);
}

static uint8_t lap_of(uint64_t position)
{
	return (uint8_t)(position / QUEUE + 1);
}

COLD static void ring_bell(struct shm *shm)
{
	if (atomic_fetch_and(&shm->theirs->flags, ~(unsigned int)WANTS_BELL) & WANTS_BELL)
		os_call(sendto, shm->link.fd, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
}

static void tell_cpu(struct shm *shm)
{
	int cpu = sched_getcpu();

	if (cpu != shm->cpu)
		atomic_store_explicit(&shm->ours->cpu, cpu, memory_order_relaxed);
	shm->cpu = cpu;
	guard.shares_cpu = cpu == atomic_load_explicit(&shm->theirs->cpu, memory_order_relaxed);
}

static int post(struct link *link, const struct link_write *writes, unsigned int count)
{
	struct shm *shm = shm_of(link);
	unsigned int flags;

	for (const struct link_write *write = writes; write < writes + count; write++) {
		uint64_t size = write->from.size[0] + write->from.size[1];

		if (write->flags & LINK_COPY) {
			if (write->key != KEY_TABLE || write->addr > TABLE_SIZE - size)
				return -EINVAL;
			memcpy(shm->theirs->table + write->addr, write->from.start[0], size);
		}
		if (!(write->flags & LINK_WORD))
			continue;
		atomic_store_explicit(&shm->theirs->queue[shm->sent % QUEUE],
				      (uint64_t)lap_of(shm->sent) << LAP_SHIFT |
					      size << SIZE_SHIFT | write->word,
				      memory_order_release);
		shm->sent++;
	}
	tell_cpu(shm);
	/* Either we see the peer's flag, or it sees our messages after setting it. */
	atomic_thread_fence(memory_order_seq_cst);
	flags = atomic_load_explicit(&shm->theirs->flags, memory_order_relaxed);
	if (flags & WANTS_BELL)
		ring_bell(shm);
	if (flags & HALTED)
		link->in_flight = 1;
	else
		link->delivered = writes[count - 1].mark;
	return 0;
}

static unsigned int take_messages(struct shm *shm, struct link_message *messages)
{
	unsigned int count = 0;

	for (; count < LINK_POLL_BATCH; count++, shm->taken++) {
		uint64_t entry = atomic_load_explicit(&shm->ours->queue[shm->taken % QUEUE],
						      memory_order_acquire);
		uint8_t behind = (uint8_t)(lap_of(shm->taken) - (entry >> LAP_SHIFT));

		if (behind) {
			shm->link.failed |= behind != 1;
			break;
		}
		messages[count] =
			(struct link_message){ (uint32_t)entry, (entry >> SIZE_SHIFT) & SIZE_MASK };
	}
	return count;
}

static int poll_link(struct link *link, struct link_message *messages, unsigned int *count)
{
	struct shm *shm = shm_of(link);
	/* Read first, so that all that came before the end is taken. */
	bool ended = shm->hung_up ||
		     (atomic_load_explicit(&shm->theirs->flags, memory_order_acquire) & HALTED);

	*count = take_messages(shm, messages);
	link->failed |= ended && *count < LINK_POLL_BATCH;
	return *count ? (int)*count : link->failed;
}

static bool arm(struct link *link)
{
	struct shm *shm = shm_of(link);

	if (shm->armed)
		return true;
	shm->armed = true;
	atomic_fetch_or(&shm->ours->flags, WANTS_BELL);
	atomic_thread_fence(memory_order_seq_cst);
	return false;
}

static bool wake(struct link *link)
{
	struct shm *shm = shm_of(link);
	int rc = shm_take_rings(link->fd);

	if (rc == -EAGAIN)
		return false;
	shm->hung_up |= rc <= 0;
	shm->armed = false;
	return true;
}

/* A lane places no bytes directly. */
static const struct link_ops ops = {
	.post = post,
	.poll = poll_link,
	.arm = arm,
	.wake = wake,
};

int shm_create(void)
{
	int memory =
		os_private_add(os_call(memfd_create, "sidelane", MFD_CLOEXEC | MFD_ALLOW_SEALING));
	int rc = memory < 0 ? memory : os_call(ftruncate, memory, sizeof(struct shm_area));

	if (!rc)
		rc = os_fcntl(memory, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL);
	if (!rc)
		return memory;
	os_private_close(memory);
	return rc;
}

/* Memory that could shrink, or that needs huge pages, could fault under us. */
static bool is_safe(int memory, struct stat *status)
{
	int seals = os_fcntl(memory, F_GET_SEALS, 0);
	struct statfs system;

	return seals >= 0 && (seals & F_SEAL_SHRINK) && !fstat(memory, status) &&
	       status->st_size == sizeof(struct shm_area) && !fstatfs(memory, &system) &&
	       system.f_type == TMPFS_MAGIC;
}

int shm_open_link(struct shm *shm, int memory, int socket, bool dialler)
{
	struct shm_area *area;
	struct stat status;

	if (!is_safe(memory, &status))
		return -EPROTO;
	area = mmap(NULL, sizeof(*area), PROT_READ | PROT_WRITE, MAP_SHARED, memory, 0);
	if (area == MAP_FAILED)
		return last_error();
	madvise(area, sizeof(*area), MADV_DONTFORK);
	*shm = (struct shm){ .area = area,
			     .ours = &area->halves[dialler],
			     .theirs = &area->halves[!dialler],
			     .cpu = -1 };
	memcpy(shm->name, (uint64_t[]){ status.st_dev, status.st_ino }, sizeof(shm->name));
	shm->link = (struct link){
		.ops = &ops,
		.tx = { shm->theirs->ring, SHM_RING },
		.rx = { shm->ours->ring, SHM_RING },
		.rx_region = { 0, KEY_RING, SHM_RING },
		.table = shm->ours->table,
		.table_region = { 0, KEY_TABLE, TABLE_SIZE },
		.depth = LINK_BATCH + 1,
		.burst = BURST,
		.fd = socket,
	};
	return 0;
}

void shm_trim(struct shm *shm, uint32_t position, uint32_t size)
{
	struct ring_span span = ring_span(&shm->link.tx, position, size);
	uintptr_t page = (uintptr_t)getpagesize();

	for (int i = 0; i < 2; i++) {
		uintptr_t start = roundup((uintptr_t)span.start[i], page);
		uintptr_t end = ((uintptr_t)span.start[i] + span.size[i]) / page * page;

		if (start < end)
			madvise((void *)start, end - start, MADV_REMOVE);
	}
}

void shm_halt(struct shm *shm)
{
	atomic_fetch_or(&shm->ours->flags, HALTED);
	atomic_thread_fence(memory_order_seq_cst);
	os_call(shutdown, shm->link.fd, SHUT_WR);
}

void shm_close(struct shm *shm)
{
	if (!shm->area)
		return;
	munmap(shm->area, sizeof(*shm->area));
	shm_close_socket(shm->link.fd);
	shm->area = NULL;
}
