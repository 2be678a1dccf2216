# Runs a server and its client and counts their RDMA packets.
# shellcheck shell=bash
#
# It needs common.sh.

: "${top:?}"

# Figures are parsed and printed with a decimal point.
export LC_ALL=C

readonly run_limit=60 listen_limit=30 exit_limit=15
# The most that one InfiniBand or RoCE packet carries, in bytes.
# shellcheck disable=SC2034
readonly largest_packet=4096
server='' server_limit=$((listen_limit + run_limit + exit_limit))

# start_measuring [ADDRESS]: sets `address`, by default to the local RDMA address, and `work` to a
# scratch directory.
# shellcheck disable=SC2120 # The address is optional.
start_measuring() {
	# shellcheck disable=SC2034
	address=${1:-$(host_rdma_address)} || die "there is no active RDMA port with an IPv4 address"
	work=$(mktemp -d)
	trap 'stop_server; rm -rf "$work"' EXIT
	port=$((20000 + RANDOM % 10000))
}

# rerun_in_lab LAB_ARGUMENT...: runs scripts/lab and exits with its verdict.
rerun_in_lab() {
	local status=0

	"$top/scripts/lab" "$@" || status=$?
	if ((status == 125)); then
		say "the lab could not run. Mend the fault shown above (it needs x86-64 Debian 12),"
		say "or give this host an RDMA port with an IPv4 address. For Soft-RoCE, as root:"
		say "    modprobe rdma_rxe && rdma link add rxe0 type rxe netdev NETWORK_DEVICE"
		die "FAILED: no RDMA device and no lab"
	fi
	((status != 124)) || die "FAILED: out of time"
	exit $((status != 0))
}

# Soft-iWARP counts no packets.
is_iwarp() {
	[[ ${LAB_DEVICE-} == siw ]]
}

# Says where the figures come from, and succeeds if that is emulation.
describe_emulation() {
	if [[ -n ${SIDELANE_LAB-} ]]; then
		echo "These figures come from emulation: Soft-$(is_iwarp && echo iWARP || echo RoCE) in a QEMU guest, Linux $(uname -r)."
	elif compgen -G '/sys/class/infiniband/*/ports/*/hw_counters/sent_pkts' >/dev/null; then
		echo "These figures may come from emulation: this host has a Soft-RoCE device."
	else
		return 1
	fi
}

# loopback_counter bytes|packets
loopback_counter() {
	awk -v column="$([[ $1 == bytes ]] && echo 2 || echo 3)" '$1 == "lo:" { print $column }' /proc/net/dev
}

listening() {
	[[ $(rdma resource show cm_id 2>/dev/null) =~ LISTEN[^$'\n']*:${port}[[:space:]] ]] ||
		[[ -n $(ss -Hltun "sport = :$port") ]]
}

# Moves `port` on to one that nothing listens on.
next_port() {
	local last=$((port + 100))

	while ((++port <= last)); do
		listening || return 0
	done
	die "found no free port"
}

stop_server() {
	[[ -n $server ]] || return 0
	kill "$server" 2>/dev/null || true
	wait "$server" 2>/dev/null || true
	server=''
}

# run_failed REASON: shows what both ends printed, and fails.
run_failed() {
	local file

	stop_server
	say "$1"
	for file in {server,client}.{out,err}; do
		[[ ! -s $work/$file ]] || tail -n 8 "$work/$file" | sed "s/^/    ${file%.*}: /" >&2
	done
	return 1
}

# await_listener PID: returns once something listens on $port, and fails if that process ends first.
await_listener() {
	local deadline=$((SECONDS + listen_limit))

	until listening; do
		kill -0 "$1" 2>/dev/null || run_failed "the server ended without listening" || return
		((SECONDS < deadline)) || run_failed "the server did not listen in $listen_limit s" || return
		sleep 0.05
	done
}

# start_server COMMAND...: returns once it listens on $port. Output goes to $work/server.{out,err}.
start_server() {
	rm -f "$work"/{server,client}.{out,err}
	timeout --foreground -k 2 "$server_limit" "$@" \
		</dev/null >"$work/server.out" 2>"$work/server.err" &
	server=$!
	await_listener "$server"
}

# run_client COMMAND...: runs it, waits for the server, and sets `packets` to the RDMA packets sent
# meanwhile. Output goes to $work/client.{out,err}.
run_client() {
	local before deadline status=0

	before=$(rdma_packets)
	timeout --foreground -k 2 "$run_limit" "$@" \
		</dev/null >"$work/client.out" 2>"$work/client.err" || status=$?
	((status != 124)) || run_failed "the client did not finish in $run_limit s" || return
	((status == 0)) || run_failed "the client failed with status $status" || return
	deadline=$((SECONDS + exit_limit))
	while kill -0 "$server" 2>/dev/null; do
		((SECONDS < deadline)) || run_failed "the server did not end after its client" || return
		sleep 0.05
	done
	wait "$server" || status=$?
	server=''
	((status == 0)) || run_failed "the server failed with status $status" || return
	# shellcheck disable=SC2034
	packets=$(($(rdma_packets) - before))
}
