/* Peers for the scenarios: those that the shim sees, and plain ones that it cannot. */
#ifndef SIDELANE_TESTS_PEERS_H
#define SIDELANE_TESTS_PEERS_H

#include "support/test.h"

#include <sys/resource.h>
#include <sys/syscall.h>

/* A connection on which nothing has started a move. */
struct pair unmoved_pair(int listener);
/* Sends a few bytes each way. */
void talk(struct pair pair);
/* Moves the pair, and asserts that the lane carries bytes each way. */
void talk_on_lane(struct pair pair);
void assert_never_moved(int fd);

/* Listens on the host's address, and fills that in with the port. */
int plain_listener(union address *address);
/* A listener for a crowd, in a process whose limit on fds becomes the one given. */
int roomy_listener(union address *address, bool plain, int backlog, rlim_t fds);
int plain_accept(int listener);
int plain_connect(union address address);
void plain_send(int fd, const char *text);
void plain_expect(int fd, const char *text);

#endif
