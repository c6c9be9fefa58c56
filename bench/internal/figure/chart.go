package figure

import (
	"bytes"
	"fmt"
	"html"
	"strings"
)

const (
	chartWidth = 880
	margin     = 8
	barWidth   = 700
	barHeight  = 14
	rowHeight  = 62

	// Middle tones, which stand out from both white and black.
	ink        = "#747d88"
	metColor   = "#2b8fd8"
	shortColor = "#d9730d"
)

// chart draws a bar for each target. Their units differ, so each has its own scale, from 0.
func chart(standings []standing) []byte {
	var svg bytes.Buffer
	fmt.Fprintf(&svg, `<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" viewBox="0 0 %[1]d %[2]d" role="img" font-family="Helvetica, Arial, sans-serif" font-size="13" fill="%s">`+"\n",
		chartWidth, len(standings)*rowHeight+margin, ink)
	svg.WriteString("<title>Each measured figure against its targets</title>\n")
	for i, s := range standings {
		fmt.Fprintf(&svg, `<g transform="translate(%d %d)">`+"\n", margin, i*rowHeight+margin)
		drawBar(&svg, s)
		svg.WriteString("</g>\n")
	}
	svg.WriteString("</svg>\n")
	return svg.Bytes()
}

func drawBar(svg *bytes.Buffer, s standing) {
	place := func(value float64) float64 {
		return barWidth * max(0, value) / (1.08 * max(s.Got, s.Must, s.Aim, 1e-9))
	}
	color, outcome := metColor, "met"
	if s.result == missed {
		color, outcome = shortColor, "missed"
	}
	var notes []string
	if s.LowerIsBetter {
		notes = append(notes, "lower is better")
	}
	if s.Emulated {
		notes = append(notes, "emulated")
	}
	fmt.Fprintf(svg, `<text y="12"><tspan font-weight="bold">%s</tspan><tspan dx="8" font-size="12">%s</tspan></text>`+"\n",
		html.EscapeString(strings.ReplaceAll(s.Measure, "`", "")), strings.Join(notes, ", "))
	fmt.Fprintf(svg, `<rect y="20" width="%d" height="%d" rx="2" opacity="0.15"/>`+"\n", barWidth, barHeight)
	fmt.Fprintf(svg, `<rect y="20" width="%.1f" height="%d" rx="2" fill="%s"/>`+"\n", max(2, place(s.Got)), barHeight, color)
	fmt.Fprintf(svg, `<text x="%d" y="32" font-weight="bold" fill="%s">%s, %s</text>`+"\n", barWidth+12, color, html.EscapeString(s.amount(s.Got)), outcome)

	// The two labels point away from each other, unless there is no room at the edge.
	const labelWidth = 80
	left, right := goal{"must", s.Must}, goal{"aim", s.Aim}
	if s.LowerIsBetter {
		left, right = right, left
	}
	leftEnd := max(place(left.value), labelWidth)
	if place(left.value) < labelWidth {
		left.draw(svg, s, place(left.value), max(0, place(left.value)-labelWidth/2), "start")
	} else {
		left.draw(svg, s, leftEnd, leftEnd+1, "end")
	}
	right.draw(svg, s, place(right.value), max(place(right.value)-1, leftEnd+12), "start")
}

type goal struct {
	name  string
	value float64
}

func (g goal) draw(svg *bytes.Buffer, s standing, tick, label float64, anchor string) {
	if g.value != 0 {
		fmt.Fprintf(svg, `<rect x="%.1f" y="16" width="2" height="%d"/><text x="%.1f" y="49" font-size="11" text-anchor="%s">%s %s</text>`+"\n",
			tick-1, barHeight+8, label, anchor, g.name, html.EscapeString(s.amount(g.value)))
	}
}
