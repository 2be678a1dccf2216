# Prints docs/performance.md with the lines of the rows that were run replaced by their records.
#
# The arguments are the records and the page, and `order` has the names of all rows.

function target_text(target) {
	sub(/^>=/, "≥ ", target) || sub(/^<=/, "≤ ", target) || sub(/^</, "< ", target)
	return target
}

function micro(text) {
	gsub(/ us$/, " µs", text)
	gsub(/ us /, " µs ", text)
	gsub(/ us,/, " µs,", text)
	return text
}

function print_table(group,    count, names, i) {
	print "| Row | Work | Sidelane | Peer | Result | Spread | Target | Run | Notes |"
	print "|---|---|---|---|---|---|---|---|---|"
	count = split(order, names, " ")
	for (i = 1; i <= count; i++)
		printf "%s", ((group, names[i]) in fresh) ? fresh[group, names[i]] : kept[group, names[i]]
}

BEGIN { FS = "\t" }

FILENAME == ARGV[1] {
	result = $10 == "FAILED" ? "**failed**" : $10 == "MISSED" ? "**" $7 ", missed**" : $7
	fresh[$1, $2] = fresh[$1, $2] sprintf("| `%s`%s | %s | %s | %s | %s | %s | %s | %s | %s |\n", $2,
		$3 == "" ? "" : " " $3, $4, micro($5), micro($6), result, $8, target_text($9), $11, micro($12))
	next
}

/^<!-- bench\/compare: end -->$/ {
	print_table(group)
	group = ""
}

group != "" {
	if (split($0, parts, "`") > 2)
		kept[group, parts[2]] = kept[group, parts[2]] $0 "\n"
	next
}

/^<!-- bench\/compare: [a-z]+ -->$/ && !/: end / {
	split($0, parts, " ")
	group = parts[3]
}

{ print }
