// Package sandbox measures a node's latencies at the client, in turns with the
// bare VMM doing the same to the same guest.
package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"aenv/bench/internal/report"
	"aenv/bench/internal/settle"
	"aenv/repo"
	"aenv/repo/location"
	"aenv/runtime/guest"
	"aenv/server/client"
	"aenv/server/launch"
)

const (
	firstCommand = "echo ok"
	dirtyMiB     = 32
	// dirtyCommand leaves pages that neither compress nor repeat.
	dirtyCommand = "head -c 32M /dev/urandom >/dev/shm/dirty && echo ok"
	// config keeps a paused sandbox local for longer than settle.CPU can take.
	config = "[storage]\ncommit_delay = '4s'\n"
)

// Options say what to measure.
type Options struct {
	Server, Kernel, Base string // as for aenv-server setup
	Runtime              string
	CPUs, MemoryMB       int64
	Rounds               int
	// Forks is the width of the wide fork, which every fifth round measures.
	Forks    int
	Progress io.Writer
	Verbose  bool // print each sample, and the node's log
	// Keep, if set, is a directory in which the node's state stays for the next run.
	Keep string
}

type bench struct {
	Options
	client  *client.Client
	repo    *repo.Repo
	fresh   *flatGuest // the template
	paused  *flatGuest // a sandbox with dirty memory
	samples map[string][]float64
}

// Run starts a node in a temporary directory, measures it and removes it.
func Run(ctx context.Context, o Options) (_ *report.Report, err error) {
	dir, err := os.MkdirTemp("", "aenv-bench-")
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(dir)) }()
	log, err := os.Create(filepath.Join(dir, "node.log"))
	if err != nil {
		return nil, err
	}
	defer log.Close()
	defer func() {
		if text, _ := os.ReadFile(log.Name()); err != nil && ctx.Err() == nil {
			err = fmt.Errorf("%w\nthe node's log ends:\n%s", err, text[max(0, len(text)-2000):])
		}
	}()
	state := cmp.Or(o.Keep, dir)
	repoDir := filepath.Join(state, "repo")
	options := launch.Options{Server: o.Server, Home: filepath.Join(state, "home"), Log: log, Env: []string{"AENV_RUNTIME=" + o.Runtime, "AENV_REPO=" + repoDir}}
	if o.Verbose {
		options.Log = io.MultiWriter(log, o.Progress)
	}
	fmt.Fprintln(o.Progress, "setting a node up")
	if err := errors.Join(os.MkdirAll(options.Home, 0o700), os.WriteFile(filepath.Join(options.Home, "config.toml"), []byte(config), 0o600)); err != nil {
		return nil, err
	}
	if err := launch.Setup(options, o.Kernel, o.Base); err != nil {
		return nil, err
	}
	node, err := launch.Start(ctx, options)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, node.Stop()) }()
	b := &bench{Options: o, client: client.New(node.URL(), node.APIKey())}
	defer b.client.Close()
	if b.repo, err = location.Open(ctx, repoDir); err != nil {
		return nil, err
	}
	if err := b.flattenGuests(ctx, dir); err != nil {
		return nil, err
	}
	for round := -1; round < o.Rounds; round++ {
		if round <= 0 {
			b.samples = map[string][]float64{} // the round before the first warms both sides up
		}
		fmt.Fprintf(o.Progress, "round %d of %d\n", round+1, o.Rounds)
		if err := b.round(ctx, round >= 0 && round%5 == 0 && o.Forks > 1); err != nil {
			return nil, err
		}
	}
	return b.report(), nil
}

func (b *bench) report() *report.Report {
	m := b.fresh.model
	r := report.New(fmt.Sprintf("%s %s (%s); guests of %d vCPUs and %d MiB", m.Runtime, m.Version, m.Model, m.CPUs, m.MemoryMiB))
	for _, row := range [][2]string{
		{create, bareCreate}, {resumeLocal, bareResume}, {resumeDurable, bareResume}, {resumeDurable, bareRepeat},
		{pause, bareDump}, {snapshot, bareDump}, {fork, bareFork}, {forkWide(b.Forks), bareForkWide(b.Forks)},
	} {
		r.Add(row[0], "ms", b.samples[row[0]], row[1], b.samples[row[1]])
	}
	r.Add(stored, "MiB", b.samples[stored], "written by the command", []float64{dirtyMiB})
	return r
}

// measure adds the time that do takes to a series, and returns it.
func (b *bench) measure(series string, do func() error) (float64, error) {
	settle.CPU()
	settle.Memory()
	start := time.Now()
	if err := do(); err != nil {
		return 0, fmt.Errorf("%s: %w", series, err)
	}
	ms := float64(time.Since(start)) / float64(time.Millisecond)
	b.samples[series] = append(b.samples[series], ms)
	if b.Verbose {
		fmt.Fprintf(b.Progress, "%10.1f ms  %s\n", ms, series)
	}
	return ms, nil
}

func succeeded(result guest.Result, err error) error {
	if err == nil && (result.ExitCode != 0 || result.Stdout != "ok\n") {
		return fmt.Errorf("the command gave %+v", result)
	}
	return err
}

// repoBytes is the size of all that the repository holds.
func (b *bench) repoBytes() (total int64, err error) {
	err = filepath.Walk(b.repo.String(), func(_ string, info fs.FileInfo, err error) error {
		if err == nil && info.Mode().IsRegular() {
			total += info.Size()
		} else if errors.Is(err, fs.ErrNotExist) {
			return nil // a temporary file
		}
		return err
	})
	return total, err
}
