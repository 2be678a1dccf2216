/* Puts the settings into effect, once. */
#include "settings/settings.h"
#include "core/service.h"

#include "core/board.h"
#include "core/budget.h"
#include "core/log.h"
#include "core/os.h"
#include "lane/flow.h"
#include "peer/directory.h"
#include "peer/key.h"
#include "rdma/rdma.h"
#include "shim.h"
#include "wait/calls.h"

#include <stdlib.h>

_Atomic enum mode current_mode;

static struct settings settings;

static struct lane_terms terms_of(const struct value values[RULE_SETTINGS])
{
	const struct value *lanes = &values[SETTING_LANES];

	return (struct lane_terms){ .idle_span = values[SETTING_IDLE].number,
				    .busy_bytes = (uint32_t)values[SETTING_BUSY_BYTES].number,
				    .traffic_class = (int16_t)values[SETTING_TRAFFIC_CLASS].number,
				    .eager = values[SETTING_MODE].number == SET_EAGER,
				    .bypasses_ipsec = values[SETTING_BYPASS_IPSEC].number,
				    .shm = lanes->number & SET_SHM,
				    .rdma = lanes->number & SET_RDMA,
				    .by_rule = lanes->source == FROM_PROGRAM_RULE ||
					       lanes->source == FROM_CONNECTION_RULE };
}

static struct lane_terms terms_by_rules(const union addr *peer, in_port_t port)
{
	struct value values[RULE_SETTINGS];

	memcpy(values, settings.values, sizeof(values));
	settings_apply_rules(&settings, peer, ntohs(port), values);
	return terms_of(values);
}

static void warn_once(const char *text, void *context)
{
	bool *warned = context;

	if (*warned)
		return;
	*warned = true;
	if (!secure_getenv(REPORTED_VARIABLE))
		log_complaint("%s; staying on TCP", text);
	locator_note_fault(text);
}

static void tell_of_refusal(const char *text, void *unused)
{
	(void)unused;
	if (!secure_getenv(REPORTED_VARIABLE))
		log_complaint("%s", text);
}

static void give_up_lanes(void)
{
	process_restrict(REASON_NO_THREAD);
}

static enum mode take_effect(void)
{
	bool direct = settings.values[SETTING_MODE].number == SET_DIRECT;

	log_level = (enum log_level)settings.values[SETTING_LOG].number;
	if (log_level)
		memcpy(log_path, settings_path(&settings, SETTING_LOG), sizeof(log_path));
	directory_path = settings_path(&settings, SETTING_DIRECTORY);
	if (settings.key_size)
		key_set(settings.key, settings.key_size);
	if (!settings.values[SETTING_COUNTERS].number)
		board_forgo(BOARD_UNWANTED);
	budget_set_memory((size_t)settings.values[SETTING_MEMORY].number);
	if (direct)
		call_take_tuning();
	if (settings.values[SETTING_SPIN].source != FROM_DEFAULT)
		spin_setting = settings.values[SETTING_SPIN].number;
	self_has_lanes = !direct;
	if (direct) {
		rdma_usual_traffic_class = (int)settings.values[SETTING_TRAFFIC_CLASS].number;
	} else {
		service_stop_for_good = give_up_lanes;
		service_follow_switch = process_follow_switch;
		totals_inherit();
	}
	locator_note_settings(&settings);
	lane_usual_terms = terms_of(settings.values);
	if (settings.rule_count)
		lane_terms_by_rules = terms_by_rules;
	return direct ? MODE_DIRECT : MODE_LANES;
}

/* Early, because some programs clear their environment, or give up the right to read the key. */
COLD __attribute__((constructor)) void settings_read(void)
{
	static atomic_flag begun = ATOMIC_FLAG_INIT;
	int saved_errno = errno;
	bool warned = false;
	const struct settings_request request = { .complain = warn_once,
						  .on_refusal = tell_of_refusal,
						  .on_rule = locator_note_rule,
						  .context = &warned };
	enum mode mode;

	if (atomic_flag_test_and_set(&begun))
		return;
	if (!host_suits_us()) {
		current_mode = MODE_KERNEL;
		return;
	}
	mode = settings_load(&settings, &request) ? MODE_KERNEL : take_effect();
	if (settings.values[SETTING_KEY_FILE].source != FROM_DEFAULT)
		explicit_bzero(settings.key, sizeof(settings.key));
	if (mode == MODE_KERNEL)
		board_forgo(BOARD_BAD_SETTINGS);
	/* The core's sleeps must not come back through our own wrappers. */
	os_ppoll = &REAL(ppoll);
	os_epoll_pwait = &REAL(epoll_pwait);
	os_recv = &REAL(recv);
	os_set_cancel_type = &REAL(pthread_setcanceltype);
	guard_sees_handlers = mode != MODE_KERNEL;
	guard_cancels &= ~(unsigned int)CANCELS_UNSEEN;
	current_mode = mode;
	errno = saved_errno;
}
