/*
 * A library opens its fds at the lowest free numbers, before we can record them as private. A
 * program that closes or overwrites a number that is not its own could hit one meanwhile.
 */
#ifndef SIDELANE_CORE_OPENING_H
#define SIDELANE_CORE_OPENING_H

#include "core/util.h"

#include <stdatomic.h>
#include <stdbool.h>

/* How many threads are opening fds. */
extern atomic_uint opening_count;
/* How deep the calling thread is in the two pairs of calls below. */
extern THREAD_LOCAL unsigned int opening_depth;

/* For a system call or two. Meanwhile, forks and the program's closes wait. */
void opening_begin(void);
void opening_end(void);
/*
 * For the service thread's work that may take long, such as opening a device. Forks go on, and so
 * does a close of any number that a library cannot have taken. These do not nest in each other.
 */
void opening_begin_slowly(void);
void opening_end_slowly(void);

/* The program has just been given fd. */
void opening_note_new_fd(int fd);
/*
 * Call before the program closes or overwrites fd, which may wait. Returns false if fd is not open
 * and must be left alone, since a library may take the number at any moment.
 */
bool opening_allows_close(int fd);
/* The same for all numbers from first up. Returns the first that must be left alone, or -1. */
int opening_next_to_spare(unsigned int first);
/* In a child, before it forgets its parent's state: closes the RDMA fds that had no record yet. */
void opening_close_parents_fds(void);

#endif
