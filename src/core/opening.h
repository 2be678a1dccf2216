/*
 * A new fd gets the lowest free number, where a program that closes or overwrites a number that is
 * not its own could hit it. These calls guard it until it has moved among our private fds.
 */
#ifndef SIDELANE_CORE_OPENING_H
#define SIDELANE_CORE_OPENING_H

#include "core/util.h"

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>

/* How many threads are inside either pair of calls below. */
extern atomic_uint opening_count;
/* How deep the calling thread is in opening_enter_library. */
extern THREAD_LOCAL unsigned int opening_depth;

/* For system calls that do not block. Meanwhile, forks and the program's closes wait. */
void opening_begin(void);
void opening_end(void);
/*
 * The same under any lock, though forks do not wait. Each fd that is made between the two must be
 * closed or made private before the second.
 */
void opening_hold_numbers(void);
void opening_release_numbers(void);
/* Makes one call between those two. It gives a private fd, or the call's negative errno. */
#define OPEN_PRIVATE(call) (opening_hold_numbers(), opening_keep(call))
int opening_keep(int fd);
/* Reads the start of a small file, such as one in /proc. The text is empty if that fails. */
void opening_read_text(const char *path, char *text, size_t size);
/*
 * For a call into the RDMA libraries, however long. Nothing waits for it. The shim moves each fd
 * that they open through libc, and the caller passes any that an ioctl made to opening_claim.
 */
void opening_enter_library(void);
void opening_leave_library(void);
/* Makes a library's RDMA fd private. Returns its new number, or -EBADF if the program closed it. */
int opening_claim(int fd);

enum opening_verdict {
	OPENING_GO_AHEAD,
	OPENING_NOT_OPEN, /* leave the number alone, since a library may take it at any moment */
	OPENING_CLOSED,	  /* it was an RDMA fd, which had to be closed under our lock */
};

/* Call before the program closes or overwrites fd, if opening_count is not 0. */
enum opening_verdict opening_check_close(int fd);
/* No fd is made private between these two. Call the second only if the first returned true. */
bool opening_pause(void);
void opening_resume(void);
/* In a child, before it forgets its parent's state: closes the RDMA fds that had no record yet. */
void opening_close_parents_fds(void);

#endif
