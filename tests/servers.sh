#!/bin/bash
# Runs Debian's servers and clients under the shim, and checks their bytes and what carried them.
#
#   tests/servers.sh --prepare                          on the host, once
#   scripts/lab --timeout 300 tests/servers.sh [TEXT]   the checks whose name contains TEXT
set -uo pipefail
# shellcheck source=tests/support/tap.sh
. "$(dirname "$0")/support/tap.sh"
# shellcheck source=tests/support/servers.sh
. "$top/tests/support/servers.sh"

unpack_servers() {
	unpack_packages "$work" haproxy nginx memcached openssh-server postgresql-15 postgresql-client-15 || return
	# This program is the server when it is called by that name.
	ln -s /usr/bin/redis-check-rdb "$work/root/usr/bin/redis-server" &&
		cp -a "$work/root" "$prepared"
}

pack_cluster() {
	make_cluster "$work" &&
		echo 'host all all samehost trust' >>"$work/initdb/cluster/pg_hba.conf" &&
		tar -C "$work/initdb" -cf "$prepared/cluster.tar" cluster
}

prepare() {
	local key

	need_packages_for servers
	need_packages "${postgres_needs[@]}"
	[[ ! -e $prepared/complete || ! -e $prepared/root/usr/sbin/haproxy ]] || return 0
	work=$(mktemp -d)
	trap 'rm -rf "$work"' EXIT
	rm -rf "$prepared"
	mkdir -p "$prepared" || die "cannot create $prepared"
	unpack_servers || die "could not download and unpack the servers"
	pack_cluster || die "could not make a PostgreSQL cluster"
	for key in host user; do
		timeout 60 ssh-keygen -q -t ed25519 -N '' -f "$prepared/$key-key" || die "could not make an ssh key"
	done
	touch "$prepared/complete"
}

# quietly_on_tcp CASE...
quietly_on_tcp() {
	measure "$@" && silent || return
	((tcp_bytes >= payload)) || wrong_carrier
}

# without_a_packet CASE...
without_a_packet() {
	quietly_on_tcp "$@" || return
	((packets == 0)) || wrong_carrier
}

# fetch FILE COUNT: makes a connection for each copy.
fetch() {
	local index files=()

	for ((index = 0; index < $2; index++)); do
		files+=("$1")
	done
	cat "${files[@]}" >expected
	payload=$(stat -c %s expected)
	eventually has_two_workers &&
		client curl -qsSf --noproxy '*' -H 'Connection: close' "${files[@]/#/http://$address:$port/}" &&
		received expected
}

# nginx_serves FILE COUNT
nginx_serves() {
	nginx_command off
	start_server "${nginx[@]}" && fetch "$@"
}

nginx_serves_a_line() {
	echo hello >line
	nginx_serves line 1
}

nginx_serves_as_a_daemon() {
	local status=0 master

	nginx_command on
	timeout -k 2 $client_limit "${nginx[@]}" </dev/null >server.out 2>server.err &&
		eventually test -s nginx.pid || return
	master=$(<nginx.pid)
	fetch part 4 || status=$?
	kill "$master"
	eventually test ! -e nginx.pid || { kill -KILL "$master"; return 1; }
	return "$status"
}

# Each of two backends sends half.
postgres_answers() {
	local rows=$((blob_size / 2 / 1024)) backend

	tar -xf "$prepared/cluster.tar" && chown -R postgres cluster || return
	seq -f %01023.0f $rows >expected
	payload=$blob_size
	start_server setpriv --reuid postgres --regid nogroup --clear-groups "${on_server[@]}" \
		"$unpacked/$postgres_bin/postgres" -D cluster -h "$address" -p "$port" -k '' -F -c jit=off &&
		eventually grep -q 'ready to accept connections' server.err || return
	for backend in first second; do
		client "$unpacked/$postgres_bin/psql" -XAt -h "$address" -p "$port" -U postgres \
			-c "select lpad(n::text, 1023, '0') as $backend from generate_series(1, $rows) n" &&
			received expected || return
	done
}

# One connection works before, during and after the save. Another is blocked throughout.
redis_saves() {
	local value cli=(redis-cli -h "$address" -p "$port") waiter status=0

	value=$(<part)
	payload=$((5 * part_size))
	rm -f dump.rdb
	start_server "${on_server[@]}" "$unpacked/usr/bin/redis-server" --bind "$address" --port "$port" \
		--protected-mode no --save '' --unixsocket redis.socket --rdb-key-save-delay 500000 &&
		eventually test -S redis.socket || return
	timeout -k 2 $client_limit "${on_client[@]}" "${cli[@]}" blpop queue 0 >popped 2>>client.err &
	waiter=$!
	eventually redis_reports blocked_clients:1 && client "${cli[@]}" < <(
		printf '%s\n' "set key $value" bgsave 'get key'
		eventually test -e dump.rdb && printf '%s\n' 'get key' "rpush queue $value"
	) || status=$?
	((status == 0)) || kill "$waiter" 2>/dev/null
	wait "$waiter" && ((status == 0)) || return
	printf '%s\n' OK 'Background saving started' "$value" "$value" 1 queue "$value" >expected
	cat popped >>client.out
	received expected
}

memcached_stores() {
	{ printf 'set key 0 0 %d\r\n' $part_size && cat part && printf '\r\nget key key key\r\nquit\r\n'; } >request
	{
		printf 'STORED\r\n'
		for _ in 1 2 3; do
			printf 'VALUE key 0 %d\r\n%s\r\n' $part_size "$(<part)"
		done
		printf 'END\r\n'
	} >expected
	payload=$blob_size
	start_server "${on_server[@]}" "$unpacked/usr/bin/memcached" -u ordinary -l "$address" -p "$port" -t 2 &&
		client nc -n "$address" "$port" <request && received expected
}

# echoes FILE: socat's patience outlasts the time limit, so a lost half-close is a failure.
echoes() {
	client socat -t 100 - "TCP4:$address:$port" <"$1" && received "$1"
}

# A larger block could fill the pipe, which only the blocked socat would empty.
socat_echoes() {
	head -c $((blob_size / 2)) blob >half
	payload=$((2 * blob_size))
	start_server "${on_server[@]}" socat -b 4096 -t 100 "TCP4-LISTEN:$port,bind=$address,fork" PIPE &&
		echoes half && echoes half
}

socat_becomes_cat() {
	start_server "${on_server[@]}" socat "TCP4-LISTEN:$port,bind=$address,fork" EXEC:cat,nofork &&
		echoes blob
}

# iperf3 cannot compare bytes, and stops reading when the client is done. So the server sends, and
# the client counts.
iperf3_counts() {
	payload=$blob_size
	start_server "${on_server[@]}" iperf3 -s -B "$address" -p "$port" &&
		client iperf3 -c "$address" -p "$port" -R -n $blob_size -J || return
	(($(awk '/"sum_received"/ { sum = 1 } sum && /"bytes"/ { print $2 + 0; exit }' client.out) + 0 >= payload)) ||
		found "iperf3 received too few bytes"
}

# At this size, iperf 2 gives its socket a negative time-out.
iperf2_counts() {
	payload=$((4 << 20))
	start_server "${on_server[@]}" iperf -s -B "$address" -p "$port" &&
		client iperf -c "$address" -p "$port" -n $payload -f K || return
	grep -q ' 4096 KBytes' client.out || found "iperf 2 sent too few bytes"
}

asyncio_echoes() {
	cat >echo.py <<-'END'
		import asyncio
		import sys

		async def echo(reader, writer):
		    while data := await reader.read(65536):
		        writer.write(data)
		        await writer.drain()
		    writer.close()

		async def main():
		    server = await asyncio.start_server(echo, sys.argv[1], int(sys.argv[2]))
		    await server.serve_forever()

		asyncio.run(main())
	END
	payload=$((2 * blob_size))
	start_server "${on_server[@]}" /usr/bin/python3 -IS echo.py "$address" "$port" && echoes blob
}

# Only a busy spell shows that the session alone uses the socket, so a slow start comes first.
sshd_runs_cat() {
	payload=$((2 * blob_size))
	start_sshd && client "${ssh[@]}" cat < <(start_slowly 0.02 blob) && received expected
}

# These run a command with another wrapper on the server, the client or both.
server_only() {
	on_client=()
	"$@"
}

client_only() {
	on_server=()
	"$@"
}

with_no_settings() {
	on_server=("${auto[@]}") on_client=("${auto[@]}")
	"$@"
}

without_locked_memory() {
	on_server=(prlimit --memlock=0 "${ordinary[@]}" "${eager[@]}")
	on_client=("${on_server[@]}")
	"$@"
}

without_permission() {
	local device status=0
	local -A modes

	on_server=("${ordinary[@]}" "${eager[@]}")
	on_client=("${on_server[@]}")
	for device in /dev/infiniband/*; do
		modes[$device]=$(stat -c %a "$device")
	done
	chmod go= "${!modes[@]}" && "$@" || status=$?
	for device in "${!modes[@]}"; do
		chmod "${modes[$device]}" "$device"
	done
	return "$status"
}

# server_logs PATTERN CASE...
server_logs() {
	on_server+=(SIDELANE_LOG="info:$work/log")
	"${@:2}" || return
	grep -qsE "^sidelane\[[0-9]+\]: .* -> .*: .*$1" log || found "no line of the log matches $1"
}

if [[ ${1-} == --prepare ]]; then
	prepare
	exit
fi
set_up_guest "${1-}"

# First, because the end of an earlier link could still send packets.
try "with no settings a small request sends no RDMA packet" with_no_settings without_a_packet nginx_serves_a_line
try "nginx's workers use lanes" on_a_lane nginx_serves part 4
in_full try "nginx's workers use lanes under a daemon" on_a_lane nginx_serves_as_a_daemon
try "PostgreSQL's backends use lanes" on_a_lane postgres_answers
try "Redis keeps its lanes across a BGSAVE" on_a_lane redis_saves
try "memcached uses a lane" on_a_lane memcached_stores
try "socat forks, echoes and half-closes on lanes" on_a_lane socat_echoes
in_full try "iperf 2 uses a lane" on_a_lane iperf2_counts
in_full try "iperf3 uses a lane" on_a_lane iperf3_counts
in_full try "Python's asyncio uses a lane" on_a_lane asyncio_echoes
try "socat hands its connection to cat" socat_becomes_cat
try "sshd's session uses a lane" on_a_lane sshd_runs_cat
for side in server client; do
	try "socat stays on TCP with only the $side wrapped" "${side}_only" quietly_on_tcp socat_echoes
	in_full try "Redis stays on TCP with only the $side wrapped" "${side}_only" quietly_on_tcp redis_saves
done
try "with no locked memory socat stays on TCP" without_locked_memory quietly_on_tcp socat_echoes
in_full try "with no permission for the device socat stays on TCP" without_permission quietly_on_tcp socat_echoes
in_full try "the log tells of a lane" server_logs 'on a lane \(rdma\)' socat_echoes
in_full try "the log tells why cat is on TCP" server_logs '\((exec|stdio)\)' socat_becomes_cat
((tried)) || die "no check's name contains '$wanted'"
finish
