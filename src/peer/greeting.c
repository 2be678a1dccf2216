/* Sends and checks the greetings of an introduction. */
#include "peer/greeting.h"

#include "core/os.h"
#include "peer/peer.h"
#include "shm/socket.h"

#include <fcntl.h>

static bool lacks_proc(void)
{
	return os_call(faccessat, AT_FDCWD, "/proc/thread-self", F_OK);
}

int greeting_send(int socket, struct greeting greeting, const int *fds)
{
	greeting.flags |= lacks_proc() ? GREETING_NO_PROC : 0U;
	greeting.from = geteuid();
	greeting.to = peer_user(socket);
	greeting_make_tag(&greeting, greeting.tag);
	return shm_send(socket, &greeting, sizeof(greeting), fds, fds ? SHM_FDS : 0);
}

bool greeting_is_genuine(const struct greeting *greeting)
{
	uint8_t tag[TOKEN_SIZE];

	greeting_make_tag(greeting, tag);
	return key_same_tag(tag, greeting->tag);
}

bool greeting_is_foreign(const struct greeting *greeting, int socket)
{
	uid_t them = peer_user(socket);
	uid_t us = geteuid();

	return greeting->from != them || greeting->to != us ||
	       (!peer_user_rules(them, us) && (greeting->flags & GREETING_NO_PROC)) ||
	       (!peer_user_rules(us, them) && lacks_proc());
}
