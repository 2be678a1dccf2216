/* A survey as one JSON object. */
#include "core/times.h"
#include "json.h"
#include "stat/survey.h"

#include <arpa/inet.h>
#include <stdlib.h>

static json_t *count_of(uint64_t count)
{
	return json_integer((json_int_t)(count & INT64_MAX));
}

static json_t *describe_end(const union addr *addr)
{
	bool six = addr->sa.sa_family == AF_INET6;
	char ip[INET6_ADDRSTRLEN] = "";

	inet_ntop(six ? AF_INET6 : AF_INET,
		  six ? (const void *)&addr->in6.sin6_addr : (const void *)&addr->in.sin_addr, ip,
		  sizeof(ip));
	return json_pack("{ss si}", "address", ip, "port", ntohs(addr_port(addr)));
}

/* Returns object, or NULL if memory is short. */
static json_t *add_carriage(json_t *object, enum sidelane_carrier carrier, const char *reason,
			    const char *detail, const uint64_t *lane, const uint64_t *tcp)
{
	json_t *why =
		*reason ? json_sprintf("%s%s%s", reason_words(reason), *detail ? ": " : "", detail)
			: json_null();
	json_t *more = json_pack("{ss ss? so ss? so so so so}", "carrier", carrier_names[carrier],
				 "reason", *reason ? reason : NULL, "why", why, "advice",
				 *reason ? reason_next_step(reason) : NULL, "lane_sent",
				 count_of(lane[BOARD_SENT]), "lane_received",
				 count_of(lane[BOARD_RECEIVED]), "tcp_sent",
				 tcp ? count_of(tcp[BOARD_SENT]) : json_null(), "tcp_received",
				 tcp ? count_of(tcp[BOARD_RECEIVED]) : json_null());

	if (json_object_update(object, more)) {
		json_decref(object);
		object = NULL;
	}
	json_decref(more);
	return object;
}

static json_t *describe(const struct survey *survey, const struct connection *connection)
{
	const struct process *process = process_of(survey, connection);

	return add_carriage(
		json_pack("{so si so so so so}", "process", json_text(process->name), "pid",
			  process->pid, "fd",
			  connection->fd < 0 ? json_null() : json_integer(connection->fd), "local",
			  describe_end(&connection->local), "peer", describe_end(&connection->peer),
			  "moves", count_of(connection->moves)),
		connection->carrier, connection->reason, connection->detail, connection->lane_bytes,
		connection->knows_tcp_bytes ? connection->tcp_bytes : NULL);
}

static json_t *describe_causes(const struct program *program)
{
	json_t *list = json_array();

	LIST_EACH(const struct cause, cause, &program->causes)
		json_array_append_new(
			list, json_pack("{ss ss ss so so so so}", "reason", cause->reason, "why",
					reason_words(cause->reason), "advice",
					reason_next_step(cause->reason), "open",
					count_of(cause->open), "times", count_of(cause->times),
					"tcp_calls", count_of(cause->on_tcp.calls), "tcp_bytes",
					count_of(cause->on_tcp.bytes)));
	return list;
}

static json_t *describe_program(const struct program *program)
{
	const uint64_t lanes = program->open[SIDELANE_SHM] + program->open[SIDELANE_RDMA];
	const struct {
		const char *key;
		uint64_t count;
	} counts[] = {
		{ "processes", program->processes },
		{ "open", lanes + program->open[SIDELANE_TCP] },
		{ "lanes", lanes },
		{ "moves", program->moves },
		{ "lane_bytes", program->on_lanes.bytes },
		{ "tcp_bytes", program->on_tcp.bytes },
		{ "lane_calls", program->on_lanes.calls },
		{ "tcp_calls", program->on_tcp.calls },
		{ "lane_memory", program->memory },
	};
	json_t *object = json_pack("{so}", "program", json_text(program->name));

	for (size_t i = 0; i < ARRAY_SIZE(counts); i++)
		json_object_set_new(object, counts[i].key, count_of(counts[i].count));
	json_object_set_new(object, "spin_seconds",
			    json_real((double)program->spin / (double)SECOND));
	json_object_set_new(object, "reasons", describe_causes(program));
	return object;
}

static json_t *describe_programs(const struct survey *survey)
{
	struct list programs = group_programs(survey);
	json_t *list = json_array();

	LIST_EACH(const struct program, program, &programs)
		json_array_append_new(list, describe_program(program));
	programs_free(&programs);
	return list;
}

bool print_json(const struct survey *survey, const struct filter *filter, bool brief, bool one_line)
{
	struct list groups = summarise(survey, filter);
	json_t *connections = brief ? NULL : json_array();
	json_t *totals = json_array();
	json_t *report;
	int failed = !brief && !connections;

	LIST_EACH(const struct connection, connection, &survey->connections)
		if (!brief)
			failed |= json_array_append_new(connections, describe(survey, connection));
	LIST_EACH(const struct group, group, &groups)
		failed |= json_array_append_new(
			totals, add_carriage(json_pack("{so so}", "open", count_of(group->open),
						       "times", count_of(group->times)),
					     group->carrier, group->reason, "", group->lane_bytes,
					     group->tcp_bytes));
	free(groups.items);
	report = json_pack("{so* so so*}", "connections", connections, "totals", totals, "programs",
			   filter_keeps_processes_whole(filter) ? describe_programs(survey) : NULL);
	if (failed)
		json_decref(report);
	return json_print(failed ? NULL : report, one_line);
}
