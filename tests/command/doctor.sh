#!/bin/bash
# Tests sidelane doctor: on loopback; with `rdma` in a lab guest, whose device it breaks and mends by
# the doctor's own commands; or as `client` and `server` in a pair of guests.
set -uo pipefail
# shellcheck source=tests/support/tap.sh
. "$(dirname "$0")/../support/tap.sh"
# shellcheck source=tests/support/command.sh
. "$top/tests/support/command.sh"
# shellcheck source=tests/faults/wire.sh
. "$top/tests/faults/wire.sh"

doctor=("$sidelane" doctor)

# finds STATUS PATTERN ARGUMENT...
finds() {
	try "${doctor[@]}" "${@:3}"
	((status == $1)) && is_plain out && grep -qE -- "$2" out
}

# fix_for CHECK: prints the first fix of that problem, as root would run it.
fix_for() {
	sed -n "/^problem  $1 /{n; s/^ *fix: *//; s/sudo //g; p; q}" out
}

# is_mended CHECK PATTERN: the doctor names the problem, and all is well after its fix.
is_mended() {
	finds 1 "^problem  $1 .*$2" --lanes rdma && eval "$(fix_for "$1")" && eventually is_well
}

is_well() {
	finds 0 '^ok +rdma +RDMA carried verified bytes through rxe0' --lanes rdma
}

gives_json() {
	try "${doctor[@]}" --json --mode eagre --lanes shm
	jq -e '.ok == false and (.findings[0] | .check == "settings" and .fixes[0].command)' out >/dev/null
}

is_well_on_shared_memory() {
	finds 0 '^ok +device +this host has no RDMA device' "$@" && grep -q 'rdma link add rxe0 type rxe netdev' out &&
		grep -q '^0 problems and 0 warnings\. Shared memory works' out
}

has_only_a_bad_setting() {
	finds 1 '^problem  settings ' --config absent && [[ $(grep -c ^problem out) == 1 ]]
}

without_a_device() {
	check "shared memory alone is healthy" is_well_on_shared_memory
	check "so it is with the example's lanes" is_well_on_shared_memory --lanes shm,rdma
	check "and with a low lock limit" eval '(ulimit -Sl 64 && is_well_on_shared_memory)'
	check "--json agrees" finds 0 '"ok": ?true' --json
	check "a bad setting is then the only problem" has_only_a_bad_setting
	check "lanes = rdma needs a device" finds 1 'fix: .*rdma link add rxe0 type rxe netdev' --lanes rdma
	check "so does direct mode" finds 1 '^problem  device ' --mode direct
	printf '[subnet 192.0.2.0/24]\nlanes = rdma\n' >rule.conf
	check "and a rule that allows only RDMA" finds 1 '^problem  device ' --config rule.conf
}

on_loopback() {
	need_packages_for command
	check "shared memory is tried" finds 0 '^ok +shm +shared memory carried verified' --lanes shm
	[[ -e /sys/class/infiniband ]] || without_a_device
	echo '[program bin/server]' >rule.conf
	check "a rule that cannot match is a warning" finds 0 '^warning  settings .*rule.conf:1: ' --lanes shm --config rule.conf
	check "a bad setting is a problem" finds 1 '^problem  settings .*did you mean "eager"' --mode eagre
	printf '[subnet 127.0.0.1]\nlanes = none\n' >rule.conf
	check "a rule that stops the trial is named" finds 1 '^problem  shm .*\(rule\)' --lanes shm --config rule.conf
	printf 'lanes = none\nlog = info:made\n[port 1]\nlanes = shm\n' >rule.conf
	check "a lane that only a rule allows is tried" finds 0 '^ok +shm ' --config rule.conf
	check "and the service's log is not made" test ! -e made
	check "--json has the findings" gives_json
	next_port
	check "an absent server is named, with its fix" finds 1 "fix: +sidelane bench --server --port $port" \
		127.0.0.1 -p "$port"
	start_server "$sidelane" bench --server --bind 127.0.0.1 --port "$port"
	check "the path to a server is tried" finds 0 '^ok +shm .*to 127.0.0.1' 127.0.0.1 -p "$port"
	check "so it is if only a rule by port allows a lane" finds 0 '^ok +shm .*to 127.0.0.1' 127.0.0.1 -p "$port" \
		--config rule.conf
	head -c 32 /dev/urandom | base64 >key
	check "keys that differ are named" finds 1 '^problem  shm .*\(key\)' 127.0.0.1 -p "$port" --key-file key
	check "a bad flag gets one line" says 2 "did you mean '--port'" doctor --prot 1
	check "so do two hosts" says 2 'one host' doctor a b
}

low_lock_limit_is_mended() {
	ulimit -Sl 64 && is_mended lock-limit 'ulimit -l.* is low, at 64 KiB'
}

describe_host() {
	lsmod && rdma link && rdma resource && ip address
}

host_is() {
	[[ $(describe_host) == "$1" ]]
}

# finds_with_file FILE TEXT ARGUMENT...: as finds, while that file of sysfs has this text.
finds_with_file() {
	local failed=0

	echo "$2" >fake && mount --bind fake "$1" || return
	finds "${@:3}" || failed=1
	umount "$1" && return $failed
}

# A card's directory has an entry named `device`, which rxe's lacks.
warns_of_no_class_on_a_card() {
	local device failed=0

	device=$(realpath /sys/class/infiniband/rxe0)
	mkdir -p real card/device && mount --bind "$device" real && ln -s "$PWD"/real/* card &&
		mount --bind card "$device" || return
	try "${doctor[@]}" --lanes rdma && grep -A 1 '^warning  class ' out | grep -q 'traffic_class = dscp' || failed=1
	try "${doctor[@]}" --lanes rdma --traffic-class 0 && grep -q '^ok  *class ' out || failed=1
	umount "$device" real && return $failed
}

in_the_lab() {
	local before

	copy_for_others
	before=$(describe_host)
	check "a good host has no problem" is_well
	check "and is as it was" eventually host_is "$before"
	check "rdma-core's release is named" finds 0 '^ok +rdma-core +the RDMA libraries are release [1-9][0-9]$' --lanes rdma
	check "forks are found safe" finds 0 '^ok +fork ' --lanes rdma
	check "the traffic class is shown" finds 0 '^ok +class .*104 \(DSCP 26\), by the traffic_class setting' --lanes rdma \
		--traffic-class 'dscp 26'
	check "a card with no traffic class is a warning" warns_of_no_class_on_a_card
	check "a device without a GUID is named, with its fix" finds_with_file /sys/class/infiniband/rxe0/node_guid \
		0000:0000:0000:0000 1 'fix: .*vf NUMBER node_guid' --lanes rdma
	doctor=("${ordinary[@]}" "${copied[@]}" doctor)
	chmod 600 /dev/infiniband/uverbs0
	check "missing permissions are mended" is_mended permissions 'no permission.*uverbs0'
	check "a low lock limit is mended" low_lock_limit_is_mended
	doctor=("$sidelane" doctor)
	ip link set "$LAB_NETDEV" down
	check "a link that is down is mended" is_mended port 'DOWN'
	ip link set "$LAB_NETDEV" mtu 576
	check "a small MTU is a warning" finds 0 '^warning  mtu .*only 256' --lanes rdma
	ip link set "$LAB_NETDEV" mtu 9000
	rdma link del rxe0
	check "with no device, shared memory is enough" is_well_on_shared_memory
	check "no device is mended" is_mended device 'no RDMA device'
	eventually rmmod rdma_ucm
	check "a missing module is mended" is_mended modules rdma_ucm
	ip address flush dev "$LAB_NETDEV"
	check "no address is named" finds 1 "fix: .*ip address add .* dev $LAB_NETDEV"
}

# As a switch with a smaller MTU would, but for RoCE alone.
drop_large_packets() {
	tc filter add dev "$LAB_NETDEV" egress protocol ip u32 "${roce[@]}" match u16 0x1000 0x1000 at 2 action trap
}

as_client() {
	prepare_wire "$LAB_NETDEV"
	eventually test -e "$LAB_SYNC/listening"
	check "the path over RDMA is tried" finds 0 "^ok +rdma .*to $LAB_PEER_ADDR" "$LAB_PEER_ADDR"
	drop_large_packets
	check "lost large packets are blamed on the MTU" finds 1 '^problem  mtu ' "$LAB_PEER_ADDR"
	mend_wire "$LAB_NETDEV"
	drop_roce "$LAB_NETDEV" ingress
	check "a blocked RoCE port is named" finds 1 'fix: .*udp --dport 4791' "$LAB_PEER_ADDR"
	rdma link del rxe0
	check "a path to another host needs a device" finds 1 '^problem  device ' "$LAB_PEER_ADDR"
	touch "$LAB_SYNC/done"
}

as_server() {
	port=7470 server_limit=240
	start_server "$sidelane" bench --server && touch "$LAB_SYNC/listening" || exit 1
	within "$server_limit" test -e "$LAB_SYNC/done"
}

on_iwarp() {
	check "iWARP is said to have no lanes" finds 1 '^warning +device .*iWARP'
	check "direct mode is tried on it" finds 0 '^ok +rdma .*through siw0' --mode direct
}

case ${1-} in
iwarp) on_iwarp ;;
rdma) in_the_lab ;;
client | server) "as_$1" ;;
*) on_loopback ;;
esac
finish
