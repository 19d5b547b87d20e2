package report

import (
	"fmt"
	"html"
	"io"
	"slices"
	"strings"
)

// The chart's measures, in pixels.
const (
	labelWidth = 470
	barWidth   = 300
	rowHeight  = 22
	// fullBar is the share of its target at which a bar is cut off.
	fullBar = 2.0
)

// Chart draws, as SVG, each ratio that has a target as a share of that target.
func Chart(w io.Writer, reports ...Report) error {
	var body strings.Builder
	y := 0
	text := func(x float64, style, format string, args ...any) {
		fmt.Fprintf(&body, `<text x="%.0f" y="%d" %s>%s</text>`+"\n", x, y-6, style, html.EscapeString(fmt.Sprintf(format, args...)))
	}
	for _, r := range reports {
		y += rowHeight + 8
		runtime, _, _ := strings.Cut(r.Setup, " (")
		text(8, `font-weight="bold"`, "%s on %s", runtime, r.Host)
		text(labelWidth+barWidth/fullBar, `text-anchor="middle"`, "target")
		top := y
		for _, row := range slices.DeleteFunc(slices.Clone(r.Rows), func(row Row) bool { return row.Target == 0 }) {
			y += rowHeight
			colour, length := "#4477aa", barWidth*max(0, min(row.Ratio/row.Target, fullBar))/fullBar
			if row.Ratio > row.Target {
				colour = "#cc6633"
			}
			text(labelWidth-8, `text-anchor="end"`, "%s / %s", row.Name, row.BaselineName)
			fmt.Fprintf(&body, `<rect x="%d" y="%d" width="%.0f" height="14" fill="%s"/>`+"\n", labelWidth, y-17, length, colour)
			text(labelWidth+barWidth+8, "", "%.2f (%g)", row.Ratio, row.Target)
		}
		fmt.Fprintf(&body, `<path d="M%.0f %dV%d" stroke="black"/>`+"\n", labelWidth+barWidth/fullBar, top, y)
	}
	_, err := fmt.Fprintf(w, `<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" font-family="sans-serif" font-size="12">
<rect width="100%%" height="100%%" fill="white"/>
%s</svg>
`, labelWidth+barWidth+90, y+10, &body)
	return err
}
