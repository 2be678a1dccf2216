/*
 * A layer over Soft-RoCE that behaves as the driver of an RDMA card does, where the two are known
 * to differ. The facts are from the drivers' sources, and none has been checked on a card.
 */
#ifndef SIDELANE_TESTS_CARD_H
#define SIDELANE_TESTS_CARD_H

#include <stdatomic.h>
#include <stdbool.h>

#define CARD_VECTORS 8

/* A test sets these before they matter. */
struct card_faults {
	atomic_bool lacks_guid;	    /* a virtual function, under librdmacm before rdma-core 56 */
	atomic_bool is_removed;	    /* destroying an object fails */
	atomic_bool has_old_kernel; /* which does not copy pinned pages at a fork */
	atomic_bool refuses_fork_init;
	atomic_bool is_cut;		/* writes are accepted, and never leave or complete */
	atomic_bool delays_completions; /* of writes: those of a poll are reported by a later one */
	/* This thread is cancelled in its next poll, as if the driver had printed there. */
	atomic_int cancels_poller;
};

/* What the layer has seen. */
struct card_log {
	atomic_int queue_pairs;	   /* ever made */
	atomic_uint vectors;	   /* a bit for each that a completion queue has used */
	atomic_int classes[256];   /* how many queue pairs have had each traffic class */
	atomic_int unsafe_queues;  /* made while a fork would have broken them */
	atomic_int wrapped_writes; /* of two parts, and small enough to go inline */
	atomic_int largest_write;
};

extern struct card_faults card_faults;
extern struct card_log card_log;

/*
 * Chooses mlx5, irdma, bnxt_re or hns, as SIDELANE_TEST_CARD does at the start. Until then every
 * call passes unchanged. Call it before the first use of RDMA.
 */
void card_insert(const char *name);

#endif
