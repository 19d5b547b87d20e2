package sandbox

import (
	"fmt"

	"aenv/bench/internal/report"
)

// The series.
const (
	create        = "create + first command"
	createPooled  = "create from the pool + first command"
	pooledExtra   = "what the pool adds to a command"
	resumeLocal   = "resume (local) + first command"
	resumeDurable = "resume (durable) + first command"
	hostCode      = "host code in a resume"
	pause         = "pause, 32 MiB dirty"
	pauseLarge    = "pause in a 4 GiB guest"
	pauseWritten  = "pause after 1 GiB of disk writes"
	snapshot      = "snapshot until durable, 32 MiB dirty"
	snapshotStall = "stall during a snapshot"
	fork          = "fork + first command"
	stored        = "stored by that pause"

	commandRunning = "the command in a running sandbox"
	resumeFirst    = "the first resume"
	pauseSmall     = "the small pause"
	pauseAndImport = "a pause + 1.2 imports of 32 MiB"
	bareCreate     = "bare restore + command"
	bareResume     = "bare restore of it + command"
	bareRepeat     = "the same, from pages that have run before"
	bareDump       = "bare full snapshot"
	bareCopy       = "bare state save + copy of those pages"
	bareFork       = "bare full snapshot, restore + command"
)

func resumeAged(n int) string   { return fmt.Sprintf("resume after %d generations", n) }
func forkWide(n int) string     { return fmt.Sprintf("fork %d ways + first commands", n) }
func forkStall(n int) string    { return fmt.Sprintf("stall during a %d-way fork", n) }
func bareForkWide(n int) string { return fmt.Sprintf("bare full snapshot, %d restores + commands", n) }

func (b *bench) report() *report.Report {
	m := b.fresh.model
	r := report.New(fmt.Sprintf("%s %s (%s); guests of %d vCPUs and %d MiB", m.Runtime, m.Version, m.Model, m.CPUs, m.MemoryMiB))
	const five, ten = "5 ms", "10 ms"
	b.samples[five], b.samples[ten] = []float64{5}, []float64{10}
	for _, row := range []struct {
		ours, baseline string
		target         float64
	}{
		{create, bareCreate, 0},
		{createPooled, commandRunning, 0},
		{pooledExtra, ten, 1},
		{resumeLocal, bareResume, 1},
		{resumeDurable, bareResume, 1},
		{resumeDurable, bareRepeat, 0},
		{hostCode, five, 1},
		{resumeAged(b.Generations), resumeFirst, 1.2},
		{pause, bareDump, 0.2},
		{pause, bareCopy, 1.5},
		{pauseLarge, pauseSmall, 1.5},
		{pauseWritten, pauseSmall, 1.5},
		{snapshot, bareDump, 0},
		{snapshot, pauseAndImport, 1},
		{snapshotStall, pause, 1},
		{forkStall(b.Forks), pause, 1},
		{fork, bareFork, 0},
		{forkWide(b.Forks), bareForkWide(b.Forks), 0},
	} {
		r.Add(row.ours, "ms", b.samples[row.ours], row.baseline, b.samples[row.baseline]).Target = row.target
	}
	r.Add(stored, "MiB", b.samples[stored], "written by the command", []float64{dirtyMiB})
	for _, series := range []string{create, createPooled, resumeLocal, resumeDurable, pause, snapshot} {
		for _, step := range b.steps[series] {
			r.AddStep(series, step, b.samples[series+": "+step])
		}
	}
	return r
}
