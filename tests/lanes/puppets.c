/* Starts, stops and kills puppets, and carries out their orders. */
#include "lanes/puppets.h"

#include "core/os.h"

#include <glob.h>
#include <linux/sockios.h>
#include <semaphore.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>

#define UNUSED __attribute__((unused))
/* Tells a puppet that has called exec the fd of the table, and its own place in that. */
#define RESUME_VARIABLE "SIDELANE_TEST_PUPPET"

/* The semaphores guard the order and the answer. The other fields are the test's alone. */
struct puppet {
	sem_t ordered;
	sem_t answered;
	struct order order;
	struct answer answer;
	pid_t pid; /* 0 once it is reaped */
	bool stopped;
	bool dead;
	enum death death;
};

/* The table is in a memfd, which every puppet inherits and keeps through exec. */
static struct puppet *puppets;
static int table_fd;
static int started;
static int own_place;

static void serve(int place, bool after_exec) __attribute__((noreturn));

static long without_delay(int fd)
{
	int on = 1;

	return fd < 0 || setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on)) ? -1 : fd;
}

static long do_connect(const struct order *order, struct answer *answer UNUSED)
{
	union address address = name_of(order->fd);
	int fd = socket(AF_INET, SOCK_STREAM, 0);

	return connect(fd, ADDRESS(address)) ? -1 : without_delay(fd);
}

static long do_accept(const struct order *order, struct answer *answer UNUSED)
{
	return without_delay(accept(order->fd, NULL, NULL));
}

static long do_send(const struct order *order, struct answer *answer UNUSED)
{
	static char chunk[RECEIVE_MAX];
	long total = 0;

	while ((size_t)total < order->size) {
		size_t size = MIN(order->size - total, sizeof(chunk));
		ssize_t sent;

		fill_pattern(chunk, order->offset + total, size);
		sent = send(order->fd, chunk, size, order->flags);
		if (sent < 0)
			return total ? total : -1;
		total += sent;
		if ((size_t)sent < size)
			break;
	}
	return total;
}

/* The system calls are raw, so that the shim gets no chance to look at the connection. */
static long do_transmit(const struct order *order, struct answer *answer UNUSED)
{
	long until = now_ms() + PATIENCE_MS;
	int unsent = 0;

	while (!os_call(ioctl, order->fd, SIOCOUTQNSD, &unsent) && unsent &&
	       !(os_events(order->fd, 0) & POLLHUP) && now_ms() < until)
		usleep(200);
	return 0;
}

static long do_recv(const struct order *order, struct answer *answer)
{
	static char got[RECEIVE_MAX], wanted[RECEIVE_MAX];
	ssize_t size = recv(order->fd, got, MIN(order->size, sizeof(got)), order->flags);

	if (size > 0) {
		fill_pattern(wanted, order->offset, size);
		answer->garbled = memcmp(got, wanted, size) != 0;
	}
	return size;
}

static long do_poll(const struct order *order, struct answer *answer UNUSED)
{
	struct pollfd entry = { .fd = order->fd, .events = (short)order->flags };

	return poll(&entry, 1, order->waits ? -1 : 0) < 0 ? -1 : entry.revents;
}

static long do_watch(const struct order *order, struct answer *answer UNUSED)
{
	struct epoll_event event = { .events = order->flags };
	int set = epoll_create1(EPOLL_CLOEXEC);

	return epoll_ctl(set, EPOLL_CTL_ADD, order->fd, &event) ? -1 : set;
}

static long do_epoll(const struct order *order, struct answer *answer UNUSED)
{
	struct epoll_event event;
	int count = epoll_wait(order->fd, &event, 1, order->waits ? -1 : 0);

	return count <= 0 ? count : (long)event.events;
}

static long do_so_error(const struct order *order, struct answer *answer UNUSED)
{
	int error;
	socklen_t size = sizeof(error);

	return getsockopt(order->fd, SOL_SOCKET, SO_ERROR, &error, &size) ? -1 : error;
}

static long do_shutdown(const struct order *order, struct answer *answer UNUSED)
{
	return shutdown(order->fd, order->flags);
}

static long do_linger_zero(const struct order *order, struct answer *answer UNUSED)
{
	struct linger linger = { 1, 0 };

	return setsockopt(order->fd, SOL_SOCKET, SO_LINGER, &linger, sizeof(linger));
}

static long do_set_cloexec(const struct order *order, struct answer *answer UNUSED)
{
	return fcntl(order->fd, F_SETFD, FD_CLOEXEC);
}

static long do_close(const struct order *order, struct answer *answer UNUSED)
{
	return close(order->fd);
}

static long do_ask(const struct order *order, struct answer *answer UNUSED)
{
	return setsockopt(order->fd, SOL_RDMA, SIDELANE_CARRIER, &order->flags, sizeof(int));
}

static long do_get_lane(const struct order *order, struct answer *answer)
{
	socklen_t size = sizeof(answer->lane);

	return getsockopt(order->fd, SOL_RDMA, SIDELANE_LANE, &answer->lane, &size);
}

static long do_system(const struct order *order UNUSED, struct answer *answer UNUSED)
{
	return system("exit 0"); /* NOLINT(cert-env33-c) */
}

static long do_keep_alive(const struct order *order, struct answer *answer UNUSED)
{
	long until = now_ms() + PATIENCE_MS;

	while (now_ms() < until)
		if (setsockopt(order->fd, SOL_SOCKET, SO_KEEPALIVE, &(int){ 1 }, sizeof(int)))
			return -1;
	return 0;
}

static long do_pass_fd(const struct order *order, struct answer *answer UNUSED)
{
	int ends[2];
	int copy;

	if (socketpair(AF_UNIX, SOCK_STREAM, 0, ends) || carry_fd(ends[0], order->fd) < 0)
		return -1;
	copy = carry_fd(ends[1], -1);
	return dup2(copy, order->fd) < 0 || close(copy) || close(ends[0]) ? -1 : close(ends[1]);
}

static long do_exec(const struct order *order, struct answer *answer UNUSED)
{
	char where[32];

	snprintf(where, sizeof(where), "%d %d", table_fd, own_place);
	setenv(RESUME_VARIABLE, where, 1);
	if (order->flags == WITHOUT_SHIM)
		unsetenv("LD_PRELOAD");
	return execl("/proc/self/exe", "puppet", NULL);
}

static long do_fork(const struct order *order, struct answer *answer UNUSED)
{
	pid_t child = fork();

	if (!child)
		serve(order->flags, false);
	return child;
}

static long do_end(const struct order *order, struct answer *answer UNUSED)
{
	if (order->flags == BY_EXIT)
		exit(0);
	if (order->flags == BY_POSIX_EXIT)
		_exit(0);
	setrlimit(RLIMIT_CORE, &(struct rlimit){ 0 });
	abort();
}

static const struct {
	const char *name;
	long (*run)(const struct order *order, struct answer *answer);
} verbs[] = {
#define X(symbol, name) { #name, do_##name },
	VERBS(X)
#undef X
};

const char *verb_name(enum verb verb)
{
	return verbs[verb].name;
}

struct answer obey(struct order order)
{
	struct answer answer = { 0 };

	signals_caught = 0;
	answer.result = verbs[order.verb].run(&order, &answer);
	answer.error = answer.result < 0 ? errno : 0;
	answer.signals = signals_caught;
	return answer;
}

static void count_sigpipe(int number UNUSED)
{
	signals_caught++;
}

/* After an exec this runs outside Check, so it must assert nothing. */
static void serve(int place, bool after_exec)
{
	struct puppet *self = &puppets[place];

	own_place = place;
	signal(SIGPIPE, count_sigpipe);
	if (after_exec) {
		self->answer = (struct answer){ 0 };
		sem_post(&self->answered);
	}
	for (;;) {
		if (sem_wait(&self->ordered))
			continue;
		self->answer = obey(self->order);
		sem_post(&self->answered);
	}
}

static bool map_table(void)
{
	puppets = mmap(NULL, PUPPETS_MAX * sizeof(*puppets), PROT_READ | PROT_WRITE, MAP_SHARED,
		       table_fd, 0);
	return puppets != MAP_FAILED;
}

__attribute__((constructor)) static void resume_after_exec(void)
{
	char *where = getenv(RESUME_VARIABLE);

	if (!where)
		return;
	table_fd = (int)strtol(where, &where, 10);
	if (!map_table())
		abort();
	serve((int)strtol(where, NULL, 10), true);
}

static int next_place(void)
{
	if (!puppets) {
		table_fd = memfd_create("puppets", 0);
		assert_ok(ftruncate(table_fd, PUPPETS_MAX * sizeof(*puppets)));
		ck_assert(map_table());
		/* A puppet's orphans become the test's children, so that it can reap them. */
		assert_ok(prctl(PR_SET_CHILD_SUBREAPER, 1));
	}
	ck_assert_int_lt(started, PUPPETS_MAX);
	puppets[started] = (struct puppet){ 0 };
	assert_ok(sem_init(&puppets[started].ordered, true, 0));
	assert_ok(sem_init(&puppets[started].answered, true, 0));
	return started++;
}

static struct puppet *adopt(int place, long pid)
{
	ck_assert_msg(pid > 0, "a fork failed, or did not return");
	puppets[place].pid = (pid_t)pid;
	return &puppets[place];
}

struct puppet *puppet_start(void)
{
	int place = next_place();

	return adopt(place, obey((struct order){ DO_FORK, .flags = place }).result);
}

struct puppet *puppet_fork(struct puppet *parent)
{
	int place = next_place();

	puppet_order(parent, (struct order){ DO_FORK, .flags = place });
	return adopt(place, puppet_answer(parent).result);
}

pid_t puppet_pid(const struct puppet *puppet)
{
	return puppet->pid;
}

int puppet_number(const struct puppet *puppet)
{
	return (int)(puppet - puppets);
}

void puppet_order(struct puppet *puppet, struct order order)
{
	puppet->order = order;
	sem_post(&puppet->ordered);
}

struct answer puppet_answer(struct puppet *puppet)
{
	struct timespec until;

	clock_gettime(CLOCK_REALTIME, &until);
	until.tv_sec += PATIENCE_MS / 1000;
	if (sem_timedwait(&puppet->answered, &until))
		return (struct answer){ .result = -1, .error = NO_ANSWER };
	return puppet->answer;
}

/* A state is a letter of /proc/PID/stat. */
static bool are_all_threads_in(const struct puppet *puppet, char state)
{
	char pattern[64];
	bool all = true;
	glob_t found;

	snprintf(pattern, sizeof(pattern), "/proc/%d/task/*/stat", puppet->pid);
	if (glob(pattern, 0, NULL, &found))
		return false;
	for (size_t i = 0; i < found.gl_pathc; i++) {
		char line[128];
		const char *name_end;

		read_line(found.gl_pathv[i], line, sizeof(line));
		name_end = strrchr(line, ')');
		all &= name_end && name_end[2] == state;
	}
	globfree(&found);
	return all;
}

void puppet_await_sleep(struct puppet *puppet)
{
	assert_by_polling(are_all_threads_in(puppet, 'S'), "the puppet sleeps", usleep(100));
}

void puppet_stop(struct puppet *puppet)
{
	assert_ok(kill(puppet->pid, SIGSTOP));
	assert_by_polling(are_all_threads_in(puppet, 'T'), "the puppet stops", usleep(100));
	puppet->stopped = true;
}

void puppet_continue(struct puppet *puppet)
{
	assert_ok(kill(puppet->pid, SIGCONT));
	puppet->stopped = false;
}

bool puppet_is_stopped(const struct puppet *puppet)
{
	return puppet->stopped;
}

/* A pidfd is readable once the last thread has gone, by when the kernel has closed every fd. */
bool puppet_end(struct puppet *puppet, enum death death)
{
	struct pollfd process = { .fd = os_call(pidfd_open, puppet->pid, 0), .events = POLLIN };

	ck_assert_msg(process.fd >= 0, "pidfd_open: %s", strerror(-process.fd));
	puppet->death = death;
	if (death == BY_KILL)
		assert_ok(kill(puppet->pid, SIGKILL));
	else
		puppet_order(puppet, (struct order){ DO_END, .flags = death });
	puppet->dead = poll(&process, 1, PATIENCE_MS) == 1;
	puppet->stopped = false;
	assert_ok(close(process.fd));
	return puppet->dead;
}

void puppet_reap(struct puppet *puppet)
{
	static const int signals[DEATHS] = { [BY_ABORT] = SIGABRT, [BY_KILL] = SIGKILL };
	int status;

	if (waitpid(puppet->pid, &status, 0) < 0) {
		ck_assert_int_eq(errno, ECHILD);
		return;
	}
	puppet->pid = 0;
	ck_assert_int_eq(status & ~WCOREFLAG, signals[puppet->death]);
}

/* Parents come before their children in the table. */
void dismiss_puppets(void)
{
	for (int i = 0; i < started; i++) {
		if (!puppets[i].dead)
			ck_assert(puppet_end(&puppets[i], BY_KILL));
		if (puppets[i].pid)
			puppet_reap(&puppets[i]);
	}
	started = 0;
}
