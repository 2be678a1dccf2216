# The rows of bench/compare that set the shared-memory lane against loopback TCP, natively.
# shellcheck shell=bash
#
# It needs common.sh, measure.sh, and compare's rounds, median and spread.

: "${build:?}"

# A row runs host_PROGRAM with its arguments. The cores are the server's and the client's.
# shellcheck disable=SC2034
host_table=(
	# name          target  cores  program   arguments
	'ping-pong      15      0,1    sockperf  ping-pong'
	'messages       10      0,1    sockperf  throughput'
	'iperf3         2       0,1    iperf3'
	'redis-1        5       0,1    redis     -c 1'
	'redis-50       4       0,1    redis     -c 50'
	'redis-one-core 1       0,0    redis     -c 1'
	'redis-connect  0.95    0,1    redis     -c 1 -k 0'
	'idle           1       0,1    idle      1000'
)
readonly host_shim=$build/.libs/libsidelane-preload.so loopback=127.0.0.1

busy_ticks() {
	awk -v cores="$1" '$1 ~ /^cpu[0-9]/ && index("," cores ",", "," substr($1, 4) ",") {
		busy += $2 + $3 + $4 + $7 + $8 } END { print busy }' /proc/stat
}

# run_host_client COMMAND...: sets `ticks` and `packets` to what both cores and loopback spent.
run_host_client() {
	local status=0

	ticks=$(busy_ticks "$cores") packets=$(loopback_counter packets)
	timeout --foreground -k 2 "${run_limit:?}" "${as_client[@]}" "$@" </dev/null \
		>"${work:?}/client.out" 2>"$work/client.err" || status=$?
	ticks=$(($(busy_ticks "$cores") - ticks)) packets=$(($(loopback_counter packets) - packets))
	((status == 0)) || run_failed "the client failed with status $status" || return
	stop_server
}

# Each host_PROGRAM sets `rate`, per second, and `requests`. For the side `unix` it may do nothing.

host_sockperf() {
	local options=(--tcp -i "$loopback" -p "${port:?}")

	[[ $side != unix ]] || return 0
	start_server "${as_server[@]}" sockperf server "${options[@]}" || return
	# It keeps a record of every message, and needs to be told how many there may be.
	[[ $1 != ping-pong ]] || options+=(--full-rtt --mps 2000000)
	run_host_client sockperf "$1" "${options[@]}" -m 64 -t 1 || return
	requests=$(sed -nE 's/.*(Total Run.*SentMessages=|Total of )([0-9]+).*/\2/p' "$work/client.out")
	rate=$(awk '/percentile 50.000/ { print 1e6 / $NF } /Message Rate is/ { print $6 }' "$work/client.out")
}

# A request is one write of 128 KiB.
host_iperf3() {
	[[ $side != unix ]] || return 0
	start_server "${as_server[@]}" iperf3 -s -B "$loopback" -p "$port" || return
	run_host_client iperf3 -c "$loopback" -p "$port" -t 1 -f K || return
	read -r requests rate < <(awk '/receiver/ { split($3, span, "-"); print int($7 * span[2] / 128), $7 / 128 }' \
		"$work/client.out")
}

start_redis() {
	start_server "${as_server[@]}" "$work/redis-server" --bind "$loopback" --port "$port" \
		--unixsocket "$work/redis.sock" --save '' --dir "$work"
}

host_redis() {
	local to=(-h "$loopback" -p "$port")

	[[ $side != unix ]] || to=(-s "$work/redis.sock")
	# About a second's worth.
	requests=60000
	[[ $side != shm ]] || requests=300000
	[[ $* != *'-k 0'* ]] || requests=10000
	[[ $* != *'-c 50'* ]] || requests=$((3 * requests))
	start_redis && run_host_client redis-benchmark "${to[@]}" "$@" -n "$requests" -t get --csv || return
	rate=$(awk -F '"' '$2 == "GET" { print $4 }' "$work/client.out")
}

# host_measure shm|tcp|unix PROGRAM ARGUMENT...: makes one run and checks what carried it.
host_measure() {
	local side=$1 preload=(-u LD_PRELOAD) as_server as_client

	[[ $side != shm ]] || preload=(-u SIDELANE_MODE -u SIDELANE_LANES "LD_PRELOAD=$host_shim")
	as_server=(taskset -c "${cores%,*}" env "${preload[@]}")
	as_client=(taskset -c "${cores#*,}" env "${preload[@]}")
	rate='' requests=''
	next_port
	"host_$2" "${@:3}" || return
	[[ $side != unix || -n $rate ]] || return 0
	[[ $rate =~ ^[0-9.e+]+$ && $requests =~ ^[1-9][0-9]*$ ]] || run_failed "the client printed no rate" || return
	# Connections that short are meant to stay on TCP.
	[[ $side != shm || $* == *'-k 0'* ]] || ((packets < requests / 10)) ||
		run_failed "$packets packets crossed loopback for $requests requests"
}

# figure FORMAT NUMBERS: their median, or a dash.
figure() {
	# shellcheck disable=SC2059,SC2086 # The numbers are separate words.
	if [[ -n $2 ]]; then printf "$1" "$(median $2)"; else echo -; fi
}

print_host_row() {
	printf '%-15s %9s %9s %9s %6s %12s %7s %7s %7s %7s  %s\n' "$@"
}

# compare_on_host NAME TARGET CORES PROGRAM ARGUMENT...: prints the row, and fails if it misses.
compare_on_host() {
	local name=$1 target=$2 cores=$3 sides=(shm tcp unix) ratios=() verdict=ok
	local round side rate requests ticks packets ratio
	local -A rates=() costs=() last=()

	for ((round = 0; round < ${rounds:?}; round++)); do
		for side in "${sides[@]}"; do
			if ! host_measure "$side" "${@:4}"; then
				printf '%-15s FAILED on %s in round %d\n' "$name" "$side" $((round + 1))
				return 1
			fi
			[[ -n $rate ]] || continue
			last[$side]=$rate
			rates[$side]+=" $rate"
			costs[$side]+=" $(awk "BEGIN { print $ticks * 1e6 / $(getconf CLK_TCK) / $requests }")"
		done
		ratios+=("$(awk "BEGIN { print ${last[shm]} / ${last[tcp]} }")")
		# Every side takes every place in turn.
		sides=("${sides[@]:1}" "${sides[0]}")
		((round % 3 != 2)) || sides=("${sides[2]}" "${sides[1]}" "${sides[0]}")
	done
	ratio=$(median "${ratios[@]}")
	awk "BEGIN { exit !($ratio >= $target) }" || verdict=MISSED
	print_host_row "$name" "$(figure %.0f "${rates[shm]}")" "$(figure %.0f "${rates[tcp]}")" \
		"$(figure %.0f "${rates[unix]-}")" "$(printf %.2f "$ratio")" "$(spread "${ratios[@]}")" "$target" \
		"$(figure %.2f "${costs[shm]}")" "$(figure %.2f "${costs[tcp]}")" \
		"$(figure %.2f "${costs[unix]-}")" "$verdict"
	[[ $verdict == ok ]]
}

# Nanoseconds on a processor, of all threads of a process.
cpu_time() {
	cat /proc/"$1"/task/*/schedstat | awk '{ total += $1 } END { printf "%.0f\n", total }'
}

# compare_idle NAME TARGET CORES idle CONNECTIONS: eager mode gives each one a lane.
compare_idle() {
	local name=$1 target=$2 count=$5 seconds=5 deadline=$((SECONDS + 30)) verdict=ok client pid used lanes=0
	local as_server=(prlimit --nofile=$((8 * count)) env SIDELANE_MODE=eager "LD_PRELOAD=$host_shim")

	next_port
	start_redis || return
	pid=$(pgrep -P "${server:?}")
	timeout "$run_limit" "${as_server[@]}" redis-benchmark -h "$loopback" -p "$port" -c "$count" -I >/dev/null &
	client=$!
	while ((lanes < count && SECONDS < deadline)); do
		sleep 1
		lanes=$(grep -c memfd:sidelane "/proc/$pid/maps") || true
	done
	sleep 1
	used=$(cpu_time "$pid")
	sleep $seconds
	used=$(awk "BEGIN { printf \"%.2f\", ($(cpu_time "$pid") - $used) / 1e7 / $seconds }")
	kill "$client"
	wait "$client" || true
	stop_server
	((lanes == count)) && awk "BEGIN { exit !($used < $target) }" || verdict=MISSED
	printf '%-15s Redis with %d idle lanes uses %s%% of a core; the target is under %s%%  %s\n' \
		"$name" "$lanes" "$used" "$target" "$verdict"
	[[ $verdict == ok ]]
}

# compare_host_rows ROW...: each is a line of host_table. Appends those that fail to `failed`.
compare_host_rows() {
	local line row

	need_packages sockperf iperf3 redis-tools iproute2 procps
	start_measuring "$loopback"
	# This program is the server when called by that name, and its package starts no service.
	ln -s "$(command -v redis-check-rdb)" "$work/redis-server"
	print_host_row '' 'per' 'second:' '' '' '' '' 'CPU us' 'each:' '' ''
	print_host_row row Sidelane TCP Unix ratio spread target Sidelane TCP Unix ''
	for line; do
		read -ra row <<<"$line"
		if [[ ${row[3]} == idle ]]; then compare_idle "${row[@]}"; else compare_on_host "${row[@]}"; fi ||
			failed+=("${row[0]}")
	done
	echo
}
