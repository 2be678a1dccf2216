/* How two processes that meet in the shared directory find out whether they know the same SYN. */
#ifndef SIDELANE_PEER_EXCHANGE_H
#define SIDELANE_PEER_EXCHANGE_H

#include "core/curve25519.h"
#include "peer/key.h"

/* What the two may have in common. The key serves where there is no timestamp. */
enum ground {
	BY_STAMP,
	BY_KEY,
	GROUNDS,
};

/* The dialler sends its share, and this is the listener's answer. */
struct exchange_answer {
	uint8_t share[CURVE_SIZE];
	uint8_t confirmations[GROUNDS][TOKEN_SIZE];
};

/* One end's part. A secret whose ground this end lacks is random. */
struct exchange {
	uint8_t scalar[CURVE_SIZE];
	uint8_t share[CURVE_SIZE];
	uint8_t secrets[GROUNDS][TOKEN_SIZE];
};

/* Makes our share. stamp may be NULL. Returns false if the kernel has no random bytes. */
bool exchange_begin(struct exchange *exchange, const uint32_t *stamp);
/* For the listener. channel is from peer_name_channel. */
struct exchange_answer exchange_answer(struct exchange *exchange, const uint8_t share[CURVE_SIZE],
				       uint64_t channel);
/* For the dialler. Returns false unless the listener has shown one of our secrets. */
bool exchange_check_answer(struct exchange *exchange, const struct exchange_answer *answer,
			   uint64_t channel, bool may_use_key, uint8_t secret[TOKEN_SIZE]);
/* What shows the listener that the dialler has that secret too. */
uint64_t exchange_ticket(const uint8_t secret[TOKEN_SIZE]);
bool exchange_check_ticket(const struct exchange *exchange, uint64_t ticket,
			   uint8_t secret[TOKEN_SIZE]);

#endif
