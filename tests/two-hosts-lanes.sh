#!/bin/bash
# Tests lanes on a real wire. Run it in both guests of a pair: as `client` and as `server`.
# It needs iperf3, redis-tools and socat, which `tests/servers.sh --prepare` installs.
set -uo pipefail
# shellcheck source=tests/support/tap.sh
. "$(dirname "$0")/support/tap.sh"
# shellcheck source=scripts/lib/measure.sh
. "$top/scripts/lib/measure.sh"
# shellcheck source=tests/support/pair.sh
. "$top/tests/support/pair.sh"
# shellcheck source=tests/faults/wire.sh
. "$top/tests/faults/wire.sh"

readonly requests=20000 blob_size=$((1 << 20))
# A slow host's emulated pair answers only some 200 requests a second.
readonly redis_limit=400
server_limit=$((listen_limit + redis_limit + exit_limit))
unset SIDELANE_MODE SIDELANE_LANES SIDELANE_LOG
auto=(env LD_PRELOAD="$shim")
eager=(env SIDELANE_MODE=eager LD_PRELOAD="$shim")
# No segment carries more: the MTU less the shortest IP and TCP headers.
largest_segment=$(($(<"/sys/class/net/$LAB_NETDEV/mtu") - 40))

# serve_echo STEP LISTEN_TYPE WRAPPER...: a larger block could fill the pipe, which only the blocked
# socat would empty.
serve_echo() {
	serve "$1" "${@:3}" socat -b 4096 -t 100 "$2:$port" PIPE
	[[ ! -s $work/server.err ]] || { cat "$work/server.err" >&2 && failures=$((failures + 1)); }
}

# protect OURS THEIRS: has the host encrypt all TCP between the two addresses. RoCE is UDP.
protect() {
	local key

	key=0x$(printf %032d 1)
	ip xfrm state add src "$1" dst "$2" proto esp spi 256 enc aes "$key" auth sha256 "$key" &&
		ip xfrm state add src "$2" dst "$1" proto esp spi 256 enc aes "$key" auth sha256 "$key" &&
		ip xfrm policy add src "$1" dst "$2" proto tcp dir out tmpl proto esp &&
		ip xfrm policy add src "$2" dst "$1" proto tcp dir in tmpl proto esp
}

start_ipsec() {
	{ protect "$LAB_ADDR" "$LAB_PEER_ADDR" && protect "$LAB_ADDR6" "$LAB_PEER_ADDR6"; } ||
		die "could not set up IPsec"
}

stop_ipsec() {
	{ ip xfrm policy flush && ip xfrm state flush; } || die "could not remove IPsec"
}

server_side() {
	# This program is the server when it is called by that name.
	ln -s /usr/bin/redis-check-rdb "$work/redis-server"
	in_full serve redis "${auto[@]}" "$work/redis-server" --bind "$LAB_ADDR" --port "$port" \
		--protected-mode no --save '' --dir "$work"
	in_full serve iperf3 "${auto[@]}" iperf3 -s -B "$LAB_ADDR" -p "$port"
	serve_echo ipv6 TCP6-LISTEN "${eager[@]}"
	in_full serve_echo plain-server TCP4-LISTEN env
	in_full serve_echo plain-client TCP4-LISTEN "${auto[@]}"
	start_ipsec
	serve_echo ipsec TCP4-LISTEN "${eager[@]}"
	in_full serve_echo ipsec6 TCP6-LISTEN "${eager[@]}"
	in_full serve_echo bypass TCP4-LISTEN "${eager[@]}" SIDELANE_BYPASS_IPSEC=on
	stop_ipsec
	serve_echo cut TCP4-LISTEN "${eager[@]}"
	# A quick run keeps the device, for two-hosts.sh to use next.
	! is_quick || return 0
	rdma link del rxe0 || die "could not delete the RDMA device"
	serve_echo absent TCP4-LISTEN "${auto[@]}"
}

# Sets `segments` to how many this host's TCP has sent, over IPv4 and IPv6. It starts no process,
# so that it is prompt beside a busy client.
count_segments() {
	local line protocol

	while read -r protocol line; do
		[[ $protocol != Tcp: ]] || read -r _ _ _ _ _ _ _ _ _ _ segments _ <<<"$line"
	done </proc/net/snmp
}

# lane_share WHAT ON_TCP TOTAL: prints the share, and sets `on_lane`.
lane_share() {
	on_lane=$(($2 < $3 ? $3 - $2 : 0))
	echo "# at least $((100 * on_lane / $3))% of $1 left TCP ($on_lane of $3)" >&"$report"
}

# With no pipelining, each request on TCP takes a segment of its own.
redis_leaves_tcp() {
	local to=(-h "$LAB_PEER_ADDR" -p "$port") before

	count_segments
	before=$segments
	timeout -k 2 $redis_limit "${auto[@]}" redis-benchmark "${to[@]}" -c 4 -n $requests --csv incr counter ||
		return
	count_segments
	lane_share "the Redis requests" $((segments - before)) $requests
	[[ $(timeout 10 redis-cli "${to[@]}" get counter) == "$requests" ]] ||
		{ echo "the counter is not $requests" && return 1; }
	((4 * on_lane >= 3 * requests))
}

# Copies iperf3's report as it comes, and sets `late_bytes` and `late_segments` for the intervals
# after the fifth second. Their ends drift a little on a busy host.
follow_iperf3() {
	local line before interval='-([0-9]+)\.([0-9]{2}) +sec +([0-9.]+) ([KMG]?)Bytes'
	local -A unit=([Bytes]=1 [KBytes]=$((1 << 10)) [MBytes]=$((1 << 20)) [GBytes]=$((1 << 30)))
	local amounts=0

	count_segments
	before=$segments
	while IFS= read -r line; do
		echo "$line"
		[[ $line != *sender* && $line != *receiver* && $line =~ $interval ]] || continue
		count_segments
		if ((10#${BASH_REMATCH[1]}${BASH_REMATCH[2]} < 550)); then
			before=$segments
		else
			amounts+=" + ${BASH_REMATCH[3]} * ${unit[${BASH_REMATCH[4]}Bytes]}"
		fi
	done
	late_segments=$((segments - before))
	late_bytes=$(awk "BEGIN { printf \"%.0f\", $amounts }")
}

iperf3_leaves_tcp() {
	follow_iperf3 < <(timeout -k 2 "$run_limit" "${auto[@]}" \
		iperf3 -c "$LAB_PEER_ADDR" -p "$port" -t 10 --forceflush)
	wait $! && ((late_bytes > 0)) || return
	lane_share "iperf3's bytes in the last 5 s" $((late_segments * largest_segment)) "$late_bytes"
	((10 * on_lane > 9 * late_bytes))
}

# echoes TO WRAPPER...: pauses halfway, so that auto mode has had time to try a move. socat's
# patience outlasts the time limit, so a lost half-close is a failure.
echoes() {
	{ cat "$work/blob" && sleep 1.5 && cat "$work/blob"; } |
		timeout -k 2 "$run_limit" "${@:2}" socat -t 100 - "$1:$port" >"$work/echoed" &&
		cat "$work/blob" "$work/blob" | cmp - "$work/echoed" && [[ ! -s $work/client.err ]]
}

echoes_on_a_lane() {
	local sent=$((2 * blob_size)) before packets

	count_segments
	before=$segments packets=$(rdma_packets)
	echoes "$@" || return
	count_segments
	packets=$(($(rdma_packets) - packets)) segments=$((segments - before))
	echo "the $sent bytes were right, and took $packets RDMA packets and $segments TCP segments"
	((packets >= sent * 3 / 4 / largest_packet && segments * largest_segment < sent / 4))
}

stays_under_ipsec() {
	local packets

	packets=$(rdma_packets)
	rm -f "$work/ipsec.log"
	echoes "$1" "${eager[@]}" SIDELANE_LOG="info:$work/ipsec.log" && cat "$work/ipsec.log" &&
		grep -q 'on TCP (ipsec)' "$work/ipsec.log" && (($(rdma_packets) - packets < blob_size / largest_packet / 4))
}

# The second half is written into a lane whose answers no longer arrive.
outlives_its_lane() {
	local status=0 start

	{
		cat "$work/blob" && eventually grep -qs 'on a lane' "$work/client.log" &&
			drop_roce "$LAB_NETDEV" ingress && echo $SECONDS >"$work/cut" && cat "$work/blob"
	} |
		timeout -k 2 "$run_limit" "${eager[@]}" SIDELANE_LOG="info:$work/client.log" \
			socat -t 100 - "$1:$port" >"$work/echoed" || status=$?
	mend_wire "$LAB_NETDEV"
	start=$(<"$work/cut")
	echo "# the echo ended $((SECONDS - start)) s after RoCE was cut" >&"$report"
	((status == 0)) && cat "$work/blob" "$work/blob" | cmp - "$work/echoed" &&
		grep -q 'on a lane (rdma)' "$work/client.log" &&
		grep -qE 'on TCP \((link|stalled|peer)\)' "$work/client.log"
}

client_side() {
	local ipv4=TCP4:$LAB_PEER_ADDR

	# A step's own output is shown only if it fails.
	exec {report}>&1
	prepare_wire "$LAB_NETDEV"
	head -c $blob_size /dev/urandom >"$work/blob"
	in_full check "three quarters of Redis's requests leave TCP" step redis redis_leaves_tcp
	in_full check "over 90% of iperf3's later bytes are on a lane" step iperf3 iperf3_leaves_tcp
	check "an eager echo over IPv6 uses a lane" step ipv6 echoes_on_a_lane "TCP6:[$LAB_PEER_ADDR6]" "${eager[@]}"
	in_full check "a wrapped client works with a plain server" step plain-server echoes "$ipv4" "${auto[@]}"
	in_full check "a plain client works with a wrapped server" step plain-client echoes "$ipv4" env
	start_ipsec
	check "a connection under IPsec stays on TCP" step ipsec stays_under_ipsec "$ipv4"
	in_full check "so does one over IPv6" step ipsec6 stays_under_ipsec "TCP6:[$LAB_PEER_ADDR6]"
	in_full check "unless both ends may bypass IPsec" step bypass echoes_on_a_lane "$ipv4" \
		"${eager[@]}" SIDELANE_BYPASS_IPSEC=on
	stop_ipsec
	check "an echo is whole although RoCE is cut in the middle" step cut outlives_its_lane "$ipv4"
	in_full check "a wrapped pair works once the server has no RDMA device" step absent echoes "$ipv4" "${auto[@]}"
}

port=7500
if [[ ${1-} == server ]]; then server_side; else client_side; fi
finish
