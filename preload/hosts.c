/* Gets along with programs that are built with a sanitizer, or for another libc. */
#include "shim.h"

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
void __msan_init(void) __attribute__((weak));
EXPORT const char *__asan_default_options(void);

/*
 * gcc's AddressSanitizer ends a program in which its library is not the first, for fear that
 * another has taken malloc. We have not, and we pass each call on to the next library.
 */
__attribute__((no_sanitize_address)) const char *__asan_default_options(void)
{
	return "verify_asan_link_order=0";
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

/* MemorySanitizer would take all that our code writes for uninitialised. */
bool host_suits_us(void)
{
	return libc_is_glibc() && !__msan_init;
}
