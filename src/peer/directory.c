/*
 * Makes, dials and removes the entries of the shared directory. Strangers can put anything there,
 * so no link is followed, and an entry is used only through an fd that has been checked.
 */
#include "peer/directory.h"

#include "core/clock.h"
#include "core/opening.h"
#include "core/os.h"
#include "core/service.h"
#include "shm/socket.h"

#include <dirent.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdalign.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/stat.h>

/* The entries of every release start with this. */
#define PREFIX "sidelane"
/* A buffer holds about 40 entries. A dial may run in the program's call, so it reads fewer. */
#define LIST_BUFFER KIB(2)
#define SWEEP_BUFFERS_MAX 128
#define DIAL_BUFFERS_MAX 48
/* A socket has this in its number until it listens. */
#define ENTRY_IS_NEW (UINT64_C(1) << 63)
/* The count of dials, for an entry that is not to be dialled again. */
#define RULED_OUT UINT8_MAX
/* A connect that took longer has waited for its answer, and its SYN still left this soon. */
#define SYN_DELAY_MAX_MS 32U

struct entry {
	char name[sizeof(SHM_PROTOCOL "-0123456789abcdef")];
};

const char *directory_path = "";

static void sweep(struct task *task, bool readable);

static struct task sweeping = { .run = sweep };

static struct entry entry_for(uint64_t number)
{
	struct entry entry;

	snprintf(entry.name, sizeof(entry.name), SHM_PROTOCOL "-%" PRIx64, number);
	return entry;
}

static int open_directory(int access)
{
	return OPEN_PRIVATE(
		os_call(openat, AT_FDCWD, directory_path, access | O_DIRECTORY | O_CLOEXEC));
}

bool directory_exists(void)
{
	static atomic_uint checked_at;
	static atomic_bool exists;
	unsigned int now;
	int directory;

	if (!*directory_path)
		return false;
	now = clock_seconds() + 1;
	if (checked_at != now) {
		/* Not open_directory, whose further calls a filter that is untried may forbid. */
		opening_hold_numbers();
		directory =
			os_call(openat, AT_FDCWD, directory_path, O_PATH | O_DIRECTORY | O_CLOEXEC);
		exists = directory >= 0;
		checked_at = now;
		if (directory >= 0)
			os_close(directory);
		opening_release_numbers();
	}
	return exists;
}

static bool describe_socket(int at, const char *name, struct statx *status)
{
	return !os_call(statx, at, name, AT_EMPTY_PATH | AT_SYMLINK_NOFOLLOW,
			STATX_TYPE | STATX_MTIME, status) &&
	       S_ISSOCK(status->stx_mode);
}

/* Returns an O_PATH fd of the entry, if that is a socket. */
static int open_entry(int directory, const struct entry *entry)
{
	int fd = OPEN_PRIVATE(
		os_call(openat, directory, entry->name, O_PATH | O_NOFOLLOW | O_CLOEXEC));

	if (fd < 0 || describe_socket(fd, "", &(struct statx){ 0 }))
		return fd;
	os_private_close(fd);
	return -ENOTSOCK;
}

static void for_each_name(int buffers,
			  void (*visit)(int directory, const char *name, void *context),
			  void *context)
{
	alignas(struct dirent64) char entries[LIST_BUFFER];
	int directory = open_directory(O_RDONLY);
	int size;

	while (buffers-- && (size = os_call(getdents64, directory, entries, sizeof(entries))) > 0)
		for (int at = 0; at < size; at += ((struct dirent64 *)&entries[at])->d_reclen)
			visit(directory, ((struct dirent64 *)&entries[at])->d_name, context);
	os_private_close(directory);
}

static void remove_if_stale(int directory, const char *name, void *context)
{
	struct statx status;

	(void)context;
	if (!strncmp(name, PREFIX, strlen(PREFIX)) && describe_socket(directory, name, &status) &&
	    status.stx_mtime.tv_sec < clock_read(CLOCK_REALTIME) / SECOND - STALE_ENTRY_SECONDS)
		os_call(unlinkat, directory, name, 0);
}

/* Removes the entries that killed processes have left, as far as this user may. */
static void sweep(struct task *task, bool readable)
{
	(void)task;
	(void)readable;
	for_each_name(SWEEP_BUFFERS_MAX, remove_if_stale, NULL);
}

static void sweep_if_due(void)
{
	static PER_PROCESS atomic_uint due;
	unsigned int now = clock_seconds();

	if (now < due)
		return;
	due = now + STALE_ENTRY_SECONDS;
	service_schedule(&sweeping, 1);
}

/* The umask has closed the socket to other users, and the other end may be any of them. */
static void open_to_all(int directory, const struct entry *entry)
{
	int fd = open_entry(directory, entry);

	if (fd < 0)
		return;
	os_call(fchmodat, AT_FDCWD, shm_name_at(fd, "").address.sun_path, DEFFILEMODE);
	os_private_close(fd);
}

/* Nobody can take the name first, since nobody can foresee it. */
static uint64_t number_for(const struct hints *hints, uint64_t chance)
{
	uint64_t number = (chance * 2 * ENTRY_HAS_STAMP & ~ENTRY_IS_NEW) | hints->port;
	uint64_t stamp = (uint64_t)hints->latest << ENTRY_STAMP_SHIFT;

	return hints->has_stamp ? number | ENTRY_HAS_STAMP | stamp % ENTRY_HAS_STAMP : number;
}

/* The socket starts under a name of its own, so an entry that refuses a dial is surely stale. */
static int listen_in(int directory, const struct hints *hints, uint64_t *entry)
{
	uint64_t chances[2];
	struct entry own;
	int listener;
	int rc;

	if (os_call(getrandom, chances, sizeof(chances), GRND_NONBLOCK) != sizeof(chances))
		return -EAGAIN;
	own = entry_for(chances[0] | ENTRY_IS_NEW);
	*entry = number_for(hints, chances[1]);
	listener = shm_listen(shm_name_at(directory, own.name));
	if (listener < 0)
		return listener;
	open_to_all(directory, &own);
	rc = os_call(linkat, directory, own.name, directory, entry_for(*entry).name, 0);
	os_call(unlinkat, directory, own.name, 0);
	if (!rc)
		return listener;
	shm_close_socket(listener);
	return rc;
}

int directory_listen(const struct hints *hints, uint64_t *entry)
{
	int directory = open_directory(O_PATH);
	int listener;

	if (directory < 0)
		return directory;
	sweep_if_due();
	listener = listen_in(directory, hints, entry);
	os_private_close(directory);
	return listener;
}

void directory_unlist(uint64_t entry)
{
	int directory = open_directory(O_PATH);

	if (directory < 0)
		return;
	os_call(unlinkat, directory, entry_for(entry).name, 0);
	os_private_close(directory);
}

struct choice {
	const struct hints *hints;
	const struct dials *dials;
	uint64_t entry;
	uint64_t rank; /* the lowest is best */
	unsigned int place;
};

static bool fits(uint64_t entry, const struct hints *hints)
{
	return !(entry & ENTRY_IS_NEW) &&
	       (entry_has_port(entry, hints) ||
		(hints->has_stamp && (entry & ENTRY_HAS_STAMP) &&
		 entry_stamp(entry, hints) - hints->earliest <= SYN_DELAY_MAX_MS));
}

/* Returns the entry's place in dials, or else the first free one, or else GUESSES_MAX. */
static unsigned int place_of(uint64_t entry, const struct dials *dials)
{
	unsigned int place = 0;

	while (place < GUESSES_MAX && dials->entries[place] && dials->entries[place] != entry)
		place++;
	return place;
}

/* Connections that fit the same entries should not all pick the same one, so the port mixes in. */
static void consider(int directory, const char *name, void *context)
{
	static const char prefix[] = SHM_PROTOCOL "-";
	struct choice *choice = context;
	const struct hints *hints = choice->hints;
	unsigned int place;
	uint64_t entry;
	uint64_t rank;

	(void)directory;
	if (strncmp(name, prefix, strlen(prefix)) != 0)
		return;
	/* A longer number would overflow, and change the program's errno. */
	entry = strlen(name) < sizeof(struct entry) ? strtoull(name + strlen(prefix), NULL, 16) : 0;
	place = place_of(entry, choice->dials);
	if (!fits(entry, hints) || place == GUESSES_MAX ||
	    choice->dials->counts[place] == RULED_OUT)
		return;
	rank = (uint64_t)choice->dials->counts[place] << 33 |
	       (uint64_t)!entry_has_port(entry, hints) << 32 |
	       (uint32_t)((entry >> 32) * (2U * hints->port + 1));
	if (rank < choice->rank)
		*choice = (struct choice){ hints, choice->dials, entry, rank, place };
}

uint64_t directory_choose(const struct hints *hints, struct dials *dials)
{
	struct choice choice = { .hints = hints, .dials = dials, .rank = UINT64_MAX };

	for_each_name(DIAL_BUFFERS_MAX, consider, &choice);
	if (choice.entry) {
		dials->last = (uint8_t)choice.place;
		dials->entries[choice.place] = choice.entry;
		dials->counts[choice.place]++;
	}
	return choice.entry;
}

void directory_rule_out(struct dials *dials)
{
	dials->counts[dials->last] = RULED_OUT;
}

static int dial_entry(int directory, struct entry entry)
{
	int fd = open_entry(directory, &entry);
	int socket;

	if (fd < 0)
		return fd;
	socket = shm_dial(shm_name_at(fd, ""));
	os_private_close(fd);
	if (socket == -ECONNREFUSED)
		os_call(unlinkat, directory, entry.name, 0);
	return socket;
}

int directory_dial(uint64_t entry)
{
	int directory = open_directory(O_PATH);
	int socket;

	if (directory < 0)
		return directory;
	socket = dial_entry(directory, entry_for(entry));
	os_private_close(directory);
	return socket;
}

/* It has a name that no hint can give. */
static struct entry sign_for(uint64_t number)
{
	struct entry sign = entry_for(number);

	sign.name[strlen(SHM_PROTOCOL)] = '+';
	return sign;
}

void directory_put_sign(uint64_t number)
{
	int directory = open_directory(O_PATH);
	int socket;

	if (directory < 0)
		return;
	socket = shm_listen(shm_name_at(directory, sign_for(number).name));
	if (socket >= 0)
		shm_close_socket(socket);
	os_private_close(directory);
	sweep_if_due();
}

bool directory_take_sign(uint64_t number)
{
	int directory = open_directory(O_PATH);
	struct entry sign = sign_for(number);
	bool is_there;

	if (directory < 0)
		return false;
	is_there = describe_socket(directory, sign.name, &(struct statx){ 0 });
	if (is_there)
		os_call(unlinkat, directory, sign.name, 0);
	os_private_close(directory);
	return is_there;
}
