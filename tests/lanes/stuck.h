/* Holds the service thread up inside one of libibverbs' calls. */
#ifndef SIDELANE_TESTS_STUCK_H
#define SIDELANE_TESTS_STUCK_H

#include "support/test.h"

enum step {
	OPEN_DEVICE,
	OPENED_DEVICE, /* its fds are open, and Sidelane has yet to hear of them */
	CREATE_QP,
	DESTROY_QP,
	STEPS
};

/* A thread that reaches this step sets stuck, and waits until it is STEPS again. */
extern _Atomic enum step slow_step;
extern _Atomic bool stuck;
/* This process's calls of ibv_post_send. */
extern _Atomic unsigned long posts;

/* A connection on TCP, for whose server the service thread is stuck at that step. */
struct pair stuck_pair(enum step step);

#endif
