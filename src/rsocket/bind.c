/* A socket's addresses: binding one, and reporting both. */
#include "fd/calls.h"
#include "fd/table.h"

int sock_import(const struct sock *sock, union addr *out, const struct sockaddr *user,
		socklen_t size)
{
	int rc = addr_import(out, sock->family, user, size);

	if (!rc && out->sa.sa_family != sock->family && sock->options.v6only)
		return -ENETUNREACH;
	return rc;
}

static enum reason check_device(const struct cm *cm)
{
	struct device *device;

	return cm->id->verbs ? device_of(cm->id, &device) : REASON_NONE;
}

int sock_bind_id(struct sock *sock, int family, enum cm_channel channel)
{
	bool datagram = sock->kind == &kind_datagram;
	union addr name = sock->name;
	int rc;

	if (name.sa.sa_family != family) {
		if (!addr_is_any(&name))
			return -ENETUNREACH;
		name = addr_any(family, addr_port(&name));
	}
	if (sock->cm.id && sock->cm.id->route.addr.src_addr.sa_family == family)
		return 0;
	cm_close(&sock->cm);
	rc = cm_open(&sock->cm, &sock->owner, datagram ? RDMA_PS_UDP : RDMA_PS_TCP, channel);
	if (!rc)
		rc = cm_bind(&sock->cm, &name, sock->options.reuse, sock->options.v6only);
	sock->failure = failure_here(rc == -ENODEV ? REASON_NO_DEVICE : REASON_NONE);
	if (!rc) {
		sock->failure.reason = check_device(&sock->cm);
		rc = -reason_errno(sock->failure.reason);
	}
	if (rc)
		cm_close(&sock->cm);
	return rc;
}

static int bind_sock(struct sock *sock, const struct sockaddr *addr, socklen_t size)
{
	union addr name;
	int rc = sock_import(sock, &name, addr, size);

	if (rc)
		return rc == -ENETUNREACH ? -EINVAL : rc;
	if (sock->bound || (sock->kind != &kind_unconnected && sock->kind != &kind_datagram))
		return -EINVAL;
	sock->name = name;
	if (sock->kind == &kind_datagram)
		rc = datagram_open(sock);
	else
		rc = sock_bind_name(sock, CM_SYNCHRONOUS);
	if (rc)
		sock->name = addr_any(sock->family, 0);
	return rc;
}

int sock_bind_name(struct sock *sock, enum cm_channel channel)
{
	int rc = sock_bind_id(sock, sock->name.sa.sa_family, channel);
	union addr given;

	if (rc)
		return rc;
	given = cm_local(sock->cm.id);
	sock->name = addr_with_port(&sock->name, addr_port(&given));
	sock->bound = true;
	return 0;
}

void sock_shed_id(struct sock *sock)
{
	if (!device_is_gone(sock->cm.id))
		return;
	cm_close(&sock->cm);
	service_schedule(&sock->owner.task, clock_now());
}

int64_t sock_listen_again(struct sock *sock, int64_t now)
{
	if (sock->cm.id || !sock->handles)
		return NEVER;
	if (!sock_bind_id(sock, sock->name.sa.sa_family, CM_SHARED) && !cm_listen(&sock->cm))
		return NEVER;
	cm_close(&sock->cm);
	return now + REBIND_INTERVAL;
}

int call_bind(int fd, const struct sockaddr *addr, socklen_t size)
{
	struct sock *sock;
	int rc = sock_enter(fd, &sock);

	return rc ? rc : (int)sock_leave(sock, bind_sock(sock, addr, size));
}

/* Like the kernel, name the source address as soon as there is a peer, resolved or not. */
static union addr local_name(const struct sock *sock)
{
	union addr name =
		sock->kind == &kind_connection && sock->cm.id ? cm_local(sock->cm.id) : sock->name;
	union addr source;

	if (addr_is_any(&name) && sock->peer.sa.sa_family && !addr_source_for(&sock->peer, &source))
		return addr_with_port(&source, addr_port(&name));
	return name;
}

int call_getsockname(int fd, struct sockaddr *addr, socklen_t *size)
{
	struct sock *sock;
	union addr name;
	int rc = sock_enter(fd, &sock);

	if (rc)
		return rc;
	name = local_name(sock);
	return (int)sock_leave(sock, addr_export(&name, sock->family, addr, size));
}

int call_getpeername(int fd, struct sockaddr *addr, socklen_t *size)
{
	struct sock *sock;
	int rc = sock_enter(fd, &sock);

	if (rc)
		return rc;
	if (sock->kind == &kind_datagram ? sock->peer.sa.sa_family : connection_is_up(sock))
		rc = addr_export(&sock->peer, sock->family, addr, size);
	else
		rc = -ENOTCONN;
	return (int)sock_leave(sock, rc);
}
