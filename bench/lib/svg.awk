# What the charts share. The page behind one may be light or dark, so it has no background and uses
# only middle tones.

function text(x, y, attributes, words) {
	gsub(/&/, "\\&amp;", words)
	gsub(/</, "\\&lt;", words)
	printf "<text x=\"%.1f\" y=\"%d\"%s>%s</text>\n", x, y, attributes, words
}

function open_svg(width, height, title) {
	printf "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"%d\" height=\"%d\" viewBox=\"0 0 %d %d\"", width,
		height, width, height
	printf " role=\"img\" font-family=\"Helvetica, Arial, sans-serif\" font-size=\"13\" fill=\"%s\">\n", ink
	print "<title>" title "</title>"
}

BEGIN {
	FS = " *\\| *"
	ink = "#777f89"; colours["native"] = "#2f81f7"; colours["emulated"] = "#c9820e"
}

/^<!-- bench\/compare: / {
	split($0, parts, " ")
	group = parts[3]
}
