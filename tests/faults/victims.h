/* Kills and stops for the soak: short-lived peers that die in the middle of a checked stream. */
#ifndef SIDELANE_TESTS_VICTIMS_H
#define SIDELANE_TESTS_VICTIMS_H

#include "support/test.h"

struct toll {
	unsigned long kills;
	unsigned long kills_on_lane; /* the connection had carried bytes on a lane */
	unsigned long stops;	     /* of a victim, or of the calling process */
};

/* Forks the process that starts, stops and kills victims. Call it before opening connections. */
void victims_begin(unsigned int seed);
/*
 * Exchanges bytes with one victim until it is killed, and checks them and the ending. Meanwhile
 * the calling process may be stopped for a while, so its other threads must allow for EINTR.
 */
void outlive_a_victim(void);
struct toll victims_end(void);

#endif
