/* A library whose constructor loads another, before the shim's constructor has run. */
#include <dlfcn.h>
#include <gnu/lib-names.h>

__attribute__((constructor)) static void load(void)
{
	dlopen(LIBM_SO, RTLD_NOW);
}
