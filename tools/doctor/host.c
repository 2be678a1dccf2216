/* Checks what is not a device's own: the shim, the modules, permissions and the lock limit. */
#include "core/util.h"
#include "doctor/doctor.h"
#include "shim_path.h"

#include <glob.h>
#include <linux/capability.h>
#include <pwd.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

/* What a new lane pins for its rings, and with the queues that mlx5 pins too. */
#define LANE_LOCKED KIB(8)
#define LANE_LOCKED_ON_CARD KIB(36)
#define LOCKED_FAR_TOO_LOW MIB(1)
#define LOCKED_USUAL MIB(8)

void check_shim(void)
{
	char path[PATH_MAX];
	int error = shim_find(path);

	if (!error) {
		find(VERDICT_OK, "shim", "the library to preload is %s", path);
		return;
	}
	find(VERDICT_PROBLEM, "shim", "the library to preload cannot be loaded: %s",
	     shim_error(error));
	suggest("in the build directory; or install the package again", "sudo make install");
}

/* By what they make, since they may be built in. */
bool check_modules(void)
{
	static const char *const modules[][2] = {
		{ "ib_uverbs", "/sys/class/infiniband_verbs" },
		{ "rdma_ucm", "/sys/class/misc/rdma_cm" },
	};
	char missing[32] = "";

	for (size_t i = 0; i < ARRAY_SIZE(modules); i++)
		if (access(modules[i][1], F_OK))
			snprintf(missing + strlen(missing), sizeof(missing) - strlen(missing),
				 " %s", modules[i][0]);
	if (!*missing) {
		find(VERDICT_OK, "modules", "the kernel modules ib_uverbs and rdma_ucm are loaded");
		return true;
	}
	find(VERDICT_PROBLEM, "modules", "RDMA needs kernel modules that are not loaded:%s",
	     missing);
	suggest(NULL, "sudo modprobe -a%s", missing);
	return false;
}

/* 0 if it can be used. */
static int check_node(const char *name, int worst)
{
	char path[PATH_MAX];
	int error;

	snprintf(path, sizeof(path), "/dev/infiniband/%s", name);
	error = access(path, R_OK | W_OK) ? errno : 0;
	if (error && !worst)
		find(VERDICT_PROBLEM, "permissions",
		     error == ENOENT ? "%s is missing"
				     : "this user has no permission to read and write %s",
		     path);
	return worst ? worst : error;
}

bool check_permissions(void)
{
	int error = check_node("rdma_cm", 0);
	glob_t found = { 0 };

	glob("/sys/class/infiniband_verbs/uverbs*", 0, NULL, &found);
	for (size_t i = 0; i < found.gl_pathc; i++)
		error = check_node(basename(found.gl_pathv[i]), error);
	globfree(&found);
	if (!error)
		find(VERDICT_OK, "permissions", "this user may use /dev/infiniband");
	else if (error == ENOENT)
		suggest("on a host; a container needs /dev/infiniband passed in",
			"sudo udevadm trigger --action=add");
	else
		suggest("until the next boot",
			"sudo chmod 666 /dev/infiniband/rdma_cm /dev/infiniband/uverbs*");
	if (error && error != ENOENT)
		suggest("that package's udev rules set the permissions at every boot",
			"sudo apt install rdma-core");
	return !error;
}

static bool may_lock_freely(void)
{
	struct __user_cap_header_struct header = { .version = _LINUX_CAPABILITY_VERSION_3 };
	struct __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3] = { 0 };

	return !syscall(SYS_capget, &header, sets) && (sets[0].effective & 1U << CAP_IPC_LOCK);
}

static void suggest_more_locked_memory(void)
{
	const struct passwd *user = getuid() ? getpwuid(getuid()) : NULL;
	char quoted[QUOTED_MAX];

	suggest("for this shell, as ulimit -l would", "sudo prlimit --pid $$ --memlock=unlimited");
	suggest("from the next login",
		"echo %s - memlock unlimited | sudo tee /etc/security/limits.d/sidelane.conf",
		quote(quoted, user ? user->pw_name : "*"));
	suggest("add LimitMEMLOCK=infinity under [Service]", "sudo systemctl edit SERVICE");
}

bool check_lock_limit(void)
{
	struct rlimit limit = { 0, 0 };
	bool binds = !may_lock_freely();
	enum verdict verdict;

	getrlimit(RLIMIT_MEMLOCK, &limit);
	if (limit.rlim_cur == RLIM_INFINITY) {
		find(VERDICT_OK, "lock-limit", "locked memory is unlimited");
		return true;
	}
	verdict = limit.rlim_cur >= LOCKED_USUAL ? VERDICT_OK : VERDICT_WARNING;
	if (binds && limit.rlim_cur < LOCKED_FAR_TOO_LOW)
		verdict = VERDICT_PROBLEM;
	find(verdict, "lock-limit",
	     "the limit on locked memory (ulimit -l) is %s%llu KiB: each process%s can have about %llu RDMA lanes on a card, or %llu on Soft-RoCE",
	     verdict ? "low, at " : "", (unsigned long long)limit.rlim_cur / 1024,
	     binds ? "" : " that is not root's",
	     (unsigned long long)limit.rlim_cur / LANE_LOCKED_ON_CARD,
	     (unsigned long long)limit.rlim_cur / LANE_LOCKED);
	if (verdict)
		suggest_more_locked_memory();
	return verdict != VERDICT_PROBLEM;
}
