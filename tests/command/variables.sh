#!/bin/bash
# Tests the shim's settings and its log. It uses only loopback, and needs no RDMA device.
set -uo pipefail
# shellcheck source=tests/support/tap.sh
. "$(dirname "$0")/../support/tap.sh"
# shellcheck source=scripts/lib/measure.sh
. "$top/scripts/lib/measure.sh"

[[ -e $shim ]] || die "the shim is not built"
need_packages_for command
unset SIDELANE_MODE SIDELANE_LANES SIDELANE_IDLE SIDELANE_MEMORY SIDELANE_SPIN SIDELANE_LOG SIDELANE_KEY_FILE
work=$(mktemp -d)
trap 'stop_server; rm -rf "$work"' EXIT
port=$((20000 + RANDOM % 10000))
# With these, the only reason to stay on TCP is the address.
rdma_only=(SIDELANE_MODE=eager SIDELANE_LANES=rdma)

explain() {
	local file

	for file in {server,client}.err log; do
		[[ ! -s $work/$file ]] || tail -n 5 "$work/$file" | cat -v | sed "s/^/$file: /"
	done
}

# With awaits_reasons, the stream stays open until both ends have given up. Its end would
# otherwise be the first reason that the slower one found.
say_hello() {
	local until=$((SECONDS + 10))

	echo hello
	[[ -v awaits_reasons ]] || return 0
	until grep -qs 'on TCP (' "$work/server.err" && grep -qs ":$port: on TCP (" "$work/client.err"; do
		((SECONDS < until)) || return
		sleep 0.01
	done
}

# echoes SETTING...: both ends are wrapped, and each is a single process. With client_key, the
# client has that key file in place of the server's.
echoes() {
	local wrapped=(env "$@" LD_PRELOAD="$shim") status=0

	next_port
	start_server "${wrapped[@]}" socat -t 10 "TCP4-LISTEN:$port,bind=127.0.0.1" PIPE || return
	[[ ! -v client_key ]] || wrapped+=(SIDELANE_KEY_FILE="$client_key")
	timeout -k 2 20 "${wrapped[@]}" socat -t 10 - "TCP4:127.0.0.1:$port" < <(say_hello) \
		>"$work/client.out" 2>"$work/client.err" || status=$?
	((status == 0)) || run_failed "the client failed with status $status" || return
	wait "$server" || status=$?
	server=''
	((status == 0)) && [[ $(<"$work/client.out") == hello ]]
}

# accepts SETTING...
accepts() {
	echoes "$@" && [[ ! -s $work/server.err && ! -s $work/client.err ]]
}

# rejects VARIABLE VALUE
rejects() {
	local file

	echoes "$1=$2" || return
	for file in "$work"/{server,client}.err; do
		[[ $(wc -l <"$file") == 1 && $(tr -cd '[:cntrl:]' <"$file" | wc -c) == 1 &&
			$(<"$file") == "sidelane: "*"$1"* && $(<"$file") != *$'\n'* ]] || return
	done
}

# explains_loopback FILE COUNT: that many lines tell of the last connection.
explains_loopback() {
	local any='127\.0\.0\.1:[0-9]+' ours="127\.0\.0\.1:$port"
	local verdict='on TCP \(loopback\): loopback addresses never use RDMA'

	[[ $(grep -scE "^sidelane\[[0-9]+\]: ($any -> $ours|$ours -> $any): $verdict\$" "$1") == "$2" ]]
}

# logs_to_stderr LEVEL
logs_to_stderr() {
	echoes "${rdma_only[@]}" SIDELANE_LOG="$1" &&
		explains_loopback "$work/client.err" 1 && explains_loopback "$work/server.err" 1
}

lists_the_trials_calls() {
	local calls call

	calls=$(sed -n '/define CALLS/,/^static/p' "$top/src/core/sandbox.c" | grep -oP '\bX\(\K\w+') || return
	for call in $calls; do
		sed -n '/<!-- lane-calls -->/,/^$/p' "$top/docs/deploying.md" | grep -qw "$call" || return
	done
}

logs_to_a_file() {
	accepts "${rdma_only[@]}" SIDELANE_LOG="info:$work/log" && explains_loopback "$work/log" 2
}

# A write past the limit would raise SIGXFSZ.
respects_the_size_limit() {
	echo earlier >"$work/log"
	accepts "${rdma_only[@]}" SIDELANE_LOG="info:$work/log" prlimit --fsize=8 env && [[ $(<"$work/log") == earlier ]]
}

appends_to_a_file() {
	echo earlier >"$work/log"
	logs_to_a_file && [[ $(head -n 1 "$work/log") == earlier ]]
}

# meet KEY KEY: the names of the server's and the client's key files, or empty for none.
meet() {
	client_key=${2:+$work/$2} echoes SIDELANE_MODE=eager SIDELANE_LOG=debug \
		SIDELANE_KEY_FILE="${1:+$work/$1}" && ! grep -q "$secret" "$work"/{server,client}.err
}

# keys_agree KEY KEY
keys_agree() {
	meet "$@" && grep -q 'on a lane' "$work/server.err" && grep -q 'on a lane' "$work/client.err"
}

# blames_the_key END REASON: a record is written only in the state "switched".
blames_the_key() {
	grep -q "on TCP ($2): .* key" "$work/$1.err" && ! grep -qE 'on a lane|switched' "$work/$1.err"
}

# keys_differ KEY KEY
keys_differ() {
	local server_reason=${1:+key} client_reason=${2:+key}

	awaits_reasons=1 meet "$@" && blames_the_key server "${server_reason:-proof}" &&
		blames_the_key client "${client_reason:-proof}"
}

# rejects_key KEY: with these settings, an attempt at a lane would add to the one line.
rejects_key() {
	SIDELANE_MODE=eager SIDELANE_LOG=debug rejects SIDELANE_KEY_FILE "$work/$1" &&
		! grep -q "$secret" "$work"/{server,client}.err
}

rejects_an_unreadable_key() {
	local ordinary=()

	((EUID != 0)) || ordinary=(setpriv --bounding-set '-dac_override,-dac_read_search')
	timeout 20 "${ordinary[@]}" env SIDELANE_KEY_FILE="$work/unreadable" LD_PRELOAD="$shim" true \
		2>"$work/client.err" && [[ $(<"$work/client.err") == "sidelane: SIDELANE_KEY_FILE"*TCP ]]
}

secret=fifteen-secrets
printf '%s1' $secret >"$work/bare"
printf '%s1\n' $secret >"$work/unix"
printf '%s1\r\n' $secret >"$work/dos"
printf '%s2' $secret >"$work/other"
printf '%s1\0' $secret >"$work/padded"
printf '%4095s1' $secret >"$work/long"
printf '%4095s1\r\n' $secret >"$work/long-dos"
printf '%4095s2' $secret >"$work/long-other"
printf '%4097s' $secret >"$work/too-long"
printf '%s\n' $secret >"$work/short"
: >"$work/empty"
truncate -s 1G "$work/huge"
mkfifo "$work/fifo"
mkdir "$work/directory"
ln -s /dev/zero "$work/device"
install -m 0 "$work/bare" "$work/unreadable"

for keys in bare:bare bare:unix unix:dos long:long-dos :; do
	check "the keys '$keys' get a lane" keys_agree "${keys%:*}" "${keys#*:}"
done
for keys in bare:other bare:padded long:long-other bare: :bare; do
	check "the keys '$keys' stay on TCP, with a reason" keys_differ "${keys%:*}" "${keys#*:}"
done
for key in missing empty short too-long huge fifo directory device; do
	check "the key file '$key' gets one line, and no lane" rejects_key $key
done
check "a key file that may not be read gets one line" rejects_an_unreadable_key
for setting in SIDELANE_MODE=eagre SIDELANE_LANES=rdma,foo SIDELANE_IDLE=soon SIDELANE_MEMORY=lots \
	SIDELANE_SPIN=forever SIDELANE_LOG=loud; do
	variable=${setting%=*}
	check "$setting gets one line, and the program works" rejects "$variable" "${setting#*=}"
	check "control characters in $variable are not printed" rejects "$variable" $'one\ntwo\e[31m'
done
for value in 0 99ms -5 1.5 5x s 9999999h; do
	check "SIDELANE_IDLE=$value is refused" rejects SIDELANE_IDLE $value
done
check "the manual lists every call that the trial of a seccomp filter makes" lists_the_trials_calls
check "no settings print nothing" accepts
for setting in SIDELANE_MODE={auto,eager,direct,} SIDELANE_LANES={'shm,rdma',rdma,shm,none,} \
	SIDELANE_IDLE={never,Never,100ms,30,30s,5m,999999h,} SIDELANE_LOG={off,error,} \
	SIDELANE_MEMORY={auto,64k,1g,} SIDELANE_SPIN={auto,off,50us,1s,} SIDELANE_KEY_FILE=; do
	check "$setting prints nothing" accepts "$setting"
done
for level in info debug; do
	check "SIDELANE_LOG=$level tells why a connection is on TCP" logs_to_stderr $level
done
check "SIDELANE_LOG=info:FILE creates the file" logs_to_a_file
check "a log that has reached the limit on file size kills nobody" respects_the_size_limit
check "SIDELANE_LOG=info:FILE appends to the file" appends_to_a_file
finish
