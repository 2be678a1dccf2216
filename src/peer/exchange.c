/*
 * A key exchange in the manner of CPace, whose password is the timestamp of the connection's SYN.
 * That is so short that a hash of it would give it away. Here it picks the base point of a
 * Diffie-Hellman exchange, so a stranger who takes part learns only whether one guess was right.
 */
#include "peer/exchange.h"

#include "core/blake2s.h"
#include "core/os.h"

#include <string.h>
#include <sys/random.h>

#define BASE_LABEL "sidelane base point"

bool exchange_begin(struct exchange *exchange, const uint32_t *stamp)
{
	uint8_t hash[CURVE_SIZE];
	uint8_t base[CURVE_SIZE];

	if (os_call(getrandom, exchange, sizeof(*exchange), GRND_NONBLOCK) != sizeof(*exchange))
		return false;
	if (stamp)
		blake2s(hash, sizeof(hash), BASE_LABEL, strlen(BASE_LABEL), stamp, sizeof(*stamp));
	else
		memcpy(hash, exchange->share, sizeof(hash));
	curve_map(base, hash);
	curve_multiply(exchange->share, exchange->scalar, base);
	return true;
}

static void make_secrets(struct exchange *exchange, const uint8_t share[CURVE_SIZE],
			 bool may_use_key)
{
	bool ours_is_greater = memcmp(exchange->share, share, CURVE_SIZE) > 0;
	uint8_t shares[2][CURVE_SIZE];
	uint8_t common[CURVE_SIZE];
	uint8_t any = 0;

	memcpy(shares[ours_is_greater], exchange->share, CURVE_SIZE);
	memcpy(shares[!ours_is_greater], share, CURVE_SIZE);
	curve_multiply(common, exchange->scalar, share);
	for (size_t i = 0; i < CURVE_SIZE; i++)
		any |= common[i];
	/* A share of small order gives 0, whatever the timestamp. */
	if (any)
		blake2s(exchange->secrets[BY_STAMP], TOKEN_SIZE, common, sizeof(common), shares,
			sizeof(shares));
	if (may_use_key && key_is_set())
		key_tag(exchange->secrets[BY_KEY], shares, sizeof(shares));
}

/* It covers the channel, so one that a third process has passed on is worth nothing. */
static void confirm(const uint8_t secret[TOKEN_SIZE], uint64_t channel,
		    uint8_t confirmation[TOKEN_SIZE])
{
	blake2s(confirmation, TOKEN_SIZE, secret, TOKEN_SIZE, &channel, sizeof(channel));
}

struct exchange_answer exchange_answer(struct exchange *exchange, const uint8_t share[CURVE_SIZE],
				       uint64_t channel)
{
	struct exchange_answer answer;

	make_secrets(exchange, share, true);
	memcpy(answer.share, exchange->share, CURVE_SIZE);
	for (int ground = 0; ground < GROUNDS; ground++)
		confirm(exchange->secrets[ground], channel, answer.confirmations[ground]);
	return answer;
}

bool exchange_check_answer(struct exchange *exchange, const struct exchange_answer *answer,
			   uint64_t channel, bool may_use_key, uint8_t secret[TOKEN_SIZE])
{
	uint8_t expected[TOKEN_SIZE];

	make_secrets(exchange, answer->share, may_use_key);
	for (int ground = 0; ground < GROUNDS; ground++) {
		memcpy(secret, exchange->secrets[ground], TOKEN_SIZE);
		confirm(secret, channel, expected);
		if (key_same_tag(expected, answer->confirmations[ground]))
			return true;
	}
	return false;
}

uint64_t exchange_ticket(const uint8_t secret[TOKEN_SIZE])
{
	uint64_t ticket;

	blake2s((uint8_t *)&ticket, sizeof(ticket), secret, TOKEN_SIZE, "", 0);
	return ticket;
}

bool exchange_check_ticket(const struct exchange *exchange, uint64_t ticket,
			   uint8_t secret[TOKEN_SIZE])
{
	for (int ground = 0; ground < GROUNDS; ground++) {
		memcpy(secret, exchange->secrets[ground], TOKEN_SIZE);
		if (exchange_ticket(secret) == ticket)
			return true;
	}
	return false;
}
