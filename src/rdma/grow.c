/* Pins the larger rings that a connection's stream wants, while the program's calls go on. */
#include "rdma/conn.h"

static void begin(struct rc_growth *growth, struct conn *conn)
{
	*growth = (struct rc_growth){ .pd = conn->rc.res.pd };
	for (enum stream_side side = 0; side < SIDES; side++) {
		growth->sizes[side] = stream_ring_wanted(&conn->stream, side);
		if (conn->stream.growth.old[side].size)
			continue;
		growth->retired[side] = conn->rc.retired[side];
		conn->rc.retired[side] = (struct pinned){ 0 };
	}
	conn->rc.growth = growth;
}

/* It may get less than is wanted, but never a ring that is no larger than the present one. */
static void pin(struct rc_growth *growth, enum stream_side side, uint32_t present)
{
	uint32_t allowed;

	pinned_close(&growth->retired[side]);
	allowed = growth->sizes[side] ? pinned_growth_allowance() : 0;
	if (allowed > present)
		pinned_open(&growth->rings[side], growth->pd, MIN(growth->sizes[side], allowed),
			    side == SIDE_RX ? IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE : 0);
}

static void install(struct conn *conn, enum stream_side side, struct pinned *ring)
{
	uint32_t size = (uint32_t)ring->size;
	struct rc *rc = &conn->rc;

	rc->retired[side] = rc->grown[side];
	rc->grown[side] = *ring;
	if (side == SIDE_TX)
		rc->one_part.lkey = ring->mr->lkey;
	*(side == SIDE_TX ? &conn->params.send_ring : &conn->params.recv_ring) = size;
	stream_replace_ring(&conn->stream, side, (struct ring){ ring->base, size },
			    (struct link_region){ (uintptr_t)ring->base, ring->mr->rkey, size });
	ring->mr = NULL;
}

static void finish(struct rc_growth *growth, struct conn *conn)
{
	bool is_short = false;

	conn->rc.growth = NULL;
	conn->is_growth_scheduled = false;
	for (enum stream_side side = 0; side < SIDES; side++) {
		is_short |= (growth->rings[side].mr ? growth->rings[side].size : 0) <
			    growth->sizes[side];
		if (growth->rings[side].mr && conn->stream.phase == STREAM_LIVE)
			install(conn, side, &growth->rings[side]);
	}
	stream_end_growth(&conn->stream, is_short);
	/* The stream may have left an old ring while the lock was released. */
	for (enum stream_side side = 0; side < SIDES; side++)
		conn->stream.growth.is_due |=
			conn->rc.retired[side].mr && !conn->stream.growth.old[side].size;
}

void conn_grow(struct conn *conn, struct owner *owner)
{
	uint32_t present[SIDES] = { conn->rc.link.tx.size, conn->rc.link.rx.size };
	struct rc_growth growth;

	if (!conn->stream.growth.is_due || !conn->rc.qp)
		return;
	begin(&growth, conn);
	lock_release(&owner->lock);
	device_begin_pinning();
	for (enum stream_side side = 0; side < SIDES; side++)
		pin(&growth, side, present[side]);
	device_end_pinning();
	lock_take(&owner->lock);
	if (!growth.is_orphan)
		finish(&growth, conn);
	device_begin_pinning();
	for (enum stream_side side = 0; side < SIDES; side++)
		pinned_close(&growth.rings[side]);
	if (growth.left.device)
		resources_put(&growth.left);
	device_end_pinning();
	/* The socket has yet to act on the new room. */
	service_schedule(&owner->task, clock_now());
}
