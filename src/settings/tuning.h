/* The settings of rdma-core's rsocket: its tuning files, and librspreload's variables. */
#ifndef SIDELANE_SETTINGS_TUNING_H
#define SIDELANE_SETTINGS_TUNING_H

#include <stdbool.h>
#include <stdint.h>

#define TUNING_DIRECTORY "/etc/rdma/rsocket"

enum tunable {
	TUNE_RECEIVE_RING,
	TUNE_SEND_RING,
	TUNE_SEND_QUEUE,
	TUNE_RECEIVE_QUEUE,
	TUNE_INLINE,
	TUNE_IOMAPS,
	TUNE_SPIN_MICROSECONDS,
	TUNABLES,
};

struct tuned {
	const char *name;   /* of its file */
	const char *origin; /* the file's path or the variable's name, or NULL if it is not set */
	bool is_variable;
	uint32_t number; /* brought within what Sidelane supports */
};

/* Returns the number of bad values. It complains of each, and leaves it unset. */
unsigned int tuning_read(struct tuned tuning[TUNABLES],
			 void (*complain)(const char *text, void *context), void *context);

#endif
