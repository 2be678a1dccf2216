#!/bin/bash
# Checks the rules of docs/lanes.md with spin: they keep the promises, and breaking one does not.
# With arguments, such as `CLOSE KILL BYTES0=1`, searches that one configuration of
# tests/model/lane.pml and prints the steps that lead to a violation.
set -u
# shellcheck source=tests/support/tap.sh
. "$(dirname "$(realpath "$0")")/support/tap.sh"

need_packages_for model
work=$(mktemp -d) || die "cannot create a temporary directory"
trap 'rm -rf "$work"' EXIT
cp "$top/tests/model/lane.pml" "$work" || die "cannot copy the model"
cd "$work" || die "cannot enter $work"

explain() {
	cut -c 1-200 log
}

# search MACRO...: visits every state or stops at a violation, and writes `log`. At these sizes,
# optimising pan takes longer than it saves.
search() {
	rm -f pan lane.pml.trail
	{
		timeout 600 spin "${@/#/-D}" -a lane.pml &&
			timeout 600 gcc -w -O0 -DSAFETY -DNOREDUCE -DNOCOMP -DNOBOUNDCHECK -DMEMLIM=2500 \
				-o pan pan.c &&
			timeout 600 ./pan -n -w21 -m10000
	} >log 2>&1
}

# pan reports no errors after a search that was cut short, too.
holds() {
	search "$@" && grep -q '^Full statespace search' log && grep -q 'errors: 0$' log &&
		! grep -Eqi 'not completed|depth too small|out of memory|MEMLIM' log &&
		awk '/states, stored/ { print "# " $1 " states" }' log
}

fails() {
	search "$@" && grep -q '^pan:1: assertion violated' log
}

if (($#)); then
	check "$*" holds "$@"
	[[ ! -f lane.pml.trail ]] || timeout 600 spin "${@/#/-D}" -T -t lane.pml | grep '^end'
	finish
	exit
fi

check "moves and returns keep both streams, held early or not" holds EAGER BYTES0=2 BYTES1=1
check "a half-close follows the last byte" holds HALF_CLOSE BYTES0=1 BYTES1=1
check "a close loses nothing" holds CLOSE BYTES0=1 BYTES1=1
check "a hand-over leaves the rest in TCP alone" holds HAND_OVER BYTES0=2 BYTES1=1
check "a kill never gives an early end of file" holds KILL BYTES0=2 BYTES1=1
check "closes, hand-overs and kills mix" holds CLOSE HAND_OVER KILL BYTES0=1 BYTES1=0
check "a plain peer sees no record" holds PLAIN EAGER HALF_CLOSE CLOSE HAND_OVER KILL BYTES0=2 BYTES1=2

# broken RULE MACRO...: the configuration is part of one that holds above.
broken() {
	check "spin finds a violation with $1" fails "BROKEN=$1" BYTES0=1 BYTES1=0 "${@:2}"
}

broken NO_RESEND
in_full broken NO_SKIP
in_full broken NO_LINGER KILL
in_full broken NO_CLAIM_CHECK PLAIN
in_full broken RECORD_AFTER_CLOSED CLOSE
in_full broken NO_LAST_ACK CLOSE
in_full broken TRUST_ANY_PEER CLOSE
in_full broken CLOSE_IN_EXPECT CLOSE
in_full broken CLOSE_IN_OVERLAP CLOSE
in_full broken LATE_FIN CLOSE
in_full broken FORGET_RESET KILL
in_full broken HAND_OVER_CUT HAND_OVER KILL
finish
