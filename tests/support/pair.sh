# Keeps the two guests of a pair in step. Both count `port` up, once for each step.
# shellcheck shell=bash
#
# It needs tap.sh and measure.sh, and calls start_measuring.

[[ -n ${LAB_SYNC-} ]] || die "this runs in a pair of guests; scripts/test shows how"
start_measuring
: "${work:?}" "${server_limit:?}"

# The names carry the test's, since one pair of guests may run several tests.
reach() {
	touch "$LAB_SYNC/${0##*/}-$1"
}

await() {
	local deadline=$((SECONDS + server_limit))

	until [[ -e $LAB_SYNC/${0##*/}-$1 ]]; do
		((SECONDS < deadline)) || die "the other guest never reached '$1'"
		sleep 0.1
	done
}

# serve STEP COMMAND...: keeps a server up until the client has finished that step.
serve() {
	start_server "${@:2}" || exit 1
	reach "$1-listening"
	await "$1-done"
	stop_server
	port=$((port + 1))
}

explain() {
	tail -n 5 "$work"/client.*
}

# step STEP COMMAND...
step() {
	local status=0 start

	await "$1-listening"
	start=$SECONDS
	"${@:2}" >"$work/client.out" 2>"$work/client.err" || status=$?
	((status != 124)) || echo "it ran out of time after $((SECONDS - start)) s" >>"$work/client.err"
	reach "$1-done"
	port=$((port + 1))
	return "$status"
}
