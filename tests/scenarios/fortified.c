/* A program built as distributions build them, which calls libc by other names. */
#undef _FORTIFY_SOURCE
#ifdef __OPTIMIZE__ /* libc fortifies nothing without it */
#define _FORTIFY_SOURCE 2
#endif
#undef _FILE_OFFSET_BITS
#define _FILE_OFFSET_BITS 64

#include "support/test.h"

#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/wait.h>

/* The compiler leaves the check to a _chk function only for a size that it cannot know. */
static size_t unknown(size_t size)
{
	volatile size_t hidden = size;

	return hidden;
}

enum call {
	POLL,
	PPOLL,
	READ,
	RECV,
	RECVFROM,
	CALLS
};

/* Waits for or reads an 'x', with room for one entry or byte. */
static bool finds_byte(enum call call, int fd, size_t count)
{
	struct pollfd fds[1] = { { .fd = fd, .events = POLLIN } };
	char got[1] = "";

	switch (call) {
	case POLL:
		return poll(fds, unknown(count), PATIENCE_MS) == 1 && fds[0].revents == POLLIN;
	case PPOLL:
		return ppoll(fds, unknown(count), NULL, NULL) == 1 && fds[0].revents == POLLIN;
	case READ:
		return read(fd, got, unknown(count)) == 1 && got[0] == 'x';
	case RECV:
		return recv(fd, got, unknown(count), 0) == 1 && got[0] == 'x';
	default:
		return recvfrom(fd, got, unknown(count), 0, NULL, NULL) == 1 && got[0] == 'x';
	}
}

TEST(a_fortified_program_polls_and_reads_a_lane)
{
	struct pair pair = new_pair();

	send_text(pair.client, "xxx");
	for (enum call call = 0; call < CALLS; call++)
		ck_assert_msg(finds_byte(call, pair.server, 1), "call %d failed", call);
	assert_on_lane(pair.server, 3);
}

#if defined(_FORTIFY_SOURCE) && !defined(__clang__)
/* Only a _chk function aborts, so this shows that the test above reaches each of them. */
TEST(each_call_of_a_fortified_program_checks_its_buffer)
{
	int fd = new_socket(AF_INET, SOCK_STREAM);

	for (enum call call = 0; call < CALLS; call++) {
		pid_t child = fork();

		if (!child) {
			close(STDERR_FILENO);
			_exit(finds_byte(call, fd, 2));
		}
		ck_assert_int_eq(WTERMSIG(reap(child)), SIGABRT);
	}
}
#endif

TEST(sendfile_to_a_lane_advances_an_unaligned_64_bit_offset)
{
	static char content[30000];
	const off_t start = (1LL << 32) + 4099;
	struct pair pair = new_pair();
	int file = memfd_create("sparse", 0);
	off_t offset = start;

	fill_pattern(content, 0, sizeof(content));
	ck_assert_int_eq(pwrite(file, content, sizeof(content), start), sizeof(content));
	ck_assert_int_eq(sendfile(pair.client, file, &offset, 10001), 10001);
	ck_assert_int_eq(offset, start + 10001);
	ck_assert_int_eq(lseek(file, 0, SEEK_CUR), 0);
	expect_pattern(pair.server, 0, 10001);

	/* Without an offset the file's own advances, and a count beyond its end is cut short. */
	ck_assert_int_eq(lseek(file, offset, SEEK_SET), offset);
	ck_assert_int_eq(sendfile(pair.client, file, NULL, sizeof(content)),
			 sizeof(content) - 10001);
	ck_assert_int_eq(lseek(file, 0, SEEK_CUR), start + sizeof(content));
	expect_pattern(pair.server, 10001, sizeof(content) - 10001);
	assert_on_lane(pair.client, sizeof(content));
}
