/* rsocket's tuning files and variables. They are read at the first socket. */
#include "faults/device.h"

#include <stdio.h>
#include <sys/mount.h>
#include <sys/stat.h>

#define DIRECTORY "/etc/rdma/rsocket"

static void make_directory(void)
{
	mkdir("/etc/rdma", 0755);
	assert_ok(unshare(CLONE_NEWNS));
	assert_ok(mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL));
	assert_ok(mount("none", "/etc/rdma", "tmpfs", 0, NULL));
	assert_ok(mkdir(DIRECTORY, 0755));
	assert_ok(chdir(DIRECTORY));
}

static void write_file(const char *name, const char *text)
{
	FILE *file = fopen(name, "w");

	fputs(text, file);
	assert_ok(fclose(file));
}

LAB_TEST(the_files_shape_a_connection_below_the_variables_and_the_options)
{
	struct sidelane_params params;
	int client;

	make_directory();
	write_file("mem_default", "1000000\n");
	write_file("wmem_default", "\xef\xbb\xbf 32768 # small\r\n");
	write_file("sqsize_default", "100");
	write_file("rqsize_default", "200\n");
	write_file("inline_default", "32\n");
	write_file("iomap_size", "7\n");
	setenv("RS_RQ_SIZE", "300", 1);
	setenv("RS_SQ_SIZE", "0", 1);
	setenv("RS_INLINE", "48", 1);
	client = new_socket(AF_INET, SOCK_STREAM);
	set_int(client, SOL_RDMA, RDMA_INLINE, 64);
	params = params_of(pair_up(client, new_listener()).client);
	ck_assert_uint_eq(params.recv_ring, 1 << 20);
	ck_assert_uint_eq(params.send_ring, 32768);
	ck_assert_uint_eq(params.send_queue, 100);
	ck_assert_uint_eq(params.recv_credits, 300);
	ck_assert_uint_eq(params.inline_size, 64);
	ck_assert_uint_eq(params.iomap_entries, 7);
	ck_assert_int_eq(get_int(new_socket(AF_INET, SOCK_STREAM), SOL_RDMA, RDMA_INLINE), 48);
}

LAB_TEST(a_bad_value_is_named_once_and_leaves_the_default)
{
	char line[300];

	make_directory();
	write_file("sqsize_default", "1k\n");
	write_file("rqsize_default", "200\n");
	ck_assert(freopen("errors", "w", stderr));
	new_socket(AF_INET, SOCK_STREAM);
	ck_assert_uint_eq(params_of(new_pair().client).send_queue, 63);
	ck_assert_uint_eq(params_of(new_pair().client).recv_credits, 200);
	read_line("errors", line, sizeof(line));
	ck_assert(strstr(line, DIRECTORY "/sqsize_default has \"1k\""));
	ck_assert_int_eq(lseek(STDERR_FILENO, 0, SEEK_END), strlen(line));
}

LAB_TEST(polling_time_keeps_a_wait_from_sleeping)
{
	struct pair pair;
	long sleeps;

	make_directory();
	write_file("polling_time", "1000000\n");
	pair = new_pair();
	set_timeout(pair.server, SO_RCVTIMEO, 50);
	sleeps = count_sleeps();
	for (int i = 0; i < 10; i++)
		assert_fails(receive_byte(pair.server), EAGAIN);
	ck_assert_int_lt(count_sleeps() - sleeps, 5);
}
