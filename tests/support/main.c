/*
 * Runs the registered tests, each in its own process, and reports them as TAP.
 *
 *   PROGRAM [[-]TEXT...]
 *
 * A test's full name is FILE:NAME, as in behaviour/closing.c:exit_delivers_what_was_written. TEXT
 * selects the tests whose full name contains it, and -TEXT leaves them out. SIDELANE_TEST_JOBS
 * says how many tests run at once.
 */
#include "support/test.h"

#include <stdio.h>
#include <sys/mman.h>
#include <sys/wait.h>

#define TESTS_MAX 1024
#define JOBS_MAX 64
#define TIME_LIMIT_SECONDS 60
#define EXIT_USAGE 2

/* Over RDMA, these tests need the device to themselves. They run last, and one at a time. */
static const char *const needs_the_device[] = {
	/* They remove the device, or add others. */
	"faults/removal_",
	"_added_after_the_first_lane_",
	/* They slow down all of the host's TCP, or take many of its ports. */
	":bytes_that_are_slow_in_tcp",
	":a_port_that_is_chosen_for_us",
	/* They count the packets, retransmits or objects of the whole device. */
	"faults/soak.c",
	":a_run_shares_its_posts_and_its_tail_leaves_with_no_further_call",
	":an_acceptors_first_words_wait_until_the_client_can_receive",
	":each_end_sends_on_one_thread_and_receives_on_another",
	":one_socket_serves_more_peers_than_it_has_handles",
};

static struct test {
	const TTest *check;
	int rounds; /* of a looped test */
	char name[256];
	enum turn {
		NEVER,
		TOGETHER,
		ALONE
	} turn;
} tests[TESTS_MAX];
static size_t test_count;

/* In memory that the worker processes share. */
static struct progress {
	_Atomic int claimed; /* rounds that workers have taken in the current turn */
	_Atomic int reported;
	_Atomic int failed;
} * progress;

void register_test(const TTest *test, int count)
{
	const char *file = test->file;

	if (test_count == TESTS_MAX)
		abort();
	for (const char *folder; (folder = strstr(file, "tests/"));)
		file = folder + strlen("tests/");
	snprintf(tests[test_count].name, sizeof(tests->name), "%s:%s", file, test->name);
	tests[test_count].check = test;
	tests[test_count++].rounds = count;
}

static void restart_under_shim(char **argv)
{
	const char *preload = getenv("LD_PRELOAD");
	char *both;

	if (preload && strstr(preload, SHIM_PATH))
		return;
	/* A sanitizer's runtime may be there already, and must stay. */
	if (preload && asprintf(&both, "%s %s", SHIM_PATH, preload) < 0)
		abort();
	setenv("LD_PRELOAD", preload ? both : SHIM_PATH, 1);
	setenv("SIDELANE_MODE", api.mode, 1);
	setenv("SIDELANE_LANES", api.rdma ? "rdma" : "", 1);
	execv("/proc/self/exe", argv);
	abort();
}

/* Check's own handlers would count as the program's, and change how waits treat signals. */
static void reset_signals(void)
{
	for (int number = 1; number < SIGRTMIN; number++)
		signal(number, SIG_DFL);
}

/* Returns the first of the texts that matches no test, or NULL. */
static const char *find_stale_text(char **texts)
{
	for (; *texts; texts++) {
		size_t i = 0;

		while (i < test_count && !strstr(tests[i].name, *texts + (**texts == '-')))
			i++;
		if (i == test_count)
			return *texts;
	}
	return NULL;
}

static bool is_selected(const struct test *test, char **texts)
{
	const char *only = getenv("CK_RUN_CASE");
	bool restricted = false;
	bool named = false;

	if (only && strcmp(only, test->check->name) != 0)
		return false;
	for (; *texts; texts++) {
		if (**texts != '-') {
			restricted = true;
			named |= strstr(test->name, *texts) != NULL;
		} else if (strstr(test->name, *texts + 1)) {
			return false;
		}
	}
	return named || !restricted;
}

static enum turn turn_of(const struct test *test, char **texts)
{
	if (!is_selected(test, texts))
		return NEVER;
	for (size_t i = 0; api.rdma && i < COUNT(needs_the_device); i++) {
		if (strstr(test->name, needs_the_device[i]))
			return ALONE;
	}
	return TOGETHER;
}

static void report(const struct test *test, int round, TestResult *result, long milliseconds)
{
	bool passed = tr_rtype(result) == CK_PASS;

	progress->reported++;
	progress->failed += !passed;
	printf("%s - %s: %s", passed ? "ok" : "not ok", api.name, test->name);
	if (test->rounds > 1)
		printf("[%d]", round);
	printf(" (%ld ms)", milliseconds);
	if (!passed)
		printf(": %s:%d: %s", tr_lfile(result), tr_lno(result), tr_msg(result));
	putchar('\n');
	fflush(stdout);
}

static void run_round(const struct test *test, int round)
{
	Suite *suite = suite_create(api.name);
	TCase *tcase = tcase_create(test->check->name);
	long start = now_ms();
	TestResult **results;
	SRunner *runner;

	/* The tag lets CK_EXCLUDE_TAGS leave the test out, and then it has no result. */
	tcase_set_tags(tcase, test->check->name);
	tcase_set_timeout(tcase, TIME_LIMIT_SECONDS);
	tcase_add_checked_fixture(tcase, reset_signals, assert_jobs_joined);
	tcase_add_loop_test(tcase, test->check, round, round + 1);
	suite_add_tcase(suite, tcase);
	runner = srunner_create(suite);
	srunner_run_all(runner, CK_SILENT);
	results = srunner_results(runner);
	if (srunner_ntests_run(runner))
		report(test, round, results[0], now_ms() - start);
	free(results);
	srunner_free(runner);
}

/* Every worker walks through the same list of rounds, and runs those that it claims first. */
static void work(enum turn turn)
{
	int claim = progress->claimed++;
	int position = 0;

	for (const struct test *test = tests; test < tests + test_count; test++) {
		for (int round = 0; test->turn == turn && round < test->rounds; round++) {
			if (position++ != claim)
				continue;
			run_round(test, round);
			claim = progress->claimed++;
		}
	}
}

/* One job runs in this process, because with CK_FORK=no a test may rely on keeping its pid. */
static void run_turn(enum turn turn, long jobs)
{
	int status;

	progress->claimed = 0;
	if (jobs == 1) {
		work(turn);
		return;
	}
	while (jobs--) {
		pid_t worker = fork();

		if (worker < 0)
			abort();
		if (!worker) {
			work(turn);
			_exit(EXIT_SUCCESS);
		}
	}
	while (wait(&status) > 0) {
		if (!status)
			continue;
		printf("not ok - %s: a worker ended with status %#x\n", api.name, status);
		fflush(stdout);
		progress->reported++;
		progress->failed++;
	}
}

int main(int argc, char **argv)
{
	const char *jobs_text = getenv("SIDELANE_TEST_JOBS");
	long jobs = jobs_text ? strtol(jobs_text, NULL, 10) : 1;
	const char *stale = find_stale_text(argv + 1);

	(void)argc;
	if (stale) {
		fprintf(stderr, "%s: no test's name matches '%s'\n", argv[0], stale);
		return EXIT_USAGE;
	}
	if (jobs < 1 || jobs > JOBS_MAX) {
		fprintf(stderr, "%s: SIDELANE_TEST_JOBS must be from 1 to %d\n", argv[0], JOBS_MAX);
		return EXIT_USAGE;
	}
	if (api.rdma && !host_text(AF_INET)) {
		puts("1..0 # SKIP needs RDMA: run scripts/test, or set SIDELANE_TEST_ADDR and SIDELANE_TEST_ADDR6");
		return EXIT_SKIP;
	}
	if (api.mode)
		restart_under_shim(argv);
	/* Some tests start this program again, to run one test. */
	unsetenv("SIDELANE_TEST_JOBS");
	progress = mmap(NULL, sizeof(*progress), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS,
			-1, 0);
	if (progress == MAP_FAILED)
		abort();
	for (size_t i = 0; i < test_count; i++)
		tests[i].turn = turn_of(&tests[i], argv + 1);
	run_turn(TOGETHER, jobs);
	run_turn(ALONE, 1);
	printf("1..%d\n", progress->reported);
	return progress->failed ? EXIT_FAILURE : EXIT_SUCCESS;
}
