#!/bin/bash
# Runs real programs and the examples over this host's RDMA device, and checks that it carried them.
set -uo pipefail
# shellcheck source=tests/support/tap.sh
. "$(dirname "$0")/support/tap.sh"
# shellcheck source=scripts/lib/measure.sh
. "$top/scripts/lib/measure.sh"

readonly blob_size=$((2 << 20))
direct=(env SIDELANE_MODE=direct LD_PRELOAD="$shim")
declare -A preload=([ours]=$library [stock]='')
start_measuring
head -c $blob_size /dev/urandom >"$work/blob"

# On iWARP, only those tests run in which one end has no TCP to fall back on.
carried() {
	is_iwarp || ((packets >= $1)) || run_failed "only $packets RDMA packets, where $1 are needed"
}

# stream PROGRAM SERVER_LIBRARY CLIENT_LIBRARY OPTION...: these report a wrong byte on stderr.
stream() {
	local run=("$1" -T v -S 3001 -C 30 -I 10 "${@:4}")

	next_port
	start_server env LD_PRELOAD="${preload[$2]}" "${run[@]}" -p "$port" -b "$address" &&
		run_client env LD_PRELOAD="${preload[$3]}" "${run[@]}" -p "$port" -s "$address" &&
		grep -q '^custom ' "$work/server.out" && grep -q '^custom ' "$work/client.out" &&
		[[ ! -s $work/server.err && ! -s $work/client.err ]] && carried 100
}

# beside_server COMMAND...: run_client for a server that never ends by itself.
beside_server() {
	local before status=0

	before=$(rdma_packets)
	timeout -k 2 "$run_limit" "$@" >"$work/client.out" 2>"$work/client.err" || status=$?
	packets=$(($(rdma_packets) - before))
	((status == 0)) || run_failed "the client failed with status $status" || return
	stop_server
}

copies_a_file() {
	next_port
	start_server env LD_PRELOAD="$library" rcopy -p "$port" &&
		beside_server env LD_PRELOAD="$library" rcopy "$work/blob" "$address:$work/copy" -p "$port" &&
		cmp "$work/blob" "$work/copy" && carried $((blob_size / largest_packet))
}

# rdma-core's udpong would fall back on UDP, so the packets show whose library ran.
plays_udpong() {
	next_port
	start_server env LD_PRELOAD="$library" udpong -T e -p "$port" -b "$address" &&
		beside_server "${udpong_client[@]}" -p "$port" -s "$address" &&
		grep -qE '^custom +900 +600 ' "$work/client.out" && carried 600 &&
		{ ((packets < 900)) || run_failed "$packets RDMA packets for 600 datagrams"; }
}

# runs_iperf3 OPTION...
runs_iperf3() {
	next_port
	start_server "${direct[@]}" iperf3 -s -1 -p "$port" &&
		run_client "${direct[@]}" iperf3 -c "$address" -p "$port" -n $((2 * blob_size)) "$@" &&
		grep -q receiver "$work/client.out" && carried $((blob_size / largest_packet))
}

runs_iperf2() {
	next_port
	start_server "${direct[@]}" iperf -s -B "$address" -p "$port" &&
		beside_server "${direct[@]}" iperf -c "$address" -p "$port" -P 2 -n $blob_size &&
		grep -q SUM "$work/client.out" && carried $((blob_size / largest_packet))
}

# runs_iperf3_on_udp SIZE: at a rate at which nothing should be lost.
runs_iperf3_on_udp() {
	local pieces=$((($1 + largest_packet - 1) / largest_packet)) arrived
	local count=$((1200 / pieces))

	next_port
	start_server "${direct[@]}" iperf3 -s -1 -p "$port" &&
		run_client "${direct[@]}" iperf3 -c "$address" -p "$port" -u -l "$1" -b $(($1 * 4 * count)) -k $count -J ||
		return
	arrived=$(grep -A 8 '"sum_received"' "$work/client.out" | sed -nE 's/.*"bytes":\s*([0-9]+).*/\1/p')
	((arrived >= $1 * count * 9 / 10)) || run_failed "only $arrived bytes arrived" || return
	carried 600
}

has_carried_since() {
	packets=$(($(rdma_packets) - $1))
	((packets >= $2))
}

# pings PACKETS WRAPPER...: for a second, which covers sockperf's warm-up, and then until RDMA has
# carried that many packets. The kernel carries the datagrams for as long as the device takes to open.
pings() {
	local before client replies

	before=$(rdma_packets)
	timeout --foreground 90 "${@:2}" sockperf ping-pong -i "$address" -p "$port" -t 80 --mps 2000 -m 6000 \
		--data-integrity >"$work/client.out" 2>&1 &
	client=$!
	eventually grep -q 'Starting test' "$work/client.out" && sleep 1 && eventually has_carried_since "$before" "$1"
	kill -INT "$client"
	wait "$client"
	replies=$(sed -nE 's/.*Total Run.*ReceivedMessages=([0-9]+).*/\1/p' "$work/client.out")
	((${replies:-0} >= 20)) || run_failed "sockperf got ${replies:-no} replies" || return
	grep -q '# dropped messages = 0;' "$work/client.out" || run_failed "sockperf lost messages" || return
	carried "$1"
}

answers_both_kinds_of_udp_client() {
	next_port
	start_server "${direct[@]}" sockperf server -i "$address" -p "$port" && pings 200 "${direct[@]}" &&
		pings 0 env && stop_server &&
		{ ((packets < 100)) || run_failed "$packets RDMA packets for a plain client"; }
}

stays_on_tcp_for_iwarp() {
	socat_echo env SIDELANE_MODE=eager SIDELANE_LANES=rdma SIDELANE_LOG=info LD_PRELOAD="$shim" &&
		grep -q 'on TCP (iwarp)' "$work/client.err"
}

# socat_client WRAPPER...: sends the blob to an echo server, and compares what comes back.
socat_client() {
	beside_server "$@" socat -t 30 - "TCP4:$address:$port" <"$work/blob" &&
		cmp "$work/blob" "$work/client.out"
}

# socat_echo WRAPPER...
socat_echo() {
	next_port
	start_server "$@" socat -t 30 "TCP4-LISTEN:$port,bind=$address" EXEC:cat && socat_client "$@"
}

echoes_over_rdma() {
	socat_echo "${direct[@]}" && carried $((2 * blob_size / largest_packet))
}

stays_with_the_kernel() {
	socat_echo env "$@" LD_PRELOAD="$shim" && ((packets == 0))
}

# example PROGRAM EXPECTED_OUTPUT ARGUMENT...
example() {
	beside_server "$stage/$1" "$address" "$port" "${@:3}" &&
		[[ $(<"$work/client.out") == "$2" ]] && carried 1
}

with_echo_server() {
	next_port
	start_server "$stage/echo-server" "$address" "$port" && "$@"
}

explains_a_refusal() {
	next_port
	! "$stage/early-reply" "$address" "$port" text 2>"$work/client.err" &&
		grep -q 'nothing listens.*Connection refused' "$work/client.err"
}

# First, since an earlier connection's last packets would count against it.
check "with no lanes allowed, RDMA is not touched" stays_with_the_kernel SIDELANE_LANES=none
for program in rstream riostream; do
	for mode in b n a; do
		! is_quick || [[ $program$mode == rstreamb ]] || { is_iwarp && [[ $mode == b ]]; } || continue
		check "$program -T $mode against itself" stream $program ours ours -T $mode
		check "$program -T $mode against a stock server" stream $program stock ours -T $mode
		# A stock client in this mode fails against its own server too.
		[[ $mode == a ]] ||
			check "$program -T $mode against a stock client" stream $program ours stock -T $mode
	done
done
! is_quick || check "riostream -T n against a stock server" stream riostream stock ours -T n
in_full check "rstream of 5000 bytes against a stock server" stream rstream stock ours -S 5000 -C 20 -I 20
in_full check "rstream of 5000 bytes against a stock client" stream rstream ours stock -S 5000 -C 20 -I 20
in_full check "rstream of small messages against a stock server" stream rstream stock ours -S 9 -C 2000 -I 2
in_full check "rstream of huge messages against a stock client" stream rstream ours stock -S 1500001 -C 1 -I 2
in_full check "rstream -T r" stream rstream ours ours -T r
check "rcopy copies a file intact" copies_a_file
check "the echo-server example, for a client in direct mode" with_echo_server socat_client "${direct[@]}"
check "the early-reply example" with_echo_server example early-reply hello hello
check "the early-reply example explains a refusal" explains_a_refusal
next_port
check "the place example" example place placed placed
if is_iwarp; then
	check "a connection that would have a lane names iWARP as the reason" stays_on_tcp_for_iwarp
	finish
	exit
fi
check "udpong -T e runs over UD" plays_udpong
check "iperf3 -u in direct mode" runs_iperf3_on_udp 1200
in_full check "iperf3 -u in direct mode, with the largest datagrams" runs_iperf3_on_udp 65507
check "sockperf's UDP server answers a client in direct mode, and a plain one" answers_both_kinds_of_udp_client
check "iperf3 in direct mode" runs_iperf3
in_full check "iperf3 in direct mode, reversed on three streams with sendfile" runs_iperf3 -R -P 3 -Z
in_full check "iperf2 in direct mode" runs_iperf2
check "socat in direct mode" echoes_over_rdma
check "the many-peers example" example many-peers '20 peers were answered, and their squares add up to 2470'
finish
