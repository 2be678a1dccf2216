/*
 * One end of a busy connection, with a habit that may keep the connection on TCP.
 *
 *   culprit serve|ask IPV4-ADDRESS PORT [HABIT]
 *
 * The client asks a question every millisecond, and the server echoes it. Both check the bytes.
 */
#include <arpa/inet.h>
#include <dlfcn.h>
#include <err.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sched.h>
#include <sidelane/rsocket.h>
#include <signal.h>
#include <spawn.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "core/os.h"

#define LIMIT_SECONDS 100
#define NOBODY 65534
#define BULK 1400000
#define FEW_FDS 64

#define need(condition) ((condition) ? (void)0 : err(1, "%s", #condition))

static const char question[] = "is the same in every round trip";
static size_t message_size = sizeof(question);
static bool waits_raw;
static int fd;

static void set(int level, int name, int value)
{
	need(!setsockopt(fd, level, name, &value, sizeof(value)));
}

/* Returns false at the end of the stream. */
static bool receive(void)
{
	struct pollfd entry = { .fd = fd, .events = POLLIN };
	char got[sizeof(question)];

	for (size_t size = 0; size < message_size;) {
		ssize_t more;

		if (waits_raw)
			os_call(ppoll, &entry, 1);
		more = read(fd, got + size, message_size - size);
		if (!more || (more < 0 && errno != EAGAIN))
			return false;
		size += (size_t)MAX(more, 0);
	}
	need(!memcmp(got, question, message_size));
	return true;
}

static void say(void)
{
	need(write(fd, question, message_size) == (ssize_t)message_size);
}

static void ask(void)
{
	say();
	need(receive());
	usleep(1000);
}

static bool is_on_a_lane(void)
{
	struct sidelane_lane lane;

	return !getsockopt(fd, SOL_RDMA, SIDELANE_LANE, &lane, &(socklen_t){ sizeof(lane) }) &&
	       lane.carrier != SIDELANE_TCP && lane.lane_received;
}

static void wait_raw(void)
{
	need(!fcntl(fd, F_SETFL, O_NONBLOCK));
	waits_raw = true;
}

static void use_single_bytes(void)
{
	message_size = 1;
}

static void drop_first_byte(void)
{
	char rest[sizeof(question) - 1];

	say();
	need(recv(fd, rest, 1, MSG_TRUNC) == 1);
	need(recv(fd, rest, sizeof(rest), MSG_WAITALL) == sizeof(rest));
	need(!memcmp(rest, question + 1, sizeof(rest)));
}

static void write_raw(void)
{
	need(os_call(write, fd, question, message_size) == (int)message_size && receive());
}

static void ban_threads(void)
{
	need(!setrlimit(RLIMIT_NPROC, &(struct rlimit){ 0, 0 }));
}

static void limit_fds(void)
{
	need(!setrlimit(RLIMIT_NOFILE, &(struct rlimit){ FEW_FDS, FEW_FDS }));
}

static void use_up_fds(void)
{
	while (open("/dev/null", O_RDONLY) >= 0)
		continue;
}

static void leave_no_fds(void)
{
	limit_fds();
	use_up_fds();
}

/* That is enough for Sidelane's thread, but not for meeting a peer. */
static void leave_few_fds(void)
{
	leave_no_fds();
	for (int spare = 1; spare <= 8; spare++)
		close(FEW_FDS - spare);
}

static void leave_address_space(rlim_t spare)
{
	char pages[32] = "";
	rlim_t size;

	need(read(open("/proc/self/statm", O_RDONLY), pages, sizeof(pages) - 1) > 0);
	size = strtoul(pages, NULL, 10) * (rlim_t)getpagesize() + spare;
	need(!setrlimit(RLIMIT_AS, &(struct rlimit){ size, size }));
}

/* That leaves too little for the stack of Sidelane's thread. */
static void limit_address_space(void)
{
	leave_address_space(KIB(64));
}

static void leave_no_address_space(void)
{
	leave_address_space(0);
}

/* The kernel must carry these, since its counts are all that the socket's next holder has. */
static void send_bulk(void)
{
	for (size_t size = 0; size < BULK; size += 2 * message_size) {
		need(os_call(write, fd, question, message_size) == (int)message_size);
		need(os_call(recvfrom, fd, (char[sizeof(question)]){ 0 }, message_size,
			     MSG_WAITALL) > 0);
	}
}

/* After 1.4 MB, the connection goes to this same process through a Unix socket. */
static void pass_after_bulk(void)
{
	char space[CMSG_SPACE(sizeof(fd))] __attribute__((aligned(sizeof(long)))) = { 0 };
	struct msghdr message = { .msg_iov = &(struct iovec){ &(char){ 0 }, 1 },
				  .msg_iovlen = 1,
				  .msg_control = space,
				  .msg_controllen = sizeof(space) };
	struct cmsghdr *header = CMSG_FIRSTHDR(&message);
	int ends[2];

	send_bulk();
	*header = (struct cmsghdr){ CMSG_LEN(sizeof(fd)), SOL_SOCKET, SCM_RIGHTS };
	memcpy(CMSG_DATA(header), &fd, sizeof(fd));
	need(!socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
	need(sendmsg(ends[0], &message, 0) == 1 && !close(fd) &&
	     recvmsg(ends[1], &message, 0) == 1);
	pause();
}

static void exec_after_bulk(void)
{
	send_bulk();
	execlp("sleep", "sleep", "100", NULL);
	err(1, "sleep");
}

static void spawn(void)
{
	pid_t child;

	need(!posix_spawnp(&child, "true", NULL, NULL, (char *[]){ (char[]){ "true" }, NULL },
			   environ));
	need(wait(NULL) == child);
}

static void share_with_child(void)
{
	if (!fork()) {
		ask();
		_exit(0);
	}
	need(wait(NULL) > 0);
	ask();
}

/* The lanes return before the fork, which fails here so that this process stays to be looked at. */
static void fail_to_be_daemon(void)
{
	ban_threads();
	need(daemon(1, 1));
}

static void keep_capabilities(void)
{
	need(!prctl(PR_SET_KEEPCAPS, 1));
}

static void change_namespace(void)
{
	need(!unshare(CLONE_FS));
}

static void take_fds(void)
{
	for (int to = 500; to < 520; to++)
		need(dup2(STDIN_FILENO, to) == to);
}

static void lock_memory(void)
{
	need(!mlockall(MCL_FUTURE | MCL_ONFAULT));
}

static void install_filter(void)
{
	struct sock_filter allow = BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW);

	need(!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
	need(!prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){ 1, &allow }));
}

/* As systemd's RestrictAddressFamilies does, before the program and so unseen by the shim. */
static void forbid_netlink(void)
{
	struct sock_filter rules[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_socket, 0, 3),
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args)),
		BPF_JUMP(BPF_JMP | BPF_JEQ, AF_NETLINK, 0, 1),
		BPF_STMT(BPF_RET, SECCOMP_RET_ERRNO | EAFNOSUPPORT),
		BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
	};
	struct sock_fprog filter = { ARRAY_SIZE(rules), rules };

	need(!os_call(prctl, PR_SET_NO_NEW_PRIVS, 1));
	need(!os_call(seccomp, SECCOMP_SET_MODE_FILTER, 0, &filter));
}

static void load_second_libc(void)
{
	need(dlmopen(LM_ID_NEWLM, "libm.so.6", RTLD_NOW));
}

static void use_stdio(void)
{
	need(fdopen(fd, "r+"));
}

static void use_splice(void)
{
	int ends[2];

	say();
	need(!pipe(ends) && splice(fd, NULL, ends[1], NULL, 1, 0) == 1);
}

static void send_urgent(void)
{
	need(send(fd, "!", 1, MSG_OOB) == 1);
}

static void send_zerocopy(void)
{
	need(send(fd, question, message_size, MSG_ZEROCOPY) > 0);
}

static void set_timestamping(void)
{
	set(SOL_SOCKET, SO_TIMESTAMPING, 1 << 4);
}

static void set_async(void)
{
	signal(SIGIO, SIG_IGN);
	need(!fcntl(fd, F_SETFL, O_ASYNC));
}

static void set_class(void)
{
	set(IPPROTO_IP, IP_TOS, 32);
}

static void ask_for_tcp(void)
{
	set(SOL_RDMA, SIDELANE_CARRIER, SIDELANE_TCP);
}

static void shut_down(void)
{
	need(!shutdown(fd, SHUT_WR));
}

static void shut_down_and_wait(void)
{
	ask();
	shut_down();
	pause();
}

static void shut_down_both_ways(void)
{
	need(!shutdown(fd, SHUT_RDWR));
}

static void hang_up(void)
{
	need(!close(fd));
}

static void die(void)
{
	raise(SIGKILL);
}

static void fall_silent(void)
{
}

/* The first acts before any traffic. The second acts once on a lane, and then the traffic stops. */
static const struct habit {
	const char *name;
	void (*first)(void);
	void (*last)(void);
} habits[] = {
	{ "", NULL, NULL },
	{ "wait-raw", wait_raw, NULL },
	{ "single-bytes", use_single_bytes, NULL },
	{ "drop-first-byte", drop_first_byte, NULL },
	{ "write-raw", write_raw, NULL },
	{ "ban-threads", ban_threads, NULL },
	{ "leave-no-fds", leave_no_fds, NULL },
	{ "leave-few-fds", leave_few_fds, NULL },
	{ "limit-address-space", limit_address_space, NULL },
	{ "leave-no-address-space", leave_no_address_space, NULL },
	{ "filter-first", install_filter, NULL },
	{ "forbid-netlink", forbid_netlink, NULL },
	{ "use-up-fds", limit_fds, use_up_fds },
	{ "pass", pass_after_bulk, NULL },
	{ "exec", exec_after_bulk, NULL },
	{ "spawn", NULL, spawn },
	{ "fork", NULL, share_with_child },
	{ "daemon", NULL, fail_to_be_daemon },
	{ "keep-capabilities", NULL, keep_capabilities },
	{ "unshare", NULL, change_namespace },
	{ "take-fds", NULL, take_fds },
	{ "mlockall", NULL, lock_memory },
	{ "filter", NULL, install_filter },
	{ "dlmopen", NULL, load_second_libc },
	{ "fdopen", NULL, use_stdio },
	{ "splice", NULL, use_splice },
	{ "urgent", NULL, send_urgent },
	{ "zerocopy", NULL, send_zerocopy },
	{ "timestamping", NULL, set_timestamping },
	{ "async", NULL, set_async },
	{ "set-class", NULL, set_class },
	{ "ask-for-tcp", NULL, ask_for_tcp },
	{ "shut-down-first", shut_down_and_wait, NULL },
	{ "shut-down", NULL, shut_down },
	{ "shut-down-both-ways", NULL, shut_down_both_ways },
	{ "close", NULL, hang_up },
	{ "die", NULL, die },
	{ "fall-silent", NULL, fall_silent },
	{ "leave-unread", NULL, say },
};

static const struct habit *find_habit(const char *name)
{
	for (size_t i = 0; i < ARRAY_SIZE(habits); i++)
		if (!strcmp(habits[i].name, name))
			return &habits[i];
	errx(2, "no habit is called %s", name);
}

int main(int argc, char **argv)
{
	struct sockaddr_in address = { .sin_family = AF_INET };
	const struct habit *habit = find_habit(argc > 4 ? argv[4] : "");
	bool serves = argc > 1 && !strcmp(argv[1], "serve");

	if (argc < 4 || inet_pton(AF_INET, argv[2], &address.sin_addr) != 1)
		errx(2, "usage: culprit serve|ask IPV4-ADDRESS PORT [HABIT]");
	address.sin_port = htons(strtol(argv[3], NULL, 10));
	alarm(LIMIT_SECONDS);
	fd = socket(AF_INET, SOCK_STREAM, 0);
	if (serves) {
		set(SOL_SOCKET, SO_REUSEADDR, 1);
		need(!bind(fd, (void *)&address, sizeof(address)) && !listen(fd, 1));
		fd = accept(fd, NULL, NULL);
	} else {
		need(!connect(fd, (void *)&address, sizeof(address)));
	}
	set(IPPROTO_TCP, TCP_NODELAY, 1);
	if (habit->first)
		habit->first();
	while (serves && receive())
		say();
	while (!serves && !(habit->last && is_on_a_lane()))
		ask();
	if (habit->last)
		habit->last();
	puts("done");
	fflush(stdout);
	return pause();
}
