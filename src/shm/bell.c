/* Opens, rings and clears the fd of a thread's doorbell. */
#include "shm/bell.h"

#include "core/opening.h"
#include "core/os.h"

#include <sys/ioctl.h>
#include <sys/timerfd.h>

/* From linux/timerfd.h, which cannot be included beside libc's headers. */
#define TFD_IOC_SET_TICKS _IOW('T', 0, uint64_t)

int shm_bell_open(void)
{
	return OPEN_PRIVATE(os_call(timerfd_create, CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK));
}

/*
 * The first call refuses any other kind of file, on which an ioctl might block. A kernel that knows
 * the second refuses a count of zero.
 */
bool shm_bell_works(int fd)
{
	static const uint64_t no_ticks;
	struct itimerspec times;

	return !os_call(timerfd_gettime, fd, &times) &&
	       os_call(ioctl, fd, TFD_IOC_SET_TICKS, &no_ticks) == -EINVAL;
}

int shm_bell_ring(int fd)
{
	static const uint64_t ticks = 1;

	return os_call(ioctl, fd, TFD_IOC_SET_TICKS, &ticks);
}

void shm_bell_clear(int fd)
{
	static const struct itimerspec never;

	os_call(timerfd_settime, fd, 0, &never);
}
