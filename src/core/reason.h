/* Why an rsocket failed, or why a TCP connection is not on a lane. */
#ifndef SIDELANE_CORE_REASON_H
#define SIDELANE_CORE_REASON_H

#include <errno.h>
#include <stdbool.h>
#include <stddef.h>

/*
 * X(symbol, the name that operators see, the errno of an rsocket's call or 0, text, what to do)
 * RSOCKET(symbol, errno, text), for a reason that is never given for a TCP connection
 *
 * The rows up to NO_LISTENER travel in rejections, by position: never reorder them.
 */
#define REASONS(X, RSOCKET)                                                                            \
	X(NONE, "", 0, "", "")                                                                         \
	RSOCKET(BACKLOG, ECONNREFUSED, "the listener's backlog is full")                               \
	X(LOCK_LIMIT, "lock-limit", ENOBUFS, "the limit on locked memory (ulimit -l) is used up",      \
	  "raise ulimit -l, or LimitMEMLOCK in the service, at both ends")                             \
	RSOCKET(VERSION, EPROTONOSUPPORT, "the protocol version is not supported")                     \
	RSOCKET(MALFORMED, EPROTO, "the connection's private data is malformed")                       \
	RSOCKET(ECE, EOPNOTSUPP, "the required ECE options cannot be agreed")                          \
	X(RESOURCES, "resources", ENOMEM, "memory, address space or other resources ran out",          \
	  "free some memory, or raise ulimit -v")                                                      \
	X(IWARP, "iwarp", ENODEV, "the device is iWARP, which has neither lanes nor datagrams",        \
	  "set mode = direct at both ends, or switch the card to RoCE")                                \
	RSOCKET(NO_LISTENER, ECONNREFUSED, "nothing listens on that RDMA address and port")            \
	RSOCKET(REFUSED, ECONNREFUSED, "no reason was given")                                          \
	RSOCKET(TIMEOUT, ETIMEDOUT, "no answer in time: the host may have no RDMA")                    \
	RSOCKET(NO_HOST, EHOSTUNREACH, "the host's address does not resolve")                          \
	RSOCKET(NO_ROUTE, ENETUNREACH, "no RDMA device has a route to that address")                   \
	RSOCKET(NO_DEVICE, ENODEV, "no usable RDMA device has that address")                           \
	X(PEER_GONE, "peer-gone", ECONNRESET, "the peer reset the connection or died",                 \
	  "if that is unexpected, look at the program at the other end")                               \
	RSOCKET(LINK, ECONNRESET, "the RDMA link failed")                                              \
	RSOCKET(PROTOCOL, ECONNRESET, "the peer broke the protocol")                                   \
	RSOCKET(DEVICE_REMOVED, ECONNRESET, "the RDMA device was removed")                             \
	X(SEEKING, "seeking", 0, "the peer has not answered yet, and may not run Sidelane",            \
	  "wait ten seconds, and check that the peer was started with sidelane run")                   \
	X(SHORT, "short", 0, "it has not been busy for long enough",                                   \
	  "have the program keep its connections open and reuse them")                                 \
	X(DISABLED, "disabled", 0, "the lanes setting allows no lane that could carry it",             \
	  "allow more in the lanes setting, which sidelane config shows")                              \
	X(RULE, "rule", 0, "a rule in the config file allows no lane that could carry it",             \
	  "change the rule, which sidelane config shows")                                              \
	X(LOOPBACK, "loopback", 0, "loopback addresses never use RDMA",                                \
	  "add shm to the lanes setting, or connect to the address of the RDMA port")                  \
	X(NO_RDMA, "no-device", 0,                                                                     \
	  "shared memory cannot carry it, and no usable RDMA device reaches the peer",                 \
	  "run sidelane doctor as the program's user")                                                 \
	X(NO_DIRECTORY, "no-directory", 0,                                                             \
	  "it is on a container network, and the shared directory is unusable",                        \
	  "if the peer is on this host, mount one writable /run/sidelane at both ends")                \
	X(NO_TIMESTAMP, "no-timestamp", 0,                                                             \
	  "it has no secret TCP timestamp, by which two containers recognise each other",              \
	  "set net.ipv4.tcp_timestamps to 1 at the client, or give both ends the same key_file")       \
	X(NO_NETLINK, "no-netlink", 0,                                                                 \
	  "the process may not use netlink, which Sidelane needs to check the connection",             \
	  "allow AF_NETLINK, as in the service's RestrictAddressFamilies")                             \
	X(NO_THREAD, "no-thread", 0, "the process cannot run the one thread that Sidelane needs",      \
	  "raise ulimit -u, or the cgroup's pids.max (TasksMax in a service)")                         \
	X(FD_LIMIT, "fd-limit", 0, "the process has too few file descriptors to spare",                \
	  "raise ulimit -n, or LimitNOFILE in the service")                                            \
	X(IPSEC, "ipsec", 0, "IPsec may protect it, and RDMA would carry it in clear",                 \
	  "leave it on TCP, or set bypass_ipsec at both ends to send in clear")                        \
	X(CROWDED, "crowded", 0,                                                                       \
	  "too many of this process's connections are looking for their peers at once",                \
	  "wait, or add a rule that keeps peers without Sidelane on TCP")                              \
	X(PORT_TAKEN, "port-taken", 0,                                                                 \
	  "another program is using the RDMA port with this connection's port number",                 \
	  "connect again, to get another port")                                                        \
	X(NO_PEER, "no-peer", 0, "the peer does not run Sidelane, or cannot take a lane",              \
	  "start the peer with sidelane run, or run sidelane stat there for its reason")               \
	X(NO_ANSWER, "no-answer", 0, "the peer's host does not answer over RDMA",                      \
	  "run sidelane doctor HOST, and let UDP port 4791 through")                                   \
	X(PROOF, "proof", 0, "the process that answered failed the check of its identity or key",      \
	  "give both ends the same key_file")                                                          \
	X(KEY, "key", 0, "the peer did not prove that it has the same key",                            \
	  "give both ends the same key_file")                                                          \
	X(FEW_BYTES, "few-bytes", 0,                                                                   \
	  "its messages are too small or too rare for the two ends to verify each other",              \
	  "have the program send more than one byte at a time, or over RDMA set key_file")             \
	X(UNREAD, "unread", 0, "one end did not read its waiting bytes in time for the move",          \
	  "nothing: it tries again when it is busy")                                                   \
	X(UNSEEN, "unseen", 0,                                                                         \
	  "a program uses the socket in a way that Sidelane cannot follow, such as raw system calls",  \
	  "turn off io_uring or raw system calls in the program, if it has such an option")            \
	X(RAW_WAIT, "raw-wait", 0,                                                                     \
	  "the program may wait for it with io_uring or raw system calls, which Sidelane cannot wake", \
	  "turn off io_uring or raw system calls in the program, if it has such an option")            \
	X(HALF_CLOSED, "half-closed", 0, "one end has shut down its side of the connection",           \
	  "nothing, unless the program can keep both directions open until the end")                   \
	X(LINK_ENDED, "link", 0, "the RDMA link or device failed", "run sidelane doctor HOST")         \
	X(PEER, "peer", 0, "the other end took the connection back to TCP",                            \
	  "run sidelane stat at the other end for its reason")                                         \
	X(STALLED, "stalled", 0, "one end left bytes unread for about a second",                       \
	  "find out why the reader is slow or stopped")                                                \
	X(MEMORY, "memory", 0, "the shared memory that the memory setting allows is used up",          \
	  "raise the memory setting at both ends")                                                     \
	X(IDLE, "idle", 0, "it carried nothing for as long as the idle setting allows",                \
	  "nothing, or raise the idle setting at both ends")                                           \
	X(CLASS, "class", 0,                                                                           \
	  "the program changed the socket's traffic class (IP_TOS or IPV6_TCLASS)",                    \
	  "nothing: it moves again when it is busy")                                                   \
	X(CLOSED, "closed", 0, "one end has closed it", "nothing")                                     \
	X(ASKED, "asked", 0, "the program asked for TCP with the socket option SIDELANE_CARRIER",      \
	  "nothing, or remove that call from the program")                                             \
	X(OFF, "off", 0, "sidelane off has switched this process off", "run sidelane on")              \
	X(CREDENTIALS, "credentials", 0, "the process changed its user, groups or capabilities",       \
	  "nothing: it moves again when it is busy")                                                   \
	X(NAMESPACE, "namespace", 0, "the process called unshare or setns",                            \
	  "nothing: it moves again when it is busy")                                                   \
	X(MLOCKALL, "mlockall", 0, "the process locked its memory with mlockall",                      \
	  "nothing: it moves again when it is busy")                                                   \
	X(FD_TAKEN, "fd-taken", 0,                                                                     \
	  "the program called dup2 onto a file descriptor that Sidelane was using",                    \
	  "nothing: it moves again when it is busy")                                                   \
	X(DAEMON, "daemon", 0, "the process called daemon",                                            \
	  "nothing: it moves again when it is busy")                                                   \
	X(EXEC, "exec", 0, "the process ran another program with exec",                                \
	  "nothing: it moves if the new program runs Sidelane and keeps it busy")                      \
	X(SPAWN, "spawn", 0, "the process started a program that inherits the socket",                 \
	  "nothing: it moves again when only one process keeps it busy")                               \
	X(FD_PASSED, "fd-passed", 0, "the socket was passed between processes over a Unix socket",     \
	  "nothing: it moves if the receiver runs Sidelane and keeps it busy")                         \
	X(FORK, "fork", 0, "a second process uses the socket",                                         \
	  "nothing: it moves again when only one process uses it")                                     \
	X(STDIO, "stdio", 0,                                                                           \
	  "the socket is standard input, output or error, or is used through stdio",                   \
	  "leave it on TCP, or have the program use read and write")                                   \
	X(SPLICE, "splice", 0, "the program uses splice or POSIX asynchronous I/O on it",              \
	  "turn that off in the program, if it has such an option")                                    \
	X(URGENT, "urgent", 0, "the program uses urgent data (MSG_OOB) on it", "leave it on TCP")      \
	X(OPTION, "option", 0, "the program uses a socket option or flag that only TCP has",           \
	  "turn that option off in the program, or leave the connection on TCP")                       \
	X(SECCOMP, "seccomp", 0, "a seccomp filter may forbid the system calls that a lane needs",     \
	  "turn off the program's own filter, or allow SystemCallFilter=@system-service")

#define REASON_OMIT(...)

enum reason {
#define X(symbol, ...) REASON_##symbol,
	REASONS(X, X)
#undef X
	REASON_COUNT
};

struct failure {
	enum reason reason;
	bool remote; /* the peer refused us, and the reason is the peer's */
};

static inline struct failure failure_here(enum reason reason)
{
	return (struct failure){ .reason = reason };
}

/* For a negative errno that shows a lack of something. */
static inline enum reason reason_of_shortage(int error)
{
	return error == -EMFILE || error == -ENFILE ? REASON_FD_LIMIT : REASON_RESOURCES;
}

/* Positive, or 0 for REASON_NONE. */
int reason_errno(enum reason reason);
const char *reason_name(enum reason reason);
const char *reason_text(enum reason reason);
/* What an operator can do about it. Empty for a reason that only rsockets have. */
const char *reason_advice(enum reason reason);
void failure_describe(struct failure failure, char *text, size_t size);

#endif
