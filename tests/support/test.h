/* What all the C tests share: the socket calls under test, and helpers built on them. */
#ifndef SIDELANE_TESTS_TEST_H
#define SIDELANE_TESTS_TEST_H

#include <arpa/inet.h>
#include <check.h>
#include <errno.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <sidelane/rsocket.h>
#include <signal.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define EXIT_SKIP 77
#define NOBODY 65534
#define PATIENCE_MS 15000
#define COUNT(array) (sizeof(array) / sizeof((array)[0]))

/* One face of the sockets: the kernel's, the r* API, or libc under the shim. */
struct api {
	const char *name;
	bool rdma;
	const char *mode;	     /* the shim's, or NULL without it */
	enum sidelane_carrier lanes; /* to which its TCP connections move, if they do */
	int (*socket)(int, int, int);
	int (*bind)(int, const struct sockaddr *, socklen_t);
	int (*listen)(int, int);
	int (*accept)(int, struct sockaddr *, socklen_t *);
	int (*connect)(int, const struct sockaddr *, socklen_t);
	int (*shutdown)(int, int);
	int (*close)(int);
	ssize_t (*recv)(int, void *, size_t, int);
	ssize_t (*recvfrom)(int, void *, size_t, int, struct sockaddr *, socklen_t *);
	ssize_t (*recvmsg)(int, struct msghdr *, int);
	ssize_t (*read)(int, void *, size_t);
	ssize_t (*readv)(int, const struct iovec *, int);
	ssize_t (*send)(int, const void *, size_t, int);
	ssize_t (*sendto)(int, const void *, size_t, int, const struct sockaddr *, socklen_t);
	ssize_t (*sendmsg)(int, const struct msghdr *, int);
	ssize_t (*write)(int, const void *, size_t);
	ssize_t (*writev)(int, const struct iovec *, int);
	int (*poll)(struct pollfd *, nfds_t, int);
	int (*select)(int, fd_set *, fd_set *, fd_set *, struct timeval *);
	int (*getpeername)(int, struct sockaddr *, socklen_t *);
	int (*getsockname)(int, struct sockaddr *, socklen_t *);
	int (*setsockopt)(int, int, int, const void *, socklen_t);
	int (*getsockopt)(int, int, int, void *, socklen_t *);
	int (*fcntl)(int, int, ...);
	int (*epoll_create)(int);
	int (*epoll_ctl)(int, int, int, struct epoll_event *);
	int (*epoll_wait)(int, struct epoll_event *, int, int);
};

/* Each program links one of the face_*.c files, which defines this. */
extern const struct api api;

/* Defines a test and adds it to the program's suite. A looped one gets its index as _i. */
#define TEST_LOOP(name, count)                                         \
	static void name##_body(int _i);                               \
	START_TEST(name)                                               \
	{                                                              \
		begin_lane_checks(__FILE__);                           \
		name##_body(_i);                                       \
		end_lane_checks();                                     \
		release_clock();                                       \
	}                                                              \
	END_TEST                                                       \
	__attribute__((constructor)) static void name##_register(void) \
	{                                                              \
		register_test(name, count);                            \
	}                                                              \
	static void name##_body(__attribute__((unused)) int _i)
#define TEST(name) TEST_LOOP(name, 1)

void register_test(const TTest *test, int count);

#define assert_ok(call) ck_assert_msg((call) == 0, "%s failed: %s", #call, strerror(errno))
#define assert_fails(call, expected)                                                             \
	do {                                                                                     \
		long result_ = (long)(call);                                                     \
		int error_ = errno;                                                              \
		ck_assert_msg(result_ == -1 && error_ == (expected), "%s gave %ld (%s), not %s", \
			      #call, result_, strerror(error_), #expected);                      \
	} while (0)

union address {
	struct sockaddr sa;
	struct sockaddr_in in;
	struct sockaddr_in6 in6;
};

/* Arguments for a call that takes an address. */
#define ADDRESS(address) &(address).sa, address_size(&(address))

struct pair {
	int client;
	int server;
};

/* addresses.c */

/* The address under test: loopback for the kernel, and the RDMA port's otherwise. */
const char *host_text(int family);
union address parse_address(const char *text, in_port_t port);
union address host_address(int family, in_port_t port);
union address any_address(int family, in_port_t port);
union address mapped_address(in_port_t port);
socklen_t address_size(const union address *address);
union address name_of(int fd);
union address peer_of(int fd);
in_port_t port_of(int fd);
void assert_same_address(union address a, union address b);

/* clock.c */

/* The real time. A test may assert that enough of it has passed, but never that little has. */
long now_ms(void);
/* The time that Sidelane sees. */
long sidelane_ms(void);
/*
 * Stops Sidelane's clock, so that none of its deadlines passes however slow the host is. That
 * includes the time-outs of the test's own calls, if Sidelane serves them.
 */
void hold_clock(void);
/* How often the calling thread has read that clock, since a test first held or advanced it. */
extern _Thread_local long clock_readings;
/* Every test ends with this, since an exit may have to wait out a deadline. */
void release_clock(void);
/* Moves the clock forward, held or not, and waits until this process has run the timers now due. */
void advance_clock(long milliseconds);
/* Waits until a process that shares the clock has run the timers that are due. */
void await_timers(pid_t process);
/*
 * Has the service thread do its first work for the lanes on one host, and holds the clock so that
 * no more falls due. TSan sees no lock in a cancelled thread, and would take that work for a race.
 */
void settle_service_thread(void);
/* Sleeps for a millisecond, and advances the clock by as much if it is held. */
void pass_a_millisecond(void);

/* sockets.c */

int new_socket(int family, int type);
int bound_socket(int type, union address address);
int listen_at(union address address);
int new_listener(void);
/* Sends fd over a Unix socket or, if it is -1, receives one. Returns that fd, or -1. */
int carry_fd(int channel, int fd);
/* An address at which nothing listens. */
union address closed_port(int type);
int connect_to(union address address);
int accept_from(int listener);
/* Connects client, and asserts that the connection is carried as the face promises. */
struct pair pair_up(int client, int listener);
struct pair new_pair(void);
void assert_carrier(int fd);
void set_int(int fd, int level, int name, int value);
int get_int(int fd, int level, int name);
void set_timeout(int fd, int name, int milliseconds);
void set_nonblocking(int fd);
int events_now(int fd);
/* Waits for any of these events, and returns all that hold. */
int await_events(int fd, int events);
void send_text(int fd, const char *text);
void expect_text(int fd, const char *text);
void expect_end(int fd);
/* Bytes that depend on their offset, so that a gap or a repeat shows. */
void fill_pattern(void *buffer, size_t offset, size_t size);
void check_pattern(const void *buffer, size_t offset, size_t size);
void send_pattern(int fd, size_t offset, size_t size);
void expect_pattern(int fd, size_t offset, size_t size);
/* Sends the pattern until no more fits, and returns how much did. */
size_t fill_socket(int fd);
struct sidelane_stats stats_of(int fd);
struct sidelane_params params_of(int fd);
void assert_reason(int fd, const char *part);

/* udp.c */

/* A datagram socket with a port on the address under test. */
int new_endpoint(void);
/* Whether the face's datagram sockets are real ones, with RDMA beside the kernel. */
bool has_real_udp(void);
/*
 * For such sockets: exchanges datagrams until RDMA carries them both ways, and holds the clock so
 * that no pause ends that. to is the address of b. Does nothing on other faces.
 */
void acquaint(int a, int b, union address to);
/* Asserts that RDMA has brought a datagram of this size, unless it could only be the kernel. */
void assert_came_by_rdma(int fd, size_t size);
void send_datagram(int fd, const char *text, union address to);
/* Each of these two asserts the same, and returns the sender. */
union address expect_datagram(int fd, const char *text);
union address expect_pattern_datagram(int fd, size_t offset, size_t size);
void send_pattern_datagram(int fd, size_t offset, size_t size, union address to);

/* lanes.c: on a face without lanes, those that return nothing do nothing. */

bool is_auto_mode(void);
struct sidelane_lane lane_of(int fd);
/* Starts a move or a return, and does not wait for it. */
void ask_for(int fd, enum sidelane_carrier carrier);
/* Moves this end, whose peer must be trying too, and waits until it has. */
void move_end(int fd);
void move_pair(struct pair pair);
/*
 * As move_pair, but in auto mode it makes the pair busy instead of asking. Nothing may be unread.
 */
void move_quiet_pair(struct pair pair);
/* As new_pair, but the rings of a lane over RDMA have grown to their usual size. */
struct pair new_wide_pair(void);
/* Asserts that fd is on a lane now, which has carried at least that many bytes in all. */
void assert_on_lane(int fd, size_t bytes);
/* Asserts that lanes have carried at least that many of fd's bytes, wherever it is now. */
void assert_lane_carried(int fd, size_t bytes);
/* Waits until fd has settled on TCP, and asserts the name of the reason. */
void await_tcp(int fd, const char *reason);

/*
 * watch.c: in behaviour/ and scenarios/, a pair that has moved must stay on its lane, and TCP must
 * carry none of its bytes. That is asserted when api.close closes either end, or else after the
 * test.
 */

void begin_lane_checks(const char *test_file);
void end_lane_checks(void);
void watch_lane(struct pair pair);
/* Asserts that fd's connection has kept its lane so far, and lets it return to TCP from now on. */
void allow_return(int fd);
int check_lane_and_close(int fd);

/* system.c */

/* A call running on another thread. */
struct job {
	pthread_t thread;
	long (*run)(int fd);
	long result;
	_Atomic pid_t tid;
	int fd;
	int error;
};

void job_start(struct job *job, long (*run)(int), int fd);
/* Returns once the job's thread sleeps in the kernel. */
void job_await_sleep(struct job *job);
/* Starts a job that sends "x" on fd once the calling thread sleeps in the kernel. */
void job_start_waker(struct job *job, int fd);
bool job_is_in_futex(const struct job *job);
/* Returns its result, with its errno. */
long job_join(struct job *job);
/* Runs after each test. Only a static job may outlive it. */
void assert_jobs_joined(void);
long receive_byte(int fd);
long send_until_error(int fd);
long accept_one(int listener);
void catch_signal(int number, int flags);
extern _Atomic int signals_caught;
/* Reads the first line of a file, which is empty if the file cannot be read. */
void read_line(const char *path, char *line, int size);
/* How often the calling thread has gone to sleep. A signal handler may call this. */
long count_sleeps(void);
/* A system call that passes the shim by. It returns a negative errno on failure. */
long plain_call(long number, long first, long second, long third);
/* Waits for a child, and returns its status as waitpid gives it. */
int reap(pid_t child);
/* Runs the current test again in a new process with this setting, and asserts that it passes. */
void rerun_with(const char *variable, const char *value);
/* Sets the limit on locked memory, and becomes a user whom it binds. */
void limit_locked_memory(size_t bytes);
/* The memory that the kernel counts as pinned by this process. */
long pinned_kib(void);
/* Whether the device is the lab's Soft-iWARP, which counts no packets. */
bool is_iwarp(void);
unsigned long rdma_packets(void);
/* Open fds whose target contains part. */
int count_fds(const char *part);

#define assert_by_polling(condition, text, pause)                            \
	do {                                                                 \
		long until_ = now_ms() + PATIENCE_MS;                        \
		while (!(condition)) {                                       \
			ck_assert_msg(now_ms() < until_, "never: %s", text); \
			pause;                                               \
		}                                                            \
	} while (0)

/* Polls for a condition that another thread or the peer will bring about. */
#define assert_eventually(condition) assert_by_polling(condition, #condition, usleep(1000))
/* Polls for a condition that one of Sidelane's timers will bring about, and advances the clock. */
#define assert_as_time_passes(step_ms, condition) \
	assert_by_polling(condition, #condition, (usleep(1000), advance_clock(step_ms)))

#endif
