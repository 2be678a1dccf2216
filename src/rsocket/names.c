/* The calls that bind an rsocket's address, and that report it and the peer's. */
#include "rsocket/rsock.h"

#include "core/os.h"

static int bind_sock(struct rsock *rs, const struct sockaddr *addr, socklen_t size)
{
	union addr name;
	int rc = rsock_import(rs, &name, addr, size);

	if (rc)
		return rc == -ENETUNREACH ? -EINVAL : rc;
	if (rs->bound || (rs->sock.kind != &kind_unconnected && rs->sock.kind != &kind_datagram))
		return -EINVAL;
	rs->name = name;
	if (rs->sock.kind == &kind_datagram)
		rc = datagram_open(rs);
	else
		rc = rsock_bind_name(rs, CM_SYNCHRONOUS);
	if (rc)
		rs->name = addr_any(rs->family, 0);
	return rc;
}

int call_bind(int fd, const struct sockaddr *addr, socklen_t size)
{
	struct rsock *rs;
	int rc = rsock_enter(fd, &rs);

	return rc ? rc : (int)sock_leave(&rs->sock, bind_sock(rs, addr, size));
}

int rsock_bind_fd(const struct rsock *rs, int fd)
{
	union addr name = addr_of_socket(fd, false);
	socklen_t size = sizeof(name);

	if (addr_port(&name))
		return 0;
	addr_export(&rs->name, rs->family, &name.sa, &size);
	return os_call(bind, fd, &name, size);
}

int call_hold_tcp_port(int fd)
{
	struct rsock *rs;
	int rc = rsock_enter(fd, &rs);

	/* On iWARP, the listener or the connection will need that port for itself. */
	if (!rc && rs->sock.kind == &kind_unconnected && !device_any_is_iwarp())
		rsock_bind_fd(rs, fd);
	return rc ? rc : (int)sock_leave(&rs->sock, 0);
}

/* Like the kernel, name the source address as soon as there is a peer, resolved or not. */
static union addr local_name(const struct rsock *rs)
{
	union addr name =
		rs->sock.kind == &kind_connection && rs->cm.id ? cm_local(rs->cm.id) : rs->name;
	union addr source;

	if (addr_is_any(&name) && rs->peer.sa.sa_family && !addr_source_for(&rs->peer, &source))
		return addr_with_port(&source, addr_port(&name));
	return name;
}

int call_getsockname(int fd, struct sockaddr *addr, socklen_t *size)
{
	struct rsock *rs;
	union addr name;
	int rc = rsock_enter(fd, &rs);

	if (rc)
		return rc;
	name = local_name(rs);
	return (int)sock_leave(&rs->sock, addr_export(&name, rs->family, addr, size));
}

int call_getpeername(int fd, struct sockaddr *addr, socklen_t *size)
{
	struct rsock *rs;
	int rc = rsock_enter(fd, &rs);

	if (rc)
		return rc;
	if (rs->sock.kind == &kind_datagram ? rs->peer.sa.sa_family : connection_is_up(rs))
		rc = addr_export(&rs->peer, rs->family, addr, size);
	else
		rc = -ENOTCONN;
	return (int)sock_leave(&rs->sock, rc);
}
