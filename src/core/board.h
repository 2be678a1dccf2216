/*
 * The board, on which a process shows its connections to `sidelane stat`. It is a memfd, which that
 * command opens through /proc: so the kernel decides who may read it, and it goes with the process.
 *
 * The command may be of another release. So fields are only ever appended, sizes are in the header,
 * and causes go by name.
 */
#ifndef SIDELANE_CORE_BOARD_H
#define SIDELANE_CORE_BOARD_H

#include "core/addr.h"
#include "core/usage.h"

#include <stdatomic.h>
#include <stddef.h>

#define BOARD_NAME "sidelane-board"
#define BOARD_MAGIC UINT64_C(0x316472616f624c53)
#define BOARD_WORD 16
#define BOARD_DETAIL 32
#define BOARD_TOTALS 64
#define BOARD_ENTRIES_MAX (1U << 17)
/* In place of an inode, for a connection that has no TCP socket. */
#define BOARD_RSOCKET UINT64_MAX

/* Why a process will never have a board, or will add nothing to it: the offset at which it has
 * mapped /dev/zero. */
enum board_mark {
	BOARD_BAD_SETTINGS = 0x51de1000,
	BOARD_UNWANTED = 0x51de2000,
	BOARD_SECCOMP = 0x51de3000,
	BOARD_NO_THREAD = 0x51de4000, /* to try a filter in; a board may yet follow */
};

enum board_way {
	BOARD_SENT,
	BOARD_RECEIVED,
};

struct board_end {
	struct in6_addr ip;
	in_port_t port;
	uint16_t unused;
};

/* The lock of its connection guards it. The counters of no two share a cache line. */
struct board_entry {
	_Atomic uint64_t bytes[2]; /* on lanes, by enum board_way */
	_Atomic uint64_t inode;	   /* 0 while it is free */
	uint32_t moves;
	uint32_t carrier;	/* an enum sidelane_carrier */
	char cause[BOARD_WORD]; /* why it is on TCP */
	struct board_end local;
	struct board_end peer;
	uint32_t next_free; /* one more than its index */
	uint32_t unused;
	/* The first release's entry ends here. */
	char detail[BOARD_DETAIL]; /* of the cause, such as an option's name; or empty */
};

struct board_total {
	char cause[BOARD_WORD]; /* "moved" counts moves */
	_Atomic uint64_t count;
};

struct board {
	uint64_t magic;
	uint32_t header_size;
	uint32_t entry_size;
	_Atomic uint32_t entry_count;	  /* of those ever used */
	_Atomic uint32_t closings;	  /* odd while bytes pass from an entry to closed_bytes */
	_Atomic uint64_t closed_bytes[2]; /* as an entry's, of the connections that have ended */
	struct board_total totals[BOARD_TOTALS];
	/* The first release's header ends here. */
	_Atomic uint64_t memory; /* as usage_memory */
	struct usage usage;	 /* of this process alone, with the reasons of totals */
				 /* The entries follow in the file, but not in our memory. */
};

/* NULL until the first entry is taken. */
extern struct board *_Atomic board;
extern atomic_bool board_is_forgone;
/* The last entry that was wanted could not be had, for lack of memory or by a limit on file size.
 */
extern atomic_bool board_lacks_room;

/* Returns NULL if it cannot be had, which never matters to the connection. */
struct board_entry *board_take(uint64_t inode, const union addr *local, const union addr *peer);
/* *entry may be NULL, and is afterwards. */
void board_release(struct board_entry **entry);
/* Copies from usage_own how often the reason has come. */
void board_show_times(enum reason reason);
/* Gives the board another fd, if it has this one. */
void board_vacate(int fd);
/* Gives the fd up. Counting goes on, but `sidelane stat` cannot see it until the fd is back. */
void board_close_fd(void);
/* Gets an fd again, if the board has none and the budget allows one. board_take does so too. */
void board_reopen_fd(void);
/* No entry may be taken after this. A second call does nothing. */
void board_forgo(enum board_mark why);
/* Only the mark. */
void board_leave_mark(enum board_mark why);
/* In a child. The entries are the parent's, and must be forgotten. */
void board_unmap_parents(void);

static inline const char *board_name_of_total(enum reason reason)
{
	return reason == REASON_NONE ? "moved" : reason_name(reason);
}

static inline void board_count(struct board_entry *entry, enum board_way way, size_t size)
{
	if (entry)
		atomic_store_explicit(
			&entry->bytes[way],
			atomic_load_explicit(&entry->bytes[way], memory_order_relaxed) + size,
			memory_order_relaxed);
}

#endif
