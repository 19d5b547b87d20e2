package machine

import (
	"context"
	"crypto/rand"

	"aenv/blockdev/blockd"
	"aenv/internal/crash"
	"aenv/repo"
	"aenv/runtime"
	"aenv/runtime/guest"
	"aenv/runtime/network/egress"
	"aenv/server/internal/fault"
)

// Launch describes one run of a machine.
type Launch struct {
	// Run tags the run's resources. It is never used twice.
	Run    string
	Source blockd.Source
	// Model is what Source was captured on, or for a bare disk what to boot.
	Model   repo.Machine
	Network Network
	Init    guest.Init
	// Urgent puts it ahead of the other starts that wait.
	Urgent bool
	// Admitted says that the node has had room for it until just now, so it need not wait at all.
	Admitted bool
}

// Network is what a machine may reach, and what of it may be reached.
type Network struct {
	Egress egress.Rules
	// HideLocalhost keeps requests from the servers on the guest's loopback.
	HideLocalhost bool
}

// Start waits to be admitted, and then restores the source, or boots it if it is
// only a disk. It returns once the guest has answered and taken l.Init, and leaves
// nothing behind if it fails.
func (h *Host) Start(ctx context.Context, l Launch) (*Machine, error) {
	id := runtime.Identity{Runtime: l.Model.Runtime, Version: l.Model.Version, Model: l.Model.Model, CPU: l.Model.CPU}
	if err := h.Runtime.CanRestore(id); err != nil {
		return nil, fault.New(fault.ErrInvalid, "this node cannot start it: %w", err)
	}
	m := &Machine{host: h, run: l.Run, model: l.Model, hideLocalhost: l.Network.HideLocalhost, clock: new(Timing)}
	m.clock.begin()
	if !l.Admitted {
		leave, err := h.Gate.Enter(ctx, l.Urgent)
		if err != nil {
			return nil, err
		}
		defer leave()
	}
	m.clock.lap("queue")
	ctx, cancel := context.WithTimeout(ctx, h.Timeout)
	defer cancel()
	if err := m.start(ctx, l); err != nil {
		if m.storage != nil && m.storageLost() {
			err = errBlockServer
		}
		m.Stop()
		return nil, err
	}
	return m, nil
}

func (m *Machine) start(ctx context.Context, l Launch) error {
	h := m.host
	// An abandoned call could open the run after its release, so wait this one out.
	patient, cancel := context.WithTimeout(context.WithoutCancel(ctx), h.Timeout)
	defer cancel()
	files, err := h.Blocks.Open(patient, l.Run, l.Source, int64(l.Model.MemoryMiB)<<20)
	if err != nil {
		return err
	}
	m.storage = h.Blocks.Done()
	m.clock.lap("volumes")
	crash.At("start.opened")
	spare, err := m.place(l.Network.Egress, files.State != "")
	if err != nil {
		return err
	}
	spec := runtime.Spec{
		Dir: h.dir(l.Run), CPUs: l.Model.CPUs, MemoryMiB: l.Model.MemoryMiB,
		Memory: files.Memory, Disks: files.Disks, Net: m.link.Namespace(),
		Loading: func() { m.clock.lap("prepare") },
	}
	var vm runtime.VM
	switch {
	case files.State == "":
		vm, err = h.Runtime.Boot(ctx, spec, runtime.Kernel{Image: h.Kernel.Image, Initrd: h.Kernel.Initrd})
	case spare != nil:
		vm, err = spare.Restore(ctx, spec, files.State)
	default:
		vm, err = h.Runtime.Restore(ctx, spec, files.State)
	}
	if err != nil {
		return err
	}
	crash.At("start.restored")
	m.attach(vm)
	m.clock.lap("vmm")
	return m.init(ctx, l.Init)
}

func (m *Machine) init(ctx context.Context, in guest.Init) error {
	defer m.clock.lap("guest")
	return m.whileAlive(ctx, func(ctx context.Context) error { return m.guest.Init(ctx, in) })
}

// rehearsals is how often a ready machine goes through its first steps, which
// may run on any of its CPUs.
const rehearsals = 2

// StartReady starts a machine that belongs to nobody yet, and freezes it until
// Wake. By then it has touched the pages that taking an Init and running a shell need.
func (h *Host) StartReady(ctx context.Context, run string, manifest repo.Digest, model repo.Machine) (*Machine, error) {
	in := guest.Init{AccessToken: rand.Text()}
	m, err := h.Start(ctx, Launch{Run: run, Source: blockd.Source{Manifest: manifest}, Model: model, Init: in})
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, h.Timeout)
	defer cancel()
	for i := 0; i < rehearsals && err == nil; i++ {
		_, _ = m.Run(ctx, guest.Command{Script: "true", Token: in.AccessToken}) // a template needs no shell
		err = m.init(ctx, in)
	}
	if err == nil {
		err = m.vm.Freeze(ctx)
	}
	if err != nil {
		m.Stop()
		return nil, err
	}
	return m, nil
}

// Wake gives a ready machine its owner's rules and Init, and with that the time and
// new entropy. If it fails, the machine is stopped.
func (m *Machine) Wake(ctx context.Context, network Network, in guest.Init) error {
	ctx, cancel := context.WithTimeout(ctx, m.host.Timeout)
	defer cancel()
	m.clock.begin()
	m.hideLocalhost = network.HideLocalhost
	err := m.link.SetRules(network.Egress)
	m.clock.lap("prepare")
	if err == nil {
		err = m.vm.Thaw(ctx)
	}
	m.clock.lap("vmm")
	if err == nil {
		err = m.init(ctx, in)
	}
	if err != nil {
		m.Stop()
	}
	return err
}
