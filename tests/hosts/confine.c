/*
 * Runs a program under a seccomp filter, as a service manager or a container's runtime does.
 *
 *   confine kill|refuse NUMBER,... PROGRAM [ARGUMENT...]
 *
 * Those system calls kill the process, or fail with EPERM. The rest are allowed. The program
 * gets CONFINED_PRELOAD as its LD_PRELOAD.
 */
#include <err.h>
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

#define RULES_MAX 1024

int main(int argc, char **argv)
{
	static struct sock_filter rules[RULES_MAX] = { BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0) };
	struct sock_fprog filter = { 1, rules };
	const char *preload = getenv("CONFINED_PRELOAD");
	unsigned int action;

	if (argc < 4)
		errx(2, "usage: confine kill|refuse NUMBER,... PROGRAM [ARGUMENT...]");
	action = strcmp(argv[1], "kill") ? SECCOMP_RET_ERRNO | EPERM : SECCOMP_RET_KILL_PROCESS;
	for (char *word; filter.len < RULES_MAX - 3 && (word = strsep(&argv[2], ","));) {
		rules[filter.len++] = (struct sock_filter)BPF_JUMP(BPF_JMP | BPF_JEQ,
								   strtoul(word, NULL, 10), 0, 1);
		rules[filter.len++] = (struct sock_filter)BPF_STMT(BPF_RET, action);
	}
	rules[filter.len++] = (struct sock_filter)BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW);
	if (preload)
		setenv("LD_PRELOAD", preload, 1);
	if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) ||
	    prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter))
		err(1, "prctl");
	execv(argv[3], argv + 3);
	err(1, "%s", argv[3]);
}
