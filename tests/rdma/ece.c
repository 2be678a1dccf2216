/* ECE: on the real wire, with this file standing in for a provider that has options. */
#include "support/raw.h"

#define VENDOR 0x123456
#define REJECTED_FOR_ECE 35

/* The options of the QPs that will be made, in order; 0 for a provider without ECE. */
static uint32_t capable[2];

static struct {
	struct ibv_qp *qp;
	uint32_t options;
	int sets;
} provider[COUNT(capable)];

static size_t index_of(struct ibv_qp *qp)
{
	size_t i = 0;

	while (i + 1 < COUNT(provider) && provider[i].qp && provider[i].qp != qp)
		i++;
	if (provider[i].qp != qp) {
		provider[i].qp = qp;
		provider[i].options = capable[i];
	}
	return i;
}

int ibv_query_ece(struct ibv_qp *qp, struct ibv_ece *ece)
{
	size_t i = index_of(qp);

	if (!capable[i])
		return EOPNOTSUPP;
	*ece = (struct ibv_ece){ .vendor_id = VENDOR, .options = provider[i].options };
	return 0;
}

int ibv_set_ece(struct ibv_qp *qp, struct ibv_ece *ece)
{
	size_t i = index_of(qp);

	ck_assert_msg(capable[i] && ece->vendor_id == VENDOR, "set on a provider that cannot");
	ck_assert_msg(qp->state == IBV_QPS_INIT, "options must be set before RTR");
	provider[i].options = ece->options & capable[i];
	provider[i].sets++;
	return 0;
}

static int requiring(int fd, uint32_t options)
{
	struct sidelane_ece ece = { VENDOR, options };

	assert_ok(rsetsockopt(fd, SOL_RDMA, SIDELANE_REQUIRE_ECE, &ece, sizeof(ece)));
	return fd;
}

static void expect_ece(int fd, uint32_t options)
{
	struct sidelane_ece ece = params_of(fd).ece;

	ck_assert_uint_eq(ece.vendor_id, options ? VENDOR : 0);
	ck_assert_uint_eq(ece.options, options);
}

TEST(both_ends_apply_the_options_that_they_share)
{
	struct pair pair;

	capable[0] = 0x0f;
	capable[1] = 0x3c;
	pair = pair_up(requiring(new_socket(AF_INET, SOCK_STREAM), 0x04),
		       requiring(new_listener(), 0x08));
	expect_ece(pair.client, 0x0c);
	expect_ece(pair.server, 0x0c);
	for (size_t i = 0; i < COUNT(provider); i++)
		ck_assert(provider[i].sets == 1 && provider[i].options == 0x0c);
	send_text(pair.client, "agreed");
	expect_text(pair.server, "agreed");
}

TEST_LOOP(a_provider_without_ece_connects_as_usual, 3)
{
	struct pair pair;

	if (_i < 2)
		capable[_i] = 0xff;
	pair = new_pair();
	expect_ece(pair.client, 0);
	expect_ece(pair.server, 0);
	ck_assert(!provider[0].options && !provider[1].options);
	send_text(pair.client, "plain");
	expect_text(pair.server, "plain");
}

/* Required by the server, by the client, and by a client that lacks them itself. */
TEST_LOOP(required_options_that_cannot_be_met_refuse_the_connection, 3)
{
	int listener = requiring(new_listener(), _i ? 0 : 0x30);
	int client = requiring(new_socket(AF_INET, SOCK_STREAM), _i * 0x08);
	union address address = name_of(listener);

	capable[0] = 0x0f;
	capable[1] = 0x31;
	assert_fails(rconnect(client, ADDRESS(address)), EOPNOTSUPP);
	assert_reason(client, _i ? "ECE" : "refused by the peer: the required ECE");
}

static struct raw *offering(int listener, uint32_t vendor, uint32_t options)
{
	struct raw *raw = raw_client(name_of(listener), RDMA_PS_TCP);
	struct ibv_ece ece = { .vendor_id = vendor, .options = options };

	assert_ok(rdma_set_local_ece(raw->id, &ece));
	return raw;
}

/* From our vendor, from another, and to a provider without ECE. */
TEST_LOOP(the_answer_crosses_the_wire, 3)
{
	struct raw *raw = offering(new_listener(), _i == 1 ? 0x654321 : VENDOR, 0x33);

	capable[0] = _i < 2 ? 0x0f : 0;
	ck_assert_int_eq(raw_request(raw), RDMA_CM_EVENT_CONNECT_RESPONSE);
	ck_assert_uint_eq(raw->peer_ece.options, _i ? 0 : 0x03);
	ck_assert_uint_eq(provider[0].options, _i ? 0 : 0x03);
}

TEST(the_offer_crosses_the_wire)
{
	struct raw *listener = raw_listener(RDMA_PS_TCP);
	union address address = raw_name(listener);
	struct raw *raw;

	capable[0] = 0xabcd;
	assert_fails(rconnect(new_socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK), ADDRESS(address)),
		     EINPROGRESS);
	raw = raw_next_request(listener);
	ck_assert_uint_eq(raw->peer_ece.vendor_id, VENDOR);
	ck_assert_uint_eq(raw->peer_ece.options, 0xabcd);
}

TEST(a_refusal_over_ece_has_its_own_status)
{
	struct raw *raw = offering(requiring(new_listener(), 0x01), VENDOR, 0x01);

	ck_assert_int_eq(raw_request(raw), RDMA_CM_EVENT_REJECTED);
	ck_assert_int_eq(raw->event.status, REJECTED_FOR_ECE);
}
