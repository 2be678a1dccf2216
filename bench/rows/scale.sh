# The rows that show what many connections cost under the shim.
# shellcheck shell=bash disable=SC2154 # bench/compare and its libraries set the variables.

section scale host
row shm-lanes '>=5000' 'Shared-memory lanes live in one process' many_lanes shm 5000
row tcp-memory '<1024' 'Bytes added to each of 10,000 connections on TCP' tcp_memory 10000
section scale host redis-tools
row redis-memory '<=16' 'MiB added to the peak of Redis, with 400 clients and 4 KiB values' redis_memory 400 4096
section scale rdma ibverbs-providers
row rdma-lanes '>=1000' 'RDMA lanes live in one process' many_lanes rdma 1000
row lock-limit '>=1000' 'RDMA lanes of an ordinary user, in 8 MiB of locked memory' under_lock_limit 2000
row lock-limit-mlx5 '>=200' "The same with mlx5's pinned queues, as the tests model them" under_lock_limit 2000 mlx5

# start_crowd NAME [WRAPPER...]
start_crowd() {
	next_port
	copy_for_others "$shim" "$programs/crowd" &&
		start_live "$1" prlimit "--nofile=$(fd_limit)" "${@:2}" "$work/crowd" "$address" "$port"
}

# start_eager_crowd NAME shm|rdma [WRAPPER...]
start_eager_crowd() {
	start_crowd "$1" "${@:3}" env SIDELANE_MODE=eager "SIDELANE_LANES=$2" SIDELANE_IDLE=never \
		"LD_PRELOAD=${also_preload-} $work/${shim##*/}"
}

# crowd_run shm|rdma few|all: a side is named after its number of lanes.
crowd_run() {
	ask "$side" "$2" 200 || return
	((answer[$1] == side)) && holds "${answer[lane_share]} > 0.9" ||
		run_failed "${answer[$1]} of $side lanes are live (${answer[reason]}), with ${answer[lane_share]} of the bytes" ||
		return
	sample time "${answer[us]}" &&
		sample fds $((answer[client_fds] > answer[server_fds] ? answer[client_fds] : answer[server_fds]))
}

# many_lanes shm|rdma COUNT
many_lanes() {
	local link=$1 small=100 large=1000 notes='' fds_target=-

	stop_live
	start_eager_crowd "$2" "$link" && ask "$2" lanes "$2" && ask "$2" all 1 || return
	((answer[tcp] == 0)) || notes="The next stayed on TCP (${answer[reason]}), with an fd limit of $(fd_limit)"
	judge '' '' '' "${answer[$link]}" '' "$target" "$notes"

	if (($2 != large)); then
		stop_live
		start_eager_crowd $large "$link" && ask $large lanes $large || return
	fi
	start_eager_crowd $small "$link" && ask $small lanes $small &&
		alternate "$large $small" crowd_run "$link" few || return
	compare 'cost, 4 busy' time ' us' 'ours / peer' '<1.2' 'A message among 1,000 lanes, against 100'
	alternate "$large $small" crowd_run "$link" all || return
	compare 'cost, all busy' time ' us' 'ours / peer' - 'The messages go round all of them'
	[[ $link != rdma ]] || fds_target='<=1'
	compare 'added fds' fds '' "(ours - peer) / ($large - $small) - 1" $fds_target 'For each lane, from 100 to 1,000'
}

# tcp_memory_run CONNECTIONS
tcp_memory_run() {
	local preload=''

	[[ $side != shim ]] || preload=$shim
	start_crowd "$side" env "LD_PRELOAD=$preload" && ask "$side" open "$1" || return
	stop_live
	((answer[tcp] == $1)) || run_failed "only ${answer[tcp]} connections stayed on TCP" || return
	[[ $side != shim || ${answer[reason]} != none ]] || run_failed "the shim did not follow them" || return
	sample client "${answer[client_kib]}" && sample server "${answer[server_kib]}"
}

# tcp_memory CONNECTIONS
tcp_memory() {
	alternate 'shim plain' tcp_memory_run "$1" || return
	compare '' server ' KiB' "(ours - peer) * 1024 / $1" "$target" 'Anonymous memory of the server'
	compare client client ' KiB' "(ours - peer) * 1024 / $1" "$target"
}

# redis_memory_run CLIENTS VALUE-SIZE
redis_memory_run() {
	local as_server=(env) requests=200000 bytes peak

	[[ $side != shm ]] || as_server+=("LD_PRELOAD=$shim")
	next_port
	start_redis || return
	bytes=$(loopback_counter bytes)
	timeout --foreground -k 2 "$run_limit" "${as_server[@]}" redis-benchmark -h "$address" -p "$port" \
		-c "$1" -d "$2" -n $requests -t set,get --csv </dev/null >"$work/client.out" 2>"$work/client.err" ||
		run_failed "the client failed with status $?" || return
	bytes=$(($(loopback_counter bytes) - bytes))
	peak=$(awk '$1 == "VmHWM:" { print $2 / 1024 }' "/proc/$(pgrep -P "$server")/status")
	stop_server
	# Each SET and each GET carries one value.
	[[ $side != shm ]] || ((bytes < 2 * requests * $2 / 10)) ||
		run_failed "$bytes bytes crossed loopback for $((2 * requests)) values" || return
	sample peak "$peak"
}

# redis_memory CLIENTS VALUE-SIZE
redis_memory() {
	alternate 'shm tcp' redis_memory_run "$@" || return
	compare '' peak ' MiB' 'ours - peer' "$target" 'Resident memory of the server, with what it shares'
}

# under_lock_limit MOST [CARD]: the program checks an echo on every connection, on a lane or not.
under_lock_limit() {
	local ordinary=(prlimit --memlock=$((8 << 20))) side=rdma-core rsockets lanes also_preload=''

	((EUID != 0)) || ordinary+=(setpriv --reuid nobody --regid nogroup --clear-groups)
	if (($# > 1)); then
		copy_for_others "$build/tests/.libs/libcard.so" || return
		ordinary+=(env "SIDELANE_TEST_CARD=$2")
		also_preload=$work/libcard.so
	fi
	copy_for_others "$programs/among-idle" && start_among_idle "$work/among-idle" "${ordinary[@]}" &&
		ask $side fill "$1" || return
	rsockets=${answer[connections]}
	stop_live
	start_eager_crowd crowd rdma "${ordinary[@]}" && ask crowd lanes "$1" && ask crowd all 1 || return
	lanes=${answer[rdma]}
	judge '' "$lanes" "$rsockets" "$lanes" '' "$target" "The baseline is rdma-core's rsocket"
	judge 'past it, on TCP' '' '' "${answer[tcp]}" '' '>=1' 'They echo as before'
	judge 'named by stat' '' '' "$("$build/tools/sidelane" stat | grep -c ' tcp .* lock-limit: ')" '' '>=1' \
		'Sockets that show the reason lock-limit'
}
