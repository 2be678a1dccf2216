/* A survey in Prometheus's text format. There are series by program and by process. */
#include "core/times.h"
#include "core/util.h"
#include "say.h"
#include "stat/survey.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

static const char *const directions[] = { [BOARD_SENT] = "sent", [BOARD_RECEIVED] = "received" };

/* These leave the braces open. */
static void begin_labels(const char *metric, const char *label, const char *name)
{
	char escaped[ESCAPED_NAME_MAX];

	printf("%s{%s=\"", metric, label);
	for (const char *at = escape(escaped, sizeof(escaped), name); *at; at++)
		printf(*at == '"' || *at == '\\' ? "\\%c" : "%c", *at);
	putchar('"');
}

static void begin_series(const char *metric, const struct process *process)
{
	begin_labels(metric, "process", process->name);
	printf(",pid=\"%d\"", process->pid);
}

static void print_heading(const char *metric, const char *type, const char *help)
{
	printf("# HELP %s %s\n# TYPE %s %s\n", metric, help, metric, type);
}

static void print_open(const char *metric, const struct process *process, const struct list *groups)
{
	LIST_EACH(const struct group, group, groups) {
		begin_series(metric, process);
		printf(",carrier=\"%s\",reason=\"%s\"} %" PRIu64 "\n",
		       carrier_names[group->carrier], group->reason, group->open);
	}
}

static void print_both_ways(const char *metric, const struct process *process,
			    const uint64_t *bytes)
{
	for (size_t way = 0; way < 2; way++) {
		begin_series(metric, process);
		printf(",direction=\"%s\"} %" PRIu64 "\n", directions[way], bytes[way]);
	}
}

static void print_tcp_bytes(const char *metric, const struct process *process,
			    const struct list *groups)
{
	uint64_t bytes[2] = { 0, 0 };

	LIST_EACH(const struct group, group, groups) {
		bytes[BOARD_SENT] += group->tcp_bytes[BOARD_SENT];
		bytes[BOARD_RECEIVED] += group->tcp_bytes[BOARD_RECEIVED];
	}
	print_both_ways(metric, process, bytes);
}

static void print_lane_bytes(const char *metric, const struct process *process,
			     const struct list *groups)
{
	(void)groups;
	print_both_ways(metric, process, process->lane_bytes);
}

static void print_moves(const char *metric, const struct process *process,
			const struct list *groups)
{
	(void)groups;
	begin_series(metric, process);
	printf("} %" PRIu64 "\n", process->moves);
}

static void print_reasons(const char *metric, const struct process *process,
			  const struct list *groups)
{
	(void)groups;
	LIST_EACH(const struct total, total, &process->totals) {
		begin_series(metric, process);
		printf(",reason=\"%s\"} %" PRIu64 "\n", total->reason, total->count);
	}
}

static const struct metric {
	const char *name;
	const char *type;
	const char *help;
	void (*print)(const char *metric, const struct process *process, const struct list *groups);
} metrics[] = {
	{ "sidelane_connections", "gauge", "Open connections, by what carries them and why.",
	  print_open },
	{ "sidelane_tcp_bytes", "gauge", "Bytes that TCP has carried for the open connections.",
	  print_tcp_bytes },
	{ "sidelane_lane_bytes_total", "counter", "Bytes that lanes and rsockets have carried.",
	  print_lane_bytes },
	{ "sidelane_moves_total", "counter", "Moves to a lane.", print_moves },
	{ "sidelane_reasons_total", "counter",
	  "Times that a connection stayed on TCP or went back.", print_reasons },
};

static void print_metric(const struct metric *metric, const struct survey *survey)
{
	const struct connection *connections = survey->connections.items;
	size_t next = 0;

	print_heading(metric->name, metric->type, metric->help);
	LIST_EACH(const struct process, process, &survey->processes) {
		size_t first = next;
		struct list groups;

		while (next < survey->connections.count &&
		       process_of(survey, &connections[next]) == process)
			next++;
		groups = group_connections(next > first ? &connections[first] : NULL, next - first);
		metric->print(metric->name, process, &groups);
		free(groups.items);
	}
}

/* label may be NULL. */
static void print_sample(const char *metric, const struct program *program, const char *label,
			 const char *word, uint64_t value)
{
	begin_labels(metric, "program", program->name);
	if (label)
		printf(",%s=\"%s\"", label, word);
	printf("} %" PRIu64 "\n", value);
}

static void print_program_bytes(const char *metric, const struct program *program)
{
	print_sample(metric, program, "path", "lane", program->on_lanes.bytes);
	print_sample(metric, program, "path", "tcp", program->on_tcp.bytes);
}

static void print_program_calls(const char *metric, const struct program *program)
{
	print_sample(metric, program, "path", "lane", program->on_lanes.calls);
	print_sample(metric, program, "path", "tcp", program->on_tcp.calls);
}

static void print_program_tcp_calls(const char *metric, const struct program *program)
{
	LIST_EACH(const struct cause, cause, &program->causes)
		print_sample(metric, program, "reason", cause->reason, cause->on_tcp.calls);
}

static void print_program_reasons(const char *metric, const struct program *program)
{
	LIST_EACH(const struct cause, cause, &program->causes)
		print_sample(metric, program, "reason", cause->reason, cause->times);
}

static void print_program_moves(const char *metric, const struct program *program)
{
	print_sample(metric, program, NULL, NULL, program->moves);
}

static void print_program_spin(const char *metric, const struct program *program)
{
	begin_labels(metric, "program", program->name);
	printf("} %.6f\n", (double)program->spin / (double)SECOND);
}

static void print_program_open(const char *metric, const struct program *program)
{
	for (size_t carrier = 0; carrier < ARRAY_SIZE(program->open); carrier++)
		print_sample(metric, program, "carrier", carrier_names[carrier],
			     program->open[carrier]);
}

static void print_program_memory(const char *metric, const struct program *program)
{
	print_sample(metric, program, NULL, NULL, program->memory);
}

static const struct program_metric {
	const char *name;
	const char *type;
	const char *help;
	void (*print)(const char *metric, const struct program *program);
} program_metrics[] = {
	{ "sidelane_program_bytes_total", "counter",
	  "Bytes sent and received, on lanes and on TCP.", print_program_bytes },
	{ "sidelane_program_calls_total", "counter",
	  "Sends and receives that moved bytes, on lanes and on TCP.", print_program_calls },
	{ "sidelane_program_tcp_calls_total", "counter",
	  "Sends and receives on TCP, by the reason for being there.", print_program_tcp_calls },
	{ "sidelane_program_reasons_total", "counter",
	  "Times that a connection stayed on TCP or went back.", print_program_reasons },
	{ "sidelane_program_moves_total", "counter", "Moves to a lane.", print_program_moves },
	{ "sidelane_program_spin_seconds_total", "counter",
	  "CPU time spent polling lanes before sleeping.", print_program_spin },
	{ "sidelane_program_connections", "gauge", "Open connections, by what carries them.",
	  print_program_open },
	{ "sidelane_program_lane_memory_bytes", "gauge", "Memory that lanes hold.",
	  print_program_memory },
};

static void print_program_metrics(const struct survey *survey)
{
	struct list programs = group_programs(survey);

	for (size_t i = 0; i < ARRAY_SIZE(program_metrics); i++) {
		const struct program_metric *metric = &program_metrics[i];

		print_heading(metric->name, metric->type, metric->help);
		LIST_EACH(const struct program, program, &programs)
			metric->print(metric->name, program);
	}
	programs_free(&programs);
}

void print_prometheus(const struct survey *survey, const struct filter *filter, bool brief)
{
	bool by_program = filter_keeps_processes_whole(filter);

	if (by_program)
		print_program_metrics(survey);
	for (size_t i = 0; i < ARRAY_SIZE(metrics) && !(brief && by_program); i++)
		print_metric(&metrics[i], survey);
}
