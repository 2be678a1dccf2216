# Makes containers out of namespaces, on a bridge in a network of their own that has no route out.
# shellcheck shell=bash disable=SC2034
#
# It needs common.sh.

: "${top:?}" "${build:?}"

readonly bridge_address=10.88.0.1
# Some of what Docker's default filter refuses, and of what systemd's @system-service leaves out.
readonly dangerous_calls=(acct add_key bpf chroot clock_settime init_module io_uring_setup kcmp kexec_load
	keyctl mount open_by_handle_at perf_event_open pidfd_getfd pivot_root process_vm_readv ptrace reboot
	setns swapon umount2 unshare userfaultfd)
# By each container's name: the process that holds its network namespace, its user and its address.
declare -A holder_of=() user_of=() address_of=()

# Runs a command in network and mount namespaces of its own, in which it may start_bridge.
# Only root can give the containers different users.
on_own_host=(unshare --net --mount env "CONTAINERS_HAVE_USERS=$((EUID == 0))")
((EUID == 0)) || on_own_host=(unshare --map-root-user "${on_own_host[@]:1}")

# rerun_on_own_host PACKAGE-GROUP ARGUMENT...: prepares the servers, and runs this script again there.
rerun_on_own_host() {
	[[ ! -v CONTAINERS_HAVE_USERS ]] || return 0
	need_packages_for "$1"
	"$top/tests/servers.sh" --prepare && exec "${on_own_host[@]}" "$0" "${@:2}"
	die "could not prepare the servers"
}

# Prints each system call's name and number.
list_system_calls() {
	cc -E -dM -include sys/syscall.h - </dev/null | sed -n 's/^#define __NR_//p'
}

# start_bridge DIRECTORY: also makes /run/sidelane. Any user must be able to reach the directory.
start_bridge() {
	container_tools=$1
	refused_calls=$(list_system_calls |
		awk -v names=" ${dangerous_calls[*]} " 'index(names, " " $1 " ") { printf "%s%s", comma, $2; comma = "," }')
	cc "$top/tests/hosts/confine.c" -o "$container_tools/confine" &&
		mount -t tmpfs tmpfs /run && mkdir -m 1777 /run/sidelane &&
		ip link set lo up && ip link add bridge0 up type bridge &&
		ip address add $bridge_address/24 dev bridge0 && echo 1 >/proc/sys/net/ipv4/ip_forward
}

# on_network_of CONTAINER COMMAND...: with the host's privileges.
on_network_of() {
	nsenter --target "${holder_of[$1]}" --net "${@:2}"
}

# add_namespace CONTAINER: it has only a loopback device so far.
add_namespace() {
	local deadline=$((SECONDS + 10))

	unshare --net sleep 3600 &
	holder_of[$1]=$! user_of[$1]=$((64100 + ${#holder_of[@]}))
	while [[ /proc/$!/ns/net -ef /proc/self/ns/net ]]; do
		((SECONDS < deadline)) || return
		sleep 0.01
	done
	on_network_of "$1" ip link set lo up
}

# give_address CONTAINER ADDRESS
give_address() {
	address_of[$1]=$2
	on_network_of "$1" ip address add "$2/24" dev eth0 && on_network_of "$1" ip link set eth0 up
}

# add_container CONTAINER
add_container() {
	add_namespace "$1" &&
		ip link add "to-$1" up master bridge0 type veth peer name eth0 netns "${holder_of[$1]}" &&
		give_address "$1" "${bridge_address%.*}.$((1 + ${#holder_of[@]}))" &&
		on_network_of "$1" ip route add default via $bridge_address
}

stop_containers() {
	((${#holder_of[@]})) || return 0
	kill "${holder_of[@]}"
	wait "${holder_of[@]}" 2>/dev/null
	holder_of=()
}

# enter ARRAY CONTAINER: sets the array to a wrapper that runs a command in the container. The command
# gets user, pid and mount namespaces of its own, no capabilities, and a filter like Docker's.
enter() {
	local -n wrapper=$1

	wrapper=(nsenter --target "${holder_of[$2]}" --net)
	((!CONTAINERS_HAVE_USERS)) || wrapper+=(setpriv --reuid "${user_of[$2]}" --regid "${user_of[$2]}" --clear-groups)
	wrapper+=(unshare --map-user 1000 --map-group 1000 --pid --fork --kill-child --mount-proc
		"$container_tools/confine" refuse "$refused_calls" /usr/bin/env)
}

# stop_inside PID: ends what a wrapper from `enter` runs under that process, and waits for it.
# The wrapper ignores SIGTERM, and the first process of a pid namespace may too.
stop_inside() {
	pkill -KILL -P "$1"
	wait "$1"
} 2>/dev/null

# container_counter CONTAINER DEVICE bytes|packets: received and sent.
container_counter() {
	awk -v device="$2:" -v packets="$([[ $3 == packets ]] && echo 1)" \
		'$1 == device { printf "%.0f\n", $(2 + packets) + (device == "lo:" ? 0 : $(10 + packets)) }' \
		"/proc/${holder_of[$1]}/net/dev"
}

# container_listens CONTAINER PORT
container_listens() {
	[[ -n $(on_network_of "$1" ss -Hltn "sport = :$2") ]]
}
