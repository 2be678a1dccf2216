/* Makes a short, verified transfer with this command's own bench. */
#include "doctor/doctor.h"
#include "settings/subnet.h"

#include <errno.h>
#include <fcntl.h>
#include <jansson.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#define LIMIT_SECONDS 40
#define ROUND_TRIPS "10"
#define SAY_PREFIX "sidelane: "

/* The child ends at the time limit, or with this process. */
static pid_t start(const char *const *arguments, int out, int errors)
{
	pid_t parent = getpid();
	pid_t child = fork();

	if (child)
		return child;
	prctl(PR_SET_PDEATHSIG, SIGKILL);
	signal(SIGALRM, SIG_DFL);
	alarm(LIMIT_SECONDS);
	if (getppid() == parent && dup2(out, STDOUT_FILENO) >= 0 &&
	    dup2(errors, STDERR_FILENO) >= 0)
		execv("/proc/self/exe", (char *const *)arguments);
	_exit(EXIT_FAILURE);
}

static long free_port(const char *host)
{
	union addr address = parse_address(host);
	socklen_t size = sizeof(address);
	int fd = socket(address.sa.sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
	long port = 0;

	if (fd < 0)
		return 0;
	if (!bind(fd, &address.sa, addr_size(&address)) && !getsockname(fd, &address.sa, &size))
		port = ntohs(addr_port(&address));
	close(fd);
	return port;
}

/* Returns once it listens or has ended. *pipe_end must stay open for as long as it runs. */
static pid_t start_server(const char *host, const char *port, int errors, int *pipe_end)
{
	const char *const arguments[] = { "sidelane", "bench",	"--server", "--once", "--bind",
					  host,	      "--port", port,	    NULL };
	pid_t server;
	int ends[2];
	char first;

	if (pipe2(ends, O_CLOEXEC))
		return -1;
	server = start(arguments, ends[1], errors);
	close(ends[1]);
	*pipe_end = ends[0];
	while (read(ends[0], &first, 1) < 0 && errno == EINTR)
		continue;
	return server;
}

/* Our own last line, as a library may have printed before it. */
static void read_error(struct trial *trial, int errors)
{
	char text[4096] = "";
	const char *line = NULL;

	if (pread(errors, text, sizeof(text) - 1, 0) <= 0)
		return;
	for (const char *at = text; (at = strstr(at, SAY_PREFIX));)
		line = at += strlen(SAY_PREFIX);
	if (line)
		snprintf(trial->error, sizeof(trial->error), "%.*s", (int)strcspn(line, "\n"),
			 line);
}

static void read_results(struct trial *trial, int out, const char *over)
{
	json_t *results = lseek(out, 0, SEEK_SET) ? NULL : json_loadfd(out, 0, NULL);
	const char *carrier = json_string_value(json_object_get(results, "carrier"));
	const char *reason = json_string_value(json_object_get(results, "reason"));

	trial->carried &= carrier && !strcmp(carrier, over);
	snprintf(trial->reason, sizeof(trial->reason), "%s", reason ? reason : "");
	trial->round_trip_us =
		json_number_value(json_object_get(json_object_get(results, "latency_us"), "p50"));
	json_decref(results);
}

struct trial try_transfer(const char *host, long port, const char *over, const char *size)
{
	struct trial trial = { .error = "it did not end in time" };
	const char *mode = getenv("SIDELANE_MODE");
	/* Direct mode has rsockets in place of lanes. */
	const char *transport =
		!strcmp(over, "rdma") && mode && !strcmp(mode, "direct") ? "rsocket" : over;
	char number[sizeof("65535")];
	const char *const arguments[] = { "sidelane", "bench",	   "--client", host,	 "--port",
					  number,     "--over",	   transport,  "--size", size,
					  "--count",  ROUND_TRIPS, "--verify", "--json", NULL };
	int out = memfd_create("results", MFD_CLOEXEC);
	int errors = memfd_create("errors", MFD_CLOEXEC);
	int pipe_end = -1;
	pid_t server = -1;
	pid_t client;
	int status;

	signal(SIGCHLD, SIG_DFL);
	snprintf(number, sizeof(number), "%u", (uint16_t)(port ? port : free_port(host)));
	if (!port)
		server = start_server(host, number, errors, &pipe_end);
	client = start(arguments, out, errors);
	trial.carried = client > 0 && waitpid(client, &status, 0) == client && !status;
	if (server > 0) {
		kill(server, SIGKILL);
		waitpid(server, NULL, 0);
	}
	read_error(&trial, errors);
	read_results(&trial, out, over);
	close(pipe_end);
	close(errors);
	close(out);
	return trial;
}
