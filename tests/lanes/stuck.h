/* Holds one of Sidelane's threads up inside a call into the RDMA libraries. */
#ifndef SIDELANE_TESTS_STUCK_H
#define SIDELANE_TESTS_STUCK_H

#include "support/test.h"

enum step {
	/* These are part of opening a device. */
	LIST_DEVICES, /* with a lock of each library's taken */
	OPEN_DEVICE,
	OPENED_DEVICE,	   /* its fds are open, and Sidelane has yet to hear of them */
	OPENED_OWN_DEVICE, /* the same for Sidelane's own context, which follows librdmacm's */
	/* These are part of each dial. */
	CREATE_ID,
	BIND,
	RESOLVE_ROUTE,
	CREATED_CHANNEL,
	CREATE_QP,
	DESTROY_QP,
	STEPS,
	LOAD_DRIVERS, /* the first listing of devices, for which a fork does wait */
};

#define OPENING_STEPS CREATE_ID

/* A thread that reaches this step sets stuck, and waits until it is STEPS again. */
extern _Atomic enum step slow_step;
extern _Atomic bool stuck;
/* This process's calls of ibv_post_send. */
extern _Atomic unsigned long posts;

/* A connection on TCP, for whose server a thread of Sidelane's is stuck at that step. */
struct pair stuck_pair(enum step step);

#endif
