/*
 * What we use of glibc that musl lacks. Every program inherits LD_PRELOAD, and musl's loader stops
 * one whose preloaded library has a missing symbol, unless the reference is weak. Every file gets
 * this header through util.h, since one strong reference would make the symbol strong.
 */
#ifndef SIDELANE_CORE_GLIBC_H
#define SIDELANE_CORE_GLIBC_H

#include <gnu/libc-version.h>
#include <stdbool.h>
#include <stddef.h>

#pragma weak gnu_get_libc_version
#pragma weak on_exit
#pragma weak strerrordesc_np

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
/* glibc has this from 2.32 on. */
extern char __libc_single_threaded __attribute__((weak));
/* pthread_atfork and at_quick_exit are static stubs, with strong references to these two. */
int __register_atfork(void (*before)(void), void (*in_parent)(void), void (*in_child)(void),
		      void *library) __attribute__((weak));
int __cxa_at_quick_exit(void (*run)(void), void *library) __attribute__((weak));
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

/*
 * _FORTIFY_SOURCE and newer headers turn ordinary calls into these. No declaration can make a
 * builtin weak, so the assembler does. That needs link-time optimisation to use one partition.
 */
__asm__(".weak __explicit_bzero_chk, __getcwd_chk, __inet_ntop_chk, __inet_pton_chk, __memcpy_chk\n"
	".weak __memmove_chk, __memset_chk, __pread_chk, __readlink_chk, __snprintf_chk\n"
	".weak __stpcpy_chk, __strcpy_chk, __strncpy_chk, __vsnprintf_chk\n"
	".weak __isoc23_strtol, __isoc23_strtoll, __isoc23_strtoul, __isoc23_strtoull");

static inline bool libc_is_glibc(void)
{
	return gnu_get_libc_version;
}

#endif
