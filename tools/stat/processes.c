/* Finds a process's sockets in /proc, and joins what the kernel and its boards say of them. */
#include "core/budget.h"
#include "core/util.h"
#include "stat/survey.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#define SOCKET_LINK "socket:["
#define BOARD_LINK "/memfd:" BOARD_NAME " (deleted)"
/* The shim's and the library's. */
#define BOARDS_MAX 2
/* By then, a connection that the shim follows has tried for a lane. */
#define BUSY_SEGMENTS 2000
#define BUSY_BYTES MIB(16)

struct held_socket {
	uint64_t inode;
	int fd;
};

struct look {
	struct target target;
	struct process process;
	struct list sockets;
	struct list entries; /* by inode */
	unsigned int boards;
	unsigned int fds;
	bool kernel_knows;
	bool lacks_room; /* for an entry on its board */
};

pid_t process_parent(pid_t pid)
{
	struct target target;
	pid_t parent;

	if (!target_open(&target, pid))
		return -1;
	parent = (pid_t)task_status(target.directory, "PPid:", 10);
	target_close(&target);
	return parent;
}

static bool read_fds(struct look *look)
{
	int fd = openat(look->target.directory, "fd", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	DIR *fds = fd < 0 ? NULL : fdopendir(fd);

	if (!fds)
		return errno != EACCES;
	for (const struct dirent *each; (each = readdir(fds));) {
		char target[64] = "";

		if (readlinkat(fd, each->d_name, target, sizeof(target) - 1) < 0)
			continue;
		look->fds++;
		if (!strncmp(target, SOCKET_LINK, strlen(SOCKET_LINK)))
			*list_add(&look->sockets, struct held_socket) =
				(struct held_socket){ strtoull(target + strlen(SOCKET_LINK), NULL,
							       10),
						      (int)strtol(each->d_name, NULL, 10) };
		else if (!strcmp(target, BOARD_LINK) && look->boards++ < BOARDS_MAX)
			board_read(fd, each->d_name, &look->process, &look->entries);
	}
	closedir(fds);
	return true;
}

static int by_inode(const void *a, const void *b)
{
	const struct board_entry *one = a;
	const struct board_entry *other = b;

	return ORDER(one->inode, other->inode);
}

static struct connection *add_connection(struct survey *survey, const struct board_entry *entry)
{
	struct connection *connection = list_add(&survey->connections, struct connection);

	connection->process = survey->processes.count;
	connection->fd = -1;
	if (!entry)
		return connection;
	connection->from_board = true;
	connection->inode = entry->inode;
	connection->local = addr_from_ip6(&entry->local.ip, entry->local.port);
	connection->peer = addr_from_ip6(&entry->peer.ip, entry->peer.port);
	connection->carrier = entry->carrier;
	connection->moves = entry->moves;
	memcpy(connection->detail, entry->detail, BOARD_DETAIL);
	connection->lane_bytes[BOARD_SENT] = entry->bytes[BOARD_SENT];
	connection->lane_bytes[BOARD_RECEIVED] = entry->bytes[BOARD_RECEIVED];
	/* An entry is without a cause for a moment. */
	if (entry->carrier == SIDELANE_TCP)
		snprintf(connection->reason, BOARD_WORD, "%s",
			 *entry->cause ? entry->cause : "unknown");
	return connection;
}

/* The shim closes its board's fd, or opens none, if the program needs the number. */
static bool is_short_of_fds(const struct look *look)
{
	struct rlimit limit;

	return !look->boards && (look->target.maps_board ||
				 (!prlimit(look->target.pid, RLIMIT_NOFILE, NULL, &limit) &&
				  look->fds + BUDGET_FD_MARGIN >= limit.rlim_cur));
}

static bool lacks_room(const struct target *target)
{
	char lacks = 0;

	return target->sight == SIGHT_FOUND &&
	       target_read(target, (const void *)target->locator.board_lacks_room, &lacks,
			   sizeof(lacks)) &&
	       lacks;
}

static const char *reason_without_entry(const struct look *look, const struct kernel_socket *known)
{
	if (look->target.shim > SHIM_PRESENT)
		return look->target.shim == SHIM_OFF ? "settings" : "uncounted";
	if (look->target.is_confined)
		return "seccomp";
	if (look->target.lacks_task && !look->target.maps_board)
		return "no-thread";
	if (known->has_ended)
		return "half-closed";
	if (is_short_of_fds(look))
		return "fd-limit";
	if (look->lacks_room)
		return "uncounted";
	return known->segments >= BUSY_SEGMENTS ||
			       known->bytes[BOARD_SENT] + known->bytes[BOARD_RECEIVED] >= BUSY_BYTES
		       ? "unfollowed"
		       : "short";
}

static void add_socket(struct survey *survey, const struct look *look, struct held_socket held)
{
	const struct kernel_socket *known = kernel_find(held.inode);
	struct board_entry key = { .inode = held.inode };
	const struct board_entry *entry =
		look->entries.count ? bsearch(&key, look->entries.items, look->entries.count,
					      sizeof(key), by_inode)
				    : NULL;
	struct connection *connection;

	if (known ? !entry && look->target.shim < SHIM_PRESENT : !entry || look->kernel_knows)
		return;
	connection = add_connection(survey, entry);
	connection->fd = held.fd;
	if (!known)
		return;
	connection->inode = held.inode;
	connection->local = known->local;
	connection->peer = known->peer;
	connection->knows_tcp_bytes = true;
	memcpy(connection->tcp_bytes, known->bytes, sizeof(known->bytes));
	if (!entry)
		snprintf(connection->reason, BOARD_WORD, "%s", reason_without_entry(look, known));
}

/* These totals include the workers that have ended, so they replace the board's. */
static void read_usage(struct look *look)
{
	const struct target *target = &look->target;
	const struct locator *locator = &target->locator;
	struct process *process = &look->process;
	static struct known_usage known;
	const struct usage *shared;

	if (target->mode != MODE_LANES || target->shim != SHIM_PRESENT ||
	    !target_read(target, (const void *)locator->usage, (void *)&shared, sizeof(void *)) ||
	    !target_read(target, shared, &known.usage, sizeof(known.usage)) ||
	    !target_read(target, locator->reason_names, known.reasons, sizeof(known.reasons)))
		return;
	for (size_t i = 0; i < USAGE_REASONS; i++)
		make_word(known.reasons[i]);
	memcpy(usage_of(process), &known, sizeof(known));
	target_read(target, (const void *)locator->memory, &process->memory,
		    sizeof(process->memory));
	target_read(target, locator->forks, &process->forks, sizeof(process->forks));
}

static bool has_carried_anything(const struct process *process)
{
	return process->usage && usage_has_calls(&process->usage->usage);
}

/* The kernel counts what RDMA has pinned, a card's queues included. */
static void count_lanes(struct look *look)
{
	bool has_rdma = false;

	LIST_EACH(const struct board_entry, entry, &look->entries) {
		look->process.rsockets += entry->inode == BOARD_RSOCKET;
		look->process.lanes +=
			entry->inode != BOARD_RSOCKET && entry->carrier != SIDELANE_TCP;
		has_rdma |= entry->inode == BOARD_RSOCKET || entry->carrier == SIDELANE_RDMA;
	}
	if (has_rdma)
		look->process.memory +=
			KIB(1) *
			(uint64_t)MAX(task_status(look->target.directory, "VmPin:", 10), 0);
}

static void add_process(struct survey *survey, struct look *look)
{
	target_inspect(&look->target);
	if (look->target.shim < SHIM_PRESENT && !look->boards)
		return;
	read_usage(look);
	if (!look->sockets.count && !look->boards && !has_carried_anything(&look->process)) {
		free(look->process.usage);
		return;
	}
	look->kernel_knows = kernel_learn(look->target.directory);
	look->lacks_room = lacks_room(&look->target);
	survey->partly_seen += !look->kernel_knows;
	list_sort(&look->entries, sizeof(struct board_entry), by_inode);
	LIST_EACH(struct held_socket, held, &look->sockets)
		add_socket(survey, look, *held);
	LIST_EACH(struct board_entry, entry, &look->entries)
		if (entry->inode == BOARD_RSOCKET)
			add_connection(survey, entry);
	count_lanes(look);
	survey->unread += look->target.shim == SHIM_PRESENT && look->target.sight == SIGHT_DENIED;
	*list_add(&survey->processes, struct process) = look->process;
}

void process_survey(struct survey *survey, pid_t pid, const struct filter *filter)
{
	struct look look = { .process.pid = pid };

	if (!target_open(&look.target, pid))
		return;
	memcpy(look.process.name, look.target.name, sizeof(look.process.name));
	if (target_is_named(&look.target, filter->program)) {
		if (read_fds(&look))
			add_process(survey, &look);
		else
			survey->hidden +=
				task_status(look.target.directory, "Uid:", 10) == getuid();
	}
	free(look.sockets.items);
	free(look.entries.items);
	target_close(&look.target);
}
