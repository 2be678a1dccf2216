/* The data path of a link on InfiniBand and RoCE, and the parts of it that iWARP shares. */
#include "rdma/rc.h"

#include "core/guard.h"

#include <endian.h>

static void give_buffers(struct rc *rc, struct ibv_recv_wr *chain, struct ibv_sge *parts)
{
	uint32_t receives = rc->res.shape.receives;
	uint32_t key = rc->res.rx.mr->lkey;
	uint32_t next = rc->next_word;
	uint32_t *words = rc->words;

	for (struct ibv_recv_wr *wr = chain; wr; wr = wr->next) {
		*parts = (struct ibv_sge){ (uintptr_t)&words[next], sizeof(*words), key };
		wr->wr_id = next;
		wr->sg_list = parts++;
		wr->num_sge = 1;
		if (++next == receives)
			next = 0;
	}
	rc->next_word = next;
}

/* A word that is the immediate of a write needs no buffer. */
APART int rc_post_receives(struct rc *rc)
{
	struct ibv_recv_wr chain[RC_REPOST_BATCH];
	struct ibv_sge parts[RC_REPOST_BATCH];
	struct ibv_recv_wr *bad;

	while (rc->receives_owed) {
		uint32_t count = MIN(rc->receives_owed, RC_REPOST_BATCH);

		for (uint32_t i = 0; i < count; i++)
			chain[i] = (struct ibv_recv_wr){ .next = i + 1 < count ? &chain[i + 1]
									       : NULL };
		if (rc->words)
			give_buffers(rc, chain, parts);
		if (ibv_post_recv(rc->qp, chain, &bad))
			return -EIO;
		rc->receives_owed -= count;
	}
	return 0;
}

/* A full queue always has a completion to come. */
unsigned int rc_number_write(struct rc *rc, struct ibv_send_wr *wr, uint32_t mark, bool confirms)
{
	if (++rc->posted - rc->signalled < rc->link.depth / 2 && !confirms)
		return 0;
	wr->wr_id = (uint64_t)rc->posted << 32 | mark;
	rc->signalled = rc->posted;
	return IBV_SEND_SIGNALED;
}

void rc_describe_write(const struct rc *rc, const struct link_write *write, struct ibv_send_wr *wr,
		       struct ibv_sge *parts)
{
	wr->wr_id = 0;
	wr->send_flags = 0;
	wr->sg_list = parts;
	wr->num_sge = 0;
	for (int i = 0; i < 2 && write->from.size[i]; i++)
		parts[wr->num_sge++] = (struct ibv_sge){ .addr = (uintptr_t)write->from.start[i],
							 .length = write->from.size[i],
							 .lkey = rc->one_part.lkey };
	wr->opcode = IBV_WR_RDMA_WRITE;
	wr->wr.rdma.remote_addr = write->addr;
	wr->wr.rdma.rkey = write->key;
	/* irdma, in rdma-core 37 to 43, sends only the first part of an inline write. */
	if (wr->num_sge == 1 &&
	    (parts->length <= rc->link.inline_size || (write->flags & LINK_COPY)))
		wr->send_flags |= IBV_SEND_INLINE;
}

HOT static int post(struct link *link, const struct link_write *writes, unsigned int count)
{
	struct rc *rc = rc_of(link);
	struct ibv_send_wr chain[LINK_BATCH];
	struct ibv_sge parts[LINK_BATCH][2];
	struct ibv_send_wr *bad;

	for (unsigned int i = 0; i < count; i++) {
		const struct link_write *write = &writes[i];
		struct ibv_send_wr *wr = &chain[i];

		rc_describe_write(rc, write, wr, parts[i]);
		wr->send_flags |= rc_number_write(rc, wr, write->mark, write->flags & LINK_CONFIRM);
		if (write->flags & LINK_WORD)
			wr->opcode = IBV_WR_RDMA_WRITE_WITH_IMM;
		wr->imm_data = htobe32(write->word);
		wr->next = i + 1 < count ? wr + 1 : NULL;
	}
	link->in_flight += count;
	guard_shield();
	return ibv_post_send(rc->qp, chain, &bad);
}

HOT static int post_one(struct link *link, const void *bytes, uint32_t size,
			const struct link_region *to, uint32_t word, uint32_t mark)
{
	struct rc *rc = rc_of(link);
	struct ibv_send_wr *wr = &rc->one_write;

	rc->one_part.addr = (uintptr_t)bytes;
	rc->one_part.length = size;
	wr->imm_data = htobe32(word);
	wr->wr.rdma.remote_addr = to->addr;
	wr->wr.rdma.rkey = to->key;
	wr->send_flags = rc_number_write(rc, wr, mark, false) |
			 (size <= link->inline_size ? IBV_SEND_INLINE : 0U);
	link->in_flight++;
	guard_shield();
	return ibv_post_send(rc->qp, wr, &rc->refused_write);
}

HOT void rc_place(struct link *link, const void *bytes, uint32_t size, const struct link_region *to,
		  uint32_t mark)
{
	struct rc *rc = rc_of(link);
	struct link_write write = { .from = { .start = { (uint8_t *)bytes }, .size = { size } },
				    .addr = to->addr,
				    .key = to->key,
				    .flags = LINK_COPY };
	struct ibv_sge parts[2];
	struct ibv_send_wr wr;
	struct ibv_send_wr *bad;

	rc_describe_write(rc, &write, &wr, parts);
	wr.send_flags |= rc_number_write(rc, &wr, mark, false);
	wr.next = NULL;
	link->in_flight++;
	guard_shield();
	if (ibv_post_send(rc->qp, &wr, &bad))
		rc_fail_once_drained(rc);
}

void rc_note_delivery(struct rc *rc, const struct ibv_wc *wc)
{
	rc->link.in_flight = rc->posted - (uint32_t)(wc->wr_id >> 32);
	rc->link.delivered = (uint32_t)wc->wr_id;
}

static unsigned int take_completions(struct rc *rc, const struct ibv_wc *batch, int count,
				     struct link_message *messages)
{
	struct link *link = &rc->link;
	unsigned int taken = 0;

	for (const struct ibv_wc *wc = batch; wc < batch + count; wc++) {
		if (wc->status == IBV_WC_SUCCESS && wc->opcode == IBV_WC_RECV_RDMA_WITH_IMM) {
			messages[taken++] =
				(struct link_message){ be32toh(wc->imm_data), wc->byte_len };
		} else if (wc->status != IBV_WC_SUCCESS || wc->opcode == IBV_WC_RECV) {
			/* The protocol uses SEND only on iWARP. */
			link->failed = true;
		} else {
			rc_note_delivery(rc, wc);
		}
	}
	rc->receives_owed += taken;
	return taken;
}

COLD void rc_fail_once_drained(struct rc *rc)
{
	rc->res.cq.failed = true;
	rc->receives_owed = 0;
	/* The flushed receives wake any sleeper. */
	rc_halt(rc);
}

/* Receives are posted sooner after an empty poll, so that as a rule no message waits for that. */
APART int rc_finish_poll(struct rc *rc, int got)
{
	if (got < 0 || (!got && rc->res.cq.failed)) {
		rc->link.failed = true;
		return 1;
	}
	if (rc->receives_owed >= RC_REPOST_BATCH / 2 && !rc->link.failed && rc_post_receives(rc))
		rc_fail_once_drained(rc);
	return got;
}

static int poll_link(struct link *link, struct link_message *messages, unsigned int *count)
{
	struct rc *rc = rc_of(link);
	struct ibv_wc batch[LINK_POLL_BATCH];
	int got;

	/* Some drivers print a failed completion. */
	guard_shield();
	got = ibv_poll_cq(rc->res.cq.queue, LINK_POLL_BATCH, batch);
	*count = got > 0 ? take_completions(rc, batch, got, messages) : 0;
	return got > 0 && rc->receives_owed < RC_REPOST_BATCH ? got : rc_finish_poll(rc, got);
}

bool rc_arm(struct link *link)
{
	struct cq *cq = &rc_of(link)->res.cq;

	return cq_arm(cq) && !cq->failed;
}

bool rc_wake(struct link *link)
{
	return cq_wake(&rc_of(link)->res.cq);
}

void *rc_expose(struct link *link, void *buffer, uint32_t size, struct link_region *region)
{
	struct ibv_mr *mr = ibv_reg_mr(rc_of(link)->res.pd, buffer, size,
				       IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);

	if (mr)
		*region = (struct link_region){ (uintptr_t)buffer, mr->rkey, size };
	return mr;
}

void rc_conceal(void *exposed)
{
	ibv_dereg_mr(exposed);
}

const struct link_ops rc_link_ops = {
	.post = post,
	.post_one = post_one,
	.place = rc_place,
	.poll = poll_link,
	.arm = rc_arm,
	.wake = rc_wake,
	.expose = rc_expose,
	.conceal = rc_conceal,
};
