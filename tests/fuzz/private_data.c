/* Fuzzes private data: each input is read as a stream's hello, a lane's, and a rejection. */
#include "fuzz.h"
#include "rdma/cm.h"

#define STOCK_SIZE 40
#define REJECTION_SIZE 4

static uint8_t rejection[REJECTION_SIZE];

int rdma_reject(struct rdma_cm_id *id, const void *private_data, uint8_t private_data_len)
{
	(void)id;
	require(private_data_len == sizeof(rejection));
	memcpy(rejection, private_data, sizeof(rejection));
	return 0;
}

int rdma_reject_ece(struct rdma_cm_id *id, const void *private_data, uint8_t private_data_len)
{
	return rdma_reject(id, private_data, private_data_len);
}

static uint64_t iomaps_stated(const uint8_t *data)
{
	if (!(data[1] & 0x02))
		return 0;
	return data[7] <= 128 ? data[7] : (data[7] & 0x7fU) * 256;
}

static bool wraps(uint64_t address, uint64_t size)
{
	return address + size < address;
}

/* The rules of docs/protocol.md, by its offsets. */
static bool is_valid(const uint8_t *data, bool lane)
{
	uint64_t targets = number_at(data + 20, 4);
	uint64_t buffer = number_at(data + 36, 4);
	bool sidelane = data[1] & 0x04;

	return data[0] == (lane ? 0x4d : 1) && number_at(data + 2, 2) && targets >= 2 &&
	       !wraps(number_at(data + 8, 8), targets * 16 + iomaps_stated(data) * 24) && buffer &&
	       !wraps(number_at(data + 24, 8), buffer) && (!sidelane || number_at(data + 40, 4)) &&
	       (!lane || (sidelane && number_at(data + 44, 2)));
}

static void check_hello(struct input input, bool lane)
{
	uint8_t padded[WIRE_LANE_HELLO_SIZE];
	uint8_t again[WIRE_LANE_HELLO_SIZE];
	struct hello hello;
	enum reason reason = wire_decode_hello(&hello, input.data, input.size, lane);
	bool whole = input.size >= STOCK_SIZE;
	size_t size;

	take_bytes(&input, padded, sizeof(padded));
	require(!reason == (whole && is_valid(padded, lane)));
	if (reason) {
		require(reason == REASON_MALFORMED || reason == REASON_VERSION);
		return;
	}
	require(hello.sidelane == !!(padded[1] & 0x04));
	require(hello.grows == (lane || (padded[1] & 0x08)));
	require(hello.foreign_order == ((padded[1] & 0x01) != (BYTE_ORDER == BIG_ENDIAN)));
	require(hello.iomaps == iomaps_stated(padded));
	require(hello.iomaps == wire_round_iomaps(hello.iomaps));
	size = wire_encode_hello(&hello, again);
	require(size == (lane ? WIRE_LANE_HELLO_SIZE : WIRE_HELLO_SIZE));
	/* The flags describe the sender, and the reserved bytes are dropped. */
	require(again[0] == padded[0] && !memcmp(again + 2, padded + 2, 2));
	require(iomaps_stated(again) == hello.iomaps);
	require(!memcmp(again + 8, padded + 8, size - 8));
}

/* Bytes beyond the data's size hold a rejection of ours, which must count for nothing. */
static void check_rejection(struct input input, enum rdma_cm_event_type type, int status,
			    enum reason unstated)
{
	struct cm_event event = { .type = type,
				  .status = status,
				  .data_size = MIN(input.size, sizeof(event.data)),
				  .data = { 'S', 'L', 'R', REASON_BACKLOG } };
	struct failure failure;

	memcpy(event.data, input.data, event.data_size);
	failure = cm_failure(&event);
	require(failure.remote && reason_errno(failure.reason) > 0);
	if (input.size < REJECTION_SIZE || memcmp(input.data, "SLR", 3) != 0 || input.data[3] < 1 ||
	    input.data[3] > 8) {
		require(failure.reason == unstated);
		return;
	}
	cm_reject(NULL, failure.reason);
	require(!memcmp(rejection, input.data, sizeof(rejection)));
}

void run(struct input *input)
{
	check_hello(*input, false);
	check_hello(*input, true);
	check_rejection(*input, RDMA_CM_EVENT_REJECTED, 8, REASON_NO_LISTENER);
	check_rejection(*input, RDMA_CM_EVENT_REJECTED, 28, REASON_REFUSED);
	check_rejection(*input, RDMA_CM_EVENT_REJECTED, 35, REASON_ECE);
	check_rejection(*input, RDMA_CM_EVENT_UNREACHABLE, 1, REASON_NO_LISTENER);
	check_rejection(*input, RDMA_CM_EVENT_UNREACHABLE, 2, REASON_REFUSED);
}

void make_seeds(void)
{
	/* The second is as near to wrapping as it may be. */
	static const struct hello hellos[] = {
		{ .credits = 64,
		  .iomaps = 256,
		  .table = { 0x1000, 1, 8 },
		  .buffer = { 0x2000, 2, RING_MIN },
		  .tx_ring = RING_MIN },
		{ .credits = 1,
		  .table = { UINT64_MAX - 32, 1, 2 },
		  .buffer = { UINT64_MAX - 1, 2, 1 },
		  .tx_ring = 1,
		  .lane_port = 1 },
	};
	uint8_t data[WIRE_LANE_HELLO_SIZE];

	for (size_t i = 0; i < ARRAY_SIZE(hellos); i++) {
		put_bytes(data, wire_encode_hello(&hellos[i], data));
		end_seed();
	}
	PUT('S', 'L', 'R', REASON_ECE);
	end_seed();
}
