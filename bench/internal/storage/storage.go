// Package storage measures the repository through the aenv-repo program: its speed
// against restic, how well it shares data, what it asks of a store, and what it
// leaves behind.
package storage

import (
	"context"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"aenv/bench/internal/report"
)

// Options say what to measure, and with which programs.
type Options struct {
	Program, Restic string
	Rootfs          string // a plain tar
	Dir             string // under which all is written; empty means the temporary directory
	Parts           []string
	Rounds          int // of each import and export
	Scale           int // of the large disk; 1 leaves it out
	Tasks           int
	Snapshots       int
	Progress        io.Writer
}

// Parts lists the parts in the order in which they run. A child's peak memory
// is never less than its parent's, so "speed" goes first.
var Parts = []string{"speed", "sharing", "requests", "gc"}

// bench is one part's run.
type bench struct {
	Options
	ctx    context.Context
	report *report.Report
	dir    string
	base   []file
}

// Run measures the chosen parts.
func Run(ctx context.Context, o Options) (*report.Report, error) {
	for _, part := range o.Parts {
		if !slices.Contains(Parts, part) {
			return nil, fmt.Errorf("unknown part %q: choose among %s", part, strings.Join(Parts, ", "))
		}
	}
	archive, err := os.Open(o.Rootfs)
	if err != nil {
		return nil, err
	}
	defer archive.Close()
	b := &bench{Options: o, ctx: ctx}
	if b.base, err = readFiles(archive); err != nil {
		return nil, fmt.Errorf("read %s as a plain tar: %w", o.Rootfs, err)
	}
	b.report = report.New(fmt.Sprintf("%s: %d entries, %.0f MiB of files", filepath.Base(o.Rootfs), len(b.base), mib(totalSize(b.base))))
	runs := map[string]func() error{"speed": b.speed, "sharing": b.sharing, "requests": b.requests, "gc": b.collection}
	for _, part := range Parts {
		if slices.Contains(o.Parts, part) {
			if err := b.inNewDir(runs[part]); err != nil {
				return nil, fmt.Errorf("%s: %w", part, err)
			}
		}
	}
	return b.report, nil
}

func (b *bench) inNewDir(run func() error) error {
	dir, err := os.MkdirTemp(b.Dir, "aenv-bench-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	if b.dir, err = filepath.Abs(dir); err != nil {
		return err
	}
	return run()
}

func (b *bench) path(name string) string { return filepath.Join(b.dir, name) }

func (b *bench) remove(names ...string) error {
	for _, name := range names {
		if err := os.RemoveAll(b.path(name)); err != nil {
			return err
		}
	}
	return nil
}

func (b *bench) say(format string, args ...any) { fmt.Fprintf(b.Progress, format+"\n", args...) }

// note adds a line to the report's description.
func (b *bench) note(format string, args ...any) {
	b.report.Setup += "\n" + fmt.Sprintf(format, args...)
}

// add reports one figure beside its baseline.
func (b *bench) add(name, unit string, ours float64, baselineName string, baseline float64) {
	b.report.Add(name, unit, []float64{ours}, baselineName, []float64{baseline})
}

// bytesIn sums the lengths of the files under a directory.
func (b *bench) bytesIn(name string) (total int64, err error) {
	err = filepath.Walk(b.path(name), func(_ string, info os.FileInfo, err error) error {
		if err == nil && !info.IsDir() {
			total += info.Size()
		}
		return err
	})
	return total, err
}

func mib(bytes int64) float64 { return float64(bytes) / (1 << 20) }
