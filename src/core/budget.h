/*
 * How much of the process's memory, address space and fds Sidelane may take from the program.
 * No function here takes a lock, calls malloc or changes errno, so a signal handler may call any.
 */
#ifndef SIDELANE_CORE_BUDGET_H
#define SIDELANE_CORE_BUDGET_H

#include "core/util.h"

#include <stdatomic.h>
#include <stdbool.h>

#define BUDGET_MEMORY_MIN KIB(64)
/* The fds that stay free for calls that the shim cannot repeat, such as those inside libc. */
#define BUDGET_FD_MARGIN 4U

/*
 * The bytes that this process may hold in flight on shared-memory lanes. It reads the process's
 * limits afresh, with system calls, and the two budget_take functions then use what it found.
 */
size_t budget_memory(void);
/* The same for one new peer. It is less if address space is short, to leave room for more peers. */
size_t budget_memory_for_peer(void);
/* Count populated bytes against that figure. The first returns false if they do not fit. */
bool budget_take_memory(size_t size);
void budget_give_memory(size_t size);
/* The same for mapped bytes, against a share of the limit on address space or locked memory. */
bool budget_take_space(size_t size);
void budget_give_space(size_t size);
/* Puts the memory setting into effect. 0 stands for auto. */
void budget_set_memory(size_t size);
/* The program has called mlockall, or munlockall. */
void budget_note_locking(bool locks_all);

/* Whether we may open this many more private fds now. It makes system calls. */
bool budget_has_fds(unsigned int count);
/*
 * A new fd with this number or a higher one may mean that the program is near its limit. Compared
 * as an unsigned number, an error is higher too.
 */
extern atomic_uint budget_fd_alarm;
/* Reads the limit afresh, and tells whether the kernel's choice of fd shows that few are left. */
bool budget_is_near_fd_limit(int fd);
/* Call before our fds give way. budget_has_fds then fails until there is room for all of them. */
void budget_begin_fd_shortage(void);
/* True from budget_begin_fd_shortage until budget_has_fds has found room again. */
bool budget_in_fd_shortage(void);

#endif
