/*
 * Makes, dials and removes the entries of the shared directory. Strangers can put anything there,
 * so no link is followed, and an entry is used only through an fd that has been checked.
 */
#include "peer/directory.h"

#include "core/clock.h"
#include "core/os.h"
#include "core/service.h"
#include "shm/socket.h"

#include <dirent.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdalign.h>
#include <stdio.h>
#include <string.h>
#include <sys/random.h>
#include <sys/stat.h>

/* The entries of every release start with this. */
#define PREFIX "sidelane"
#define SWEEP_BUFFER KIB(4)
#define SWEEP_BUFFERS_MAX 64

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
	return os_call(openat, AT_FDCWD, directory_path, access | O_DIRECTORY | O_CLOEXEC);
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
		directory = open_directory(O_PATH);
		exists = directory >= 0;
		checked_at = now;
		if (directory >= 0)
			os_close(directory);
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
	int fd = os_call(openat, directory, entry->name, O_PATH | O_NOFOLLOW | O_CLOEXEC);

	if (fd < 0 || describe_socket(fd, "", &(struct statx){ 0 }))
		return fd;
	os_close(fd);
	return -ENOTSOCK;
}

static void remove_if_stale(int directory, const char *name)
{
	struct statx status;

	if (!strncmp(name, PREFIX, strlen(PREFIX)) && describe_socket(directory, name, &status) &&
	    status.stx_mtime.tv_sec < clock_read(CLOCK_REALTIME) / SECOND - STALE_ENTRY_SECONDS)
		os_call(unlinkat, directory, name, 0);
}

/* Removes the entries that killed processes have left, as far as this user may. */
static void sweep(struct task *task, bool readable)
{
	alignas(struct dirent64) char entries[SWEEP_BUFFER];
	int directory = os_private_add(open_directory(O_RDONLY));

	(void)task;
	(void)readable;
	for (int buffers = 0; buffers < SWEEP_BUFFERS_MAX; buffers++) {
		int size = os_call(getdents64, directory, entries, sizeof(entries));

		if (size <= 0)
			break;
		for (int at = 0; at < size; at += ((struct dirent64 *)&entries[at])->d_reclen)
			remove_if_stale(directory, ((struct dirent64 *)&entries[at])->d_name);
	}
	os_private_close(directory);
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
	os_close(fd);
}

/* The socket starts under a name of its own, so an entry that refuses a dial is surely stale. */
static int listen_in(int directory, struct hints *hints)
{
	struct hints wanted = *hints;
	struct entry own;
	uint64_t number;
	int listener;

	hints->count = 0;
	if (os_call(getrandom, &number, sizeof(number), GRND_NONBLOCK) != sizeof(number))
		return -EAGAIN;
	own = entry_for(number);
	listener = shm_listen(shm_name_at(directory, own.name));
	if (listener < 0)
		return listener;
	open_to_all(directory, &own);
	for (unsigned int i = 0; i < wanted.count; i++)
		if (!os_call(linkat, directory, own.name, directory,
			     entry_for(wanted.numbers[i]).name, 0))
			hints->numbers[hints->count++] = wanted.numbers[i];
	os_call(unlinkat, directory, own.name, 0);
	if (hints->count)
		return listener;
	shm_close_socket(listener);
	return -EEXIST;
}

int directory_listen(struct hints *hints)
{
	int directory = open_directory(O_PATH);
	int listener;

	if (directory < 0)
		return directory;
	sweep_if_due();
	listener = listen_in(directory, hints);
	os_close(directory);
	return listener;
}

void directory_unlist(const struct hints *hints)
{
	int directory = open_directory(O_PATH);

	if (directory < 0)
		return;
	for (unsigned int i = 0; i < hints->count; i++)
		os_call(unlinkat, directory, entry_for(hints->numbers[i]).name, 0);
	os_close(directory);
}

static int dial_entry(int directory, struct entry entry)
{
	int fd = open_entry(directory, &entry);
	int socket;

	if (fd < 0)
		return fd;
	socket = shm_dial(shm_name_at(fd, ""));
	os_close(fd);
	if (socket == -ECONNREFUSED)
		os_call(unlinkat, directory, entry.name, 0);
	return socket;
}

int directory_dial(const struct hints *hints)
{
	int directory = open_directory(O_PATH);
	int socket = -ENOENT;

	if (directory < 0)
		return directory;
	for (unsigned int i = 0; i < hints->count && socket < 0; i++)
		socket = dial_entry(directory, entry_for(hints->numbers[i]));
	os_close(directory);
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
	os_close(directory);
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
	os_close(directory);
	return is_there;
}
