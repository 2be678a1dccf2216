/* libc's calls, under the shim in direct mode. */
#include "support/libc_calls.h"

const struct api api = { .name = "shim", .rdma = true, .mode = "direct", LIBC_CALLS };
