#!/bin/bash
# Checks the rules of docs/lanes.md and docs/one-host.md with spin: they keep the promises, and
# breaking one does not. With arguments, such as `CLOSE KILL BYTES0=1`, searches that one configuration
# of tests/model/lane.pml and prints the steps that lead to a violation. Put `local` or `challenge`
# first for another model, as in `local KILL=1 RETURN=3`.
set -u
# shellcheck source=tests/support/tap.sh
. "$(dirname "$(realpath "$0")")/support/tap.sh"

need_packages_for model
work=$(mktemp -d) || die "cannot create a temporary directory"
trap 'rm -rf "$work"' EXIT
cp "$top"/tests/model/*.pml "$work" || die "cannot copy the models"
cd "$work" || die "cannot enter $work"
model=lane.pml

explain() {
	cut -c 1-200 log
}

# search MACRO...: visits every state or stops at a violation, and writes `log`. At these sizes,
# optimising pan takes longer than it saves.
search() {
	rm -f pan "$model.trail"
	{
		timeout 600 spin "${@/#/-D}" -a "$model" &&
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
	[[ $1 != @(local|challenge) ]] || { model=$1.pml && shift; }
	check "$*" holds "$@"
	[[ ! -f $model.trail ]] || timeout 600 spin "${@/#/-D}" -T -t "$model" | grep '^end' | uniq
	finish
	exit
fi

check "moves and returns keep both streams, held early or not" holds EAGER BYTES0=2 BYTES1=1
check "a half-close follows the last byte" holds HALF_CLOSE BYTES0=1 BYTES1=1
check "a close loses nothing" holds CLOSE BYTES0=1 BYTES1=1
check "a hand-over leaves the rest in TCP alone" holds HAND_OVER BYTES0=2 BYTES1=1
check "a kill never gives an early end of file" holds KILL BYTES0=2 BYTES1=1
check "closes, hand-overs and kills mix" holds CLOSE HAND_OVER KILL BYTES0=1 BYTES1=0
check "a return without records keeps both streams" holds LEAVE BYTES0=2 BYTES1=1
in_full check "a return without records and a close mix" holds LEAVE CLOSE BYTES0=1 BYTES1=1
in_full check "a return without records, a hand-over and a kill mix" holds LEAVE HAND_OVER KILL BYTES0=1 BYTES1=0
check "an end that doubts writes its record second" holds DOUBT EAGER BYTES0=1 BYTES1=1
in_full check "doubts, closes and hand-overs mix" holds DOUBT CLOSE HAND_OVER BYTES0=1 BYTES1=0
check "a plain peer sees no record, whatever a stranger says" holds PLAIN EAGER HALF_CLOSE CLOSE HAND_OVER KILL BYTES0=2 BYTES1=2

# broken RULE MACRO...: the configuration is part of one that holds above.
broken() {
	check "spin finds a violation with $1" fails "BROKEN=$1" BYTES0=1 BYTES1=0 "${@:2}"
}

broken NO_RESEND
in_full broken NO_SKIP
in_full broken NO_LINGER KILL
in_full broken TRUST_CLAIM PLAIN
in_full broken RECORD_AFTER_CLOSED CLOSE
in_full broken NO_LAST_ACK CLOSE
in_full broken TRUST_ANY_PEER CLOSE
in_full broken CLOSE_IN_EXPECT CLOSE
in_full broken CLOSE_IN_OVERLAP CLOSE
in_full broken LATE_FIN CLOSE
in_full broken FORGET_RESET KILL
in_full broken HAND_OVER_CUT HAND_OVER KILL
in_full broken EARLY_SETTLE KILL
in_full broken STAY_SETTLED KILL
in_full broken IGNORE_UNREAD KILL
in_full broken LONE_LEAVE LEAVE
in_full check "spin finds a violation with ACK_AFTER_LEAVE" fails BROKEN=ACK_AFTER_LEAVE LEAVE BYTES0=2 BYTES1=1

model=local.pml

# on_one_host NAME MACRO...
on_one_host() {
	check "on one host, $1" holds "${@:2}"
}

on_one_host "a killed writer loses nothing, and its reader wakes" KILL=1 RETURN=3 FUTEX=2 BYTES0=2
on_one_host "a kill during a move loses nothing" MOVING KILL=1 BYTES0=2
on_one_host "a close ends as on TCP" CLOSE=1 HALF_CLOSE=1 BYTES0=2 BYTES1=1
on_one_host "a hand-over gives every byte or an error" KILL=1 HAND_OVER=2 UNLINK=2 BYTES0=2 BYTES1=1
in_full on_one_host "a kill with bytes unread ends as on TCP" KILL=1 RETURN=3 BYTES0=2 BYTES1=1
in_full on_one_host "a kill during a move ends as on TCP" MOVING KILL=1 BYTES1=1
in_full on_one_host "a close during a move ends as on TCP" MOVING CLOSE=1 BYTES1=1
in_full on_one_host "a move loses no wake-up on a futex" MOVING FUTEX=2 BYTES0=2
in_full on_one_host "a move loses no wake-up on a doorbell" MOVING DOORBELL=2 HALF_CLOSE=1 CLOSE=1
in_full on_one_host "a hand-over keeps the error of a close" CLOSE=1 HAND_OVER=2 BYTES0=2 BYTES1=1
in_full on_one_host "a reader that leaves as its peer dies gets no byte twice" \
	KILL=1 HALF_CLOSE=1 HAND_OVER=2 UNLINK=2 BYTES0=2 BYTES1=1
in_full on_one_host "a forked process goes on writing" FORKED KILL=1 RETURN=1 HALF_CLOSE=1 DOORBELL=2 BYTES0=2
in_full on_one_host "a forked process goes on reading" FORKED KILL=1 CLOSE=2 BYTES1=2
in_full on_one_host "a forked process leaves no gap" \
	FORKED KILL=1 HAND_OVER=2 UNLINK=2 BYTES0=2
in_full on_one_host "a sign leaves no gap" FORKED SIGNS KILL=1 HAND_OVER=2 UNLINK=2 BYTES0=2
in_full on_one_host "a sign follows the resend" FORKED SIGNS KILL=1 CLOSE=2 BYTES1=2
in_full on_one_host "a forked process goes on without a stopped owner" FORKED OUST BYTES0=2 BYTES1=1
in_full on_one_host "an ousting during a move loses nothing" FORKED OUST MOVING BYTES0=2
in_full on_one_host "an ousting loses no wake-up" FORKED OUST FUTEX=2 HALF_CLOSE=1 BYTES0=2
in_full on_one_host "an ousting and a hand-over leave no gap" FORKED OUST HAND_OVER=2 UNLINK=2 BYTES0=2
in_full on_one_host "a close after an ousting ends as on TCP" FORKED OUST CLOSE=3 BYTES1=1
in_full on_one_host "half-closes pass an ousted owner" FORKED OUST HALF_CLOSE=3
in_full on_one_host "a kill while the rest is put back gives no early end" \
	FORKED KILL=1 CLOSE=2 HALF_CLOSE=2 HAND_OVER=1 BYTES1=1
in_full on_one_host "an ousting and a kill mix" FORKED OUST KILL=3 BYTES1=1
in_full on_one_host "two hand-overs are not taken for an ousting" FORKED HAND_OVER=3 BYTES1=1
in_full on_one_host "a killed writer's bytes are put back behind those on TCP" \
	KILL=1 RETURN=1 HAND_OVER=2 BYTES0=2
in_full on_one_host "closes, hand-overs and kills mix" KILL=3 CLOSE=3 HAND_OVER=3 HALF_CLOSE=3

# broken_on_one_host RULE MACRO...: the configuration is part of one that holds above.
broken_on_one_host() {
	check "on one host, spin finds a violation with $1" fails "BROKEN=$1" "${@:2}"
}

broken_on_one_host NO_SALVAGE KILL=1 RETURN=1
in_full broken_on_one_host NO_RESEND RETURN=1
in_full broken_on_one_host NO_FREEZE RETURN=1 BYTES0=2
in_full broken_on_one_host NO_LINGER KILL=1 HAND_OVER=2
in_full broken_on_one_host NO_DRAIN MOVING KILL=1 BYTES0=2
in_full broken_on_one_host LATE_BORROWED MOVING KILL=1
in_full broken_on_one_host EARLY_DONE KILL=1 RETURN=1
in_full broken_on_one_host NO_REFUSAL CLOSE=2
in_full broken_on_one_host TRUST_FIN CLOSE=1 HALF_CLOSE=1 BYTES0=2 BYTES1=1
in_full broken_on_one_host LATE_FIN HALF_CLOSE=1
in_full broken_on_one_host NO_TCP_READ MOVING KILL=1 BYTES0=0 BYTES1=1
in_full broken_on_one_host AWAIT_DONE CLOSE=2
in_full broken_on_one_host FORGET_ERROR CLOSE=1 HAND_OVER=2 BYTES0=2 BYTES1=1
in_full broken_on_one_host NO_SUMMONS HAND_OVER=2
in_full broken_on_one_host IGNORE_MARK FORKED KILL=1 HAND_OVER=2 BYTES0=2
in_full broken_on_one_host HASTY_SIGN FORKED SIGNS KILL=1 HAND_OVER=2 BYTES0=2
in_full broken_on_one_host IGNORE_OUSTING FORKED OUST HAND_OVER=2 BYTES0=2
in_full broken_on_one_host NO_IDLE_CHECK FORKED OUST BYTES0=0 BYTES1=1
in_full broken_on_one_host DROP_QUEUE KILL=1 RETURN=1 HAND_OVER=2 BYTES0=2
in_full broken_on_one_host NO_WILL FORKED KILL=1 RETURN=1 BYTES0=2
in_full broken_on_one_host NO_SECOND_LOOK FUTEX=2
in_full broken_on_one_host LATE_RUNG MOVING DOORBELL=2
in_full broken_on_one_host TRUST_FUTEX KILL=1 FUTEX=2
in_full broken_on_one_host LOSE_ERROR FORKED KILL=1 CLOSE=2 BYTES1=2
in_full broken_on_one_host KEEP_RESENT KILL=1 UNLINK=2
in_full broken_on_one_host HASTY_END MOVING CLOSE=1 BYTES0=0 BYTES1=1

model=challenge.pml

check "a third container gets no further than the exchange, whatever it sees or has sent" holds ONE_WAY WATCHER CHOOSER
for rule in HASHED_STAMP LOOSE_EXCHANGE; do
	in_full check "in an exchange, spin finds a violation with $rule" fails BROKEN=$rule ONE_WAY
done
check "neither a twin nor a stranger that knows the timestamp passes a challenge" holds INSIDER ONE_WAY
in_full check "in a conversation, not even one that watches the byte counts does" holds INSIDER WATCHER
check "spin finds that such a watcher can make a one-way stream's pledge" fails INSIDER ONE_WAY WATCHER
in_full check "spin finds that such a stranger passes if it chooses the bytes" fails INSIDER ONE_WAY CHOOSER
check "in a challenge, spin finds a violation with NO_CHANNEL" fails BROKEN=NO_CHANNEL INSIDER ONE_WAY
for rule in LATE_COMMITMENT LATE_PLEDGE TRUST_HINTS HEED_UNPROVEN; do
	in_full check "in a challenge, spin finds a violation with $rule" fails BROKEN=$rule INSIDER ONE_WAY
done
in_full check "in a challenge, spin finds a violation with ANY_PLEDGE" fails BROKEN=ANY_PLEDGE INSIDER WATCHER
finish
