/* The register of private fds, and bells. */
#include "core/os.h"

#include <fcntl.h>
#include <sys/eventfd.h>

/* The kernel's default ceiling. A higher fd works, but is not protected from the program. */
#define PRIVATE_FD_LIMIT (1U << 20)
#define WORD_BITS 64U

static _Atomic uint64_t private_fds[PRIVATE_FD_LIMIT / WORD_BITS];
static _Atomic uint64_t borrowed_fds[PRIVATE_FD_LIMIT / WORD_BITS];
static atomic_uint private_end; /* no fd from here up has ever been private */

atomic_int os_private_floor;
int (*os_ppoll)(struct pollfd *, nfds_t, const struct timespec *, const sigset_t *) = ppoll;

static uint64_t bit_of(unsigned int fd)
{
	return UINT64_C(1) << (fd % WORD_BITS);
}

static int record(int fd)
{
	unsigned int index = (unsigned int)fd;
	unsigned int end = atomic_load(&private_end);

	if (index >= PRIVATE_FD_LIMIT)
		return fd;
	while (end <= index && !atomic_compare_exchange_weak(&private_end, &end, index + 1))
		cpu_relax();
	atomic_fetch_or(&private_fds[index / WORD_BITS], bit_of(index));
	return fd;
}

int os_private_add(int fd)
{
	int floor = atomic_load(&os_private_floor);
	int moved = fd >= 0 && fd < floor ? os_fcntl(fd, F_DUPFD_CLOEXEC, floor) : -1;

	if (moved < 0)
		return record(fd);
	os_close(fd);
	return record(moved);
}

void os_private_borrow(int fd)
{
	unsigned int index = (unsigned int)fd;

	if (index < PRIVATE_FD_LIMIT)
		atomic_fetch_or(&borrowed_fds[index / WORD_BITS], bit_of(index));
	record(fd);
}

void os_above_floor(void (*open)(void))
{
	int floor = atomic_load(&os_private_floor);
	int fillers[OS_FLOOR_MAX];
	int count = 0;
	int fd = floor ? eventfd(0, EFD_CLOEXEC) : -1;

	while (fd >= 0) {
		fillers[count++] = fd;
		fd = fd + 1 < floor ? os_fcntl(fd, F_DUPFD_CLOEXEC, fd) : -1;
	}
	open();
	while (count)
		os_close(fillers[--count]);
}

void os_private_remove(int fd)
{
	unsigned int index = (unsigned int)fd;

	if (index < PRIVATE_FD_LIMIT)
		atomic_fetch_and(&private_fds[index / WORD_BITS], ~bit_of(index));
}

void os_private_close(int fd)
{
	if (fd < 0)
		return;
	os_private_remove(fd);
	os_close(fd);
}

bool os_private_has(int fd)
{
	unsigned int index = (unsigned int)fd;

	return index < atomic_load(&private_end) &&
	       (atomic_load(&private_fds[index / WORD_BITS]) & bit_of(index));
}

int os_private_next(unsigned int fd)
{
	for (; fd < atomic_load(&private_end); fd++)
		if (os_private_has((int)fd))
			return (int)fd;
	return -1;
}

void os_after_fork(void)
{
	for (int fd = os_private_next(0); fd >= 0; fd = os_private_next((unsigned int)fd + 1))
		if (!(borrowed_fds[(unsigned int)fd / WORD_BITS] & bit_of((unsigned int)fd)))
			os_private_close(fd);
}

int os_bell_open(void)
{
	return os_private_add(os_result(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)));
}

void os_bell_ring(int bell)
{
	uint64_t one = 1;

	syscall(SYS_write, bell, &one, sizeof(one));
}

void os_bell_clear(int bell)
{
	uint64_t count;

	syscall(SYS_read, bell, &count, sizeof(count));
}
