# The rows that weigh the shared-memory lane's CPU time against loopback TCP's, under ordinary loads.
# shellcheck shell=bash disable=SC2154,SC2034 # These are runs for host.sh, and share its variables.

section sweep host redis-tools
for pace in 100 1000 2000 5000 10000; do
	row "paced-$pace" '<=1' "Redis, $pace requests a second" sweep_point paced $pace
done
row saturated '<=1' 'Redis, each request as soon as it can' sweep_point saturated

section load host
for pace in 35 70; do
	row "pauses-$pace" '<=1' "Round trips $pace µs apart" against_tcp_by_cpu load pauses $pace
done
for pace in 200 600; do
	row "pauses-$pace" '<=0.9' "Round trips $pace µs apart" against_tcp_by_cpu load pauses $pace
done
row downloads '<=0.9' 'One 8 MB download for each connection' against_tcp_by_cpu load downloads
row crowd '<=0.7' '10,000 busy connections' busy_crowd 10000
section load host redis-tools
row plain-peers '<=1.03' 'Redis alone under the shim, with 50 plain clients' against_tcp_by_cpu plain_peers

# run_load LOAD...: runs bench/load against the server that has been started.
run_load() {
	local words

	run_host_client prlimit "--nofile=$(fd_limit)" "$programs/load" "$address" "$port" \
		"$(pgrep -P "$server")" "$@" || return
	read -ra words <"$work/client.out"
	take_answer "${words[@]}"
	requests=${answer[requests]} rate=${answer[rate]} cpu=${answer[cpu]}
	sample p50 "${answer[p50]}" && sample p99 "${answer[p99]}" && sample slowest "${answer[slowest]}"
}

# A lane leaves TCP the first hundred calls of the warm-up, or of the run.
host_sweep() {
	start_redis && run_load "$@" || return
	most_packets=$((150 + requests / 10))
}

host_load() {
	start_server prlimit "--nofile=$(fd_limit)" "${as_server[@]}" "$programs/load-server" "$address" "$port" &&
		run_load "$@" || return
	case $1 in
	# On TCP a download takes over 120 packets of 64 KiB, and their acknowledgements.
	downloads) most_packets=$((60 * requests)) ;;
	# The row counts the lanes instead.
	crowd) most_packets=any && { [[ $side != shm ]] || sample lanes "${answer[lanes]}"; } ;;
	*) most_packets=$((150 + requests / 10)) ;;
	esac
}

# The server's CPU time alone, from the first request.
host_plain_peers() {
	local pid before

	requests=100000 most_packets=any as_client=(taskset -c "${cores#*,}")
	start_redis || return
	pid=$(pgrep -P "$server")
	[[ $side != shm ]] || grep -q "${shim##*/}" "/proc/$pid/maps" || run_failed "Redis lacks the shim" || return
	before=$(cpu_time "$pid")
	keep_server=1 run_host_client redis-benchmark -h "$address" -p "$port" -n $requests -t get --csv || return
	cpu=$(calculate "($(cpu_time "$pid") - $before) / 1e3 / $requests")
	rate=$(awk -F '"' '$2 == "GET" { print $4 }' "$work/client.out")
	stop_server
}

# against_tcp_by_cpu PROGRAM ARGUMENT...
against_tcp_by_cpu() {
	local notes=''

	copy_for_others "$shim" && alternate 'shm tcp' host_run 0,1 "$@" || return
	[[ $1 != load ]] || notes="Median reply: $(figure shm p50) us, TCP $(figure tcp p50)"
	compare '' cpu ' us' 'ours / peer' "$target" "$notes"
}

# sweep_point LOAD...
sweep_point() {
	copy_for_others "$shim" && alternate 'shm tcp' host_run 0,1 sweep "$@" || return
	compare '' cpu ' us' 'ours / peer' "$target" "Requests a second: $(figure shm rate), TCP $(figure tcp rate)"
	compare p50 p50 ' us' 'ours / peer' '<=0.8'
	compare p99 p99 ' us' 'ours / peer' '<=1'
}

# busy_crowd CONNECTIONS
busy_crowd() {
	local lanes

	against_tcp_by_cpu load crowd "$1" || return
	compare 'slowest reply' slowest ' us' 'ours / peer' -
	lanes=$(figure shm lanes)
	judge 'on lanes after 2 s' '' '' "$lanes" '' ">=$1" 'Or at the end, if that is sooner'
}
