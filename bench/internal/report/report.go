// Package report sums measurements up, each beside its baseline.
package report

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"
	"math"
	"os"
	"runtime"
	"slices"
	"strings"
	"text/tabwriter"
)

// Report is the result of one run of a benchmark.
type Report struct {
	Host  string `json:"host"`
	Setup string `json:"setup"`
	Rows  []Row  `json:"rows"`
	Steps []Step `json:"steps,omitempty"`
}

// Row compares one measure with its baseline.
type Row struct {
	Name         string  `json:"name"`
	Unit         string  `json:"unit"`
	Ours         Summary `json:"ours"`
	BaselineName string  `json:"baselineName"`
	Baseline     Summary `json:"baseline"`
	Ratio        float64 `json:"ratio"` // of the medians
	// Target is the most that Ratio should be, and Floor the least. Zero is none.
	Target float64 `json:"target,omitempty"`
	Floor  float64 `json:"floor,omitempty"`
}

// Step is one part of a measure, in milliseconds.
type Step struct {
	Of   string `json:"of"`
	Name string `json:"name"`
	Summary
}

// Summary holds percentiles by nearest rank, so under 100 samples P99 is the largest.
type Summary struct {
	Samples int     `json:"samples"`
	P50     float64 `json:"p50"`
	P99     float64 `json:"p99"`
}

// New starts a report on this host.
func New(setup string) *Report {
	return &Report{Host: fmt.Sprintf("%s, %d cores", cpuName(), runtime.NumCPU()), Setup: setup}
}

// Add appends a row, unless ours has no samples. The result is valid until the next call.
func (r *Report) Add(name, unit string, ours []float64, baselineName string, baseline []float64) *Row {
	if len(ours) == 0 {
		return new(Row)
	}
	row := Row{Name: name, Unit: unit, Ours: summarize(ours), BaselineName: "none"}
	if len(baseline) > 0 {
		row.BaselineName, row.Baseline = baselineName, summarize(baseline)
	}
	if row.Baseline.P50 > 0 {
		row.Ratio = row.Ours.P50 / row.Baseline.P50
	}
	r.Rows = append(r.Rows, row)
	return &r.Rows[len(r.Rows)-1]
}

// AddStep appends a step, unless it has no samples.
func (r *Report) AddStep(of, name string, ms []float64) {
	if len(ms) > 0 {
		r.Steps = append(r.Steps, Step{of, name, summarize(ms)})
	}
}

func (row Row) verdict() string {
	switch {
	case row.Baseline.Samples == 0:
	case row.Target != 0 && row.Ratio > row.Target:
		return fmt.Sprint("MISSES ", row.Target)
	case row.Floor != 0 && row.Ratio < row.Floor:
		return fmt.Sprint("MISSES ", row.Floor)
	case row.Target != 0 || row.Floor != 0:
		return fmt.Sprint("meets ", max(row.Target, row.Floor))
	}
	return ""
}

func summarize(samples []float64) Summary {
	sorted := slices.Sorted(slices.Values(samples))
	rank := func(share float64) float64 { return sorted[int(math.Ceil(share*float64(len(sorted))))-1] }
	return Summary{Samples: len(sorted), P50: rank(0.5), P99: rank(0.99)}
}

// Write prints the report as a table, or as JSON.
func (r *Report) Write(w io.Writer, asJSON bool) error {
	if asJSON {
		encoder := json.NewEncoder(w)
		encoder.SetIndent("", "  ")
		return encoder.Encode(r)
	}
	fmt.Fprintf(w, "%s\n%s\n\n", r.Host, r.Setup)
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "\tunit\tn\tp50\tp99\tbaseline\tp50\tp99\tratio\ttarget")
	for _, row := range r.Rows {
		fmt.Fprintf(table, "%s\t%s\t%d\t%.1f\t%.1f\t%s\t%.1f\t%.1f\t%.2f\t%s\n", row.Name, row.Unit, row.Ours.Samples,
			row.Ours.P50, row.Ours.P99, row.BaselineName, row.Baseline.P50, row.Baseline.P99, row.Ratio, row.verdict())
	}
	err := table.Flush()
	for i, step := range r.Steps {
		if i == 0 || r.Steps[i-1].Of != step.Of {
			fmt.Fprintf(w, "\n%s, by step (p50/p99):\n ", step.Of)
		}
		fmt.Fprintf(w, " %s %.1f/%.1f", step.Name, step.P50, step.P99)
	}
	if len(r.Steps) > 0 {
		fmt.Fprintln(w)
	}
	return err
}

func cpuName() string {
	f, err := os.Open("/proc/cpuinfo")
	if err != nil {
		return runtime.GOARCH
	}
	defer f.Close()
	for lines := bufio.NewScanner(f); lines.Scan(); {
		if key, value, _ := strings.Cut(lines.Text(), ":"); strings.TrimSpace(key) == "model name" {
			return strings.TrimSpace(value)
		}
	}
	return runtime.GOARCH
}
