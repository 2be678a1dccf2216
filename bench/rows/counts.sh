# The rows that count what a message costs on each library, as emulation distorts its time.
# shellcheck shell=bash disable=SC2154 # bench/compare and its libraries set the variables.

section counts rdma ibverbs-providers rdmacm-utils valgrind
row round-trip-counts '<=1' 'Posts for a message of a 64 B round trip' count_costs round-trip 200
row stream-counts - 'Posts for a 64 B send in a row' count_costs stream 1000
row bulk-counts - 'Posts for a 64 KiB send' count_costs bulk 20

declare -A fixed_counts=()

# tally SIZE COUNT ITERATIONS: sets `tallied` to the messages, posts and system calls of both ends.
tally() {
	also_preload=$programs/.libs/tally.so rdma_run rstream "$@" || return
	tallied="$((2 * $2 * $3)) $(awk -F '[ =]' '$1 == "posts" { posts += $2; calls += $4 }
		END { print posts + 0, calls + 0 }' "$work"/{server,client}.out)"
}

# tally_run WORK: what a run of one message each way costs is taken off.
tally_run() {
	local tallied long short

	if [[ ! -v fixed_counts[$side] ]]; then
		tally 64 1 1 || return
		fixed_counts[$side]=$tallied
	fi
	# shellcheck disable=SC2086 # The numbers are separate words.
	tally ${rstream_work[$1]} || return
	read -ra long <<<"$tallied"
	read -ra short <<<"${fixed_counts[$side]}"
	sample posts "$(calculate "(${long[1]} - ${short[1]}) / (${long[0]} - ${short[0]})")" &&
		sample calls "$(calculate "(${long[2]} - ${short[2]}) / (${long[0]} - ${short[0]})")"
}

# instruction_run WORK MESSAGES
instruction_run() {
	local before

	if [[ ! -v live[$side] ]]; then
		next_port
		start_callgrind "$side" "$(side_library)" --toggle-collect=rsend --toggle-collect=rrecv \
			"$programs/message-cost" "$address" "$port"
		# The first calls bind symbols.
		ask "$side" "$1" 2 || return
	fi
	before=$(rdma_packets)
	count_instructions "$side" "$@" && sample instructions "$instructions" || return
	took_rdma $(($(rdma_packets) - before)) "$(packets_for $(($2 * ${rstream_work[$1]%% *})))"
}

# count_costs WORK MESSAGES
count_costs() {
	[[ -z ${SIDELANE_LAB-} ]] || mountpoint -q /sys/kernel/tracing || mount -t tracefs none /sys/kernel/tracing || return
	# Turning a tracepoint on or off patches the kernel, which can hang QEMU. This keeps it on.
	[[ -v live[keeper] ]] || start_live keeper env "LD_PRELOAD=$programs/.libs/tally.so" cat
	alternate 'sidelane rdma-core' tally_run "$1" || return
	compare '' posts '' 'ours / peer' "$target"
	compare 'system calls' calls '' 'ours / peer' -
	alternate 'sidelane rdma-core' instruction_run "$@" || return
	compare instructions instructions '' 'ours / peer' '<=1' 'In rsend, and an rrecv that need not wait'
}
