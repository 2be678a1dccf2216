/* Defines every function that the shim exports, from the list in intercepts.h. */
#include "core/guard.h"
#include "shim.h"

#include <stdarg.h>

/* libc's headers declare these names in their own ways, so ours get them from the assembler. */
#define DECLARE(result, name, parameters) EXPORT result wrap_##name parameters __asm__(#name);

#define X(result, name, handler, parameters, arguments, needed)         \
	DECLARE(result, name, parameters)                               \
	result wrap_##name parameters                                   \
	{                                                               \
		if (needed)                                             \
			return (result)guard_result(handler arguments); \
		return REAL(name) arguments;                            \
	}
INTERCEPTS(X)
#undef X

/* As in libc, the argument is read as a word whether or not the command has one. */
#define X(name, handler, command_type, needed)                                    \
	DECLARE(int, name, (int fd, command_type command, ...))                   \
	int wrap_##name(int fd, command_type command, ...)                        \
	{                                                                         \
		va_list arguments;                                                \
		long argument;                                                    \
                                                                                  \
		va_start(arguments, command);                                     \
		argument = va_arg(arguments, long);                               \
		va_end(arguments);                                                \
		if (needed)                                                       \
			return (int)guard_result(handler(fd, command, argument)); \
		return REAL(name)(fd, command, argument);                         \
	}
VARIADIC_INTERCEPTS(X)
#undef X

IRREGULAR_INTERCEPTS(DECLARE)

void wrap_closefrom(int first)
{
	if (shim_has_fds())
		shim_close_range((unsigned int)MAX(first, 0), UINT_MAX, 0);
	else
		REAL(closefrom)(first);
}

/* stdio reads and writes inside libc, where we cannot follow. */
FILE *wrap_fdopen(int fd, const char *mode)
{
	if (!is_socket(fd))
		return REAL(fdopen)(fd, mode);
	errno = EOPNOTSUPP;
	return NULL;
}

/* The stream's fd may have become ours through dup2. */
int wrap_fclose(FILE *stream)
{
	int saved_errno = errno;
	int fd = shim_has_fds() ? fileno(stream) : -1;

	errno = saved_errno;
	if (is_ours(fd))
		call_follow_dup(-1, fd);
	return REAL(fclose)(stream);
}

/* TCP delivers what was written even when no exit handler runs. */
void wrap__exit(int status)
{
	process_finish();
	REAL(_exit)(status);
}

void wrap__Exit(int status)
{
	wrap__exit(status);
}
