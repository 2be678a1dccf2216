/* Fuzzes the config file: whatever it accepts has values that can be written and read again. */
#include "fuzz.h"
#include "settings/internal.h"

#include <stdlib.h>
#include <sys/mman.h>

static void check_value(enum setting setting, int64_t number, const char *path)
{
	static char text[2 * PATH_MAX];
	const char *path_again = "";
	int64_t again;

	setting_table[setting].format(text, sizeof(text), number, path);
	require(setting_table[setting].parse(text, &again, &path_again));
	require(again == number && !strcmp(path_again, path));
}

static void check_complaint(const char *text, void *unused)
{
	(void)unused;
	require(!strncmp(text, "/fuzz:", strlen("/fuzz:")));
}

static void check_line(const struct rule_line *line, void *unused)
{
	(void)unused;
	check_value(line->setting, line->number, line->path);
}

void run(struct input *input)
{
	static struct settings settings;
	struct settings_request request = { .program = { "postgres" },
					    .complain = check_complaint,
					    .on_refusal = check_complaint,
					    .on_rule = check_line };
	struct loader loader = { &settings, &request, .source = FROM_FILE };
	union addr peer = addr_any(AF_INET, 0);
	size_t size = input->size;
	char *bytes = malloc(3 * size + 1);

	settings = (struct settings){ .file = "/fuzz" };
	take_bytes(input, bytes, size);
	file_parse(&loader, bytes, size);
	free(bytes);
	settings_apply_rules(&settings, &peer, 5432, settings.values);
	for (enum setting setting = 0; setting < SETTINGS; setting++)
		if (settings.values[setting].source)
			check_value(setting, settings.values[setting].number,
				    settings_path(&settings, setting));
	if (settings.rules)
		munmap(settings.rules, settings_rules_size(size));
}

void make_seeds(void)
{
	static const char *const seeds[] = {
		"\xef\xbb\xbfmode = eager # x\r\nidle: '5 m'\n[global]\nlog=info:a\nbusy-bytes = 64 KiB\n",
		"[program postgres, \"a b\" subnet 0.0.0.0/8 ::1 port=5432-5433]\nlanes = shm, rdma\n",
		"[program \"p*; a or b\" not {c,/d/} !e subnet 192.0.2.0 255.255.255.0 # x]\nidle = 1h\n",
		"\xff\xfek\1e\1y\1",
	};

	for (size_t i = 0; i < ARRAY_SIZE(seeds); i++) {
		put_bytes(seeds[i], strlen(seeds[i]));
		end_seed();
	}
}
