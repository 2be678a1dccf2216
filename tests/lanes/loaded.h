/* Connections on a lane with bytes unread in both directions, which a return must not disturb. */
#ifndef SIDELANE_TESTS_LOADED_H
#define SIDELANE_TESTS_LOADED_H

#include "support/test.h"

/* Offsets in each direction's pattern. */
#define TAKEN 1000   /* read on the lane */
#define LOADED 20000 /* written on the lane */
#define TOTAL 30000  /* written by the end of a test */

struct pair loaded_pair(void);
/* A connection that the shim leaves to the kernel. */
struct pair reference_pair(void);
void await_unread(int fd, int bytes);
/* Sends the rest of one direction from these offsets, ends it, and checks all that arrives. */
void finish_direction(int from, size_t sent, int to, size_t received);
void finish_pair(struct pair pair);
/* Returns 0 at the end of the stream or else 1, and calls only read and write. */
int echo_to_end(int fd);
/* Ends the stream of a loaded end whose peer echoes, and checks all that comes back. */
void expect_echoed(int fd);

/* A child that owns one end of a loaded connection. */
struct owner {
	pid_t pid;
	int cue;
};

/* What an owner does. It exits with the result. */
typedef int owner_fn(int fd, int cue, int variant);

/* The child accepts or connects, gives a cue once loaded, and calls run when it gets one. */
struct owner fork_owner(int listener, bool accepts, owner_fn *run, int variant);
/* Sets an owner running, and returns the other end. */
int loaded_with_owner(struct owner *owner, owner_fn *run, int variant);
void give_cue(int cue);
void await_cue(int cue);

#endif
