/* The kernel's socket options: the placeholder checks and keeps them, and we act on some. */
#include "core/os.h"
#include "fd/calls.h"
#include "fd/table.h"
#include "tcp/tcp.h"

#include <netinet/tcp.h>
#include <stdlib.h>
#include <sys/time.h>

const struct options options_default = {
	.conn = { .tx_ring = KIB(256),
		  .rx_ring = KIB(256),
		  .depth = CONN_DEPTH,
		  .credits = CONN_CREDITS,
		  .inline_size = CONN_INLINE,
		  .iomaps = 64,
		  .timeout = CONNECT_TIMEOUT },
	.low_water = 1,
	.recv_timeout = NEVER,
	.send_timeout = NEVER,
};

static int kernel_int(int placeholder, int level, int name)
{
	int value = os_get_int(placeholder, level, name);

	return MAX(value, 0);
}

static int64_t kernel_timeout(int placeholder, int name)
{
	struct timeval value = { 0 };
	socklen_t size = sizeof(value);

	os_getsockopt(placeholder, SOL_SOCKET, name, &value, &size);
	return timerisset(&value) ? clock_span(value.tv_sec, value.tv_usec * MICROSECOND) : NEVER;
}

bool options_timeout_is_negative(const void *value, socklen_t size)
{
	struct timeval span = { 0 };

	if (value && size >= sizeof(span))
		memcpy(&span, value, sizeof(span));
	return span.tv_sec < 0;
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
	case OPTION(SOL_SOCKET, SO_RCVTIMEO):
		options->recv_timeout = kernel_timeout(placeholder, name);
		break;
	case OPTION(SOL_SOCKET, SO_SNDTIMEO):
		options->send_timeout = kernel_timeout(placeholder, name);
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

/* A tcp sock has neither, and may be closed in a signal handler. */
void options_free(struct options *options)
{
	if (options->conn.route)
		free(options->conn.route);
	if (options->saved)
		free(options->saved);
}

void options_replay(const struct options *options, int placeholder)
{
	for (unsigned int i = 0; i < options->saved_count; i++) {
		const struct saved_option *saved = &options->saved[i];

		os_setsockopt(placeholder, saved->level, saved->name, saved->value, saved->size);
	}
}

static int set_kernel_option(struct sock *sock, int fd, int level, int name, const void *value,
			     socklen_t size)
{
	struct options *options = &sock->options;
	int64_t option = OPTION(level, name);
	int rc;

	if (option == OPTION(IPPROTO_IPV6, IPV6_V6ONLY) && sock->family == AF_INET6 &&
	    (sock->bound || sock->kind == &kind_connection))
		return -EINVAL;
	rc = make_room_to_save(options);
	if (!rc)
		rc = os_setsockopt(fd, level, name, value, size);
	if (rc)
		return rc;
	save(options, level, name, value, size);
	options_follow(options, fd, level, name);
	if (option == OPTION(SOL_SOCKET, SO_RCVTIMEO) && options_timeout_is_negative(value, size))
		options->recv_timeout = 0;
	if (option == OPTION(SOL_SOCKET, SO_SNDTIMEO) && options_timeout_is_negative(value, size))
		options->send_timeout = 0;
	if (option == OPTION(SOL_SOCKET, SO_SNDBUF))
		options->conn.tx_ring = ring_size(value);
	if (option == OPTION(SOL_SOCKET, SO_RCVBUF)) {
		options->conn.rx_ring = ring_size(value);
		options->rx_ring_chosen = true;
	}
	if (option == OPTION(SOL_SOCKET, SO_RCVLOWAT))
		sock_notify(sock, POLLIN);
	return 0;
}

int call_setsockopt(int fd, int level, int name, const void *value, socklen_t size)
{
	struct sock *sock;
	int rc = sock_enter(fd, &sock);

	if (rc)
		return rc;
	if (sock->kind == &kind_tcp)
		rc = tcp_set_option(sock, fd, level, name, value, size);
	else if (level != SOL_RDMA)
		rc = set_kernel_option(sock, fd, level, name, value, size);
	else if ((int)size <= 0)
		rc = -EINVAL;
	else
		rc = value ? options_set_rdma(sock, name, value, size) : -EFAULT;
	return (int)sock_leave(sock, rc);
}

int options_export(const void *from, size_t from_size, void *value, socklen_t *size)
{
	*size = (socklen_t)MIN(*size, from_size);
	if (*size)
		memcpy(value, from, *size);
	return 0;
}

/* Replaces what the placeholder cannot know. The kernel has checked the arguments. */
static void correct(struct sock *sock, int64_t option, void *value, socklen_t *size)
{
	bool sized = connection_has_stream(sock);
	int answer;

	switch (option) {
	case OPTION(SOL_SOCKET, SO_ERROR):
		sock->kind->poll(sock);
		answer = -sock_take_error(sock);
		break;
	case OPTION(SOL_SOCKET, SO_ACCEPTCONN):
		answer = sock->kind == &kind_listener;
		break;
	case OPTION(SOL_SOCKET, SO_SNDBUF):
		answer = (int)(sized ? sock->conn->params.send_ring : sock->options.conn.tx_ring);
		break;
	case OPTION(SOL_SOCKET, SO_RCVBUF):
		answer = (int)(sized ? sock->conn->params.recv_ring : sock->options.conn.rx_ring);
		break;
	case OPTION(IPPROTO_TCP, TCP_INFO):
		if (*size)
			*(uint8_t *)value = sock->kind == &kind_listener
						    ? TCP_LISTEN
						    : (uint8_t)connection_state(sock);
		return;
	default:
		return;
	}
	options_export(&answer, sizeof(answer), value, size);
}

int call_getsockopt(int fd, int level, int name, void *value, socklen_t *size)
{
	struct sock *sock;
	int rc = sock_enter(fd, &sock);

	if (rc)
		return rc;
	if (sock->kind == &kind_tcp) {
		rc = tcp_get_option(sock, fd, level, name, value, size);
	} else if (level != SOL_RDMA) {
		rc = os_getsockopt(fd, level, name, value, size);
		if (!rc)
			correct(sock, OPTION(level, name), value, size);
	} else if (size && (int)*size < 0) {
		rc = -EINVAL;
	} else {
		rc = size && value ? options_get_rdma(sock, name, value, size) : -EFAULT;
	}
	return (int)sock_leave(sock, rc);
}
