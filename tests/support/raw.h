/* A peer made of bare verbs, written from docs/protocol.md, that can also break the rules. */
#ifndef SIDELANE_TESTS_RAW_H
#define SIDELANE_TESTS_RAW_H

#include "support/test.h"

#define RAW_BUFFER 4096
#define RAW_TARGETS 2
#define RAW_CREDITS 32
#define RAW_NO_WORD UINT32_MAX

#define WORD_DATA(size) ((uint32_t)(size))
#define WORD_CREDIT(limit) (4U << 29 | (limit))
#define WORD_IOMAP(index) (6U << 29 | (index))
#define WORD_CONTROL(code) (7U << 29 | (code))

struct raw_region {
	uint64_t addr;
	uint32_t key;
	uint32_t size;
};

/* In network order. */
struct raw_hello {
	uint8_t version;
	uint8_t flags;
	uint16_t credits;
	uint8_t reserved[3];
	uint8_t iomaps;
	struct raw_region table;
	struct raw_region buffer;
};

struct raw {
	struct rdma_event_channel *channel;
	struct rdma_cm_id *id;
	struct ibv_pd *pd;
	struct ibv_cq *send_cq;
	struct ibv_cq *recv_cq;
	struct ibv_qp *qp;
	struct ibv_mr *mr;
	struct {
		char in[RAW_BUFFER];
		char out[RAW_BUFFER];
		struct raw_region table[RAW_TARGETS];
	} memory;
	/* What it will send; a test may change them. */
	struct raw_hello hello;
	struct rdma_conn_param param;
	/* From the last event. */
	struct rdma_cm_event event;
	uint8_t data[256];
	struct ibv_ece peer_ece;
	struct raw_region peer_table;
	struct raw_region peer_buffer;
	unsigned int peer_credits;
};

/* Resolves the address and makes a QP, ready for raw_request. */
struct raw *raw_client(union address to, enum rdma_port_space space);
/* Sends the request, and returns the event that answers it. */
enum rdma_cm_event_type raw_request(struct raw *raw);
/* Brings the QP to RTS. It sends no ready-to-use message. */
void raw_ready(struct raw *raw);
/* All of the above and the ready-to-use message. */
void raw_connect(struct raw *raw);

struct raw *raw_listener(enum rdma_port_space space);
union address raw_name(const struct raw *listener);
/* Waits for a request, and makes a QP for it. */
struct raw *raw_next_request(struct raw *listener);
void raw_reply(struct raw *raw);

enum rdma_cm_event_type raw_next_event(struct raw *raw);
/* Writes bytes and, unless it is RAW_NO_WORD, a word. Returns the completion's status. */
enum ibv_wc_status raw_write(struct raw *raw, uint64_t addr, uint32_t key, const void *bytes,
			     size_t size, uint32_t word);
void raw_send_word(struct raw *raw, uint32_t word);
/* Writes data into the peer's first buffer. */
void raw_send_text(struct raw *raw, const char *text);
/* The next word, or RAW_NO_WORD after that long. */
uint32_t raw_next_word(struct raw *raw, int milliseconds);
/* After an answer in RDMA_PS_UDP. */
void raw_send_datagram(struct raw *raw, const void *bytes, size_t size);

#endif
