/* The options of one socket. */
#ifndef SIDELANE_RSOCKET_OPTIONS_H
#define SIDELANE_RSOCKET_OPTIONS_H

#include "rdma/conn.h"

#define OPTIONS_SAVED 24
#define OPTION(level, name) ((int64_t)(level) << 32 | (uint32_t)(name))

/* A kernel option as the program set it, to set again on each accepted socket. */
struct saved_option {
	uint16_t level;
	uint8_t name;
	uint8_t size;
	uint8_t value[16];
};

/* The placeholder socket checks and stores the kernel's options; these are the ones we act on. */
struct options {
	struct conn_config conn;
	bool rx_ring_chosen;
	bool reuse;
	bool v6only;
	bool keepalive;
	int keepidle; /* seconds; 0 until set */
	int low_water;
	struct linger linger;
	int64_t recv_timeout;
	int64_t send_timeout;
	unsigned int saved_count;
	struct saved_option *saved; /* room for OPTIONS_SAVED, or NULL until the first */
};

extern const struct options options_default;

/* Takes over the placeholder's value of one option, if it is one that we act on. */
void options_follow(struct options *options, int placeholder, int level, int name);
int options_inherit(struct options *child, const struct options *listener);
void options_free(struct options *options);
void options_replay(const struct options *options, int placeholder);
/* The kernel takes such a one as no wait at all, but reports it as no limit. */
bool options_timeout_is_negative(const void *value, socklen_t size);
/* Gives a caller as much of a value as its buffer takes. */
int options_export(const void *from, size_t from_size, void *value, socklen_t *size);

/* options_rdma.c: level SOL_RDMA. size has been checked, and value is not NULL. */

struct sock;

int options_set_rdma(struct sock *sock, int name, const void *value, socklen_t size);
int options_get_rdma(struct sock *sock, int name, void *value, socklen_t *size);

#endif
