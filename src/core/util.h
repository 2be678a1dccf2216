/* Small helpers that belong to no layer. */
#ifndef SIDELANE_CORE_UTIL_H
#define SIDELANE_CORE_UTIL_H

#include "core/glibc.h"

#include <errno.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/param.h>

#define EXPORT __attribute__((visibility("default")))
/* HOT inlines all that a function calls, short of what is marked APART or COLD. */
#define HOT __attribute__((hot, flatten))
#define APART __attribute__((noinline))
#define COLD __attribute__((cold, noinline))
#define THREAD_LOCAL _Thread_local __attribute__((tls_model("initial-exec")))
/* A variable that a forked child finds zeroed. In glibc, zero is also an unlocked mutex. */
#define PER_PROCESS __attribute__((used, section("per_process")))
#define ARRAY_SIZE(array) (sizeof(array) / sizeof((array)[0]))
/* Takes a list in parentheses, and gives it without them. */
#define UNWRAP(...) __VA_ARGS__
#define CLAMP(value, low, high) MIN(MAX(value, low), high)
#define container_of(pointer, type, member) \
	((type *)(void *)((char *)(pointer)-offsetof(type, member)))

#define KIB(count) ((uint32_t)(count) << 10)
#define MIB(count) ((uint32_t)(count) << 20)

/* The negative errno of a library call that has just failed, even if it forgot to set one. */
static inline int last_error(void)
{
	int error = -errno;

	return error < 0 ? error : -EIO;
}

/* value must be from 2 to 2^31. */
static inline uint32_t round_up_pow2(uint32_t value)
{
	return 1U << (32 - __builtin_clz(value - 1));
}

/* value must not be 0. */
static inline uint32_t round_down_pow2(uint32_t value)
{
	return 1U << (31 - __builtin_clz(value));
}

static inline void cpu_relax(void)
{
#if defined(__x86_64__) || defined(__i386__)
	__builtin_ia32_pause();
#elif defined(__aarch64__)
	__asm__ volatile("yield");
#endif
}

#endif
