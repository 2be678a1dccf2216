/* Loads connections with unread bytes, in one process or two, and checks what becomes of them. */
#include "lanes/loaded.h"

#include <stdio.h>

#include <sys/ioctl.h>

static int unread_bytes(int fd)
{
	int bytes;

	return ioctl(fd, FIONREAD, &bytes) ? -1 : bytes;
}

void await_unread(int fd, int bytes)
{
	assert_eventually(unread_bytes(fd) == bytes);
}

static void take_some(int fd)
{
	expect_pattern(fd, 0, TAKEN);
	await_unread(fd, LOADED - TAKEN);
	assert_on_lane(fd, TAKEN);
}

static void load_end(int fd)
{
	move_end(fd);
	send_pattern(fd, 0, LOADED);
	take_some(fd);
}

struct pair loaded_pair(void)
{
	struct pair pair = new_pair();

	send_pattern(pair.client, 0, LOADED);
	send_pattern(pair.server, 0, LOADED);
	take_some(pair.client);
	take_some(pair.server);
	/* So that only the server's end passes to another program. */
	assert_ok(fcntl(pair.client, F_SETFD, FD_CLOEXEC));
	return pair;
}

struct pair reference_pair(void)
{
	int listener = listen_at(parse_address("127.0.0.1", 0));
	union address address = name_of(listener);
	struct pair pair = { .client = new_socket(AF_INET, SOCK_STREAM) };

	assert_ok(connect(pair.client, ADDRESS(address)));
	pair.server = accept(listener, NULL, NULL);
	ck_assert_int_ge(pair.server, 0);
	assert_ok(close(listener));
	/* What stdio has touched stays on TCP. */
	dprintf(pair.client, "%s", "");
	dprintf(pair.server, "%s", "");
	return pair;
}

void finish_direction(int from, size_t sent, int to, size_t received)
{
	send_pattern(from, sent, TOTAL - sent);
	assert_ok(shutdown(from, SHUT_WR));
	expect_pattern(to, received, TOTAL - received);
	expect_end(to);
}

void finish_pair(struct pair pair)
{
	finish_direction(pair.client, LOADED, pair.server, TAKEN);
	finish_direction(pair.server, LOADED, pair.client, TAKEN);
}

int echo_to_end(int fd)
{
	char chunk[4096];
	ssize_t got;

	while ((got = read(fd, chunk, sizeof(chunk))) > 0)
		if (write(fd, chunk, got) != got)
			return 1;
	return got < 0;
}

void expect_echoed(int fd)
{
	send_pattern(fd, LOADED, TOTAL - LOADED);
	assert_ok(shutdown(fd, SHUT_WR));
	expect_pattern(fd, TAKEN, LOADED - TAKEN);
	expect_pattern(fd, TAKEN, TOTAL - TAKEN);
}

void give_cue(int cue)
{
	ck_assert_int_eq(send(cue, "", 1, MSG_NOSIGNAL), 1);
}

void await_cue(int cue)
{
	ck_assert_msg(receive_byte(cue) == 1, "the other process ended before its cue");
}

struct owner fork_owner(int listener, bool accepts, owner_fn *run, int variant)
{
	int cues[2];
	pid_t pid;

	assert_ok(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, cues));
	pid = fork();
	ck_assert_int_ge(pid, 0);
	assert_ok(close(cues[!pid]));
	if (!pid) {
		int fd = accepts ? accept_from(listener) : connect_to(name_of(listener));

		assert_ok(close(listener));
		load_end(fd);
		give_cue(cues[0]);
		await_cue(cues[0]);
		_exit(run(fd, cues[0], variant));
	}
	return (struct owner){ .pid = pid, .cue = cues[1] };
}

int loaded_with_owner(struct owner *owner, owner_fn *run, int variant)
{
	int listener = new_listener();
	int fd;

	*owner = fork_owner(listener, false, run, variant);
	fd = accept_from(listener);
	assert_ok(close(listener));
	load_end(fd);
	await_cue(owner->cue);
	give_cue(owner->cue);
	return fd;
}
