/* libc's calls, under the shim in eager mode, with lanes in shared memory. */
#include "support/libc_calls.h"

const struct api api = { .name = "shm", .mode = "eager", .lanes = SIDELANE_SHM, LIBC_CALLS };
