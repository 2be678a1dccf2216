/* Defines the functions that the shim exports, from the lists in intercepts.h. */
#include "shim.h"

#include <fcntl.h>

/* In two parts, so that a call that is not ours saves no register and ends in a jump to libc. */
#define WRAPPER(result, name, handler, parameters, arguments, needed, pass, is_counted) \
	APART static result handle_##name parameters                                    \
	{                                                                               \
		long rc = handler arguments;                                            \
                                                                                        \
		return rc == CALL_PASS ? pass arguments : (result)guard_result(rc);     \
	}                                                                               \
                                                                                        \
	COLD static result pass_first_##name parameters                                 \
	{                                                                               \
		return REAL(name) arguments;                                            \
	}                                                                               \
                                                                                        \
	result wrap_##name parameters                                                   \
	{                                                                               \
		result(*real) parameters;                                               \
                                                                                        \
		if (needed)                                                             \
			return handle_##name arguments;                                 \
		if (is_counted)                                                         \
			return pass arguments;                                          \
		real = atomic_load_explicit(&libc.name, memory_order_acquire);          \
		return real ? real arguments : pass_first_##name arguments;             \
	}

#define X(result, name, ...) WRAPPER(result, name, __VA_ARGS__, REAL(name), false)
CONTROL_INTERCEPTS(X)
#undef X

/* The core counts the calls that it serves, and these count the rest of those on TCP sockets. */
#define X(result, name, handler, parameters, arguments, needed, receive_flags)              \
	APART static result pass_counting_##name parameters                                 \
	{                                                                                   \
		result rc = REAL(name) arguments;                                           \
                                                                                            \
		if (rc > 0 && takes_bytes(receive_flags))                                   \
			call_tcp_count(fd, (size_t)rc);                                     \
		return rc;                                                                  \
	}                                                                                   \
	WRAPPER(result, name, handler, parameters, arguments, needed, pass_counting_##name, \
		table_get(fd))
TRANSFER_INTERCEPTS(X)
#undef X

/* As in libc, the argument is read as a word whether or not the command has one. */
#define X(name, handler, command_type, needed)                              \
	int wrap_##name(int fd, command_type command, ...)                  \
	{                                                                   \
		va_list arguments;                                          \
		long argument;                                              \
		int rc;                                                     \
                                                                            \
		va_start(arguments, command);                               \
		argument = va_arg(arguments, long);                         \
		va_end(arguments);                                          \
		rc = (needed) ? handler(fd, command, argument) : CALL_PASS; \
		return rc == CALL_PASS ? REAL(name)(fd, command, argument)  \
				       : (int)guard_result(rc);             \
	}
VARIADIC_INTERCEPTS(X)
#undef X

#define X(result, name, parameters, arguments, prepare) \
	result wrap_##name parameters                   \
	{                                               \
		bool paused = prepare;                  \
		result rc = REAL(name) arguments;       \
                                                        \
		if (paused)                             \
			process_resume();               \
		return rc;                              \
	}
PREPARED_INTERCEPTS(X)
#undef X

#define X(result, name, parameters, arguments, new_fd) \
	result wrap_##name parameters                  \
	{                                              \
		result rc = REAL(name) arguments;      \
                                                       \
		if (gave_way(new_fd)) {                \
			rc = REAL(name) arguments;     \
			note_new_fd(new_fd);           \
		}                                      \
		return rc;                             \
	}
OPENING_INTERCEPTS(X)
#undef X

#define X(result, name, parameters, arguments, new_fd) \
	result wrap_##name parameters                  \
	{                                              \
		result rc = REAL(name) arguments;      \
                                                       \
		note_new_fd(new_fd);                   \
		return rc;                             \
	}
NUMBERING_INTERCEPTS(X)
#undef X

/* The mode is passed on as a word, whether or not the caller gave one. */
#define X(result, name, parameters, arguments, directory)                                          \
	COLD static result finish_##name(UNWRAP parameters, result rc)                             \
	{                                                                                          \
		return gave_way(rc) ? note_new_fd(REAL(name) arguments) : rc;                      \
	}                                                                                          \
                                                                                                   \
	COLD static result call_first_##name parameters                                            \
	{                                                                                          \
		return finish_##name(UNWRAP arguments, REAL(name) arguments);                      \
	}                                                                                          \
                                                                                                   \
	result wrap_##name parameters                                                              \
	{                                                                                          \
		result(*real) parameters = atomic_load_explicit(&libc.name, memory_order_acquire); \
		result rc;                                                                         \
                                                                                                   \
		if (opening_depth)                                                                 \
			return library_open(directory, path, flags, mode);                         \
		if (!real)                                                                         \
			return call_first_##name arguments;                                        \
		rc = real arguments;                                                               \
		return is_notable_fd(rc) ? finish_##name(UNWRAP arguments, rc) : rc;               \
	}
OPEN_INTERCEPTS(X)
#undef X

#define X(name)                                                                 \
	sighandler_t wrap_##name(int number, sighandler_t handler)              \
	{                                                                       \
		return shim_adopt_handler(number, REAL(name)(number, handler)); \
	}
SIGNAL_INTERCEPTS(X)
#undef X

#define X(name)                                                                                \
	FILE *wrap_##name(const char *path, const char *mode)                                  \
	{                                                                                      \
		FILE *rc = opening_depth ? library_fopen(path, mode) : REAL(name)(path, mode); \
                                                                                               \
		if (gave_way(STREAM_FD)) {                                                     \
			rc = REAL(name)(path, mode);                                           \
			note_new_fd(STREAM_FD);                                                \
		}                                                                              \
		return rc;                                                                     \
	}
X(fopen)
X(fopen64)
#undef X

FILE *wrap_popen(const char *command, const char *mode)
{
	FILE *rc;

	before_spawn();
	rc = REAL(popen)(command, mode);
	note_new_fd(STREAM_FD);
	return rc;
}

int wrap_dprintf(int fd, const char *format, ...)
{
	va_list arguments;
	int rc;

	va_start(arguments, format);
	rc = wrap_vdprintf(fd, format, arguments);
	va_end(arguments);
	return rc;
}

int wrap___dprintf_chk(int fd, int level, const char *format, ...)
{
	va_list arguments;
	int rc;

	va_start(arguments, format);
	rc = wrap___vdprintf_chk(fd, level, format, arguments);
	va_end(arguments);
	return rc;
}
