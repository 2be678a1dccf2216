/* Readies the lanes for the calls that replace, copy, confine or end a process. */
#include "core/board.h"
#include "core/os.h"
#include "shim.h"

#include <linux/seccomp.h>
#include <sched.h>
#include <sys/prctl.h>

/* Set for a vfork, whose child runs on the same thread's variables. */
static THREAD_LOCAL bool may_be_child;
static atomic_bool has_cloned = !OS_CALLS_DIRECTLY;

bool shim_is_owner(void)
{
	if (!may_be_child && !has_cloned && current_mode == MODE_LANES)
		return true;
	may_be_child = !self_is_owner();
	return !may_be_child;
}

#if OS_CALLS_DIRECTLY
__attribute__((used)) void *before_vfork(void);

void *before_vfork(void)
{
	may_be_child = true;
	return (void *)REAL(vfork);
}

/* The child returns through the caller's stack, so no frame of ours may be on it. */
__attribute__((naked)) pid_t wrap_vfork(void)
{
	__asm__("sub $8, %rsp; call before_vfork; add $8, %rsp; jmp *%rax");
}
#endif

int shim_hand_over(int fd, enum reason reason)
{
	if (current_mode == MODE_LANES)
		call_hand_over(fd, reason);
	else
		call_udp_leave(fd);
	return CALL_PASS;
}

bool before_losing_sight(int fd, enum reason reason)
{
	if (shim_has_real_sockets())
		shim_hand_over(fd, reason);
	return false;
}

bool before_lending(int fd, enum reason reason)
{
	if (shim_has_tcp())
		call_lend(fd, reason);
	else if (shim_has_real_sockets())
		call_udp_leave(fd);
	return false;
}

bool before_listed_io(struct aiocb *const *list, int count)
{
	for (int i = 0; i < count; i++)
		if (list[i] && list[i]->aio_lio_opcode != LIO_NOP)
			before_losing_sight(list[i]->aio_fildes, REASON_SPLICE);
	return false;
}

/* The sockets that exec closes must lose nothing either, and stay usable if it fails. */
bool before_exec(const char *path)
{
	bool owner;

	call_udp_leave_all(false);
	if (!shim_has_tcp())
		return false;
	owner = self_is_owner();
	call_lend_inheritable(owner ? REASON_EXEC : REASON_FORK);
	if (!owner)
		return false;
	process_flush(REASON_EXEC);
	totals_before_exec(path);
	return true;
}

bool before_spawn(void)
{
	call_udp_leave_all(true);
	if (shim_has_tcp())
		call_lend_inheritable(REASON_SPAWN);
	return false;
}

/* The parent ends inside libc, past our _exit. */
bool before_daemon(void)
{
	if (!shim_has_tcp() || !self_is_owner())
		return false;
	process_flush(REASON_DAEMON);
	return true;
}

/* No fork handler runs, so the child could not tell us that it uses a socket. */
bool before_clone(unsigned long flags)
{
	if (!(flags & CLONE_THREAD))
		has_cloned = true;
	if (!(flags & (CLONE_THREAD | CLONE_VFORK)))
		call_udp_leave_all(false);
	if (shim_has_tcp() && !(flags & (CLONE_THREAD | CLONE_VFORK))) {
		call_hand_over_all(REASON_FORK);
		tcp_note_clone();
	}
	return false;
}

static bool has_lanes_to_pause(void)
{
	call_udp_leave_all(false);
	return shim_has_tcp() && self_is_owner();
}

/*
 * RDMA's fds stop working under other credentials, and no thread of ours may keep the old ones or
 * the old namespace.
 */
bool before_leaving_context(enum reason reason)
{
	if (!has_lanes_to_pause())
		return false;
	process_pause_alone(reason);
	return true;
}

/* A thread that is opening a device undergoes such a change too, so it may go on. */
bool before_changing_all_threads(enum reason reason)
{
	if (!has_lanes_to_pause())
		return false;
	process_pause(reason, -1);
	return true;
}

/* It is never undone: from here on we make no system call of our own. */
bool before_seccomp(void)
{
	if (shim_mode() != MODE_LANES || guard.inside || self_restricted || !self_is_owner())
		return false;
	process_restrict(REASON_SECCOMP);
	board_forgo(BOARD_SECCOMP);
	return false;
}

static bool before_prctl(long option, long argument, long filter)
{
	switch (option) {
	case PR_SET_SECCOMP:
		/* Programs probe for support with an invalid mode, or with no filter. */
		return (argument == SECCOMP_MODE_STRICT ||
			(argument == SECCOMP_MODE_FILTER && filter)) &&
		       before_seccomp();
	case PR_SET_KEEPCAPS:
	case PR_SET_SECUREBITS:
	case PR_CAPBSET_DROP:
		return before_leaving_context(REASON_CREDENTIALS);
	case PR_CAP_AMBIENT:
		return argument != PR_CAP_AMBIENT_IS_SET &&
		       before_leaving_context(REASON_CREDENTIALS);
	default:
		return false;
	}
}

int wrap_prctl(int option, ...)
{
	long words[4];
	va_list arguments;
	bool paused;
	int rc;

	va_start(arguments, option);
	for (size_t i = 0; i < ARRAY_SIZE(words); i++)
		words[i] = va_arg(arguments, long);
	va_end(arguments);
	paused = before_prctl(option, words[0], words[1]);
	rc = REAL(prctl)(option, words[0], words[1], words[2], words[3]);
	if (paused)
		process_resume();
	return rc;
}

int wrap_clone(int (*run)(void *), void *stack, int flags, void *argument, ...)
{
	void *more[3];
	va_list arguments;

	va_start(arguments, argument);
	for (size_t i = 0; i < ARRAY_SIZE(more); i++)
		more[i] = va_arg(arguments, void *);
	va_end(arguments);
	before_clone((unsigned int)flags);
	return REAL(clone)(run, stack, flags, argument, more[0], more[1], more[2]);
}

pid_t wrap__Fork(void)
{
	pid_t child;

	if (guard.inside || !self_is_owner())
		return REAL(_Fork)();
	process_before_fork();
	child = REAL(_Fork)();
	(child ? process_forked_parent : process_forked_child)();
	return child;
}

enum exec_form {
	EXEC_PATH,
	EXEC_SEARCH,
	EXEC_ENVIRONMENT,
};

/* The list goes on the stack, as a vfork child or a signal handler may be the caller. */
static int exec_list(enum exec_form form, const char *path, const char *first, va_list arguments)
{
	size_t count = 1;
	const char **argv;
	va_list copy;

	va_copy(copy, arguments);
	for (const char *word = first; word; word = va_arg(copy, const char *))
		count++;
	va_end(copy);
	argv = __builtin_alloca(count * sizeof(*argv));
	argv[0] = first;
	for (size_t i = 1; i < count; i++)
		argv[i] = va_arg(arguments, const char *);
	if (form == EXEC_ENVIRONMENT)
		return wrap_execve(path, (WORDS)argv, va_arg(arguments, WORDS));
	return form == EXEC_SEARCH ? wrap_execvp(path, (WORDS)argv) : wrap_execv(path, (WORDS)argv);
}

#define EXEC_LIST(name, form)                                     \
	int wrap_##name(const char *path, const char *first, ...) \
	{                                                         \
		va_list arguments;                                \
		int rc;                                           \
                                                                  \
		va_start(arguments, first);                       \
		rc = exec_list(form, path, first, arguments);     \
		va_end(arguments);                                \
		return rc;                                        \
	}
EXEC_LIST(execl, EXEC_PATH)
EXEC_LIST(execlp, EXEC_SEARCH)
EXEC_LIST(execle, EXEC_ENVIRONMENT)

/* TCP delivers what was written even when no exit handler runs. */
void wrap__exit(int status)
{
	process_finish();
	REAL(_exit)(status);
}

void wrap__Exit(int status)
{
	wrap__exit(status);
}
