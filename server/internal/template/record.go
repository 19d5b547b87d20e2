package template

import (
	"context"
	"crypto/rand"
	"time"

	"aenv/blockdev/blockd"
	"aenv/repo"
	"aenv/runtime/guest"
	"aenv/server/internal/machine"
)

// What a sandbox is expected to begin with.
const (
	shellCommand  = "echo ok"
	pythonCommand = `for python in python3 python; do command -v $python && exec $python -c "import json, os, re"; done`
	// repeats is how often each is run, since a run takes whichever CPU and pages are free.
	repeats = 2
	// commandTimeout is for an image whose shell or Python never ends.
	commandTimeout = 2 * time.Minute
)

// withWorkingSet returns the booted template with a working set, or as it is if
// none can be recorded: it then only starts more slowly.
func (c *Catalog) withWorkingSet(ctx context.Context, disk Template, booted repo.Digest) repo.Digest {
	recorded, err := c.record(ctx, booted, disk.Model)
	if err != nil {
		c.host.Log.Warn("cannot record a template's working set", "template", disk.Name, "error", err)
		return booted
	}
	return recorded
}

// record restores a captured machine once, and returns a manifest that also
// holds what its first commands read.
func (c *Catalog) record(ctx context.Context, manifest repo.Digest, model repo.Machine) (repo.Digest, error) {
	run, token := "record."+rand.Text()[:12], rand.Text()
	m, err := c.host.Start(ctx, machine.Launch{
		Run: run, Source: blockd.Source{Manifest: manifest, Record: true}, Model: model, Init: guest.Init{AccessToken: token},
	})
	if err != nil {
		return repo.Digest{}, err
	}
	defer m.Stop()
	rehearse(ctx, m, guest.Command{Script: shellCommand, Token: token})
	if err := c.host.Blocks.Mark(ctx, run); err != nil {
		return repo.Digest{}, err
	}
	rehearse(ctx, m, guest.Command{Script: pythonCommand, Token: token})
	return c.host.Blocks.SaveRecording(ctx, run)
}

// rehearse runs a command for what it reads, so its result does not matter.
func rehearse(ctx context.Context, m *machine.Machine, cmd guest.Command) {
	ctx, cancel := context.WithTimeout(ctx, commandTimeout)
	defer cancel()
	for range repeats {
		_, _ = m.Run(ctx, cmd)
	}
}
