package storage

import (
	"bytes"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"syscall"
	"time"
)

// contest is one job, as each of the two programs does it.
type contest struct {
	name         string
	ours, restic string // arguments
	fresh        bool   // whether it starts from empty repositories
}

var contests = []contest{
	{"import tar", "import tar:rootfs.tar tree", "backup -q rootfs.tar", true},
	{"import raw", "import disk.raw disk", "backup -q disk.raw", true},
	{"export raw", "export disk out.raw", "restore -q latest --sparse --target out", false},
}

func (b *bench) speed() error {
	version, err := b.run(b.Restic, "version")
	if err != nil {
		return err
	}
	if err := b.script(b.Restic, "init -q --repo empty"); err != nil {
		return err
	}
	idle, err := b.run(b.Restic, "cat", "config", "--repo", "empty")
	if err != nil {
		return err
	}
	b.note("%s, with default settings; each of its runs includes %d ms of opening the repository", bytes.TrimSpace(version.stdout), idle.wall.Milliseconds())
	b.note("Inputs are in the page cache. An export is synced to disk, and a restore is not.")
	for _, scale := range slices.Compact([]int{1, b.Scale}) {
		b.say("Making the disk at %dx", scale)
		if err := b.makeDisk(scale); err != nil {
			return err
		}
		for _, c := range contests {
			b.say("Timing %s at %dx", c.name, scale)
			if err := b.race(c, fmt.Sprintf("%s %dx", c.name, scale)); err != nil {
				return err
			}
		}
		if err := b.script("cmp", "disk.raw out.raw", "disk.raw out/disk.raw"); err != nil {
			return err
		}
	}
	return nil
}

// makeDisk writes rootfs.tar and disk.raw, which hold the base and scale-1 variants of it.
func (b *bench) makeDisk(scale int) error {
	err := writeTar(b.path("rootfs.tar"), io.Discard, scale, func(i int) []file {
		if i == 0 {
			return b.base
		}
		return variant(b.base, fmt.Sprint("copy", i), uint64(i))
	})
	if err != nil {
		return err
	}
	if err := os.Mkdir(b.path("tree"), 0o755); err != nil {
		return err
	}
	if err := b.remove("disk.raw"); err != nil {
		return err
	}
	if err := b.script("tar", "-xf rootfs.tar -C tree"); err != nil {
		return err
	}
	entries := int64(scale * len(b.base))
	size := (int64(scale)*totalSize(b.base)+entries*4096)*5/4>>20 + 32
	if err := b.script("mke2fs", fmt.Sprintf("-q -t ext4 -b 4096 -N %d -d tree disk.raw %dM", 2*entries+64, size)); err != nil {
		return err
	}
	var stat syscall.Stat_t
	if err := syscall.Stat(b.path("disk.raw"), &stat); err != nil {
		return err
	}
	b.note("The disk at %dx has %d MiB, of which %.0f MiB are allocated.", scale, size, mib(stat.Blocks*512))
	return b.remove("tree")
}

// race runs the two programs in turn, and reports their costs.
func (b *bench) race(c contest, name string) error {
	var ours, restic, synced []cost
	for range b.Rounds {
		if err := b.reset(c.fresh); err != nil {
			return err
		}
		syscall.Sync() // so that nobody pays for another's writes
		one, err := b.run(b.Program, strings.Fields(c.ours)...)
		if err != nil {
			return err
		}
		syscall.Sync()
		other, err := b.run(b.Restic, strings.Fields(c.restic)...)
		if err != nil {
			return err
		}
		ours, restic = append(ours, one), append(restic, other)
		start := time.Now()
		syscall.Sync()
		synced = append(synced, cost{wall: other.wall + time.Since(start)})
	}
	baseline := "restic " + strings.Fields(c.restic)[0]
	wall := func(c cost) float64 { return c.wall.Seconds() * 1000 }
	row := func(suffix, unit, baseline string, theirs []cost, of func(cost) float64) {
		b.report.Add(name+suffix, unit, figures(ours, of), baseline, figures(theirs, of))
	}
	row("", "ms", baseline, restic, wall)
	if !c.fresh {
		row("", "ms", baseline+", sync", synced, wall)
	}
	row(", CPU", "ms", baseline, restic, func(c cost) float64 { return c.cpu.Seconds() * 1000 })
	row(", peak memory", "MiB", baseline, restic, func(c cost) float64 { return mib(c.peak) })
	return nil
}

func (b *bench) reset(repositories bool) error {
	if err := b.remove("out", "out.raw"); err != nil || !repositories {
		return err
	}
	if err := b.remove("repo", "restic", "restic-cache"); err != nil {
		return err
	}
	if err := b.script(b.Program, "init repo"); err != nil {
		return err
	}
	return os.CopyFS(b.path("restic"), os.DirFS(b.path("empty")))
}

func figures(costs []cost, of func(cost) float64) []float64 {
	values := make([]float64, len(costs))
	for i, c := range costs {
		values[i] = of(c)
	}
	return values
}
