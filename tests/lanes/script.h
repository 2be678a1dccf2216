/*
 * A script of calls on a connection between puppets, each of which is compared with TCP's.
 *
 * Puppets hold the tested connection. The test holds the reference, which stays on TCP, and closes
 * an end of it when the last puppet has let go of that end. To the kernel a kill, an exit and a
 * close are all the same, and a stop, a fork or a hand-over is nothing. on-kernel checks that.
 */
#ifndef SIDELANE_TESTS_SCRIPT_H
#define SIDELANE_TESTS_SCRIPT_H

#include "lanes/puppets.h"

#define HOLDERS_MAX 3
#define READ_EVENTS (POLLIN | POLLRDHUP)

/* The client's or the server's end of both connections. */
struct end {
	const char *name;
	struct end *peer;
	struct party *party;
	struct puppet *holders[HOLDERS_MAX];
	int holder_count;
	struct puppet *first; /* the holder that connected or accepted */
	int reference;
	struct order blocked; /* the call in which party->puppet sleeps, if is_blocked */
	bool is_blocked;
	bool has_set;	  /* its holders share an epoll set */
	bool handed_over; /* it may have left the lane without waiting for the peer's resend */
	bool deaf;	  /* it has shut down reading or closed, so bytes provoke a reset */
	bool shut;	  /* it has shut down writing */
	bool lingers;	  /* it has set SO_LINGER to zero */
	bool resets;	  /* its close was a reset */
	bool killed;	  /* a signal has ended one of its holders */
	bool orphaned;	  /* it goes on while the holder that had the lane is dead or stopped */
};

/* One round's state. */
struct script {
	unsigned int first_seed;
	unsigned int seed;
	struct parties parties;
	struct end ends[2];
	int forks;
	bool disturbed;	     /* a step has ended, stopped or shared something */
	bool returning;	     /* a resend may be under way, so that events may be late */
	bool may_reset;	     /* docs/one-host.md allows an error in place of a dead peer's bytes */
	bool may_hide_reset; /* the peer cannot tell it from the one that a killed owner causes */
	bool is_over;	     /* an allowed difference has come, which ends the round */
	char text[16384];
	size_t length;
};

extern struct script script;

/* Adds a line to the script, about the puppet that acts for this end. */
__attribute__((format(printf, 2, 3))) void note(const struct end *end, const char *format, ...);
void give_up(const char *why);
int unread_at(const struct end *end);
bool is_readable(const struct end *end);
struct answer on_reference(struct end *end, struct order order);
struct answer compare(struct end *end, struct order order);
/* For a call that means nothing to the reference. */
void perform(struct end *end, enum verb verb, int flags);
/* Ends a blocked call if TCP's would have woken by now. */
void collect(struct end *end);

#endif
