package storage

import (
	"archive/tar"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"io"
	"math/rand/v2"
	"slices"

	"github.com/klauspost/compress/zstd"

	"aenv/repo"
)

// A task image is the base, two of a few packages, and a project of its own.
// Packages and projects are variants of the base's files of at most maxSource bytes.
const (
	packages     = 8
	packageShare = 50  // the base is this many times as large as a package
	projectShare = 200 // and as a project
	maxSource    = 256 << 10
	recutLayers  = 4
)

// taskLayers returns the layers of task n as a build would cut them.
func (b *bench) taskLayers(n int) [][]file {
	layers := [][]file{b.base}
	for _, p := range rand.New(rand.NewPCG(uint64(n), 1)).Perm(packages)[:2] {
		layers = append(layers, b.sample(fmt.Sprint("opt/package", p), uint64(p), packageShare))
	}
	return append(layers, b.sample("project", uint64(packages+n), projectShare))
}

func (b *bench) sample(dir string, seed uint64, share int64) []file {
	var picked []file
	room := totalSize(b.base) / share
	for i, start := 0, rand.New(rand.NewPCG(seed, 2)).IntN(len(b.base)); i < len(b.base) && room >= 0; i++ {
		if f := b.base[(start+i)%len(b.base)]; f.header.Typeflag == tar.TypeReg && f.header.Size <= maxSource {
			picked, room = append(picked, f), room-f.header.Size
		}
	}
	return variant(picked, dir, seed)
}

// recut returns the files of task n in layers that end at random entries.
func (b *bench) recut(n int) (layers [][]file) {
	files := slices.Concat(b.taskLayers(n)...)
	ends := rand.New(rand.NewPCG(uint64(n), 3)).Perm(len(files))[:min(len(files), recutLayers-1)]
	slices.Sort(ends)
	start := 0
	for _, end := range append(ends, len(files)) {
		layers, start = append(layers, files[start:end]), end
	}
	return layers
}

func (b *bench) sharing() error {
	unique, err := b.uniqueCompressed()
	if err != nil {
		return err
	}
	b.note("A task image is the base, 2 of %d packages of 1/%d its size, and a project of 1/%d its size.", packages, packageShare, projectShare)
	b.note("Unique files: each distinct file once, compressed whole and alone with zstd's fastest level, or plain if that is smaller; no names or metadata.")
	for _, way := range []struct {
		name   string
		layers func(int) [][]file
	}{{"shared layers", b.taskLayers}, {"recut layers", b.recut}} {
		b.say("Importing %d task images with %s", b.Tasks, way.name)
		if err := b.importTasks(b.Tasks, way.layers); err != nil {
			return err
		}
		stored, err := b.bytesIn("repo")
		if err != nil {
			return err
		}
		needed, err := b.needed()
		if err != nil {
			return err
		}
		name := fmt.Sprintf("%d tasks, %s", b.Tasks, way.name)
		b.add(name, "MiB", mib(stored), "unique files", mib(unique))
		b.add(name+", without hints", "MiB", mib(needed), "unique files", mib(unique))
	}
	return nil
}

// needed leaves out the converted layers, which only speed later imports up.
func (b *bench) needed() (int64, error) {
	du, err := b.run(b.Program, "du", "--json")
	if err != nil {
		return 0, err
	}
	var usage repo.Usage
	err = json.Unmarshal(du.stdout, &usage)
	return usage.StoreBytes - usage.UnneededBytes, err
}

// importTasks imports n images, as tasks/0 and so on, into a new repository.
func (b *bench) importTasks(n int, layers func(int) [][]file) error {
	if err := b.remove("repo"); err != nil {
		return err
	}
	if err := b.script(b.Program, "init repo"); err != nil {
		return err
	}
	for i := range n {
		if err := writeLayout(b.path("layout"), layers(i)); err != nil {
			return err
		}
		if err := b.script(b.Program, fmt.Sprint("import oci:layout tasks/", i)); err != nil {
			return err
		}
		if err := b.remove("layout"); err != nil {
			return err
		}
	}
	return nil
}

func (b *bench) uniqueCompressed() (total int64, err error) {
	encoder, err := zstd.NewWriter(nil, zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithEncoderCRC(false))
	if err != nil {
		return 0, err
	}
	defer encoder.Close()
	files := slices.Clone(b.base)
	for n := range b.Tasks {
		files = append(files, slices.Concat(b.taskLayers(n)[1:]...)...)
	}
	seen := map[[sha256.Size]byte]bool{}
	for _, f := range files {
		data := make([]byte, f.header.Size)
		if _, err := io.ReadFull(f.open(), data); err != nil {
			return 0, err
		}
		if sum := sha256.Sum256(data); !seen[sum] {
			seen[sum] = true
			total += int64(min(len(data), len(encoder.EncodeAll(data, nil))))
		}
	}
	return total, nil
}
