/* Listens for the peer's dial, or dials it with a few spaced tries. */
#include "peer/route.h"

#include "core/os.h"

void route_init(struct route *route, struct flow *flow, struct route_hooks hooks)
{
	*route = (struct route){ .kind = flow->carrier == SIDELANE_SHM ? &route_shm : &route_rdma,
				 .due = clock_now(),
				 .flow = flow,
				 .hooks = hooks };
	route->kind->init(route);
}

void route_wait_for_peer(struct route *route)
{
	int64_t pause = REDIAL_FIRST << MIN(2 * route->dials, 16);

	route->state = ROUTE_WAITING;
	route->due = route->flow->accepted ? clock_now() + MIN(pause, REDIAL_MAX) : route->deadline;
}

static void dial(struct route *route)
{
	route->dials++;
	route->kind->dial(route);
}

static void search(struct route *route, int64_t now)
{
	bool dials = route->flow->accepted;

	if (route->state == ROUTE_NEW) {
		route->state = ROUTE_WAITING;
		(dials ? dial : route->kind->listen)(route);
		/* From now, since the first use of RDMA in a process is slow. */
		route->deadline = clock_now() + (dials ? DIAL_SPAN : LISTEN_SPAN);
	} else if (now >= route->deadline) {
		route->failure = dials && !route->refused ? REASON_NO_ANSWER : REASON_NO_PEER;
	} else if (!dials && route->kind->take_calls) {
		route->kind->take_calls(route);
	} else if (dials && route->state == ROUTE_WAITING && now >= route->due) {
		dial(route);
	}
	if (route->state != ROUTE_LINKED && (!dials || route->state != ROUTE_WAITING))
		route->due = route->deadline;
}

static void report_refusals(struct route *route)
{
	for (; route->refusals; route->refusals--)
		flow_note_refusal(route->flow);
}

static void step_out(struct route *route)
{
	route->busy = true;
	lock_release(route->hooks.lock);
}

static void step_in(struct route *route)
{
	lock_take(route->hooks.lock);
	route->busy = false;
	report_refusals(route);
	if (route->stop_due)
		route_stop(route);
}

static void begin_building(struct route *route)
{
	step_out(route);
	os_begin_opening();
}

static void end_building(struct route *route)
{
	os_end_opening();
	step_in(route);
}

void route_tend(struct route *route, int64_t now)
{
	if (route->state == ROUTE_STOPPED) {
		step_out(route);
		route_free(route);
		step_in(route);
	} else if (route->state == ROUTE_LINKED && now >= route->due) {
		route->due = route->kind->tick(route, now);
	} else if (route->state < ROUTE_LINKED && !route->failure) {
		begin_building(route);
		search(route, now);
		end_building(route);
	}
}

void route_on_event(struct route *route, const struct cm_event *event)
{
	bool builds = route->state < ROUTE_LINKED;

	if (builds)
		begin_building(route);
	if (route->kind->on_event)
		route->kind->on_event(route, event);
	if (builds)
		end_building(route);
	else
		report_refusals(route);
}

COLD void route_rouse(struct route *route)
{
	route->dormant = false;
	route->due = MIN(route->due, clock_now() + FAILED_WRITE_CHECK);
	service_schedule(route->hooks.task, route->due);
}

static void name_address(struct party *party, const union addr *addr)
{
	struct in6_addr ip = addr_ip6(addr);
	in_port_t port = addr_port(addr);

	memcpy(party->ip, &ip, sizeof(ip));
	memcpy(party->port, &port, sizeof(port));
}

void route_name_ends(const struct route *route, struct transcript *transcript)
{
	struct party *ours = &transcript->parties[route->flow->accepted];
	struct party *theirs = &transcript->parties[!route->flow->accepted];

	route->kind->name_links(route, ours, theirs);
	name_address(ours, &route->flow->local);
	name_address(theirs, &route->flow->remote);
}

void route_stop(struct route *route)
{
	route->stop_due = route->busy;
	if (route->busy || route->state >= ROUTE_STOPPED)
		return;
	if (route->state == ROUTE_LINKED)
		route->kind->stop(route);
	route->state = ROUTE_STOPPED;
	route->due = clock_now();
}

void route_free(struct route *route)
{
	route->kind->free(route);
	route->state = ROUTE_FREED;
	route->due = NEVER;
}

void route_release_all(void)
{
	kit_drop_spares();
	cm_shut_down();
	device_close_all();
}
