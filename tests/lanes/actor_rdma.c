/* The link of an end that is played by hand, over RDMA. */
#include "lanes/actor.h"
#include "support/raw.h"

#define LANE_VERSION 0x4d
#define FLAG_SIDELANE 0x04

struct link {
	struct raw *raw;
	struct {
		struct raw_hello common;
		uint32_t tx_ring;
		in_port_t port;
	} hello;
};

static void prepare(struct actor *actor, struct raw *raw, int fd)
{
	struct link *link = calloc(1, sizeof(*link));

	*link = (struct link){ raw, { raw->hello, htonl(RAW_BUFFER), peer_of(fd).in.sin_port } };
	link->hello.common.version = LANE_VERSION;
	link->hello.common.flags |= FLAG_SIDELANE;
	raw->param.private_data = &link->hello;
	raw->param.private_data_len = sizeof(link->hello);
	actor->link = link;
	actor->ring = (const uint8_t *)raw->memory.in;
}

/* The last event must be the other end's request or reply. */
static void name_links(struct actor *actor)
{
	const struct raw *raw = actor->link->raw;
	const struct rdma_ib_addr *gids = &raw->id->route.addr.addr.ibaddr;

	memcpy(actor->parties[actor->dials].link, &gids->sgid, sizeof(gids->sgid));
	memcpy(actor->parties[!actor->dials].link, &gids->dgid, sizeof(gids->dgid));
	actor->parties[actor->dials].number = htonl(raw->qp->qp_num);
	actor->parties[!actor->dials].number = htonl(raw->event.param.conn.qp_num);
}

static bool is_answered(struct actor *actor, int client)
{
	free(actor->link);
	prepare(actor, raw_client(name_of(client), RDMA_PS_TCP), client);
	return raw_request(actor->link->raw) == RDMA_CM_EVENT_CONNECT_RESPONSE;
}

void link_load(void)
{
	rdma_free_devices(rdma_get_devices(NULL));
}

/* Nothing but a dial tells when the client has begun to listen. */
void link_dial(struct actor *actor, int client)
{
	if (!is_auto_mode()) {
		link_load();
		ask_for(client, api.lanes);
	}
	assert_eventually(is_answered(actor, client));
	name_links(actor);
	raw_ready(actor->link->raw);
	assert_ok(rdma_establish(actor->link->raw->id));
}

void link_listen(struct actor *actor, int server)
{
	struct raw listener = { .channel = rdma_create_event_channel() };
	union address address = peer_of(server);

	/* The dial of an earlier attempt may still be on its way. This one goes behind it. */
	ck_assert_int_eq(raw_request(raw_client(address, RDMA_PS_TCP)), RDMA_CM_EVENT_REJECTED);
	assert_ok(rdma_create_id(listener.channel, &listener.id, NULL, RDMA_PS_TCP));
	assert_ok(rdma_bind_addr(listener.id, &address.sa));
	assert_ok(rdma_listen(listener.id, 0));
	ask_for(server, api.lanes);
	prepare(actor, raw_next_request(&listener), server);
	name_links(actor);
	raw_reply(actor->link->raw);
	ck_assert_int_eq(raw_next_event(actor->link->raw), RDMA_CM_EVENT_ESTABLISHED);
	assert_ok(rdma_destroy_id(listener.id));
}

/* A write may fail, since the other end may have cut us off on seeing it. */
void link_send(struct actor *actor, const void *bytes, size_t size)
{
	static const char filler[RAW_BUFFER];
	struct raw *raw = actor->link->raw;

	raw_write(raw, raw->peer_buffer.addr + actor->said + (bytes ? 0 : size),
		  raw->peer_buffer.key, bytes ? bytes : filler, size, 0);
	actor->said += size;
}

size_t link_poll(struct actor *actor)
{
	struct ibv_wc wc;

	while (ibv_poll_cq(actor->link->raw->recv_cq, 1, &wc) == 1)
		if (wc.status == IBV_WC_SUCCESS && ntohl(wc.imm_data) >> 29 == 0)
			actor->arrived += wc.byte_len;
	return actor->arrived;
}

void link_give_credits(struct actor *actor)
{
	raw_send_word(actor->link->raw,
		      4U << 29 | (actor->heard / sizeof(struct note) + RAW_CREDITS));
}

bool link_shows(const struct actor *actor, const char *text)
{
	return memmem(actor->ring, RAW_BUFFER, text, strlen(text));
}

/* Even the other lane's own key is of no use on this queue pair. */
void link_overreach(struct actor *actor, const struct actor *other)
{
	struct raw_region target = other->link->raw->peer_buffer;
	static const char zeros[RAW_BUFFER / 4];

	ck_assert_int_eq(raw_write(actor->link->raw, target.addr, target.key, zeros, sizeof(zeros),
				   RAW_NO_WORD),
			 IBV_WC_REM_ACCESS_ERR);
	link_drop(actor);
}

void link_drop(struct actor *actor)
{
	rdma_disconnect(actor->link->raw->id);
}
