/* Reads another process's board. Root reads every user's, so nothing in it is trusted. */
#include "core/util.h"
#include "say.h"
#include "stat/survey.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define ENTRY_SIZE_MAX 512
#define BATCH 64U
#define TRIES 4

_Static_assert(USAGE_REASONS == BOARD_TOTALS && USAGE_NAME_SIZE == BOARD_WORD,
	       "a board's totals name the rows of its usage");

/* A file that only has the name could be a FIFO, or on a file system that never answers. */
static bool is_memfd(int fd)
{
	static struct statx own;
	struct statx status;

	if (!own.stx_mask) {
		int sample = memfd_create("sample", MFD_CLOEXEC);

		statx(sample, "", AT_EMPTY_PATH, STATX_TYPE, &own);
		close(sample);
	}
	return !statx(fd, "", AT_EMPTY_PATH | AT_STATX_DONT_SYNC, STATX_TYPE, &status) &&
	       S_ISREG(status.stx_mode) && status.stx_dev_major == own.stx_dev_major &&
	       status.stx_dev_minor == own.stx_dev_minor;
}

static int open_board(int fd_directory, const char *name)
{
	int handle = openat(fd_directory, name, O_PATH | O_CLOEXEC);
	char path[sizeof("/proc/self/fd/2147483647")];
	int fd;

	if (handle < 0)
		return -1;
	snprintf(path, sizeof(path), "/proc/self/fd/%d", handle);
	fd = is_memfd(handle) ? open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK) : -1;
	close(handle);
	return fd;
}

void make_word(char word[BOARD_WORD])
{
	word[BOARD_WORD - 1] = '\0';
	if (word[strspn(word, "abcdefghijklmnopqrstuvwxyz0123456789-")])
		snprintf(word, BOARD_WORD, "unknown");
}

static bool read_header(int fd, struct board *header)
{
	const size_t least = offsetof(struct board, memory);

	return pread(fd, header, sizeof(*header), 0) >= (ssize_t)least &&
	       header->magic == BOARD_MAGIC && header->header_size >= least &&
	       header->entry_size >= offsetof(struct board_entry, detail) &&
	       header->entry_size <= ENTRY_SIZE_MAX && header->entry_count <= BOARD_ENTRIES_MAX;
}

static void read_entries(int fd, const struct board *header, struct list *entries)
{
	static char batch[BATCH * ENTRY_SIZE_MAX];
	size_t size = header->entry_size;

	for (size_t first = 0; first < header->entry_count; first += BATCH) {
		ssize_t got = pread(fd, batch, MIN(BATCH, header->entry_count - first) * size,
				    (off_t)(header->header_size + first * size));

		if (got <= 0)
			return;
		for (size_t at = 0; at + size <= (size_t)got; at += size) {
			struct board_entry entry = { 0 };

			memcpy(&entry, batch + at, MIN(size, sizeof(entry)));
			make_word(entry.cause);
			entry.detail[BOARD_DETAIL - 1] = '\0';
			make_printable(entry.detail);
			if (entry.inode && entry.carrier <= SIDELANE_SHM)
				memcpy(list_add(entries, struct board_entry), &entry,
				       sizeof(entry));
		}
	}
}

static void add_total(struct process *process, struct board_total *total)
{
	struct total *added;

	make_word(total->cause);
	if (!strcmp(total->cause, "moved")) {
		process->moves += total->count;
		return;
	}
	if (!total->count || !total->cause[0])
		return;
	LIST_EACH(struct total, known, &process->totals) {
		if (!strcmp(known->reason, total->cause)) {
			known->count += total->count;
			return;
		}
	}
	added = list_add(&process->totals, struct total);
	memcpy(added->reason, total->cause, BOARD_WORD);
	added->count = total->count;
}

/* A connection that ends meanwhile may be missed, so the bytes are then read again. */
static bool read_steadily(int fd, struct board *header, struct list *entries)
{
	size_t before = entries->count;
	struct board after;

	for (int tries = 0; tries < TRIES; tries++) {
		entries->count = before;
		if (!read_header(fd, header))
			return false;
		read_entries(fd, header, entries);
		if (read_header(fd, &after) && after.closings == header->closings &&
		    after.closings % 2 == 0)
			break;
	}
	return true;
}

struct known_usage *usage_of(struct process *process)
{
	if (!process->usage)
		process->usage = allocate(NULL, 1, sizeof(*process->usage));
	return process->usage;
}

bool usage_has_calls(const struct usage *totals)
{
	uint64_t calls = totals->lanes.calls;

	for (size_t i = 0; i < USAGE_REASONS; i++)
		calls |= totals->tcp[i].traffic.calls;
	return calls;
}

/* A board that has counted no call is the library's, or an earlier release's. */
static void take_usage(struct process *process, const struct board *header)
{
	if (header->header_size < sizeof(*header) || !usage_has_calls(&header->usage))
		return;
	memcpy(&usage_of(process)->usage, &header->usage, sizeof(header->usage));
	for (size_t i = 0; i < USAGE_REASONS; i++)
		memcpy(process->usage->reasons[i], header->totals[i].cause, BOARD_WORD);
	process->memory = header->memory;
}

void board_read(int fd_directory, const char *fd, struct process *process, struct list *entries)
{
	int file = open_board(fd_directory, fd);
	size_t first = entries->count;
	struct board header = { 0 };

	if (file < 0)
		return;
	if (read_steadily(file, &header, entries)) {
		for (size_t i = 0; i < BOARD_TOTALS; i++)
			add_total(process, &header.totals[i]);
		take_usage(process, &header);
		for (size_t way = 0; way < ARRAY_SIZE(process->lane_bytes); way++) {
			process->lane_bytes[way] += header.closed_bytes[way];
			for (size_t i = first; i < entries->count; i++)
				process->lane_bytes[way] +=
					((struct board_entry *)entries->items)[i].bytes[way];
		}
	} else if (header.magic) {
		say("the counters of process %d are damaged, or of a release that this one cannot read",
		    process->pid);
	}
	close(file);
}
