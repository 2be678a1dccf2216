/* The register of private fds, and eventfds. */
#include "core/os.h"
#include "core/clock.h"
#include "core/opening.h"
#include "core/sanitizer.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>

/* The kernel's default ceiling. A higher fd works, but is not protected from the program. */
#define PRIVATE_FD_LIMIT (1U << 20)
/* librdmacm keeps two fds for each device. */
#define BORROWED_MAX 1024U
#define WORD_BITS 64U
#define FEW_FDS 64

static _Atomic uint64_t private_fds[PRIVATE_FD_LIMIT / WORD_BITS];
/* One more than each fd, or 0. A second bitmap would count against a program's lock limit. */
static atomic_int borrowed_fds[BORROWED_MAX];
static atomic_uint borrowed_end; /* no place from here on has been used */
static atomic_uint private_end;	 /* no fd from here up has ever been private */
static atomic_int private_count;
static PER_PROCESS pthread_rwlock_t fork_gate;

atomic_int os_private_floor;
ssize_t (*os_recv)(int, void *, size_t, int) = recv;
int (*os_epoll_pwait)(int, struct epoll_event *, int, int, const sigset_t *) = epoll_pwait;
int (*os_ppoll)(struct pollfd *, nfds_t, const struct timespec *, const sigset_t *) = ppoll;
int (*os_set_cancel_type)(int, int *) = pthread_setcanceltype;

bool os_process_has_ended(pid_t process)
{
	bool ended;
	int handle;

	opening_hold_numbers();
	handle = os_call(pidfd_open, process);
	ended = handle >= 0 ? os_events(handle, POLLIN) : os_call(kill, process) == -ESRCH;
	if (handle >= 0)
		os_close(handle);
	opening_release_numbers();
	return ended;
}

bool os_process_is_stopped(pid_t process)
{
	char text[sizeof("2147483647 (the longest name) T")];
	const char *name_end;

	snprintf(text, sizeof(text), "/proc/%d/stat", process);
	opening_read_text(text, text, sizeof(text));
	name_end = strrchr(text, ')');
	return name_end && name_end[1] && (name_end[2] == 'T' || name_end[2] == 't');
}

void *os_map(size_t size)
{
	void *pages = mmap(NULL, size, PROT_READ | PROT_WRITE,
			   MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);

	return pages == MAP_FAILED ? NULL : pages;
}

bool os_nap(struct naps *naps)
{
	if (clock_now() >= naps->deadline)
		return false;
	naps->last = CLAMP(2 * naps->last, NAP_FIRST, NAP_MAX);
	if (naps->lock)
		lock_release(naps->lock);
	os_call(nanosleep, &(struct timespec){ .tv_nsec = naps->last });
	if (naps->lock)
		lock_take(naps->lock);
	return true;
}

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
	if (!(atomic_fetch_or(&private_fds[index / WORD_BITS], bit_of(index)) & bit_of(index)))
		atomic_fetch_add(&private_count, 1);
	return fd;
}

int os_choose_floor(void)
{
	int limit = getdtablesize();
	/* A few fds keep the kernel's table as small as an fd_set. Many must go above that. */
	int floor = os_private_count() < FEW_FDS ? OS_FLOOR_MAX / 2 : OS_FLOOR_MAX;

	atomic_store(&os_private_floor, MIN(limit / 2, floor));
	return limit;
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
	for (unsigned int i = 0; fd >= 0 && i < BORROWED_MAX && !os_private_is_borrowed(fd); i++) {
		atomic_compare_exchange_strong(&borrowed_end, &(unsigned int){ i }, i + 1);
		atomic_compare_exchange_strong(&borrowed_fds[i], &(int){ 0 }, fd + 1);
	}
	record(fd);
}

void os_private_take_over(int fd)
{
	for (unsigned int i = 0; i < borrowed_end; i++)
		if (borrowed_fds[i] == fd + 1)
			atomic_compare_exchange_strong(&borrowed_fds[i], &(int){ fd + 1 }, 0);
}

bool os_private_is_borrowed(int fd)
{
	for (unsigned int i = 0; fd >= 0 && i < borrowed_end; i++)
		if (borrowed_fds[i] == fd + 1)
			return true;
	return false;
}

int os_dup_aside(int fd)
{
	int copy = os_fcntl(fd, F_DUPFD_CLOEXEC, atomic_load(&os_private_floor));

	return copy < 0 ? os_fcntl(fd, F_DUPFD_CLOEXEC, STDERR_FILENO + 1) : copy;
}

int os_private_renumber(int fd)
{
	bool borrowed = os_private_is_borrowed(fd);
	int moved = os_dup_aside(fd);

	os_private_close(fd);
	if (moved < 0)
		return -1;
	if (borrowed)
		os_private_borrow(moved);
	return record(moved);
}

void os_private_remove(int fd)
{
	unsigned int index = (unsigned int)fd;

	if (index >= PRIVATE_FD_LIMIT)
		return;
	os_private_take_over(fd);
	if (atomic_fetch_and(&private_fds[index / WORD_BITS], ~bit_of(index)) & bit_of(index))
		atomic_fetch_sub(&private_count, 1);
}

int os_private_count(void)
{
	return atomic_load(&private_count);
}

void os_hold_forks(void)
{
	pthread_rwlock_rdlock(&fork_gate);
}

void os_release_forks(void)
{
	pthread_rwlock_unlock(&fork_gate);
}

void os_shut_fork_gate(void)
{
	pthread_rwlock_wrlock(&fork_gate);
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

void os_close_parents_fds(void)
{
	sanitizer_forget_lock(&fork_gate);
	for (int fd = os_private_next(0); fd >= 0; fd = os_private_next((unsigned int)fd + 1))
		if (!os_private_is_borrowed(fd))
			os_private_close(fd);
}

int os_eventfd_open(void)
{
	return os_call(eventfd2, 0, EFD_CLOEXEC | EFD_NONBLOCK);
}

void os_eventfd_signal(int eventfd)
{
	uint64_t one = 1;

	os_call(write, eventfd, &one, sizeof(one));
}

void os_eventfd_clear(int eventfd)
{
	uint64_t count;

	os_call(read, eventfd, &count, sizeof(count));
}
