// Package sandbox measures a node's latencies at the client, in turns with the
// bare VMM doing the same to the same guest.
package sandbox

import (
	"context"
	"fmt"
	"slices"
	"time"

	"aenv/bench/internal/report"
	"aenv/bench/internal/rig"
	"aenv/bench/internal/settle"
	"aenv/repo"
	"aenv/repo/location"
)

const (
	firstCommand = "echo ok"
	dirtyMiB     = 32
	// dirtyCommand leaves pages that neither compress nor repeat.
	dirtyCommand = "head -c 32M /dev/urandom >/dev/shm/dirty && echo ok"
	// config keeps a paused sandbox local for longer than settle.CPU can take, and
	// has every create restore its machine.
	config = "[storage]\ncommit_delay = '4s'\n[pool]\nsandboxes = {base = 0}\n"
)

// Parts are what can be measured.
var Parts = []string{"basic", "large", "aged", "pool"}

// Options say what to measure.
type Options struct {
	rig.Options
	Importer string // the aenv-repo program
	Parts    []string
	Rounds   int
	// Forks is the width of the wide fork, which every fifth round measures.
	Forks int
	// Generations is how often the aged sandbox is paused and resumed first.
	Generations int
	// Pace is the time between creates from the pool.
	Pace time.Duration
}

type bench struct {
	Options
	rig     *rig.Rig
	repo    *repo.Repo
	fresh   *flatGuest // the template
	paused  *flatGuest // a sandbox with dirty memory
	samples map[string][]float64
	steps   map[string][]string // the names of each series' steps, in order
}

// Run starts a node in a temporary directory, measures it and removes it.
func Run(ctx context.Context, o Options) (*report.Report, error) {
	b := &bench{Options: o, samples: map[string][]float64{}, steps: map[string][]string{}}
	err := rig.With(ctx, o.Options, func(r *rig.Rig) (err error) {
		b.rig = r
		s := &script{bench: b, ctx: ctx}
		s.do(func() error { return r.Start(ctx, config) })
		s.do(func() error { b.repo, err = location.Open(ctx, r.Repo); return err })
		s.flattenGuests()
		for i, part := range []func(){s.basic, s.large, s.aged, s.pooled} {
			if slices.Contains(o.Parts, Parts[i]) && s.err == nil {
				fmt.Fprintln(o.Progress, "measuring:", Parts[i])
				part()
			}
		}
		return s.err
	})
	if err != nil {
		return nil, err
	}
	return b.report(), nil
}

// script runs steps until one fails, so that a round reads as a list.
type script struct {
	*bench
	ctx context.Context
	err error
}

func (s *script) do(step func() error) {
	if s.err == nil {
		s.err = step()
	}
}

func (s *script) add(series string, value float64) {
	if s.samples[series] = append(s.samples[series], value); s.Verbose {
		fmt.Fprintf(s.Progress, "%10.1f  %s\n", value, series)
	}
}

// timed adds the time that a step takes on a settled host to a series, and returns it.
func (s *script) timed(series string, step func() error) float64 {
	s.do(func() error {
		settle.CPU()
		settle.Memory()
		return nil
	})
	return s.clocked(series, step)
}

// clocked is timed, on the host as it is.
func (s *script) clocked(series string, step func() error) (ms float64) {
	s.do(func() error {
		start := time.Now()
		if err := step(); err != nil {
			return fmt.Errorf("%s: %w", series, err)
		}
		ms = since(start)
		s.add(series, ms)
		return nil
	})
	return ms
}

func since(start time.Time) float64 { return float64(time.Since(start)) / float64(time.Millisecond) }

// rounds calls round count times, after one more that warms both sides up and does not count.
func (s *script) rounds(count int, round func(n int)) {
	kept := s.samples
	s.samples = map[string][]float64{}
	round(-1)
	s.samples = kept
	for n := 0; n < count && s.err == nil; n++ {
		fmt.Fprintf(s.Progress, "round %d of %d\n", n+1, count)
		round(n)
	}
}
