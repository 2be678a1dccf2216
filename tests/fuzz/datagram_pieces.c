/*
 * Fuzzes reassembly. Each step of the input is a piece from one of many senders, or a pause. A
 * datagram must come out whole exactly when a simple model says so.
 */
#include "core/times.h"
#include "dgram/pieces.h"
#include "fuzz.h"

#include <stdlib.h>

#define SENDERS 128
#define PIECE_MAX (4096 - DGRAM_PIECE_HEADER_SIZE)

enum {
	STEP_PAUSE,
	STEP_FIRST, /* of a new datagram */
	STEP_NEXT,  /* the piece that the sender's datagram needs, if it has one */
	STEP_ANY,
	STEPS
};

/* A sender's unfinished datagram, if filled is not 0. */
struct model {
	uint32_t sequence;
	uint32_t size;
	uint32_t filled;
	int64_t began;
	uint64_t order;
};

struct trial {
	struct pieces pieces;
	struct model models[SENDERS];
	int64_t now;
	uint64_t begun;
};

static unsigned int count_unfinished(const struct trial *trial, size_t *oldest)
{
	unsigned int count = 0;

	for (size_t i = 0; i < SENDERS; i++)
		if (trial->models[i].filled &&
		    (!count++ || trial->models[i].order < trial->models[*oldest].order))
			*oldest = i;
	return count;
}

/* Returns whether the piece completes its datagram. */
static bool follow(struct trial *trial, struct model *model, const struct dgram_header *header,
		   uint32_t size)
{
	size_t oldest = 0;

	if (model->sequence != header->sequence || model->size != header->size ||
	    model->filled != header->offset)
		model->filled = 0;
	if (!header->offset && count_unfinished(trial, &oldest) == PIECES_DATAGRAMS_MAX)
		trial->models[oldest].filled = 0;
	if (!header->offset)
		*model = (struct model){ header->sequence, header->size, 0, trial->now,
					 ++trial->begun };
	else if (!model->filled)
		return false;
	model->filled += size;
	if (model->filled < model->size)
		return false;
	model->filled = 0;
	return true;
}

static void take_piece(struct trial *trial, struct input *input, uint64_t step)
{
	size_t sender = take(input, 1) % SENDERS;
	struct model *model = &trial->models[sender];
	struct dgram_header header = { .mtu = 4096,
				       .flags = DGRAM_TAKES_PIECES | DGRAM_PIECE,
				       .source = addr_any(AF_INET, htons((uint16_t)(sender + 1))),
				       .destination = addr_any(AF_INET, htons(1)) };
	uint8_t packet[DGRAM_PIECE_HEADER_SIZE + PIECE_MAX];
	uint32_t size = (uint32_t)take(input, 2) % (PIECE_MAX + 1);
	struct assembly *whole;

	header.sequence = step == STEP_NEXT ? model->sequence : (uint32_t)take(input, 1);
	header.size = (uint16_t)(step == STEP_NEXT ? model->size : take(input, 2));
	header.offset = (uint16_t)(step == STEP_NEXT  ? model->filled
				   : step == STEP_ANY ? take(input, 2)
						      : 0);
	if (step == STEP_NEXT)
		size = MIN(size, model->size - model->filled);
	dgram_encode_header(&header, packet);
	memcpy(packet + DGRAM_PIECE_HEADER_SIZE,
	       pattern_at(sender + header.sequence + header.offset), size);
	if (!dgram_decode_header(&header, packet, DGRAM_PIECE_HEADER_SIZE + size))
		return;
	whole = pieces_add(&trial->pieces, &header, packet + DGRAM_PIECE_HEADER_SIZE, size,
			   trial->now);
	require((whole != NULL) == follow(trial, model, &header, size));
	require(!whole ||
		(whole->size == header.size &&
		 !memcmp(whole->bytes, pattern_at(sender + header.sequence), whole->size)));
	free(whole);
}

static void pause_for(struct trial *trial, int64_t span)
{
	trial->now += span;
	pieces_expire(&trial->pieces, trial->now);
	require(pieces_deadline(&trial->pieces) > trial->now);
	for (size_t i = 0; i < SENDERS; i++)
		if (trial->now - trial->models[i].began >= SECOND)
			trial->models[i].filled = 0;
}

void run(struct input *input)
{
	struct trial trial = { .now = 0 };
	size_t oldest = 0;

	pieces_init(&trial.pieces);
	while (input->size) {
		uint64_t step = take(input, 1) % STEPS;

		if (step == STEP_PAUSE)
			pause_for(&trial, (int64_t)take(input, 1) * 10 * MILLISECOND);
		else
			take_piece(&trial, input, step);
		require(trial.pieces.count == count_unfinished(&trial, &oldest));
		require(trial.pieces.count <= PIECES_DATAGRAMS_MAX);
	}
	pieces_expire(&trial.pieces, NEVER);
	require(!trial.pieces.count);
}

void make_seeds(void)
{
	PUT(STEP_FIRST, 0, 1, 0, 0, 3, 0, STEP_NEXT, 0, 1, 0, STEP_PAUSE, 50, STEP_NEXT, 0, 1, 0);
	end_seed();
	for (uint8_t sender = 0; sender <= PIECES_DATAGRAMS_MAX; sender++)
		PUT(STEP_FIRST, sender, 0, 1, 0, 0, 2);
	PUT(STEP_NEXT, 0, 0, 1, STEP_NEXT, 1, 0, 1);
	end_seed();
}
