/* Connects, moves, returns, moves again and closes, with every byte checked. */
#include "faults/life.h"

#include <sys/param.h>

/* Less than fits any socket, as one thread is at both ends. */
#define MESSAGE 20000
#define EXCHANGES 3
/* How long a move may still take once a fault has struck. */
#define GRACE_MS 100
#define DATAGRAM_WAIT_MS 200

long longest_pause_ms;
static bool (*faulty)(void);
static size_t offset;

static void note_pause(long start)
{
	longest_pause_ms = MAX(longest_pause_ms, now_ms() - start);
}

/* A hang ends in EAGAIN. */
static bool works(long result, const char *call)
{
	if (result < 0 && (api.lanes || !faulty() || !errno || errno == EAGAIN))
		ck_abort_msg("%s failed: %s", call, strerror(errno));
	return result >= 0;
}

static bool send_message(int fd)
{
	static char chunk[MESSAGE];
	long start = now_ms();
	ssize_t sent = 0;

	fill_pattern(chunk, offset, MESSAGE);
	for (size_t done = 0; done < MESSAGE && sent >= 0; done += sent)
		sent = api.send(fd, chunk + done, MESSAGE - done, MSG_NOSIGNAL);
	note_pause(start);
	return works(sent, "send");
}

static bool expect_message(int fd)
{
	static char chunk[MESSAGE];
	long start = now_ms();

	for (size_t done = 0; done < MESSAGE;) {
		ssize_t got = api.recv(fd, chunk, MESSAGE - done, 0);

		if (!got)
			ck_abort_msg("the stream ended early");
		if (!works(got, "recv"))
			return false;
		check_pattern(chunk, offset + done, got);
		done += got;
	}
	note_pause(start);
	offset += MESSAGE;
	return true;
}

static bool exchange(struct pair pair)
{
	for (int i = 0; i < EXCHANGES; i++)
		if (!send_message(pair.client) || !expect_message(pair.server) ||
		    !send_message(pair.server) || !expect_message(pair.client))
			return false;
	return true;
}

/* The shim knows nothing of a socket for which it had no memory. */
static bool tries_lane(int fd, enum sidelane_carrier carrier)
{
	struct sidelane_lane lane;
	int value = carrier;

	if (setsockopt(fd, SOL_RDMA, SIDELANE_CARRIER, &value, sizeof(value)))
		return false;
	lane = lane_of(fd);
	if (!lane.carrier && !lane.reason[0])
		ck_abort_msg("it is on TCP for no reason");
	return lane.carrier == api.lanes;
}

static bool try_to_move(struct pair pair)
{
	long until = now_ms() + PATIENCE_MS;

	while (tries_lane(pair.client, api.lanes) + tries_lane(pair.server, api.lanes) < 2) {
		if (faulty())
			until = MIN(until, now_ms() + GRACE_MS);
		if (now_ms() > until) {
			ck_assert_msg(faulty(), "it did not move, and nothing had failed");
			return false;
		}
		usleep(1000);
	}
	return true;
}

static bool use_lanes(struct pair pair)
{
	bool moved = try_to_move(pair);

	exchange(pair);
	send_message(pair.client);
	tries_lane(pair.server, SIDELANE_TCP);
	expect_message(pair.server);
	exchange(pair);
	return try_to_move(pair) && moved;
}

static bool open_socket(int *fd, int type, int patience_ms)
{
	struct timeval span = { patience_ms / 1000, patience_ms % 1000 * 1000L };
	union address address = host_address(AF_INET, 0);

	*fd = api.socket(AF_INET, type, 0);
	if (!works(*fd, "socket"))
		return false;
	return works(api.setsockopt(*fd, SOL_SOCKET, SO_RCVTIMEO, &span, sizeof(span)),
		     "setsockopt") &&
	       works(api.bind(*fd, ADDRESS(address)), "bind");
}

static bool connect_pair(struct pair *pair, int *listener)
{
	struct pollfd entry = { .events = POLLIN };
	union address name;

	if (!open_socket(listener, SOCK_STREAM, PATIENCE_MS) ||
	    !works(api.listen(*listener, 1), "listen") ||
	    !open_socket(&pair->client, SOCK_STREAM, PATIENCE_MS))
		return false;
	name = name_of(*listener);
	if (!works(api.connect(pair->client, ADDRESS(name)), "connect"))
		return false;
	/* A connection that the listening end has lost is never offered. */
	entry.fd = *listener;
	if (faulty() && !api.lanes && api.poll(&entry, 1, GRACE_MS) < 1)
		return false;
	pair->server = api.accept(*listener, NULL, NULL);
	return works(pair->server, "accept");
}

static void close_all(const int *fds, size_t count)
{
	for (size_t i = 0; i < count; i++)
		if (fds[i] >= 0)
			assert_ok(api.close(fds[i]));
}

/* A datagram may be lost to a fault, but not spoiled. */
static bool pass_datagram(int from, int to)
{
	union address name = name_of(to);
	char got[8] = "";

	if (!works(api.sendto(from, "hello", 5, 0, ADDRESS(name)), "sendto"))
		return false;
	for (long until = now_ms() + PATIENCE_MS; api.recv(to, got, sizeof(got), 0) < 0;) {
		if (faulty())
			return false;
		ck_assert_msg(errno == EAGAIN && now_ms() < until, "recv: %s", strerror(errno));
	}
	ck_assert_str_eq(got, "hello");
	return true;
}

static bool use_datagrams(void)
{
	int fds[2] = { -1, -1 };
	bool whole = open_socket(&fds[0], SOCK_DGRAM, DATAGRAM_WAIT_MS) &&
		     open_socket(&fds[1], SOCK_DGRAM, DATAGRAM_WAIT_MS) &&
		     pass_datagram(fds[0], fds[1]) && pass_datagram(fds[1], fds[0]);

	close_all(fds, COUNT(fds));
	return whole;
}

bool live_a_life(bool (*is_faulty)(void), void (*once_connected)(void))
{
	struct pair pair = { -1, -1 };
	int listener = -1;
	bool moved = true;
	bool whole;

	faulty = is_faulty;
	whole = connect_pair(&pair, &listener);
	if (once_connected)
		once_connected();
	if (api.lanes)
		moved = use_lanes(pair);
	whole = whole && exchange(pair) && send_message(pair.client);
	close_all(&pair.client, 1);
	if (whole && expect_message(pair.server) && works(receive_byte(pair.server), "the end"))
		expect_end(pair.server);
	close_all((int[]){ pair.server, listener }, 2);
	return (api.lanes || use_datagrams()) && whole && moved;
}

static bool never(void)
{
	return false;
}

/* The others belong to the process, to a device or to a pool, and come once. */
int count_lasting_fds(void)
{
	return count_fds("socket:") + count_fds("memfd:sidelane (");
}

void assert_recovery(void)
{
	ck_assert(live_a_life(never, NULL));
}

void assert_nothing_is_left(int fds_before)
{
	assert_as_time_passes(20, live_objects == 0);
	/* Two processes of one host stay peers for half a minute after their last lane. */
	assert_as_time_passes(api.rdma ? 20 : 3000, count_lasting_fds() <= fds_before + api.rdma);
}
