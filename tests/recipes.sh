#!/bin/bash
# Runs the commands of docs/recipes.md as they are written, and checks that a lane carried the requests.
#
#   tests/recipes.sh [TEXT]   the recipes whose heading contains TEXT
set -uo pipefail
# shellcheck source=tests/support/tap.sh
. "$(dirname "$0")/support/tap.sh"
# shellcheck source=scripts/lib/containers.sh
. "$top/scripts/lib/containers.sh"
# shellcheck source=scripts/lib/unpack.sh
. "$top/scripts/lib/unpack.sh"

rerun_on_own_host reach "$@"

readonly wanted=${1-} recipe_limit=200 reader=64005
page=$top/docs/recipes.md finding='' tried=0

explain() {
	[[ -z $finding ]] || echo "$finding"
	tr '\r' '\n' <"$work/output" | tail -n 20 | cut -c -200
}

# section HEADING: prints the text under that heading. The title's is the page's introduction.
section() {
	awk -v heading="$1" '/^##? / { inside = substr($0, index($0, " ") + 1) == heading } inside' "$page"
}

# Prints the commands of a section's blocks. The last block stops the servers and may remove their
# network devices, so each block is preceded by a command that saves the devices' counters.
commands() {
	awk '/^```$/ { inside = 0 } inside; /^```sh$/ { inside = 1; print "save_counters" }'
}

save_counters() {
	{ cat /proc/net/dev && ip -all netns exec cat /proc/net/dev; } >"$HOME/counters"
}

packets_received() {
	awk '$1 ~ /^(lo|eth0):$/ { sum += $3 } END { printf "%.0f\n", sum }' "$work/home/counters"
}

# From the report of redis-benchmark, the gRPC client, wrk or pgbench.
requests_completed() {
	sed -nE 's/^ *([0-9]+) requests (completed|in ).*/\1/p; s/^number of transactions actually processed: //p' \
		"$work/output"
}

# follow HEADING [VARIABLE=VALUE...]: sets `requests` and `packets`. The recipe's processes end with it.
follow() {
	local as_reader=(setpriv --reuid "$reader" --regid "$reader" --clear-groups)

	((CONTAINERS_HAVE_USERS)) || as_reader=(unshare --map-user "$reader" --map-group "$reader")
	[[ $(section "$1") != *'Run this recipe as root'* ]] || as_reader=()
	rm -rf "${work:?}/home" && mkdir -m 777 "$work/home" || return
	{ declare -f save_counters && { section Recipes && section "$1"; } | commands; } >"$work/recipe"
	timeout -s KILL $recipe_limit unshare --net --pid --fork --kill-child --mount-proc \
		sh -c 'ip link set lo up && exec "$@"' sh "${as_reader[@]}" \
		env -i -C "$work/home" {HOME,TMPDIR}="$work/home" PATH="$path" LD_LIBRARY_PATH="$work/bin" \
		SIDELANE_CONFIG=/dev/null "${@:2}" bash -e "$work/recipe" </dev/null &>"$work/output" ||
		found "the commands ended with status $?" || return
	requests=$(requests_completed) packets=$(packets_received)
	[[ $requests == [1-9]*([0-9]) ]] || found "the client reported no requests" || return
	! grep -E 'Non-2xx|Socket errors' "$work/output" || found "some requests failed" || return
	finding="$requests requests took $packets packets"
}

# No client sends a request before the last one's reply, so on TCP each takes two packets on each hop.
uses_lanes() {
	follow "$1" && ((packets < requests / 2)) && echo "# $finding"
}

# Shows that the count of packets can tell TCP from a lane.
uses_tcp_without_lanes() {
	follow "$1" SIDELANE_LANES=none && ((packets >= 2 * requests))
}

# Follows the recipe for containers, with the directory of docs/containers.md in place of its own.
shares_a_private_directory() {
	local page=$work/page.md

	sed -n '/^<!-- directory -->$/,/^```$/p' "$top/docs/containers.md" | commands | grep -vx save_counters | bash -e &&
		! setpriv --reuid "$reader" --regid "$reader" --clear-groups test -e /run/sidelane-pods/shared || return
	sed 's|^mkdir .* /run/sidelane$|mount --bind --mkdir /run/sidelane-pods/shared /run/sidelane|; /^rmdir /d' \
		"$top/docs/recipes.md" >"$page" && grep -q '^mount --bind' "$page" && uses_lanes Containers
}

# Other users may be unable to reach the build directory.
set_up() {
	work=$(mktemp -d)
	trap 'umount -q "$work/root"; rm -rf "$work"' EXIT
	umask 022
	path=$work/bin:$work/root/usr/bin:$work/root/usr/sbin:$work/root/$postgres_bin:/usr/bin:/bin
	chmod 755 "$work" && mkdir "$work/bin" &&
		cp -L "$build"/.libs/libsidelane{.so.0,-preload.so} "$build/tools/.libs/sidelane" "$work/bin" &&
		mount --bind --mkdir "$build/servers/root" "$work/root" && mount -t tmpfs -o mode=755 tmpfs /run &&
		{ cat /etc/passwd && echo "reader:*:$reader:$reader::/:/bin/sh"; } >/run/passwd &&
		mount --bind /run/passwd /etc/passwd
}

try() {
	[[ $3 == *"$wanted"* ]] || return 0
	finding='' tried=$((tried + 1))
	check "$@"
}

set_up || die "could not set up the namespaces"
mapfile -t headings < <(sed -n 's/^## //p' "$page")
for heading in "${headings[@]}"; do
	try "the recipe for $heading uses lanes" uses_lanes "$heading"
done
try "with lanes off, the recipe for Node.js uses TCP" uses_tcp_without_lanes Node.js
((!CONTAINERS_HAVE_USERS)) || try "the directory of containers.md gives lanes, and keeps others out" shares_a_private_directory Containers
((tried)) || die "no recipe's heading contains '$wanted'"
finish
