/* A connection on a lane passes to another process or program, with every unread byte. */
#include "lanes/loaded.h"

#include <spawn.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#define SELF "/proc/self/exe"
#define ECHO_OPTION "--echo-fd"
#define LIMIT_OPTION "--limit-fd"

static int limit_waits(int fd)
{
	struct timeval span = { 0, 100000 };

	return setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &span, sizeof(span));
}

/* Given one of those options and a number, this program acts on that fd and runs no test. */
__attribute__((constructor)) static void act_if_asked(int argc, char **argv)
{
	if (argc == 3 && !strcmp(argv[1], ECHO_OPTION))
		_exit(echo_to_end((int)strtol(argv[2], NULL, 10)));
	if (argc == 3 && !strcmp(argv[1], LIMIT_OPTION))
		_exit(limit_waits((int)strtol(argv[2], NULL, 10)));
}

/* The server's end went to a process that has echoed it and ended. */
static void expect_handed_over(struct pair pair, const char *reason)
{
	await_tcp(pair.server, reason);
	assert_ok(close(pair.server));
	expect_end(pair.client);
	assert_ok(close(pair.client));
}

static void expect_child_echoes(struct pair pair, pid_t child, const char *reason)
{
	ck_assert_int_gt(child, 0);
	expect_echoed(pair.client);
	ck_assert_int_eq(reap(child), 0);
	expect_handed_over(pair, reason);
}

/* _Fork runs no fork handlers. */
TEST_LOOP(a_forked_child_carries_on_where_its_parent_stopped, 2)
{
	struct pair pair = loaded_pair();
	pid_t child = _i ? _Fork() : fork();

	if (!child)
		_exit(echo_to_end(pair.server));
	expect_child_echoes(pair, child, "fork");
}

TEST(a_child_that_leaves_a_connection_alone_leaves_its_lane_up)
{
	struct pair pair = loaded_pair();
	pid_t child = fork();

	if (!child)
		exit(0);
	ck_assert_int_eq(reap(child), 0);
	assert_on_lane(pair.client, TAKEN);
	assert_on_lane(pair.server, TAKEN);
	finish_pair(pair);
	assert_lane_carried(pair.server, TOTAL);
}

TEST(a_time_out_that_a_child_sets_holds_for_its_parent)
{
	struct pair pair = new_pair();
	pid_t child;

	send_text(pair.client, "x");
	ck_assert_int_eq(receive_byte(pair.server), 1);
	child = fork();
	if (!child) {
		set_timeout(pair.server, SO_RCVTIMEO, 100);
		_exit(0);
	}
	ck_assert_int_eq(reap(child), 0);
	alarm(PATIENCE_MS / 1000);
	assert_fails(receive_byte(pair.server), EAGAIN);
	assert_lane_carried(pair.server, 1);
}

static void limit_here(int listener)
{
	assert_ok(limit_waits(listener));
}

static void limit_in_a_child(int listener)
{
	pid_t child = fork();

	if (!child)
		_exit(limit_waits(listener));
	ck_assert_int_eq(reap(child), 0);
}

static void limit_in_a_program(int listener)
{
	char number[16];
	char *arguments[] = { SELF, LIMIT_OPTION, number, NULL };
	pid_t child;

	snprintf(number, sizeof(number), "%d", listener);
	assert_ok(fcntl(listener, F_SETFD, 0));
	ck_assert_int_eq(posix_spawn(&child, SELF, NULL, NULL, arguments, environ), 0);
	ck_assert_int_eq(reap(child), 0);
}

TEST_LOOP(a_connection_inherits_the_time_out_that_any_process_gave_its_listener, 3)
{
	void (*const ways[])(int) = { limit_here, limit_in_a_child, limit_in_a_program };
	int listener = new_listener();
	struct pair pair;

	ways[_i](listener);
	pair = pair_up(new_socket(AF_INET, SOCK_STREAM), listener);
	alarm(PATIENCE_MS / 1000);
	assert_fails(receive_byte(pair.server), EAGAIN);
	assert_on_lane(pair.server, 0);
}

static void set_negative_timeout(int fd, int name)
{
	struct timeval span = { -1, 0 };

	assert_ok(setsockopt(fd, SOL_SOCKET, name, &span, sizeof(span)));
}

static void expect_to_wait(struct pair pair)
{
	struct job job;

	job_start(&job, receive_byte, pair.server);
	job_await_sleep(&job);
	send_text(pair.client, "x");
	ck_assert_int_eq(job_join(&job), 1);
}

/* iperf 2 sets one when its sum overflows. */
TEST(a_lane_keeps_a_negative_time_out_until_it_is_lifted)
{
	static char bulk[1 << 16];
	struct pair pair = new_pair();

	alarm(PATIENCE_MS / 1000);
	set_negative_timeout(pair.server, SO_RCVTIMEO);
	set_negative_timeout(pair.server, SO_SNDTIMEO);
	assert_fails(receive_byte(pair.server), EAGAIN);
	send_text(pair.client, "x");
	await_events(pair.server, POLLIN);
	ck_assert_int_eq(receive_byte(pair.server), 1);
	set_timeout(pair.server, SO_RCVTIMEO, 0);
	expect_to_wait(pair);
	assert_on_lane(pair.server, 2);
	while (write(pair.server, bulk, sizeof(bulk)) > 0)
		;
	ck_assert_int_eq(errno, EAGAIN);
}

TEST_LOOP(a_negative_time_out_that_a_child_sets_or_lifts_holds_for_its_parent, 2)
{
	struct pair pair = new_pair();
	bool lifts = _i;
	pid_t child;

	send_text(pair.client, "x");
	ck_assert_int_eq(receive_byte(pair.server), 1);
	if (lifts)
		set_negative_timeout(pair.server, SO_RCVTIMEO);
	child = fork();
	if (!child) {
		if (lifts)
			set_timeout(pair.server, SO_RCVTIMEO, 0);
		else
			set_negative_timeout(pair.server, SO_RCVTIMEO);
		_exit(0);
	}
	ck_assert_int_eq(reap(child), 0);
	alarm(PATIENCE_MS / 1000);
	if (lifts)
		expect_to_wait(pair);
	else
		assert_fails(receive_byte(pair.server), EAGAIN);
	assert_lane_carried(pair.server, 1);
}

enum leaving {
	BY_CLOSING,
	BY_EXITING,
	BY_DYING
};

/* Reads the rest of what was loaded, of which only an error excuses any part. */
static void expect_rest_or_error(int fd)
{
	size_t offset = TAKEN;
	char chunk[4096];
	ssize_t got;

	for (; (got = read(fd, chunk, sizeof(chunk))) > 0; offset += got)
		check_pattern(chunk, offset, got);
	ck_assert_msg(got ? offset <= LOADED : offset == LOADED, "it ended at offset %zu", offset);
}

static int leave_to_child(int fd, int cue, int leaving)
{
	pid_t child = fork();

	if (!child) {
		await_cue(cue);
		if (leaving != BY_DYING)
			_exit(echo_to_end(fd));
		expect_rest_or_error(fd);
		_exit(0);
	}
	if (leaving == BY_EXITING)
		exit(0);
	if (leaving == BY_DYING)
		raise(SIGKILL);
	assert_ok(close(fd));
	give_cue(cue);
	return reap(child) != 0;
}

/* Orphans become our children. */
static int loaded_with_heirs(struct owner *owner, owner_fn *run, int variant)
{
	assert_ok(prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0));
	return loaded_with_owner(owner, run, variant);
}

static void expect_last_child_succeeds(void)
{
	int status;

	ck_assert_int_gt(wait(&status), 0);
	ck_assert_int_eq(status, 0);
}

TEST_LOOP(a_child_gets_every_byte_after_its_parent_closed_or_exited, BY_EXITING + 1)
{
	struct owner owner;
	int fd = loaded_with_heirs(&owner, leave_to_child, _i);

	if (_i == BY_CLOSING)
		await_cue(owner.cue);
	else
		ck_assert_int_eq(reap(owner.pid), 0);
	give_cue(owner.cue);
	expect_echoed(fd);
	expect_end(fd);
	expect_last_child_succeeds();
}

TEST(the_child_of_a_killed_parent_gets_every_byte_or_an_error)
{
	struct owner owner;
	int fd = loaded_with_heirs(&owner, leave_to_child, BY_DYING);

	ck_assert_int_eq(reap(owner.pid), SIGKILL);
	ck_assert(!shutdown(fd, SHUT_WR) || errno == ENOTCONN);
	give_cue(owner.cue);
	expect_rest_or_error(fd);
	expect_last_child_succeeds();
}

static int echo_as_daemon(int fd, int cue, int variant)
{
	(void)cue;
	(void)variant;
	return daemon(1, 1) || echo_to_end(fd);
}

TEST(a_daemon_keeps_the_connection_that_it_had_on_a_lane)
{
	struct owner owner;
	int fd = loaded_with_heirs(&owner, echo_as_daemon, 0);

	ck_assert_int_eq(reap(owner.pid), 0);
	expect_echoed(fd);
	expect_end(fd);
	expect_last_child_succeeds();
}

enum exec_form {
	EXECL,
	EXECLP,
	EXECLE,
	EXECV,
	EXECVP,
	EXECVE,
	EXECVPE,
	FEXECVE,
	EXECVEAT,
	EXEC_FORMS
};

/* The forms that take an environment get an empty one, so their program runs without the shim. */
static int exec_echo(enum exec_form form, const char *path, int fd)
{
	char number[16];
	char *argv[] = { "echo", ECHO_OPTION, number, NULL };
	char *envp[] = { NULL };

	snprintf(number, sizeof(number), "%d", fd);
	switch (form) {
	case EXECL:
		return execl(path, argv[0], argv[1], argv[2], NULL);
	case EXECLP:
		return execlp(path, argv[0], argv[1], argv[2], NULL);
	case EXECLE:
		return execle(path, argv[0], argv[1], argv[2], NULL, envp);
	case EXECV:
		return execv(path, argv);
	case EXECVP:
		return execvp(path, argv);
	case EXECVE:
		return execve(path, argv, envp);
	case EXECVPE:
		return execvpe(path, argv, envp);
	case FEXECVE:
		return fexecve(open(path, O_RDONLY | O_CLOEXEC), argv, envp);
	default:
		return execveat(AT_FDCWD, path, argv, envp, 0);
	}
}

static int become_echo(int fd, int cue, int form)
{
	(void)cue;
	return exec_echo(form, SELF, fd);
}

TEST_LOOP(every_exec_hands_its_own_lanes_bytes_to_the_next_program, EXEC_FORMS)
{
	struct owner owner;
	int fd = loaded_with_owner(&owner, become_echo, _i);

	expect_echoed(fd);
	expect_end(fd);
	ck_assert_int_eq(reap(owner.pid), 0);
}

TEST(every_exec_in_a_child_takes_the_connection_from_its_parents_lane)
{
	for (int form = 0; form < EXEC_FORMS; form++) {
		struct pair pair = loaded_pair();
		pid_t child = fork();

		if (!child)
			_exit(exec_echo(form, SELF, pair.server));
		expect_child_echoes(pair, child, "fork");
	}
}

TEST(a_failed_exec_loses_nothing)
{
	for (int form = 0; form < EXEC_FORMS; form++) {
		struct pair pair = loaded_pair();

		assert_fails(exec_echo(form, "/dev/null", pair.server), EACCES);
		await_tcp(pair.server, "exec");
		finish_pair(pair);
		assert_ok(close(pair.client));
		assert_ok(close(pair.server));
	}
}

/* NOLINTBEGIN(clang-analyzer-security.insecureAPI.vfork,clang-analyzer-unix.Vfork) */
static pid_t vfork_cat(int fd)
{
	pid_t child = vfork();

	if (!child) {
		dup2(fd, STDIN_FILENO);
		dup2(fd, STDOUT_FILENO);
		execl("/bin/cat", "cat", NULL);
		_exit(1);
	}
	return child;
}
/* NOLINTEND(clang-analyzer-security.insecureAPI.vfork,clang-analyzer-unix.Vfork) */

TEST(a_vfork_child_gives_a_lanes_bytes_to_cat)
{
	struct pair pair = loaded_pair();

	assert_ok(fcntl(pair.server, F_SETFD, FD_CLOEXEC));
	expect_child_echoes(pair, vfork_cat(pair.server), "fork");
}

TEST(a_spawn_action_gives_a_lanes_bytes_to_cat)
{
	struct pair pair = loaded_pair();
	posix_spawn_file_actions_t actions;
	char *argv[] = { "cat", NULL };
	pid_t child;

	assert_ok(fcntl(pair.server, F_SETFD, FD_CLOEXEC));
	assert_ok(posix_spawn_file_actions_init(&actions));
	assert_ok(posix_spawn_file_actions_adddup2(&actions, pair.server, STDIN_FILENO));
	assert_ok(posix_spawn_file_actions_adddup2(&actions, pair.server, STDOUT_FILENO));
	assert_ok(posix_spawnp(&child, "cat", &actions, NULL, argv, environ));
	assert_ok(posix_spawn_file_actions_destroy(&actions));
	expect_child_echoes(pair, child, "spawn");
}

enum spawn_form {
	BY_POSIX_SPAWN,
	BY_SYSTEM,
	BY_POPEN,
	SPAWN_FORMS
};

/* Runs a shell command to its end, and returns its status. */
static int run_command(enum spawn_form form, char *command)
{
	char *argv[] = { "sh", "-c", command, NULL };
	FILE *output;
	pid_t child;

	switch (form) {
	case BY_POSIX_SPAWN:
		assert_ok(posix_spawn(&child, "/bin/sh", NULL, NULL, argv, environ));
		return reap(child);
	case BY_SYSTEM:
		return system(command);
	default:
		output = popen(command, "r");
		ck_assert_ptr_nonnull(output);
		return pclose(output);
	}
}

static long check_echo(int fd)
{
	expect_echoed(fd);
	return 0;
}

TEST(a_spawned_program_inherits_a_lanes_bytes)
{
	for (int form = 0; form < SPAWN_FORMS; form++) {
		struct pair pair = loaded_pair();
		char command[64];
		struct job job;

		snprintf(command, sizeof(command), "exec /proc/%d/exe " ECHO_OPTION " %d", getpid(),
			 pair.server);
		job_start(&job, check_echo, pair.client);
		ck_assert_int_eq(run_command(form, command), 0);
		job_join(&job);
		expect_handed_over(pair, "spawn");
	}
}

TEST(a_close_on_exec_socket_keeps_its_lane_through_a_spawn)
{
	struct pair pair = loaded_pair();

	assert_ok(fcntl(pair.server, F_SETFD, FD_CLOEXEC));
	for (int form = 0; form < SPAWN_FORMS; form++) {
		ck_assert_int_eq(run_command(form, "exit 0"), 0);
		assert_on_lane(pair.client, TAKEN);
		assert_on_lane(pair.server, TAKEN);
	}
	finish_pair(pair);
}

TEST(a_passed_fd_brings_a_lanes_bytes_with_it)
{
	struct pair pair;
	int channel[2];
	pid_t child;

	assert_ok(socketpair(AF_UNIX, SOCK_STREAM, 0, channel));
	child = fork();
	if (!child)
		_exit(echo_to_end(carry_fd(channel[1], -1)));
	pair = loaded_pair();
	ck_assert_int_ge(carry_fd(channel[0], pair.server), 0);
	expect_child_echoes(pair, child, "fd-passed");
}
