#!/bin/bash
# Tests sidelane off and on: on loopback, or with the argument `rdma` in the lab.
# shellcheck disable=SC2034 # connect_pair takes its arrays by name.
set -uo pipefail
# shellcheck source=tests/support/tap.sh
. "$(dirname "$0")/../support/tap.sh"
# shellcheck source=tests/support/command.sh
. "$top/tests/support/command.sh"
# shellcheck source=tests/support/echoes.sh
. "$top/tests/support/echoes.sh"

readonly connections=4 ours="*-$$"
carrier=shm misses=3

# switches STATUS FILTER ARGUMENT...: the jq filter holds of the processes in the report.
switches() {
	try "$sidelane" "${@:3}" --json
	((status == $1)) && jq -e ".processes | $2" out >/dev/null
}

# sum PID FIELD
sum() {
	"$sidelane" stat --json --pid "$1" | jq "[.connections[].$2] | add"
}

# grows PID FIELD: by a megabyte.
grows() {
	shows "$1" "map(.$2) | add > $(sum "$1" "$2") + 1000000"
}

start_flood() {
	start_client flood $connections
	all_on "$client" $connections $carrier
}

ends_with_all_bytes() {
	kill -TERM "$client" && wait "$client" && grep -qE '^checked [0-9]{7,} bytes$' held.out
}

# stays_on_tcp PID: it is there as soon as the command has answered, and the load goes on there.
stays_on_tcp() {
	local before

	shows_now "$1" "length == $connections and all(.carrier == \"tcp\")" || return
	before=$(sum "$1" lane_sent)
	grows "$1" tcp_sent && all_on "$1" $connections tcp off && (($(sum "$1" lane_sent) == before))
}

# cycles END FLAG...: END names the variable with a process that the flags switch.
cycles() {
	start_echoes "${wrapped[@]}" && start_flood || return
	for _ in 1 2 3; do
		grows "$client" lane_received &&
			switches 0 "all(.result == \"changed\") and any(.pid == ${!1} and .lanes == $connections)" \
				off --timeout 60 "${@:2}" && stays_on_tcp "${!1}" &&
			switches 0 'all(.result == "changed")' on --timeout 60 "${@:2}" &&
			all_on "$client" $connections $carrier || return
	done
	ends_with_all_bytes
}

# Each order meets lanes that are still moving or returning.
flickers() {
	start_echoes "${wrapped[@]}" && start_flood || return
	for _ in {1..30}; do
		try "$sidelane" off --timeout 0 --program "$ours"
		try "$sidelane" on --timeout 0 --program "$server_name"
		try "$sidelane" on --timeout 0 --program "$client_name"
	done
	all_on "$client" $connections $carrier && grows "$client" lane_received && ends_with_all_bytes
}

later_workers_stay_off() {
	start_echoes "${wrapped[@]}" && switches 0 'length == 1' off --pid "$master" && reload || return
	start_client flood $connections
	all_on "$worker" $connections tcp off && stays_on_tcp "$worker" && (($(sum "$worker" moves) == 0)) &&
		switches 0 'length == 2' on --program "$server_name" && all_on "$client" $connections $carrier &&
		ends_with_all_bytes
}

has_missed() {
	try "$sidelane" stat --json --pid "$1"
	jq -e ".totals | map(select(.reason | IN(\"no-peer\", \"peer\")).times) | add >= $2" out >/dev/null
}

# opened_while_off OFF-END OTHER-END: each names the variable with a process. The other end gives up on a
# plain peer after three searches. Over RDMA, its two greetings from the end that is off count too.
opened_while_off() {
	local born_off=(prlimit --locks=1:2) server_wrapper=("${wrapped[@]}") wrapped=("${wrapped[@]}")

	if [[ $1 == worker ]]; then server_wrapper+=("${born_off[@]}"); else wrapped+=("${born_off[@]}"); fi
	start_echoes "${server_wrapper[@]}" && start_client flood 1 && within 90 has_missed "${!2}" $misses &&
		all_on "${!1}" 1 tcp off && (($(sum "${!1}" moves) == 0)) &&
		switches 0 '.[0].result == "unchanged"' off --pid "${!1}" --timeout 60 &&
		switches 0 '.[0].result == "changed"' on --pid "${!1}" --timeout 60 &&
		all_on "$client" 1 $carrier && grows "$client" lane_received && ends_with_all_bytes
}

# Two processes that have met would move a new connection at its third call.
new_connections_stay_on_tcp() {
	start_echoes "${wrapped[@]}" && start_flood && switches 0 true off --pid "$worker" && visit 30 100 &&
		try "$sidelane" stat --json --summary --pid "$client" && jq -e '.programs[0] | .tcp_calls == 6000 and .lane_calls == 0' out >/dev/null
}

a_stopped_process_is_reported() {
	start_echoes "${wrapped[@]}" && start_flood && kill -STOP "$client" &&
		switches 1 '.[0] | .result == "no-answer" and (.why | test("stopped"))' off --pid "$client" &&
		kill -CONT "$client" && all_on "$client" $connections tcp off && ends_with_all_bytes
}

waits_for_a_stopped_peer() {
	connect_pair wrapped wrapped && is_on "$client_pid" $carrier && kill -STOP "$client_pid" &&
		switches 1 '.[0].result == "no-answer"' off --pid "$server_pid" --timeout 1 && kill -CONT "$client_pid" &&
		switches 0 '.[0].result == "unchanged"' off --pid "$server_pid" --timeout 60 && is_on "$server_pid" tcp off
}

wake_ups() {
	cat "/proc/$1/task"/*/status | awk '/^voluntary/ { sum += $2 } END { print sum }'
}

# is_at_rest PID: no thread wakes for longer than any of Sidelane's routine timers.
is_at_rest() {
	local before

	before=$(wake_ups "$1")
	sleep 3.5
	(($(wake_ups "$1") == before))
}

an_idle_process_answers() {
	local never=("${wrapped[@]}" SIDELANE_IDLE=never SIDELANE_MODE=eager)

	style=once connect_pair never never && is_on "$server_pid" shm && eventually is_at_rest "$server_pid" &&
		switches 0 '.[0] | .result == "changed" and .lanes == 1' off --pid "$server_pid" --timeout 20 && is_on "$server_pid" tcp off
}

reports_in_words() {
	start_echoes "${wrapped[@]}" && start_flood && try "$sidelane" off --program "$ours" && ((status == 0)) &&
		grep -qE "^$client_name +$client  switched off; $connections connections returned to TCP$" out &&
		grep -qE "^$server_name +$master  switched off$" out &&
		grep -qx '3 switched off, 0 unchanged, 0 did not answer, 0 failed' out &&
		try "$sidelane" off --pid "$client" && grep -q 'was off already' out &&
		try "$sidelane" config --pid "$client" && grep -q 'switched off' out
}

works_without_counters() {
	local uncounted=(env LD_PRELOAD="$shim" SIDELANE_COUNTERS=off)

	start_echoes "${uncounted[@]}" && start_flood && switches 0 true off --pid "$worker" &&
		all_on "$client" $connections tcp && ends_with_all_bytes
}

# With no flag it acts on all that it sees, so this runs where it can see no others.
all_in_a_namespace() {
	start_echoes "${wrapped[@]}" && start_flood && switches 0 'length == 3 and all(.result == "changed")' off &&
		stays_on_tcp "$client" && switches 0 'length == 3' on && all_on "$client" $connections shm && ends_with_all_bytes
}

users_switch_their_own() {
	local as_other=("${ordinary[@]}" env LD_PRELOAD="$work/copy/${shim##*/}")

	copy_for_others
	start_echoes "${as_other[@]}" && start_flood || return
	try "${ordinary[@]}" "${copied[@]}" off --pid "$client"
	((status == 1)) && grep -q 'try as root' err && all_on "$client" $connections shm &&
		try "${ordinary[@]}" "${copied[@]}" off --program "$ours" && grep -q '^2 switched off' out && stays_on_tcp "$worker" &&
		try setpriv --bounding-set -sys_resource "$sidelane" on --program "$ours" && grep -q '^2 switched on, 1 unchanged' out &&
		all_on "$client" $connections shm && ends_with_all_bytes
}

# A change of the limit alone wakes nobody, so `off` comes before the process would have looked.
a_missed_order_leaves_no_lane() {
	start_echoes "${wrapped[@]}" && start_flood && switches 0 true off --pid "$worker" &&
		prlimit --pid "$worker" --locks=unlimited && all_on "$worker" $connections shm &&
		switches 0 '.[0].result == "changed"' off --pid "$worker" && stays_on_tcp "$worker" && ends_with_all_bytes
}

a_killed_peers_bytes_hold_nothing_up() {
	start_echoes "${wrapped[@]}" || return
	STYLE=deaf visit 1 3000 && shows "$client" '.[0].moves > 0' && kill -KILL "$worker" &&
		switches 0 true off --pid "$client" --timeout 20
}

a_process_without_its_main_thread() {
	STYLE=headless cycles worker --program "$server_name"
}

# As in a container, root may not look into another user's process.
root_needs_no_ptrace() {
	local limited=(setpriv --bounding-set "-sys_resource,-sys_ptrace,-sys_admin,-perfmon" "$sidelane")

	start_echoes "${ordinary[@]}" env LD_PRELOAD="$work/copy/${shim##*/}" && start_flood &&
		try "${limited[@]}" off && ((status == 0)) && grep -q 'left alone' err && stays_on_tcp "$worker" &&
		try "${limited[@]}" off --pid "$master" && grep -q '^1 switched off' out
}

direct_mode_is_left_alone() {
	start_echoes "${wrapped[@]}" SIDELANE_MODE=direct &&
		switches 1 '.[0] | .result == "failed" and (.why | test("direct mode"))' off --pid "$master"
}

a_plain_process_is_left_alone() {
	start_echoes env && says 1 "does not run Sidelane" off --pid "$master" &&
		grep -qE '^Max file locks +unlimited' "/proc/$master/limits"
}

under_load() {
	check "a server goes off and on under load, and no byte is lost" cycles worker --program "$server_name"
	[[ $carrier == shm ]] || ! is_quick || return 0
	check "so does a client" cycles client --program "$client_name"
	check "so do both at once" cycles client --program "$ours"
	check "orders in quick succession lose no byte" flickers
	check "a worker that is forked later stays off, until it is switched on" later_workers_stay_off
	check "a connection that was opened while its server was off moves after on" opened_while_off worker client
	in_full check "so does one whose client was off" opened_while_off client worker
	check "a stopped process is reported, and switches off when it runs" a_stopped_process_is_reported
	check "a process answers once its stopped peer runs" waits_for_a_stopped_peer
}

case ${1-} in
rdma)
	carrier=rdma misses=5 wrapped+=(SIDELANE_LANES=rdma)
	under_load
	;;
alone)
	check "with no flag, every process is switched" all_in_a_namespace
	copy_for_others
	check "root switches a process that it may not look into" root_needs_no_ptrace
	;;
*)
	need_packages_for command
	under_load
	check "new connections stay on TCP, even between processes that have met" new_connections_stay_on_tcp
	check "a process that is fast asleep answers" an_idle_process_answers
	check "an order that a process has missed leaves it no lane after the next" a_missed_order_leaves_no_lane
	check "a killed peer's unread bytes do not hold the answer up" a_killed_peers_bytes_hold_nothing_up
	check "a process whose main thread has ended is switched too" a_process_without_its_main_thread
	check "the report says what changed" reports_in_words
	check "it works with the counters off" works_without_counters
	check "direct mode cannot be switched off" direct_mode_is_left_alone
	check "a process without the shim is left alone" a_plain_process_is_left_alone
	check "a process that does not exist is an error" says 1 'no process 2147483647' off --pid 2147483647
	check "so is a name that matches none" says 1 "no process named 'none-$$'" on --program "none-$$"
	check "a bare name is refused, and does not mean all" says 2 'with --pid or --program' off redis
	check "so is a second --pid" says 2 'one --pid' off --pid 1 --pid 2
	as_root "users switch their own processes, and root all" users_switch_their_own
	((EUID)) || part "alone" unshare --pid --fork --mount-proc --kill-child "$top/tests/command/switch.sh" alone
	;;
esac
finish
