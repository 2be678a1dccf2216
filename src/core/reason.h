/* Why an rsocket failed, or why a TCP connection is not on a lane. */
#ifndef SIDELANE_CORE_REASON_H
#define SIDELANE_CORE_REASON_H

#include <stdbool.h>
#include <stddef.h>

/*
 * X(symbol, the name that operators see, the errno of an rsocket's call or 0, text, what to do)
 * RSOCKET(symbol, errno, text), for a reason that is never given for a TCP connection
 *
 * The rows up to NO_LISTENER travel in rejections, by position: never reorder them.
 */
#define REASONS(X, RSOCKET)                                                                       \
	X(NONE, "", 0, "", "")                                                                    \
	RSOCKET(BACKLOG, ECONNREFUSED, "the listener's backlog is full")                          \
	X(LOCK_LIMIT, "lock-limit", ENOBUFS, "the limit on locked memory (ulimit -l) is used up", \
	  "raise ulimit -l, or LimitMEMLOCK in the service, at both ends")                        \
	RSOCKET(VERSION, EPROTONOSUPPORT, "the protocol version is not supported")                \
	RSOCKET(MALFORMED, EPROTO, "the connection's private data is malformed")                  \
	RSOCKET(ECE, EOPNOTSUPP, "the required ECE options cannot be agreed")                     \
	X(RESOURCES, "resources", ENOMEM, "memory, file descriptors or RDMA resources ran out",   \
	  "free some memory, or raise the limits of the process")                                 \
	X(IWARP, "iwarp", ENODEV, "the device is iWARP, which has neither lanes nor datagrams",   \
	  "use direct mode at both ends, or switch the card to RoCE")                             \
	RSOCKET(NO_LISTENER, ECONNREFUSED, "nothing listens on that RDMA address and port")       \
	RSOCKET(REFUSED, ECONNREFUSED, "no reason was given")                                     \
	RSOCKET(TIMEOUT, ETIMEDOUT, "no answer in time: the host may have no RDMA")               \
	RSOCKET(NO_HOST, EHOSTUNREACH, "the host's address does not resolve")                     \
	RSOCKET(NO_ROUTE, ENETUNREACH, "no RDMA device has a route to that address")              \
	RSOCKET(NO_DEVICE, ENODEV, "no usable RDMA device has that address")                      \
	X(PEER_GONE, "peer-gone", ECONNRESET, "the peer reset the connection or died",            \
	  "if that is unexpected, look at the program at the other end")                          \
	RSOCKET(LINK, ECONNRESET, "the RDMA link failed")                                         \
	RSOCKET(PROTOCOL, ECONNRESET, "the peer broke the protocol")                              \
	RSOCKET(DEVICE_REMOVED, ECONNRESET, "the RDMA device was removed")                        \
	X(SEEKING, "seeking", 0, "the peer has not answered yet, and may not run Sidelane",       \
	  "wait up to ten seconds")                                                               \
	X(SHORT, "short", 0, "it has not been busy for long enough",                              \
	  "keep connections open and reuse them, or set eager")                                   \
	X(DISABLED, "disabled", 0, "the lanes setting allows no lane that could carry it",        \
	  "allow more in the lanes setting; sidelane config shows it")                            \
	X(RULE, "rule", 0, "a rule in the config file allows no lane that could carry it",        \
	  "change the rule; sidelane config --peer ADDRESS --port PORT shows it")                 \
	X(LOOPBACK, "loopback", 0, "loopback addresses never use RDMA",                           \
	  "allow shm in the lanes setting, or connect to the address of the RDMA port")           \
	X(NO_RDMA, "no-device", 0, "no RDMA device that we may use reaches the peer",             \
	  "run sidelane doctor as the user of the program")                                       \
	X(IPSEC, "ipsec", 0, "IPsec may protect it, and RDMA would carry it in clear",            \
	  "leave it on TCP, or set bypass_ipsec at both ends to send in clear")                   \
	X(CROWDED, "crowded", 0, "too many handshakes are pending in this process",               \
	  "wait, or add a rule that keeps peers without Sidelane on TCP")                         \
	X(PORT_TAKEN, "port-taken", 0, "the port or the name that it must listen on is taken",    \
	  "connect again, to get another port")                                                   \
	X(NO_PEER, "no-peer", 0, "the peer does not run Sidelane, or cannot take a lane",         \
	  "start the peer with sidelane run, or see its reason in sidelane stat")                 \
	X(NO_ANSWER, "no-answer", 0, "the peer's host does not answer over RDMA",                 \
	  "run sidelane doctor HOST, and let UDP port 4791 through")                              \
	X(PROOF, "proof", 0, "a dial failed the proof, or only the peer has a key",               \
	  "give both ends the same key_file")                                                     \
	X(KEY, "key", 0, "the peer did not prove that it has the same key",                       \
	  "give both ends the same key_file")                                                     \
	X(UNREAD, "unread", 0, "bytes on TCP were not read in time for the switch",               \
	  "nothing: it tries again")                                                              \
	X(UNSEEN, "unseen", 0, "the program also uses it in ways that pass the shim by",          \
	  "turn off io_uring or raw system calls in the program, if it has such an option")       \
	X(HALF_CLOSED, "half-closed", 0, "one direction had ended before it could move",          \
	  "nothing: the connection is ending")                                                    \
	X(LINK_ENDED, "link", 0, "the link ended", "run sidelane doctor HOST")                    \
	X(PEER, "peer", 0, "the peer went back to TCP",                                           \
	  "see the reason in sidelane stat at the other end")                                     \
	X(STALLED, "stalled", 0, "one end left bytes unread for about a second",                  \
	  "find out why the reader is slow or stopped")                                           \
	X(MEMORY, "memory", 0, "the bytes in flight have used up the memory setting",             \
	  "raise the memory setting at both ends")                                                \
	X(IDLE, "idle", 0, "it carried nothing for the time of the idle setting",                 \
	  "nothing, or raise the idle setting at both ends")                                      \
	X(CLASS, "class", 0, "the program changed its traffic class",                             \
	  "nothing: it moves again when it is busy")                                              \
	X(CLOSED, "closed", 0, "it was closed", "nothing")                                        \
	X(ASKED, "asked", 0, "the program asked for TCP",                                         \
	  "nothing, unless the program should not ask")                                           \
	X(OFF, "off", 0, "sidelane off has switched this process off", "run sidelane on")         \
	X(CREDENTIALS, "credentials", 0, "the process changed its user, groups or capabilities",  \
	  "nothing: it moves again when it is busy")                                              \
	X(NAMESPACE, "namespace", 0, "the process changed a namespace",                           \
	  "nothing: it moves again when it is busy")                                              \
	X(FD_TAKEN, "fd-taken", 0, "the program took the number of an fd of ours",                \
	  "nothing: it moves again when it is busy")                                              \
	X(DAEMON, "daemon", 0, "the process became a daemon",                                     \
	  "nothing: it moves again when it is busy")                                              \
	X(EXEC, "exec", 0, "the process ran another program",                                     \
	  "nothing: it moves again if that program keeps it busy")                                \
	X(SPAWN, "spawn", 0, "a spawned program inherits it",                                     \
	  "nothing: it moves again when one process keeps it busy")                               \
	X(FD_PASSED, "fd-passed", 0, "its fd was sent to another process",                        \
	  "start the receiving process with sidelane run too")                                    \
	X(FORK, "fork", 0, "a second process uses it",                                            \
	  "nothing: it moves again when only one process uses it")                                \
	X(STDIO, "stdio", 0, "it is a standard stream, or stdio uses it",                         \
	  "leave it on TCP, or have the program use read and write on another fd")                \
	X(SPLICE, "splice", 0, "the kernel moves its bytes, for splice or asynchronous I/O",      \
	  "turn off splice or asynchronous I/O in the program, if it has such an option")         \
	X(URGENT, "urgent", 0, "it carries urgent data", "leave it on TCP")                       \
	X(OPTION, "option", 0, "it uses an option or a flag that only TCP has",                   \
	  "turn that option off in the program, or leave the connection on TCP")                  \
	X(SECCOMP, "seccomp", 0, "a seccomp filter may forbid the calls that a lane needs",       \
	  "allow the system calls that the deployment guide lists")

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

/* Positive, or 0 for REASON_NONE. */
int reason_errno(enum reason reason);
const char *reason_name(enum reason reason);
const char *reason_text(enum reason reason);
/* What an operator can do about it. Empty for a reason that only rsockets have. */
const char *reason_advice(enum reason reason);
void failure_describe(struct failure failure, char *text, size_t size);

#endif
