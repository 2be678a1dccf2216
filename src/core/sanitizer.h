/* Tells the sanitizers what they cannot see. In an ordinary build, all of this is nothing. */
#ifndef SIDELANE_CORE_SANITIZER_H
#define SIDELANE_CORE_SANITIZER_H

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/lsan_interface.h>
/* The leak checker looks for pointers only in the mappings that it is told of. */
#define sanitizer_holds_pointers(start, size) __lsan_register_root_region(start, size)
#else
#define sanitizer_holds_pointers(start, size) ((void)0)
#endif

#ifdef __SANITIZE_THREAD__
#include <sanitizer/tsan_interface.h>
/* For an object that passes between threads through the kernel, by raw system calls. */
#define sanitizer_hand_over(object) __tsan_release(object)
#define sanitizer_take_over(object) __tsan_acquire(object)
/*
 * For a lock that this thread held and has zeroed, which TSan does not take for a release. In the
 * child of a process with threads, TSan may have missed the locking too, so this locks once more.
 */
#define sanitizer_forget_lock(lock)                                    \
	(__tsan_mutex_pre_lock(lock, __tsan_mutex_try_lock),           \
	 __tsan_mutex_post_lock(lock, __tsan_mutex_try_lock, 0),       \
	 __tsan_mutex_pre_unlock(lock, __tsan_mutex_recursive_unlock), \
	 __tsan_mutex_post_unlock(lock, 0))
/* TSan cannot forget a lock that another thread held at a fork, so the forking one takes it. */
#define sanitizer_lock_for_fork(lock) pthread_mutex_lock(lock)
#define sanitizer_unlock_after_fork(lock) pthread_mutex_unlock(lock)
/* TSan puts a signal's handler off until libc is called, unless the thread sleeps in libc. */
#define SANITIZER_ALLOWS_RAW_SLEEPS 0
#else
#define SANITIZER_ALLOWS_RAW_SLEEPS 1
#define sanitizer_hand_over(object) ((void)0)
#define sanitizer_take_over(object) ((void)0)
#define sanitizer_forget_lock(lock) ((void)0)
#define sanitizer_lock_for_fork(lock) ((void)0)
#define sanitizer_unlock_after_fork(lock) ((void)0)
#endif

#endif
