/* libc's calls, under the shim in its default mode, with lanes in shared memory. */
#include "support/libc_calls.h"

const struct api api = { .name = "auto_shm", .mode = "", .lanes = SIDELANE_SHM, LIBC_CALLS };
