/* The kernel's socket options: the placeholder checks and keeps them, and we act on some. */
#include "core/os.h"
#include "rsocket/rsock.h"

#include <stdlib.h>

static int kernel_int(int placeholder, int level, int name)
{
	int value = os_get_int(placeholder, level, name);

	return MAX(value, 0);
}

void options_follow(struct options *options, int placeholder, int level, int name)
{
	socklen_t size = sizeof(options->linger);

	switch (OPTION(level, name)) {
	case OPTION(SOL_SOCKET, SO_REUSEADDR):
		options->reuse = kernel_int(placeholder, level, name);
		break;
	case OPTION(SOL_SOCKET, SO_KEEPALIVE):
		options->keepalive = kernel_int(placeholder, level, name);
		break;
	case OPTION(SOL_SOCKET, SO_RCVLOWAT):
		options->low_water = MAX(kernel_int(placeholder, level, name), 1);
		break;
	case OPTION(SOL_SOCKET, SO_LINGER):
		os_getsockopt(placeholder, level, name, &options->linger, &size);
		break;
	case OPTION(IPPROTO_TCP, TCP_KEEPIDLE):
		options->keepidle = kernel_int(placeholder, level, name);
		break;
	case OPTION(IPPROTO_IP, IP_TOS):
	case OPTION(IPPROTO_IPV6, IPV6_TCLASS):
		options->conn.tos = (uint8_t)kernel_int(placeholder, level, name);
		break;
	case OPTION(IPPROTO_IPV6, IPV6_V6ONLY):
		options->v6only = kernel_int(placeholder, level, name);
		break;
	default:
		break;
	}
}

/* Doubled, as by the kernel, whose own ceiling does not apply to a ring. */
static uint32_t ring_size(const void *value)
{
	uint32_t asked;

	memcpy(&asked, value, sizeof(asked));
	return round_up_pow2(2 * CLAMP(asked, RING_MIN / 2, RING_MAX / 2));
}

static void save(struct options *options, int level, int name, const void *value, socklen_t size)
{
	struct saved_option saved = { (uint16_t)level, (uint8_t)name, (uint8_t)size, { 0 } };
	unsigned int i = 0;

	if (!value || size > sizeof(saved.value) || saved.level != level || saved.name != name)
		return;
	memcpy(saved.value, value, size);
	while (i < options->saved_count &&
	       (options->saved[i].level != level || options->saved[i].name != name))
		i++;
	if (i == OPTIONS_SAVED)
		return;
	options->saved[i] = saved;
	options->saved_count = MAX(options->saved_count, i + 1);
}

static int make_room_to_save(struct options *options)
{
	if (!options->saved)
		options->saved = calloc(OPTIONS_SAVED, sizeof(*options->saved));
	return options->saved ? 0 : -ENOMEM;
}

int options_inherit(struct options *child, const struct options *listener)
{
	*child = *listener;
	child->conn.route = NULL;
	child->saved = NULL;
	if (!listener->saved)
		return 0;
	if (make_room_to_save(child))
		return -ENOMEM;
	memcpy(child->saved, listener->saved, listener->saved_count * sizeof(*child->saved));
	return 0;
}

void options_replay(const struct options *options, int placeholder)
{
	for (unsigned int i = 0; i < options->saved_count; i++) {
		const struct saved_option *saved = &options->saved[i];

		os_setsockopt(placeholder, saved->level, saved->name, saved->value, saved->size);
	}
}

int options_set(struct sock *sock, int fd, int level, int name, const void *value, socklen_t size)
{
	struct rsock *rs = rsock_of(sock);
	struct options *options = &rs->options;
	int64_t option = OPTION(level, name);
	int rc;

	if (level == SOL_RDMA)
		return (int)size <= 0 ? -EINVAL
		       : value	      ? options_set_rdma(rs, name, value, size)
				      : -EFAULT;
	if (option == OPTION(IPPROTO_IPV6, IPV6_V6ONLY) && rs->family == AF_INET6 &&
	    (rs->bound || sock->kind == &kind_connection))
		return -EINVAL;
	rc = make_room_to_save(options);
	if (!rc)
		rc = os_setsockopt(fd, level, name, value, size);
	if (rc)
		return rc;
	save(options, level, name, value, size);
	options_follow(options, fd, level, name);
	if (option == OPTION(SOL_SOCKET, SO_RCVTIMEO) || option == OPTION(SOL_SOCKET, SO_SNDTIMEO))
		option_follow_timeout(sock, fd, name, value, size);
	if (option == OPTION(SOL_SOCKET, SO_SNDBUF))
		options->conn.tx_ring = options->conn.ring_max[SIDE_TX] = ring_size(value);
	if (option == OPTION(SOL_SOCKET, SO_RCVBUF)) {
		options->conn.rx_ring = options->conn.ring_max[SIDE_RX] = ring_size(value);
		options->rx_ring_chosen = true;
	}
	if (option == OPTION(SOL_SOCKET, SO_RCVLOWAT))
		sock_notify(sock, POLLIN);
	return 0;
}

/* Replaces what the placeholder cannot know. The kernel has checked the arguments. */
static void correct(struct rsock *rs, int64_t option, void *value, socklen_t *size)
{
	bool sized = connection_has_stream(rs);
	int answer;

	switch (option) {
	case OPTION(SOL_SOCKET, SO_ERROR):
		rs->sock.kind->poll(&rs->sock);
		answer = -rsock_take_error(rs);
		break;
	case OPTION(SOL_SOCKET, SO_ACCEPTCONN):
		answer = rs->sock.kind == &kind_listener;
		break;
	case OPTION(SOL_SOCKET, SO_SNDBUF):
		answer = (int)(sized ? rs->conn->params.send_ring : rs->options.conn.tx_ring);
		break;
	case OPTION(SOL_SOCKET, SO_RCVBUF):
		answer = (int)(sized ? rs->conn->params.recv_ring : rs->options.conn.rx_ring);
		break;
	case OPTION(IPPROTO_TCP, TCP_INFO):
		if (*size)
			*(uint8_t *)value = rs->sock.kind == &kind_listener
						    ? TCP_LISTEN
						    : (uint8_t)connection_state(rs);
		return;
	default:
		return;
	}
	option_export(&answer, sizeof(answer), value, size);
}

int options_get(struct sock *sock, int fd, int level, int name, void *value, socklen_t *size)
{
	struct rsock *rs = rsock_of(sock);
	int rc;

	if (level == SOL_RDMA && size && (int)*size < 0)
		return -EINVAL;
	if (level == SOL_RDMA)
		return size && value ? options_get_rdma(rs, name, value, size) : -EFAULT;
	rc = os_getsockopt(fd, level, name, value, size);
	if (!rc)
		correct(rs, OPTION(level, name), value, size);
	return rc;
}
