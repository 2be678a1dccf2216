/* Makes the board, and hands out its entries. */
#include "core/board.h"

#include "core/os.h"
#include "core/self.h"

#include <fcntl.h>
#include <pthread.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>

#define ENTRIES_MIN 4096U
#define GROWTH KIB(64)

_Static_assert(sizeof(struct board_entry) == 96 && sizeof(struct board) == 1576,
	       "other releases read this layout");

struct board *_Atomic board;

static PER_PROCESS pthread_mutex_t lock; /* guards these, and taking an entry */
static int board_fd = -1;
static bool forgone;
static uint32_t capacity;
static PER_PROCESS uint32_t used;
static PER_PROCESS size_t usable;	/* bytes */
static PER_PROCESS uint32_t first_free; /* one more than its index */

static size_t board_size(void)
{
	return sizeof(struct board) + capacity * sizeof(struct board_entry);
}

/* Growing a file past its limit would raise SIGXFSZ. */
static void choose_capacity(void)
{
	struct rlimit limit = { 0, 0 };

	getrlimit(RLIMIT_FSIZE, &limit);
	capacity = CLAMP((uint32_t)getdtablesize(), ENTRIES_MIN, BOARD_ENTRIES_MAX);
	while (capacity && board_size() > limit.rlim_cur)
		capacity /= 2;
}

/*
 * The rest has no access, or mlockall would fill it in. Pages are had now, since a store could
 * only answer a lack of them with SIGBUS.
 */
static bool make_usable(struct board *mapped, size_t size)
{
	size_t more = MIN(GROWTH, board_size() - usable);
	char *start = (char *)mapped + usable;

	if (size <= usable)
		return true;
	if (mprotect(start, more, PROT_READ | PROT_WRITE))
		return false;
	/* Kernels before 5.14 do not know this advice. */
	if (madvise(start, more, MADV_POPULATE_WRITE) && errno != EINVAL)
		return false;
	usable += more;
	return true;
}

static bool open_board(void)
{
	struct board *made = MAP_FAILED;
	int fd;

	choose_capacity();
	fd = capacity ? os_call(memfd_create, BOARD_NAME, MFD_CLOEXEC | MFD_ALLOW_SEALING) : -1;
	if (fd < 0)
		return false;
	fd = os_private_add(fd);
	/* Shrinking would make our next store fault. Sealing also shows that the fd is ours. */
	if (!os_fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK) && !os_call(ftruncate, fd, board_size()))
		made = mmap(NULL, board_size(), PROT_NONE, MAP_SHARED, fd, 0);
	if (made == MAP_FAILED || !make_usable(made, sizeof(*made))) {
		if (made != MAP_FAILED)
			munmap(made, board_size());
		os_private_close(fd);
		return false;
	}
	/* A core dump would fill in every page. */
	madvise(made, board_size(), MADV_DONTDUMP);
	made->header_size = sizeof(struct board);
	made->entry_size = sizeof(struct board_entry);
	made->magic = BOARD_MAGIC;
	board_fd = fd;
	board = made;
	return true;
}

static struct board_entry *take_free(void)
{
	struct board_entry *entry;

	if (!board && (forgone || !open_board()))
		return NULL;
	/* Our user can write to the board, so no index from it is trusted. */
	if (first_free && first_free <= used) {
		entry = &board->entries[first_free - 1];
		first_free = entry->next_free;
		return entry;
	}
	if (used == capacity || !make_usable(board, sizeof(*board) + (used + 1) * sizeof(*entry)))
		return NULL;
	board->entry_count = ++used;
	return &board->entries[used - 1];
}

static struct board_end end_of(const union addr *addr)
{
	return (struct board_end){ .ip = addr_ip6(addr), .port = addr_port(addr) };
}

struct board_entry *board_take(uint64_t inode, const union addr *local, const union addr *peer)
{
	int saved_errno = errno;
	struct board_entry *entry;

	pthread_mutex_lock(&lock);
	entry = take_free();
	pthread_mutex_unlock(&lock);
	errno = saved_errno;
	if (!entry)
		return NULL;
	entry->local = end_of(local);
	entry->peer = end_of(peer);
	entry->inode = inode;
	return entry;
}

void board_release(struct board_entry **entry)
{
	struct board_entry *freed = *entry;

	if (!freed)
		return;
	*entry = NULL;
	pthread_mutex_lock(&lock);
	board->closings++;
	for (size_t way = 0; way < ARRAY_SIZE(freed->bytes); way++)
		board->closed_bytes[way] += freed->bytes[way];
	memset(freed, 0, sizeof(*freed));
	board->closings++;
	freed->next_free = first_free;
	first_free = (uint32_t)(freed - board->entries) + 1;
	pthread_mutex_unlock(&lock);
}

void board_vacate(int fd)
{
	pthread_mutex_lock(&lock);
	if (fd == board_fd)
		board_fd = os_private_renumber(fd);
	pthread_mutex_unlock(&lock);
}

/* The mark needs no fd to be kept, and no system call that a filter is likely to forbid. */
void board_forgo(enum board_mark why)
{
	int fd = os_call(openat, AT_FDCWD, "/dev/zero", O_RDONLY | O_CLOEXEC);

	forgone = true;
	if (fd < 0)
		return;
	os_call(mmap, NULL, 1, PROT_NONE, MAP_PRIVATE, fd, why);
	os_close(fd);
}

void board_unmap_parents(void)
{
	if (board && !self_restricted)
		munmap(board, board_size());
	board = NULL;
	board_fd = -1;
}
