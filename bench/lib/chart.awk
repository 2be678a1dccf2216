# Draws the speed ratios in docs/performance.md as an SVG bar chart with a logarithmic scale.
# It needs svg.awk.

function x_of(ratio) {
	return left + (right - left) * log(ratio / lowest) / log(highest / lowest)
}

function draw_scale(bottom,    decade, i, steps, tick, bar, path) {
	split("1 2 5", steps, " ")
	for (decade = 0.001; decade <= highest; decade *= 10) {
		for (i = 1; i <= 3; i++) {
			tick = decade * steps[i]
			if (tick < lowest * 0.999 || tick > highest)
				continue
			for (bar = 1; bar <= count; bar++)
				path = (bar > 1 ? path : "") sprintf("M%.1f %dv22", x_of(tick), ys[bar] - 16)
			printf "<path d=\"%s\" stroke=\"%s\" opacity=\"%s\"/>\n", path, ink, (tick "" == "1") ? 1 : 0.2
			text(x_of(tick), bottom + 16, " text-anchor=\"middle\"", tick "×")
		}
	}
	text((left + right) / 2, bottom + 36, " text-anchor=\"middle\"",
		"Times the peer's speed, on a logarithmic scale")
}

function draw_bar(i,    from, to) {
	from = x_of(ratios[i] < 1 ? ratios[i] : 1)
	to = x_of(ratios[i] < 1 ? 1 : ratios[i])
	text(left - 10, ys[i], " text-anchor=\"end\"", works[i])
	printf "<rect x=\"%.1f\" y=\"%d\" width=\"%.1f\" height=\"14\" fill=\"%s\"/>\n", from, ys[i] - 12,
		to - from < 1 ? 1 : to - from, colours[runs[i]]
	text(to + 6, ys[i], "", labels[i])
}

BEGIN {
	width = 800; left = 300; right = 740; lowest = 0.5; highest = 10
	titles["host"] = "Shared memory, against loopback TCP"
	titles["rdma"] = "RDMA, against rdma-core's rsocket unless another peer is named"
}

# A row's first line is a speed if its target is a floor.
(group in titles) && $2 ~ /^`.*`$/ && $8 ~ /^≥/ && match($6, /[0-9.]+/) {
	title = titles[group] ($9 == "emulated" ? " (in emulation)" : "")
	if (title != last_title) {
		y += count ? 36 : 20
		headings[count + 1] = last_title = title
		y += 4
	}
	count++
	ys[count] = y += 22
	works[count] = $3
	runs[count] = $9
	ratios[count] = substr($6, RSTART, RLENGTH) + 0
	labels[count] = substr($6, RSTART, RLENGTH) "×" ($6 ~ /missed/ ? ", target " substr($8, index($8, " ") + 1) : "")
	if (ratios[count] > highest)
		highest = ratios[count]
	if (ratios[count] < lowest)
		lowest = ratios[count]
}

END {
	open_svg(width, y + 58, "Sidelane's speed as a multiple of its peers'")
	draw_scale(y + 12)
	for (i = 1; i <= count; i++) {
		if (i in headings)
			text(8, ys[i] - 26, " font-weight=\"bold\" fill=\"" colours[runs[i]] "\"", headings[i])
		draw_bar(i)
	}
	print "</svg>"
}
