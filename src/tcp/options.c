/* The options of a real TCP socket: the kernel's, but for those that a lane borrows or lacks. */
#include "core/os.h"
#include "tcp/tcp.h"
#include "tcp/unfit.h"

#include <netinet/tcp.h>
#include <stdio.h>

enum concern {
	IGNORED,
	FOLLOWED,     /* we act on it, or correct it */
	BORROWED,     /* a lane changes it, and shows the program its own value */
	ADDS_CONTROL, /* it matters only to a recvmsg that has room for what it adds */
	/* These make the kernel do something to the bytes, or tell something about them. */
	NEEDS_TCP,
	NEEDS_TCP_IF_ON,
};

static enum concern concern_of(int64_t option)
{
	switch (option) {
	case OPTION(SOL_RDMA, SIDELANE_LANE):
	case OPTION(SOL_RDMA, SIDELANE_CARRIER):
	case OPTION(SOL_SOCKET, SO_ERROR):
	case OPTION(SOL_SOCKET, SO_RCVLOWAT):
	case OPTION(SOL_SOCKET, SO_SNDBUF):
	case OPTION(SOL_SOCKET, SO_SNDBUFFORCE):
	case OPTION(SOL_SOCKET, SO_RCVTIMEO_OLD):
	case OPTION(SOL_SOCKET, SO_RCVTIMEO_NEW):
	case OPTION(SOL_SOCKET, SO_SNDTIMEO_OLD):
	case OPTION(SOL_SOCKET, SO_SNDTIMEO_NEW):
	case OPTION(IPPROTO_IP, IP_TOS):
	case OPTION(IPPROTO_IPV6, IPV6_TCLASS):
	case OPTION(IPPROTO_TCP, TCP_INFO):
	case OPTION(IPPROTO_TCP, TCP_INQ):
	case OPTION(IPPROTO_TCP, TCP_SAVE_SYN):
	case OPTION(IPPROTO_TCP, TCP_SAVED_SYN):
	case OPTION(IPPROTO_TCP, TCP_ZEROCOPY_RECEIVE):
		return FOLLOWED;
	case OPTION(SOL_SOCKET, SO_LINGER):
	case OPTION(SOL_SOCKET, SO_KEEPALIVE):
	case OPTION(IPPROTO_TCP, TCP_KEEPIDLE):
	case OPTION(IPPROTO_TCP, TCP_KEEPINTVL):
		return BORROWED;
#define X(level, name, concern, ...) \
	case OPTION(level, name):    \
		return concern;
		/* NOLINTNEXTLINE(bugprone-branch-clone) */
		UNFIT_OPTIONS(X)
#undef X
	default:
		return IGNORED;
	}
}

bool tcp_minds_option(int level, int name)
{
	return concern_of(OPTION(level, name)) != IGNORED;
}

/* Returns our copy of the time-out that the option sets, or NULL if it sets none. */
static int64_t *timeout_set_by(struct tcp *tcp, int64_t option)
{
	switch (option) {
	case OPTION(SOL_SOCKET, SO_RCVTIMEO_OLD):
	case OPTION(SOL_SOCKET, SO_RCVTIMEO_NEW):
		return &tcp->sock.recv_timeout;
	case OPTION(SOL_SOCKET, SO_SNDTIMEO_OLD):
	case OPTION(SOL_SOCKET, SO_SNDTIMEO_NEW):
		return &tcp->sock.send_timeout;
	default:
		return NULL;
	}
}

static bool needs_tcp(struct tcp *tcp, int64_t option, const void *value, socklen_t size)
{
	const int64_t *timeout = timeout_set_by(tcp, option);
	int number = 0;

	/* Another holder, or an accepted socket, could not learn of a negative time-out. */
	if (timeout)
		return (share_is_shared(tcp) || tcp->sock.state == STATE_NEW) &&
		       (!*timeout || option_timeout_is_negative(value, size));
	if (concern_of(option) != NEEDS_TCP_IF_ON)
		return concern_of(option) == NEEDS_TCP;
	if (value && size >= sizeof(number))
		memcpy(&number, value, sizeof(number));
	return number;
}

static bool is_borrowable(int64_t option)
{
	return concern_of(option) == BORROWED;
}

static void follow_low_water(struct tcp *tcp, int fd)
{
	flow_learn_low_water(&tcp->flow);
	if (tcp->flow.lanes_mark)
		os_set_int(fd, SOL_SOCKET, SO_RCVLOWAT, tcp->flow.lanes_mark);
	sock_notify(&tcp->sock, POLLIN);
}

static int ask_for_carrier(struct tcp *tcp, const void *value, socklen_t size)
{
	int carrier;

	if (size < sizeof(carrier) || (int)size < 0)
		return -EINVAL;
	if (!value)
		return -EFAULT;
	memcpy(&carrier, value, sizeof(carrier));
	if (carrier < SIDELANE_TCP || carrier > SIDELANE_SHM)
		return -EINVAL;
	if (tcp->sock.state == STATE_NEW)
		return -ENOTCONN;
	tcp_claim(tcp);
	tcp->flow.is_asked |= carrier != SIDELANE_TCP;
	if (carrier != SIDELANE_TCP)
		tcp_attempt(tcp, true);
	else if (tcp->lane)
		lane_request_return(tcp->lane, RETURN_ORDERLY, REASON_ASKED);
	tcp_update(tcp);
	return 0;
}

int tcp_set_option(struct sock *sock, int fd, int level, int name, const void *value,
		   socklen_t size)
{
	struct tcp *tcp = tcp_of(sock);
	int64_t option = OPTION(level, name);
	int64_t *timeout = timeout_set_by(tcp, option);
	bool alters_calls = timeout || option == OPTION(SOL_SOCKET, SO_RCVLOWAT) ||
			    option == OPTION(IPPROTO_TCP, TCP_INQ);
	bool borrowed;
	int rc;

	if (option == OPTION(SOL_RDMA, SIDELANE_CARRIER))
		return ask_for_carrier(tcp, value, size);
	if (option == OPTION(IPPROTO_TCP, TCP_SAVE_SYN))
		flow_leaves_syns = true;
	if (needs_tcp(tcp, option, value, size)) {
		tcp->options = OPTIONS_NEED_TCP;
		tcp->option_name = !timeout ? tcp_name_unfit_option(level, name)
				   : timeout == &sock->recv_timeout ? "a negative SO_RCVTIMEO"
								    : "a negative SO_SNDTIMEO";
		tcp_mark_as_unfit(fd);
		if (!handover_now(tcp, fd,
				  flow_detail(&tcp->flow, REASON_OPTION, tcp->option_name)))
			return -EBADF;
	}
	if (is_borrowable(option) && share_is_engaged_elsewhere(tcp))
		tcp_claim(tcp);
	/* The owning process would go on with the old value. */
	if (alters_calls && share_is_owned_elsewhere(tcp))
		tcp_claim(tcp);
	borrowed = is_borrowable(option) && tcp->flow.options.borrowed;
	rc = borrowed ? flow_set_borrowed(&tcp->flow, level, name, value, size)
		      : os_setsockopt(fd, level, name, value, size);
	if (borrowed) {
		if (lane_as_remote(tcp->lane))
			remote_unsettle(lane_as_remote(tcp->lane));
		tcp_update_fully(tcp);
	}
	if (alters_calls)
		tcp->options = MAX(tcp->options, OPTIONS_ALTER_CALLS);
	if (!rc && concern_of(option) == ADDS_CONTROL && tcp->options < OPTIONS_ADD_CONTROL) {
		tcp->options = OPTIONS_ADD_CONTROL;
		tcp->option_name = tcp_name_unfit_option(level, name);
	}
	if (tcp->lane && level == SOL_SOCKET && (name == SO_SNDBUF || name == SO_SNDBUFFORCE)) {
		lane_fit_budget(tcp->lane);
		tcp_update(tcp);
	}
	if (lane_as_remote(tcp->lane) && (level == IPPROTO_IP || level == IPPROTO_IPV6)) {
		remote_follow_traffic_class(lane_as_remote(tcp->lane));
		tcp_update(tcp);
	}
	if (!rc && option == OPTION(SOL_SOCKET, SO_RCVLOWAT))
		follow_low_water(tcp, fd);
	if (!rc && option == OPTION(IPPROTO_TCP, TCP_INQ))
		tcp->flow.counts_unread = os_get_int(fd, level, name) > 0;
	if (!rc && timeout) {
		if (option_timeout_is_negative(value, size))
			*timeout = 0;
		else if (!*timeout)
			*timeout = NEVER;
		tcp->options_known = false;
	}
	return rc;
}

static int report_lane(struct tcp *tcp, void *value, socklen_t *size)
{
	const struct flow *flow = &tcp->flow;
	bool up = lane_stage(tcp->lane) == LANE_UP;
	struct sidelane_lane report = {
		.carrier = up ? flow->carrier : SIDELANE_TCP,
		.changing = tcp_is_changing(tcp),
		.for_good = flow->for_good,
		.attempts = flow->attempts,
		.moves = flow->moves,
		.returns = flow->returns,
		.refused = flow->refused,
		.lane_sent = flow->lane_sent,
		.lane_received = flow->lane_received,
		.tcp_sent = flow->sent.bytes,
		.tcp_received = flow->received.bytes,
	};

	if (!size || !value)
		return -EFAULT;
	if ((int)*size < 0)
		return -EINVAL;
	snprintf(report.reason, sizeof(report.reason), "%s", up ? "" : reason_name(flow->reason));
	return option_export(&report, sizeof(report), value, size);
}

/* Replaces what the kernel cannot know. It has checked the arguments. */
static void correct(struct tcp *tcp, int64_t option, void *value, socklen_t *size)
{
	const struct flow_options *borrowed =
		tcp->flow.options.borrowed ? &tcp->flow.options : NULL;

	if (option == OPTION(SOL_SOCKET, SO_ERROR) &&
	    (tcp->flow.error || (tcp_is_engaged(tcp) && lane_stage(tcp->lane) == LANE_CUT))) {
		option_export(&(int){ flow_take_error(&tcp->flow) }, sizeof(int), value, size);
	} else if (option == OPTION(IPPROTO_TCP, TCP_INFO) && tcp_is_engaged(tcp) && *size) {
		if (*(uint8_t *)value == TCP_ESTABLISHED || lane_tcp_state(tcp->lane) == TCP_CLOSE)
			*(uint8_t *)value = (uint8_t)lane_tcp_state(tcp->lane);
	} else if (option == OPTION(SOL_SOCKET, SO_RCVLOWAT) && tcp->flow.lanes_mark) {
		option_export(&tcp->flow.low_water, sizeof(int), value, size);
	} else if (borrowed && option == OPTION(SOL_SOCKET, SO_LINGER)) {
		option_export(&borrowed->linger, sizeof(borrowed->linger), value, size);
	} else if (borrowed && option == OPTION(IPPROTO_TCP, TCP_KEEPINTVL)) {
		option_export(&borrowed->keepintvl, sizeof(int), value, size);
	} else if (borrowed && is_borrowable(option)) {
		option_export(option == OPTION(SOL_SOCKET, SO_KEEPALIVE) ? &borrowed->keepalive
									 : &borrowed->keepidle,
			      sizeof(int), value, size);
	}
}

int tcp_get_option(struct sock *sock, int fd, int level, int name, void *value, socklen_t *size)
{
	struct tcp *tcp = tcp_of(sock);
	int64_t option = OPTION(level, name);
	int rc;

	if (option == OPTION(IPPROTO_TCP, TCP_ZEROCOPY_RECEIVE) &&
	    !handover_now(tcp, fd, flow_detail(&tcp->flow, REASON_OPTION, "TCP_ZEROCOPY_RECEIVE")))
		return -EBADF;
	if (is_borrowable(option)
		    ? share_is_engaged_elsewhere(tcp)
		    : option == OPTION(SOL_SOCKET, SO_ERROR) && share_is_owned_elsewhere(tcp))
		tcp_claim(tcp);
	tcp_update(tcp);
	if (option == OPTION(SOL_RDMA, SIDELANE_LANE))
		return report_lane(tcp, value, size);
	rc = os_getsockopt(fd, level, name, value, size);
	if (!rc)
		correct(tcp, option, value, size);
	if (!rc && option == OPTION(IPPROTO_TCP, TCP_INFO))
		tcp_correct_info(tcp, value, *size);
	if (!rc && option == OPTION(IPPROTO_TCP, TCP_SAVED_SYN))
		flow_note_syn(&tcp->flow, value, *size);
	return rc;
}
