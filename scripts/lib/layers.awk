# Checks the layout of the C files that it is given, by paths from the top of the tree: that includes
# point down, and that no files of one directory call each other in a large circle.

BEGIN {
	# From the bottom up, as in CONTRIBUTING.md. "src" is the API, which lies directly in src/.
	count = split("core settings stream shm peer rdma dgram lane remote local fd epoll wait rsocket udp tcp process src preload", names)
	for (i = 1; i <= count; i++)
		level[names[i]] = i
	largest_circle = 3
}

function complain(text) {
	print text
	failed = 1
}

function check_include(header,    from) {
	from = header
	if (!sub(/\/.*/, "", from) || from == directory)
		return
	if (!(from in level) || level[from] > level[directory])
		complain(FILENAME ":" FNR ": " header " is not below " directory "/")
	else if (header ~ /\/(internal|tcp|udp|rsock)\.h$/)
		complain(FILENAME ":" FNR ": " header " is private to " from "/")
	else if (from ~ /^(rdma|dgram)$/ && header !~ /\/(rdma|merge)\.h$/ && directory !~ /^(dgram|rsocket|udp)$/)
		complain(FILENAME ":" FNR ": " header " would bring RDMA's types into " directory "/")
}

FNR == 1 {
	directory = FILENAME
	sub(/\/[^\/]*$/, "", directory)
	sub(/.*\//, "", directory)
	layered = FILENAME ~ /^(src|preload)\//
	if (layered && !(directory in level))
		complain(FILENAME ": " directory "/ has no place in scripts/lib/layers.awk")
	if (FILENAME ~ /\.c$/)
		home[FILENAME] = directory
}

layered && /^#include "/ {
	check_include(substr($2, 2, length($2) - 2))
}

layered && /^#include <(rdma|infiniband)\// && directory !~ /^(rdma|dgram|rsocket|udp)$/ && FILENAME != "preload/verbs.c" {
	complain(FILENAME ":" FNR ": " $2 " would bring RDMA's types into " directory "/")
}

# clang-format starts every definition in the first column, and nothing inside a function.
FILENAME in home {
	line = $0
	gsub(/"[^"]*"|\/\*.*|^[ \t]* \*.*|(->|\.)[A-Za-z_0-9]+|struct [a-z_0-9]+|__attribute__\(\(.*\)\)/, "", line)
	if (line ~ /^[A-Za-z_]/ && match(line, /[A-Za-z_0-9]+( =|[(;[])/)) {
		name = substr(line, RSTART, RLENGTH)
		sub(/[^A-Za-z_0-9]+$/, "", name)
		if (line ~ /(^| )(static|typedef) /)
			own[FILENAME, name] = 1
		else
			defined_in[directory, name] = FILENAME
	}
	for (i = split(line, words, /[^A-Za-z_0-9]+/); i; i--)
		used[FILENAME, words[i]] = 1
}

END {
	for (use in used) {
		split(use, parts, SUBSEP)
		if ((home[parts[1]], parts[2]) in defined_in && !(use in own))
			reaches[parts[1], defined_in[home[parts[1]], parts[2]]] = 1
	}
	for (via in home)
		for (a in home)
			if ((a, via) in reaches)
				for (b in home)
					if ((via, b) in reaches)
						reaches[a, b] = 1
	for (a in home) {
		if (a in placed)
			continue
		circle = a
		size = 1
		for (b in home) {
			if (a == b || !((a, b) in reaches && (b, a) in reaches))
				continue
			circle = circle " " b
			size++
			placed[b] = 1
		}
		if (size > largest_circle)
			complain(size " files call each other in a circle: " circle)
	}
	exit failed
}
