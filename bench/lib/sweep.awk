# Draws the sweep in docs/performance.md as three SVG panels, each with a line of Sidelane's ratio to
# TCP at each load. It needs svg.awk.

function x_of(panel, point) {
	return (panel - 1) * panel_width + 60 + (point - 1) * (panel_width - 85) / (count > 1 ? count - 1 : 1)
}

function y_of(ratio) {
	return bottom - (bottom - top) * ratio / highest
}

function draw_scale(panel,    tick, point) {
	for (tick = 0; tick <= highest; tick += 0.25) {
		printf "<path d=\"M%.1f %.1fH%.1f\" stroke=\"%s\" opacity=\"%s\"/>\n", x_of(panel, 1), y_of(tick),
			x_of(panel, count), ink, tick == 1 ? 1 : 0.2
		text(x_of(panel, 1) - 8, y_of(tick) + 4, " text-anchor=\"end\"", tick == 1 ? "TCP" : tick "×")
	}
	for (point = 1; point <= count; point++)
		text(x_of(panel, point), bottom + 18, " text-anchor=\"middle\"", loads[point])
}

function draw_panel(panel,    point, line) {
	text(x_of(panel, 1), top - 16, " font-weight=\"bold\"", titles[panel])
	draw_scale(panel)
	for (point = 1; point <= count; point++) {
		line = line sprintf("%s%.1f %.1f", point > 1 ? "L" : "M", x_of(panel, point), y_of(ratios[panel, point]))
		printf "<circle cx=\"%.1f\" cy=\"%.1f\" r=\"3\" fill=\"%s\"/>\n", x_of(panel, point),
			y_of(ratios[panel, point]), colours["native"]
	}
	printf "<path d=\"%s\" fill=\"none\" stroke=\"%s\" stroke-width=\"2\"/>\n", line, colours["native"]
}

BEGIN {
	panels = split("CPU time of both ends|Median reply|99th percentile", titles, "|")
	panel_width = 267; top = 36; bottom = 216; highest = 1.25
}

group == "sweep" && $2 ~ /^`/ && match($6, /[0-9.]+/) {
	ratio = substr($6, RSTART, RLENGTH) + 0
	panel = $2 ~ /p99$/ ? 3 : $2 ~ /p50$/ ? 2 : 1
	if (panel == 1) {
		loads[++count] = match($2, /[0-9]+/) ? substr($2, RSTART, RLENGTH) : "most"
		sub(/000$/, "k", loads[count])
	}
	ratios[panel, count] = ratio
	if (ratio > highest)
		highest = ratio
}

END {
	open_svg(panels * panel_width, bottom + 52, "Sidelane's cost as a share of TCP's, at each load")
	for (panel = 1; panel <= panels; panel++)
		draw_panel(panel)
	text(panels * panel_width / 2, bottom + 42, " text-anchor=\"middle\"",
		"Redis requests a second, from one client. Lower is better.")
	print "</svg>"
}
