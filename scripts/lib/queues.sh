# Runs groups of tests in queues. The queues run side by side, and each runs its groups in order.
# shellcheck shell=bash
#
# It needs common.sh. The caller sets `hidden` to a pattern for the lines that are not to be shown.

: "${build:?}" "${hidden:?}"

readonly logs=$build/test-logs
# This shell's background processes: the queues, or in a queue the group that is running.
children=()

stop_children() {
	((${#children[@]} == 0)) || kill "${children[@]}" 2>/dev/null
	wait
	exit 130
}

open_logs() {
	{ rm -rf "$logs" && mkdir -p "$logs" && : >"$logs/counts"; } || die "cannot create $logs"
	trap stop_children HUP INT TERM
}

run_queue() {
	children=()
	trap stop_children HUP INT TERM
	"$1"
}

# start_queue FUNCTION
start_queue() {
	run_queue "$1" &
	children+=($!)
}

# run_limited SECONDS COMMAND...: the shell handles a signal at once only while it is in `wait`.
run_limited() {
	local status=0

	timeout -k 10 "$@" </dev/null &
	children=($!)
	wait $! || status=$?
	children=()
	return "$status"
}

# group NAME SECONDS COMMAND...: runs the command and counts its `ok` and `not ok` lines. The output
# is shown when the group ends, so that groups do not interleave.
group() {
	local log=$logs/${1//[^[:alnum:].]/-}.log start=$SECONDS status=0 good bad

	run_limited "${@:2}" &>"$log" || status=$?
	good=$(grep -ac '^ok ' "$log")
	bad=$(grep -ac '^not ok ' "$log")
	((status != 124)) || echo "# it ran out of time" >>"$log"
	((status != 125)) || echo "# the lab cannot run here: mend the fault above, or pass --no-rdma" >>"$log"
	if ((!bad && (status || !good))); then
		echo "not ok - $1 ended with status $status" >>"$log"
		bad=1
	fi
	{
		flock 3
		echo "$good $bad" >&3
		echo "== $1: $good of $((good + bad)) in $((SECONDS - start)) s"
		grep -avE "$hidden" "$log"
	} 3>>"$logs/counts"
	return 0
}

# Waits for the queues, repeats the failures and prints the totals. Fails if any test did.
finish_queues() {
	local queue good bad passed=0 failed=0

	for queue in "${children[@]}"; do
		wait "$queue" && continue
		echo "not ok - a queue of tests ended early, with status $?"
		failed=$((failed + 1))
	done
	while read -r good bad; do
		passed=$((passed + good)) failed=$((failed + bad))
	done <"$logs/counts"
	((failed == 0)) || grep -a '^not ok ' "$logs"/*.log
	echo "$passed passed, $failed failed"
	((failed == 0))
}
