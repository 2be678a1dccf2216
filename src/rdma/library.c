/*
 * Lets the program fork while another thread is inside the RDMA libraries. They have no fork
 * handlers, so that child inherits their locks taken and librdmacm's list of devices half made.
 * It cannot load them again, since the program may have linked them. So it resets their variables.
 */
#include "rdma/library.h"

#include "core/opening.h"
#include "core/os.h"
#include "rdma/rdma.h"

#include <link.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

/* Where a library's variables are. Those from zeroed on have no initial value. */
struct variables {
	const char *library;
	char *start;
	char *zeroed;
	char *end;
};

/* These are written with forks held, and not again once there is a first_state. */
static struct variables cm = { .library = "/librdmacm.so" };
static struct variables verbs = { .library = "/libibverbs.so" };
static char *_Atomic first_state; /* of cm */

static PER_PROCESS atomic_uint threads_inside; /* that do not hold forks */
static THREAD_LOCAL bool holds_forks;

void library_enter(void)
{
	if (!opening_depth) {
		holds_forks = !first_state;
		if (holds_forks)
			os_hold_forks();
		else
			threads_inside++;
	}
	opening_enter_library();
}

void library_leave(void)
{
	opening_leave_library();
	if (opening_depth)
		return;
	if (holds_forks)
		os_release_forks();
	else
		threads_inside--;
}

/* The variables are in the last writable segment, after the part that the loader protects. */
static int locate(struct dl_phdr_info *object, size_t info_size, void *argument)
{
	struct variables *variables = argument;
	char *protected_end = NULL;

	(void)info_size;
	if (!strstr(object->dlpi_name, variables->library))
		return 0;
	for (size_t i = 0; i < object->dlpi_phnum; i++) {
		const ElfW(Phdr) *header = &object->dlpi_phdr[i];
		char *start = (char *)(object->dlpi_addr + header->p_vaddr);

		if (header->p_type == PT_GNU_RELRO) {
			protected_end = start + header->p_memsz;
		} else if (header->p_type == PT_LOAD && (header->p_flags & PF_W)) {
			variables->start = start;
			variables->zeroed = start + header->p_filesz;
			variables->end = start + header->p_memsz;
		}
	}
	variables->start = MAX(variables->start, protected_end);
	return variables->start && variables->start <= variables->zeroed ? 1 : -1;
}

/* Its first call takes a lock and notes the devices, in variables that began as zeros. */
static bool cm_is_unused(void)
{
	for (const volatile char *byte = cm.zeroed; byte < cm.end; byte++)
		if (*byte)
			return false;
	return true;
}

void library_remember(void)
{
	char *state;

	if (first_state || dl_iterate_phdr(locate, &cm) != 1 ||
	    dl_iterate_phdr(locate, &verbs) != 1)
		return;
	state = malloc((size_t)(cm.end - cm.start));
	if (!state)
		return;
	memcpy(state, cm.start, (size_t)(cm.end - cm.start));
	/* After the copy, since a thread of the program's may begin to use the library. */
	atomic_thread_fence(memory_order_seq_cst);
	if (cm_is_unused())
		first_state = state;
	else
		free(state);
}

static bool is_taken_mutex(const pthread_mutex_t *mutex)
{
	pthread_mutex_t model = PTHREAD_MUTEX_INITIALIZER;

	model.__data.__lock = CLAMP(mutex->__data.__lock, 1, 2);
	model.__data.__owner = MAX(mutex->__data.__owner, 1);
	model.__data.__nusers = 1;
	return !memcmp(model.__size, mutex->__size, sizeof(model.__size));
}

/*
 * libibverbs must keep its variables, since the drivers register there only as they are loaded.
 * Listing the same devices again changes none of them but the lock.
 */
static void unlock_verbs(void)
{
	const size_t step = _Alignof(pthread_mutex_t);

	for (char *at = (char *)roundup((uintptr_t)verbs.start, step);
	     at + sizeof(pthread_mutex_t) <= verbs.end; at += step)
		if (is_taken_mutex((void *)at))
			pthread_mutex_init((void *)at, NULL);
}

void rdma_reset_libraries(void)
{
	if (!threads_inside)
		return;
	memcpy(cm.start, first_state, (size_t)(cm.end - cm.start));
	unlock_verbs();
	for (int fd = os_private_next(0); fd >= 0; fd = os_private_next((unsigned int)fd + 1))
		if (os_private_is_borrowed(fd))
			os_private_close(fd);
}
