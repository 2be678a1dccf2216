/* The kernel's own sockets, which are the specification. */
#include "support/libc_calls.h"

const struct api api = { .name = "kernel", LIBC_CALLS };
