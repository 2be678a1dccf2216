/* Checks what a card needs and Soft-RoCE does not: a GUID, a traffic class, and a fit rdma-core. */
#include "doctor/doctor.h"

#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define NO_GUID "0000:0000:0000:0000"
/* From this release of rdma-core on, librdmacm finds a device that has no GUID. */
#define FINDS_ANY_DEVICE 56

/* Reads it from the name of a file such as librdmacm.so.1.3.44.0, or returns 0. */
static long rdma_core_release(void)
{
	char path[PATH_MAX];
	const char *name;
	Dl_info library;

	if (!dladdr(dlsym(RTLD_DEFAULT, "rdma_create_id"), &library) ||
	    !realpath(library.dli_fname, path))
		return 0;
	name = basename(path);
	for (int dots = 0; dots < 4 && name; dots++)
		name = strchr(name + 1, '.');
	return name ? strtol(name + 1, NULL, 10) : 0;
}

bool is_found_by_librdmacm(const char *device)
{
	char guid[WORD_MAX];

	return strcmp(read_line(guid, DEVICES "%s/node_guid", device), NO_GUID) != 0 ||
	       rdma_core_release() >= FINDS_ANY_DEVICE;
}

bool check_guid(const char *device, enum verdict if_unusable)
{
	char guid[WORD_MAX];

	if (is_found_by_librdmacm(device)) {
		find(VERDICT_OK, "guid", "%s has the node GUID %s", device,
		     read_line(guid, DEVICES "%s/node_guid", device));
		return true;
	}
	find(if_unusable, "guid",
	     "%s has no node GUID, so rdma-core before release %d cannot connect through it",
	     device, FINDS_ANY_DEVICE);
	suggest("for a virtual function, on its host; then bind its driver again",
		"sudo ip link set PHYSICAL-NETDEV vf NUMBER node_guid 02:00:00:00:00:00:00:01");
	return false;
}

void check_traffic_class(const struct port *port, const char *number, int64_t setting)
{
	char line[WORD_MAX];
	char card[PATH_MAX];
	long host =
		strtol(read_line(line, "/sys/kernel/config/rdma_cm/%s/ports/%s/default_roce_tos",
				 port->device, number),
		       NULL, 10);
	long class = setting > 0 ? setting : host;
	bool is_doubtful;

	snprintf(card, sizeof(card), DEVICES "%s/device", port->device);
	if (class) {
		find(VERDICT_OK, "class",
		     "lanes through %s have the traffic class %ld (DSCP %ld), by %s", port->device,
		     class, class >> DSCP_SHIFT,
		     setting > 0 ? "the traffic_class setting" : "the host's default_roce_tos");
		return;
	}
	/* A soft device has no card behind it, and loses packets in any class. */
	is_doubtful = setting < 0 && !access(card, F_OK);
	find(is_doubtful ? VERDICT_WARNING : VERDICT_OK, "class",
	     "lanes through %s have the traffic class 0%s", port->device,
	     setting < 0 ? ", unless the program sets IP_TOS on its socket" : "");
	if (is_doubtful)
		suggest("use the DSCP for which your network is lossless; 0 silences this warning",
			"printf '\\n[global]\\ntraffic_class = dscp 26\\n' | sudo tee -a \"${SIDELANE_CONFIG:-/etc/sidelane.conf}\"");
}

void check_rdma_core(void)
{
	long release = rdma_core_release();

	if (release)
		find(VERDICT_OK, "rdma-core", "the RDMA libraries are release %ld", release);
	else
		find(VERDICT_WARNING, "rdma-core",
		     "cannot tell the release of the RDMA libraries from the file name of librdmacm");
	if (ibv_is_fork_initialized() == IBV_FORK_UNNEEDED) {
		find(VERDICT_OK, "fork", "the kernel keeps pinned memory safe across a fork");
		return;
	}
	find(VERDICT_WARNING, "fork",
	     "this kernel does not keep pinned memory safe across a fork, so Sidelane asks libibverbs to keep it from child processes. "
	     "That fails in a program that has already used RDMA itself, which then stays on TCP");
	suggest("in such a program's environment; or use Linux 5.12 or later",
		"export RDMAV_FORK_SAFE=1");
}
