# Keeps programs running between rounds, and puts commands to those that read them.
# shellcheck shell=bash disable=SC2154 # measure.sh sets `work`.

readonly answer_limit=180
declare -A live=() live_input=() live_output=() answer=()

close_live_pipes() {
	local key input output

	for key in "${!live[@]}"; do
		input=${live_input[$key]} output=${live_output[$key]}
		exec {input}>&- {output}<&-
	done
}

# start_live NAME COMMAND...
start_live() {
	local base=$work/live-$1 input output

	rm -f "$base".*
	mkfifo "$base".{in,out}
	(
		# Some rows count the program's fds.
		close_live_pipes
		exec timeout -k 2 $((2 * answer_limit + rounds * 60)) "${@:2}"
	) <"$base.in" >"$base.out" 2>"$base.err" &
	live[$1]=$!
	# Being a reader too saves us from SIGPIPE if the program has ended.
	exec {input}<>"$base.in" {output}<"$base.out"
	live_input[$1]=$input live_output[$1]=$output
}

# Ends them all.
stop_live() {
	((${#live[@]})) || return 0
	kill "${live[@]}" 2>/dev/null || true
	wait "${live[@]}" 2>/dev/null || true
	close_live_pipes
	live=()
}

# ask NAME COMMAND NUMBER: fills `answer` from the program's NAME=VALUE words.
ask() {
	local words errors=$work/live-$1.err

	echo "$2 $3" >&"${live_input[$1]}"
	# A library that cannot be preloaded shows only as the loader's complaint.
	if ! read -r -t $answer_limit -u "${live_output[$1]}" -a words || [[ -s $errors ]]; then
		say "'$2 $3' got no answer in $answer_limit s, or a complaint"
		tail -n 8 "$errors" | sed "s/^/    $1: /" >&2
		return 1
	fi
	take_answer "${words[@]}"
}

# take_answer NAME=VALUE...
take_answer() {
	local word

	answer=()
	for word; do
		answer[${word%%=*}]=${word#*=}
	done
}

# start_callgrind NAME PRELOAD ARGUMENT...: the program must have a function named `counted`.
start_callgrind() {
	start_live "$1" env "LD_PRELOAD=$2" valgrind -q --tool=callgrind --vgdb=no --dump-after=counted \
		--log-file="$work/live-$1.log" --callgrind-out-file="$work/live-$1.dump" "${@:3}"
}

# count_instructions NAME COMMAND NUMBER: sets `instructions`, for each thing that the program counted.
count_instructions() {
	rm -f "$work/live-$1".dump.*
	ask "$@" || return
	# shellcheck disable=SC2034
	instructions=$(awk -v count="${answer[count]}" '$1 == "totals:" { print $2 / count }' "$work/live-$1".dump.*)
}

# Prints the highest fd limit that this process can give a program, up to what any row needs.
fd_limit() {
	if prlimit --nofile=65536 true 2>/dev/null; then echo 65536; else ulimit -Hn; fi
}

# copy_for_others FILE...: puts them in $work, as another user may be unable to reach the build.
copy_for_others() {
	chmod 755 "$work" && install -m 755 "$@" "$work"
}
