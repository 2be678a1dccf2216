/* The socket options that no lane can honour. */
#ifndef SIDELANE_TCP_UNFIT_H
#define SIDELANE_TCP_UNFIT_H

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

/* From Linux 6.7. */
#ifndef TCP_AO_ADD_KEY
#define TCP_AO_ADD_KEY 38
#endif

/* For an option that the next holder of a socket does not ask the kernel about. */
#define UNREAD (-1)

/* X(level, option, options.c's concern, its least value if it is set, the name that operators see)
 */
#define UNFIT_OPTIONS(X)                                                               \
	X(SOL_SOCKET, SO_TIMESTAMP_OLD, ADDS_CONTROL, 1, "SO_TIMESTAMP")               \
	X(SOL_SOCKET, SO_TIMESTAMP_NEW, ADDS_CONTROL, 1, "SO_TIMESTAMP")               \
	X(SOL_SOCKET, SO_TIMESTAMPNS_OLD, ADDS_CONTROL, 1, "SO_TIMESTAMPNS")           \
	X(SOL_SOCKET, SO_TIMESTAMPNS_NEW, ADDS_CONTROL, 1, "SO_TIMESTAMPNS")           \
	X(SOL_SOCKET, SO_PEEK_OFF, NEEDS_TCP, 0, "SO_PEEK_OFF")                        \
	X(SOL_SOCKET, SO_ATTACH_FILTER, NEEDS_TCP, UNREAD, "SO_ATTACH_FILTER")         \
	X(SOL_SOCKET, SO_ATTACH_BPF, NEEDS_TCP, UNREAD, "SO_ATTACH_BPF")               \
	X(IPPROTO_TCP, TCP_ULP, NEEDS_TCP, 1, "TCP_ULP (kernel TLS)")                  \
	X(IPPROTO_TCP, TCP_MD5SIG, NEEDS_TCP, UNREAD, "TCP_MD5SIG")                    \
	X(IPPROTO_TCP, TCP_MD5SIG_EXT, NEEDS_TCP, UNREAD, "TCP_MD5SIG_EXT")            \
	X(IPPROTO_TCP, TCP_AO_ADD_KEY, NEEDS_TCP, UNREAD, "TCP_AO_ADD_KEY")            \
	X(IPPROTO_IP, IP_XFRM_POLICY, NEEDS_TCP, UNREAD, "IP_XFRM_POLICY")             \
	X(IPPROTO_IPV6, IPV6_XFRM_POLICY, NEEDS_TCP, UNREAD, "IPV6_XFRM_POLICY")       \
	X(SOL_SOCKET, SO_TIMESTAMPING_OLD, NEEDS_TCP_IF_ON, 1, "SO_TIMESTAMPING")      \
	X(SOL_SOCKET, SO_TIMESTAMPING_NEW, NEEDS_TCP_IF_ON, UNREAD, "SO_TIMESTAMPING") \
	X(IPPROTO_TCP, TCP_REPAIR, NEEDS_TCP_IF_ON, 1, "TCP_REPAIR")                   \
	X(IPPROTO_TCP, TCP_FASTOPEN_CONNECT, NEEDS_TCP_IF_ON, UNREAD, "TCP_FASTOPEN_CONNECT")

/* Returns NULL for any other option. */
const char *tcp_name_unfit_option(int level, int name);
/* Tells later holders that the socket has an option which no lane can honour. */
void tcp_mark_as_unfit(int fd);
/* Returns the name of such an option, or NULL if the socket has none. */
const char *tcp_find_unfit_option(int fd);

#endif
