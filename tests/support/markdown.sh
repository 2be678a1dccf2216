# Takes commands out of the manual, so that a test runs what a reader would.
# shellcheck shell=bash

# commands_under NAME FILE: prints the sh block that is directly under the line <!-- NAME -->, or fails.
commands_under() {
	sed -n "/^<!-- $1 -->\$/ { n; /^\`\`\`sh\$/! q; :next; n; /^\`\`\`\$/ q; p; b next; }" "$2" | grep . && return
	echo "# $2 has no sh block under <!-- $1 -->" >&2
	return 1
}
