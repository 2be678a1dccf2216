/* Reads what this process holds from /proc, malloc and iproute2's rdma. */
#include "faults/usage.h"

#include <malloc.h>
#include <stdio.h>
#include <sys/prctl.h>

/* Stacks, malloc's arenas and our pools reach their peaks by chance, and are kept. */
#define SLACK_BELLS 4
#define SLACK_MAPPINGS 8
#define SLACK_HEAP_KIB 32
#define SLACK_RESIDENT_KIB 512

static long status_field(const char *name)
{
	FILE *status = fopen("/proc/self/status", "re");
	char line[256];
	long value = -1;

	while (fgets(line, sizeof(line), status))
		if (!strncmp(line, name, strlen(name)))
			value = strtol(line + strlen(name), NULL, 10);
	fclose(status);
	ck_assert_int_ge(value, 0);
	return value;
}

static long count_mappings(void)
{
	FILE *maps = fopen("/proc/self/maps", "re");
	long count = 0;

	for (int byte; (byte = getc(maps)) != EOF;)
		count += byte == '\n';
	fclose(maps);
	return count;
}

/* Each line is like "0: rxe0: pd 1 cq 1 qp 1 cm_id 0 mr 0 ctx 0". */
static long count_rdma_objects(void)
{
	FILE *listing = popen("rdma resource show", "re"); /* NOLINT(cert-env33-c) */
	char word[64];
	long total = 0;

	while (fscanf(listing, "%63s", word) == 1)
		total += strchr(word, ':') ? 0 : strtol(word, NULL, 10);
	assert_ok(pclose(listing));
	ck_assert_int_gt(total, 0);
	return total;
}

struct usage usage_now(void)
{
	struct mallinfo2 heap = mallinfo2();

	/* In time, the kernel would back the tests' own large arrays with a huge page. */
	assert_ok(prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0));
	return (struct usage){
		.fds = count_fds("") - count_fds("eventfd"),
		.bells = count_fds("eventfd"),
		.threads = status_field("Threads:"),
		.mappings = count_mappings(),
		.heap_kib = (long)(heap.uordblks + heap.hblkhd) / 1024,
		.resident_kib = status_field("RssAnon:") + status_field("RssShmem:"),
		.pinned_kib = status_field("VmPin:"),
		.rdma_objects = api.rdma ? count_rdma_objects() : 0,
	};
}

static bool memory_has_grown(struct usage before, struct usage after)
{
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
	/* Their own records grow with all that is done. */
	return after.pinned_kib > before.pinned_kib;
#else
	return after.pinned_kib > before.pinned_kib ||
	       after.mappings > before.mappings + SLACK_MAPPINGS ||
	       after.heap_kib > before.heap_kib + SLACK_HEAP_KIB ||
	       after.resident_kib > before.resident_kib + SLACK_RESIDENT_KIB;
#endif
}

static bool has_grown(struct usage before, struct usage after)
{
	return after.fds > before.fds || after.bells > before.bells + SLACK_BELLS ||
	       after.threads > before.threads || after.rdma_objects > before.rdma_objects ||
	       memory_has_grown(before, after);
}

static void show(const char *who, const char *when, struct usage usage)
{
	printf("# %s %s: %ld fds, %ld bells, %ld threads, %ld mappings, %ld KiB of heap, %ld KiB resident, "
	       "%ld KiB pinned, %ld RDMA objects\n",
	       who, when, usage.fds, usage.bells, usage.threads, usage.mappings, usage.heap_kib,
	       usage.resident_kib, usage.pinned_kib, usage.rdma_objects);
	fflush(stdout);
}

void assert_no_growth(const char *who, struct usage before)
{
	long until = now_ms() + PATIENCE_MS;
	struct usage after;

	while (has_grown(before, after = usage_now()) && now_ms() < until)
		usleep(100000);
	show(who, "before", before);
	show(who, "after", after);
	ck_assert_msg(!has_grown(before, after), "the %s has grown", who);
}
