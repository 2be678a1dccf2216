/* The units of time, and every span, interval and deadline that the library chooses. */
#ifndef SIDELANE_CORE_TIMES_H
#define SIDELANE_CORE_TIMES_H

#include <stdint.h>

#define MICROSECOND INT64_C(1000)
#define MILLISECOND INT64_C(1000000)
#define SECOND INT64_C(1000000000)
#define NEVER INT64_MAX

/* Waiting. */
#define WAIT_SLICE (2 * MILLISECOND)		/* a sleep that some news cannot end */
#define FD_SLICE SECOND				/* a sleep on an fd number that may be reused */
#define SIGNAL_CHECK (250 * MICROSECOND)	/* a spin lets signals in this often */
#define HANDLERS_STALE_AFTER (10 * MILLISECOND) /* of sleep: reread signal handlers */
#define POLL_IDLE_SPAN (10 * MILLISECOND)	/* a large poll stops scanning a socket */
#define EPOLL_IDLE_SPAN MILLISECOND		/* a set stops scanning a socket, and arms it */
#define PACE_GAP_FIRST (4 * MICROSECOND)	/* between a busy thread's polls of other fds */
#define PACE_GAP_MAX (250 * MICROSECOND)
#define CANCEL_WAIT (20 * SECOND)    /* for a thread to end a call; longer than any of its naps */
#define NAP_FIRST (50 * MICROSECOND) /* naps double from this to the next */
#define NAP_MAX (5 * MILLISECOND)
#define LOCK_NAP                                                                         \
	(50 * MILLISECOND) /* of a thread that waits for a lock, in case nobody wakes it \
			    */

/* Spinning. */
#define SPIN_AUTO (-1)			    /* in place of a span: as long as the savings allow */
#define SAVINGS_UNIT_MIN (2 * MICROSECOND)  /* TCP's work for a message, on the quickest host */
#define SAVINGS_UNIT_MAX (32 * MICROSECOND) /* under a tracer, which slows every system call */
#define LOST_TURN MILLISECOND /* a yield this long gave another thread a whole time slice */
#define SAMPLE_SLEEP (20 * MICROSECOND) /* long enough that the thread really sleeps */

/* Closing, exit and exec. */
#define SOCK_LINGER (15 * SECOND)  /* a closed socket or an exit tries to deliver */
#define CLOSE_WAIT_BLOCKING SECOND /* the close of an rsocket waits for delivery */
#define CLOSE_WAIT_NONBLOCKING (20 * MILLISECOND)
#define LAST_RECORD_WAIT SECOND		  /* an exit or exec waits for the peer's record */
#define EXIT_THREAD_HOLD SECOND		  /* other threads are held after exit's closes */
#define VACATE_WAIT SECOND		  /* a dup2 waits for one of our fds to be closed */
#define GIVE_WAY_WAIT (100 * MILLISECOND) /* for returns to end, once in each shortage of fds */
#define GIVE_WAY_REST (100 * MILLISECOND) /* after giving way has freed no fd */
#define OPENING_WAIT (2 * SECOND)	  /* a close waits while a new fd is moved */

/* The service thread. */
#define BACKLOG_DELAY (200 * MICROSECOND)     /* a busy program posts its backlog sooner */
#define LAST_THREAD_CHECK (200 * MILLISECOND) /* once the main thread has ended */
#define THREAD_GONE_WAIT SECOND		      /* for the kernel to forget the joined thread */

/* The operator's switch. */
#define SWITCH_CHECK SECOND	     /* the service thread looks at it, if it is awake anyway */
#define OFF_REST (200 * MILLISECOND) /* a busy connection looks at it again */
#define OFF_SWEEP_FIRST MILLISECOND  /* between looks for lanes that are left; it doubles */
#define OFF_SWEEP_MAX (2 * SECOND)

/* When to try for a lane. */
#define STEADY_SPAN (500 * MILLISECOND)	 /* a few calls over this long count as busy */
#define REST_FIRST (125 * MILLISECOND)	 /* after a failed attempt; it doubles */
#define LENT_REST (50 * MILLISECOND)	 /* after a hand-over, for the new holder to start */
#define PROXY_REST (250 * MILLISECOND)	 /* between looks for a proxy on this host */
#define WORTHWHILE_LIFE (10 * SECOND)	 /* a lane this old resets that doubling */
#define CROWDED_REST (250 * MILLISECOND) /* when too many attempts are pending */
#define LISTEN_TURN (2 * SECOND)	 /* a listening end keeps a place that others want */
#define DIAL_TURN (250 * MILLISECOND)	 /* a dialling end does */
#define TURN_REST SECOND		 /* the least rest after such a turn */
#define DEMAND_SPAN (2 * SECOND)	 /* a refused attempt asks again well within this */
#define REMEMBER_SECONDS 30U		 /* how long a fact about a peer is believed */

/* Finding the peer. The listening end waits longer, as its peer may become busy later. */
#define LISTEN_SPAN (10 * SECOND)
#define DIAL_SPAN (2 * SECOND)
#define REDIAL_FIRST (250 * MICROSECOND) /* between dials; it quadruples */
#define REDIAL_MAX (250 * MILLISECOND)
#define LANE_CONNECT_SPAN (2 * SECOND) /* for one RDMA handshake */
#define LANE_HOLD_SPAN SECOND	       /* in eager mode, the first bytes wait for the search */
#define LANE_SET_UP_SPAN (2 * SECOND)  /* and before that, for the RDMA libraries to load */

/* Moving to a lane, and returning. */
#define MEET_SPAN (2 * SECOND)		 /* for the steps of a move that need no program */
#define ARRIVAL_CHECK (5 * MILLISECOND)	 /* for the few bytes of a round of the proof */
#define RECORD_CHECK (250 * MICROSECOND) /* for a move record that the peer has written */
#define PAUSE_SPAN SECOND		 /* bytes wait for the peer to drain TCP */
#define DRAIN_SPAN (100 * MILLISECOND)	 /* our program may stop reading meanwhile */
#define STALL_SPAN SECOND		 /* a peer that reads nothing then gets the rest on TCP */
#define STALL_SPAN_WHEN_LEAVING (200 * MILLISECOND)
#define LAST_WORD_SPAN (500 * MILLISECOND) /* for a last frame, when the link must go */
#define FRAGMENT_SPAN SECOND		   /* for the rest of a record that TCP has split */
#define LANE_PATIENCE (5 * SECOND)	   /* a hand-over waits for the peer, and then resets */
#define SHARED_CHECK (100 * MILLISECOND)   /* for a second process using the socket */
#define UNSEEN_CHECK (500 * MILLISECOND)   /* for a program that waits past the shim */
#define QUIET_CHECK (25 * MILLISECOND)	   /* of an RDMA lane, until it has settled */
#define OVERDUE_MIN (250 * MILLISECOND)	   /* a link is given up no sooner after it fell silent */
#define DEATH_SPAN SECOND		   /* between a killed peer's disconnect and its FIN */
#define KEEPIDLE_SECONDS 25 /* for firewalls; a probe precedes the usual return for idleness */

/* On one host. */
#define SAMPLE_SPAN (100 * MILLISECOND)	 /* an introduction for a short connection listens */
#define INTRODUCE_MAX SECOND		 /* between a search's tries, which start at REDIAL_FIRST */
#define UNREAD_SPAN (500 * MILLISECOND)	 /* bytes that lie unread for one to two of these return */
#define CHECKED_SPAN (250 * MILLISECOND) /* a process's first sends look for raw writes */
#define YOUNG_SPAN (10 * MILLISECOND)	 /* then the service thread watches a lane's socket */
#define ROUTINE_GRID (4 * MILLISECOND)	 /* the timers that every lane has fall on multiples */
#define CLOSE_GRACE (50 * MILLISECOND)	 /* for the peer to read much, before it is resent */
#define ENDING_WAIT (100 * MILLISECOND)	 /* for the rest of a step that the peer has begun */
#define SWEEP_INTERVAL SECOND		 /* a lane that sends no more frees its chunks */
#define TRIM_INTERVAL (3 * SECOND)	 /* free chunks lose their pages */
#define MARKED_FIN_WAIT_SECONDS 1	 /* in FIN_WAIT2, for a socket whose owner was lost */
#define MARKED_FIN_WAIT_MAX_MS 4000U /* the kernel raises that to 3.5 retransmission time-outs */
#define PEER_LIFETIME (30 * SECOND)  /* without a lane */

/* Between containers. */
#define STALE_ENTRY_SECONDS 60 /* an entry of the shared directory has outlived any search */
#define EXCHANGE_SPAN (250 * MILLISECOND)	 /* for the other end's next step of the exchange */
#define CHALLENGE_TAKE_SPAN (2 * MILLISECOND)	 /* a send waits for the checker to begin */
#define CHALLENGE_REST (10 * MILLISECOND)	 /* after the checker has not begun */
#define CHALLENGE_SPAN (20 * MILLISECOND)	 /* for all the rounds of one send */
#define CHALLENGE_USUAL_SPAN (500 * MICROSECOND) /* time beyond this counts as slow */
#define CHALLENGE_BURST (100 * MILLISECOND)	 /* of slow time, before it is rationed */
#define DRAIN_CHECK MILLISECOND			 /* while sends pause for a challenge */

/* RDMA. */
#define RESOLVE_TIMEOUT_MS 3000	     /* as long as the kernel's TCP waits for ARP */
#define CONNECT_TIMEOUT (8 * SECOND) /* the default; the CM can repeat a lost request once */
#define CONNECT_CHECK SECOND	     /* the first look at a connecting rsocket */
#define CONN_CONFIRM_AFTER (20 * MILLISECOND) /* ready-to-use may lag behind the data */
#define FIRST_WORD_WAIT SECOND /* on iWARP, an acceptor waits for its client to send first */
#define DRAIN_WAIT (200 * MILLISECOND)	 /* for iWARP's TCP, if no read can confirm a close */
#define PROBE_INTERVAL (5 * SECOND)	 /* of a silent peer, so that a dead one is noticed */
#define DEVICE_CHECK (2 * SECOND)	 /* for the removal of a device that has no CM id */
#define REMOVAL_CHECK (50 * MILLISECOND) /* until nothing holds a removed device */
#define REBIND_INTERVAL SECOND		 /* for a listener whose device was removed */
#define SPARE_LIFETIME SECOND		 /* a closed connection's memory is kept for reuse */
#define ROUTE_LIFETIME SECOND		 /* then a silent datagram peer is resolved again */
#define ASSEMBLY_SPAN SECOND		 /* for the rest of a datagram's pieces */
#define ASK_SPAN SECOND			 /* a real UDP socket waits for a peer's answer over RDMA */
#define ASK_REST_FIRST (2 * MILLISECOND) /* before it asks again; this doubles */
#define ASK_REST_MAX (30 * SECOND)

/* Merging small RDMA sends. */
#define MERGE_HOLD_SPAN (125 * MICROSECOND) /* then a sender that goes on posts by itself */
#define MERGE_BACKSTOP (150 * MICROSECOND)  /* then the service thread posts for it */
#define FLIGHT_MIN (2 * MICROSECOND)	    /* how long a post counts as in flight */
#define FLIGHT_MAX (20 * MICROSECOND)

#endif
