/* What peers say on their socket once they have been introduced. */
#include "core/opening.h"
#include "core/os.h"
#include "peer/internal.h"
#include "shm/bell.h"
#include "shm/socket.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>

/* A peer that floods us gets no more than this at a time. */
#define BATCH 64

struct message {
	uint32_t type;
	uint32_t slot;
};

int peer_send(struct peer *peer, enum message_type type, uint32_t slot, int fd)
{
	struct bell_push *push = &peer->pushes[SERVICE_BELL];
	struct message message = { type, slot };
	int rc;

	lock_take(&push->lock);
	rc = push->fd < 0 ? -EPIPE : shm_send(push->fd, &message, sizeof(message), &fd, fd >= 0);
	lock_release(&push->lock);
	return rc;
}

/* Such an fd shows the socket's inode, and can be neither read nor reopened. */
bool peer_show_proof(struct peer *peer, uint32_t slot, int socket)
{
	char path[sizeof("/proc/thread-self/fd/2147483647")];
	int proof;
	int rc;

	snprintf(path, sizeof(path), "/proc/thread-self/fd/%d", socket);
	proof = OPEN_PRIVATE(os_call(openat, AT_FDCWD, path, O_PATH | O_CLOEXEC));
	if (proof < 0)
		return false;
	rc = peer_send(peer, MESSAGE_PROOF, slot, proof);
	os_private_close(proof);
	return !rc;
}

/* Asks no file system's server, which a peer could hold up. */
static bool describe(int fd, struct statx *status)
{
	return !os_call(statx, fd, "", AT_EMPTY_PATH | AT_STATX_DONT_SYNC, STATX_INO, status);
}

/* Takes the fd if it is the kind that closes at once. */
static void take_proof(struct peer *peer, uint32_t slot, int *fd)
{
	int flags = os_fcntl(*fd, F_GETFL, 0);
	struct statx sockets;
	struct statx shown;
	struct owner *owner;

	if (flags < 0 || !(flags & O_PATH))
		return;
	if (slot < peer->arena.plan.slots && describe(*fd, &shown) &&
	    describe(peer->pushes[SERVICE_BELL].fd, &sockets) &&
	    shown.stx_dev_major == sockets.stx_dev_major &&
	    shown.stx_dev_minor == sockets.stx_dev_minor) {
		peer->arena.tenants[slot].proof = (uint32_t)shown.stx_ino;
		owner = peer->arena.tenants[slot].owner;
		if (owner)
			service_schedule(&owner->task, 1);
	}
	os_private_close(*fd);
	*fd = -1;
}

/* If we cannot take one, the peer's later threads share the doorbells that we have. */
static void take_bell(struct peer *peer, uint32_t number, int *fd)
{
	struct bell_push *push = &peer->pushes[peer->pushes_made];

	if (number != peer->pushes_made || number >= BELLS || !shm_bell_works(*fd))
		return;
	lock_take(&push->lock);
	push->fd = *fd;
	lock_release(&push->lock);
	*fd = -1;
	peer->arena.ours.head->bells_known = ++peer->pushes_made;
}

bool peer_take_messages(struct peer *peer)
{
	int rc = sizeof(struct message);

	os_hold_forks();
	for (int i = 0; i < BATCH && rc == sizeof(struct message); i++) {
		struct message message;
		int fds[SHM_FDS];

		rc = shm_receive(peer->pushes[SERVICE_BELL].fd, &message, sizeof(message), fds);
		if (rc == sizeof(message) && message.type == MESSAGE_BELL)
			take_bell(peer, message.slot, &fds[0]);
		else if (rc == sizeof(message) && message.type == MESSAGE_PROOF)
			take_proof(peer, message.slot, &fds[0]);
		shm_close_stranger(fds[0]);
		shm_close_stranger(fds[1]);
	}
	os_release_forks();
	return rc == sizeof(struct message) || rc == -EAGAIN;
}
