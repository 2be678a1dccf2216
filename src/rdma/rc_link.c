/* The data path of an RC link: posting writes and reaping completions. */
#include "rdma/rc.h"

#include "core/guard.h"

#include <endian.h>

static struct rc *rc_of(struct link *link)
{
	return container_of(link, struct rc, link);
}

/* A word is the immediate of a write, so a receive needs no buffer. */
APART int rc_post_receives(struct rc *rc)
{
	struct ibv_recv_wr chain[RC_REPOST_BATCH];
	struct ibv_recv_wr *bad;

	while (rc->receives_owed) {
		uint32_t count = MIN(rc->receives_owed, RC_REPOST_BATCH);

		for (uint32_t i = 0; i < count; i++)
			chain[i] = (struct ibv_recv_wr){ .next = i + 1 < count ? &chain[i + 1]
									       : NULL };
		if (ibv_post_recv(rc->qp, chain, &bad))
			return -EIO;
		rc->receives_owed -= count;
	}
	return 0;
}

/* Numbers a write, and returns its flags. A full queue always has a completion to come. */
static unsigned int number_write(struct rc *rc, struct ibv_send_wr *wr, uint32_t mark,
				 bool confirms)
{
	if (++rc->posted - rc->signalled < rc->link.depth / 2 && !confirms)
		return 0;
	wr->wr_id = (uint64_t)rc->posted << 32 | mark;
	rc->signalled = rc->posted;
	return IBV_SEND_SIGNALED;
}

static void describe_write(struct rc *rc, const struct link_write *write, struct ibv_send_wr *wr,
			   struct ibv_sge *parts)
{
	wr->wr_id = 0;
	wr->send_flags = number_write(rc, wr, write->mark, write->flags & LINK_CONFIRM);
	wr->sg_list = parts;
	wr->num_sge = 0;
	for (int i = 0; i < 2 && write->from.size[i]; i++)
		parts[wr->num_sge++] = (struct ibv_sge){ .addr = (uintptr_t)write->from.start[i],
							 .length = write->from.size[i],
							 .lkey = rc->one_part.lkey };
	wr->opcode = write->flags & LINK_WORD ? IBV_WR_RDMA_WRITE_WITH_IMM : IBV_WR_RDMA_WRITE;
	wr->imm_data = htobe32(write->word);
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
		describe_write(rc, &writes[i], &chain[i], parts[i]);
		chain[i].next = i + 1 < count ? &chain[i + 1] : NULL;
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
	wr->send_flags = number_write(rc, wr, mark, false) |
			 (size <= link->inline_size ? IBV_SEND_INLINE : 0U);
	link->in_flight++;
	guard_shield();
	return ibv_post_send(rc->qp, wr, &rc->refused_write);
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
			/* No peer of this protocol uses SEND. */
			link->failed = true;
		} else {
			link->in_flight = rc->posted - (uint32_t)(wc->wr_id >> 32);
			link->delivered = (uint32_t)wc->wr_id;
		}
	}
	rc->receives_owed += taken;
	return taken;
}

/* Receives are posted sooner after an empty poll, so that as a rule no message waits for that. */
static int finish_poll(struct rc *rc, int got)
{
	if (got < 0 || (!got && rc->res.cq.failed) ||
	    (rc->receives_owed >= RC_REPOST_BATCH / 2 && !rc->link.failed &&
	     rc_post_receives(rc))) {
		rc->link.failed = true;
		return MAX(got, 1);
	}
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
	return got > 0 && rc->receives_owed < RC_REPOST_BATCH ? got : finish_poll(rc, got);
}

static bool arm(struct link *link)
{
	struct cq *cq = &rc_of(link)->res.cq;

	return cq_arm(cq) && !cq->failed;
}

static bool wake(struct link *link)
{
	return cq_wake(&rc_of(link)->res.cq);
}

static void *expose(struct link *link, void *buffer, uint32_t size, struct link_region *region)
{
	struct ibv_mr *mr = ibv_reg_mr(rc_of(link)->res.pd, buffer, size,
				       IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);

	if (mr)
		*region = (struct link_region){ (uintptr_t)buffer, mr->rkey, size };
	return mr;
}

static void conceal(void *exposed)
{
	ibv_dereg_mr(exposed);
}

const struct link_ops rc_link_ops = {
	.post = post,
	.post_one = post_one,
	.poll = poll_link,
	.arm = arm,
	.wake = wake,
	.expose = expose,
	.conceal = conceal,
};
