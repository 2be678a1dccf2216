/* The directory in which processes of different network namespaces find each other. */
#ifndef SIDELANE_PEER_DIRECTORY_H
#define SIDELANE_PEER_DIRECTORY_H

#include <stdbool.h>
#include <stdint.h>

#define HINTS_MAX 3

/*
 * Numbers that both ends of a connection may know, whatever NAT has done to its addresses. They are
 * no proof: other connections may have the same, and a stranger can guess them.
 */
struct hints {
	uint64_t numbers[HINTS_MAX];
	unsigned int count;
};

/* Set once, before the first socket. It is empty if there is to be no directory. */
extern const char *directory_path;

/* It is cheap, and may be a second late. */
bool directory_exists(void);
/*
 * Returns a listening socket that has an entry for each hint, or a negative errno. Hints whose
 * entries are taken are dropped.
 */
int directory_listen(struct hints *hints);
void directory_unlist(const struct hints *hints);
/* Returns a socket that is connected to the first hint's listener that answers, or a negative
 * errno. */
int directory_dial(const struct hints *hints);

/* A sign is an entry at which nobody listens. It says only that its maker knew the number. */
void directory_put_sign(uint64_t number);
/* Returns whether the sign is there, and removes it if this user may. */
bool directory_take_sign(uint64_t number);

#endif
