#!/bin/bash
# Tests sidelane bench: on loopback, or with the argument `rdma` on a host with an RDMA device.
# shellcheck disable=SC2016 # jq expands the variables in its filters.
set -uo pipefail
# shellcheck source=tests/support/tap.sh
. "$(dirname "$0")/../support/tap.sh"
# shellcheck source=scripts/lib/measure.sh
. "$top/scripts/lib/measure.sh"

sidelane=$build/tools/sidelane spoiler=$build/tests/.libs/spoiler.so
[[ -x $sidelane && -e $spoiler ]] || die "the command and the tests are not built"
unset SIDELANE_MODE SIDELANE_LANES SIDELANE_LOG
# What goes before the client's command line.
wrap=()

explain() {
	local file

	for file in client.out {client,server}.err; do
		[[ ! -s $work/$file ]] || tail -n 30 "$work/$file" | cat -v | sed "s/^/$file: /"
	done
}

# serve [SETTING...] [-- FLAG...]: replaces the server.
serve() {
	local settings=()

	while (($#)) && [[ $1 != -- ]]; do
		settings+=("$1")
		shift
	done
	stop_server
	next_port
	start_server env "${settings[@]}" "$sidelane" bench --server -p "$port" "${@:2}"
}

# with SETTING... -- COMMAND...: gives the command's clients these settings.
with() {
	local wrap=(env)

	while [[ $1 != -- ]]; do
		wrap+=("$1")
		shift
	done
	"${@:2}"
}

run() {
	timeout -k 2 30 "${wrap[@]}" "$sidelane" "$@" >"$work/client.out" 2>"$work/client.err"
}

client() {
	run bench "$address" -p "$port" "$@"
}

# holds FILTER: of the client's output, which is one JSON object.
holds() {
	jq -es "length == 1 and (.[0] | $1)" "$work/client.out" >/dev/null
}

# gives FILTER FLAG...
gives() {
	client --json "${@:2}" && [[ ! -s $work/client.err ]] && holds "$1"
}

# prints PATTERN COMMAND...
prints() {
	"${@:2}" && grep -qE -- "$1" "$work/client.out"
}

# fails STATUS TEXT COMMAND...: with one printable line that has the text.
fails() {
	"${@:3}"
	(($? == $1)) && [[ $(tr -cd '[:cntrl:]' <"$work/client.err" | wc -c) == 1 &&
		$(<"$work/client.err") == "sidelane: "*"$2"* ]]
}

# carries OVER TEST CARRIER COUNT
carries() {
	local filter=".over == \"$1\" and .test == \"$2\" and .carrier == \"$3\" and .verified
		and .lane_share == (if .carrier == \"tcp\" or .carrier == \"udp\" then 0 else 1 end) and .reason == null
		and .messages + (.lost // 0) == $4 and .bytes == .messages * 777
		and (.bytes_per_second * .seconds / .bytes - 1 | fabs) < 1e-6
		and ([.intervals[].messages] | add) == .messages
		and (.connections_per_second != null) == (.test == \"connect\")
		and (.posts > 0) == (.over == \"rsocket\" or .over == \"dgram\")"

	[[ $2 != @(latency|connect) ]] || filter+=' and (.latency_us | .min > 0 and .mean >= .min
		and .mean <= .max and ([.min, .p50, .p99, .p99_9, .max] | . == sort))'
	gives "$filter" --over "$1" --test "$2" -n "$4" -P 2 -l 777 --verify
}

# catches OVER TEST
catches() {
	fails 1 "byte 9999 of connection 1 is wrong" client --over "$1" --test "$2" -l 1000 -n 50 --verify
}

misses_the_lane() {
	fails 1 "TCP carried 100% of the bytes (loopback: " client --over rdma -n 50 --json &&
		holds '.carrier == "tcp" and .lane_share == 0 and .reason == "loopback"'
}

# still_serves TEXT: the next client is served, by which time the server has said this.
still_serves() {
	gives '.messages == 5' -n 5 && [[ $(tail -n 1 "$work/server.err") == "sidelane: "*"$1"* &&
		$(tr -d '\n' <"$work/server.err") != *[[:cntrl:]]* ]]
}

# frame VERSION TYPE WORD*6 [TEXT]: a message of the control protocol.
frame() {
	local text=${9-}

	printf 'SLBNCH%b' "$(printf '%02x%02x%016x%016x%016x%016x%016x%016x' "${@:1:8}" | sed 's/../\\x&/g')"
	printf '%s' "$text"
	head -c $((256 - ${#text})) /dev/zero
}

# survives TEXT COMMAND...: a client sends what the command prints, and then stays silent.
survives() {
	local fd status=0

	"${@:2}" >"$work/sent" && exec {fd}<>"/dev/tcp/$address/$port" || return
	cat "$work/sent" >&"$fd"
	still_serves "$1" || status=1
	exec {fd}>&-
	return "$status"
}

gives_up_with_escapes() {
	frame 1 1 0 1 64 1 1 0 && frame 1 6 0 0 0 0 0 0 $'one\ntwo\e[31m'
}

# start_long_test: returns once it has printed an interval. Sets `pid` and `lines`, which is an fd.
start_long_test() {
	local line

	exec {lines}< <(exec "$sidelane" bench "$address" -p "$port" --test throughput -t 20 -i 0.05 \
		2>"$work/client.err")
	pid=$!
	read -rt 10 -u "$lines" line && read -rt 10 -u "$lines" line && [[ $line == *MB/s ]]
}

# Its one line tells of whichever connection it saw end first.
survives_a_killed_client() {
	serve -- -B "$address" && start_long_test && kill -KILL "$pid" && exec {lines}<&- &&
		still_serves "$address: " && [[ $(wc -l <"$work/server.err") == 1 ]]
}

notices_a_killed_server() {
	start_long_test && stop_server && cat <&"$lines" >/dev/null && fails 1 "went away" wait "$pid"
}

serves_once() {
	serve -- -B "$address" --once && gives '.messages == 5' -n 5 && wait "$server" && server=''
}

reaches() {
	address=$1 gives '.carrier == "shm"' -n 5
}

# Only the place that it is moved to has a library or a shim.
works_when_installed_and_moved() {
	local sidelane=$work/moved/bin/sidelane

	quietly make -C "$build" install DESTDIR="$work/stage" &&
		mv "$work/stage$(sed -n 's/^prefix = //p' "$build/Makefile")" "$work/moved" &&
		serve -- -B "$address" && carries shm latency shm 50
}

works_with_multiarch() {
	local sidelane=$work/moved/bin/sidelane libdir=$work/moved/lib/some-linux-gnu

	mkdir "$libdir" && mv "$work"/moved/lib/libsidelane* "$libdir" &&
		serve LD_LIBRARY_PATH="$libdir" -- -B "$address" &&
		with LD_LIBRARY_PATH="$libdir" -- carries shm latency shm 50
}

names_a_missing_shim() {
	local sidelane=$work/moved/bin/sidelane libdir=$work/moved/lib/some-linux-gnu

	rm "$libdir/libsidelane-preload.so" &&
		with LD_LIBRARY_PATH="$libdir" -- fails 1 "cannot load the shim" client -n 5
}

test_usage() {
	local text flags

	check "--help lists bench" prints '^  bench ' run --help
	check "--version tells it" prints '^sidelane [0-9]+\.' run --version
	check "help bench has examples" prints '^Examples:' run help bench
	check "bench --help has examples" prints '^Examples:' run bench --help
	check "an unknown command gets one line" fails 2 "unknown command 'a?b?'" run $'a\nb\e'
	while IFS='|' read -r text flags; do
		# shellcheck disable=SC2086 # The flags are separate words.
		check "bench $flags gets one line" fails 2 "$text" run bench $flags
	done <<'END'
give a host|--json
unknown option '--fast'|localhost --fast
unknown option '-x'|localhost -Jx
-p needs a value|localhost -p
did you mean '--verify'|localhost --verfy
--json takes no value|localhost --json=1
--port takes|localhost -p 65536
--over takes|localhost --over sctp
--test takes|localhost --test speed
--size takes|localhost -l 17M
--size takes|localhost -l 1x
--parallel takes|localhost -P -1
--time takes|localhost -t nan
--interval takes|localhost -i 0.001
--count takes|localhost -n 99999999999999999999
at most 256M|localhost -l 16M -P 17
no connections|localhost --over dgram --test connect
at least 16 bytes|localhost --over dgram -l 15
at most 65507 bytes|localhost --over udp -l 64k
one host is enough|localhost localhost
is for the server|localhost --once
is for the client|--server --over tcp
END
}

test_measuring() {
	local over test

	for over in tcp shm; do
		for test in latency throughput rate connect; do
			check "$test over $over" carries $over $test $over 101
		done
		check "--verify catches a flipped bit over $over" with LD_PRELOAD="$spoiler" -- catches $over rate
	done
	check "the default is latency in shared memory" \
		gives '.test == "latency" and .over == "auto" and .carrier == "shm" and .size == 64' -n 50
	check "short connections stay on TCP, and say why" \
		gives '.carrier == "tcp" and .reason == "short"' --test connect -n 20
	check "a timed test lasts its time" \
		gives '.seconds >= 2 and (.intervals | length) > 1' --test throughput -t 2 -i 0.05
	check "large messages arrive whole" gives '.bytes == 3 * 16777216' -l 16M -n 3 --verify
	check "the summary names the carrier" prints '^Carrier +shm, with 100' client -n 50
	check "a lane that is not had is a failure" misses_the_lane
	check "a message that vanishes is a failure" with LD_PRELOAD="$spoiler" DROP=1 -- \
		fails 1 "50000 bytes were sent, but 49000 arrived" client --test rate -l 1000 -n 50
}

test_bad_clients() {
	check "the server survives garbage" survives "does not speak" printf 'GET / HTTP/1.0\r\n\r\n'
	check "the server survives silence" survives "was silent" true
	check "the server refuses another version" survives "another version" frame 2 1 0 1 64 1 1 0
	check "the server refuses an absurd size" survives "the size must" frame 1 1 0 1 $((1 << 62)) 4 1 0
	check "the server refuses an unknown test" survives "is unknown" frame 1 1 9 1 64 1 1 0
	check "a peer's control characters are not printed" survives 'one?two?[31m' gives_up_with_escapes
	check "the server survives a killed client" survives_a_killed_client
}

test_natively() {
	local preloaded=(LD_PRELOAD="$shim" SIDELANE_MODE=direct SIDELANE_LANES=shm)

	test_usage
	serve || die "the server did not start"
	check "the server takes IPv4" reaches 127.0.0.1
	! grep -qs '^0*1 ' /proc/net/if_inet6 || check "the server takes IPv6" reaches ::1
	check "a port in use gets one line" fails 1 "cannot listen" run bench -s -p "$port"
	serve -- -B "$address" || die "the server did not start"
	test_measuring
	test_bad_clients
	check "a killed server gets one line" notices_a_killed_server
	check "an absent server gets one line" fails 1 "no server at $address port $port" client --json
	check "--once ends after a test" serves_once
	serve LD_PRELOAD="$spoiler" -- -B "$address"
	check "--verify catches a flipped bit in an echo" catches shm latency
	serve "${preloaded[@]}" -- -B "$address"
	check "udp is the kernel's" carries udp latency udp 11
	check "tcp is TCP under a preloaded shim" with "${preloaded[@]}" -- carries tcp rate tcp 5000
	check "shm works under a preloaded shim" with "${preloaded[@]}" -- carries shm rate shm 5000
	check "an installed copy works where it is moved" works_when_installed_and_moved
	check "the shim is found in a multiarch directory" works_with_multiarch
	check "a missing shim gets one line" names_a_missing_shim
}

test_rdma() {
	local over test

	server_limit=240
	serve || die "the server did not start"
	for over in rsocket rdma dgram; do
		for test in latency throughput connect; do
			[[ $over$test == dgramconnect ]] || check "$test over $over" carries $over $test rdma 11
		done
	done
	address=${LAB_ADDR6:-$address} check "rate over rsocket, by IPv6 in the lab" \
		carries rsocket rate rdma 11
	for test in latency throughput; do
		check "$test over udp-rdma" carries udp-rdma $test rdma 11
	done
	for over in dgram udp-rdma; do
		check "the largest datagram over $over" gives '.carrier == "rdma" and .messages == 5 and .verified' \
			--over $over -l 65507 -n 5 --verify
	done
	check "--verify catches a flipped bit in a datagram" with LD_PRELOAD="$spoiler" -- catches dgram rate
	check "a lost datagram is counted" with LD_PRELOAD="$spoiler" DROP=1 -- \
		gives '.lost == 1 and .messages == 19' --over dgram --test rate -l 1000 -n 20 --verify
	check "a lost round trip is counted" with LD_PRELOAD="$spoiler" DROP=1 -- \
		gives '.lost >= 1 and .lost + .messages == 20' --over dgram -l 1000 -n 20 --verify
}

if [[ ${1-} == rdma ]]; then
	start_measuring
	test_rdma
else
	need_packages_for command
	start_measuring 127.0.0.1
	test_natively
fi
finish
