/*
 * Lets an end on this host vouch for its link, so that it can move before it has sent anything. It
 * listens on a Unix socket that is named after the link, and the kernel tells the peer its user.
 */
#include "core/os.h"
#include "peer/peer.h"
#include "remote/internal.h"
#include "shm/socket.h"

#include <fcntl.h>
#include <sys/stat.h>

#define NAME_START "sidelane-link "
/* The kernel has a fixed inode for the first user namespace, in which every user has a number. */
#define FIRST_NAMESPACE 0xeffffffdU

static struct shm_name name_of(const struct remote *remote, bool by_dialler)
{
	struct shm_name name = { .address.sun_family = AF_UNIX };
	char *text = stpcpy(name.address.sun_path + 1, NAME_START);

	wire_make_name((uint8_t *)text, &remote->meeting.transcript, by_dialler);
	name.size = (socklen_t)(text + TOKEN_SIZE - (char *)&name.address);
	return name;
}

bool vouch_begin(struct remote *remote)
{
	remote->voucher = shm_listen(name_of(remote, remote->lane.flow->accepted));
	return remote->voucher >= 0;
}

void vouch_end(struct remote *remote)
{
	shm_close_socket(remote->voucher);
	remote->voucher = -1;
}

static bool may_act_as(uid_t user, uid_t other)
{
	struct statx status;

	return peer_user_rules(user, other) ||
	       (user == other &&
		!os_call(statx, AT_FDCWD, "/proc/self/ns/user", 0, STATX_INO, &status) &&
		status.stx_ino == FIRST_NAMESPACE);
}

/* Each of the users that pass could take either end's socket anyway. */
bool vouch_is_good(const struct remote *remote)
{
	const struct flow *flow = remote->lane.flow;
	int socket = shm_dial(name_of(remote, !flow->accepted));
	uid_t user = peer_user(socket);
	struct far_end far;

	shm_close_socket(socket);
	return socket >= 0 && (may_act_as(user, geteuid()) ||
			       (peer_find_far_end(&flow->local, &flow->remote, &far) &&
				may_act_as(user, far.owner)));
}
