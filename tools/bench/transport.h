/* The socket calls of libc and of the r* API behind one table, with what each says it carried. */
#ifndef SIDELANE_BENCH_TRANSPORT_H
#define SIDELANE_BENCH_TRANSPORT_H

#include "plan.h"

#include <sidelane/rsocket.h>

#define CARRIER_BIT(carrier) (1U << (carrier))

/* One end's counters. Only received bytes count, as a lane that returns sends some again on TCP. */
struct carriage {
	uint64_t fast_bytes; /* received by a lane or by RDMA */
	uint64_t posts;
	uint64_t carriers; /* a CARRIER_BIT for each that was seen, other than TCP */
	bool hopeless;	   /* it is on TCP for good */
	char reason[32];   /* why it is on TCP */
};

struct transport {
	int (*socket)(int domain, int type, int protocol);
	int (*bind)(int fd, const struct sockaddr *address, socklen_t size);
	int (*listen)(int fd, int backlog);
	int (*accept)(int fd, struct sockaddr *address, socklen_t *size);
	int (*connect)(int fd, const struct sockaddr *address, socklen_t size);
	int (*getsockname)(int fd, struct sockaddr *address, socklen_t *size);
	int (*setsockopt)(int fd, int level, int name, const void *value, socklen_t size);
	ssize_t (*send)(int fd, const void *data, size_t size, int flags);
	ssize_t (*recv)(int fd, void *data, size_t size, int flags);
	ssize_t (*recvfrom)(int fd, void *data, size_t size, int flags, struct sockaddr *from,
			    socklen_t *from_size);
	int (*shutdown)(int fd, int how);
	int (*close)(int fd);
	struct carriage (*carriage)(int fd);
	/* Puts into words why a call on fd, which may be -1, has just failed. */
	void (*explain)(int fd, int error, char text[SIDELANE_REASON_MAX]);
};

const struct transport *transport_for(const struct plan *plan);

#endif
