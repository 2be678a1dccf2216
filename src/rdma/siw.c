/* Recognises Soft-iWARP, and works round a fault in its driver. */
#include "rdma/siw.h"

#include <stdatomic.h>

#define VENDOR_ID 0x626d74
/* Completion queues of these sizes take pages 0 to 128 and 129 to 145 of a context's mappings. */
#define FILLER_ENTRIES 16384
#define COVER_ENTRIES 2048

static atomic_bool is_in_use;

/*
 * Soft-iWARP's driver mistakes an mmap offset of page 144 for an error. The kernel always picks
 * the lowest free page, so every later queue would fail too. A queue that spans the page keeps any
 * other from starting there.
 */
struct ibv_cq *siw_prepare(struct ibv_context *context, const struct ibv_device_attr *limits)
{
	struct ibv_cq *filler;
	struct ibv_cq *cover;

	if (limits->vendor_id != VENDOR_ID)
		return NULL;
	is_in_use = true;
	filler = ibv_create_cq(context, FILLER_ENTRIES, NULL, NULL, 0);
	if (!filler)
		return NULL;
	cover = ibv_create_cq(context, COVER_ENTRIES, NULL, NULL, 0);
	ibv_destroy_cq(filler);
	return cover;
}

bool siw_is_in_use(void)
{
	return is_in_use;
}
