/* sidelane doctor: its flags, and the order of its checks. */
#include "doctor/doctor.h"

#include "bench/options.h"
#include "commands.h"
#include "config/setting_flags.h"
#include "run/program.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void doctor_help(void)
{
	puts("Usage: sidelane doctor [OPTION...] [HOST]\n\n"
	     "Checks whether connections on this host can move to a lane: shared memory within the\n"
	     "host, or RDMA between hosts. It sends test data over each lane that the settings allow,\n"
	     "and prints the command that fixes each problem. It changes nothing. With HOST, it tests\n"
	     "the path to a 'sidelane bench --server' there. Run it as the program's user.\n\n"
	     "  -p, --port PORT      the port of the server on HOST (default 7470)\n"
	     "      --program NAME   apply the config file's rules for this program\n"
	     "  -J, --json           print one JSON object\n\n"
	     "It also takes the flags of sidelane run:");
	print_setting_flags();
	puts("\nExamples:\n"
	     "  sidelane doctor\n"
	     "  sidelane doctor --lanes rdma    # fail unless RDMA works\n"
	     "  sudo -u postgres sidelane doctor HOST\n\n"
	     "The status is 0 if there is no problem, 1 if there is one, and 2 for bad usage. Having no\n"
	     "RDMA device is a problem only with another HOST, lanes = rdma or mode = direct.");
}

static void find_bad_setting(const char *text, void *unused)
{
	(void)unused;
	find(VERDICT_PROBLEM, "settings", "%s", text);
	suggest("checks the settings again, once you have corrected this", "sidelane config");
}

static void find_refused_rule(const char *text, void *unused)
{
	(void)unused;
	find(VERDICT_WARNING, "settings", "%s", text);
}

static struct settings settings;

static int lanes_by(const struct value values[RULE_SETTINGS])
{
	return values[SETTING_MODE].number == SET_DIRECT ? SET_RDMA
							 : (int)values[SETTING_LANES].number;
}

/* The trials are another program, which must not make the service's log as another user. */
static bool hand_settings_on(const struct settings_request *request)
{
	struct settings_request all = *request;

	for (enum setting setting = 0; setting < SETTINGS; setting++)
		all.flags[setting] = setting == SETTING_LOG ? request->flags[setting] : "";
	return export_flags(&settings, &all) &&
	       (all.flags[SETTING_LOG] || !setenv(setting_table[SETTING_LOG].variable, "off", 1));
}

/* Returns the lanes that they allow for any connection, or -1 if the shim would refuse them. */
static int check_settings(struct settings_request *request)
{
	int lanes;

	if (settings_load(&settings, request) || !hand_settings_on(request))
		return -1;
	lanes = lanes_by(settings.values);
	for (size_t i = 0; i < settings.rule_count && !request->flags[SETTING_LANES]; i++)
		lanes |= (int)settings.rules[i].values[SETTING_LANES].number;
	find(lanes ? VERDICT_OK : VERDICT_WARNING, "settings",
	     "the settings are valid (config file: %s)%s", settings.file ? settings.file : "none",
	     lanes ? "" : ", but lanes = none keeps every connection on TCP");
	if (!lanes)
		suggest("shows where lanes is set", "sidelane config");
	if (unwritable_log(&settings))
		find(VERDICT_WARNING, "settings", "this user cannot write the log file %s",
		     unwritable_log(&settings));
	return lanes;
}

static bool is_direct(void)
{
	return settings.values[SETTING_MODE].number == SET_DIRECT;
}

/* Leaves in ports those on which this user could have a lane. */
static void check_rdma(struct ports *ports)
{
	bool usable = check_modules();

	usable = check_devices(ports, settings.values[SETTING_TRAFFIC_CLASS].number, is_direct()) &&
		 usable && check_permissions();
	/* libibverbs prints a warning of its own at a very low limit. */
	usable = check_lock_limit() && usable && check_providers();
	if (!usable)
		ports->count = 0;
}

/* Whether the settings leave some connection no lane but RDMA. The default merely allows RDMA. */
static bool is_rdma_demanded(void)
{
	bool demanded = lanes_by(settings.values) == SET_RDMA;

	for (size_t i = 0; i < settings.rule_count; i++)
		demanded |= settings.rules[i].values[SETTING_LANES].number == SET_RDMA;
	return demanded;
}

static void check_this_host(int lanes)
{
	struct ports ports = { .count = 0 };
	bool allows_rdma = lanes < 0 || (lanes & SET_RDMA);
	bool needs_rdma = allows_rdma && (has_rdma_device() || is_rdma_demanded());

	if (needs_rdma)
		check_rdma(&ports);
	else if (allows_rdma)
		report_no_device(VERDICT_OK);
	/* A rule for others must not hide a lane from the trials, which stay on this host. */
	if (lanes & ~lanes_by(settings.values))
		setenv(CONFIG_VARIABLE, "/dev/null", 1);
	if (lanes > 0 && (lanes & SET_SHM) && check_local_lane("shm", NULL) && !ports.count)
		findings_conclude("Shared memory works, for connections within this host. "
				  "Connections to other hosts stay on TCP.");
	for (size_t i = 0; lanes > 0 && i < ports.count; i++)
		check_local_lane("rdma", &ports.each[i]);
	if (needs_rdma && !ports.count && !findings_problems())
		find(VERDICT_PROBLEM, "rdma",
		     "no RDMA device has a port that these settings can use");
}

static int lanes_at(const union addr *peer, uint16_t port)
{
	struct value values[RULE_SETTINGS];

	memcpy(values, settings.values, sizeof(values));
	settings_apply_rules(&settings, peer, port, values);
	return lanes_by(values);
}

/* At any port, since the program's will not be the trial's. Rules differ only at a range's edges.
 */
static int lanes_to(const union addr *peer)
{
	int lanes = 0;

	for (size_t rule = 0; rule < settings.rule_count; rule++) {
		for (size_t i = 0; i < settings.rules[rule].clause_count; i++) {
			struct port_range ports = settings.rules[rule].clauses[i].ports;

			lanes |= lanes_at(peer, ports.first) |
				 lanes_at(peer, (uint16_t)(ports.last + 1));
		}
	}
	settings_apply_rules(&settings, peer, 0, settings.values);
	if (lanes & ~lanes_by(settings.values))
		setenv(CONFIG_VARIABLE, "/dev/null", 1);
	return lanes | lanes_by(settings.values);
}

static void check_path(const char *host, long port, int lanes)
{
	struct ports ports = { .count = 0 };
	char address[INET6_ADDRSTRLEN];
	const char *over = lanes < 0 ? NULL : check_reach(host, port, address);
	union addr peer;

	if (!over)
		return;
	peer = parse_address(address);
	lanes = lanes_to(&peer);
	if (!(lanes & SET_SHM))
		over = "rdma";
	if (!strcmp(over, "rdma") && !(lanes & SET_RDMA)) {
		find(VERDICT_PROBLEM, "settings", "the settings allow no lane that can reach %s",
		     address);
		suggest("shows where lanes is set", "sidelane config");
		return;
	}
	if (!strcmp(over, "rdma"))
		check_rdma(&ports);
	if (ports.count || !findings_problems())
		check_remote_lane(address, port, over, &ports);
}

int doctor_main(int argc, char **argv)
{
	static const struct option flags[] = {
		{ "port", required_argument, NULL, 'p' },
		{ "program", required_argument, NULL, FIRST_OWN_FLAG },
		{ "json", no_argument, NULL, 'J' },
		{ "help", no_argument, NULL, 'h' },
		{ 0 },
	};
	struct settings_request request = { .complain = find_bad_setting,
					    .on_refusal = find_refused_rule };
	long port = BENCH_PORT;
	bool json = false;
	int lanes;
	int flag;

	while ((flag = next_own_flag(argc, argv, ":p:Jh", flags, &request)) != FLAG_END) {
		if (flag == 'h') {
			doctor_help();
			return EXIT_SUCCESS;
		}
		if (flag == FLAG_BAD ||
		    (flag == 'p' && !read_whole_number("--port", optarg, 1, UINT16_MAX, &port)))
			return EXIT_USAGE;
		if (flag == FIRST_OWN_FLAG)
			program_names(optarg, request.program);
		json |= flag == 'J';
	}
	if (argc - optind > 2) {
		say("doctor takes one host; try 'sidelane doctor --help'");
		return EXIT_USAGE;
	}
	findings_begin(json);
	lanes = check_settings(&request);
	check_shim();
	if (argv[optind + 1])
		check_path(argv[optind + 1], port, lanes);
	else
		check_this_host(lanes);
	return findings_end();
}
