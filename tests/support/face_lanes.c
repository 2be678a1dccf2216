/* libc's calls, under the shim in eager mode. */
#include "support/libc_calls.h"

const struct api api = {
	.name = "lanes", .rdma = true, .mode = "eager", .lanes = SIDELANE_RDMA, LIBC_CALLS
};
