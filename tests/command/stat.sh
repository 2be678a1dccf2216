#!/bin/bash
# Tests sidelane stat and the probes: on loopback, or with the argument `rdma` in the lab.
# shellcheck disable=SC2034 # connect_pair takes its arrays by name.
set -uo pipefail
# shellcheck source=tests/support/tap.sh
. "$(dirname "$0")/../support/tap.sh"
# shellcheck source=tests/support/command.sh
. "$top/tests/support/command.sh"

wrapped=(env LD_PRELOAD="$shim") plain=(env)
readonly odd_name=$'a"b\\c\n\e[31m\xff'

# lists PATTERN FLAG...: the client's table comes to have such a line.
lists() {
	eventually lists_now "$@"
}

lists_now() {
	try "$sidelane" stat --pid "$client_pid" "${@:2}"
	((status == 0)) && is_plain out && grep -qE -- "$1" out
}

# counts COUNT FLAG...: of the client's connections.
counts() {
	shows_now "$client_pid" "length == $1" "${@:2}"
}

# Every byte that the client has sent is on the lane or on TCP, and the server has them too.
counts_bytes() {
	shows "$client_pid" '.[0] | .lane_sent > 20000 and .tcp_sent >= 5000 and .lane_received == 0 and .moves == 1' &&
		kill -STOP "$client_pid" && counts 1 &&
		shows "$server_pid" ".[0].lane_received + 100 >= $(jq '.connections[0].lane_sent' out)" &&
		kill -CONT "$client_pid"
}

has_only_totals() {
	shows_now "$server_pid" 'length == 0' && jq -e '.totals | map(.times) | add > 0' out >/dev/null
}

totals_outlast_the_connection() {
	kill "$client_pid" && eventually has_only_totals || return
	try "$sidelane" stat --pid "$server_pid" --prometheus
	grep -qE '^sidelane_lane_bytes_total\{.*"received"\} [0-9]{5}' out && grep -q '^sidelane_moves_total{.*} 1$' out
}

# stays REASON SETTING...: the client has the settings, and its server is plain.
stays() {
	local with=("${wrapped[@]}" "${@:2}")

	connect_pair plain with && is_on "$client_pid" tcp "$1"
}

a_plain_client_is_no_peer() {
	connect_pair wrapped plain && is_on "$server_pid" tcp no-peer && counts 0
}

an_unfound_socket_is_unfollowed() {
	let_go
	next_port
	hold "${holder[@]}" serve "$address" "$port"
	eventually listening || return
	hold bash -c "exec 100<>/dev/tcp/$address/$port; exec \"\$@\"" sh "${wrapped[@]}" \
		bash -c "for _ in {1..3000}; do printf %70000s >&100; done; read -r -t 100 <&100"
	is_on "$held" tcp unfollowed
}

is_listed_once_after_a_fork() {
	style=fork connect_pair wrapped wrapped && eventually pgrep -P "$client_pid" >/dev/null && is_on "$client_pid" shm &&
		try "$sidelane" stat --json --port "$port" &&
		jq -e "([.connections[] | select(.carrier == \"shm\") | .pid] | sort) == ([$server_pid, $client_pid] | sort) and
			(.connections | length) == 2" out >/dev/null && shows "$(pgrep -P "$client_pid")" 'length == 0'
}

outlives_dup2() {
	connect_pair wrapped wrapped && is_on "$client_pid" shm && kill -USR1 "$client_pid" &&
		eventually test -e "/proc/$client_pid/fd/519" &&
		shows "$client_pid" '.[0] | .carrier == "shm" and .moves == 2'
}

odd_names_stay_text() {
	local named=("${wrapped[@]}" HOLDER_NAME="$odd_name") escaped='a"b\x5cc\x0a\x1b[31m\xff'

	connect_pair wrapped named && is_on "$client_pid" shm && is_plain out &&
		[[ $(jq -r '.connections[0].process' out) == "$escaped" ]] &&
		lists shm && [[ $(wc -l <out) == 2 ]] && grep -qF "$escaped" out &&
		lists ^sidelane_moves --prometheus && is_prometheus
}

is_prometheus() {
	! grep -vE '^# (HELP|TYPE) [a-z_]+ .+$|^[a-z_]+\{([a-z]+="([^"\\]|\\["\\])*",?)+\} [0-9.]+$' out &&
		[[ -z $(grep -v '^#' out | sed 's/ [0-9.]*$//' | sort | uniq -d) ]]
}

watches() {
	try "$sidelane" stat --pid "$client_pid" --watch 0.1 --count 3 --json
	[[ $(jq '.connections | length' out | xargs) == '1 1 1' && $(wc -l <out) == 3 ]]
}

has_colour_on_a_terminal() {
	try env TERM=xterm script -qc "$sidelane stat --pid $client_pid" /dev/null && grep -q $'\e\\[32mshm' out &&
		try env TERM=xterm NO_COLOR=1 script -qc "$sidelane stat --pid $client_pid" /dev/null && ! grep -q $'\e' out
}

users_see_their_own() {
	local other=("${ordinary[@]}" env LD_PRELOAD="$work/copy/${shim##*/}")

	copy_for_others
	connect_pair wrapped other && is_on "$server_pid" shm && is_on "$client_pid" shm &&
		try "${ordinary[@]}" "${copied[@]}" stat --json --port "$port" &&
		jq -e "[.connections[].pid] == [$client_pid]" out >/dev/null
}

root_sees_other_namespaces() {
	let_go
	hold unshare -n sh -c 'ip link set lo up && exec "$@"' sh "${wrapped[@]}" "${holder[@]}" serve 127.0.0.1 "$port"
	server_pid=$held
	eventually test "/proc/$server_pid/exe" -ef holder &&
		eventually grep -qsi ":$(printf %04x "$port") .* 0A " "/proc/$server_pid/net/tcp" || return
	hold nsenter -n -t "$server_pid" "${wrapped[@]}" "${holder[@]}" trickle 127.0.0.1 "$port"
	shows "$held" '.[0] | .carrier == "shm" and .tcp_sent >= 5000'
}

leaves_nothing_behind() {
	connect_pair wrapped wrapped && is_on "$client_pid" shm || return
	ls -l "/proc/$client_pid/fd" >fds
	let_go
	grep -q 'memfd:sidelane-board' fds && ! grep -E ' -> /(dev/shm|run|var)/' fds &&
		says 1 'no process' stat --pid "$client_pid"
}

# outlives_scribbles OFFSET COUNT: on the stopped client's board.
outlives_scribbles() {
	local fd

	connect_pair wrapped wrapped && is_on "$client_pid" shm && kill -STOP "$client_pid" || return
	fd=$(find "/proc/$client_pid/fd" -lname '*sidelane-board*')
	head -c "$2" <(yes $'\e"\\') | dd of="$fd" bs=1 seek="$1" conv=notrunc status=none &&
		lists ^PROCESS && lists '^# TYPE' --prometheus && is_prometheus && counts 1 && lists ^CARRIER --summary
}

lists_a_crowd() {
	let_go
	next_port
	mkfifo orders
	quietly make -C "$build" bench/crowd || return
	prlimit --nofile=12000 "${wrapped[@]}" "$build/bench/crowd" "$address" "$port" <orders &>crowd.out &
	holders+=($!)
	exec {orders}>orders
	echo 'open 5000' >&"$orders"
	eventually grep -q connections=5000 crowd.out && shows "${holders[0]}" 'length == 5000'
}

# fires PROBE TEXT SERVER_WRAPPER CLIENT_SETTING...
fires() {
	let_go
	next_port
	hold "${wrapped[@]}" "$3" "${holder[@]}" serve "$address" "$port"
	eventually listening || return
	try gdb -batch -nx -ex 'set startup-with-shell off' -ex "set environment LD_PRELOAD=$shim" \
		-ex "set environment $4" -ex 'set environment SIDELANE_MODE=eager' -ex 'break socket' -ex run -ex delete \
		-ex "break -probe-stap sidelane:$1" -ex continue -ex "print (char *)\$_probe_arg1" \
		--args "${holder[@]}" once "$address" "$port"
	grep -q "^\$1 = .*\"$2\"" out
}

over_rdma() {
	local rdma=("${wrapped[@]}" SIDELANE_LANES=rdma) direct=("${wrapped[@]}" SIDELANE_MODE=direct)
	local locked=(prlimit --memlock=0 "${ordinary[@]}" env SIDELANE_LANES=rdma LD_PRELOAD="$work/copy/${shim##*/}")

	connect_pair rdma rdma
	check "an RDMA lane is listed" is_on "$client_pid" rdma
	check "with its bytes" counts_bytes
	connect_pair direct direct
	check "an rsocket is listed, with its bytes" shows "$client_pid" \
		".[0] | .carrier == \"rdma\" and .peer.port == $port and .lane_sent > 5000 and .tcp_sent == null"
	check "and so is its peer" shows "$server_pid" ".[0] | .local.port == $port and .lane_received > 5000"
	copy_for_others
	connect_pair rdma locked
	check "the lock limit is a reason" is_on "$client_pid" tcp lock-limit
}

on_loopback() {
	need_packages_for command
	connect_pair wrapped wrapped
	check "a lane is listed with its process, addresses and bytes" \
		lists "^holder +$client_pid +127.0.0.1:[0-9]+ +127.0.0.1:$port +shm +[0-9.]+K +[0-9.]+K$"
	check "the bytes add up, even in a stopped process" counts_bytes
	for filter in "--port $port" "--port 1-$port" '--address 127.0.0.0/8' '--carrier SHM' '--program hol*'; do
		set -f
		# shellcheck disable=SC2086 # They are two words.
		check "$filter lets it through" counts 1 $filter
		set +f
	done
	for filter in '--port 1' '--address ::1' '--carrier tcp' '--program other' '--reason short'; do
		# shellcheck disable=SC2086
		check "$filter leaves it out" counts 0 $filter
	done
	check "the summary counts it" lists '^shm +1 ' --summary
	check "the metrics count it" lists 'carrier="shm",reason=""\} 1$' --prometheus
	check "--watch repeats" watches
	check "there is colour only on a terminal" has_colour_on_a_terminal
	check "totals outlast the connection" totals_outlast_the_connection

	check "a client that seeks a plain server says so" stays seeking
	check "in plain words" lists 'tcp +0 .*may not run Sidelane$'
	check "a server gives up on a plain client, which is not listed" a_plain_client_is_no_peer
	style=once check "a short connection says so" stays short
	check "so does one with no lanes" stays disabled SIDELANE_LANES=none
	check "and one on loopback without shared memory" stays loopback SIDELANE_LANES=rdma
	check "and one with bad settings" stays settings SIDELANE_MODE=eagre
	check "and one with its counters off" stays uncounted SIDELANE_COUNTERS=off
	check "and one that was inherited at a number too high to be found" an_unfound_socket_is_unfollowed
	check "a socket that two hold is listed once" is_listed_once_after_a_fork
	check "the counters outlive a dup2 onto their fd" outlives_dup2
	check "odd names stay text in every format" odd_names_stay_text
	as_root "users see their own processes, and root all" users_see_their_own
	as_root "root sees other network namespaces" root_sees_other_namespaces
	check "kill -9 leaves nothing behind" leaves_nothing_behind
	for span in '0 8' '8 12' '20 3132' '3176 104' '3184 16' '3248 32'; do
		# shellcheck disable=SC2086
		check "scribbles at $span on a board do no harm" outlives_scribbles $span
	done
	check "5,000 connections are listed" lists_a_crowd
	check "a mistyped carrier" says 2 "did you mean 'rdma'" stat --carrier rmda
	for flags in '--port x' '--pid 0' '--address host' '--watch 0' '--count 2' '--json --prometheus' --json=1 -x word; do
		# shellcheck disable=SC2086
		check "$flags gets one line" says 2 '' stat $flags
	done

	head -c 32 /dev/urandom | base64 >key
	check "the probe for a move fires" fires move shm SIDELANE_MODE=eager SIDELANE_IDLE=never
	check "the probe for a return fires" fires return idle SIDELANE_MODE=eager SIDELANE_IDLE=200ms
	check "the probe for a reason fires" fires tcp disabled SIDELANE_MODE=eager SIDELANE_LANES=none
	check "the probe for an error fires" fires error key SIDELANE_MODE=eager "SIDELANE_KEY_FILE=$work/key"
}

if [[ ${1-} == rdma ]]; then over_rdma; else on_loopback; fi
finish
