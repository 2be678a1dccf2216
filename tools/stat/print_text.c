/* A survey as tables for people. */
#include "colour.h"
#include "core/util.h"
#include "say.h"
#include "stat/survey.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct row {
	char name[ESCAPED_NAME_MAX];
	char local[ADDR_TEXT_MAX];
	char peer[ADDR_TEXT_MAX];
};

const char *figure_text(char text[FIGURE_MAX], double figure, double unit)
{
	static const char prefixes[] = "KMGTPE";
	int prefix = -1;

	for (; figure >= 1000 && prefixes[prefix + 1]; prefix++)
		figure /= unit;
	if (prefix < 0)
		snprintf(text, FIGURE_MAX, "%.0f", figure);
	else
		snprintf(text, FIGURE_MAX, "%.1f%c", figure, prefixes[prefix]);
	return text;
}

static const char *size_text(char text[FIGURE_MAX], const uint64_t bytes[2])
{
	return figure_text(text, (double)bytes[BOARD_SENT] + (double)bytes[BOARD_RECEIVED], KIB(1));
}

static void print_carrier(enum sidelane_carrier carrier)
{
	printf("%s%-7s%s", colour(carrier == SIDELANE_TCP ? COLOUR_WARNING : COLOUR_GOOD),
	       carrier_names[carrier], colour(COLOUR_PLAIN));
}

static void end_row(const char *reason, const char *detail)
{
	if (*reason)
		printf("  %s: %s%s%s", reason, reason_words(reason), *detail ? ": " : "", detail);
	putchar('\n');
}

static void print_next_steps(const struct list *groups)
{
	const char *heading = "\nWhat to do:\n";

	LIST_EACH(const struct group, group, groups) {
		if (!*group->reason)
			continue;
		printf("%s  %s: %s\n", heading, group->reason, reason_next_step(group->reason));
		heading = "";
	}
}

static void fill_row(struct row *row, const struct survey *survey,
		     const struct connection *connection)
{
	escape(row->name, sizeof(row->name), process_of(survey, connection)->name);
	addr_text(&connection->local, row->local);
	addr_text(&connection->peer, row->peer);
}

void print_connections(const struct survey *survey)
{
	struct list groups =
		group_connections(survey->connections.items, survey->connections.count);
	int name_width = (int)strlen("PROCESS");
	int width = (int)strlen("LOCAL");
	char lane[FIGURE_MAX];
	char tcp[FIGURE_MAX];
	struct row row;

	LIST_EACH(const struct connection, connection, &survey->connections) {
		fill_row(&row, survey, connection);
		name_width = MAX(name_width, (int)strlen(row.name));
		width = MAX(width, (int)MAX(strlen(row.local), strlen(row.peer)));
	}
	printf("%s%-*s %7s  %-*s  %-*s  CARRIER %7s %7s  WHY%s\n", colour(COLOUR_BOLD), name_width,
	       "PROCESS", "PID", width, "LOCAL", width, "PEER", "ON-LANE", "ON-TCP",
	       colour(COLOUR_PLAIN));
	LIST_EACH(const struct connection, connection, &survey->connections) {
		fill_row(&row, survey, connection);
		printf("%-*s %7d  %-*s  %-*s  ", name_width, row.name,
		       process_of(survey, connection)->pid, width, row.local, width, row.peer);
		print_carrier(connection->carrier);
		printf(" %7s %7s", size_text(lane, connection->lane_bytes),
		       connection->knows_tcp_bytes ? size_text(tcp, connection->tcp_bytes) : "-");
		end_row(connection->reason, connection->detail);
	}
	print_next_steps(&groups);
	free(groups.items);
}

void print_summary(const struct survey *survey, const struct filter *filter)
{
	struct list groups = summarise(survey, filter);
	char lane[FIGURE_MAX];
	char tcp[FIGURE_MAX];
	char times[24];

	if (filter_keeps_processes_whole(filter)) {
		struct list programs = group_programs(survey);

		print_programs(&programs, 0);
		putchar('\n');
		programs_free(&programs);
	}
	printf("%sCARRIER %7s %7s %7s %9s  WHY%s\n", colour(COLOUR_BOLD), "OPEN", "ON-LANE",
	       "ON-TCP", "TIMES", colour(COLOUR_PLAIN));
	LIST_EACH(const struct group, group, &groups) {
		snprintf(times, sizeof(times), "%" PRIu64, group->times);
		print_carrier(group->carrier);
		printf(" %7" PRIu64 " %7s %7s %9s", group->open, size_text(lane, group->lane_bytes),
		       size_text(tcp, group->tcp_bytes), group->times ? times : "-");
		end_row(group->reason, "");
	}
	print_next_steps(&groups);
	free(groups.items);
}
