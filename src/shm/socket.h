/* The Unix sockets between peers. Their fds are private, and no call waits. */
#ifndef SIDELANE_SHM_SOCKET_H
#define SIDELANE_SHM_SOCKET_H

#include "core/addr.h"

#include <sys/un.h>

/* Every name starts with this, so releases that differ in their shared memory never meet. */
#define SHM_PROTOCOL "sidelane3"
/* The most fds in a message of ours. */
#define SHM_FDS 2

struct shm_name {
	struct sockaddr_un address;
	socklen_t size;
};

/* An abstract name, made of a TCP connection's addresses. server is NULL if NAT has changed it. */
struct shm_name shm_name_of(const union addr *client, const union addr *server);
/* The path of an entry in an open directory, or with "" that of the open file itself. */
struct shm_name shm_name_at(int fd, const char *entry);
int shm_listen(struct shm_name name);
int shm_dial(struct shm_name name);
int shm_accept(int listener);
int shm_open_pair(int fds[2]);
int shm_send(int socket, const void *message, size_t size, const int *fds, size_t fd_count);
/* Returns the message's size, or 0 at the end. fds gets what came with it, or else -1. */
int shm_receive(int socket, void *message, size_t size, int fds[SHM_FDS]);
/* The same without a lock, where only a peer that cheats would send an fd. */
int shm_receive_bytes(int socket, void *message, size_t size, int fds[SHM_FDS]);
bool shm_is_socket(int fd);
/*
 * Closing an fd that another process has sent can block for as long as that process likes, and so
 * can closing a socket in which one is queued. These two leave that to a thread of its own.
 */
void shm_close_stranger(int fd);
void shm_close_socket(int socket);

#endif
