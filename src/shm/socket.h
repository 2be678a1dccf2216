/* The Unix sockets between peers. Their fds are private, and no call waits. */
#ifndef SIDELANE_SHM_SOCKET_H
#define SIDELANE_SHM_SOCKET_H

#include "core/addr.h"

/* The most fds in a message of ours. */
#define SHM_FDS 2

/* These two use an abstract name, which is made of a TCP connection's addresses. */
int shm_listen(const union addr *client, const union addr *server);
int shm_dial(const union addr *client, const union addr *server);
int shm_accept(int listener);
int shm_open_pair(int fds[2]);
int shm_send(int socket, const void *message, size_t size, const int *fds, size_t fd_count);
/* Returns the message's size, or 0 at the end. fds gets what came with it, or else -1. */
int shm_receive(int socket, void *message, size_t size, int fds[SHM_FDS]);
bool shm_is_socket(int fd);
/*
 * Closing an fd that another process has sent can block for as long as that process likes, and so
 * can closing a socket in which one is queued. These two leave that to a thread of its own.
 */
void shm_close_stranger(int fd);
void shm_close_socket(int socket);

#endif
