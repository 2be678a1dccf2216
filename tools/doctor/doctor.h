/* The parts of sidelane doctor. */
#ifndef SIDELANE_TOOLS_DOCTOR_H
#define SIDELANE_TOOLS_DOCTOR_H

#include "core/addr.h"
#include "say.h"

#include <net/if.h>

#define DEVICES "/sys/class/infiniband/"
#define WORD_MAX 64
#define PORTS_MAX 32
#define DEVICE_NAME_MAX 64
#define QUOTED_MAX 300

enum verdict {
	VERDICT_OK,
	VERDICT_WARNING,
	VERDICT_PROBLEM,
};

/* An RDMA port that is up and has an IP address. */
struct port {
	char device[DEVICE_NAME_MAX];
	char netdev[IF_NAMESIZE];
	char address[INET6_ADDRSTRLEN];
	long mtu; /* the netdev's */
};

struct ports {
	struct port each[PORTS_MAX];
	size_t count;
};

/* findings.c */

void findings_begin(bool as_json);
PRINTF_LIKE(3) void find(enum verdict verdict, const char *check, const char *format, ...);
/* Adds a command to the last finding. note, unless NULL, says when it applies or what it does. */
PRINTF_LIKE(2) void suggest(const char *note, const char *format, ...);
unsigned int findings_problems(void);
/* Sets a sentence to follow the totals in the text form. It must last until findings_end. */
void findings_conclude(const char *sentence);
/* Returns the exit status. */
int findings_end(void);
/* As one word for the shell. */
const char *quote(char to[QUOTED_MAX], const char *word);

/* host.c */

void check_shim(void);
/* Each returns whether this user could have an RDMA lane, for all that it has seen. */
bool check_modules(void);
bool check_permissions(void);
bool check_lock_limit(void);

/* devices.c */

/* The file's first line, or "". */
PRINTF_LIKE(2) const char *read_line(char line[WORD_MAX], const char *format, ...);
bool has_rdma_device(void);
/* Says what RDMA would need. */
void report_no_device(enum verdict verdict);
/* False if there is none. traffic_class is the setting's number. */
bool check_devices(struct ports *ports, int64_t traffic_class, bool is_direct);
bool check_providers(void);
/* Leaves name alone if no interface has that address. */
void netdev_with(const union addr *address, char name[IF_NAMESIZE]);

/* fabric.c */

bool is_found_by_librdmacm(const char *device);
/* Reports on the GUID, and returns whether librdmacm can find the device. */
bool check_guid(const char *device, enum verdict if_unusable);
/* number is the port's, on its device. */
void check_traffic_class(const struct port *port, const char *number, int64_t setting);
void check_rdma_core(void);

/* trial.c */

struct trial {
	bool carried; /* every byte, and rightly, by the transport asked for */
	char reason[32];
	char error[240];
	double round_trip_us;
};

/* Against a server at host, or with port 0 against one of its own that is bound there. */
struct trial try_transfer(const char *host, long port, const char *over, const char *size);

/* paths.c */

union addr parse_address(const char *text);
/* Returns whether the lane carried the transfer. */
bool check_local_lane(const char *over, const struct port *port);
/* Returns the lane that would carry a connection there, or NULL if TCP does not reach it. */
const char *check_reach(const char *host, long port, char address[INET6_ADDRSTRLEN]);
void check_remote_lane(const char *address, long port, const char *over, const struct ports *ports);

#endif
