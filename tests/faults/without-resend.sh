#!/bin/bash
# Shows that the fault tests can fail: they must, on a shim that resends nothing at a return.
set -uo pipefail
# shellcheck source=tests/support/tap.sh
. "$(dirname "$0")/../support/tap.sh"

readonly broken=$build/without-resend

build_broken_shim() {
	rm -rf "$broken"
	quietly make -C "$build" distdir distdir="$broken" || return
	sed -i 's/remote_unconsumed(remote);$/0;/' "$broken/src/remote/records.c"
	! cmp -s {"$top","$broken"}/src/remote/records.c &&
		quietly env -C "$broken" ./configure --disable-tests --disable-lto &&
		quietly make -C "$broken" -j "$(nproc)" libsidelane-preload.la
}

explain() {
	cat "$broken/out"
}

# fails_in_the_lab COMMAND...
fails_in_the_lab() {
	# shellcheck disable=SC2016 # The guest expands these.
	"$top/scripts/lab" --timeout 200 sh -c 'mount --bind "$1" "$2" && shift 2 && exec "$@"' sh \
		"$broken/.libs/${shim##*/}" "$shim" "$@" >"$broken/out" 2>&1
	grep -q '^not ok ' "$broken/out"
}

build_broken_shim || die "could not build a shim without the resend"
check "without the resend, a connection does not outlive its device" fails_in_the_lab \
	env CK_RUN_CASE=a_connection_in_any_state_outlives_its_device "$build/tests/on-lanes"
check "without the resend, socat's echo does not" fails_in_the_lab "$top/tests/faults/servers.sh" socat
finish
