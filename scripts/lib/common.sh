# Gives the project's scripts their paths, messages, package installation, build and RDMA probes.
# shellcheck shell=bash

top=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd -P)
build=$(realpath -m "${SIDELANE_BUILD_DIR:-$top/build}")
# A script that restarts itself elsewhere must find the same build.
[[ -z ${SIDELANE_BUILD_DIR-} ]] || export SIDELANE_BUILD_DIR=$build

# The host's own settings must not reach what is tested or measured.
export SIDELANE_CONFIG=/dev/null

# Debian keeps depmod and modprobe off an ordinary user's PATH.
[[ :$PATH: == *:/usr/sbin:* ]] || PATH=$PATH:/usr/sbin:/sbin

# Prints a message on standard error, which leaves standard output to results.
say() {
	printf '%s: %s\n' "${0##*/}" "$*" >&2
}

# Prints a message and exits with $die_status, or 1.
die() {
	say "$@"
	exit "${die_status:-1}"
}

# Runs a command silently, and shows its output only if it fails.
quietly() {
	local output status=0

	output=$("$@" 2>&1 </dev/null) || status=$?
	((status == 0)) || printf '%s\n' "$output" >&2
	return "$status"
}

# Runs apt-get as root without questions.
apt_get() {
	local command=(env DEBIAN_FRONTEND=noninteractive apt-get -q -y -o DPkg::Lock::Timeout=300 "$@")

	if ((EUID != 0)); then
		command -v sudo >/dev/null || die "there is no sudo here; run this as root: apt-get $*"
		command=(sudo "${command[@]}")
	fi
	quietly "${command[@]}"
}

# need_packages PACKAGE...: installs those that are missing.
need_packages() {
	local package installed missing=()

	if ! command -v apt-get >/dev/null || ! command -v dpkg-query >/dev/null; then
		say "there is no apt here; if the next step fails, install your system's equivalents of: $*"
		return 0
	fi
	installed=$(dpkg-query -W -f '<${Package} ${db:Status-Status}>' "$@" 2>/dev/null) || true
	for package; do
		[[ $installed == *"<$package installed>"* ]] || missing+=("$package")
	done
	((${#missing[@]})) || return 0

	say "installing missing packages$( ((EUID == 0)) || echo ' through sudo'): ${missing[*]}"
	((EUID == 0)) || command -v sudo >/dev/null ||
		die "there is no sudo here; run this as root: apt-get install ${missing[*]}"
	apt_get install --no-install-recommends "${missing[@]}" 2>/dev/null && return 0
	say "updating the package lists and trying again"
	apt_get update || say "the package lists could not be updated"
	apt_get install --no-install-recommends "${missing[@]}" || die "could not install: ${missing[*]}"
}

# The Debian packages for each purpose. They are in one table so that scripts which run side by
# side can have them installed beforehand: apt serves one caller at a time.
declare -rA packages_for=(
	[build]='build-essential autoconf automake libtool pkg-config check libibverbs-dev librdmacm-dev
		libjansson-dev systemtap-sdt-dev'
	# clang-tidy needs the headers that the sources include.
	[lint]='git clang-format clang-tidy shellcheck nodejs libc6-dev check libibverbs-dev librdmacm-dev
		libjansson-dev'
	[command]='bsdutils gdb iproute2 jq procps socat'
	[hosts]='clang libclang-rt-dev iproute2 musl-tools php-cli socat'
	[containers]='curl iproute2 nftables procps redis-tools socat util-linux'
	[reach]='git iproute2 liblua5.3-0 libopentracing-c-wrapper0 nodejs python3-grpcio util-linux wrk'
	[model]='spin gcc libc6-dev'
	[fuzz]='clang libclang-rt-dev llvm libc6-dev binutils libibverbs-dev librdmacm-dev'
	[install]='man-db'
	[packaging]='jq iproute2 git debhelper fakeroot lintian musl-tools util-linux'
	[lab]='qemu-system-x86 cpio kmod xz-utils zstd iproute2 ibverbs-providers util-linux'
	[siw]='build-essential libelf1'
	[programs]='rdmacm-utils iperf iperf3 socat sockperf'
	[servers]='curl iperf iperf3 netcat-openbsd openssh-client procps python3 redis-tools socat
		libevent-2.1-7 libreadline8 libsasl2-2 libwrap0'
	# The libraries of systemd and the servers. Those themselves are only unpacked.
	[systemd]='jq perl procps python3 libapparmor1 libevent-2.1-7 libip4tc2 libjemalloc2 libjson-perl libkmod2
		liblua5.3-0 liblzf1 libopentracing-c-wrapper0 libsasl2-2 libseccomp2 socat'
)

# need_packages_for PURPOSE...
need_packages_for() {
	local purpose list=''

	for purpose; do
		list+=" ${packages_for[$purpose]:?no such purpose}"
	done
	# shellcheck disable=SC2046,SC2086 # The packages are separate words.
	need_packages $(printf '%s\n' $list | sort -u)
}

# build_tree [MAKE_TARGET...]: builds in $build. Once there is a Makefile, automake's own rules
# keep it and configure up to date.
# shellcheck disable=SC2120 # The targets are optional.
build_tree() {
	need_packages_for build
	if [[ ! -x $top/configure || ! -f $top/Makefile.in ]]; then
		say "generating configure"
		quietly autoreconf -i "$top" || die "autoreconf failed"
	fi
	if [[ ! -f $build/Makefile ]]; then
		say "configuring in $build"
		mkdir -p "$build" || die "cannot create $build; set SIDELANE_BUILD_DIR to another place"
		# shellcheck disable=SC2086 # The flags are separate words.
		quietly env -C "$build" "$top/configure" ${SIDELANE_CONFIGURE_FLAGS-} ||
			die "configure failed; see $build/config.log"
	fi
	say "building${*:+ $*}"
	quietly make -C "$build" --no-print-directory -j "$(nproc)" "$@" || die "the build failed"
}

# Prints the network devices under an RDMA port: RoCE names them in its GID table, IPoIB hangs them
# on the same PCI device, and for iWARP the rdma command knows them.
port_netdevs() {
	local port=$1 netdev

	if [[ $(<"${port%/ports/*}/node_type") == *RNIC* ]]; then
		rdma link show "$(basename "${port%/ports/*}")/${port##*/}" | sed -nE 's/.* netdev ([^ ]+).*/\1/p'
		return 0
	fi
	if [[ $(<"$port/link_layer") == Ethernet ]]; then
		cat "$port"/gid_attrs/ndevs/* 2>/dev/null | sort -u
		return 0
	fi
	for netdev in "${port%/ports/*}"/device/net/*; do
		if [[ -r $netdev/dev_port ]] && (($(<"$netdev/dev_port") + 1 == ${port##*/})); then
			echo "${netdev##*/}"
		fi
	done
}

# Prints an IPv4 address on an active RDMA port, or fails.
host_rdma_address() {
	local port netdev address

	for port in /sys/class/infiniband/*/ports/*; do
		[[ -r $port/state && $(<"$port/state") == *': ACTIVE' ]] || continue
		for netdev in $(port_netdevs "$port"); do
			read -r _ _ _ address _ < <(ip -o -4 address show dev "$netdev" up) || continue
			echo "${address%/*}"
			return 0
		done
	done
	return 1
}

# Prints how many packets all RDMA ports have sent.
rdma_packets() {
	local port counter total=0

	for port in /sys/class/infiniband/*/ports/*; do
		for counter in "$port/hw_counters/sent_pkts" "$port/counters/port_xmit_packets"; do
			[[ -r $counter ]] || continue
			total=$((total + $(<"$counter")))
			break
		done
	done
	echo "$total"
}
