/* A position in a caller's scatter list. */
#ifndef SIDELANE_CORE_CURSOR_H
#define SIDELANE_CORE_CURSOR_H

#include "core/util.h"

#include <limits.h>
#include <stdbool.h>
#include <string.h>
#include <sys/uio.h>

struct cursor {
	const struct iovec *part;
	size_t offset; /* into *part */
	size_t left;   /* in the whole list */
};

/*
 * Above this, glibc copies with one string instruction. That is no faster on the processor that we
 * measured, and eight times slower under QEMU.
 */
#define COPY_PIECE 2048U

APART __attribute__((unused)) static void copy_in_pieces(char *to, const char *from, size_t size)
{
	for (size_t done = 0, piece; done < size; done += piece) {
		piece = MIN(size - done, COPY_PIECE);
		/* A compiler that knew the bound would use that instruction itself. */
		__asm__("" : "+r"(piece));
		memcpy(to + done, from + done, piece);
	}
}

static inline void copy_bytes(void *to, const void *from, size_t size)
{
	bool is_small = size <= COPY_PIECE;

	__asm__("" : "+r"(size));
	if (is_small)
		memcpy(to, from, size);
	else
		copy_in_pieces(to, from, size);
}

static inline struct cursor cursor_over(struct iovec *part, void *bytes, size_t size)
{
	*part = (struct iovec){ bytes, size };
	return (struct cursor){ .part = part, .left = size };
}

/*
 * Checks what can be checked without a system call: a wild pointer still faults. If the caller will
 * only skip the bytes, their addresses do not matter.
 */
static inline int cursor_init_for(struct cursor *cursor, const struct iovec *parts, size_t count,
				  bool only_skips)
{
	size_t total = 0;

	if (count > IOV_MAX)
		return -EMSGSIZE;
	if (count && !parts)
		return -EFAULT;
	for (size_t i = 0; i < count; i++) {
		if (parts[i].iov_len > SSIZE_MAX - total)
			return -EINVAL;
		if (parts[i].iov_len && !parts[i].iov_base && !only_skips)
			return -EFAULT;
		total += parts[i].iov_len;
	}
	*cursor = (struct cursor){ .part = parts, .left = total };
	return 0;
}

static inline int cursor_init(struct cursor *cursor, const struct iovec *parts, size_t count)
{
	return cursor_init_for(cursor, parts, count, false);
}

/* Steps over the next contiguous run, of at most *size bytes, which must not exceed left. */
static inline char *cursor_next(struct cursor *cursor, size_t *size)
{
	char *run;

	while (cursor->offset == cursor->part->iov_len) {
		cursor->part++;
		cursor->offset = 0;
	}
	run = (char *)cursor->part->iov_base + cursor->offset;
	*size = MIN(*size, cursor->part->iov_len - cursor->offset);
	cursor->offset += *size;
	cursor->left -= *size;
	return run;
}

/* Steps over size bytes of the caller's list, and copies them if to or from is not NULL. */
static inline void cursor_copy(struct cursor *cursor, uint8_t *to, const uint8_t *from, size_t size)
{
	for (size_t done = 0, step; done < size; done += step) {
		char *run;

		step = size - done;
		run = cursor_next(cursor, &step);
		if (to)
			copy_bytes(to + done, run, step);
		else if (from)
			copy_bytes(run, from + done, step);
	}
}

/*
 * A cursor over no more than size of the next bytes. It lists them in parts, which may not fit all.
 */
static inline struct cursor cursor_clip(struct cursor whole, size_t size, struct iovec *parts,
					size_t room)
{
	struct cursor clip = { .part = parts };

	size = MIN(size, whole.left);
	for (size_t i = 0; i < room && clip.left < size; i++) {
		parts[i].iov_len = size - clip.left;
		parts[i].iov_base = cursor_next(&whole, &parts[i].iov_len);
		clip.left += parts[i].iov_len;
	}
	return clip;
}

#define cursor_take(cursor, to, size) cursor_copy(cursor, to, NULL, size)
#define cursor_put(cursor, from, size) cursor_copy(cursor, NULL, from, size)
#define cursor_skip(cursor, size) cursor_copy(cursor, NULL, NULL, size)

#endif
