/* Sidelane's public interface: the rsocket API and what Sidelane adds to it. */
#ifndef SIDELANE_RSOCKET_H
#define SIDELANE_RSOCKET_H

/* The 27 r* calls, SOL_RDMA and its options. Link with -lsidelane to get ours. */
#include <rdma/rsocket.h>
#include <stdint.h>
#include <sys/epoll.h>

#ifdef __cplusplus
extern "C" {
#endif

/* epoll for rsockets and ordinary fds. flags is 0 or EPOLL_CLOEXEC; close the set with rclose. */
int repoll_create(int flags);
int repoll_ctl(int epfd, int op, int fd, struct epoll_event *event);
int repoll_wait(int epfd, struct epoll_event *events, int maxevents, int timeout);

/* Further options at level SOL_RDMA. */
enum {
	SIDELANE_PARAMS = 0x5100,	   /* get: struct sidelane_params, once connected */
	SIDELANE_REASON = 0x5101,	   /* get: why the socket last failed, as a string */
	SIDELANE_REQUIRE_ECE = 0x5102,	   /* get, set: struct sidelane_ece */
	SIDELANE_CONNECT_TIMEOUT = 0x5103, /* get, set: int, in milliseconds */
	SIDELANE_MAX_DATAGRAM = 0x5104,	   /* get: int, the largest payload in bytes */
	SIDELANE_STATS = 0x5105,	   /* get: struct sidelane_stats */
	/* These two are for a TCP socket under the shim in auto or eager mode. */
	SIDELANE_LANE = 0x5106,	   /* get: struct sidelane_lane */
	SIDELANE_CARRIER = 0x5107, /* set: int, an enum sidelane_carrier to start moving to */
};

/* A buffer of this size holds any SIDELANE_REASON. */
#define SIDELANE_REASON_MAX 128

/* Enhanced connection establishment: a vendor's IEEE OUI, and that vendor's option bits. */
struct sidelane_ece {
	uint32_t vendor_id;
	uint32_t options;
};

/* What the two ends agreed. Later releases only append fields; a short buffer gets a prefix. */
struct sidelane_params {
	uint32_t send_ring;	/* bytes */
	uint32_t recv_ring;	/* bytes */
	uint32_t send_queue;	/* writes in flight */
	uint32_t recv_credits;	/* messages that the peer may have in flight */
	uint32_t peer_credits;	/* messages that this end may have in flight */
	uint32_t inline_size;	/* bytes */
	uint32_t iomap_entries; /* buffers that the peer may map */
	uint32_t peer_iomap_entries;
	uint32_t responder_resources;
	uint32_t initiator_depth;
	uint32_t retry_count;
	uint32_t rnr_retry_count;
	uint32_t peer_is_sidelane;
	struct sidelane_ece ece; /* all zero when no option was agreed */
};

/* Counters of one socket. They grow as struct sidelane_params does. */
struct sidelane_stats {
	uint64_t bytes_sent;	 /* handed to the RDMA device */
	uint64_t bytes_received; /* taken from it */
	uint64_t posts;		 /* calls that handed it work */
	uint64_t refused;	 /* connection or address requests turned down */
	uint64_t malformed;	 /* requests and datagrams that failed a check */
	uint64_t dropped_unsent; /* datagrams accepted, whose peer could not be reached */
	uint64_t dropped_lost;	 /* datagrams that never arrived, by their sequence numbers */
	uint64_t handles;	 /* address handles held now */
	uint64_t handle_evictions;
};

enum sidelane_carrier {
	SIDELANE_TCP,
	SIDELANE_RDMA,
	SIDELANE_SHM,
};

/* What carries a TCP connection, and why. It grows as struct sidelane_params does. */
struct sidelane_lane {
	uint32_t carrier;  /* an enum sidelane_carrier */
	uint32_t changing; /* 1 from the start of an attempt or a return until its end */
	uint32_t for_good; /* 1 if it will never move again */
	uint32_t attempts;
	uint32_t moves;
	uint32_t returns;
	uint32_t refused; /* dials that named another connection or failed the proof */
	uint32_t unused;
	uint64_t lane_sent; /* the program's bytes */
	uint64_t lane_received;
	uint64_t tcp_sent; /* all bytes, until for_good */
	uint64_t tcp_received;
	char reason[32]; /* the name of why it is not on a lane; empty while it is */
};

#ifdef __cplusplus
}
#endif

#endif
