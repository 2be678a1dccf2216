#!/bin/bash
# Tests the shim in unusual programs: under inherited seccomp filters, with sanitizers, with musl,
# and in PHP. In a lab guest the lanes are RDMA's, and it uses the programs that a native run built.
set -uo pipefail
# shellcheck source=tests/support/tap.sh
. "$(dirname "$0")/support/tap.sh"
# shellcheck source=scripts/lib/containers.sh
. "$top/scripts/lib/containers.sh"

readonly programs=$build/hosts address=${LAB_ADDR:-127.0.0.1}
[[ -z ${SIDELANE_LAB-} ]] || export SIDELANE_LANES=rdma
export CONFINED_PRELOAD=$shim
ulimit -c 0

# The calls that docs/deploying.md says a filter must allow.
readonly needed=(fork wait4 waitid getpid rt_sigprocmask rt_sigtimedwait getpeername sendto recvfrom ppoll)
# What `SystemCallFilter=~@resources` takes away too.
readonly resources=(mbind sched_setaffinity sched_setscheduler set_mempolicy setpriority setrlimit)

declare -A number_of
output=

explain() {
	echo "$output"
}

# build_talker NAME COMPILER FLAG...
build_talker() {
	"${@:2}" -I "$top/include" "$top/tests/hosts/talker.c" -o "$programs/$1"
}

prepare() {
	need_packages_for hosts
	mkdir -p "$programs" &&
		cc "$top/tests/hosts/confine.c" -o "$programs/confine" &&
		build_talker talker cc &&
		cc -shared -fPIC "$top/tests/hosts/early.c" -o "$programs/early.so" &&
		build_talker loads-early cc -Wl,--no-as-needed "$programs/early.so" &&
		build_talker gcc-asan gcc -fsanitize=address &&
		build_talker clang-asan clang -fsanitize=address &&
		build_talker clang-msan clang -fsanitize=memory &&
		build_talker musl musl-gcc -idirafter /usr/include -idirafter "/usr/include/$(cc -print-multiarch)" &&
		echo 'const char *__asan_default_options(void) { return "detect_leaks=0"; }' >"$programs/options.c" &&
		build_talker own-options gcc -fsanitize=address "$programs/options.c" &&
		list_system_calls >"$programs/calls"
}

# says PATTERN COMMAND...: the command succeeds, and prints only that.
says() {
	# shellcheck disable=SC2053 # It is a pattern.
	output=$(timeout 100 "${@:2}" "$address" 2>&1) && [[ $output == $1 ]]
}

# confined PATTERN kill|refuse CALL...
confined() {
	local numbers='' call

	for call in "${@:3}"; do
		numbers+=,${number_of[$call]}
	done
	says "$1" "$programs/confine" "$2" "${numbers#,}" "$programs/talker"
}

# survives_the_loss_of CALL...: one at a time, unless the program needs that call itself.
survives_the_loss_of() {
	local call fatal=()

	for call; do
		[[ " ${needed[*]} " == *" $call "* ]] || confined '@(lane|seccomp)' kill "$call" ||
			! (unset CONFINED_PRELOAD && confined plain kill "$call") || fatal+=("$call")
	done 2>/dev/null
	output="fatal: ${fatal[*]}"
	((${#fatal[@]} == 0))
}

# It must also start with no signal blocked.
inherits_sockets() {
	local kind

	for kind in UNIX-SENDTO:/nowhere UDP4-SENDTO:127.0.0.1:9; do
		output=$(timeout 100 socat "$kind" "SYSTEM:exec $programs/confine kill ${number_of[getsockopt]} \
			/bin/grep SigBlk /proc/self/status >&2,nofork" 2>&1) && [[ $output == SigBlk:?+(0) ]] || return
	done
}

# It judges by the loopback device's packets, so it needs that device to itself.
php_keeps_its_lane() {
	local alone=(unshare -rn sh -c 'ip link set lo up && exec "$@"' sh)

	[[ -z ${SIDELANE_LAB-} ]] || alone=()
	says lane "${alone[@]}" env LD_PRELOAD="$shim" php "$top/tests/hosts/sockets.php"
}

[[ -n ${SIDELANE_LAB-} ]] || prepare || die "could not build the programs"
[[ ${1-} != --prepare ]] || exit 0
while read -r name number; do
	number_of[$name]=$number
done <"$programs/calls"

check "a filter like Docker's leaves lanes alone" confined lane refuse "${dangerous_calls[@]}"
check "so does one like systemd's, which kills" confined lane kill "${dangerous_calls[@]}" "${resources[@]}"
check "a filter that forbids threads keeps the program on TCP" confined seccomp kill clone clone3
check "a server that forks by clone needs no other way to fork" says lived \
	"$programs/confine" kill "${number_of[fork]}" /usr/bin/perl -e 'socket S, 2, 1, 0; fork and wait and print "lived"'
check "PHP's extensions use a socket on its lane" php_keeps_its_lane
if [[ -n ${SIDELANE_LAB-} ]]; then
	check "the loss of a call that RDMA needs kills nothing" survives_the_loss_of \
		getdents64 getrandom ioctl madvise memfd_create readlink sendmsg
else
	check "the loss of any one system call kills nothing" survives_the_loss_of "${!number_of[@]}"
	check "a filter that forbids socket calls spares a program that inherits sockets" inherits_sockets
	check "a library may call dlopen before the shim has started" says lane \
		env LD_PRELOAD="$shim" "$programs/loads-early"
	for program in gcc-asan clang-asan; do
		check "a program built with $program gets a lane" says lane env LD_PRELOAD="$shim" "$programs/$program"
	done
	check "and with gcc's runtime preloaded first" says lane \
		env LD_PRELOAD="$(gcc -print-file-name=libasan.so) $shim" "$programs/gcc-asan"
	check "and with options of its own, by sidelane run" says lane "$build/tools/sidelane" run "$programs/own-options"
	check "a program built with MSan runs on TCP" says plain env LD_PRELOAD="$shim" "$programs/clang-msan"
	check "a program linked against musl runs on TCP" says plain env LD_PRELOAD="$shim" "$programs/musl"
fi
finish
