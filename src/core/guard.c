/* Each thread's marker of being inside the library. */
#include "core/guard.h"

THREAD_LOCAL struct guard guard;
