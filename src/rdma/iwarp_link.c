/* The data path of a link on iWARP, which has no immediate data: a SEND carries each word. */
#include "rdma/rc.h"

#include "core/guard.h"

/*
 * Soft-iWARP lends the pages of an unsignalled write of this size to TCP, which may still need them
 * after a later completion. It copies those of a signalled one.
 */
#define LENT_FROM KIB(4)

/* The requests for one write of the link's. */
struct requests {
	struct ibv_send_wr wrs[IWARP_REQUESTS];
	struct ibv_sge parts[2];
	struct ibv_sge word;
};

static struct ibv_send_wr send_of_word(const struct link_write *write, struct ibv_sge *part)
{
	*part = (struct ibv_sge){ .addr = (uintptr_t)&write->word, .length = sizeof(write->word) };
	return (struct ibv_send_wr){
		.sg_list = part, .num_sge = 1, .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_INLINE
	};
}

/*
 * A read completes only after the earlier writes have arrived, so it confirms them. A read of
 * nothing would need no key, but Soft-iWARP in Linux 6.1 can end the connection over one.
 */
static struct ibv_send_wr small_read(const struct rc *rc, struct ibv_sge *part)
{
	*part = (struct ibv_sge){ (uintptr_t)&rc->words[rc->res.shape.receives], sizeof(*rc->words),
				  rc->res.rx.mr->lkey };
	return (struct ibv_send_wr){ .sg_list = part,
				     .num_sge = 1,
				     .opcode = IBV_WR_RDMA_READ,
				     .wr.rdma = { rc->readable.addr, rc->readable.key } };
}

/*
 * Returns the last of the requests. A completion shows only that the buffer is free, and not that
 * the bytes have arrived. So a write of nothing that must confirm, as a close does, ends in a read.
 */
static struct ibv_send_wr *describe(struct rc *rc, const struct link_write *write,
				    struct requests *requests)
{
	uint32_t size = write->from.size[0] + write->from.size[1];
	bool confirms = write->flags & LINK_CONFIRM;
	struct ibv_send_wr *first = requests->wrs;
	struct ibv_send_wr *last = first;
	struct ibv_send_wr *reporter;

	if (size || !(write->flags & LINK_WORD))
		rc_describe_write(rc, write, first, requests->parts);
	else
		*first = send_of_word(write, &requests->word);
	if (size && (write->flags & LINK_WORD))
		*++last = send_of_word(write, &requests->word);
	else if (!size && confirms && rc->readable.size)
		*++last = small_read(rc, requests->parts);
	first->next = last;
	reporter = size >= LENT_FROM ? first : last;
	reporter->send_flags |=
		rc_number_write(rc, reporter, write->mark, confirms || size >= LENT_FROM);
	return last;
}

HOT static int post(struct link *link, const struct link_write *writes, unsigned int count)
{
	struct rc *rc = rc_of(link);
	struct requests all[LINK_BATCH];
	struct ibv_send_wr *bad;

	for (unsigned int i = 0; i < count; i++)
		describe(rc, &writes[i], &all[i])->next = i + 1 < count ? all[i + 1].wrs : NULL;
	link->in_flight += count;
	guard_shield();
	if (ibv_post_send(rc->qp, all->wrs, &bad))
		rc_fail_once_drained(rc);
	return 0;
}

/* The compiler makes this a copy of post for the one case. */
HOT static int post_one(struct link *link, const void *bytes, uint32_t size,
			const struct link_region *to, uint32_t word, uint32_t mark)
{
	struct link_write write = link_one_write(bytes, size, to, word, mark);

	return post(link, &write, 1);
}

/* Soft-iWARP can complete a read after the writes that followed it. */
static bool is_overtaken(const struct rc *rc, const struct ibv_wc *wc)
{
	return rc->posted - (uint32_t)(wc->wr_id >> 32) >= rc->link.in_flight;
}

/* Receives complete in the order of their buffers. */
static uint32_t take_word(struct rc *rc, uint64_t index)
{
	uint32_t word = rc->words[index];

	rc->words[index] = 0;
	rc->link.next_arrival = &rc->words[index + 1 == rc->res.shape.receives ? 0 : index + 1];
	return word;
}

HOT static int poll_link(struct link *link, struct link_message *messages, unsigned int *count)
{
	struct rc *rc = rc_of(link);
	struct ibv_wc batch[LINK_POLL_BATCH];
	int got;

	guard_shield();
	got = ibv_poll_cq(rc->res.cq.queue, LINK_POLL_BATCH, batch);
	*count = 0;
	for (int i = 0; i < got && !link->failed; i++) {
		const struct ibv_wc *wc = &batch[i];

		if (wc->status == IBV_WC_SUCCESS && !(wc->opcode & IBV_WC_RECV)) {
			if (!is_overtaken(rc, wc))
				rc_note_delivery(rc, wc);
		} else if (wc->status == IBV_WC_SUCCESS && wc->byte_len == sizeof(*rc->words)) {
			uint32_t word = take_word(rc, wc->wr_id);

			messages[(*count)++] = (struct link_message){ word, word };
		} else {
			link->failed = true;
		}
	}
	rc->receives_owed += *count;
	return rc_finish_poll(rc, got);
}

const struct link_ops iwarp_link_ops = {
	.post = post,
	.post_one = post_one,
	.place = rc_place,
	.poll = poll_link,
	.arm = rc_arm,
	.wake = rc_wake,
	.expose = rc_expose,
	.conceal = rc_conceal,
};
