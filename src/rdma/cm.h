/* Connection manager ids: synchronous ones, and those on the process's shared event channel. */
#ifndef SIDELANE_RDMA_CM_H
#define SIDELANE_RDMA_CM_H

#include "core/addr.h"
#include "core/owner.h"
#include "core/reason.h"

#include <rdma/rdma_cma.h>

/* A copy of an event, which is acknowledged before anyone acts on it. */
struct cm_event {
	struct notice notice;
	enum rdma_cm_event_type type;
	int status;
	uint64_t serial;	    /* of the struct cm that it is for; a request's listener */
	struct rdma_cm_id *request; /* a new id, which the owner adopts or refuses */
	union {
		struct rdma_conn_param conn;
		struct rdma_ud_param ud;
	};
	size_t data_size;
	uint8_t data[UINT8_MAX];
};

enum cm_channel {
	CM_SYNCHRONOUS, /* the caller fetches events, with cm_fetch */
	CM_SHARED,	/* the service thread delivers them */
};

/* It must not move while open. The owner's lock guards it. */
struct cm {
	struct rdma_cm_id *id; /* NULL when closed */
	struct owner *owner;
	uint64_t serial; /* 0 when closed; it reveals an event for an earlier id */
	enum cm_channel channel;
	/*
	 * From cm_notify, or an accept on iWARP, until the owner has had ESTABLISHED and clears it.
	 * Destroying the id could block for long meanwhile.
	 */
	bool is_establishing;
};

int cm_open(struct cm *cm, struct owner *owner, enum rdma_port_space space,
	    enum cm_channel channel);
void cm_adopt(struct cm *cm, struct owner *owner, struct rdma_cm_id *request);
void cm_close(struct cm *cm);
/* Closes cm but for its id, which the caller must destroy. Its events reach nobody. */
void cm_let_go(struct cm *cm);
/* Moves a synchronous id to the shared channel, and frees its fd. */
int cm_share(struct cm *cm);
bool cm_fetch(struct cm *cm, struct cm_event *event);
/* The event that an owner was given, or NULL if that is a request for some other listener. */
const struct cm_event *cm_take(struct notice *notice, const struct cm *listener);

/* Fails with the errno that a kernel socket would give. */
int cm_bind(struct cm *cm, const union addr *local, bool reuse, bool v6only);
/* Lets later binds with reuse share the port. */
int cm_allow_reuse(struct cm *cm);
int cm_listen(struct cm *cm);
union addr cm_local(const struct rdma_cm_id *id);
union addr cm_remote(const struct rdma_cm_id *id);
/* The id's route, in the form that cm_resolve_route takes. False if it has none yet. */
bool cm_path(const struct cm *cm, struct ibv_path_data *path);
/* The CM takes a listener on a loopback address for a wildcard, open to other hosts. */
bool cm_request_is_for(const struct rdma_cm_id *request, const union addr *listener);

/* Each of these starts a step that ends in an event. route may be NULL. */
enum reason cm_resolve_addr(struct cm *cm, const union addr *remote, uint8_t tos);
enum reason cm_resolve_route(struct cm *cm, const void *route, size_t route_size);
enum reason cm_connect(struct cm *cm, struct rdma_conn_param *param);

/*
 * Establishes an accepted connection whose ready-to-use message is missing. If the connection ends
 * before the kernel has followed this up, the kernel goes on repeating its reply for 98 s, and
 * destroying the id blocks for that long. So do not call it needlessly, nor close while
 * establishing.
 */
void cm_notify(struct cm *cm);

/* Tells the peer why we will not go on. */
void cm_reject(struct rdma_cm_id *id, enum reason reason);
/* Destroys a request that was not adopted, rejecting it unless reason is REASON_NONE. */
void cm_dismiss(struct rdma_cm_id *request, enum reason reason);
/* What an event that ends an attempt to connect means. */
struct failure cm_failure(const struct cm_event *event);

/* Closes the shared channel. There must be no id, and the service thread must be stopped. */
void cm_shut_down(void);

#endif
