/* Asks the kernel for TCP sockets' addresses and byte counts, as ss does. */
#include "core/util.h"
#include "stat/survey.h"

#include <fcntl.h>
#include <linux/inet_diag.h>
#include <linux/rtnetlink.h>
#include <linux/sock_diag.h>
#include <linux/tcp.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* By the kernel's numbers: all but TIME_WAIT, CLOSE and LISTEN. */
#define CONNECTED_STATES (0xfffU & ~(1U << 6 | 1U << 7 | 1U << 10))
#define FIRST_ENDING_STATE 4 /* FIN_WAIT1 */

struct namespace
{
	ino_t inode;
	bool is_known;
};

static struct list sockets; /* by inode */
static struct list namespaces;

static union addr address_of(uint8_t family, const uint32_t *ip, in_port_t port)
{
	union addr addr = addr_any(family, port);

	if (family == AF_INET6)
		return addr_from_ip6((const struct in6_addr *)ip, port);
	addr.in.sin_addr.s_addr = ip[0];
	return addr;
}

static void take_socket(struct nlmsghdr *header)
{
	struct inet_diag_msg *message = NLMSG_DATA(header);
	struct kernel_socket *known = list_add(&sockets, struct kernel_socket);
	size_t left = NLMSG_PAYLOAD(header, sizeof(*message));
	struct tcp_info info = { 0 };

	for (struct rtattr *part = (struct rtattr *)(message + 1); RTA_OK(part, left);
	     part = RTA_NEXT(part, left))
		if (part->rta_type == INET_DIAG_INFO)
			memcpy(&info, RTA_DATA(part), MIN(RTA_PAYLOAD(part), sizeof(info)));
	known->has_ended = message->idiag_state >= FIRST_ENDING_STATE;
	known->inode = message->idiag_inode;
	known->local =
		address_of(message->idiag_family, message->id.idiag_src, message->id.idiag_sport);
	known->peer =
		address_of(message->idiag_family, message->id.idiag_dst, message->id.idiag_dport);
	known->bytes[BOARD_SENT] = info.tcpi_bytes_sent - info.tcpi_bytes_retrans;
	known->bytes[BOARD_RECEIVED] = info.tcpi_bytes_received;
	known->segments = info.tcpi_data_segs_in + info.tcpi_data_segs_out;
}

static bool dump(int link, uint8_t family)
{
	static _Alignas(struct nlmsghdr) char replies[32768];
	struct {
		struct nlmsghdr header;
		struct inet_diag_req_v2 body;
	} request = { { .nlmsg_len = sizeof(request),
			.nlmsg_type = SOCK_DIAG_BY_FAMILY,
			.nlmsg_flags = NLM_F_REQUEST | NLM_F_DUMP },
		      { .sdiag_family = family,
			.sdiag_protocol = IPPROTO_TCP,
			.idiag_ext = 1 << (INET_DIAG_INFO - 1),
			.idiag_states = CONNECTED_STATES } };
	ssize_t got = send(link, &request, sizeof(request), 0);

	while (got > 0 && (got = recv(link, replies, sizeof(replies), 0)) > 0) {
		size_t left = (size_t)got;

		for (struct nlmsghdr *header = (struct nlmsghdr *)replies; NLMSG_OK(header, left);
		     header = NLMSG_NEXT(header, left)) {
			if (header->nlmsg_type != SOCK_DIAG_BY_FAMILY)
				return header->nlmsg_type == NLMSG_DONE &&
				       !*(int *)NLMSG_DATA(header);
			take_socket(header);
		}
	}
	return false;
}

/* A socket stays in the namespace in which it was made. */
static int open_link(int there, ino_t inode)
{
	int here = open("/proc/self/ns/net", O_RDONLY | O_CLOEXEC);
	struct stat own;
	int link = -1;

	if (here < 0)
		return -1;
	if (!fstat(here, &own) && (own.st_ino == inode || !setns(there, CLONE_NEWNET))) {
		link = socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_SOCK_DIAG);
		if (own.st_ino != inode)
			setns(here, CLONE_NEWNET);
	}
	close(here);
	return link;
}

static int by_inode(const void *a, const void *b)
{
	const struct kernel_socket *one = a;
	const struct kernel_socket *other = b;

	return ORDER(one->inode, other->inode);
}

static bool learn(int fd, ino_t inode)
{
	bool is_known;
	int link;

	LIST_EACH(struct namespace, each, &namespaces)
		if (each->inode == inode)
			return each->is_known;
	link = open_link(fd, inode);
	is_known = link >= 0 && dump(link, AF_INET);
	if (link >= 0) {
		dump(link, AF_INET6);
		close(link);
	}
	if (sockets.count)
		qsort(sockets.items, sockets.count, sizeof(struct kernel_socket), by_inode);
	*list_add(&namespaces, struct namespace) = (struct namespace){ inode, is_known };
	return is_known;
}

bool kernel_learn(int process_directory)
{
	int fd = openat(process_directory, "ns/net", O_RDONLY | O_CLOEXEC);
	struct stat status;
	bool is_known;

	if (fd < 0)
		return false;
	is_known = !fstat(fd, &status) && learn(fd, status.st_ino);
	close(fd);
	return is_known;
}

const struct kernel_socket *kernel_find(uint64_t inode)
{
	struct kernel_socket key = { .inode = inode };

	return sockets.count ? bsearch(&key, sockets.items, sockets.count, sizeof(key), by_inode)
			     : NULL;
}

void kernel_forget(void)
{
	sockets.count = namespaces.count = 0;
}
