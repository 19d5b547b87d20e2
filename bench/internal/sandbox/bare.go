package sandbox

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"aenv/bench/internal/rig"
	"aenv/repo"
	"aenv/runtime"
	"aenv/runtime/firecracker"
	"aenv/runtime/guest"
	"aenv/runtime/network"
	"aenv/runtime/qemu"
)

// flatGuest is a snapshot as plain files in the page cache, for the bare VMM.
type flatGuest struct {
	dir     string
	token   string
	model   repo.Machine
	runtime runtime.Runtime
}

// untouched is the time of a disk that no guest has written to.
var untouched = time.Unix(1, 0)

func flatten(ctx context.Context, r *repo.Repo, manifest repo.Digest, dir, token string) (*flatGuest, error) {
	m, err := r.Manifest(ctx, manifest)
	if err != nil {
		return nil, err
	}
	g := &flatGuest{dir: dir, token: token, model: *m.Machine}
	if err := os.Mkdir(dir, 0o700); err != nil {
		return nil, err
	}
	for _, v := range m.Volumes {
		if err := exportVolume(ctx, r, v, filepath.Join(dir, v.Name)); err != nil {
			return nil, err
		}
	}
	g.runtime, err = runtimeFor(ctx, g.model)
	return g, errors.Join(err, g.cacheAnew())
}

func exportVolume(ctx context.Context, r *repo.Repo, v repo.Volume, path string) error {
	stack, err := r.NewReader(r).Volume(ctx, v)
	if err != nil {
		return err
	}
	f, err := os.Create(path)
	if err != nil {
		return err
	}
	defer f.Close()
	return errors.Join(f.Truncate(v.Size), stack.Export(ctx, f, nil), f.Sync())
}

// cacheAnew puts all of the memory file into new pages of the page cache, as a
// file that a pause has just written would be. On hardware that changes nothing.
// But an emulated host keeps translated code by physical page, and so runs a
// guest about twice as fast from pages that it has run before.
func (g *flatGuest) cacheAnew() error {
	f, err := os.Open(filepath.Join(g.dir, repo.MemoryVolume))
	if err != nil {
		return err
	}
	defer f.Close()
	if err := unix.Fadvise(int(f.Fd()), 0, 0, unix.FADV_DONTNEED); err != nil {
		return err
	}
	pages, err := unix.Mmap(int(f.Fd()), 0, g.model.MemoryMiB<<20, unix.PROT_READ, unix.MAP_SHARED|unix.MAP_POPULATE)
	if err != nil {
		return err
	}
	return unix.Munmap(pages)
}

func runtimeFor(ctx context.Context, m repo.Machine) (runtime.Runtime, error) {
	if m.Runtime == "firecracker" {
		return firecracker.New(ctx, firecracker.Config{Binary: os.Getenv("AENV_FIRECRACKER"), Unconfined: true})
	}
	rt, err := qemu.New(ctx, qemu.Config{Unconfined: true})
	if err == nil && rt.Identity().Model != m.Model {
		return qemu.New(ctx, qemu.Config{KVM: true, Unconfined: true})
	}
	return rt, err
}

// bareVM is one run of a flat guest. All that is not the VMM's own work is done
// before start.
type bareVM struct {
	guest  *flatGuest
	spec   runtime.Spec
	vm     runtime.VM
	client *guest.Client
}

// prepare readies a run. Runs at the same time need different slots.
func (g *flatGuest) prepare(slot int) (*bareVM, error) {
	disk := filepath.Join(g.dir, fmt.Sprint("disk", slot))
	if info, err := os.Stat(disk); err != nil || !info.ModTime().Equal(untouched) {
		if err := errors.Join(copySparse(disk, filepath.Join(g.dir, repo.RootVolume)), os.Chtimes(disk, untouched, untouched)); err != nil {
			return nil, err
		}
	}
	dir, err := os.MkdirTemp(g.dir, "vm")
	if err != nil {
		return nil, err
	}
	net, err := network.New()
	if err != nil {
		return nil, err
	}
	modules := filepath.Join(g.dir, repo.ModulesVolume)
	if _, err := os.Stat(modules); err != nil { // the kernel has none
		modules = ""
	}
	return &bareVM{guest: g, client: guest.NewClient(net.Dial), spec: runtime.Spec{
		Dir: dir, CPUs: g.model.CPUs, MemoryMiB: g.model.MemoryMiB,
		Memory: filepath.Join(g.dir, repo.MemoryVolume), Disks: []string{disk}, Modules: modules, Net: net,
	}}, nil
}

// start restores the guest and runs the first command.
func (b *bareVM) start(ctx context.Context) (err error) {
	if b.vm, err = b.guest.runtime.Restore(ctx, b.spec, filepath.Join(b.guest.dir, repo.StateVolume)); err != nil {
		return err
	}
	return b.run(ctx, firstCommand)
}

func (b *bareVM) run(ctx context.Context, script string) error {
	return rig.Succeeded(b.client.Run(ctx, guest.Command{Script: script, Token: b.guest.token}))
}

// dump has the VMM write its own full snapshot.
func (b *bareVM) dump(ctx context.Context) error {
	dir := filepath.Join(b.spec.Dir, "dump")
	if err := errors.Join(os.Mkdir(dir, 0o700), b.vm.Freeze(ctx)); err != nil {
		return err
	}
	return b.vm.Dump(ctx, dir)
}

// capture saves the device state and copies the changed pages, and does nothing else.
func (b *bareVM) capture(ctx context.Context) error {
	if err := b.vm.Freeze(ctx); err != nil {
		return err
	}
	_, err := b.vm.Capture(ctx, runtime.Capture{State: filepath.Join(b.spec.Dir, "new-state"), Memory: filepath.Join(b.spec.Dir, "new-memory"), Last: true})
	return err
}

func (b *bareVM) close() {
	if b.vm != nil {
		_ = b.vm.Stop()
	}
	b.client.Close()
	b.spec.Net.Close()
	_ = os.RemoveAll(b.spec.Dir) // the whole directory goes at the end
}

func copySparse(to, from string) error {
	src, err := os.Open(from)
	if err != nil {
		return err
	}
	defer src.Close()
	dst, err := os.Create(to)
	if err != nil {
		return err
	}
	defer dst.Close()
	for end := int64(0); ; {
		start, err := src.Seek(end, unix.SEEK_DATA)
		if errors.Is(err, unix.ENXIO) {
			size, err := src.Seek(0, io.SeekEnd)
			return errors.Join(err, dst.Truncate(size), dst.Sync())
		} else if err != nil {
			return err
		}
		if end, err = src.Seek(start, unix.SEEK_HOLE); err != nil {
			return err
		}
		if _, err := io.Copy(io.NewOffsetWriter(dst, start), io.NewSectionReader(src, start, end-start)); err != nil {
			return err
		}
	}
}
