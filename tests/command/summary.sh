#!/bin/bash
# Tests the totals by program, in stat --summary, its metrics and top; and config --pid.
# shellcheck disable=SC2034 # connect_pair takes its arrays by name.
set -uo pipefail
# shellcheck source=tests/support/tap.sh
. "$(dirname "$0")/../support/tap.sh"
# shellcheck source=tests/support/command.sh
. "$top/tests/support/command.sh"
# shellcheck source=tests/support/echoes.sh
. "$top/tests/support/echoes.sh"

# totals_now NAME FILTER: the jq filter holds of that program.
totals_now() {
	try "$sidelane" stat --summary --json --program "$1"
	jq -e ".programs | length == 1 and (.[0] | $2)" out >/dev/null
}

totals() {
	eventually totals_now "$@"
}

closed_connections_count() {
	start_echoes "${wrapped[@]}" && visit 3 20000 &&
		totals "$client_name" '.lane_bytes + .tcp_bytes == 12000000 and .lane_calls + .tcp_calls == 120000 and
			.lane_calls > .tcp_calls and .moves == 3 and .open == 0' &&
		totals "$server_name" '.lane_bytes + .tcp_bytes == 12000000 and .processes == 2 and .lane_bytes > .tcp_bytes'
}

short_connections_count() {
	start_echoes "${wrapped[@]}" && visit 10 1 &&
		totals "$client_name" '.tcp_bytes == 2000 and .tcp_calls == 20 and .lane_calls == 0 and
			(.reasons[0] | .reason == "short" and .times == 10 and .tcp_calls == 20)'
}

# The shim leaves such a socket to libc from its first call.
ruled_out_connections_count() {
	local wrapped=("${wrapped[@]}" SIDELANE_LANES=none)

	start_echoes env && STYLE=peeking visit 2 500 &&
		totals "$client_name" '.tcp_bytes == 200000 and (.reasons[0] | .reason == "disabled" and .tcp_calls == 2000)' &&
		try "$sidelane" stat --summary --pid "$client" &&
		grep -qE "^$client_name +1 +0 +0 +195.3K +0% +2.0K +0% +0 +0.00s  disabled 100%$" out &&
		grep -A 1 '^What to do:$' out | grep -qE '^  disabled: .{20}'
}

ended_threads_count() {
	start_echoes "${wrapped[@]}" && STYLE=threads visit 1 500 && totals_now "$client_name" '.lane_calls + .tcp_calls == 1000'
}

# The client leaves bytes on the lane, which the server then sends again on TCP.
resent_bytes_count_once() {
	start_echoes "${wrapped[@]}" && STYLE=deaf visit 1 3000 && shows "$client" '.[0].moves > 0' && try "$sidelane" off --pid "$worker" &&
		kill "$client" && totals "$server_name" '.open == 0' && totals_now "$server_name" '.lane_bytes + .tcp_bytes == 1200000'
}

metric() {
	try "$sidelane" stat --prometheus --summary --program "$server_name"
	awk -v name="$1" 'index($1, name "{program=") == 1 { sum += $2 } END { print sum + 0 }' out
}

metrics_outlive_a_worker() {
	start_echoes "${wrapped[@]}" && visit 1 20000 && totals "$server_name" '.lane_bytes + .tcp_bytes == 4000000' && reload &&
		(($(metric sidelane_program_bytes_total) == 4000000 && $(metric sidelane_program_moves_total) == 1)) &&
		visit 1 20000 && totals "$server_name" '.lane_bytes + .tcp_bytes == 8000000 and .moves == 2' &&
		(($(metric sidelane_program_bytes_total) == 8000000)) && ! grep -q 'pid=' out &&
		grep -qE "^sidelane_program_calls_total\{program=\"$server_name\",path=\"lane\"\} [0-9]{5}$" out
}

# after_exec COMMAND: bash sends 100 bytes and forks. It fails to execute itself, and then runs the command.
after_exec() {
	start_echoes env && cp /bin/bash "sh-$$" || return
	try "${wrapped[@]}" "$work/sh-$$" -c "exec 3<>/dev/tcp/$address/$port; printf %100s >&3; read -rN 100 <&3; exec 3<&-
		(:); shopt -s execfail; exec absent/sh-$$; ls -l /proc/self/fd/ >fds; exec $1"
	! grep totals fds
}

totals_pass_to_the_same_program() {
	after_exec "./sh-$$ -c '$sidelane stat --summary --json --program sh-$$; :'" &&
		jq -e '.programs[0].tcp_bytes >= 100' out >/dev/null
}

totals_pass_to_no_other() {
	after_exec 'env -u LD_PRELOAD ls -l /proc/self/fd/' && grep -q ' 2 -> ' out && ! grep totals out
}

memory_follows_the_lanes() {
	start_echoes "${wrapped[@]}" && start_client flood 4 &&
		totals "$client_name" '.lanes == 4 and .open == 4 and .lane_memory >= 65536 and .lane_memory < 8000000' &&
		try "$sidelane" off --pid "$client" && totals "$client_name" '.lanes == 0 and .lane_memory == 0'
}

cpu_seconds() {
	awk -v hertz="$(getconf CLK_TCK)" '{ print ($14 + $15 + 2) / hertz }' "/proc/$1/stat"
}

# spins SETTING FILTER: the server waits 2 ms for each message.
spins() {
	local spinning=("${wrapped[@]}" "SIDELANE_SPIN=$1" "HOLDER_NAME=$server_name")

	connect_pair spinning wrapped && totals "$server_name" ".lane_calls > 300 and $2" &&
		jq -e ".programs[0].spin_seconds <= $(cpu_seconds "$server_pid") * 1.5" out >/dev/null
}

top_shows_rates() {
	start_echoes "${wrapped[@]}" && visit 1 20000 && hold "${wrapped[@]}" "$work/holder" once "$address" "$port" &&
		try "$sidelane" top --program "$client_name" --interval 0.2 --count 2 && is_plain out &&
		[[ $(grep -cE "^$client_name +1 +0 +0 +0 +- +0 +- " out) == 2 ]] &&
		start_client flood 2 && all_on "$client" 2 shm && try "$sidelane" top --pid "$client" -n 1 &&
		grep -q '^PROGRAM .* BYTES/S .* CALLS/S ' out && grep -qE "^$client_name +1 +2 +2 +[0-9.]+[KMG] +[0-9.]+% " out
}

top_quits_on_q() {
	mkfifo keys
	TERM=xterm timeout 60 script -qefc "stty -g; $sidelane top -d 0.1 --program none-$$; stty -g" /dev/null <keys >out &
	exec {keys}>keys
	eventually grep -q 'Press q' out && printf q >&"$keys" && wait $! &&
		[[ $(grep -aoE '[0-9a-f]+(:[0-9a-f]+){20,}' out | uniq -c) == *' 2 '* ]]
}

# An empty file in its place stands for the refusal that Yama would give.
without_its_memory() {
	start_echoes "${wrapped[@]}" && visit 1 20000 || return
	try unshare --mount sh -c "mount --bind /dev/null /proc/$client/mem && exec \"\$@\"" sh \
		"$sidelane" stat --summary --json --pid "$client"
	jq -e '.programs[0] | .lane_bytes + .tcp_bytes == 4000000 and .lane_calls > .tcp_calls' out >/dev/null &&
		grep -q 'may not read the memory' err
}

# uses NAME VALUE SOURCE ORIGIN
uses() {
	jq -e --args '.settings[] | select(.name == $ARGS.positional[0]) | [.name, .value, .source, .origin // ""] == $ARGS.positional' \
		"$@" <out >/dev/null
}

config_shows_what_it_started_with() {
	printf '[global]\nidle = 5m\n[program %s]\nlanes = shm\n[port 9]\nmode = eager\n' "$server_name" >live.conf
	start_echoes "${wrapped[@]}" SIDELANE_CONFIG="$work/live.conf" SIDELANE_SPIN=50us && echo 'idle = 1s' >live.conf &&
		try env SIDELANE_MEMORY=1m "$sidelane" config --pid "$worker" --json &&
		uses idle 5m file "$work/live.conf:2" && uses lanes shm rule "$work/live.conf:4" &&
		uses spin 50us variable SIDELANE_SPIN && uses memory auto default '' && uses directory /run/sidelane default '' &&
		jq -e '.switched_off == false and (.rules[1] | .rule == "port 9" and .line == 6 and .value == "eager")' out >/dev/null &&
		try "$sidelane" config --pid "$master" && grep -qE '^idle +5m +file ' out
}

config_tells_of_a_wrong_setting() {
	start_echoes env SIDELANE_IDLE=soon "$sidelane" run -- && says 1 'stays on TCP.*SIDELANE_IDLE' config --pid "$master"
}

config_counts_the_rules_that_it_leaves_out() {
	seq -f $'[port %g]\nlanes = none' 1000 >many.conf
	start_echoes "${wrapped[@]}" SIDELANE_CONFIG="$work/many.conf" SIDELANE_IDLE=5m && try "$sidelane" config --pid "$master" --json &&
		uses idle 5m variable SIDELANE_IDLE && (($(jq '.rules | length' out) + $(grep -oE '[0-9]+ lines' err | cut -d' ' -f1) == 1000))
}

need_packages_for command
check "the totals have every byte and call of closed connections" closed_connections_count
check "and those of short ones" short_connections_count
check "and those of connections that are ruled out, with the reason" ruled_out_connections_count
check "and those of threads that have ended" ended_threads_count
check "bytes that are sent again at a return count once" resent_bytes_count_once
check "metrics by program outlive a worker, and have no pid" metrics_outlive_a_worker
check "the totals survive an exec of the same program" totals_pass_to_the_same_program
check "no other program gets their fd" totals_pass_to_no_other
check "lane memory follows the lanes" memory_follows_the_lanes
check "time spent spinning is counted" spins 1ms '.spin_seconds > 0.05'
check "and is nothing without spinning" spins off '.spin_seconds == 0'
check "top shows the rates of each interval" top_shows_rates
check "top quits on q, and leaves the terminal as it was" top_quits_on_q
check "top refuses a bad interval" says 2 'takes seconds' top -d 0
as_root "the totals of a living process show even if its memory may not be read" without_its_memory
check "config --pid shows what a process started with, whatever has changed since" config_shows_what_it_started_with
check "it tells of a wrong setting" config_tells_of_a_wrong_setting
check "it says how many rules it leaves out" config_counts_the_rules_that_it_leaves_out
check "it refuses a process without the shim" says 1 'does not run' config --pid $$
check "and flags that it would ignore" says 2 'only --json' config --pid $$ --lanes none
finish
