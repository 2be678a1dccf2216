/* libc's calls, under the shim in its default mode. */
#include "support/libc_calls.h"

const struct api api = {
	.name = "auto", .rdma = true, .mode = "", .lanes = SIDELANE_RDMA, LIBC_CALLS
};
