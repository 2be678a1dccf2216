/* Binds an rsocket's CM id to its name, and again if its device goes and comes back. */
#include "rsocket/rsock.h"

#define PORT_TRIES 16

int rsock_import(const struct rsock *rs, union addr *out, const struct sockaddr *user,
		 socklen_t size)
{
	int rc = addr_import(out, rs->family, user, size);

	if (!rc && out->sa.sa_family != rs->family && rs->options.v6only)
		return -ENETUNREACH;
	return rc;
}

static enum reason check_device(const struct cm *cm)
{
	struct device *device;

	return cm->id->verbs ? device_of(cm->id, &device) : REASON_NONE;
}

/*
 * The CM would choose with no regard for TCP, whose ports iWARP shares. A socket in direct mode may
 * need its port on TCP too, if it turns to a loopback address.
 */
static int bind_free_port(struct rsock *rs, const union addr *name)
{
	int rc = -EADDRINUSE;

	for (int tries = 0; rc == -EADDRINUSE && tries < PORT_TRIES; tries++) {
		union addr chosen = addr_with_port(name, addr_free_tcp_port(name));

		rc = cm_bind(&rs->cm, &chosen, false, rs->options.v6only);
	}
	/* Only now, so that the port is not one that another socket is sharing. */
	if (!rc && rs->options.reuse)
		return cm_allow_reuse(&rs->cm);
	return rc == -EADDRINUSE ? cm_bind(&rs->cm, name, rs->options.reuse, rs->options.v6only)
				 : rc;
}

int rsock_bind_id(struct rsock *rs, int family, enum cm_channel channel)
{
	union addr name = rs->name;
	int rc;

	if (name.sa.sa_family != family) {
		if (!addr_is_any(&name))
			return -ENETUNREACH;
		name = addr_any(family, addr_port(&name));
	}
	if (rs->cm.id && rs->cm.id->route.addr.src_addr.sa_family == family)
		return 0;
	cm_close(&rs->cm);
	rc = cm_open(&rs->cm, &rs->sock.owner, rs->port_space, channel);
	if (!rc && !addr_port(&name) && rs->port_space == RDMA_PS_TCP)
		rc = bind_free_port(rs, &name);
	else if (!rc)
		rc = cm_bind(&rs->cm, &name, rs->options.reuse, rs->options.v6only);
	rs->failure = failure_here(rc == -ENODEV ? REASON_NO_DEVICE : REASON_NONE);
	if (!rc) {
		rs->failure.reason = check_device(&rs->cm);
		rc = -reason_errno(rs->failure.reason);
	}
	if (rc)
		cm_close(&rs->cm);
	return rc;
}

int rsock_bind_name(struct rsock *rs, enum cm_channel channel)
{
	int rc = rsock_bind_id(rs, rs->name.sa.sa_family, channel);
	union addr given;

	if (rc)
		return rc;
	given = cm_local(rs->cm.id);
	rs->name = addr_with_port(&rs->name, addr_port(&given));
	rs->bound = true;
	return 0;
}

void rsock_shed_id(struct sock *sock)
{
	struct rsock *rs = rsock_of(sock);

	if (!device_is_gone(rs->cm.id))
		return;
	cm_close(&rs->cm);
	service_schedule(&rs->sock.owner.task, clock_now());
}

int64_t rsock_listen_again(struct sock *sock, int64_t now)
{
	struct rsock *rs = rsock_of(sock);

	if (rs->cm.id || !sock->handles)
		return NEVER;
	if (!rsock_bind_id(rs, rs->name.sa.sa_family, CM_SHARED) && !cm_listen(&rs->cm))
		return NEVER;
	cm_close(&rs->cm);
	return now + REBIND_INTERVAL;
}
