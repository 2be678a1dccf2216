/* Asks the kernel whether the far end of a TCP connection is on this host, and who owns it. */
#include "core/opening.h"
#include "core/os.h"
#include "core/times.h"
#include "peer/peer.h"

#include <fcntl.h>
#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <linux/unix_diag.h>
#include <netinet/tcp.h>
#include <string.h>
#include <sys/stat.h>

#define ANSWER_ROOM 512
#define TIMER_OF_CLOSED 3
/* The kernel shows this for every user that our namespace has no number for. */
#define OVERFLOW_USER 65534

atomic_bool peer_lacks_netlink;

struct question {
	struct nlmsghdr header;
	struct inet_diag_req_v2 body;
};

struct answer {
	struct nlmsghdr header;
	struct inet_diag_msg body;
	char attributes[ANSWER_ROOM];
};

static void put_ip(uint32_t field[4], const union addr *addr)
{
	if (addr->sa.sa_family == AF_INET6)
		memcpy(field, &addr->in6.sin6_addr, sizeof(struct in6_addr));
	else
		field[0] = addr->in.sin_addr.s_addr;
}

static enum far_mark mark_in(const struct answer *answer, int size)
{
	struct inet_diag_sockopt options;
	struct nlattr header;

	/* All that the kernel keeps of a closed socket is its state and its timer. */
	if (answer->body.idiag_timer == TIMER_OF_CLOSED)
		return answer->body.idiag_state == TCP_FIN_WAIT2 &&
				       answer->body.idiag_expires > MARKED_FIN_WAIT_MAX_MS
			       ? FAR_UNMARKED
			       : FAR_GONE;
	for (size_t at = offsetof(struct answer, attributes);
	     (int)(at + sizeof(header) + sizeof(options)) <= size;
	     at += roundup(MAX(header.nla_len, sizeof(header)), sizeof(header))) {
		memcpy(&header, (const char *)answer + at, sizeof(header));
		memcpy(&options, (const char *)answer + at + sizeof(header), sizeof(options));
		if (header.nla_type == INET_DIAG_SOCKOPT)
			return options.mc_all ? FAR_UNMARKED : FAR_MARKED;
	}
	return FAR_UNKNOWN;
}

/* Returns the size of the answer, or no more than 0. The kernel answers inside the send. */
static int ask_kernel(const void *question, size_t question_size, void *answer, size_t room)
{
	int fd = OPEN_PRIVATE(os_socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG));
	int size = 0;

	peer_lacks_netlink = peer_is_denial(fd);
	if (os_call(sendto, fd, question, question_size) > 0)
		size = os_call(recvfrom, fd, answer, room, MSG_DONTWAIT);
	os_private_close(fd);
	return size;
}

bool peer_find_far_end(const union addr *local, const union addr *remote, struct far_end *far)
{
	struct question question = {
		.header = { .nlmsg_len = sizeof(question),
			    .nlmsg_type = SOCK_DIAG_BY_FAMILY,
			    .nlmsg_flags = NLM_F_REQUEST },
		.body = { .sdiag_family = (uint8_t)remote->sa.sa_family,
			  .sdiag_protocol = IPPROTO_TCP,
			  .id = { .idiag_sport = addr_port(remote),
				  .idiag_dport = addr_port(local),
				  .idiag_cookie = { INET_DIAG_NOCOOKIE, INET_DIAG_NOCOOKIE } } },
	};
	struct answer answer = { .header = { 0 } };
	bool is_found;
	int size;

	put_ip(question.body.id.idiag_src, remote);
	put_ip(question.body.id.idiag_dst, local);
	size = ask_kernel(&question, sizeof(question), &answer, sizeof(answer));
	is_found = size >= (int)offsetof(struct answer, attributes) &&
		   answer.header.nlmsg_type == SOCK_DIAG_BY_FAMILY &&
		   answer.body.idiag_state != TCP_LISTEN;
	*far = (struct far_end){ answer.body.idiag_uid, answer.body.idiag_inode,
				 size > 0 ? FAR_GONE : FAR_UNKNOWN,
				 is_found ? answer.body.idiag_wqueue : 0 };
	if (is_found)
		far->mark = mark_in(&answer, size);
	return is_found && far->inode;
}

bool peer_has_yet_to_acknowledge(const union addr *local, const union addr *remote)
{
	struct far_end ours;

	peer_find_far_end(remote, local, &ours); /* NOLINT(readability-suspicious-call-argument) */
	return ours.unacknowledged;
}

/* The option means nothing to TCP. It outlasts an exec, and sock_diag shows it to the other end. */
void peer_mark_left(int socket, bool has_left)
{
	os_set_int(socket, IPPROTO_IP, IP_MULTICAST_ALL, !has_left);
}

/* A closed socket waits for the other end's FIN, usually for a minute. A short wait is the mark. */
void peer_keep_mark(int socket)
{
	os_set_int(socket, IPPROTO_TCP, TCP_LINGER2, MARKED_FIN_WAIT_SECONDS);
}

enum far_mark peer_find_mark(const union addr *local, const union addr *remote)
{
	struct far_end far;

	peer_find_far_end(local, remote, &far);
	return far.mark;
}

/* Gives the cookie of the Unix socket with this inode, and the inode of its peer. */
static uint64_t look_up_unix(uint32_t inode, uint32_t *peer)
{
	struct {
		struct nlmsghdr header;
		struct unix_diag_req body;
	} question = {
		{ .nlmsg_len = sizeof(question),
		  .nlmsg_type = SOCK_DIAG_BY_FAMILY,
		  .nlmsg_flags = NLM_F_REQUEST },
		{ .sdiag_family = AF_UNIX,
		  .udiag_ino = inode,
		  .udiag_show = UDIAG_SHOW_PEER,
		  .udiag_cookie = { INET_DIAG_NOCOOKIE, INET_DIAG_NOCOOKIE } },
	};
	struct {
		struct nlmsghdr header;
		struct unix_diag_msg body;
		struct nlattr attribute;
		uint32_t peer;
	} answer = { .header = { 0 } };

	*peer = 0;
	if (!inode ||
	    ask_kernel(&question, sizeof(question), &answer, sizeof(answer)) != sizeof(answer) ||
	    answer.header.nlmsg_type != SOCK_DIAG_BY_FAMILY ||
	    answer.attribute.nla_type != UNIX_DIAG_PEER)
		return 0;
	*peer = answer.peer;
	return (uint64_t)answer.body.udiag_cookie[1] << 32 | answer.body.udiag_cookie[0];
}

/* It is the cookie of the accepted socket, which the kernel makes in the dialler's namespace. */
uint64_t peer_name_channel(int socket, bool has_dialled)
{
	struct statx status;
	uint32_t accepted = 0;
	uint32_t dialler;
	uint64_t cookie;

	if (!has_dialled)
		return os_socket_cookie(socket);
	if (os_call(statx, socket, "", AT_EMPTY_PATH, STATX_INO, &status))
		return 0;
	look_up_unix((uint32_t)status.stx_ino, &accepted);
	cookie = look_up_unix(accepted, &dialler);
	return dialler == status.stx_ino ? cookie : 0;
}

uid_t peer_user(int socket)
{
	struct ucred peer = { .uid = (uid_t)-1 };
	socklen_t size = sizeof(peer);

	os_getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size);
	return peer.uid;
}

bool peer_user_rules(uid_t user, uid_t other)
{
	return !user || (user == other && user != OVERFLOW_USER);
}

/* A socket that root made may be anyone's by now, and then only the proof tells. */
bool peer_user_is_plausible(uid_t user, const union addr *local, const union addr *remote,
			    struct far_end *far)
{
	return peer_user_rules(user, geteuid()) ||
	       (peer_find_far_end(local, remote, far) && (!far->owner || user == far->owner));
}

/* The kernel's source address for one of its own addresses is that address. */
bool peer_has_our_address(const union addr *remote)
{
	union addr theirs = addr_with_port(remote, 0);
	union addr source;

	return addr_is_loopback(&theirs) ||
	       (!addr_source_for(&theirs, &source) && addr_equal(&source, &theirs));
}

bool peer_is_on_this_host(const union addr *local, const union addr *remote)
{
	union addr ours = addr_with_port(local, 0);
	union addr theirs = addr_with_port(remote, 0);

	return addr_is_loopback(&ours) || addr_equal(&ours, &theirs) ||
	       peer_has_our_address(remote);
}
