/* One look at the connections of the processes that run Sidelane, and the ways to print it. */
#ifndef SIDELANE_TOOLS_SURVEY_H
#define SIDELANE_TOOLS_SURVEY_H

#include "core/board.h"
#include "list.h"
#include "settings/subnet.h"
#include "target.h"

#include <sidelane/rsocket.h>
#include <sys/types.h>

#define FIGURE_MAX 16

/* Every reason in these is a plain word, whatever a process has put on its board. */
struct total {
	char reason[BOARD_WORD];
	uint64_t count;
};

struct known_usage {
	struct usage usage;
	char reasons[USAGE_REASONS][BOARD_WORD]; /* the names of its rows */
};

struct process {
	pid_t pid;
	char name[PROCESS_NAME_MAX]; /* any bytes */
	uint64_t lane_bytes[2];	     /* by enum board_way, since it started */
	uint64_t moves;
	struct list totals; /* of the times that a connection stayed on TCP or went back */
	size_t lanes;	    /* TCP connections that are on a lane now */
	size_t rsockets;
	uint64_t memory;	   /* that its lanes hold */
	unsigned int forks;	   /* since the first process that shared its usage */
	struct known_usage *usage; /* or NULL if it keeps none */
};

struct connection {
	size_t process; /* its index */
	int fd;		/* or -1 */
	uint64_t inode;
	union addr local;
	union addr peer;
	enum sidelane_carrier carrier;
	char reason[BOARD_WORD];   /* empty on a lane */
	char detail[BOARD_DETAIL]; /* of that reason, or empty */
	bool from_board;
	bool knows_tcp_bytes;
	uint64_t lane_bytes[2];
	uint64_t tcp_bytes[2];
	uint32_t moves;
};

/* The connections that have one carrier and reason. */
struct group {
	enum sidelane_carrier carrier;
	char reason[BOARD_WORD];
	uint64_t open;
	uint64_t lane_bytes[2];
	uint64_t tcp_bytes[2];
	uint64_t times; /* that the reason has come in their processes; for a lane, 0 */
};

struct amount {
	uint64_t calls;
	uint64_t bytes;
};

/* One reason for which a program's connections are or were on TCP. */
struct cause {
	char reason[BOARD_WORD];
	struct amount on_tcp;
	uint64_t times;
	uint64_t open;
};

/* The processes of one name, with all that they have forked, living or not. */
struct program {
	char name[PROCESS_NAME_MAX];
	size_t processes;
	uint64_t open[SIDELANE_SHM + 1]; /* connections, by carrier */
	struct amount on_lanes;
	struct amount on_tcp;
	uint64_t moves;
	uint64_t memory;
	uint64_t spin;	    /* nanoseconds */
	struct list causes; /* the one with most calls first */
};

/* A zero or NULL lets all through. */
struct filter {
	long pid;
	const char *program;
	struct port_range ports;
	const struct subnet *subnet;
	const char *carrier;
	const char *reason;
};

struct survey {
	struct list processes;	 /* by pid */
	struct list connections; /* by process, and then by fd */
	size_t hidden;		 /* processes of this user that may not be looked at */
	size_t partly_seen;	 /* processes whose TCP sockets the kernel did not list */
	size_t unread;		 /* processes whose memory may not be read */
};

/* survey.c */

/* Both end with NULL. */
extern const char *const carrier_names[];
extern const char *const reason_names[];

const char *reason_words(const char *reason);
const char *reason_next_step(const char *reason);
/* Says so if it names a process that does not exist. */
bool filter_is_possible(const struct filter *filter);
/* Whether it picks by process alone, so that totals of whole processes answer it. */
bool filter_keeps_processes_whole(const struct filter *filter);
void survey_take(struct survey *survey, const struct filter *filter);
void survey_free(struct survey *survey);
/* NULL if the survey does not have it. */
const struct process *survey_find(const struct survey *survey, pid_t pid);
const struct process *process_of(const struct survey *survey, const struct connection *connection);
/* Of count connections, most first. The caller frees its items. */
struct list group_connections(const struct connection *connections, size_t count);
/* Of them all, with the reasons that only their processes' totals have. */
struct list summarise(const struct survey *survey, const struct filter *filter);

/* kernel.c */

struct kernel_socket {
	uint64_t inode;
	union addr local;
	union addr peer;
	uint64_t bytes[2];
	uint32_t segments; /* with data */
	bool has_ended;	   /* in one direction at least */
};

/* Learns the TCP sockets in a process's network namespace, once. False if it may not. */
bool kernel_learn(int process_directory);
const struct kernel_socket *kernel_find(uint64_t inode);
void kernel_forget(void);

/* boards.c */

/* Adds the totals of the board that has this fd, and a copy of each entry that is in use. */
void board_read(int fd_directory, const char *fd, struct process *process, struct list *entries);
/* Puts a name from another process right, so that it is safe to print. */
void make_word(char word[BOARD_WORD]);
bool usage_has_calls(const struct usage *totals);
/* Gives process->usage room, if it has none, and returns it. */
struct known_usage *usage_of(struct process *process);

/* processes.c */

/* Adds a process and its connections, if it runs Sidelane. */
void process_survey(struct survey *survey, pid_t pid, const struct filter *filter);

/* -1 if there is no such process. */
pid_t process_parent(pid_t pid);

/* programs.c */

/* Returns a list of struct program, by name. */
struct list group_programs(const struct survey *survey);
void programs_free(struct list *programs);
/* Leaves what the program has done since that earlier list was made. */
void program_subtract(struct program *program, const struct list *earlier);

/* The printers. */

/* Shortens a number with K, M and so on, where each is unit times the last. Returns text. */
const char *figure_text(char text[FIGURE_MAX], double figure, double unit);
/* With seconds of 0 it prints totals, and otherwise rates. */
void print_programs(const struct list *programs, double seconds);
void print_connections(const struct survey *survey);
void print_summary(const struct survey *survey, const struct filter *filter);
bool print_json(const struct survey *survey, const struct filter *filter, bool brief,
		bool one_line);
/* With brief, only the series by program. */
void print_prometheus(const struct survey *survey, const struct filter *filter, bool brief);

#endif
