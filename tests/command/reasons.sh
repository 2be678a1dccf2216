#!/bin/bash
# Brings each reason about by its real cause, and checks what sidelane stat and the log say of it.
#
#   tests/command/reasons.sh [TEXT]   on loopback: the checks whose name contains TEXT
#   tests/command/reasons.sh rdma     in the lab
# shellcheck disable=SC2034 # `pair` takes its arrays by name.
set -uo pipefail
# shellcheck source=tests/support/tap.sh
. "$(dirname "$0")/../support/tap.sh"
# shellcheck source=tests/support/command.sh
. "$top/tests/support/command.sh"

wanted=${1-}
copy_for_others
wrapped=(env LD_PRELOAD="$work/copy/${shim##*/}" SIDELANE_LOG=info) plain=(env)
nobody=("${ordinary[@]}" "${wrapped[@]}")

explain() {
	tail -n 8 out err server.log client.log 2>/dev/null | cut -c -600
}

# launch NAME COMMAND...: as `hold`, with its output in NAME.log.
launch() {
	"${@:2}" </dev/null >"$1.log" 2>&1 &
	held=$!
	holders+=("$held")
}

# pair SERVER_WRAPPER CLIENT_WRAPPER [HABIT [SERVER_HABIT]]: each wrapper names an array.
pair() {
	local -n on_server=$1 on_client=$2

	let_go
	next_port
	launch server "${on_server[@]}" "$work/culprit" serve "$address" "$port" "${4-}"
	server_pid=$held
	eventually listening || return
	launch client "${on_client[@]}" "$work/culprit" ask "$address" "$port" "${3-}"
	client_pid=$held
}

# tells END REASON [WORDS]: in stat and in the log.
tells() {
	local pid=$1_pid

	is_on "${!pid}" tcp "$2" && jq -e --arg words "${3-}" '.connections[0].why | contains($words)' out >/dev/null &&
		eventually grep -q "on TCP ($2): .*${3-}" "$1.log"
}

# gives REASON HABIT [WORDS]: `as` names the client's wrapper.
gives() {
	pair wrapped "${as:-wrapped}" "$2" && tells client "$1" "${3-}"
}

# gives_unlogged REASON HABIT: the shim has no way to log there, or nothing to complain of.
gives_unlogged() {
	pair wrapped "${as:-wrapped}" "$2" && is_on "$client_pid" tcp "$1"
}

# peer_gives REASON HABIT
peer_gives() {
	pair wrapped wrapped "$2" && tells server "$1"
}

# moves CARRIER PAIR_ARGUMENT...
moves() {
	pair "${@:2}" && shows "$client_pid" ".[0] | .carrier == \"$1\" and .lane_sent > 1000 and .lane_received > 1000"
}

# with SETTING COMMAND...: the client has that setting.
with() {
	local configured=("${wrapped[@]}" "$1")

	as=configured "${@:2}"
}

# The reset leaves stat no connection to list.
a_killed_peer_is_gone() {
	pair wrapped wrapped die && eventually grep -q 'on TCP (peer-gone)' server.log
} 2>/dev/null

# ends_quietly HABIT REASON: the second is what stat shows for the server.
ends_quietly() {
	local end

	pair wrapped wrapped "$1" && eventually grep -q 'done' server.log && eventually grep -q 'done' client.log &&
		is_on "$server_pid" tcp "$2" || return
	for end in "$server_pid" "$client_pid"; do
		try "$sidelane" stat --json --pid "$end" && jq -e '.totals | all(.times == 0)' out >/dev/null || return
	done
	grep -q 'on a lane' server.log && ! grep 'on TCP' server.log client.log
}

a_ban_by_limit() {
	local banned=("${ordinary[@]}" prlimit --nproc=0 "${wrapped[@]}")

	as=banned gives no-thread ''
}

# The group is of this test's making, and goes with it.
a_ban_by_cgroup() {
	local root=/sys/fs/cgroup group status=0
	local banned

	[[ ! -d $root/pids ]] || root+=/pids
	group=$root/sidelane-test-$$
	# shellcheck disable=SC2016
	banned=(sh -c 'echo $$ >"$0/cgroup.procs" && exec "$@"' "$group" "${wrapped[@]}")
	mkdir "$group" && echo 1 >"$group/pids.max" && as=banned gives no-thread '' || status=$?
	let_go
	rmdir "$group"
	return "$status"
}

has_pids_controller() {
	[[ -w /sys/fs/cgroup/pids ]] || grep -qsw pids /sys/fs/cgroup/cgroup.subtree_control
}

# The peer is another user, so only netlink can show that it owns the other socket.
without_netlink() {
	local confined=(setpriv --reuid 64001 --regid 64001 --clear-groups "${wrapped[@]}")

	pair nobody confined forbid-netlink && tells client no-netlink
}

an_inherited_filter() {
	local confined=(env CONFINED_PRELOAD="$shim" "$work/confine" kill "$(number_of_call memfd_create)")

	as=confined gives_unlogged seccomp ''
}

a_ban_under_a_filter() {
	local confined=("${ordinary[@]}" prlimit --nproc=0 env CONFINED_PRELOAD="$shim" "$work/confine" kill "$(number_of_call reboot)")

	as=confined gives_unlogged no-thread ''
}

number_of_call() {
	cc -E -P -include sys/syscall.h - <<<"SYS_$1" | tail -n 1
}

only_the_peer_has_a_key() {
	local keyed=("${wrapped[@]}" "SIDELANE_KEY_FILE=$work/key")

	pair keyed wrapped && tells client proof 'only the peer has a key' && tells server key &&
		! grep 'refused a process' client.log
}

single_bytes_prove_nothing() {
	pair "$1" "$2" single-bytes single-bytes && eventually grep -q 'on TCP (few-bytes)' server.log client.log &&
		! grep '(proof)' server.log client.log
}

# visit serve|fork LEVEL CLIENT_WRAPPER CONNECTIONS ROUND_TRIPS
visit() {
	local -n on_client=$3

	let_go
	next_port
	launch server "${wrapped[@]}" SIDELANE_LOG="$2" "$work/visits" "$1" "$port" "${@:4}"
	eventually listening && "${on_client[@]}" "$work/visits" make "$port" "${@:4}" &>client.log && wait "$held"
}

# stays_brief PATTERN VISIT_ARGUMENT...: the server tells of the first connection, and has a total.
stays_brief() {
	visit "$2" info "${@:3}" && grep -q " -> .*$1" server.log && grep -qE 'total: [a-z-]+ [0-9]{3}' server.log &&
		(($(wc -l <server.log) < 60 && $(wc -l <client.log) < 60)) && ! grep -E '(closed|peer)\)|total: (peer|closed)' {server,client}.log
}

debug_tells_of_each() {
	visit serve debug plain 300 1 && (($(grep -c 'on TCP (short)' server.log) == 300))
}

# The client is in a network namespace without RDMA, behind a veth for which the server has a device.
a_host_without_rdma() {
	local address=198.18.0.1 status=0
	local away=(ip netns exec away "${plain[@]}")

	ip netns add away && ip link add near up type veth peer name far netns away &&
		ip address add $address/24 dev near && ip -n away address add 198.18.0.2/24 dev far &&
		ip -n away link set far up && pair wrapped away && tells server no-device &&
		rdma link add rxe_near type rxe netdev near && pair wrapped away && tells server no-answer || status=$?
	let_go
	rdma link del rxe_near
	ip netns del away
	return "$status"
}

list_reasons() {
	sed -n 's/^\tX([A-Z_]*, "\([a-z-]\+\)".*/\1/p' "$top/src/core/reason.h" "$top/tools/stat/survey.c"
}

# each_reason FUNCTION: leaves those of which it is false in `out`.
each_reason() {
	local reason

	for reason in $(list_reasons); do
		"$1" "$reason" || echo "$reason"
	done >out
	[[ -n $(list_reasons) && ! -s out ]]
}

is_in_the_guide() {
	grep -q "^|[^|]*\`$1\`" "$top/docs/troubleshooting.md"
}

# These are the ways in which tests assert a reason.
has_a_test() {
	grep -rqE --include '*.c' --include '*.sh' -e "(await_tcp\(.*|\.reason, )\"$1\"\)" \
		-e "(gives|gives_unlogged|stays|ends_quietly [^ ]+|tells (client|server)|is_on [^ ]+ tcp) $1( |$)" \
		-e "grep .*'on TCP \($1\)'" -e "talks 'server $1'" "$top/tests"
}

# run NAME COMMAND...
run() {
	[[ $1 != *"$wanted"* ]] || check "$@"
}

run_as_root() {
	[[ $1 != *"$wanted"* ]] || as_root "$@"
}

over_rdma() {
	wanted=''
	wrapped+=(SIDELANE_LANES=rdma) nobody+=(SIDELANE_LANES=rdma)
	run "a first byte dropped with MSG_TRUNC costs no lane" moves rdma wrapped wrapped drop-first-byte
	run "few-bytes: every message is one byte" single_bytes_prove_nothing wrapped wrapped
	run "class: IP_TOS" gives class set-class
	run "raw-wait: ppoll by a raw call" gives raw-wait wait-raw
	run "a close is no reason for TCP" ends_quietly close closed
	run "nor is a shutdown of both directions" ends_quietly shut-down-both-ways half-closed
	run "no-device, and then no-answer: the peer's host has no RDMA" a_host_without_rdma
}

on_loopback() {
	local own_users=(--clear-groups unshare --user --map-root-user "${wrapped[@]}")
	local one=(setpriv --reuid 64001 --regid 64001 "${own_users[@]}") other=(setpriv --reuid 64002 --regid 64002 "${own_users[@]}")

	head -c 32 /dev/urandom | base64 >key
	printf '[subnet 127.0.0.0/8]\nlanes = none\n' >rule.conf
	run_as_root "two user namespaces get a lane" moves shm one other
	run_as_root "a first byte dropped with MSG_TRUNC costs no lane" moves shm one other drop-first-byte
	run_as_root "a ban on threads, as HAProxy sets it, costs no lane" moves shm wrapped nobody ban-threads
	run_as_root "no-thread: a limit that was set before the start" a_ban_by_limit
	run_as_root "no-thread: no task is left to try an inherited filter in" a_ban_under_a_filter
	! has_pids_controller || run_as_root "no-thread: pids.max" a_ban_by_cgroup
	run "fd-limit: no fd is free" gives fd-limit leave-no-fds
	run "fd-limit: too few fds are free to meet a peer" gives fd-limit leave-few-fds
	run "fd-limit: the program takes the last fd" gives fd-limit use-up-fds
	run "resources: ulimit -v" gives resources limit-address-space
	run "uncounted: no memory for the counters" gives_unlogged uncounted leave-no-address-space
	run_as_root "mlockall" gives mlockall mlockall
	run_as_root "no-netlink: a filter refuses AF_NETLINK" without_netlink
	run_as_root "few-bytes: every message is one byte" single_bytes_prove_nothing one other
	run "proof: only the peer has a key" only_the_peer_has_a_key
	run "raw-wait: ppoll by a raw call" gives raw-wait wait-raw
	run "unseen: a raw write" gives unseen write-raw
	run "unseen: dlmopen" gives unseen dlmopen dlmopen
	run "fd-passed: after 1.4 MB" gives fd-passed pass
	run "exec: after 1.4 MB" gives exec exec
	run "spawn" gives spawn spawn
	run "fork" gives fork fork
	as=nobody run_as_root "daemon" gives daemon daemon
	run "credentials" gives credentials keep-capabilities
	run "namespace" gives namespace unshare
	run "fd-taken" gives fd-taken take-fds
	run "seccomp: a filter on a lane" gives seccomp filter
	run "seccomp: a filter before any lane" gives seccomp filter-first
	run "seccomp: an inherited filter" an_inherited_filter
	run "stdio" gives stdio fdopen
	run "splice" gives splice splice
	run "urgent" gives urgent urgent
	run "option: a socket option" gives option timestamping SO_TIMESTAMPING
	run "option: a flag of send" gives option zerocopy MSG_ZEROCOPY
	run "option: a flag of the fd" gives option async O_ASYNC
	run "asked" gives asked ask-for-tcp
	run "peer: the other end asked" peer_gives peer ask-for-tcp
	run "peer-gone: the other end was killed" a_killed_peer_is_gone
	run "stalled" peer_gives stalled leave-unread
	run "idle" with SIDELANE_IDLE=200ms gives idle fall-silent
	run "rule" with "SIDELANE_CONFIG=$work/rule.conf" gives rule ''
	run "half-closed: before it was busy" gives_unlogged half-closed shut-down-first
	run "half-closed: on a lane" gives_unlogged half-closed shut-down
	run "a close is no reason for TCP" ends_quietly close closed
	run "nor is a shutdown of both directions" ends_quietly shut-down-both-ways closed
	run "the log is brief with 3,000 short connections" stays_brief 'on TCP (short)' serve plain 3000 1
	run "the log is brief with a process for each connection" stays_brief 'on TCP (short)' fork plain 300 1
	run "the log is brief with connections that move" stays_brief 'on a lane' serve wrapped 300 300
	run "the log is brief with busy plain peers" stays_brief 'on TCP (seeking)' serve plain 150 600
	run "the log has each connection at debug" debug_tells_of_each
	run "the guide explains every reason" each_reason is_in_the_guide
	run "every reason has a test" each_reason has_a_test
}

for program in command/culprit command/visits hosts/confine; do
	cc -D_GNU_SOURCE -I "$top/include" -I "$top/src" "$top/tests/$program.c" -o "${program#*/}" ||
		die "cannot build $program"
done
if [[ $wanted == rdma ]]; then over_rdma; else on_loopback; fi
finish
