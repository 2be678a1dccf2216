/* Formats and writes log lines. */
#include "core/log.h"

#include "core/opening.h"
#include "core/os.h"

#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>

#define LINE_SIZE 512
#define FILE_MODE 0644

enum log_level log_level;
char log_path[PATH_MAX];

/* Under inetd, standard error is the program's connection. */
static bool is_connection(int fd)
{
	int family = os_get_int(fd, SOL_SOCKET, SO_DOMAIN);

	return family == AF_INET || family == AF_INET6;
}

static bool has_room(int fd, size_t size)
{
	struct rlimit limit = { RLIM_INFINITY, RLIM_INFINITY };
	struct stat file;

	getrlimit(RLIMIT_FSIZE, &limit);
	return limit.rlim_cur == RLIM_INFINITY || fstat(fd, &file) || !S_ISREG(file.st_mode) ||
	       (rlim_t)file.st_size + size <= limit.rlim_cur;
}

/* A line must not cost the program a SIGPIPE, or a SIGXFSZ. */
static void put(int fd, const char *line, size_t size)
{
	if (!is_connection(fd) && !(os_events(fd, 0) & (POLLERR | POLLHUP)) && has_room(fd, size))
		os_call(write, fd, line, size);
}

/* Appends to the prefix in line. Whatever came from outside stays one line of plain text. */
__attribute__((format(printf, 2, 0))) static size_t compose(char line[LINE_SIZE],
							    const char *format, va_list arguments)
{
	size_t size = strlen(line);

	vsnprintf(line + size, LINE_SIZE - 1 - size, format, arguments);
	for (size = 0; line[size]; size++)
		if (line[size] < ' ' || line[size] > '~')
			line[size] = '?';
	line[size++] = '\n';
	return size;
}

void log_line(enum log_level level, const char *format, ...)
{
	char line[LINE_SIZE];
	va_list arguments;
	size_t size;
	int fd;

	if (!log_wants(level))
		return;
	snprintf(line, sizeof(line), "sidelane[%d]: ", getpid());
	va_start(arguments, format);
	size = compose(line, format, arguments);
	va_end(arguments);
	if (!log_path[0]) {
		put(STDERR_FILENO, line, size);
		return;
	}
	fd = OPEN_PRIVATE(os_call(openat, AT_FDCWD, log_path,
				  O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC | O_NOCTTY | O_NONBLOCK,
				  FILE_MODE));
	if (fd >= 0)
		put(fd, line, size);
	os_private_close(fd);
}

void log_complaint(const char *format, ...)
{
	char line[LINE_SIZE] = "sidelane: ";
	va_list arguments;
	size_t size;

	va_start(arguments, format);
	size = compose(line, format, arguments);
	va_end(arguments);
	put(STDERR_FILENO, line, size);
}
