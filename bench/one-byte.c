/* Writes and reads single bytes on a file or a pipe, or opens a file, for callgrind to count. */
#include <err.h>
#include <fcntl.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "support.h"

#define COUNT_MAX 10000000

/* Each makes two calls. */
typedef bool pair_of_calls(int to, int from);

static bool pass_byte(int to, int from)
{
	char byte = 0;

	return write(to, &byte, 1) == 1 && read(from, &byte, 1) == 1;
}

static bool open_and_close(int to, int from)
{
	(void)to;
	(void)from;
	return !close(open("/dev/null", O_RDONLY));
}

/* callgrind counts inside this alone, so it must keep its name. Returns the calls made. */
size_t counted(pair_of_calls *calls, int to, int from, size_t pairs);

__attribute__((noinline, used)) size_t counted(pair_of_calls *calls, int to, int from, size_t pairs)
{
	for (size_t i = 0; i < pairs; i++)
		if (!calls(to, from))
			err(1, "a call failed");
	return 2 * pairs;
}

static void open_files(size_t pairs)
{
	printf("count=%zu\n", counted(open_and_close, -1, -1, pairs));
}

static void pass_bytes(int to, int from, size_t pairs)
{
	printf("count=%zu\n", counted(pass_byte, to, from, pairs));
	close(to);
	close(from);
}

static void use_file(size_t pairs)
{
	char path[] = "/tmp/one-byte.XXXXXX";
	int to = mkstemp(path);
	int from = open(path, O_RDONLY);

	if (to < 0 || from < 0 || unlink(path))
		err(1, "%s", path);
	pass_bytes(to, from, pairs);
}

static void use_pipe(size_t pairs)
{
	int ends[2];

	if (pipe(ends))
		err(1, "pipe");
	pass_bytes(ends[1], ends[0], pairs);
}

static void hold_connection(void)
{
	struct sockaddr_in address = { .sin_family = AF_INET,
				       .sin_addr.s_addr = htonl(INADDR_LOOPBACK) };
	struct sockaddr *name = (struct sockaddr *)&address;
	socklen_t size = sizeof(address);
	int listener = socket(AF_INET, SOCK_STREAM, 0);
	int client = socket(AF_INET, SOCK_STREAM, 0);

	if (bind(listener, name, size) || listen(listener, 1) ||
	    getsockname(listener, name, &size) || connect(client, name, size) ||
	    accept(listener, NULL, NULL) < 0)
		err(1, "cannot make a TCP connection");
}

int main(int argc, char **argv)
{
	static const struct command commands[] = {
		{ "file", use_file },
		{ "pipe", use_pipe },
		{ "open", open_files },
		{ NULL, NULL },
	};

	if (argc != 2 || (strcmp(argv[1], "alone") != 0 && strcmp(argv[1], "socket") != 0))
		errx(2,
		     "usage: one-byte alone|socket\n"
		     "With 'socket' it holds a TCP connection. It reads commands: file|pipe|open COUNT");
	if (strcmp(argv[1], "socket") == 0)
		hold_connection();
	obey(commands, COUNT_MAX);
	return 0;
}
