#!/bin/bash
# Installs Sidelane outside the checkout in each way that a user can, and runs the README's example there.
#
#   tests/packages.sh [distcheck|tarball|clone|packages]...    all four by default
set -uo pipefail
# shellcheck source=tests/support/tap.sh
. "$(dirname "$0")/support/tap.sh"
# shellcheck source=tests/support/markdown.sh
. "$top/tests/support/markdown.sh"

readonly self=$top/tests/packages.sh

# run_commands COMMANDS [WRAPPER...]: as a reader's shell would, but a command that fails ends them.
# This is root already, and may have no sudo.
run_commands() {
	timeout 1200 "${@:2}" bash -ec "sudo() { \"\$@\"; }; $1"
}

# cover_system DIRECTORY: from here on, what this mount namespace writes to the system goes to memory there.
cover_system() {
	local directory

	mount -t tmpfs -o mode=755 changes "$1" && cd "$1" || return
	for directory in usr etc var; do
		mkdir -p "$directory"/{upper,work} &&
			mount -t overlay -o "lowerdir=/$directory,upperdir=$directory/upper,workdir=$directory/work" \
				changes "/$directory" || return
	done
	# A package must not start its service, or reach the host's systemd.
	printf '#!/bin/sh\nexit 101\n' >/usr/sbin/policy-rc.d && chmod +x /usr/sbin/policy-rc.d &&
		{ [[ ! -d /run/systemd/system ]] || mount -t tmpfs empty /run/systemd/system; } &&
		rm -f /usr/{,local/}bin/sidelane /usr/{lib/*,local/lib}/libsidelane* /etc/sidelane.conf
}

# The example then runs with no network, and the Debian packages run no other command of the README's.
installs_what_the_readme_needs() {
	local commands

	commands=$(commands_under install "$readme" && commands_under example "$readme") && apt_get update &&
		quietly run_commands "$(grep '^sudo apt' <<<"$commands")"
}

# installs_as_the_readme_says SOURCE: what is installed must work with no source left.
installs_as_the_readme_says() {
	local commands

	commands=$(commands_under install "$readme") && cp -R "$1" source &&
		quietly run_commands "$commands" env -C source && rm -rf source
}

# redis_is_on_a_lane PREFIX: as the installed command shows, and with the installed shim.
redis_is_on_a_lane() {
	local pid

	pid=$("$1/bin/sidelane" stat --json | jq -e 'first(.connections[] |
		select(.process == "redis-server" and .carrier == "shm" and .lane_sent > 10000)).pid') && [[ $pid ]] &&
		grep -q " $1/lib/.*libsidelane-preload" "/proc/$pid/maps"
}

# runs_the_example PREFIX
runs_the_example() {
	local commands example status=0

	commands=$(commands_under example "$readme") || return
	run_commands "ip link set lo up; $commands" unshare --net &>example.out &
	example=$!
	within 120 redis_is_on_a_lane "$1" || status=1
	wait "$example" && (($(grep -c 'GET: .* requests per second' example.out) >= 2)) || status=1
	tr '\r' '\n' <example.out | grep -v 'rps=\|^ *$' | sed 's/^/# /'
	return "$status"
}

# builds_an_example PREFIX: the loader must find the installed library for it.
builds_an_example() {
	local flags examples=("$1"/share/doc/*sidelane*/examples/echo-server.c)

	read -ra flags < <(pkg-config --cflags --libs sidelane) && cc -o example "${examples[0]}" "${flags[@]}" &&
		ldd example >libraries && grep -q "libsidelane.so.0 => \(/usr\)\?${1#/usr}/lib" libraries
}

# has_the_drop_ins PREFIX: where docs/systemd.md looks for them.
has_the_drop_ins() {
	local file

	for file in "$top"/packaging/systemd-*.conf; do
		cmp "$file" "$1/share/doc/sidelane/examples/${file##*/}" || return
	done
}

runs_with_musl() {
	echo 'int main(void) { return 0; }' | musl-gcc -x c - -o musl && sidelane run ./musl
}

# install_and_use NAME SOURCE [PACKAGE...]: builds SOURCE, unless there are packages. It changes the system.
install_and_use() {
	local prefix=/usr/local readme=$2/README.md

	check "for $1, apt installs what the README names" installs_what_the_readme_needs
	if (($# == 2)); then
		check "$1 builds and installs with the README's commands" installs_as_the_readme_says "$2"
	else
		prefix=/usr
		check "$1 install" quietly dpkg -i --path-include='*' "${@:3}"
		# Debian's hardening flags add references to glibc.
		check "a musl program starts under the packaged shim" runs_with_musl
	fi
	check "from $1, the README's example runs, with Redis on a lane" runs_the_example $prefix
	check "from $1, an example builds with pkg-config" builds_an_example $prefix
	check "from $1, the systemd drop-ins are installed" has_the_drop_ins $prefix
}

# try_out NAME SOURCE [PACKAGE...]: in namespaces whose files and processes are thrown away.
try_out() {
	local as_root=()

	((EUID == 0)) || as_root=(sudo -n)
	if ! "${as_root[@]}" true 2>/dev/null; then
		echo "# left out, since it needs root or sudo without a password: installing $1"
		return
	fi
	mkdir -p changes
	part "$1" "${as_root[@]}" unshare --mount --pid --mount-proc --kill-child "$self" --inside "$work/changes" "$@"
}

unpack_tarball() {
	quietly make -C "$build" dist && mkdir -p "$1" && tar -xf "$build"/sidelane-*.tar.gz -C "$1" --strip-components 1
}

build_packages() {
	unpack_tarball debs/source && quietly env -C debs/source dpkg-buildpackage -us -uc -b &&
		compgen -G 'debs/libsidelane0_*.deb' && compgen -G 'debs/libsidelane-dev_*.deb' && compgen -G 'debs/sidelane_*.deb'
} >/dev/null

test_distcheck() {
	# VERBOSE prints the log of a failed test, which is gone afterwards.
	check "make distcheck passes" quietly make -C "$build" -j "$(nproc)" distcheck VERBOSE=1
}

test_tarball() {
	check "the tarball is made" unpack_tarball tarball
	try_out "the tarball" "$work/tarball"
}

test_clone() {
	[[ -e $top/.git ]] || return 0
	check "the repository can be cloned" quietly git clone --depth 1 "file://$top" clone
	try_out "a clone" "$work/clone"
}

test_packages() {
	check "the packages build" build_packages
	check "lintian finds no error or warning" quietly lintian --fail-on error,warning debs/*.changes
	try_out "the packages" "$work/debs/source" "$work"/debs/*.deb
}

if [[ ${1-} == --inside ]]; then
	(($$ == 1)) || die "--inside is only for the test's own namespaces"
	unset "${!SIDELANE_@}"
	export PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin DEBIAN_FRONTEND=noninteractive
	cover_system "$2" || die "could not cover the system's directories"
	install_and_use "${@:3}"
	finish
	exit
fi
(($#)) || set -- distcheck tarball clone packages
need_packages_for packaging
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work" || die "cannot enter $work"
for subject; do
	declare -F "test_$subject" >/dev/null || die "'$subject' is not distcheck, tarball, clone or packages"
	"test_$subject"
done
finish
