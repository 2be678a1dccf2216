# The rows that show what the shim costs a program where it has nothing to offer.
# shellcheck shell=bash disable=SC2154 # bench/compare and its libraries set the variables.

section overhead host valgrind
row file-byte '<30' 'Instructions added to a one-byte read or write of a file' added_instructions file
row pipe-byte '<30' 'The same on a pipe' added_instructions pipe
row open '<30' 'The same for an open or a close' added_instructions open
section overhead host
row start-up '>=0.9' 'Starting a program that opens no socket' start_up
row idle-waits '<2' '% of a core added to idle waits on a lane' idle_waits 100
row exit '<10' 'Exiting with a lane and 2,000 pending connects' exit_time 2000
row fork '<2' 'CPU time of a fork with 5,000 idle sockets' fork_time 5000

# one_byte_run alone|socket file|pipe|open
one_byte_run() {
	local key=$side-$1 preload=''

	[[ $side != shim ]] || preload=$shim
	if [[ ! -v live[$key] ]]; then
		start_callgrind "$key" "$preload" --toggle-collect=counted "$programs/one-byte" "$1"
		# The first calls bind symbols.
		ask "$key" "$2" 10 || return
	fi
	count_instructions "$key" "$2" 10000 && sample instructions "$instructions"
}

# added_instructions file|pipe|open
added_instructions() {
	alternate 'shim plain' one_byte_run alone "$1" || return
	compare '' instructions '' 'ours - peer' "$target"
	alternate 'shim plain' one_byte_run socket "$1" || return
	compare 'with a TCP socket' instructions '' 'ours - peer' "$target"
}

start_up_run() {
	local -A preloads=([shim]=$shim [plain]='' [empty]=$work/empty.so [linked]=$work/linked.so)

	timeout "$run_limit" "$programs/start-up" 200 "LD_PRELOAD=${preloads[$side]}" /bin/true \
		>"$work/client.out" 2>"$work/client.err" && [[ ! -s $work/client.err ]] ||
		run_failed "the program did not start cleanly" || return
	sample time "$(<"$work/client.out")"
}

# The two empty libraries show how much of the cost is the loader's.
start_up() {
	local link=(quietly cc -shared -x c /dev/null) needed

	mapfile -t needed < <(objdump -p "$shim" | awk '$1 == "NEEDED" { print "-l:" $2 }')
	"${link[@]}" -o "$work/empty.so" && "${link[@]}" -o "$work/linked.so" -Wl,--no-as-needed "${needed[@]}" &&
		alternate 'shim plain empty linked' start_up_run || return
	compare '' time ' us' 'peer / ours' "$target"
	our_side=empty compare 'an empty library' time ' us' 'peer / ours' -
	our_side=linked compare 'an empty one, linked' time ' us' 'peer / ours' - 'It needs the same libraries as the shim'
}

# at_rest_run COMMAND NUMBER
at_rest_run() {
	local preload=''

	[[ $side != shim ]] || preload=$shim
	[[ -v live[$side] ]] || start_live "$side" prlimit "--nofile=$(fd_limit)" env "LD_PRELOAD=$preload" "$programs/at-rest"
	ask "$side" "$@" || return
	[[ $side != shim || ${answer[on_lane]} == 1 ]] || run_failed "the connection was not on a lane" || return
	sample time "${answer[us]}"
}

# idle_waits MILLISECONDS: the program waits for that long four times.
idle_waits() {
	alternate 'shim plain' at_rest_run wait "$1" || return
	compare '' time ' us' "100 * (ours - peer) / (4 * $1 * 1000)" "$target" "CPU time while waiting $1 ms in each of poll, select, epoll_wait and recv"
}

# exit_time CONNECTS
exit_time() {
	alternate 'shim plain' at_rest_run exit "$1" || return
	compare '' time ' us' 'ours / peer' "$target"
}

# fork_run SOCKETS
fork_run() {
	local preload=''

	[[ $side != shim ]] || preload=$shim
	start_live "$side" prlimit "--nofile=$(fd_limit)" env "LD_PRELOAD=$preload" "$programs/at-rest"
	ask "$side" fork "$1" || return
	stop_live
	[[ $side != shim || ${answer[followed]} == "$1" ]] || run_failed "the shim did not follow the sockets" || return
	sample open "${answer[open_us]}" && sample closed "${answer[closed_us]}"
}

# fork_time SOCKETS
fork_time() {
	alternate 'shim plain' fork_run "$1" || return
	compare '' open ' us' 'ours / peer' "$target" 'Of the parent, and of a child that exits at once'
	compare 'after closing them' closed ' us' 'ours / peer' '<1.5'
}
