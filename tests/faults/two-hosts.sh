#!/bin/bash
# Breaks the wire under a lane, with every byte checked. Run it in both guests of a pair, after
# `tests/servers.sh --prepare`:
#
#   tests/faults/two-hosts.sh client|server [PATTERN]
#
# PATTERN picks faults by name. Without it, a few are made, or all if SIDELANE_TEST_FAULTS is `all`.
set -uo pipefail
# shellcheck source=tests/support/tap.sh
. "$(dirname "$0")/../support/tap.sh"
# shellcheck source=scripts/lib/measure.sh
. "$top/scripts/lib/measure.sh"
# shellcheck source=scripts/lib/unpack.sh
. "$top/scripts/lib/unpack.sh"
# shellcheck source=tests/support/pair.sh
. "$top/tests/support/pair.sh"
# shellcheck source=tests/faults/wire.sh
. "$top/tests/faults/wire.sh"

unset SIDELANE_MODE SIDELANE_LANES SIDELANE_IDLE SIDELANE_LOG
readonly side=${1-} log=$work/client.log postgres=/run/servers/$postgres_bin cuts=5
readonly returned='on TCP (\(link\|peer\|stalled\|no-device\))' second_net=198.51.100
readonly second_peer=$second_net.${LAB_PEER_ADDR##*.} promised_ms=500 handshake_ms=3000
wrapped=(env LD_PRELOAD="$shim")
wanted='inbound|is never cut|packets in 100|to shutdown|Go on ingress .* for good|devices is removed'
[[ ${SIDELANE_TEST_FAULTS-} != all ]] || wanted=.
wanted=${2:-$wanted}
# After each cut the connection rests for longer, up to 32 s.
server_limit=240

# The servers. Each takes the name of its step.

# A larger block could fill the pipe, which only the blocked socat would empty.
serve_echo() {
	serve "$1" "${wrapped[@]}" socat -b 4096 -t 100 "TCP4-LISTEN:$port,fork" PIPE
}

serve_file() {
	# shellcheck disable=SC2016 # The inner shell expands these.
	serve "$1" sh -c 'file=$1; shift; "$@" "CREATE:$file" && printf " end" >>"$file"' sh "$LAB_SYNC/$1-heard" \
		"${wrapped[@]}" socat -u "TCP4-LISTEN:$port"
}

# Another user must be able to reach the server and the shim.
copy_postgres() {
	chmod 755 "$work" && mount --bind --mkdir "$build/servers/root" /run/servers &&
		install -m 755 "$shim" "$work"
}

serve_postgres() {
	{ copy_postgres && cd "$work" && tar -xf "$build/servers/cluster.tar" && chown -R nobody cluster; } ||
		die "could not set up PostgreSQL"
	echo 'host all all samenet trust' >>cluster/pg_hba.conf
	serve "$1" setpriv --reuid nobody --regid nogroup --clear-groups \
		env LD_PRELOAD="$work/${shim##*/}" "$postgres/postgres" -D cluster -h "$LAB_ADDR" -p "$port" \
		-k '' -F -c jit=off -c autovacuum=off
}

# The faults, which the client's guest makes.

# has_logged TEXT COUNT
has_logged() {
	(($(grep -c "$1" "$log") >= $2))
}

logged() {
	eventually has_logged "$@"
}

# cut_until_return NUMBER ingress|egress...: it is the connection's NUMBERth lane that is cut.
cut_until_return() {
	local returns

	logged 'on a lane' "$1" || return
	returns=$(grep -c "$returned" "$log")
	drop_roce "$LAB_NETDEV" "${@:2}" && logged "$returned" $((returns + 1)) &&
		mend_wire "$LAB_NETDEV" && logged 'on a lane' $(($1 + 1))
}

# impair SECONDS NETEM_ARGUMENT...
impair() {
	logged 'on a lane' 1 && tc qdisc change dev "$LAB_NETDEV" root netem "${@:2}" && sleep "$1" &&
		mend_wire "$LAB_NETDEV"
}

# keeps_its_lane SECONDS NETEM_ARGUMENT...
keeps_its_lane() {
	impair "$@" && ! has_logged "$returned" 1
}

pull_the_cable() {
	impair 5 loss 100% && logged 'on a lane' 2
}

# The connection has had a lane, so it keeps trying however the handshake fails.
# lose MESSAGE WAY SECONDS
lose() {
	logged 'on a lane' 1 && drop_roce "$LAB_NETDEV" ingress && logged "$returned" 1 &&
		drop_only "$LAB_NETDEV" "$2" "$1" && eventually has_dropped "$LAB_NETDEV" "$2" &&
		sleep "$3" && mend_wire "$LAB_NETDEV" && logged 'on a lane' 2
}

add_second_device() {
	rdma link add rxe1 type rxe netdev second
}

# A tunnel, since the addresses of a VLAN or the like would also be the first device's.
add_second_network() {
	[[ ! -e /sys/class/net/second ]] || return 0
	{
		modprobe ip_gre && ip link add second type gretap local "$LAB_ADDR" remote "$LAB_PEER_ADDR" &&
			ip address add "$second_net.${LAB_ADDR##*.}/24" dev second && ip link set second up &&
			prepare_wire second && add_second_device
	} || die "could not add a second device"
}

# Each device has one link, which is that of the connection on its network.
each_takes_its_own_device() {
	local ids

	ids=$(rdma resource show cm_id | grep 'state CONNECT')
	[[ $(grep -c . <<<"$ids") == 2 && $(grep -c "rxe0/.*dst-addr $LAB_PEER_ADDR:" <<<"$ids") == 1 &&
		$(grep -c "rxe1/.*dst-addr $second_peer:" <<<"$ids") == 1 ]]
}

# fail_second_device removed|cut
fail_second_device() {
	logged 'on a lane' 2 && each_takes_its_own_device || return
	if [[ $1 == removed ]]; then
		timeout 10 rdma link del rxe1 && logged "$second_peer.*$returned" 1 && add_second_device
	else
		drop_roce second ingress egress && logged "$second_peer.*$returned" 1 && mend_wire second
	fi && logged 'on a lane' 3 && each_takes_its_own_device && ! has_logged "$LAB_PEER_ADDR.*on TCP" 1
}

# The clients.

# outlives MOST_MS FAULT...: the echo goes on for as long as its standard input is open.
outlives() {
	local pause pauses addresses=("$LAB_PEER_ADDR")

	[[ $2 != fail_second_device ]] || addresses+=("$second_peer")
	pauses=$({ "${@:2}" >&2 || touch "$work/client.fault"; } |
		"${wrapped[@]}" SIDELANE_LOG="info:$log" "$build/tests/echo-client" "$port" "${addresses[@]}") || return
	echo "# $name: the longest pause was ${pauses/ / and } ms" >&"$report"
	[[ ! -e $work/client.fault ]] || return
	for pause in $pauses; do
		((pause < $1)) || return
	done
}

has_heard() {
	[[ $(<"$LAB_SYNC/$port-heard") == +(.)"$1" ]]
}

# speak_on_a_dead_link ACTION: its output is the input of last-words.
speak_on_a_dead_link() {
	local start words='first '

	[[ $1 != send* ]] || words+=last
	[[ $1 == send ]] || words+=' end'
	eventually grep -qs idle "$work/client.said" && has_heard 'first ' && ! has_logged "$returned" 1 &&
		drop_roce "$LAB_NETDEV" ingress egress || return
	start=${EPOCHREALTIME/./}
	echo go
	eventually has_heard "$words" && echo $(((${EPOCHREALTIME/./} - start) / 1000)) >"$work/client.pause"
}

# is_heard ACTION
is_heard() {
	speak_on_a_dead_link "$1" | "${wrapped[@]}" SIDELANE_LOG="info:$log" "$build/tests/last-words" \
		"$LAB_PEER_ADDR" "$port" "$1" >"$work/client.said" || return
	echo "# $name: it took $(<"$work/client.pause") ms" >&"$report"
	(($(<"$work/client.pause") < promised_ms))
}

# Each transaction adds one to a counter, so a lost or doubled statement shows.
pgbench_outlives_cuts() {
	local to=(-h "$LAB_PEER_ADDR" -p "$port" -U postgres) cut bench status=0

	copy_postgres && eventually "$postgres/pg_isready" -q "${to[@]}" &&
		"$postgres/psql" -Xq "${to[@]}" -c 'create table t as select 0 as n' || return
	printf '%s\n' 'begin;' 'update t set n = n + 1;' "select repeat('x', 20000);" 'commit;' >"$work/script.sql"
	"${wrapped[@]}" SIDELANE_LOG="info:$log" "$postgres/pgbench" "${to[@]}" -n -T "$server_limit" -f "$work/script.sql" \
		postgres >"$work/client.pgbench" &
	bench=$!
	for ((cut = 1; cut <= cuts && status == 0; cut++)); do
		cut_until_return $cut ingress egress || status=1
	done
	# It takes this for the end of its time.
	kill -ALRM $bench && wait $bench && ((status == 0)) &&
		grep -q 'failed transactions: 0 ' "$work/client.pgbench" || return
	echo "# pgbench: $(grep 'actually processed' "$work/client.pgbench")" >&"$report"
	[[ $("$postgres/psql" -XAt "${to[@]}" -c 'select n from t') == \
		"$(awk '/actually processed/ { print $NF }' "$work/client.pgbench")" ]]
}

# fault NAME SERVER CLIENT...: plays this guest's part, if the fault was asked for.
fault() {
	local name=$1

	[[ $name =~ $wanted ]] || return 0
	[[ $name != *'two devices'* ]] || add_second_network
	if [[ $side == server ]]; then
		"serve_$2" "$port"
		return
	fi
	rm -f "$work"/client.*
	: >"$log"
	check "nothing is lost when $name" step "$port" "${@:3}"
	mend_wire "$LAB_NETDEV"
}

port=7600
exec {report}>&1
[[ $side == server ]] || prepare_wire "$LAB_NETDEV"

fault "RoCE is lost inbound" echo outlives $promised_ms cut_until_return 1 ingress
fault "RoCE is lost outbound" echo outlives $promised_ms cut_until_return 1 egress
fault "RoCE is lost both ways" echo outlives $promised_ms cut_until_return 1 ingress egress
# Where TCP is harmed too, the pause is its own.
fault "the wire is poor" echo outlives 20000 impair 6 loss 3% delay 5ms 3ms reorder 20%
fault "RoCE is never cut, and the lane lasts a minute" echo outlives 20000 keeps_its_lane 60 loss 0%
fault "2 packets in 100 are lost, and the lane lasts" echo outlives 20000 keeps_its_lane 15 loss 2%
fault "the cable is pulled" echo outlives 20000 pull_the_cable
for action in send send+shutdown shutdown send+close send+exit; do
	fault "a sleeper wakes to $action on a dead link" file is_heard $action
done
for message in "${handshake[@]}"; do
	fault "${message/:/ on } is lost for a moment" echo outlives $handshake_ms lose "${message%:*}" "${message#*:}" 0
	fault "${message/:/ on } is lost for good" echo outlives $handshake_ms lose "${message%:*}" "${message#*:}" 3
done
for how in removed cut; do
	fault "one of two devices is $how" echo outlives $promised_ms fail_second_device $how
done
fault "RoCE is cut $cuts times under pgbench" postgres pgbench_outlives_cuts
finish
