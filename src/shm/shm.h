/* A link through memory that two processes of one host share. */
#ifndef SIDELANE_SHM_SHM_H
#define SIDELANE_SHM_SHM_H

#include "core/addr.h"
#include "core/link.h"

#define SHM_RING MIB(1)
/* Counted messages in flight. The queue has as many places again, for the other messages. */
#define SHM_CREDITS 1024U
#define SHM_NAME_SIZE 16

/* The owner's lock guards it. link.fd is the Unix socket, which is the doorbell. */
struct shm {
	struct link link;
	struct shm_area *area; /* NULL when closed */
	struct shm_half *ours; /* what we read */
	struct shm_half *theirs;
	uint64_t sent; /* messages, as is taken */
	uint64_t taken;
	int cpu; /* as last told to the peer */
	bool armed;
	bool hung_up;
	uint8_t name[SHM_NAME_SIZE]; /* of the memory, the same at both ends */
};

/* link.c */

/* Returns a sealed memfd, or a negative errno. */
int shm_create(void);
/* Maps a memfd that may be anything. Takes the socket if it succeeds, and never the memfd. */
int shm_open_link(struct shm *shm, int memory, int socket, bool dialler);
/* After this, a message that the peer takes for delivered is in the queue. */
void shm_halt(struct shm *shm);
/* Frees the whole pages among size bytes of the send ring, which must be out of use. */
void shm_trim(struct shm *shm, uint32_t position, uint32_t size);
void shm_close(struct shm *shm);

/* socket.c: the abstract Unix socket that is named after a TCP connection. Its fds are private. */

int shm_listen(const union addr *client, const union addr *server);
int shm_accept(int listener);
int shm_dial(const union addr *client, const union addr *server);
int shm_send_memory(int socket, int memory);
int shm_receive_memory(int socket);
/* Returns how many rings it took, or 0 if the peer has gone or has sent more than rings. */
int shm_take_rings(int socket);
/*
 * Closing an fd that another process has sent can block for as long as that process likes, and so
 * can closing a socket in which one is queued. These two leave that to a thread of its own.
 */
void shm_close_stranger(int fd);
void shm_close_socket(int socket);

#endif
