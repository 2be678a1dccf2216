/* Carries our reason in a rejection's private data, and reads it from a failed attempt. */
#include "rdma/cm.h"

#include <errno.h>
#include <string.h>

/* The status of a REJECTED event, and of an UNREACHABLE one that answers a datagram socket. */
enum {
	REJ_NO_SERVICE = 8,
	REJ_VENDOR_OPTION = 35,
	SIDR_NO_SERVICE = 1,
	SIDR_REJECTED = 2,
};

/* One byte with the reason follows. */
static const uint8_t tag[] = { 'S', 'L', 'R' };

void cm_reject(struct rdma_cm_id *id, enum reason reason)
{
	uint8_t data[sizeof(tag) + 1];

	memcpy(data, tag, sizeof(tag));
	data[sizeof(tag)] = (uint8_t)(reason <= REASON_NO_LISTENER ? reason : REASON_RESOURCES);
	if (reason == REASON_ECE)
		rdma_reject_ece(id, data, sizeof(data));
	else
		rdma_reject(id, data, sizeof(data));
}

static struct failure refusal(const struct cm_event *event, enum reason otherwise)
{
	uint8_t code = event->data[sizeof(tag)];
	bool stated = event->data_size > sizeof(tag) && !memcmp(event->data, tag, sizeof(tag)) &&
		      code > REASON_NONE && code <= REASON_NO_LISTENER;

	return (struct failure){ .reason = stated ? code : otherwise, .remote = true };
}

/* iWARP reports how its TCP connect has failed. */
static struct failure connect_failure(const struct cm_event *event)
{
	switch (event->status) {
	case -ECONNREFUSED:
		return refusal(event, REASON_NO_LISTENER);
	case -ETIMEDOUT:
		return failure_here(REASON_TIMEOUT);
	case -EHOSTUNREACH:
		return failure_here(REASON_NO_HOST);
	case -ENETUNREACH:
		return failure_here(REASON_NO_ROUTE);
	case -ENOMEM:
	case -EADDRINUSE:
	case -EADDRNOTAVAIL:
		return failure_here(REASON_RESOURCES);
	default:
		return failure_here(REASON_LINK);
	}
}

struct failure cm_failure(const struct cm_event *event)
{
	int status = event->status;

	switch (event->type) {
	case RDMA_CM_EVENT_ADDR_ERROR:
	case RDMA_CM_EVENT_ROUTE_ERROR:
		return failure_here(status == -ETIMEDOUT ? REASON_NO_HOST : REASON_NO_ROUTE);
	case RDMA_CM_EVENT_REJECTED:
		if (status == REJ_VENDOR_OPTION)
			return refusal(event, REASON_ECE);
		return refusal(event, status == REJ_NO_SERVICE || status == -ECONNREFUSED
					      ? REASON_NO_LISTENER
					      : REASON_REFUSED);
	case RDMA_CM_EVENT_UNREACHABLE:
		if (status == SIDR_NO_SERVICE)
			return refusal(event, REASON_NO_LISTENER);
		return status == SIDR_REJECTED ? refusal(event, REASON_REFUSED)
					       : failure_here(REASON_TIMEOUT);
	case RDMA_CM_EVENT_DISCONNECTED:
		return failure_here(REASON_PEER_GONE);
	case RDMA_CM_EVENT_DEVICE_REMOVAL:
		return failure_here(REASON_DEVICE_REMOVED);
	case RDMA_CM_EVENT_CONNECT_ERROR:
		return connect_failure(event);
	default:
		return failure_here(REASON_NONE);
	}
}
