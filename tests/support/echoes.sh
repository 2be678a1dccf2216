# Starts the server and the clients of tests/command/echoes.c, under names that no other process has.
# shellcheck shell=bash disable=SC2034,SC2154
#
# It needs command.sh.

readonly server_name=serve-$$ client_name=ask-$$
cp "$build/tests/echoes" "$server_name" || die "the tests are not built"
cp "$server_name" "$client_name"
wrapped=(env LD_PRELOAD="$shim")

# Sets `worker` once the master has one other than that of $1.
find_worker() {
	worker=$(pgrep -P "$master") && [[ $worker != "${1-}" ]]
}

# start_echoes WRAPPER...: sets `master` and `worker`.
start_echoes() {
	let_go
	next_port
	hold "$@" "$work/$server_name" serve "$address" "$port"
	master=$held
	eventually listening && eventually find_worker
}

reload() {
	kill -HUP "$master" && eventually find_worker "$worker"
}

# start_client MODE NUMBER...: sets `client`. The array `wrapped` wraps it.
start_client() {
	: >held.out
	hold "${wrapped[@]}" "$work/$client_name" "$1" "$address" "$port" "${@:2}"
	client=$held
}

# visit CONNECTIONS ROUND-TRIPS
visit() {
	start_client visit "$@"
	eventually grep -q visited held.out
}

# all_on PID COUNT CARRIER [REASON]
all_on() {
	shows "$1" "length == $2 and all(.carrier == \"$3\" and (\"${4-}\" == \"\" or .reason == \"${4-}\"))"
}
