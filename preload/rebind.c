/*
 * Makes the loader find our wrappers even when it looks in libc first, as it does for a library
 * that is opened with RTLD_DEEPBIND, and for dlsym on libc's handle.
 *
 * Before the program's first dlopen, each of libc's symbols that we intercept gets our wrapper's
 * address. That changes libc's symbol table in this process, and none of its code.
 */
#include "shim.h"

#include <dlfcn.h>
#include <link.h>
#include <string.h>
#include <sys/mman.h>

/* A loaded library. */
struct object {
	uintptr_t inside; /* any address in it, by which it is found */
	uintptr_t base;
	ElfW(Sym) * symbols;
	const char *names;
	const uint32_t *hash;	    /* DT_GNU_HASH */
	const ElfW(Phdr) * segment; /* the one that holds the symbols */
};

/* Whether every way into libc now leads to us. */
static bool is_rebound;

static const ElfW(Phdr) * find_segment(const struct dl_phdr_info *info, uintptr_t address)
{
	for (const ElfW(Phdr) *segment = info->dlpi_phdr;
	     segment < info->dlpi_phdr + info->dlpi_phnum; segment++)
		if (segment->p_type == PT_LOAD &&
		    address - info->dlpi_addr - segment->p_vaddr < segment->p_memsz)
			return segment;
	return NULL;
}

/* On most machines the loader has already added the base to these entries. */
static void read_dynamic(struct object *object, const ElfW(Dyn) * entry)
{
	for (; entry->d_tag != DT_NULL; entry++) {
		uintptr_t value = entry->d_un.d_ptr;
		void *address = (void *)(value < object->base ? object->base + value : value);

		if (entry->d_tag == DT_SYMTAB)
			object->symbols = address;
		else if (entry->d_tag == DT_STRTAB)
			object->names = address;
		else if (entry->d_tag == DT_GNU_HASH)
			object->hash = address;
	}
}

static int describe(struct dl_phdr_info *info, size_t size, void *wanted)
{
	struct object *object = wanted;

	(void)size;
	if (!find_segment(info, object->inside))
		return 0;
	object->base = info->dlpi_addr;
	for (size_t i = 0; i < info->dlpi_phnum; i++)
		if (info->dlpi_phdr[i].p_type == PT_DYNAMIC)
			read_dynamic(object,
				     (const void *)(object->base + info->dlpi_phdr[i].p_vaddr));
	object->segment = find_segment(info, (uintptr_t)object->symbols);
	return object->segment && object->names && object->hash ? 1 : -1;
}

/* Returns the symbol of that name that follows last, or the first if last is NULL. */
static ElfW(Sym) *
	find_symbol(const struct object *object, const char *name, const ElfW(Sym) * last)
{
	uint32_t bucket_count = object->hash[0];
	uint32_t first_hashed = object->hash[1];
	const uint32_t *buckets =
		object->hash + 4 + object->hash[2] * (sizeof(ElfW(Addr)) / sizeof(uint32_t));
	const uint32_t *chain = buckets + bucket_count;
	uint32_t hash = 5381;

	for (const char *letter = name; *letter; letter++)
		hash = hash * 33 + (uint8_t)*letter;
	/* The lowest bit marks the end of a bucket. */
	for (uint32_t i = buckets[hash % bucket_count]; i;
	     i = chain[i - first_hashed] & 1 ? 0 : i + 1) {
		ElfW(Sym) *symbol = &object->symbols[i];

		if ((!last || symbol > last) && !strcmp(object->names + symbol->st_name, name))
			return symbol;
	}
	return NULL;
}

/*
 * Fails if another preloaded library comes between us and libc for this name. That library may yet
 * look the function up in libc, and the two of us would then call each other for ever.
 */
static bool rebind_name(const struct object *theirs, const struct object *ours, const char *name,
			uintptr_t next)
{
	const ElfW(Sym) *wrapper = find_symbol(ours, name, NULL);
	ElfW(Sym) *symbol = find_symbol(theirs, name, NULL);
	bool is_done = !symbol || !wrapper;

	for (; symbol && wrapper; symbol = find_symbol(theirs, name, symbol)) {
		if (theirs->base + symbol->st_value != next)
			continue;
		symbol->st_value = ours->base + wrapper->st_value - theirs->base;
		is_done = true;
	}
	return is_done;
}

static bool protect_symbols(const struct object *object, int more)
{
	const ElfW(Phdr) *segment = object->segment;
	uintptr_t start = object->base + segment->p_vaddr;
	uintptr_t offset = start % (uintptr_t)getpagesize();

	return !os_call(mprotect, start - offset, segment->p_memsz + offset,
			PROT_READ | (segment->p_flags & PF_W ? PROT_WRITE : 0) |
				(segment->p_flags & PF_X ? PROT_EXEC : 0) | more);
}

static void rebind_all(void)
{
	struct object theirs = { .inside = (uintptr_t)gnu_get_libc_version };
	struct object ours = { .inside = (uintptr_t)rebind_all };
	bool all = true;

	if (dl_iterate_phdr(describe, &theirs) != 1 || dl_iterate_phdr(describe, &ours) != 1 ||
	    !protect_symbols(&theirs, PROT_WRITE))
		return;
#define NAMED(name) all &= rebind_name(&theirs, &ours, #name, (uintptr_t)libc.name);
	EACH_INTERCEPT()
#undef NAMED
	is_rebound = all;
	protect_symbols(&theirs, 0);
}

static bool minds_loading(void)
{
	return current_mode != MODE_KERNEL && host_suits_us() && !self_restricted && !guard.inside;
}

/* The caller may hold the loader's lock, so this must not wait for the service thread to end. */
static void stay_on_tcp(void)
{
	if (shim_mode() != MODE_LANES || !self_is_owner())
		return;
	self_stays_on_tcp = true;
	for (int fd = 0; fd < table_end; fd++)
		call_detail(fd, REASON_UNSEEN, "dlmopen");
	call_hand_over_all(REASON_UNSEEN);
}

/* These two return libc's function. */
__attribute__((used)) void *before_dlopen(const char *file, int flags);
__attribute__((used)) void *before_dlmopen(long space, const char *file, int flags);

void *before_dlopen(const char *file, int flags)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	void *function = (void *)REAL(dlopen);

	if (!file || !minds_loading())
		return function;
	pthread_once(&once, rebind_all);
	if (!is_rebound && ((flags & RTLD_DEEPBIND) || strstr(file, "libc.so")))
		stay_on_tcp();
	return function;
}

/* A library in another namespace gets a libc of its own. */
void *before_dlmopen(long space, const char *file, int flags)
{
	if (space == LM_ID_BASE)
		before_dlopen(file, flags);
	else if (minds_loading())
		stay_on_tcp();
	return (void *)REAL(dlmopen);
}

#if OS_CALLS_DIRECTLY
/* Both calls search by their caller's RUNPATH, so no frame of ours may be on the stack. */
#define CALL_AND_JUMP(before)                                    \
	__asm__("push %rdi; push %rsi; push %rdx; call " #before \
		"; pop %rdx; pop %rsi; pop %rdi; jmp *%rax")

__attribute__((naked)) void *wrap_dlopen(__attribute__((unused)) const char *file,
					 __attribute__((unused)) int flags)
{
	CALL_AND_JUMP(before_dlopen);
}

__attribute__((naked)) void *wrap_dlmopen(__attribute__((unused)) long space,
					  __attribute__((unused)) const char *file,
					  __attribute__((unused)) int flags)
{
	CALL_AND_JUMP(before_dlmopen);
}
#else
__attribute__((constructor)) static void rebind_at_start(void)
{
	before_dlopen("", 0);
}
#endif
