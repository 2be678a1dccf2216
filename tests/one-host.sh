#!/bin/bash
# Runs the tests that need one host with RDMA, one subject after another in the same lab guest.
#
#   scripts/lab tests/one-host.sh [SUBJECT...]
#
# The subjects are programs, sockets, cards, faults, command, switch, doctor, hosts, containers, servers and disturbed_servers.
# With scripts/lab --device siw, the one subject is iwarp. The default is programs and sockets, which also run on the host of a real device.
set -uo pipefail
# shellcheck source=tests/support/tap.sh
. "$(dirname "$0")/support/tap.sh"

# A guest has two CPUs, and a third test fills the time that the others spend waiting.
export SIDELANE_TEST_JOBS=${SIDELANE_TEST_JOBS:-3}
# The limit on a test only ends a hang. A storm or a sweep of faults can take a minute in emulation.
export CK_TIMEOUT_MULTIPLIER=4

readonly card_layer=$build/tests/.libs/libcard.so

# Undoes the devices and addresses that earlier tests added or removed. With a new device, no
# packet of an earlier connection can count against a test that expects none.
renew_device() {
	local path

	[[ -n ${SIDELANE_LAB-} ]] || return 0
	for path in /sys/class/infiniband/*; do
		[[ ! -e $path ]] || rdma link del "${path##*/}" || die "could not delete ${path##*/}"
	done
	for path in /sys/class/net/late*; do
		[[ ! -e $path ]] || ip link del "${path##*/}" || die "could not delete ${path##*/}"
	done
	{
		ip address flush dev "$LAB_NETDEV" scope global &&
			ip address add "$LAB_ADDR/24" dev "$LAB_NETDEV" &&
			ip address add "$LAB_ADDR6/64" dev "$LAB_NETDEV" nodad &&
			rdma link add rxe0 type rxe netdev "$LAB_NETDEV" && chmod 666 /dev/infiniband/*
	} || die "could not add a new device"
}

# One datagram test wants more addresses than a socket has address handles.
add_addresses() {
	local host

	[[ -n ${SIDELANE_LAB-} ]] || return 0
	export SIDELANE_TEST_MORE_ADDRS=99
	for ((host = 2; host <= SIDELANE_TEST_MORE_ADDRS + 1; host++)); do
		echo "address add ${LAB_ADDR%.*}.$host/24 dev $LAB_NETDEV"
	done | ip -batch - || die "could not add addresses"
}

# c_tests PROGRAM [[-]TEXT...]: support/main.c explains the texts.
c_tests() {
	part "$1" "$build/tests/$1" "${@:2}"
}

test_programs() {
	part programs.sh "$top/tests/programs.sh"
}

# A quick run leaves out the longest tests, and the tables that run on shared memory too.
test_sockets() {
	local many_peers=:one_socket_serves_more_peers_than_it_has_handles

	c_tests on-rdma -$many_peers
	if is_quick; then
		c_tests on-auto lanes/{killing,moving,proofs}.c
		c_tests on-api -:a_long_run_of_small_messages -behaviour/stress.c
		c_tests on-shim shim/
		c_tests on-lanes cards/ lanes/{adopting,building,bypassing,confined,crossing,differential,intruders,opening}.c \
			lanes/{leaving,merging,strangers}.c :a_stream_is_whole_across_removals _added_after_the_first_lane_
	else
		c_tests on-auto
		c_tests on-api
		c_tests on-shim
		c_tests on-lanes
		renew_device
		add_addresses
		c_tests on-rdma $many_peers
	fi
}

# The tables again, with each card's manners. A quick run takes the byte-checked streams on one.
test_cards() {
	local card cards=(irdma) tests=(behaviour/transfer.c)

	is_quick || cards=(mlx5 irdma bnxt_re) tests=(behaviour/)
	for card in "${cards[@]}"; do
		local -x SIDELANE_TEST_CARD=$card
		part "on-api as $card" env LD_PRELOAD="$card_layer" "$build/tests/on-api" "${tests[@]}"
		part "on-lanes as $card" "$build/tests/on-lanes" "${tests[@]}"
		is_quick || part "on-auto as $card" env LD_PRELOAD="$card_layer" "$build/tests/on-auto" behaviour/transfer.c lanes/moving.c
	done
}

test_faults() {
	local sample=()

	! is_quick || sample=(:a_link_that_cannot_wake_its_sleeper)
	c_tests faults-api "${sample[@]}"
	! is_quick || sample+=(faults/numbers.c)
	c_tests faults-lanes "${sample[@]}"
}

# The raw peer of the other tests speaks only RoCE's form of the protocol.
test_iwarp() {
	part programs.sh "$top/tests/programs.sh"
	part doctor.sh "$top/tests/command/doctor.sh" iwarp
	c_tests on-iwarp
	c_tests on-api behaviour/ -behaviour/datagrams.c
	c_tests on-rdma rdma/iomap.c :a_small_riowrite -:an_unmapped_buffer_cannot_be_written
	is_quick || c_tests on-shim -behaviour/datagrams.c -udp
}

test_command() {
	part stat.sh "$top/tests/command/stat.sh" rdma
	part reasons.sh "$top/tests/command/reasons.sh" rdma
	part bench.sh "$top/tests/command/bench.sh" rdma
}

test_switch() {
	part switch.sh "$top/tests/command/switch.sh" rdma
}

test_doctor() {
	part doctor.sh "$top/tests/command/doctor.sh" rdma
}

test_hosts() {
	part hosts.sh "$top/tests/hosts.sh"
}

# The containers can open the device, which does not reach their addresses.
test_containers() {
	part containers.sh "$top/tests/containers.sh" 'ends the stream (ask)'
}

test_servers() {
	part servers.sh "$top/tests/servers.sh"
}

test_disturbed_servers() {
	part faults/servers.sh "$top/tests/faults/servers.sh"
}

(($#)) || set -- programs sockets
for subject; do
	declare -F "test_$subject" >/dev/null || die_status=2 die "there is no subject '$subject'"
done
# libibverbs loads every provider into each process, which in emulation takes longer than most tests.
[[ -z ${SIDELANE_LAB-} ]] || find /etc/libibverbs.d -name '*.driver' ! -name "$LAB_DEVICE.driver" -delete
for subject; do
	[[ $subject == "$1" ]] || part "a new device" renew_device
	"test_$subject"
done
finish
