/* Programs that confine themselves, or watch their connection, after it has moved. */
#include "scenarios/peers.h"

#include "core/os.h"

#include <dlfcn.h>
#include <sys/wait.h>

/* Where the kernel's struct tcp_info has these, which glibc's lacks. */
#define BYTES_ACKED_OFFSET 120
#define BYTES_RECEIVED_OFFSET 128
#define TWO_HOURS 7200
#define ADD_AO_KEY 38 /* TCP_AO_ADD_KEY */

/* Returns the client's end, on a lane to a child that echoes each byte once its parent sleeps. */
static int connect_to_slow_echo(pid_t *child)
{
	int listener = new_listener();
	union address address = name_of(listener);
	int client;
	char byte;

	*child = fork();
	if (!*child) {
		int server = accept(listener, NULL, NULL);

		move_end(server);
		while (recv(server, &byte, 1, 0) == 1) {
			if (byte == 's')
				usleep(50000);
			send(server, &byte, 1, 0);
		}
		_exit(0);
	}
	client = new_socket(address.sa.sa_family, SOCK_STREAM);
	assert_ok(connect(client, ADDRESS(address)));
	move_end(client);
	send_text(client, "x");
	expect_text(client, "x");
	assert_lane_carried(client, 1);
	return client;
}

/* In the second round the shim does not see the change, as when another process makes it. */
TEST_LOOP(a_receive_waits_although_no_fds_are_allowed, 2)
{
	struct rlimit before, none;
	pid_t child;
	int client = connect_to_slow_echo(&child);
	char byte;

	assert_ok(getrlimit(RLIMIT_NOFILE, &before));
	none = (struct rlimit){ 0, before.rlim_max };
	set_timeout(client, SO_RCVTIMEO, PATIENCE_MS);
	if ((_i ? os_call(prlimit64, 0, RLIMIT_NOFILE, &none) : setrlimit(RLIMIT_NOFILE, &none)) ||
	    send(client, "s", 1, 0) != 1 || recv(client, &byte, 1, 0) != 1)
		byte = (char)errno;
	assert_ok(setrlimit(RLIMIT_NOFILE, &before));
	ck_assert_int_eq(byte, 's');
	assert_ok(close(client));
	ck_assert_int_eq(reap(child), 0);
}

TEST_LOOP(a_receive_is_woken_although_our_thread_cannot_start_again, !geteuid())
{
	struct rlimit threads;
	pid_t child;
	int client = connect_to_slow_echo(&child);

	assert_ok(getrlimit(RLIMIT_NPROC, &threads));
	assert_ok(setrlimit(RLIMIT_NPROC, &(struct rlimit){ 0, threads.rlim_max }));
	assert_ok(setresuid(NOBODY, NOBODY, 0));
	send_text(client, "s");
	expect_text(client, "s");
	assert_ok(setrlimit(RLIMIT_NPROC, &threads));
	assert_ok(setresuid(0, 0, 0));
	assert_ok(close(client));
	ck_assert_int_eq(reap(child), 0);
}

/* The sanitizers need /proc, and one of them has a thread of its own. */
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
TEST_LOOP(the_last_thread_ends_a_process_that_has_no_proc, !geteuid())
{
	char root[] = "/tmp/sidelane-XXXXXX";
	pid_t child;
	int status;

	ck_assert_ptr_nonnull(mkdtemp(root));
	child = fork();
	if (!child) {
		/* pthread_exit loads this, and could not find it later. */
		dlopen("libgcc_s.so.1", RTLD_NOW);
		talk_on_lane(new_pair());
		assert_ok(chroot(root));
		pthread_exit(NULL);
	}
	assert_eventually(waitpid(child, &status, WNOHANG) == child);
	ck_assert_int_eq(status, 0);
	assert_ok(rmdir(root));
}
#endif

static int kernels_keepidle(int fd)
{
	return os_get_int(fd, IPPROTO_TCP, TCP_KEEPIDLE);
}

/* In the second round the program sets the option only after the move. */
TEST_LOOP(a_lane_probes_its_silent_connection_sooner_than_the_program_asked, 2)
{
	int client = new_socket(AF_INET, SOCK_STREAM);
	struct pair pair;

	set_int(client, IPPROTO_TCP, TCP_KEEPIDLE, TWO_HOURS);
	set_int(client, IPPROTO_TCP, TCP_KEEPINTVL, 75);
	set_int(client, SOL_SOCKET, SO_KEEPALIVE, !_i);
	pair = pair_up(client, new_listener());
	talk_on_lane(pair);
	set_int(client, SOL_SOCKET, SO_KEEPALIVE, 1);
	ck_assert_int_lt(kernels_keepidle(client), 30);
	/* This spaces the probes after the first. */
	ck_assert_int_lt(os_get_int(client, IPPROTO_TCP, TCP_KEEPINTVL), 30);
	ck_assert_int_eq(get_int(client, IPPROTO_TCP, TCP_KEEPINTVL), 75);
	ck_assert_int_eq(get_int(client, IPPROTO_TCP, TCP_KEEPIDLE), TWO_HOURS);
	ask_for(client, SIDELANE_TCP);
	await_tcp(client, "asked");
	ck_assert_int_eq(kernels_keepidle(client), TWO_HOURS);
	ck_assert_int_eq(os_get_int(client, IPPROTO_TCP, TCP_KEEPINTVL), 75);
}

union info {
	struct tcp_info known;
	uint64_t words[BYTES_RECEIVED_OFFSET / 8 + 1];
};

static union info info_of(int fd)
{
	union info info;
	socklen_t size = sizeof(info);

	assert_ok(getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &size));
	return info;
}

#define acked(fd) info_of(fd).words[BYTES_ACKED_OFFSET / 8]
#define received(fd) info_of(fd).words[BYTES_RECEIVED_OFFSET / 8]

TEST(tcp_info_counts_the_bytes_of_a_lane_once)
{
	struct pair pair = new_pair();

	send_pattern(pair.client, 0, 3000);
	expect_pattern(pair.server, 0, 1000);
	assert_on_lane(pair.client, 3000);
	/* The kernel counts the client's SYN as a byte. */
	for (int round = 0; round < 2; round++) {
		assert_eventually(received(pair.server) == 3000);
		assert_eventually(acked(pair.client) == 3000 + 1);
		ask_for(pair.client, SIDELANE_TCP);
		assert_eventually(!lane_of(pair.server).carrier && !lane_of(pair.server).changing);
	}
	expect_pattern(pair.server, 1000, 2000);
}

TEST(tcp_info_tells_when_a_lane_last_carried_bytes)
{
	struct pair pair;

	hold_clock();
	pair = new_pair();
	assert_eventually(info_of(pair.server).known.tcpi_last_data_recv > 100);
	send_text(pair.client, "x");
	expect_text(pair.server, "x");
	assert_on_lane(pair.server, 1);
	ck_assert_uint_lt(info_of(pair.server).known.tcpi_last_data_recv, 100);
	ck_assert_uint_lt(info_of(pair.client).known.tcpi_last_data_sent, 100);
	advance_clock(100);
	ck_assert_uint_ge(info_of(pair.server).known.tcpi_last_data_recv, 100);
}

/* The option counts even if the kernel lacks it, or refuses this empty key. */
TEST(a_connection_with_tcp_ao_stays_on_tcp)
{
	struct pair pair = new_pair();
	char key[288] = { 0 };

	talk_on_lane(pair);
	setsockopt(pair.client, IPPROTO_TCP, ADD_AO_KEY, key, sizeof(key));
	await_tcp(pair.client, "option");
	talk(pair);
}
