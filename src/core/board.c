/* Makes the board, and hands out its entries. */
#include "core/board.h"

#include "core/budget.h"
#include "core/opening.h"
#include "core/os.h"
#include "core/self.h"

#include <fcntl.h>
#include <pthread.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>

/*
 * The file has its full size from the start, which costs nothing while it is sparse. It is mapped
 * in parts as entries are needed. The first part has the header too, and each later one doubles
 * the number of entries.
 */
#define FIRST_ENTRIES 128U
#define PARTS_MAX 11U

_Static_assert(offsetof(struct board_entry, detail) == 96 && offsetof(struct board, memory) == 1576,
	       "other releases read this layout");
_Static_assert(REASON_COUNT <= BOARD_TOTALS, "each reason has a total on the board");
_Static_assert(FIRST_ENTRIES << (PARTS_MAX - 1) == BOARD_ENTRIES_MAX, "the parts cover the board");

struct part {
	char *start;
	size_t offset; /* in the file */
	size_t size;
};

struct board *_Atomic board;
atomic_bool board_is_forgone;
PER_PROCESS atomic_bool board_lacks_room;

static PER_PROCESS pthread_mutex_t lock; /* guards these, and taking an entry */
static atomic_int board_fd = -1;
static uint32_t capacity;
static struct part parts[PARTS_MAX];
static unsigned int part_count;
static PER_PROCESS uint32_t used;
static PER_PROCESS size_t populated;	/* bytes of the file */
static PER_PROCESS uint32_t first_free; /* one more than its index */

static size_t offset_of_entry(uint32_t index)
{
	return sizeof(struct board) + index * sizeof(struct board_entry);
}

static uint32_t first_entry_of_part(unsigned int part)
{
	return part ? FIRST_ENTRIES << (part - 1) : 0;
}

static struct board_entry *entry_at(uint32_t index)
{
	unsigned int part = 0;

	while (index >= first_entry_of_part(part + 1))
		part++;
	return (struct board_entry *)(parts[part].start + offset_of_entry(index) -
				      parts[part].offset);
}

static uint32_t index_of(const struct board_entry *entry)
{
	const struct part *part = parts;
	size_t within;

	while ((within = (uintptr_t)entry - (uintptr_t)part->start) >= part->size)
		part++;
	return (uint32_t)((part->offset + within - sizeof(struct board)) / sizeof(*entry));
}

/* Growing a file past its limit would raise SIGXFSZ. */
static uint32_t largest_capacity(void)
{
	struct rlimit limit = { 0, 0 };
	uint32_t entries = BOARD_ENTRIES_MAX;

	getrlimit(RLIMIT_FSIZE, &limit);
	while (entries && offset_of_entry(entries) > limit.rlim_cur)
		entries /= 2;
	return entries;
}

/* Returns a private fd, or -1. */
static int open_file(void)
{
	int fd = OPEN_PRIVATE(os_call(memfd_create, BOARD_NAME, MFD_CLOEXEC | MFD_ALLOW_SEALING));

	/* Shrinking would make our next store fault. Sealing also shows that the fd is ours. */
	if (fd >= 0 && !os_fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK) &&
	    !os_call(ftruncate, fd, offset_of_entry(capacity)))
		return fd;
	os_private_close(fd);
	return -1;
}

/* A part that has a start already is replaced in place. */
static bool map_part(struct part *part)
{
	char *start =
		mmap(part->start, part->size, PROT_READ | PROT_WRITE,
		     MAP_SHARED | (part->start ? MAP_FIXED : 0), board_fd, (off_t)part->offset);

	if (start == MAP_FAILED)
		return false;
	/* A core dump would fill in every page. */
	madvise(start, part->size, MADV_DONTDUMP);
	part->start = start;
	return true;
}

/* Two parts both map the page in which one ends and the other begins. */
static bool add_part(void)
{
	size_t first = part_count ? offset_of_entry(first_entry_of_part(part_count)) : 0;
	size_t end = offset_of_entry(MIN(first_entry_of_part(part_count + 1), capacity));
	size_t offset = first - first % (size_t)getpagesize();

	parts[part_count] = (struct part){ .offset = offset, .size = end - offset };
	if (!map_part(&parts[part_count]))
		return false;
	part_count++;
	return true;
}

/* Pages are had now, since a store could only answer a lack of them with SIGBUS. */
static bool make_room_for_an_entry(void)
{
	const struct part *last;

	if (used == capacity || (used == first_entry_of_part(part_count) && !add_part()))
		return false;
	last = &parts[part_count - 1];
	for (; populated < offset_of_entry(used + 1); populated += (size_t)getpagesize()) {
		/* Kernels before 5.14 do not know this advice. */
		if (madvise(last->start + populated - last->offset, 1, MADV_POPULATE_WRITE) &&
		    errno != EINVAL)
			return false;
	}
	return true;
}

static void unmap_parts(void)
{
	for (unsigned int part = 0; part < part_count && !self_restricted; part++)
		munmap(parts[part].start, parts[part].size);
	part_count = 0;
}

static void close_file(void)
{
	os_private_close(atomic_exchange(&board_fd, -1));
}

/* Only lanes give way to the program. An rsocket's fds are ones that the program asked for. */
static bool may_open_file(void)
{
	return !self_has_lanes || budget_has_fds(1);
}

/* A count only rises, in whatever order threads come here. */
void board_show_times(enum reason reason)
{
	struct board *shown = board;
	uint64_t times = usage_own.tcp[reason].times;
	uint64_t before = shown ? shown->totals[reason].count : times;

	while (before < times &&
	       !atomic_compare_exchange_weak(&shown->totals[reason].count, &before, times))
		continue;
}

static bool open_board(void)
{
	struct board *made;

	capacity = largest_capacity();
	board_fd = capacity ? open_file() : -1;
	if (board_fd < 0 || !make_room_for_an_entry()) {
		unmap_parts();
		close_file();
		return false;
	}
	made = (struct board *)parts[0].start;
	made->header_size = sizeof(struct board);
	made->entry_size = sizeof(struct board_entry);
	made->memory = usage_memory;
	usage_add_own(&made->usage);
	for (enum reason reason = REASON_NONE; reason < REASON_COUNT; reason++)
		strncpy(made->totals[reason].cause, board_name_of_total(reason), BOARD_WORD - 1);
	made->magic = BOARD_MAGIC;
	board = made;
	for (enum reason reason = REASON_NONE; reason < REASON_COUNT; reason++)
		board_show_times(reason);
	return true;
}

static bool copy_part(const struct part *part)
{
	size_t size = MIN(part->size, populated - part->offset);

	return pwrite(board_fd, part->start, size, (off_t)part->offset) == (ssize_t)size;
}

/*
 * A memfd cannot be opened again once its last fd is closed, so the board moves to a new one, at
 * the same addresses. What other threads count between the copy and the move is lost.
 */
static void reopen_file(void)
{
	if (board_fd >= 0 || !may_open_file() || largest_capacity() < capacity)
		return;
	board_fd = open_file();
	for (unsigned int part = 0; part < part_count && board_fd >= 0; part++)
		if (!copy_part(&parts[part]))
			close_file();
	for (unsigned int part = 0; part < part_count && board_fd >= 0; part++)
		if (!map_part(&parts[part]))
			close_file();
}

static struct board_entry *take_free(void)
{
	struct board_entry *entry;

	if (!board && !open_board())
		return NULL;
	reopen_file();
	/* Our user can write to the board, so no index from it is trusted. */
	if (first_free && first_free <= used) {
		entry = entry_at(first_free - 1);
		first_free = entry->next_free;
		return entry;
	}
	if (!make_room_for_an_entry())
		return NULL;
	board->entry_count = ++used;
	return entry_at(used - 1);
}

static struct board_end end_of(const union addr *addr)
{
	return (struct board_end){ .ip = addr_ip6(addr), .port = addr_port(addr) };
}

struct board_entry *board_take(uint64_t inode, const union addr *local, const union addr *peer)
{
	int saved_errno = errno;
	struct board_entry *entry = NULL;

	pthread_mutex_lock(&lock);
	if (board || (!board_is_forgone && may_open_file())) {
		entry = take_free();
		board_lacks_room = !entry;
	}
	if (entry) {
		entry->local = end_of(local);
		entry->peer = end_of(peer);
		entry->inode = inode;
	}
	pthread_mutex_unlock(&lock);
	errno = saved_errno;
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
	first_free = index_of(freed) + 1;
	pthread_mutex_unlock(&lock);
}

void board_vacate(int fd)
{
	pthread_mutex_lock(&lock);
	if (fd == board_fd)
		board_fd = os_private_renumber(fd);
	pthread_mutex_unlock(&lock);
}

void board_close_fd(void)
{
	pthread_mutex_lock(&lock);
	close_file();
	pthread_mutex_unlock(&lock);
}

void board_reopen_fd(void)
{
	int saved_errno = errno;

	if (!board || board_fd >= 0)
		return;
	pthread_mutex_lock(&lock);
	reopen_file();
	pthread_mutex_unlock(&lock);
	errno = saved_errno;
}

/* The mark needs no fd to be kept, and no system call that a filter is likely to forbid. */
void board_leave_mark(enum board_mark why)
{
	int fd;

	opening_hold_numbers();
	fd = os_call(openat, AT_FDCWD, "/dev/zero", O_RDONLY | O_CLOEXEC);
	if (fd >= 0) {
		os_call(mmap, NULL, 1, PROT_NONE, MAP_PRIVATE, fd, why);
		os_close(fd);
	}
	opening_release_numbers();
}

void board_forgo(enum board_mark why)
{
	if (!atomic_exchange(&board_is_forgone, true))
		board_leave_mark(why);
}

void board_unmap_parents(void)
{
	unmap_parts();
	board = NULL;
	board_fd = -1;
}
