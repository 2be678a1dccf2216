# The rows that time Sidelane over RDMA, against rdma-core's rsocket, bare verbs and its own API.
# shellcheck shell=bash disable=SC2154 # bench/compare and its libraries set the variables.
#
# A shared host changes speed from one second to the next, so the runs are short and the rounds many.

# rstream's size, count and iterations, which counts.sh uses too.
declare -rA rstream_work=([round-trip]='64 1 4000' [stream]='64 20000 1' [bulk]='65536 60 1')

section rdma rdma ibverbs-providers rdmacm-utils perftest
row round-trip '>=1' 'rstream, 64 B round trip' against rdma-core rstream "${rstream_work[round-trip]}"
row stream '>=10' 'rstream, 64 B sends in a row' against rdma-core rstream "${rstream_work[stream]}"
row bulk '>=1.1' 'rstream, 64 KiB sends' against rdma-core rstream "${rstream_work[bulk]}"
row bulk-verbs '>=0.9' '64 KiB sends, against ib_write_bw' against verbs bulk "${rstream_work[bulk]}"
row first-reply '>=1.5' 'From connect to first reply' against rdma-core first_reply 15
row shim-round-trip '>=0.95' 'The shim against our API, 64 B round trip' against api command latency 64 0.5
row shim-bulk '>=0.95' 'The shim against our API, 64 KiB sends' against api command throughput 65536 2
row udp-round-trip '>=0.8' 'UDP in direct mode against our API, 64 B round trip' against api datagrams 64
row udp-kernel '' "UDP in direct mode against the kernel's, 64 B round trip" against kernel datagrams 64
row udp-largest '' "UDP in direct mode against the kernel's, 65,507 B round trip" against kernel datagrams 65507
row idle-rpoll '>=10' 'Round trip among 1,000 idle, rpoll' among_idle rpoll 1000
row idle-repoll '>=10' 'Round trip among 1,000 idle, repoll' among_idle repoll 1000

# side_library [client|server]: prints what to preload for `side`, at that end.
side_library() {
	[[ $side != sidelane || ${only_end-${1-}} != "${1-}" ]] || echo "$library"
}

# packets_for BYTES
packets_for() {
	echo $((($1 + largest_packet - 1) / largest_packet))
}

# Each rdma_PROGRAM sets `microseconds`, and `needed` to the fewest packets that the run could take.

# rdma_rstream SIZE COUNT ITERATIONS: each iteration sends COUNT messages each way, and the time is
# for one. Given these three options, rstream reports a failed transfer in its exit status.
rdma_rstream() {
	local rstream=("${program-rstream}" -p "$port" -S "$1" -C "$2" -I "$3")

	start_server env "LD_PRELOAD=${also_preload-} $(side_library server)" "${rstream[@]}" -b "$address" || return
	run_client env "LD_PRELOAD=${also_preload-} $(side_library client)" "${rstream[@]}" -s "$address" || return
	grep -q '^custom ' "$work/server.out" || run_failed "the server printed no result" || return
	microseconds=$(awk '$1 == "custom" { print $NF }' "$work/client.out")
	needed=$((2 * $3 * $(packets_for $(($1 * $2)))))
}

# rdma_bulk SIZE COUNT ITERATIONS: ib_write_bw sends as many messages as rstream's two ends do.
rdma_bulk() {
	local count=$((2 * $2 * $3))
	local write_bw=(ib_write_bw -R -F -N -p "$port" -s "$1" -n "$count")

	[[ $side == verbs ]] || { rdma_rstream "$@"; return; }
	start_server "${write_bw[@]}" && run_client "${write_bw[@]}" "$address" || return
	microseconds=$(awk -v size="$1" '$1 == size && $4 > 0 { print size / $4 / 1.048576 }' "$work/client.out")
	needed=$(packets_for $((count * $1)))
}

# rdma_first_reply CONNECTIONS
rdma_first_reply() {
	local program=(env "LD_PRELOAD=$(side_library)" "$programs/first-reply")

	start_server "${program[@]}" -s "$address" "$port" "$1" || return
	run_client "${program[@]}" -c "$address" "$port" "$1" || return
	microseconds=$(<"$work/client.out")
	needed=$((2 * $1))
}

# reported NAME: a value in the client's JSON.
reported() {
	sed -nE "s/.*\"$1\": *\"?([^\",} ]+).*/\1/p" "$work/client.out" | head -n 1
}

# rdma_command latency|throughput SIZE SECONDS
rdma_command() {
	local bench=(env SIDELANE_LANES=rdma "$build/tools/sidelane" bench -p "$port") over=rdma seconds=$3

	[[ $side != api ]] || over=rsocket
	start_server "${bench[@]}" -s -B "$address" -1 || return
	run_client "${bench[@]}" "$address" --test "$1" --over $over -l "$2" -t "$seconds" -J || return
	if [[ $side != api ]] && ! { [[ $(reported carrier) == rdma ]] && holds "$(reported lane_share) + 0 > 0.9"; }; then
		run_failed "the carrier was '$(reported carrier)', and the lane's share '$(reported lane_share)'"
		return
	fi
	if [[ $1 == latency ]]; then
		microseconds=$(reported p50)
	else
		microseconds=$(calculate "1e6 * $2 / $(reported bytes_per_second)")
	fi
	needed=$(packets_for "$(calculate "int(0.9 * $seconds * $(reported messages_per_second) * $2)")")
}

# rdma_datagrams SIZE: sidelane bench fails unless RDMA has carried every datagram that it should.
rdma_datagrams() {
	local bench=("$build/tools/sidelane" bench -p "$port")
	local -A over=([sidelane]=udp-rdma [api]=dgram [kernel]=udp)

	start_server "${bench[@]}" -s -B "$address" -1 || return
	run_client "${bench[@]}" "$address" --over "${over[$side]}" -l "$1" -t 0.5 -J || return
	microseconds=$(reported p50) needed=0
	[[ $side == kernel ]] || needed=$((2 * $(reported messages) * $(packets_for "$1")))
}

# took_rdma SENT NEEDED: both are packets.
took_rdma() {
	is_iwarp || (($1 >= $2)) || run_failed "the run needs $2 RDMA packets, and the device sent $1"
}

# rdma_run PROGRAM ARGUMENT...: makes one run and checks that it counts.
rdma_run() {
	local microseconds='' needed

	next_port
	"rdma_$1" "${@:2}" || return
	# A library that cannot be preloaded shows only as the loader's complaint.
	[[ ! -s $work/server.err && ! -s $work/client.err ]] || run_failed "the run wrote to standard error" || return
	sample time "$microseconds" && took_rdma "$packets" "$needed"
}

# against PEER PROGRAM ARGUMENT...
against() {
	alternate "sidelane $1" rdma_run "${@:2}" && compare '' time ' us' 'peer / ours' "$target"
}

# start_among_idle PROGRAM [WRAPPER...]: starts a client named after `side`, and a server for it.
start_among_idle() {
	local limit=(prlimit "--nofile=$(fd_limit)")

	next_port
	start_live "$side-server" "${limit[@]}" env "LD_PRELOAD=$library" "$programs/among-idle" -s "$address" "$port"
	await_listener "${live[$side-server]}" || return
	start_live "$side" "${limit[@]}" "${@:2}" env "LD_PRELOAD=${also_preload-} $(side_library)" "$1" -c "$address" "$port"
}

# among_idle_run rpoll|repoll
among_idle_run() {
	local wait=$1 before

	[[ $side == sidelane ]] || wait=rpoll
	before=$(rdma_packets)
	ask "$side" "$wait" 300 && sample time "${answer[us]}" || return
	took_rdma $(($(rdma_packets) - before)) $((2 * answer[round_trips]))
}

# among_idle rpoll|repoll CONNECTIONS
among_idle() {
	local side

	for side in sidelane rdma-core; do
		[[ -v live[$side] ]] || start_among_idle "$programs/among-idle" || return
	done
	ask sidelane idle "$2" && ask rdma-core idle "$2" && alternate 'sidelane rdma-core' among_idle_run "$1" &&
		compare '' time ' us' 'peer / ours' "$target" "Against rsocket's rpoll"
}
