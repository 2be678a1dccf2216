# The row that runs the stream engine over a simulated link, since Soft-RoCE has no wire to keep full.
# shellcheck shell=bash disable=SC2154,SC2034 # bench/compare and its libraries share the variables.

section wire host
row fast-wire '>=0.9' 'One stream of 256 KiB writes, over 100 Gb/s and 5 us' fast_wire

# The limit is the lower of the wire and one copy, which the same run measures.
fast_wire_run() {
	local words

	if [[ $side == limit ]]; then
		sample rate "$(calculate "${answer[wire]} < ${answer[copy]} ? ${answer[wire]} : ${answer[copy]}")"
		return
	fi
	words=$(timeout "$run_limit" "$programs/fast-wire") || run_failed "the simulation failed" || return
	# shellcheck disable=SC2086 # The figures are separate words.
	take_answer $words
	sample rate "${answer[stream]}"
}

fast_wire() {
	local run=simulated

	alternate 'stream limit' fast_wire_run &&
		compare '' rate ' GB/s' 'ours / peer' "$target" \
			"One copy: $(rounded "${answer[copy]}") GB/s. The rings grew to ${answer[ring_kib]} KiB"
}
