/* The directory in which processes of different network namespaces find each other. */
#ifndef SIDELANE_PEER_DIRECTORY_H
#define SIDELANE_PEER_DIRECTORY_H

#include <stdbool.h>
#include <stdint.h>

/*
 * An entry is named by a number. From its lowest bit up, that has the client's port, the lowest
 * bits of the SYN's timestamp, a flag, and random bits. The rest of the timestamp stays secret.
 */
#define ENTRY_STAMP_SHIFT 16
#define ENTRY_STAMP_BITS 10
#define ENTRY_HAS_STAMP (UINT64_C(1) << (ENTRY_STAMP_SHIFT + ENTRY_STAMP_BITS))

/* How many strangers an end deals with in one attempt. Each may try one guess of the timestamp. */
#define GUESSES_MAX 16U

/* What an end knows of its connection's SYN, whatever NAT has done to the addresses. */
struct hints {
	uint16_t port; /* the client's, which most NAT keeps */
	bool has_stamp;
	/* The timestamp lies between these. They are equal in the end that accepted. */
	uint32_t earliest;
	uint32_t latest;
};

/* The entries that one attempt has dialled. It starts zeroed. */
struct dials {
	uint64_t entries[GUESSES_MAX];
	uint8_t counts[GUESSES_MAX];
	uint8_t last;
};

/* Set once, before the first socket. It is empty if there is to be no directory. */
extern const char *directory_path;

/* It is cheap, and may be a second late. */
bool directory_exists(void);
/* Returns a socket that listens at a new entry, or a negative errno. */
int directory_listen(const struct hints *hints, uint64_t *entry);
void directory_unlist(uint64_t entry);
/* Returns the entry that fits the hints and has been dialled least, or 0. It counts as dialled. */
uint64_t directory_choose(const struct hints *hints, struct dials *dials);
/* The entry that was chosen last is another connection's, or a stranger's. */
void directory_rule_out(struct dials *dials);
/* Returns a connected socket, or a negative errno. */
int directory_dial(uint64_t entry);

static inline bool entry_has_port(uint64_t entry, const struct hints *hints)
{
	return (uint16_t)entry == hints->port;
}

/* The latest timestamp that the hints allow, of those that have the entry's bits. */
static inline uint32_t entry_stamp(uint64_t entry, const struct hints *hints)
{
	return hints->latest -
	       (hints->latest - (uint32_t)(entry >> ENTRY_STAMP_SHIFT)) % (1U << ENTRY_STAMP_BITS);
}

/* A sign is an entry at which nobody listens. It says only that its maker knew the number. */
void directory_put_sign(uint64_t number);
/* Returns whether the sign is there, and removes it if this user may. */
bool directory_take_sign(uint64_t number);

#endif
