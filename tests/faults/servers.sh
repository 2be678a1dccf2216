#!/bin/bash
# Disturbs real servers while their lanes are under load, with every byte checked.
#
#   tests/servers.sh --prepare                                 on the host, once
#   scripts/lab --timeout 300 tests/faults/servers.sh [TEXT]   the checks whose name contains TEXT
set -uo pipefail
# shellcheck source=tests/support/tap.sh
. "$(dirname "$0")/../support/tap.sh"
# shellcheck source=tests/support/servers.sh
. "$top/tests/support/servers.sh"

# lanes_have_come COUNT: by the server's log.
lanes_have_come() {
	(($(grep -c 'on a lane' log) >= $1))
}

# under_load CLIENT DISTURBANCE TIMES: runs two clients, each until the file `enough` appears.
under_load() {
	local round pid status=0 clients=()

	rm -f enough
	for round in 1 2; do
		"$1" $round 2>>client.err &
		clients+=($!)
	done
	for ((round = 1; round <= $3 && status == 0; round++)); do
		"$2" || status=1
	done
	touch enough
	for pid in "${clients[@]}"; do
		wait "$pid" || found "a client failed, or got wrong bytes" || status=1
	done
	payload=$(cat moved.* | awk '{ sum += $1 } END { print sum }')
	rm -f moved.*
	return "$status"
}

# report_pause WHAT: from the clients' files of seconds.
report_pause() {
	cat pauses.* | awk -v what="$1" '$1 > most { most = $1 }
		END { printf "# %s: the longest pause was %d ms\n", what, most * 1000 }'
	rm -f pauses.*
}

# Prints the seconds between each line and the next.
time_gaps() {
	while read -r _; do
		echo "$EPOCHREALTIME"
	done | awk 'last { print $1 - last } { last = $1 }'
}

# repeat FILE: prints it until there is enough.
repeat() {
	until [[ -e enough ]]; do
		cat "$1" || return
	done
}

# Slowly until the file `hurry` appears, so that the rings are full when the device goes.
take_echo() {
	until [[ -e hurry || -e enough ]]; do
		dd bs=32k count=1 iflag=fullblock status=none && sleep 0.02
	done
	cat
}

# The echo must be exactly what was sent, to its end.
stream_through_socat() {
	repeat part | tee "sent.$1" | timeout 100 "${on_client[@]}" socat -t 100 - "TCP4:$address:$port" |
		take_echo >"echoed.$1" && cmp "sent.$1" "echoed.$1" && stat -c %s "sent.$1" "echoed.$1" >"moved.$1"
}

is_under_way() {
	lanes_have_come 2 && (($(stat -c %s echoed.1) > part_size))
}

delete_and_add_the_device() {
	local start lanes

	eventually is_under_way || return
	start=${EPOCHREALTIME/./}
	timeout 10 rdma link del rxe0 || found "the removal took over 10 s" || return
	echo "# rdma link del took $(((${EPOCHREALTIME/./} - start) / 1000)) ms"
	touch hurry
	lanes=$(grep -c 'on a lane' log)
	rdma link add rxe0 type rxe netdev "$LAB_NETDEV" && chmod 666 /dev/infiniband/* &&
		eventually lanes_have_come $((lanes + 2))
}

# A larger block could fill the pipe, which only the blocked socat would empty.
socat_outlives_the_device() {
	start_server "${on_server[@]}" socat -b 4096 -t 100 "TCP4-LISTEN:$port,bind=$address,fork" PIPE &&
		under_load stream_through_socat delete_and_add_the_device 1
}

# Each curl keeps its connection for several files, unless nginx closes it.
fetch_from_nginx() {
	local copy requests=()

	for copy in 1 2 3 4; do
		requests+=(-o "fetched.$1.$copy" "http://$address:$port/part")
	done
	until [[ -e enough ]]; do
		timeout $client_limit "${on_client[@]}" curl -qsSf --noproxy '*' -w '%{time_total}\n' "${requests[@]}" >>"pauses.$1" &&
			cat "fetched.$1".? | cmp - expected && stat -c %s expected >>"moved.$1" || return
	done
}

# none_runs PID...
none_runs() {
	! ps -p "$*" >/dev/null
}

reload_nginx() {
	local workers

	workers=$(pgrep -d ' ' -P "$(<nginx.pid)")
	eventually lanes_have_come $(($(grep -c 'on a lane' log) + 2)) && kill -HUP "$(<nginx.pid)" &&
		eventually none_runs "$workers" && eventually has_two_workers &&
		eventually lanes_have_come $(($(grep -c 'on a lane' log) + 2))
}

# With one listening socket for all workers, a reload drops no connection on TCP either.
nginx_reloads() {
	nginx_command off
	sed -i 's/ reuseport//' nginx.conf
	cat part part part part >expected
	start_server "${nginx[@]}" && eventually has_two_workers && under_load fetch_from_nginx reload_nginx 3 && silent &&
		report_pause "nginx reloads"
}

# One connection stores and fetches a value, and counts, so that a lost or doubled command shows.
use_redis() {
	local count

	printf '%s\n' "set key$1 $(<value)" "get key$1" "incr count$1" >"commands.$1"
	repeat "commands.$1" | timeout 100 "${on_client[@]}" redis-cli -h "$address" -p "$port" |
		tee "replies.$1" | grep --line-buffered -x OK | time_gaps >"pauses.$1" || return
	count=$(timeout 10 redis-cli -s redis.socket get "count$1")
	seq -f "OK"$'\n'"$(<value)"$'\n'%.0f "$count" | cmp - "replies.$1" &&
		echo $((2 * count * $(stat -c %s value))) >"moved.$1"
}

save_redis() {
	eventually lanes_have_come 2 && rm -f dump.rdb && timeout 10 redis-cli -s redis.socket bgsave >/dev/null &&
		eventually test -e dump.rdb && eventually redis_reports rdb_bgsave_in_progress:0 &&
		redis_reports rdb_last_bgsave_status:ok
}

redis_saves() {
	head -c 30000 part >value
	start_server "${on_server[@]}" "$unpacked/usr/bin/redis-server" --bind "$address" --port "$port" \
		--protected-mode no --save '' --unixsocket redis.socket --rdb-key-save-delay 200000 &&
		eventually test -S redis.socket && under_load use_redis save_redis 3 && report_pause "Redis saves"
}

# logging CASE...: workers of another user write to the log too.
logging() {
	install -m 666 /dev/null log
	on_server+=(SIDELANE_LOG="debug:$work/log")
	"$@"
}

set_up_guest "${1-}"
try "nginx reloads under load" logging on_a_lane nginx_reloads
try "Redis saves under load" logging on_a_lane redis_saves
try "a socat echo is whole across rdma link del" logging socat_outlives_the_device
((tried)) || die "no check's name contains '$wanted'"
finish
