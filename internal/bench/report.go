package main

import (
	"bytes"
	"fmt"
	"html"
	"io"
	"math"
	"slices"
	"strings"
)

// A metric is what a figure counts.
type metric struct {
	unit string
	cost bool // lower is better
}

var (
	rate     = metric{"per second", false}
	p99      = metric{"p99, ms", true}
	redisCPU = metric{"Redis CPU, µs", true}
	allocs   = metric{"allocations", true}
)

type sample map[metric]float64

type result struct {
	name    string
	samples []sample
}

func (r result) median(m metric) float64 {
	var values []float64
	for _, s := range r.samples {
		values = append(values, s[m])
	}
	slices.Sort(values)
	return (values[len(values)/2] + values[(len(values)-1)/2]) / 2
}

// A line is one row of an experiment.
type line struct {
	metric  metric
	against []string // the entrants that count; nil for all
}

type table struct {
	out     io.Writer
	title   string
	started bool
	bars    []bar
}

func (t *table) add(e experiment, results []result) {
	if e.lines == nil {
		t.addMatrixRow(e, results)
		return
	}
	subject := ours.name
	if results[0].name == minimalName {
		subject = minimalName
	}
	t.header("Work", "Measure", subject, "Against", "Ratio")
	for _, l := range e.lines {
		own, ratio := results[0].median(l.metric), math.Inf(1)
		var others []string
		for _, r := range results[1:] {
			if l.against != nil && !slices.Contains(l.against, r.name) {
				continue
			}
			theirs := r.median(l.metric)
			others = append(others, r.name+" "+figure(theirs))
			if l.metric.cost {
				ratio = min(ratio, theirs/own)
			} else {
				ratio = min(ratio, own/theirs)
			}
		}
		shown := ""
		if others != nil {
			shown = fmt.Sprintf("%.2f", ratio)
		}
		if label := e.name + ": " + l.metric.unit; others != nil && l.metric != redisCPU {
			if l.against != nil {
				label += ", against " + strings.Join(l.against, " and ")
			}
			t.bars = append(t.bars, bar{label, ratio})
		}
		t.row(e.name, l.metric.unit, figure(own), strings.Join(others, ", "), shown)
	}
}

// addMatrixRow shows each entrant's rate and allocations, and compares nothing.
func (t *table) addMatrixRow(e experiment, results []result) {
	names, cells := []string{"Per second (allocations)"}, []string{e.name}
	for _, r := range results {
		cell := ""
		if r.median(rate) > 0 {
			cell = fmt.Sprintf("%s (%.0f)", figure(r.median(rate)), r.median(allocs))
		}
		names, cells = append(names, r.name), append(cells, cell)
	}
	t.header(names...)
	t.row(cells...)
}

func (t *table) header(names ...string) {
	if !t.started {
		t.started = true
		_, _ = fmt.Fprintf(t.out, "\n%s\n\n", t.title)
		t.row(names...)
		t.row(slices.Repeat([]string{"---"}, len(names))...)
	}
}

func (t *table) row(cells ...string) {
	_, _ = fmt.Fprintf(t.out, "| %s |\n", strings.Join(cells, " | "))
}

// figure shows three digits.
func figure(v float64) string {
	switch {
	case v >= 999_500:
		return fmt.Sprintf("%.3gM", v/1e6)
	case v >= 999.5:
		return fmt.Sprintf("%.3gk", v/1e3)
	}
	return fmt.Sprintf("%.3g", v)
}

type bar struct {
	label string
	ratio float64
}

// drawChart draws each ratio as a bar from 1x on a log scale.
func drawChart(bars []bar) []byte {
	const top, step, one, width = 50, 22, 610.0, 930
	x := func(ratio float64) float64 { return one + 90*math.Log2(min(max(ratio, 0.25), 8)) }
	height := top + step*len(bars) + 10
	var b bytes.Buffer
	fmt.Fprintf(&b, `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 %d %d" font-family="sans-serif" font-size="12">`+"\n", width, height)
	b.WriteString(`<rect width="100%" height="100%" fill="#fff"/>` + "\n")
	b.WriteString(`<text x="10" y="20" font-size="14">Ratio to the best other entrant: right is better.</text>` + "\n")
	for ratio := 0.25; ratio <= 8; ratio *= 2 {
		fmt.Fprintf(&b, `<path d="M%.0f %dV%d" stroke="#ddd"/><text x="%.0[1]f" y="%[4]d" text-anchor="middle">%gx</text>`+"\n", x(ratio), top-4, height, top-8, ratio)
	}
	for i, bar := range bars {
		y, colour := top+step*i, "#2b6cb0"
		if bar.ratio < 1 {
			colour = "#dd6b20"
		}
		fmt.Fprintf(&b, `<text x="420" y="%d" text-anchor="end">%s</text>`, y+13, html.EscapeString(bar.label))
		fmt.Fprintf(&b, `<path d="M%.0f %dH%.0f" stroke="%s" stroke-width="14"/>`, one, y+9, x(bar.ratio), colour)
		fmt.Fprintf(&b, `<text x="%.0f" y="%d">%.2f</text>`+"\n", max(x(bar.ratio), one)+6, y+13, bar.ratio)
	}
	b.WriteString("</svg>\n")
	return b.Bytes()
}
