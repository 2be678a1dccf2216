# The rows that set the shared-memory lane against loopback TCP, with each end pinned to a core.
# shellcheck shell=bash disable=SC2154 # bench/compare and its libraries set the variables.

# The cores are the server's and the client's.
section host host sockperf iperf3 redis-tools iproute2
row ping-pong '>=20' 'sockperf, 64 B round trip' against_tcp 0,1 sockperf ping-pong
row messages '>=15' 'sockperf, 64 B messages' against_tcp 0,1 sockperf throughput
row iperf3 '>=3' 'iperf3, writes of 128 KiB' against_tcp 0,1 iperf3
row redis-1 '>=8' 'Redis GET, 1 client' against_tcp 0,1 redis -c 1
row redis-50 '>=6' 'Redis GET, 50 clients' against_tcp 0,1 redis -c 50
row bridge-1 '>=8' 'Redis GET between two containers, 1 client' against_tcp 0,1 bridge 1
row bridge-50 '>=5' 'Redis GET between two containers, 50 clients' against_tcp 0,1 bridge 50
row redis-one-core '>=1' 'Redis GET, both on one core' against_tcp 0,0 redis -c 1
row redis-connect '>=0.95' 'Redis GET, a connection each' against_tcp 0,1 redis -c 1 -k 0
row visits-1 '>=0.95' 'Connections of one 64 B round trip' against_tcp 0,1 visits 1
row visits-10 '>=1.2' 'Connections of 10 round trips' against_tcp 0,1 visits 10
row visits-50 '>=2.5' 'Connections of 50 round trips' against_tcp 0,1 visits 50
row visits-100 '>=4' 'Connections of 100 round trips' against_tcp 0,1 visits 100
row idle '<1' 'Redis with 1,000 idle lanes, % of a core' idle_redis 1000

busy_ticks() {
	awk -v cores="$1" '$1 ~ /^cpu[0-9]/ && (cores == "any" || index("," cores ",", "," substr($1, 4) ",")) {
		busy += $2 + $3 + $4 + $7 + $8 } END { print busy }' /proc/stat
}

# run_host_client COMMAND...: sets `ticks` and `packets` to what the cores and loopback spent. Then
# it stops the server, unless `keep_server` is set.
run_host_client() {
	local status=0

	ticks=$(busy_ticks "$cores") packets=$(loopback_counter packets)
	timeout --foreground -k 2 "$run_limit" "${as_client[@]}" "$@" </dev/null \
		>"$work/client.out" 2>"$work/client.err" || status=$?
	ticks=$(($(busy_ticks "$cores") - ticks)) packets=$(($(loopback_counter packets) - packets))
	((status == 0)) || run_failed "the client failed with status $status" || return
	[[ -v keep_server ]] || stop_server
}

# Each host_PROGRAM sets `rate`, per second, and `requests`. It sets `most_packets` if lanes may
# leave more than one packet in ten requests to loopback, and `cpu` if it has its own measure of
# the microseconds for a request.

host_sockperf() {
	local options=(--tcp -i "$address" -p "$port")

	start_server "${as_server[@]}" sockperf server "${options[@]}" || return
	# It keeps a record of every message, and needs to be told how many there may be.
	[[ $1 != ping-pong ]] || options+=(--full-rtt --mps 2000000)
	run_host_client sockperf "$1" "${options[@]}" -m 64 -t 1 || return
	requests=$(sed -nE 's/.*(Total Run.*SentMessages=|Total of )([0-9]+).*/\2/p' "$work/client.out")
	rate=$(awk '/percentile 50.000/ { print 1e6 / $NF } /Message Rate is/ { print $6 }' "$work/client.out")
}

# A request is one write of 128 KiB.
host_iperf3() {
	start_server "${as_server[@]}" iperf3 -s -B "$address" -p "$port" || return
	run_host_client iperf3 -c "$address" -p "$port" -t 1 -f K || return
	read -r requests rate < <(awk '/receiver/ { split($3, span, "-"); print int($7 * span[2] / 128), $7 / 128 }' \
		"$work/client.out")
}

# Sets `redis` to the command. The program is the server when called by that name, and its package
# starts no service.
configure_redis() {
	ln -sf "$(command -v redis-check-rdb)" "$work/redis-server"
	redis=("${as_server[@]}" "$work/redis-server" --bind "$address" --port "$port"
		--unixsocket "$work/redis.sock" --save '' --dir "$work")
}

start_redis() {
	configure_redis
	start_server "${redis[@]}"
}

host_redis() {
	local to=(-h "$address" -p "$port")

	[[ $side != unix ]] || to=(-s "$work/redis.sock")
	# About a second's worth.
	requests=60000
	[[ $side != shm ]] || requests=300000
	# Connections of one request stay on TCP.
	[[ $* != *'-k 0'* ]] || requests=10000 most_packets=any
	[[ $* != *'-c 50'* ]] || requests=$((3 * requests))
	start_redis && run_host_client redis-benchmark "${to[@]}" "$@" -n "$requests" -t get --csv || return
	rate=$(awk -F '"' '$2 == "GET" { print $4 }' "$work/client.out")
}

# host_bridge CLIENTS
host_bridge() {
	local preload=''

	requests=$((60000 * ($1 > 1 ? 3 : 1)))
	[[ $side != shm ]] || preload=$work/${shim##*/} requests=$((5 * requests))
	configure_redis
	as_client=("${on_own_host[@]}")
	run_host_client "$top/bench/lib/redis-on-bridge" "$work" "$preload" -c "$1" -n $requests -t get --csv || return
	rate=$(awk -F '"' '$2 == "GET" { print $4 }' "$work/client.out")
	packets=$(awk '$1 == "packets" { print $2 }' "$work/client.out")
}

# host_visits ROUND-TRIPS: a request is a whole connection.
host_visits() {
	start_server "${as_server[@]}" "$programs/visits" -s "$address" "$port" &&
		run_host_client "$programs/visits" -c "$address" "$port" "$1" || return
	read -r requests rate <"$work/client.out"
	# On TCP a connection takes up to 8 packets to open and close, and 2 for each round trip. Lanes
	# may leave TCP the first 2 or 3 round trips, and a quarter of all.
	most_packets=$((requests * (13 + $1 / 2)))
}

# host_run CORES|any PROGRAM ARGUMENT...: makes one run on shm, tcp or unix, and checks what carried it.
host_run() {
	local cores=$1 as_server=(env) as_client rate='' requests='' most_packets='' cpu='' ticks packets

	[[ $side != shm ]] || as_server+=("LD_PRELOAD=$work/${shim##*/}")
	as_client=("${as_server[@]}")
	if [[ $cores != any ]]; then
		as_server=(taskset -c "${cores%,*}" "${as_server[@]}")
		as_client=(taskset -c "${cores#*,}" "${as_client[@]}")
	fi
	next_port
	"host_$2" "${@:3}" && sample rate "$rate" && sample requests "$requests" || return
	sample cpu "${cpu:-$(calculate "$ticks * 1e6 / $(getconf CLK_TCK) / $requests")}" || return
	[[ $side != shm || $most_packets == any ]] || ((packets < ${most_packets:-requests / 10})) ||
		run_failed "$packets packets crossed loopback for $requests requests"
}

# against_tcp CORES|any PROGRAM ARGUMENT...
against_tcp() {
	local sides='shm tcp' notes

	[[ $2 != redis ]] || sides+=' unix'
	copy_for_others "$shim" && alternate "$sides" host_run "$@" || return
	notes="CPU us each: $(figure shm cpu), TCP $(figure tcp cpu)"
	[[ $2 != redis ]] || notes+=". Unix socket: $(figure unix rate)/s, $(figure unix cpu) us"
	compare '' rate /s 'ours / peer' "$target" "$notes"
}

# cpu_time PID...: nanoseconds on a processor, of all their threads.
cpu_time() {
	local pid

	for pid; do
		cat /proc/"$pid"/task/*/schedstat
	done | awk '{ total += $1 } END { printf "%.0f\n", total }'
}

# idle_redis CONNECTIONS: eager mode gives each one a lane.
idle_redis() {
	local count=$1 seconds=5 deadline=$((SECONDS + 30)) pid used lanes=0
	local as_server=(prlimit --nofile=$((8 * count)) env SIDELANE_MODE=eager SIDELANE_IDLE=never "LD_PRELOAD=$shim")

	next_port
	start_redis || return
	pid=$(pgrep -P "$server")
	start_live client "${as_server[@]}" redis-benchmark -h "$address" -p "$port" -c "$count" -I
	while ((lanes < count && SECONDS < deadline)); do
		sleep 1
		lanes=$("$build/tools/sidelane" stat --pid "$pid" | awk '$5 == "shm" { n++ } END { print n + 0 }')
	done
	((lanes == count)) || run_failed "$lanes of $count connections got a lane" || return
	sleep 1
	used=$(cpu_time "$pid")
	sleep $seconds
	used=$(calculate "($(cpu_time "$pid") - $used) / 1e7 / $seconds")
	stop_live
	stop_server
	judge '' '' '' "$used" '' "$target"
}
