# Runs the sidelane command in a scratch directory, and holds connections for it to look at.
# shellcheck shell=bash
#
# It needs tap.sh.

: "${top:?}" "${build:?}"
# shellcheck source=scripts/lib/measure.sh
. "$top/scripts/lib/measure.sh"

sidelane=$build/tools/sidelane holders=()
[[ -x $sidelane ]] || die "the command is not built"
unset SIDELANE_{MODE,LANES,IDLE,BUSY_BYTES,BYPASS_IPSEC,TRAFFIC_CLASS,MEMORY,SPIN,COUNTERS,LOG,KEY_FILE}
start_measuring "${LAB_ADDR:-127.0.0.1}"
: "${work:?}"
trap 'let_go; stop_server; rm -rf "$work"' EXIT
chmod 755 "$work"
cd "$work" || die "cannot enter $work"
# shellcheck disable=SC2034
readonly ordinary=(setpriv --reuid nobody --regid nogroup --clear-groups)

explain() {
	echo "status ${status-}"
	tail -n 25 out err 2>/dev/null | cut -c -220 | cat -v
}

# try COMMAND...: leaves `status`, and the files `out` and `err`.
try() {
	timeout -k 2 100 "$@" >out 2>err </dev/null
	status=$?
}

# says STATUS PATTERN ARGUMENT...: the command ends so, with one line on standard error.
says() {
	try "$sidelane" "${@:3}"
	((status == $1)) && [[ $(wc -l <err) == 1 ]] && grep -qE -- "^sidelane: .*$2" err && is_plain err
}

is_plain() {
	! grep -q '[^[:print:]]' "$1"
}

# as_root NAME COMMAND...: a check that only root can make.
as_root() {
	if ((EUID == 0)); then check "$@"; else echo "# left out, since it needs root: $1"; fi
}

# Another user may be unable to reach the build directory.
copy_for_others() {
	[[ -e copy ]] || { mkdir copy && cp -L "$build"/.libs/libsidelane{.so.0,-preload.so} "$build/tools/.libs/sidelane" copy; }
	# shellcheck disable=SC2034
	copied=(env LD_LIBRARY_PATH="$work/copy" "$work/copy/sidelane")
}

# hold COMMAND...: runs it in the background until let_go, and sets `held` to its pid.
hold() {
	"$@" </dev/null >>held.out 2>&1 &
	held=$!
	holders+=("$held")
}

let_go() {
	((${#holders[@]})) || return 0
	{
		kill -KILL "${holders[@]}"
		wait "${holders[@]}"
	} 2>/dev/null
	holders=()
}

# connect_pair SERVER_WRAPPER CLIENT_WRAPPER: each names an array. `style` says how the client
# sends. Sets `server_pid` and `client_pid`.
# shellcheck disable=SC2034
connect_pair() {
	local -n on_server=$1 on_client=$2

	let_go
	next_port
	hold "${on_server[@]}" "${holder[@]}" serve "$address" "$port"
	server_pid=$held
	eventually listening || return
	hold "${on_client[@]}" "${holder[@]}" "${style:-trickle}" "$address" "$port"
	client_pid=$held
}
cp "$build/tests/holder" . || die "the tests are not built"
holder=("$work/holder")

# shows PID FILTER [FLAG...]: sidelane stat comes to list connections of which the jq filter holds.
shows() {
	eventually shows_now "$@"
}

shows_now() {
	try "$sidelane" stat --json --pid "$1" "${@:3}"
	((status == 0)) && jq -e ".connections | $2" out >/dev/null
}

# is_on PID CARRIER [REASON]
is_on() {
	shows "$1" "length == 1 and .[0].carrier == \"$2\" and (.[0].reason // \"\") == \"${3-}\"" --port "$port"
}
