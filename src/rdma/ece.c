/* Passes ECE options between the provider and the CM. A provider without them has none. */
#include "rdma/ece.h"

/* A vendor without options says nothing: every reply repeats the request's vendor. */
static struct sidelane_ece report(const struct ibv_ece *ece)
{
	return (struct sidelane_ece){ .vendor_id = ece->options ? ece->vendor_id : 0,
				      .options = ece->options };
}

struct sidelane_ece ece_announce(struct rdma_cm_id *id, struct ibv_qp *qp)
{
	struct ibv_ece ours = { 0 };

	if (ibv_query_ece(qp, &ours) || !ours.vendor_id || rdma_set_local_ece(id, &ours))
		return (struct sidelane_ece){ 0 };
	return report(&ours);
}

struct sidelane_ece ece_apply(struct rdma_cm_id *id, struct ibv_qp *qp)
{
	struct ibv_ece ours = { 0 };
	struct ibv_ece theirs = { 0 };

	if (ibv_query_ece(qp, &ours) || !ours.vendor_id)
		return (struct sidelane_ece){ 0 };
	/* Another vendor's bits mean something else, and ours must then be switched off. */
	if (rdma_get_remote_ece(id, &theirs) || theirs.vendor_id != ours.vendor_id)
		theirs.options = 0;
	ours.options = theirs.options;
	if (ibv_set_ece(qp, &ours))
		return (struct sidelane_ece){ 0 };
	return report(&ours);
}

bool ece_satisfies(struct sidelane_ece agreed, struct sidelane_ece required)
{
	return !required.options || (agreed.vendor_id == required.vendor_id &&
				     (agreed.options & required.options) == required.options);
}
