#!/bin/bash
# Installs into a scratch directory, and checks what a user of the installed files would find.
set -uo pipefail
# shellcheck source=tests/support/tap.sh
. "$(dirname "$0")/support/tap.sh"

prefix=$stage$(sed -n 's/^prefix = //p' "$build/Makefile")

# Each check keeps a tool's output in a variable first. In a process substitution or behind `!`, a
# tool that failed would look like one that found nothing wrong.

# exports LIBRARY: fails if there are none.
exports() {
	nm -D --defined-only --without-symbol-versions "$1" | awk '$2 != "A" { print $3 }' | sort -u | grep .
}

# imports LIBRARY: fails if there are none.
imports() {
	nm -D --undefined-only --without-symbol-versions "$1" | awk '{ print $2 }' | sort -u | grep .
}

# The r* calls that rdma-core's header declares.
stock_calls() {
	local calls

	calls=$(cpp -P -include rdma/rsocket.h </dev/null |
		sed -n '/^int rsocket(/,$ s/^[a-z_]* \(r[a-z]*\)(.*/\1/p' | grep -v repoll | sort) &&
		(($(wc -l <<<"$calls") == 27)) && echo "$calls"
}

exports_the_api_alone() {
	local stock

	stock=$(stock_calls) && exports "$prefix/lib/libsidelane.so" |
		diff <(printf '%s\n' "$stock" repoll_{create,ctl,wait} | sort) -
}

# exports_what_is_listed LIBRARY: with their versions. Programs may rely on any of them.
exports_what_is_listed() {
	nm -D --defined-only "$prefix/lib/$1.so" | awk '$2 != "A" { print $3 }' | LC_ALL=C sort |
		diff "$top/packaging/$1.symbols" -
}

# has_pages SECTION NAME...
has_pages() {
	local name

	for name in "${@:2}"; do
		MANWIDTH=80 man --warnings -M "$prefix/share/man" "$1" "$name" 2>"$stage/warnings" >"$stage/page"
		grep -qw -- "$name" "$stage/page" && [[ ! -s $stage/warnings ]] && continue
		echo "# $name($1): $(<"$stage/warnings")"
		return 1
	done
}

every_call_has_a_page() {
	local calls strays

	# shellcheck disable=SC2086 # The calls are separate words.
	calls=$(exports "$prefix/lib/libsidelane.so") && has_pages 3 $calls &&
		strays=$(find "$prefix/share/man/man3" ! -type d ! -name '*.3sidelane') && ! grep . <<<"$strays"
}

the_command_has_its_pages() {
	has_pages 1 sidelane && has_pages 5 sidelane.conf && has_pages 7 sidelane
}

every_guide_is_installed() {
	diff <(ls "$top/docs") <(ls "$prefix/share/doc/sidelane/docs")
}

# uses_none_of_rdma_cores_calls LIBRARY
uses_none_of_rdma_cores_calls() {
	local stock used

	stock=$(stock_calls) && used=$(imports "$prefix/lib/$1.so") && ! grep -xF "$stock" <<<"$used"
}

shim_exports_libc_names_alone() {
	local ours libc

	ours=$(exports "$prefix/lib/libsidelane-preload.so") && libc=$(exports "$(cc -print-file-name=libc.so.6)") &&
		grep -qx socket <<<"$ours" && ! grep -vxF -e __asan_default_options -f <(echo "$libc") <<<"$ours"
}

# links_only_what_it_must LIBRARY
links_only_what_it_must() {
	local needed

	needed=$(readelf -d "$prefix/lib/$1.so" | grep NEEDED) &&
		! grep -vE '\[(libc|libdl|libpthread|libibverbs|librdmacm|ld-linux)[-.]' <<<"$needed"
}

shim_starts_without_the_rdma_libraries() {
	env LD_PRELOAD="$prefix/lib/libsidelane-preload.so" cat /proc/self/maps >"$stage/maps" &&
		grep -q libsidelane-preload "$stage/maps" && ! grep -E 'libibverbs|librdmacm|libnl' "$stage/maps"
}

tells_the_version() {
	[[ $("$prefix/bin/sidelane" --version) == "sidelane $(sed -n 's/^VERSION = //p' "$build/Makefile")" ]]
}

build_example() {
	local flags

	read -ra flags < <(PKG_CONFIG_PATH=$prefix/lib/pkgconfig \
		pkg-config --define-variable=prefix="$prefix" --cflags --libs sidelane) &&
		cc -Wall -Wextra -Wconversion -Werror -o "$stage/$(basename "$1" .c)" "$1" "${flags[@]}" \
			-Wl,-rpath,"$prefix/lib"
}

# The program is linked against a stand-in for rdma-core 65, whose repoll calls all fail.
gives_repoll_to_a_program_built_for_rdma_core() {
	local scratch=$stage/stock

	mkdir -p "$scratch" || return
	printf 'int repoll_%s(void) { return -1; }\n' create ctl wait >"$scratch/stock.c"
	echo 'RDMACM_1.5 { global: repoll_*; };' >"$scratch/stock.map"
	cc -shared -fPIC -o "$scratch/libstock.so" "$scratch/stock.c" -Wl,--version-script="$scratch/stock.map" &&
		cc -o "$scratch/program" "$top/tests/stock_repoll.c" -I"$prefix/include" "$scratch/libstock.so" &&
		! "$scratch/program" && LD_PRELOAD=$prefix/lib/libsidelane.so "$scratch/program"
}

names_the_missing_package() {
	local scratch=$stage/configure

	mkdir -p "$scratch" &&
		! env -C "$scratch" PKG_CONFIG_LIBDIR="$scratch" "$top/configure" >"$scratch/log" 2>&1 &&
		grep -q 'install libibverbs-dev' "$scratch/log"
}

need_packages_for install
rm -rf "$stage"
check "make install works" quietly make -C "$build" install DESTDIR="$stage"
check "the library exports the API and nothing else" exports_the_api_alone
for name in libsidelane{,-preload}; do
	check "$name exports the symbols that are listed" exports_what_is_listed "$name"
	check "$name hands nothing to rdma-core's own r* calls" uses_none_of_rdma_cores_calls "$name"
	check "$name links only libc and the RDMA libraries" links_only_what_it_must "$name"
done
check "a program built for rdma-core's repoll gets ours" gives_repoll_to_a_program_built_for_rdma_core
check "the shim exports only libc's names, and ASan's options" shim_exports_libc_names_alone
check "the shim starts without the RDMA libraries" shim_starts_without_the_rdma_libraries
check "the command is installed, and tells the version" tells_the_version
check "man finds every call, under names of our own" every_call_has_a_page
check "and the command, the config file and the overview" the_command_has_its_pages
check "every guide is installed" every_guide_is_installed
check "the example of a config file is valid" quietly "$prefix/bin/sidelane" config \
	--config "$prefix/share/doc/sidelane/examples/sidelane.conf"
for example in "$top"/examples/*.c; do
	check "${example##*/} builds with pkg-config" build_example "$example"
done
check "configure names a missing package" names_the_missing_package
finish
