#!/bin/bash
# Installs Sidelane outside the checkout in each way that a user can, and uses it there.
set -uo pipefail
# shellcheck source=tests/support/tap.sh
. "$(dirname "$0")/support/tap.sh"
# shellcheck source=tests/support/command.sh
. "$top/tests/support/command.sh"

# runs_iperf3 PREFIX: on a lane, as its own stat shows.
runs_iperf3() {
	local sidelane=$1/bin/sidelane

	next_port
	hold "$sidelane" run -- iperf3 -s -B 127.0.0.1 -p "$port"
	eventually listening || return
	hold "$sidelane" run -- iperf3 -c 127.0.0.1 -p "$port" -t 60 -b 1G
	shows "$held" "any(.carrier == \"shm\" and .peer.port == $port and .lane_sent > 1e7)" &&
		grep -q " $1/lib/.*libsidelane-preload" "/proc/$held/maps"
}

# builds_an_example PREFIX: with no device it can only say so, which shows that it loaded.
builds_an_example() {
	local flags examples=("$1"/share/doc/*sidelane*/examples/echo-server.c)

	read -ra flags < <(pkg-config --cflags --libs sidelane) && cc -o example "${examples[0]}" "${flags[@]}" &&
		LD_LIBRARY_PATH=$(pkg-config --variable=libdir sidelane) ldd example >libraries &&
		grep -q "libsidelane.so.0 => \(/usr\)\?${1#/usr}/lib" libraries
}

# use NAME PREFIX
use() {
	check "from $1, iperf3 runs on a lane" runs_iperf3 "$2"
	let_go
	check "from $1, an example builds with pkg-config" builds_an_example "$2"
}

# install_from DIRECTORY PREFIX
install_from() {
	quietly env -C "$1" ./configure --prefix="$2" --disable-tests --disable-lto CFLAGS=-O1 &&
		quietly make -C "$1" -j "$(nproc)" install
}

unpack_tarball() {
	quietly make -C "$build" dist && mkdir "$1" && tar -xf "$build"/sidelane-*.tar.gz -C "$1" --strip-components 1
}

from_the_tarball() {
	unpack_tarball tarball && install_from tarball "$work/from-tarball"
}

from_git() {
	quietly git clone --depth 1 "file://$top" clone && quietly autoreconf -i clone && install_from clone "$work/from-git"
}

build_packages() {
	mkdir debs && unpack_tarball debs/source && quietly env -C debs/source dpkg-buildpackage -us -uc -b &&
		compgen -G 'debs/libsidelane0_*.deb' && compgen -G 'debs/libsidelane-dev_*.deb' && compgen -G 'debs/sidelane_*.deb'
} >/dev/null

runs_with_musl() {
	echo 'int main(void) { return 0; }' | musl-gcc -x c - -o musl && /usr/bin/sidelane run ./musl
}

# In a mount namespace whose changes are thrown away.
with_packages_installed() {
	local directory

	for directory in usr etc var; do
		mkdir -p "changes/$directory"/{upper,work}
		mount -t overlay -o \
			"lowerdir=/$directory,upperdir=changes/$directory/upper,workdir=changes/$directory/work" \
			changes "/$directory" || die "could not cover /$directory"
	done
	check "the packages install" quietly dpkg -i --path-include='*' "$1"/*.deb
	use "the packages" /usr
	# Debian's hardening flags add references to glibc.
	check "a musl program starts under the packaged shim" runs_with_musl
}

if [[ ${1-} == --installed ]]; then
	mkdir changes && mount -t tmpfs changes changes && with_packages_installed "$2"
	umount -l changes
	finish
	exit
fi
need_packages_for packaging
# VERBOSE prints the log of a failed test, which is gone afterwards.
check "make distcheck passes" quietly make -C "$build" -j "$(nproc)" distcheck VERBOSE=1
check "the tarball builds and installs" from_the_tarball
PKG_CONFIG_PATH=$work/from-tarball/lib/pkgconfig use "the tarball" "$work/from-tarball"
if [[ -e $top/.git ]]; then
	check "a clone builds and installs" from_git
	PKG_CONFIG_PATH=$work/from-git/lib/pkgconfig use "a clone" "$work/from-git"
fi
check "the packages build" build_packages
check "lintian finds no error or warning" quietly lintian --fail-on error,warning debs/*.changes
if ((EUID == 0)); then
	unshare -m "$top/tests/packages.sh" --installed "$work/debs" || failures=$((failures + 1))
else
	echo "# left out, since it needs root: installing the packages"
fi
finish
