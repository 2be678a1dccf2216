#!/bin/bash
# Tests scripts/lab itself, and prints an `ok` or `not ok` line for each check.
# shellcheck disable=SC2016 # The guests expand what is in single quotes.
set -uo pipefail
# shellcheck source=tests/support/tap.sh
. "$(dirname "$0")/support/tap.sh"

case ${1-} in
'') ;;
--help | -h) echo "Usage: tests/lab.sh (tests scripts/lab in seven boots, about a minute)" && exit 0 ;;
*) die_status=2 die "unknown argument '$1'; try --help" ;;
esac

need_packages_for programs
background=''
work=$(realpath "$(mktemp -d)")
trap '[[ -z $background ]] || kill "$background"; rm -rf "$work"' EXIT
cd "$work" || exit 1

# Runs the lab, leaving `status` and the files `out` and `err`.
lab() {
	"$top/scripts/lab" --timeout 60 "$@" >out 2>raw
	status=$?
	grep -vE '^lab: (installing|updating|downloading|waiting) ' raw >err
}

explain() {
	echo "status $status"
	tail -n 15 out err
}

# ended_with STATUS PATTERN: checks the last run's status and standard error.
ended_with() {
	((status == $1)) && grep -q "$2" err
}

# Succeeds if none of these processes runs. An orphan may stay a zombie.
gone() {
	local pid

	for pid; do
		! grep -qs '^State:.[^Z]' "/proc/$pid/status" || return 1
	done
}

refuses() {
	lab "$@"
	[[ $status == 125 && ! -s out && $(wc -l <err) == 1 ]]
}

test_bad_arguments() {
	check "an unknown option gets one line" refuses --bogus true
	check "an unknown kernel gets one line" refuses --kernel 5.4 true
	check "a bad time limit gets one line" refuses --timeout soon true
	check "a missing share gets one line" refuses --share absent true
	check "a missing command gets one line" refuses
}

test_one_guest() {
	local words=('two  words' '' '"$HOME" '\''*'\' $'new\nline' --help)

	mkdir 'a, share'
	echo host >file
	SIDELANE_PROBE='a b' CK_PROBE=c OTHER_PROBE=d lab --share 'a, share' bash -c '
		printf "[%s]" "$@" >"a, share/words"
		echo "$SIDELANE_PROBE/$CK_PROBE/${OTHER_PROBE-}/$SIDELANE_LAB/$LAB_ADDR" >"a, share/variables"
		echo "$(uname -r) $(rdma link)" >"a, share/device"
		{ dmesg | grep -o "Brought up.*"; nproc; } >"a, share/cpus"
		cat file
		echo guest >file
		echo first >&2
		echo second >/dev/stderr
		sleep 600 &
		seq 50000
		exit 42' guest "${words[@]}"
	check "the exit status passes through" test "$status" = 42
	check "standard output passes through whole" cmp -s out <(echo host && seq 50000)
	check "standard error passes through apart" test "$(<err)" = $'first\nsecond'
	check "arguments keep their quoting" cmp -s 'a, share/words' <(printf '[%s]' "${words[@]}")
	check "only the listed variables pass" grep -qsx 'a b/c//1/192.0.2.1' 'a, share/variables'
	check "writes outside a share are discarded" test "$(<file)" = host
	check "it boots on one CPU and runs on two" test "$(<'a, share/cpus')" = $'Brought up 1 node, 1 CPU\n2'
	check "kernel 6.1 has rxe" grep -qs '^6\.1\..* rxe0/1 state ACTIVE' 'a, share/device'
}

test_time_limit() {
	lab --kernel 6.12 --timeout 10 bash -c 'echo "$(uname -r) $(rdma link)"; sleep 600'
	check "kernel 6.12 has rxe" grep -q '^6\.12\..* rxe0/1 state ACTIVE' out
	check "the time limit gives 124" ended_with 124 'time limit'
}

test_crash() {
	lab bash -c '
		echo "<0>Oops: a made-up fault" >/dev/kmsg
		for line in {1..99}; do echo "<0>frame $line" >/dev/kmsg; done
		echo c >/proc/sysrq-trigger'
	check "a guest's crash gives 125 and its console" ended_with 125 'Kernel panic'
	check "its last line names the first fault" grep -q 'stopped unexpectedly: Oops: a made-up fault' <(tail -n 1 err)
	check "the console starts at that fault" grep -q 'frame 1$' err
}

started_or_gone() {
	grep -q started out || gone "$background"
}

left_nothing() {
	((status == $1 && ${#children[@]} > 0)) && within 5 gone "${children[@]}"
}

# test_signal SIGNAL STATUS
test_signal() {
	local children=()

	: >out
	# A background job would otherwise start with SIGINT ignored.
	env --default-signal=INT "$top/scripts/lab" --timeout 60 sh -c 'echo started; sleep 600' >out 2>err &
	background=$!
	within 900 started_or_gone
	read -ra children <"/proc/$background/task/$background/children"
	{
		kill "-$1" "$background"
		wait "$background"
	} 2>/dev/null
	status=$? background=''
	check "output is live, and nothing is left after SIG$1" left_nothing "$2"
}

test_pair() {
	lab --peer '
		until [ -e "$LAB_SYNC/listening" ]; do sleep 0.1; done
		rstream -s "$LAB_PEER_ADDR" -T v -S 5000 -C 5 -I 5' bash -c '
		rstream -b "$LAB_ADDR" -T v -S 5000 -C 5 -I 5 &
		until rdma resource show cm_id | grep -q LISTEN; do sleep 0.1; done
		touch "$LAB_SYNC/listening"
		wait $! && echo "packets $(cat /sys/class/infiniband/rxe0/ports/1/hw_counters/sent_pkts)"'
	check "a pair runs rstream" test "$status $(grep -c '^custom' out) $(<err)" = '0 2 '
	check "a pair's traffic goes over rxe" grep -qE '^packets [0-9]{2,}' out

	lab --peer 'exit 7' bash -c '
		cat /sys/kernel/slab/skbuff_head_cache/{sanity_checks,poison}
		echo "BUG skbuff_head_cache: made-up damage" >/dev/kmsg
		echo 32 >/proc/sys/kernel/tainted'
	check "a failing peer fails the run" ended_with 7 peer
	check "a pair's kernels check their packet buffers" test "$(<out)" = $'1\n1'
	check "damage that a kernel found is shown" grep -q 'made-up damage' err
}

test_bad_arguments
test_one_guest
test_time_limit
test_crash
test_signal INT 130
test_signal KILL 137
test_pair
finish
