/* Listens for the peer's dial, or dials it with a few spaced tries. */
#include "peer/route.h"

void route_wait_for_peer(struct route *route)
{
	int64_t pause = REDIAL_FIRST << MIN(2 * route->tries, 16);

	route->state = ROUTE_WAITING;
	route->due = route->dials ? clock_now() + MIN(pause, REDIAL_MAX) : route->deadline;
}

static void dial(struct route *route)
{
	route->tries++;
	route->kind->dial(route);
}

static void search(struct route *route, int64_t now)
{
	if (route->state == ROUTE_NEW && !route->kind->is_ready(route)) {
		route->deadline = NEVER;
	} else if (route->state == ROUTE_NEW) {
		route->state = ROUTE_WAITING;
		(route->dials ? dial : route->kind->listen)(route);
		/* From now, since the first use of RDMA in a process is slow. */
		route->deadline = clock_now() + (route->dials ? DIAL_SPAN : LISTEN_SPAN);
	} else if (now >= route->deadline) {
		route->failure =
			route->dials && !route->refused ? REASON_NO_ANSWER : REASON_NO_PEER;
	} else if (route->dials && route->state == ROUTE_WAITING && now >= route->due) {
		dial(route);
	}
	if (route->state != ROUTE_LINKED && (!route->dials || route->state != ROUTE_WAITING))
		route->due = route->deadline;
}

static void step_out(struct route *route)
{
	route->owner->is_busy = true;
	lock_release(&route->owner->lock);
}

static void step_in(struct route *route)
{
	lock_take(&route->owner->lock);
	route->owner->is_busy = false;
	if (route->stop_due)
		route_stop(route);
}

void route_tick(struct route *route, int64_t now)
{
	if (route->state == ROUTE_STOPPED) {
		step_out(route);
		route_free(route);
		step_in(route);
	} else if (route->state == ROUTE_LINKED && now >= route->due) {
		route->due = route->kind->tick(route, now);
	} else if (route->state < ROUTE_LINKED && !route->failure) {
		step_out(route);
		search(route, now);
		step_in(route);
	}
}

void route_on_notice(struct route *route, struct notice *notice)
{
	bool builds = route->state < ROUTE_LINKED;

	if (builds)
		step_out(route);
	route->kind->on_notice(route, notice);
	if (builds)
		step_in(route);
}

static void name_address(struct party *party, const union addr *addr)
{
	struct in6_addr ip = addr_ip6(addr);
	in_port_t port = addr_port(addr);

	memcpy(party->ip, &ip, sizeof(ip));
	memcpy(party->port, &port, sizeof(port));
}

void route_name_ends(const struct route *route, struct party parties[2])
{
	struct party *ours = &parties[route->dials];
	struct party *theirs = &parties[!route->dials];

	route->kind->name_links(route, ours, theirs);
	name_address(ours, &route->local);
	name_address(theirs, &route->remote);
}

void route_stop(struct route *route)
{
	route->stop_due = route_is_busy(route);
	if (route_is_busy(route) || route->state >= ROUTE_STOPPED)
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
