/*
 * Finds out whether an inherited seccomp filter would kill the process for a lane's system calls.
 * A filter cannot be read, so a child process makes each of the calls, with arguments that fail.
 */
#include "core/sandbox.h"

#include "core/guard.h"
#include "core/opening.h"
#include "core/os.h"
#include "core/self.h"

#include <fcntl.h>
#include <linux/netlink.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#define STATUS_SIZE 4096
/* glibc's flags for a thread, less CLONE_VM, without which the kernel refuses them. */
#define THREAD_FLAGS                                                                            \
	(CLONE_FS | CLONE_FILES | CLONE_SIGHAND | CLONE_THREAD | CLONE_SYSVSEM | CLONE_SETTLS | \
	 CLONE_PARENT_SETTID | CLONE_CHILD_CLEARTID)

enum verdict {
	UNTRIED,
	ALLOWS,
	FORBIDS,
};

/* clang-format off */
/* Our own, and those that libc, the loader and the RDMA libraries make for us. */
#define CALLS(X) \
	X(accept4) X(bind) X(capget) X(clock_getres) X(clock_gettime) X(clone3) X(close) X(close_range) X(connect) \
	X(epoll_create1) X(epoll_ctl) X(epoll_pwait) X(eventfd2) X(faccessat) X(faccessat2) X(fchmodat) X(fcntl) \
	X(fstat) X(fstatfs) X(ftruncate) X(futex) X(getcpu) X(getdents64) X(geteuid) X(getpeername) \
	X(getpid) X(getrandom) X(getsockname) X(getsockopt) X(gettid) X(getuid) X(ioctl) X(linkat) X(listen) \
	X(madvise) X(memfd_create) X(mprotect) X(munmap) X(nanosleep) X(newfstatat) X(openat) \
	X(pidfd_open) X(ppoll) X(pread64) X(prlimit64) X(pwrite64) X(read) X(readlinkat) X(recvfrom) \
	X(recvmsg) X(rseq) X(rt_sigaction) X(rt_sigprocmask) X(rt_tgsigqueueinfo) X(sched_yield) \
	X(sendmsg) X(sendto) X(set_robust_list) X(setsockopt) X(shutdown) X(socketpair) X(statx) \
	X(tgkill) X(timerfd_create) X(timerfd_gettime) X(timerfd_settime) X(unlinkat) X(write) OLD_CALLS(X)
/* clang-format on */
#ifdef SYS_fork
#define OLD_CALLS(X) X(access) X(poll) X(readlink)
#else
#define OLD_CALLS(X)
#endif

static _Atomic enum verdict own_verdict;
static atomic_bool has_forked; /* this process, or an ancestor under its filter */
/* Under a filter, this points into memory that forked processes share. It is NULL at first. */
static _Atomic enum verdict *_Atomic verdict;

/* Without /proc there is no telling, and a needless trial does no harm. */
static bool may_have_filter(void)
{
	char status[STATUS_SIZE];

	opening_read_text("/proc/thread-self/status", status, sizeof(status));
	return !strstr(status, "\nSeccomp:\t0");
}

void sandbox_note_fork(void)
{
	has_forked = true;
}

void sandbox_look(void)
{
	int saved_errno = errno;
	void *shared;

	if (verdict)
		return;
	if (!may_have_filter()) {
		self_is_cleared = true;
		own_verdict = ALLOWS;
		verdict = &own_verdict;
		return;
	}
	shared = mmap(NULL, sizeof(*verdict), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS,
		      -1, 0);
	if (shared == MAP_FAILED)
		own_verdict = FORBIDS;
	verdict = shared == MAP_FAILED ? &own_verdict : shared;
	errno = saved_errno;
}

/* For the child. It ends as a thread does, since that is one more call of ours. */
static void try_calls(bool *has_survived)
{
	static const short numbers[] = {
#define X(name) SYS_##name,
		CALLS(X)
#undef X
	};

	/* So that its death leaves no core dump. */
	os_call(prctl, PR_SET_DUMPABLE, 0);
	os_call(prctl, PR_SET_NAME, "sidelane");
	os_call(clone, THREAD_FLAGS);
	os_call(kill, getpid(), 0);
	os_socket(AF_UNIX, -1, 0);
	os_socket(AF_NETLINK, -1, NETLINK_SOCK_DIAG);
	os_socket(AF_NETLINK, -1, NETLINK_ROUTE);
	for (size_t i = 0; i < ARRAY_SIZE(numbers); i++)
		os_call6(numbers[i], -1, -1, -1, -1, -1, -1);
	*has_survived = true;
	os_call(exit, EXIT_SUCCESS);
}

/*
 * A child of clone need send no SIGCHLD. But the filter may forbid clone, unless the process has
 * made a thread, forks or is a fork. Otherwise the older fork system call is the better bet.
 */
static bool needs_old_fork(void)
{
#ifdef SYS_fork
	return os_has_one_thread() && !has_forked;
#else
	return false;
#endif
}

static int start_child(bool by_old_fork)
{
#ifdef SYS_fork
	if (by_old_fork)
		return os_call(fork);
#endif
	(void)by_old_fork;
	/* Copies of the fds would keep files open that other threads close meanwhile. */
	return os_call(clone, CLONE_FILES);
}

/* A signal that another child has caused goes back in the queue. */
static void take_signal_of(pid_t child)
{
	const uint64_t set = UINT64_C(1) << (SIGCHLD - 1);
	siginfo_t info = { 0 };

	if (os_call(rt_sigtimedwait, &set, &info, &(struct timespec){ 0 }, sizeof(set)) != SIGCHLD)
		return;
	if (info.si_pid != child) {
		os_call(rt_sigqueueinfo, getpid(), SIGCHLD, &info);
		return;
	}
	/* The signal of a child that has ended meanwhile was merged with this one. */
	info.si_pid = 0;
	if (!os_call(waitid, P_ALL, 0, &info, WEXITED | WNOHANG | WNOWAIT) && info.si_pid)
		os_call(rt_sigqueueinfo, getpid(), SIGCHLD, &info);
}

/* A lack of memory or of tasks says nothing of the filter. */
static enum reason run_trial(void)
{
	bool by_old_fork = needs_old_fork();
	enum reason found;
	bool *has_survived =
		mmap(NULL, 1, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	int status = 0;
	int child;

	if (has_survived == MAP_FAILED)
		return REASON_RESOURCES;
	guard_hold_signals();
	child = start_child(by_old_fork);
	if (!child)
		try_calls(has_survived);
	/* If the program ignores SIGCHLD, this waits for the child but gives no status. */
	while (child > 0 && os_call(wait4, child, &status, __WALL) == -EINTR)
		continue;
	if (child > 0 && by_old_fork)
		take_signal_of(child);
	if (child == -EAGAIN || child == -ENOMEM)
		found = child == -EAGAIN ? REASON_NO_THREAD : REASON_RESOURCES;
	else
		found = *has_survived && !status ? REASON_NONE : REASON_SECCOMP;
	munmap(has_survived, 1);
	return found;
}

/* Threads that ask at once each make a trial, and get the same answer. */
enum reason sandbox_check(void)
{
	enum reason reason;

	sandbox_look();
	if (*verdict != UNTRIED)
		reason = *verdict == ALLOWS ? REASON_NONE : REASON_SECCOMP;
	else if (!(reason = run_trial()) || reason == REASON_SECCOMP)
		*verdict = reason ? FORBIDS : ALLOWS;
	if (!reason && !self_is_cleared)
		self_is_cleared = true;
	return reason;
}

bool sandbox_is_known_to_allow(void)
{
	return !verdict || *verdict == ALLOWS;
}

bool sandbox_is_known_to_forbid(void)
{
	return verdict && *verdict == FORBIDS;
}
