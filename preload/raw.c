/* libc's syscall function, through which runtimes make the calls that their libc once lacked. */
#include "core/os.h"
#include "lane/flow.h"
#include "shim.h"

#include <dlfcn.h>
#include <linux/sched.h>
#include <linux/seccomp.h>

#define WORDS_MAX 6
#define LIBUV_EPOLL_RING 256U

#if OS_CALLS_DIRECTLY

/* On this machine any of the wrappers can be called with six words, whatever it takes. */
typedef long any_call(long, long, long, long, long, long);
#define ANY_CALL(function) ((any_call *)(void (*)(void))(function))

enum when {
	ALWAYS,
	IF_OURS, /* the first word is one of our fds */
};

/* The calls whose arguments libc's function hands to the kernel unchanged. */
/* clang-format off */
#define ROUTED(X) \
	X(read, IF_OURS) X(readv, IF_OURS) X(recvfrom, IF_OURS) X(recvmsg, ALWAYS) \
	X(recvmmsg, ALWAYS) X(write, IF_OURS) X(writev, IF_OURS) X(sendto, IF_OURS) \
	X(sendmsg, ALWAYS) X(sendmmsg, ALWAYS) X(sendfile, ALWAYS) X(splice, ALWAYS) \
	X(socket, ALWAYS) X(connect, IF_OURS) X(accept, ALWAYS) X(accept4, ALWAYS) \
	X(shutdown, IF_OURS) X(getpeername, IF_OURS) X(setsockopt, IF_OURS) X(getsockopt, IF_OURS) \
	X(fcntl, IF_OURS) X(ioctl, IF_OURS) X(poll, ALWAYS) X(select, ALWAYS) \
	X(epoll_create, ALWAYS) X(epoll_create1, ALWAYS) X(epoll_ctl, ALWAYS) \
	X(epoll_wait, IF_OURS) X(epoll_pwait, IF_OURS) X(epoll_pwait2, IF_OURS) \
	X(close, ALWAYS) X(close_range, ALWAYS) X(dup, ALWAYS) X(dup2, ALWAYS) X(dup3, ALWAYS) \
	X(execve, ALWAYS) X(execveat, ALWAYS) X(prctl, ALWAYS) X(unshare, ALWAYS) \
	X(pipe, ALWAYS) X(pipe2, ALWAYS) X(socketpair, ALWAYS) \
	X(setns, ALWAYS) X(capset, ALWAYS) X(mlockall, ALWAYS) X(munlockall, ALWAYS)
/* clang-format on */

/* The kernel counts a raw wait's time-out down, unless it is in read-only memory. */
static long wait_counting_down(any_call *call, const long *word, long span_word, long last_word)
{
	struct timespec *timeout = (struct timespec *)span_word;
	int64_t span = clock_span_of(timeout);
	int64_t deadline = clock_after(clock_now(), span);
	int rc = (int)call(word[0], word[1], word[2], word[3], word[4], last_word);

	/* This asks the kernel whether it can be written. */
	if (timeout && span > 0 && span != NEVER &&
	    !os_call(clock_gettime, CLOCK_MONOTONIC, timeout))
		*timeout = clock_until(deadline);
	return rc;
}

/* All that we route give an int, or a count that fits one. */
static bool route(long number, const long *word, long *result)
{
	any_call *call;

	switch (number) {
#define X(name, when)                                            \
	case SYS_##name:                                         \
		if ((when) == IF_OURS && !is_ours((int)word[0])) \
			return false;                            \
		call = ANY_CALL(wrap_##name);                    \
		break;
		ROUTED(X)
#undef X
	case SYS_ppoll:
		if (!shim_polls_ours((struct pollfd *)word[0], (nfds_t)word[1]))
			return false;
		*result = wait_counting_down(ANY_CALL(wrap_ppoll), word, word[2], 0);
		return true;
	case SYS_pselect6:
		if (!shim_selects_ours((int)word[0], (fd_set *)word[1], (fd_set *)word[2],
				       (fd_set *)word[3]))
			return false;
		/* The last word points to the mask and its size. */
		*result = wait_counting_down(ANY_CALL(wrap_pselect), word, word[4],
					     word[5] ? *(const long *)word[5] : 0);
		return true;
	case SYS_preadv2:
	case SYS_pwritev2:
		if (!is_ours((int)word[0]))
			return false;
		/* The fifth word is the offset's high half, which this machine does not use. */
		*result = (number == SYS_preadv2 ? wrap_preadv2 : wrap_pwritev2)(
			(int)word[0], (const struct iovec *)word[1], (int)word[2], word[3],
			(int)word[5]);
		return true;
	default:
		return false;
	}
	*result = (int)call(word[0], word[1], word[2], word[3], word[4], word[5]);
	return true;
}

/* These act on one thread where libc's act on all, or libc has none. */
static bool prepare(long number, const long *word)
{
	switch (number) {
	case SYS_setuid:
	case SYS_setgid:
	case SYS_setreuid:
	case SYS_setregid:
	case SYS_setresuid:
	case SYS_setresgid:
	case SYS_setfsuid:
	case SYS_setfsgid:
	case SYS_setgroups:
	case SYS_landlock_restrict_self:
		return before_leaving_context(REASON_CREDENTIALS);
	case SYS_seccomp:
		return (word[0] == SECCOMP_SET_MODE_FILTER
				? word[2] != 0
				: word[0] == SECCOMP_SET_MODE_STRICT && !(int)word[1]) &&
		       before_seccomp();
	case SYS_setrlimit:
		return before_setting_limit(0, (int)word[0], (const struct rlimit *)word[1]);
	case SYS_prlimit64:
		return before_setting_limit((pid_t)word[0], (int)word[1],
					    (const struct rlimit *)word[2]);
	case SYS_fork:
		return before_clone(0);
	case SYS_clone:
		return before_clone((unsigned long)word[0]);
	case SYS_clone3:
		return word[0] && before_clone(((const struct clone_args *)word[0])->flags);
	case SYS_exit_group:
		process_finish();
		return false;
	default:
		return false;
	}
}

static bool makes_fd(long number)
{
	switch (number) {
	case SYS_open:
	case SYS_openat:
	case SYS_openat2:
	case SYS_creat:
	case SYS_open_by_handle_at:
	case SYS_memfd_create:
	case SYS_eventfd2:
	case SYS_timerfd_create:
	case SYS_signalfd4:
	case SYS_inotify_init1:
	case SYS_pidfd_open:
	case SYS_pidfd_getfd:
	case SYS_io_uring_setup:
	case SYS_userfaultfd:
	case SYS_perf_event_open:
		return true;
	default:
		return false;
	}
}

/*
 * libuv makes one ring only to batch its epoll_ctl calls, which would hide its sockets' waits from
 * us. If that ring is refused, it calls epoll_ctl itself. Its ring for files has another size.
 */
static bool is_libuvs_epoll_ring(uint32_t entries, const void *caller)
{
	Dl_info callers;
	Dl_info libuvs;
	void *object;
	bool is_libuv;

	if (entries != LIBUV_EPOLL_RING || !lanes_are_allowed() || !dladdr(caller, &callers))
		return false;
	/* This fails for the program itself, and a handle of NULL then searches that first. */
	object = REAL(dlopen)(callers.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
	is_libuv = dladdr(dlsym(object, "uv_loop_init"), &libuvs) &&
		   libuvs.dli_fbase == callers.dli_fbase;
	if (object)
		dlclose(object);
	dlerror();
	return is_libuv;
}

static long intercept(long number, const long *word, const void *caller)
{
	bool paused;
	long result;

	if (number == SYS_io_uring_setup && is_libuvs_epoll_ring((uint32_t)word[0], caller))
		return guard_result(-ENOSYS);
	if (route(number, word, &result))
		return result;
	paused = prepare(number, word);
	result = REAL(syscall)(number, word[0], word[1], word[2], word[3], word[4], word[5]);
	if (paused)
		process_resume();
	if (makes_fd(number))
		note_new_fd((int)result);
	return result;
}

#endif

long wrap_syscall(long number, ...)
{
	long word[WORDS_MAX];
	va_list arguments;

	va_start(arguments, number);
	for (size_t i = 0; i < WORDS_MAX; i++)
		word[i] = va_arg(arguments, long);
	va_end(arguments);
#if OS_CALLS_DIRECTLY
	/* An allocator may call this from inside dlsym, so looking libc up now would never end. */
	if (!libc.syscall) {
		long result =
			os_call6(number, word[0], word[1], word[2], word[3], word[4], word[5]);

		return result < 0 && result >= CALL_PASS ? guard_result(result) : result;
	}
	if (current_mode == MODE_LANES && !guard.inside && !self_restricted)
		return intercept(number, word, __builtin_return_address(0));
	/* libuv closes every fd this way. */
	if (current_mode == MODE_DIRECT && number == SYS_close && is_ours((int)word[0]))
		return wrap_close((int)word[0]);
#endif
	return REAL(syscall)(number, word[0], word[1], word[2], word[3], word[4], word[5]);
}
