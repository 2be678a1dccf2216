# Reports the checks of a shell test as `ok` and `not ok` lines.
# shellcheck shell=bash

# shellcheck source=scripts/lib/common.sh
. "$(dirname "$(realpath "${BASH_SOURCE[0]}")")/../../scripts/lib/common.sh"

# Where tests/install.sh installs the library and builds the examples.
# shellcheck disable=SC2034
readonly stage=$build/stage library=$build/.libs/libsidelane.so shim=$build/.libs/libsidelane-preload.so
# udpong's client, on our library. patient.c says why it needs more.
# shellcheck disable=SC2034
readonly udpong_client=(env LD_PRELOAD="$build/tests/.libs/patient.so $library" udpong -T e -C 300 -S 900)
failures=0

# check NAME COMMAND...: on failure, calls the test's own `explain` if it has one.
check() {
	if "${@:2}"; then
		echo "ok - $1"
		return
	fi
	echo "not ok - $1"
	! declare -F explain >/dev/null || explain | sed 's/^/#   /'
	failures=$((failures + 1))
}

# part NAME COMMAND...: runs another test program, which prints `ok` and `not ok` lines of its own.
part() {
	local start=$SECONDS status=0

	"${@:2}" || status=$?
	echo "# $1: $((SECONDS - start)) s"
	((status != 0)) || return 0
	echo "not ok - $1 ended with status $status"
	failures=$((failures + 1))
}

# Succeeds under scripts/test without --full. A test that is run by hand does everything.
is_quick() {
	[[ -n ${SIDELANE_TEST_QUICK-} ]]
}

# in_full COMMAND...: a quick run leaves the command out.
in_full() {
	is_quick || "$@"
}

# found TEXT: fails, and leaves the reason for `explain`.
found() {
	# shellcheck disable=SC2034 # the test's own `explain` prints it
	finding=$1
	return 1
}

# within SECONDS COMMAND...: waits for the command to succeed.
within() {
	local deadline=$((SECONDS + $1))

	until "${@:2}"; do
		((SECONDS < deadline)) || { echo "# still false after $1 s: ${*:2}" >&2 && return 1; }
		sleep 0.05
	done
}

# eventually COMMAND...
eventually() {
	within 60 "$@"
}

# The last command of a test, which gives it its exit status.
finish() {
	((failures == 0))
}
